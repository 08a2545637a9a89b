"""Times one side of a row of published.py, in a process of its own.

Each side loads its model and returns a function that goes from raw text to raw text. That function
gives back the length of every hypothesis, so that we can check that all sides did the same work. A
length counts the decoder's steps: the forced first token and the end token are part of it.
"""

import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from measuring import ALLOCATOR, Timing, measure_in_child, peak_resident_bytes, report
from published_models import MODELS, WUMBR, Model

SAMPLES, BEAM = 20, 5
# The first call is not timed, since some sides finish loading in it.
WARM_UP = "The council met on Monday to discuss the new budget."
# The most hypotheses in a peer's batch. For 200 source tokens, transformers keeps 20 MB for each.
PEER_HYPOTHESES = 160
# The part of a model's folder that each side reads, besides the original.
PARTS = {"ours": "imported", "fairseq": "imported", "ctranslate2": "ctranslate2"}

Decode = Callable[[Sequence[str]], list[int]]


@dataclass(frozen=True)
class Job:
    """`side` decodes `sources` with the model in `folder`, into outputs of `length` tokens.

    With `mbr`, it also chooses among the samples by chrF. With `first_line`, it is timed as a whole
    command. `workers` is the number of batches that CTranslate2 decodes at once.
    """

    side: str
    folder: str
    sources: tuple[str, ...]
    length: int
    threads: int
    cpu_time: bool
    sampling: bool = False
    mbr: bool = False
    first_line: bool = False
    precision: str = "float32"
    workers: int = 1

    def __str__(self) -> str:
        return f"{self.side} on {self.folder}"

    @property
    def model(self) -> Model:
        return MODELS[Path(self.folder).name]

    @property
    def size(self) -> int:
        return SAMPLES if self.sampling else BEAM

    @property
    def original(self) -> str:
        return str(Path(self.folder, "transformers"))

    @property
    def part(self) -> Path:
        return Path(self.folder, PARTS.get(self.side, "transformers"))


def measure(job: Job) -> Timing:
    """Only the peers get the faster allocator, since our peak memory must be what users see."""
    variables = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(job.threads))
    variables["CUDA_VISIBLE_DEVICES"] = ""
    if job.side != "ours":
        variables |= ALLOCATOR
    return measure_in_child(__file__, job, variables)


# Our side


def our_flags(job: Job) -> list[str]:
    """The flags of `Translator`. fairseq's length limits do not count the end token."""
    flags = (
        f"--mbr-utility {'chrf' if job.mbr else 'none'} --mbr-precision {job.precision}"
        f" --min-len {job.length - 1} --max-len-a 0 --max-len-b {job.length - 1} --lenpen 1"
        f" --no-repeat-ngram-size {job.model.no_repeat}"
    )
    if job.model.languages:
        flags += " --source-lang {} --target-lang {}".format(*job.model.languages)
    return flags.split()


def pool_lengths(pool: Any) -> list[int]:
    """With a length penalty of 1, a score is the log-probability over the length."""
    return [round(each.logprob / each.score) for each in pool.hypotheses]


def ours(job: Job) -> Decode:
    from fairseq_wumbr import Translator

    translator = Translator(job.part, beam=job.size, sampling=job.sampling, flags=our_flags(job))

    def decode(sources: Sequence[str]) -> list[int]:
        return [n for each in translator.translate(sources) for n in pool_lengths(each.pool)]

    return decode


# The peers


def load_tokenizer(job: Job) -> Any:
    from transformers import AutoTokenizer

    languages = {"src_lang": job.model.languages[0]} if job.model.languages else {}
    return AutoTokenizer.from_pretrained(job.original, **languages)


