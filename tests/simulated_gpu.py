"""A GPU that is not there. Inside `SimulatedGpu()`, torch reports one, and computes on the CPU.

A tensor is on the device if its storage is marked so. One of torch's modes answers Python's
questions about devices and makes the transfers. Another sees every operation, refuses those that
mix devices, and counts. It shows nothing about real kernels, streams, precision or time.
"""

import contextlib
import itertools
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from simulated_kernels import price
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda", 0)
# What a tensor on the device answers.
ANSWERS = {
    Tensor.device.__get__: DEVICE,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class MixedDevices(RuntimeError):
    pass


@dataclass(frozen=True)
class Event:
    """`size` is the bytes of its results. An operation that is not `priced` counts as one."""

    name: str
    launches: int
    waits: int
    size: int
    thread: int
    priced: bool = True


class SimulatedGpu(contextlib.ExitStack):
    """Has `capacity` bytes. `events` lists what it did, and `peak` is the most that it held."""

    def __init__(self, capacity=16e9):
        super().__init__()
        self.capacity, self.events, self.peak, self.allocated = int(capacity), [], 0, 0
        self._sizes, self._pinned, self._in_flight = {}, weakref.WeakSet(), []

    def __enter__(self):
        super().__enter__()
        for name, function in self._queries().items():
            self.enter_context(mock.patch.object(torch.cuda, name, function))
        self.enter_context(mock.patch.object(torch, "Generator", _Generator))
        stock = threading.Thread.run

        def run(thread):  # torch's modes hold for one thread
            with self._modes():
                stock(thread)

        self.enter_context(mock.patch.object(threading.Thread, "run", run))
        self.enter_context(self._modes())
        return self

    def steps(self):
        """The events from each log-softmax to the next. A decoder's step has one for each model."""
        marks = [i for i, event in enumerate(self.events) if event.name == "_log_softmax"]
        thread = self.events[marks[0]].thread
        return [
            [event for event in self.events[start:end] if event.thread == thread]
            for start, end in itertools.pairwise(marks)
        ]

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage()._cdata in self._sizes

    def adopt(self, tensor):
        """Put the tensor's storage on the device, or note its new size."""
        storage = tensor.untyped_storage()
        growth = storage.nbytes() - self._sizes.get(storage._cdata, 0)
        if growth > 0 and self.allocated + growth > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if storage._cdata not in self._sizes:
            weakref.finalize(storage, self._free, storage._cdata)
        self._sizes[storage._cdata] = storage.nbytes()
        self.allocated += growth
        self.peak = max(self.peak, self.allocated)

    def record(self, name, launches, waits, size=0):
        counted = 1 if launches is None else launches
        thread = threading.get_ident()
        self.events.append(Event(name, counted, waits, size, thread, launches is not None))
        while waits and self._in_flight:
            with torch._C._DisableTorchDispatch():
                Tensor.copy_(*self._in_flight.pop())

    def pin(self, tensor):
        if self.holds(tensor):
            raise MixedDevices("only a tensor on the host can be pinned")
        pinned = tensor.clone()
        self._pinned.add(pinned.untyped_storage())
        return pinned

    def transfer(self, source, result, non_blocking):
        """Count the copy of `source` to `result`, which is on the other side."""
        if self.holds(result):
            waits = not (non_blocking and source.untyped_storage() in self._pinned)
            self.record("upload", 1, int(waits), result.nbytes)
            return
        self.record("download", 1, int(not non_blocking))
        if non_blocking:  # it has not arrived until the host next waits
            with torch._C._DisableTorchDispatch():
                self._in_flight.append((result, result.clone()))
                result.fill_(-1)

    def _free(self, address):
        self.allocated -= self._sizes.pop(address)

    @contextlib.contextmanager
    def _modes(self):
        operations = _Operations(self)
        with _Calls(self, operations), operations:
            yield

    def _queries(self):
        card = SimpleNamespace(name="simulated", major=9, minor=0, total_memory=self.capacity)
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_properties": card,
            "get_device_capability": (card.major, card.minor),
            "get_rng_state": torch.zeros(1, dtype=torch.uint8),
            "is_current_stream_capturing": False,
        }
        idle = "set_device empty_cache reset_peak_memory_stats manual_seed manual_seed_all"
        answers |= dict.fromkeys([*idle.split(), "set_rng_state"])
        return {
            **{name: lambda *_, answer=answer: answer for name, answer in answers.items()},
            "mem_get_info": lambda *_: (self.capacity - self.allocated, self.capacity),
            "memory_allocated": lambda *_: self.allocated,
            "memory_reserved": lambda *_: self.allocated,
            "max_memory_allocated": lambda *_: self.peak,
            "synchronize": lambda *_: self.record("synchronize", 0, 1),
        }


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.on_device = _is_gpu(device)
        return generator


