"""Times one decoder on one test set, in a process of its own so that its memory can be measured.

A job's `side` names the decoder. `command` is the real fairseq-generate, timed from its first
batch to its last printed line. `stock` (fairseq's generator) and `ctranslate2` only search. Loading
is never timed.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import ALLOCATOR, Timing, measure_in_child, peak_resident_bytes, report


@dataclass(frozen=True)
class Job:
    """Decodes the test set of `data`. `members` counts draws, and 0 means the trained weights.

    Without an `aggregation`, the command is stock fairseq's. Without a `size`, it has its default
    beam. It prints to the file `printed`.
    """

    side: str
    data: str
    checkpoint: str
    max_tokens: int = 2048
    aggregation: str | None = "seq"
    sampling: bool = True
    members: int = 4
    size: int | None = 20
    precision: str = "float32"
    flags: tuple[str, ...] = ()
    printed: str = os.devnull

    def words(self) -> list[str]:
        """The arguments of fairseq-generate."""
        flags = f"--max-tokens {self.max_tokens} --remove-bpe sentencepiece --num-workers 0"
        if self.size is not None:
            flags += f" --beam {self.size}"
        if self.sampling:
            flags += f" --sampling --nbest {self.size}"
        if self.precision == "float16":
            flags += " --fp16"
        if self.side == "command" and self.aggregation:
            flags += f" --mbr-aggregation {self.aggregation}"
            flags += f" --posterior-samples {self.members}"
            if self.precision in ("bfloat16", "int8"):
                flags += f" --mbr-precision {self.precision}"
        return [self.data, "--path", self.checkpoint, *flags.split(), *self.flags]


def measure(job: Job) -> Timing:
    return measure_in_child(__file__, job, ALLOCATOR)


def now() -> float:
    """The time, once a GPU has finished its work."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_command(job: Job) -> float:
    from fairseq_cli import generate

    starts = []

    class Meter(generate.TimeMeter):
        """Notes when timing starts: fairseq-generate builds its meter just after loading."""

        def __init__(self) -> None:
            super().__init__()
            starts.append(now())

    generate.TimeMeter = Meter
    sys.argv[1:] = job.words()
    with open(job.printed, "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        generate.cli_main()
    (start,) = starts
    return now() - start


def time_search(job: Job) -> float:
    from fairseq import options, tasks, utils
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    args = options.parse_args_and_arch(options.get_generation_parser(), job.words())
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    task.load_dataset("test")
    dataset = task.dataset("test")
    iterator = task.get_batch_iterator(
        dataset,
        max_tokens=job.max_tokens,
        required_batch_size_multiple=cfg.dataset.required_batch_size_multiple,
    )
    batches = [dataset.collater([dataset[0]]), *iterator.next_epoch_itr(shuffle=False)]
    search = stock(job, cfg, task) if job.side == "stock" else ctranslate2(job, task)
    warm_up, *batches = utils.apply_to_sample(lambda tensor: tensor.to(device()), batches)
    search(warm_up)
    start = now()
    for batch in batches:
        search(batch)
    return now() - start


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def stock(job: Job, cfg: Any, task: Any) -> Callable[[Any], None]:
    """fairseq's generator on the members that our command draws."""
    import torch
    from fairseq import checkpoint_utils

    import fairseq_wumbr

    paths = [job.checkpoint] * max(job.members, 1)
    models, _ = checkpoint_utils.load_model_ensemble(paths, task=task)
    for index, model in enumerate(models):
        if job.members:
            model.load_state_dict(fairseq_wumbr.load_posterior(job.checkpoint).draw(1, index))
        model.to(device(), getattr(torch, job.precision)).prepare_for_inference_(cfg)
    groups = [models] if job.aggregation == "tok" else [[model] for model in models]
    generators = [task.build_generator(group, cfg.generation) for group in groups]

    def search(batch: Any) -> None:
        for generator in generators:
            task.inference_step(generator, None, batch)

    return search


def ctranslate2(job: Job, task: Any) -> Callable[[Any], None]:
    """The converted model is kept in the data's folder."""
    import ctranslate2
    import torch

    folder = Path(job.data, "ctranslate2")
    if not folder.exists():
        convert = [sys.executable, "-m", "ctranslate2.converters.fairseq", "--output_dir", folder]
        convert += ["--model_path", job.checkpoint, "--data_dir", job.data]
        subprocess.run(convert, check=True)
    translator = ctranslate2.Translator(
        str(folder), "auto", compute_type=job.precision, intra_threads=torch.get_num_threads()
    )
    kind = {"beam_size": 1, "sampling_topk": 0} if job.sampling else {"beam_size": job.size}
    symbols, special = task.src_dict.symbols, (task.src_dict.pad(), task.src_dict.eos())

    def search(batch: Any) -> None:
        rows = batch["net_input"]["src_tokens"].tolist()
        sources = [[symbols[token] for token in row if token not in special] for row in rows]
        translator.translate_batch(
            sources, num_hypotheses=job.size, max_decoding_length=200, return_scores=True, **kind
        )

    return search


def main(job: Job) -> None:
    import torch

    seconds = time_command(job) if job.side == "command" else time_search(job)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    report(seconds, peak or peak_resident_bytes())


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