def sorted_batches(job: Job, sources: Sequence[str]) -> list[list[str]]:
    ordered, size = sorted(sources, key=len), PEER_HYPOTHESES // job.size
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def generate_options(job: Job, tokenizer: Any) -> dict[str, Any]:
    """For transformers, whose length limits count the start token."""
    # By default it samples among the 50 best tokens only.
    sampling = {"do_sample": True, "top_k": 0, "num_beams": 1, "early_stopping": False}
    return {
        **(sampling if job.sampling else {"num_beams": BEAM}),
        "min_length": job.length,
        "max_length": job.length + 1,
        "length_penalty": 1.0,
        "no_repeat_ngram_size": job.model.no_repeat,
        "forced_bos_token_id": tokenizer.convert_tokens_to_ids(job.model.first_token),
        "forced_eos_token_id": tokenizer.eos_token_id,
    }


def load_transformers(job: Job) -> tuple[Any, Any]:
    from transformers import AutoModelForSeq2SeqLM

    tokenizer, model = load_tokenizer(job), AutoModelForSeq2SeqLM.from_pretrained(job.original)
    model.generation_config.update(**generate_options(job, tokenizer))
    return tokenizer, model


def generated_lengths(sequences: Any, tokenizer: Any) -> list[int]:
    return [row.index(tokenizer.eos_token_id) + 1 for row in sequences[:, 1:].tolist()]


def transformers(job: Job) -> Decode:
    import torch

    tokenizer, model = load_transformers(job)

    @torch.inference_mode()
    def decode(sources: Sequence[str]) -> list[int]:
        lengths = []
        for batch in sorted_batches(job, sources):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            sequences = model.generate(**inputs, num_return_sequences=job.size)
            tokenizer.batch_decode(sequences, skip_special_tokens=True)
            lengths += generated_lengths(sequences, tokenizer)
        return lengths

    return decode


def mbrs(job: Job) -> Decode:
    """`mbrs-generate`, which is handed the loaded model, and then MBR with its fastest chrF."""
    from mbrs.cli import generate as command
    from mbrs.decoders import DecoderMBR
    from mbrs.metrics import MetricChrF

    tokenizer, model = load_transformers(job)
    decoder = DecoderMBR(DecoderMBR.Config(), MetricChrF(MetricChrF.Config(fastchrf=True)))
    command.AutoTokenizer = mock.Mock(from_pretrained=lambda _name: tokenizer)
    command.AutoModelForSeq2SeqLM = mock.Mock(from_pretrained=lambda _name: model)
    lengths, generate = [], model.generate

    def generate_and_count(**options: Any) -> Any:
        output = generate(**options)
        lengths.extend(generated_lengths(output.sequences, tokenizer))
        return output

    model.generate = generate_and_count

    def decode(sources: Sequence[str]) -> list[int]:
        lengths.clear()
        lines = []  # the command prints each sample with one `write`, and its line end with another
        arguments = command.GenerationArguments(
            input=io.StringIO("\n".join(sorted(sources, key=len))),
            output=mock.Mock(write=lines.append),
            num_candidates=SAMPLES,
            sampling_size=SAMPLES,
            batch_size=PEER_HYPOTHESES // SAMPLES,
            sampling="eps",
            epsilon=0.0,
            min_length=job.length,
            max_length=job.length + 1,
            quiet=True,
        )
        command.main(arguments)
        samples = lines[::2]
        for start in range(0, len(samples), SAMPLES):
            pool = samples[start : start + SAMPLES]
            decoder.decode(pool, pool)
        return lengths

    return decode


def fairseq(job: Job) -> Decode:
    """fairseq's own model and beam search, on the imported checkpoint."""
    import torch
    from fairseq import checkpoint_utils

    tokenizer = load_tokenizer(job)
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task(
        [str(job.part / "model.pt")], {"data": str(job.part)}
    )
    search = cfg.generation
    search.beam, search.no_repeat_ngram_size = BEAM, job.model.no_repeat
    search.min_len = search.max_len_b = job.length - 1
    model.prepare_for_inference_(cfg)
    generator = task.build_generator([model], search)
    first_token = tokenizer.convert_tokens_to_ids(job.model.first_token)

    def decode(sources: Sequence[str]) -> list[int]:
        lengths = []
        for batch in sorted_batches(job, sources):
            ids, mask = tokenizer(batch, padding=True, return_tensors="pt").values()
            sample = {"net_input": {"src_tokens": ids, "src_lengths": mask.sum(1)}}
            prefix = torch.full((len(batch), 1), first_token)
            nbests = task.inference_step(generator, [model], sample, prefix_tokens=prefix)
            outputs = [each["tokens"] for nbest in nbests for each in nbest]
            tokenizer.batch_decode(outputs, skip_special_tokens=True)
            lengths += map(len, outputs)
        return lengths

    return decode