class _Calls(TorchFunctionMode):
    """torch's functions as Python calls them, where the device is named."""

    def __init__(self, gpu, operations):
        super().__init__()
        self._gpu, self._operations = gpu, operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, dict(kwargs or {})
        if getattr(function, "__name__", "") in ("__get__", "get_device"):
            if function in ANSWERS and gpu.holds(args[0]):
                return ANSWERS[function]
            return function(*args, **kwargs)
        if function is Tensor.pin_memory:
            return gpu.pin(args[0])
        if function in (Tensor.cuda, Tensor.cpu, Tensor.to, Tensor.type_as):
            return self._move(function, *args, **kwargs)
        if function is torch._C._nn._parse_to and any(map(gpu.holds, _tensors(args))):
            return DEVICE, *function(*args, **kwargs)[1:]

        on_device = any(map(gpu.holds, _tensors([*args, *kwargs.values()])))
        if on_device and function in (Tensor.numpy, Tensor.__array__):
            raise MixedDevices("NumPy cannot read a tensor on the device")
        if on_device and function is Tensor.tolist:
            gpu.record("download", 1, 1)
        named = kwargs.get("device") is not None and function is not torch._C._nn._parse_to
        if named:
            on_device, kwargs["device"] = _is_gpu(kwargs["device"]), "cpu"
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_device", False) != on_device:
            raise MixedDevices("the generator is on the other device")
        with self._operations.placing(on_device, named, setting=function is Tensor.__setitem__):
            return function(*args, **kwargs)

    def _move(self, function, tensor, *args, copy=False, **kwargs):
        gpu = self._gpu
        if function in (Tensor.cuda, Tensor.cpu):
            to_device, dtype = function is Tensor.cuda, None
            non_blocking = kwargs.get("non_blocking", False)
        else:
            if type(kwargs.get("device")) is int:  # torch would ask for the kind of accelerator
                kwargs["device"] = DEVICE
            if args and type(args[0]) is int:
                args = DEVICE, *args[1:]
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and torch.is_tensor(args[0]):
                to_device = gpu.holds(args[0])
            else:
                to_device = gpu.holds(tensor) if device is None else _is_gpu(device)
        crossing = to_device != gpu.holds(tensor)
        with self._operations.placing(to_device, named=True):
            return tensor.to(dtype or tensor.dtype, non_blocking, copy or crossing)


class _Operations(TorchDispatchMode):
    """The operations that those calls come down to, backward ones too."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._call = gpu, (False, False, False)

    @contextlib.contextmanager
    def placing(self, on_device, named, setting=False):
        """A call's new tensors go `on_device`: all if it `named` one, else those made from none."""
        before, self._call = self._call, (on_device, named, setting)
        try:
            yield
        finally:
            self._call = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op, args, kwargs):
        gpu, name, (on_device, named, setting) = self._gpu, op.overloadpacket.__name__, self._call
        inputs = _tensors([*args, *kwargs.values()])
        held = [gpu.holds(each) for each in inputs]
        if name == "lift_fresh":  # Python's numbers; one that is assigned goes with the kernel
            if on_device and not (setting and inputs[0].ndim == 0):
                gpu.adopt(inputs[0])
                gpu.record("upload", 1, 1)
            return op(*args, **kwargs)
        if any(held) and not all(held) and name != "copy_":
            self._check_mixture(op, args, inputs, held)

        result = op(*args, **kwargs)
        if not named and inputs:
            on_device = any(held)
        outputs, old = _tensors([result]), {_address(each) for each in inputs}
        for each in outputs:
            if gpu.holds(each) or (on_device and _address(each) not in old):
                gpu.adopt(each)
        source = args[name == "copy_"] if name in ("copy_", "_to_copy") else None
        if torch.is_tensor(source) and gpu.holds(source) != gpu.holds(result):
            if source.ndim == 0 and name == "copy_" and gpu.holds(result):
                gpu.record("fill_", 1, 0)
            else:
                gpu.transfer(source, result, kwargs.get("non_blocking") or any(args[2:]))
        elif on_device:
            launches, waits = price(op, args, kwargs)
            if launches != 0:
                gpu.record(name, launches, waits, sum(each.nbytes for each in outputs))
        return result

    def _check_mixture(self, op, args, inputs, held):
        """A GPU takes numbers from the host, and copies indices over, but nothing else."""
        name = op.overloadpacket.__name__
        strays = [each for each, here in zip(inputs, held, strict=True) if not here and each.ndim]
        if name in INDEXING and held[0]:
            others = [each for each in strays if not any(each is index for index in args[1])]
            if len(others) < len(strays):
                self._gpu.record("upload", 1, 1)
            strays = others
        if strays or (name.endswith("_") and not held[0]):
            raise MixedDevices(f"{op} got tensors on both the device and the host")


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _address(tensor):
    return tensor.untyped_storage()._cdata


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"
