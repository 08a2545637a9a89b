"""How close int8 stays to float32 on bart-large-cnn, for us and for CTranslate2.

    python benchmarks/speed/published_precision.py DATA FOLDER [--passages 40]

DATA and FOLDER are those of published.py. There are no reference summaries, so each output is
scored by chrF against our output in float32. The interval is a paired one, at 95%.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import ctranslate2
from published import passages, prepare_models
from published_job import Job, load_tokenizer, our_flags

from fairseq_wumbr import Translator
from fairseq_wumbr.evaluation.bootstrap import interval, resampled
from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions

WORDS, LENGTH, BEAM = 80, 24, 2


def our_outputs(job: Job) -> list[str]:
    translator = Translator(job.part, beam=BEAM, flags=our_flags(job))
    return [each.output for each in translator.translate(job.sources)]


def peers_outputs(job: Job) -> list[str]:
    """It writes no end token, so it takes one step fewer for the same text."""
    tokenizer = load_tokenizer(job)
    results = ctranslate2.Translator(str(job.part), compute_type=job.precision).translate_batch(
        [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(list(job.sources)).input_ids],
        [[job.model.first_token]] * len(job.sources),
        beam_size=BEAM,
        min_decoding_length=job.length - 1,
        max_decoding_length=job.length - 1,
        no_repeat_ngram_size=job.model.no_repeat,
    )
    return [tokenizer.convert_tokens_to_string(each.hypotheses[0][1:]) for each in results]


def stripped(outputs: Sequence[str]) -> list[str]:
    return [output.strip() for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passages", type=int, default=40)
    args = parser.parse_args()

    sources = passages(args.data, args.passages, WORDS)
    exact = Job("ours", str(args.folder / "bart"), sources, LENGTH, threads=1, cpu_time=False)
    ours = replace(exact, precision="int8")
    peer = replace(ours, side="ctranslate2")
    prepare_models(args.folder, [exact, peer])
    expected = stripped(our_outputs(exact))
    outputs = {"ours": stripped(our_outputs(ours)), "CTranslate2": stripped(peers_outputs(peer))}

    scorer = make_scorer("chrf", [expected], None, MetricOptions())
    scores = dict(zip(outputs, scorer(list(outputs.values())), strict=True))
    print("| int8 | Same output as float32 | chrF against it |\n|---|--:|--:|")
    for side, own in outputs.items():
        same = sum(one == other for one, other in zip(own, expected, strict=True))
        print(f"| {side} | {same} of {len(own)} | {scores[side].corpus:.1f} |")
    resamples = resampled(scores)
    low, high = interval(resamples["ours"] - resamples["CTranslate2"])
    print(f"\nOur lead in chrF has the interval [{low:+.1f}, {high:+.1f}].")


if __name__ == "__main__":
    main()