def ctranslate2(job: Job) -> Decode:
    """Its length limits count the forced first token. No end token follows the last step."""
    from ctranslate2 import Translator

    tokenizer = load_tokenizer(job)
    translator = Translator(
        str(job.part),
        compute_type=job.precision,
        inter_threads=job.workers,
        intra_threads=job.threads // job.workers,
    )
    search = {"beam_size": 1, "sampling_topk": 0} if job.sampling else {"beam_size": BEAM}

    def decode(sources: Sequence[str]) -> list[int]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(list(sources)).input_ids],
            [[job.model.first_token]] * len(sources),
            max_batch_size=min(PEER_HYPOTHESES // job.size, -(-len(sources) // job.workers)),
            num_hypotheses=job.size,
            min_decoding_length=job.length,
            max_decoding_length=job.length,
            no_repeat_ngram_size=job.model.no_repeat,
            **search,
        )
        outputs = [tokens for result in results for tokens in result.hypotheses]
        ids = list(map(tokenizer.convert_tokens_to_ids, outputs))
        tokenizer.batch_decode(ids, skip_special_tokens=True)
        return list(map(len, outputs))

    return decode


SIDES = {side.__name__: side for side in (ours, transformers, mbrs, fairseq, ctranslate2)}


# Timing


def check_lengths(job: Job, lengths: Sequence[int], count: int) -> None:
    if list(lengths) != [job.length] * count:
        found = ", ".join(f"{n} of {length}" for length, n in Counter(lengths).items())
        sys.exit(f"expected {count} outputs of {job.length} tokens, but found {found}")


def time_decoding(job: Job) -> float:
    decode = SIDES[job.side](job)
    decode([WARM_UP] * job.workers)
    clock = time.process_time if job.cpu_time else time.perf_counter
    start = clock()
    lengths = decode(job.sources)
    seconds = clock() - start
    check_lengths(job, lengths, len(job.sources) * job.size)
    return seconds


def run_to_first_line(job: Job, *command: object) -> tuple[float, str]:
    """The seconds until the command prints a line, and what it prints after that.

    CPU time is known only once the command has ended, so it includes the ending.
    """
    for file in job.part.iterdir():  # so that each side finds its files in the system's cache
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True) as child:
        print(*job.sources, file=child.stdin)
        child.stdin.close()
        child.stdout.readline()
        seconds = time.perf_counter() - start
        rest = child.stdout.read()
    if child.returncode:
        sys.exit(child.returncode)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime if job.cpu_time else seconds, rest


def time_our_command(job: Job) -> float:
    from fairseq_wumbr.formats.pool_file import read_pool_file

    with tempfile.TemporaryDirectory() as folder:
        pool = Path(folder, "pool.jsonl")
        flags = "--beam", BEAM, "--output", pool, f"--fairseq-flags={' '.join(our_flags(job))}"
        seconds, _ = run_to_first_line(job, WUMBR, "translate", job.part, *flags)
        (record,) = read_pool_file(pool)
    check_lengths(job, pool_lengths(record.pool), BEAM)
    return seconds


def time_transformers_script(job: Job) -> float:
    script = Path(__file__).with_name("published_script.py")
    options = json.dumps(generate_options(job, load_tokenizer(job)))
    seconds, length = run_to_first_line(job, sys.executable, script, job.part, options)
    check_lengths(job, [int(length)], 1)
    return seconds


def main(job: Job) -> None:
    if not job.first_line:
        report(time_decoding(job), peak_resident_bytes())
        return
    seconds = time_our_command(job) if job.side == "ours" else time_transformers_script(job)
    report(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
