"""One side of a decoding benchmark, in a process of its own so that its memory can be told apart.

Loading is not timed on any side. Ours is timed from tokens to chosen text; the peers only search.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

# glibc would hand large tensors back to the kernel at each step, which slows the peers most.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}


@dataclass(frozen=True)
class Job:
    """`members` 0 is the mean alone. `sentences` are spread evenly over `subset`."""

    side: str
    data: str
    checkpoint: str
    sentences: int
    max_tokens: int
    aggregation: str = "seq"
    sampling: bool = True
    members: int = 4
    size: int = 20
    subset: str = "test"
    fp16: bool = False
    flags: str = ""


@dataclass(frozen=True)
class Timing:
    """`product_seconds` is what our matrix products would take at the machine's best rate."""

    seconds: float
    megabytes: float
    mean_length: float
    product_seconds: float


def measure(job: Job) -> Timing:
    command = [sys.executable, __file__, json.dumps(asdict(job))]
    done = subprocess.run(command, env={**os.environ, **ALLOCATOR}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{job} failed:\n{done.stderr[-2000:]}")
    return Timing(*json.loads(done.stdout.splitlines()[-1]))


def set_up(job: Job) -> tuple[Any, Any, list[Any], list[Any]]:
    """fairseq's configuration, task and models, and the batches, which every side shares."""
    import numpy as np
    import torch
    from fairseq import checkpoint_utils, options, tasks, utils
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    import fairseq_wumbr

    flags = f"--beam {job.size} --max-tokens {job.max_tokens} --remove-bpe sentencepiece"
    flags += f" --sampling --nbest {job.size}" * job.sampling
    if job.side == "ours":
        flags += (
            f" --mbr-aggregation {job.aggregation} --posterior-samples {job.members} {job.flags}"
        )
    words = [job.data, "--path", job.checkpoint, *flags.split()]
    args = options.parse_args_and_arch(options.get_generation_parser(), words)
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    copies = {"ours": 1, "stock": max(job.members, 1), "ctranslate2": 0}[job.side]
    models, _ = checkpoint_utils.load_model_ensemble([job.checkpoint] * copies, task=task)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for index, model in enumerate(models):
        if job.side == "stock" and job.members:
            model.load_state_dict(fairseq_wumbr.load_posterior(job.checkpoint).draw(1, index))
        model.to(device, torch.float16 if job.fp16 else torch.float32).prepare_for_inference_(cfg)

    task.load_dataset(job.subset)
    dataset = task.dataset(job.subset)
    indices = np.arange(job.sentences) * len(dataset) // job.sentences
    indices = indices[np.argsort(dataset.src_sizes[indices], kind="stable")]
    groups = [indices[:1], *dataset.batch_by_size(indices, max_tokens=job.max_tokens)]
    batches = [dataset.collater([dataset[index] for index in group]) for group in groups]
    return cfg, task, models, utils.apply_to_sample(lambda tensor: tensor.to(device), batches)


def ours(job: Job, cfg: Any, task: Any, models: list[Any]) -> Callable[[Any], list[int]]:
    generator = task.build_generator(models, cfg.generation)
    return lambda batch: [len(best[0]["tokens"]) for best in generator.generate(models, batch)]


def stock(job: Job, cfg: Any, task: Any, models: list[Any]) -> Callable[[Any], list[int]]:
    groups = [models] if job.aggregation == "tok" else [[model] for model in models]
    generators = [task.build_generator(group, cfg.generation) for group in groups]
    return lambda batch: [
        len(hypothesis["tokens"])
        for generator in generators
        for hypotheses in task.inference_step(generator, None, batch)
        for hypothesis in hypotheses
    ]


def ctranslate2(job: Job, cfg: Any, task: Any, models: list[Any]) -> Callable[[Any], list[int]]:
    import ctranslate2
    import torch

    with tempfile.TemporaryDirectory() as folder:
        convert = [sys.executable, "-m", "ctranslate2.converters.fairseq", "--force"]
        convert += ["--model_path", job.checkpoint, "--data_dir", job.data, "--output_dir", folder]
        subprocess.run(convert, check=True)
        translator = ctranslate2.Translator(
            folder, "auto", compute_type="float32", intra_threads=torch.get_num_threads()
        )
    search = {"beam_size": 1, "sampling_topk": 0} if job.sampling else {"beam_size": job.size}
    symbols, special = task.src_dict.symbols, (task.src_dict.pad(), task.src_dict.eos())

    def run(batch: Any) -> list[int]:
        rows = batch["net_input"]["src_tokens"].tolist()
        sources = [[symbols[token] for token in row if token not in special] for row in rows]
        results = translator.translate_batch(
            sources, num_hypotheses=job.size, max_decoding_length=200, return_scores=True, **search
        )
        return [len(tokens) + 1 for result in results for tokens in result.hypotheses]

    return run


def count_operations() -> list[float]:
    """From now on, the list gets the floating-point operations of each of our matrix products."""
    import math

    from fairseq_wumbr.decoding.transformer import Transformer

    counts: list[float] = []

    def counting(name: str, on_source: bool) -> None:
        method, sizes = getattr(Transformer, name), []

        def counted(self: Any, tokens: Any) -> Any:
            if not sizes:
                shapes = self._stack.architecture.shapes
                source = ("encoder.", "encoder_attn.k_proj", "encoder_attn.v_proj")
                sizes.extend(
                    math.prod(shape)
                    for key, shape in shapes.items()
                    if len(shape) == 2 and "embed_" not in key
                    if any(part in key for part in source) == on_source
                )
            rows = tokens.numel() if on_source else tokens.shape[1]
            counts.append(2 * sum(sizes) * rows * self._stack.members)
            return method(self, tokens)

        setattr(Transformer, name, counted)

    counting("_encode", on_source=True)
    counting("_decode", on_source=False)
    return counts


def best_rate(like: Any) -> float:
    """Operations a second in a large product, by torch or by our kernel, whichever is faster."""
    from fairseq_wumbr.decoding.ops import Affine
    from fairseq_wumbr.decoding.tuned import best_ops

    rows, width = (16384, 4096) if like.is_cuda else (1152, 512)
    x, weight = like.new_ones(1, rows, width), like.new_ones(width, width)
    ops, out = best_ops(like.device, like.dtype), like.new_empty(1, rows, width)
    packed, bias = ops.pack(weight, weight[0])
    layer = Affine(packed[None].contiguous(), bias[None, None])
    products = (lambda: x @ weight.T, lambda: ops.linear(x, layer, out))
    fastest = min(timed(product)[1] for product in products for _ in range(20))
    return 2 * rows * width**2 / fastest


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    import torch

    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def main(job: Job) -> None:
    import torch

    cfg, task, models, (warm_up, *batches) = set_up(job)
    run = {"ours": ours, "stock": stock, "ctranslate2": ctranslate2}[job.side](
        job, cfg, task, models
    )
    if job.sentences >= 20:
        run(warm_up)
    operations = count_operations()
    lengths, seconds = timed(lambda: [length for batch in batches for length in run(batch)])
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    peak = peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    products = sum(operations) / best_rate(next(models[0].parameters()).data) if operations else 0
    print(json.dumps([seconds, peak / 1e6, sum(lengths) / len(lengths), products]))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
