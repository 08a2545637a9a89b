"""How a fairseq task calls a generator, and what our generators offer it in return.

The user's task stays in charge of each batch. Its `inference_step` chooses the start token and the
language tags, and passes them to `generator.generate`.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, TypeVar

import torch
from fairseq import utils
from torch import Tensor

from fairseq_wumbr.core.decision import Decision, Translation
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch

#: One sentence's n-best list, in the form in which fairseq's generators return it.
NBest = list[dict[str, Any]]

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """All that the generator has to say about one sentence."""

    decision: Decision
    abstained: bool
    nbest: NBest
    #: If the length limit cut the winner off: a message that is to follow the sentence's name.
    cut_off: str | None

    def translation(self) -> Translation:
        parts = {each.name: getattr(self.decision, each.name) for each in fields(Decision)}
        return Translation(**parts, abstained=self.abstained)


@dataclass
class Step:
    """One call of a task's `inference_step`: the inputs and results that fairseq's API lacks."""

    #: The sentences' numbers [B] in the whole input, which fairseq-interactive does not pass on.
    ids: Tensor
    #: A seed for the samples, in place of `--seed`.
    seed: int | None = None
    #: Numbers [B] that fix each sentence's samples, in place of its id.
    random_keys: Tensor | None = None
    #: The sources as the user wrote them. Without these, the pools get the text of the tokens.
    raw_sources: Sequence[str] | None = None
    #: The batch that will follow, if its search should begin while this one is reranked.
    next_sample: dict[str, Any] | None = None
    #: Filled in by the generator, in the order of `ids`.
    outcomes: list[Outcome] = field(default_factory=list)


class TaskFacingGenerator:
    """The base of the generators that we give to a task. Use one like this:

        with generator.serving(step):
            hypotheses = task.inference_step(generator, models, sample)

    A task may read its generator's attributes, such as `unk`. Those that we lack come from
    `replaced`, the generator whose place this one takes.
    """

    _step: Step | None = None
    _called = False

    def __init__(self, replaced: Any) -> None:
        self._replaced = replaced

    def __getattr__(self, name: str) -> Any:
        if name == "_replaced":  # not set yet, as in a copy
            raise AttributeError(name)
        return getattr(self._replaced, name)

    def __setattr__(self, name: str, value: object) -> None:
        # Our search is planned once, so it would ignore the new value.
        if self._step is not None and not name.startswith("_"):
            raise WumbrError(
                f"--mbr-aggregation cannot serve a task that changes its generator's {name} between"
                " batches; drop the flag"
            )
        super().__setattr__(name, value)

    @contextmanager
    def serving(self, step: Step) -> Iterator[None]:
        """Expect exactly one call of `generate`, for the sentences of `step`."""
        self._step, self._called = step, False
        try:
            yield
        finally:
            self._step = None
        if not self._called:
            raise _not_one_search()

    def _read_call(self, sample: dict[str, Any], **arguments: Any) -> tuple[Step, Batch]:
        """What a call of `generate` with these arguments asks for."""
        step = self._step or Step(sample["id"])
        batch = batch_of({**sample, "id": step.ids}, **arguments)
        if (self._step is not None and self._called) or len(batch.source) != len(step.ids):
            raise _not_one_search()
        self._called = True
        return step, replace(batch, keys=step.random_keys)


def _not_one_search() -> WumbrError:
    return WumbrError(
        "--mbr-aggregation cannot serve a task that does not search once for each sentence; drop"
        " the flag"
    )


def batch_of(
    sample: dict[str, Any],
    prefix_tokens: Tensor | None = None,
    constraints: Tensor | None = None,
    bos_token: int | None = None,
    **unknown: object,
) -> Batch:
    """The arguments of fairseq's `generate`, as our decoder takes them."""
    if unknown:
        raise WumbrError(
            f"--mbr-aggregation cannot serve a task that gives its generator {min(unknown)}; drop"
            " the flag"
        )
    inputs = sample["net_input"]
    source = next(inputs[name] for name in ("src_tokens", "source", "features") if name in inputs)
    if prefix_tokens is not None:
        prefix_tokens = prefix_tokens.to(source.device, torch.long)
    start = None if bos_token is None else int(bos_token)
    ids = sample["id"].to(source.device)
    return Batch(ids, source, prefix_tokens, constraints, start=start, sample=sample)


class LookAhead(Generic[T]):
    """Searches the next batch in a thread, before the task has asked for it.

    That keeps a GPU busy while the CPU reranks and prints. We have to guess the task's arguments:
    the same start token and forced language tag as in the current batch. If the guess is wrong,
    the result is thrown away, and we guess no more.
    """

    def __init__(self, prefix_size: int) -> None:
        self._prefix_size = prefix_size
        self._worker = ThreadPoolExecutor(1)
        self._running: tuple[Batch, Future[T]] | None = None
        self._guessed_wrong = False

    def start(self, search: Callable[[Batch], T], current: Batch, sample: dict[str, Any]) -> None:
        if self._guessed_wrong:
            return
        sample = utils.apply_to_sample(lambda tensor: tensor.to(current.source.device), sample)
        prefix = None
        if self._prefix_size:
            prefix = sample["target"][:, : self._prefix_size]
        elif current.prefix is not None:
            prefix = current.prefix[:1].expand(len(sample["id"]), -1)
        guess = batch_of(sample, prefix, bos_token=current.start)
        self._running = guess, self._worker.submit(search, guess)

    def result_for(self, batch: Batch) -> T | None:
        """Wait for the search that was started, if any. None unless it was for `batch`."""
        if self._running is None:
            return None
        (guess, future), self._running = self._running, None
        result = future.result()
        self._guessed_wrong = not _same_search(guess, batch)
        return None if self._guessed_wrong else result


def _same_search(first: Batch, second: Batch) -> bool:
    def same(one: Tensor | None, other: Tensor | None) -> bool:
        return one is other if one is None or other is None else torch.equal(one, other)

    parts = (first.ids, second.ids), (first.source, second.source), (first.prefix, second.prefix)
    return first.start == second.start and all(same(*pair) for pair in parts)
