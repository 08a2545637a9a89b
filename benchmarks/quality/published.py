"""Whether the built-in rule helps a published model: t5-small, English to German, on news.

    python benchmarks/quality/published.py DATA OUT [--sentences 320]

The sentences are spread evenly over the lines of newstest2014 that builtin_rule.py does not test
on. Nothing was chosen on them. CTranslate2 makes the beam searches, in float32. It has no epsilon
sampling, so the Hugging Face example draws the pseudo-references. The searches stay in OUT, and a
second run uses them again.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import ctranslate2
from commands import rerank, run, write_lines
from scoring import METRICS, paired_gain
from systems import EXAMPLES, NEWS, T5, T5_PREFIX
from transformers import AutoTokenizer

from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.mbr.builtin_rule import BEAM, REFERENCES

PLAIN_BEAM = 5
BATCH_SIZE = 16


def test_lines(data: Path, language: str, count: int) -> list[str]:
    name, step = NEWS["test"]
    lines = read_lines(data / "wmt14" / f"{name}.{language}")
    unused = [line for number, line in enumerate(lines) if number % step]
    count = min(count, len(unused))
    return [unused[place * len(unused) // count] for place in range(count)]


def beam_search(sources: Sequence[str], size: int, converted: Path) -> list[list[dict]]:
    """Each source's n-best list, as a pool file has it."""
    if not converted.exists():
        ctranslate2.converters.TransformersConverter(T5).convert(str(converted))
    tokenizer = AutoTokenizer.from_pretrained(T5)
    results = ctranslate2.Translator(str(converted), intra_threads=1).translate_batch(
        [tokenizer.tokenize(T5_PREFIX + source, add_special_tokens=True) for source in sources],
        max_batch_size=BATCH_SIZE,
        beam_size=size,
        num_hypotheses=size,
        return_scores=True,
        return_end_token=True,
    )

    def hypothesis(tokens: list[str], score: float) -> dict:
        """CTranslate2's score is the mean log-probability of the tokens."""
        text = tokenizer.decode(tokenizer.convert_tokens_to_ids(tokens), skip_special_tokens=True)
        return {"text": text, "logprob": score * len(tokens), "score": score}

    return [list(map(hypothesis, each.hypotheses, each.scores)) for each in results]


def draw_samples(sources: Sequence[str], folder: Path) -> list[list[dict]]:
    """Each source's pseudo-references. The example always searches too, so its beam is 1."""
    source, pool = write_lines(folder / "source.en", sources), folder / "example.jsonl"
    if not pool.exists():
        flags = "--prefix", T5_PREFIX, "--beam", 1, "--batch-size", BATCH_SIZE
        run(sys.executable, EXAMPLES / "huggingface" / "write_pool.py", T5, source, pool, *flags)
    records = sorted(map(json.loads, read_lines(pool)), key=lambda record: record["id"])
    return [record["references"] for record in records]


def write_pools(path: Path, **fields: Sequence[object]) -> Path:
    """Each of `fields` has a value for every sentence."""
    records = (
        {"version": 1, "id": number, **dict(zip(fields, values, strict=True))}
        for number, values in enumerate(zip(*fields.values(), strict=True))
    )
    return write_lines(path, map(json.dumps, records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sentences", type=int, default=320)
    args = parser.parse_args()
    sources, references = (test_lines(args.data, code, args.sentences) for code in ("en", "de"))
    converted, folder = args.out / "t5-ctranslate2", args.out / f"t5-{len(sources)}"
    folder.mkdir(parents=True, exist_ok=True)

    samples = draw_samples(sources, folder)
    sampled = write_pools(folder / "samples.jsonl", hypotheses=samples)
    plain, pool = folder / "plain.jsonl", folder / "pool.jsonl"
    if not plain.exists():
        write_pools(plain, hypotheses=beam_search(sources, PLAIN_BEAM, converted))
    if not pool.exists():
        write_pools(pool, hypotheses=beam_search(sources, BEAM, converted), references=samples)

    rule = rerank(pool, "--rule", "builtin")
    others = {
        f"beam {PLAIN_BEAM}": rerank(plain, "--utility", "none"),
        f"beam {BEAM}": rerank(pool, "--utility", "none"),
        "plain MBR with BLEU, on the rule's pool": rerank(pool, "--utility", "bleu"),
        "plain MBR with chrF, on the rule's pool": rerank(pool, "--utility", "chrf"),
        f"plain MBR with BLEU, on the {REFERENCES} samples": rerank(sampled, "--utility", "bleu"),
    }
    print("| The rule, over | Its BLEU / chrF | BLEU gain | chrF gain | Lines changed |")
    print("|---|--:|--:|--:|--:|")
    for label, lines in others.items():
        bleu, chrf = (paired_gain(metric, [rule], [lines], references) for metric in METRICS)
        changed = sum(one != other for one, other in zip(rule, lines, strict=True)) / len(rule)
        cells = f"{bleu[0]:.1f} / {chrf[0]:.1f} | {bleu[1]} | {chrf[1]} | {changed:.0%}"
        print(f"| {label} | {cells} |")


if __name__ == "__main__":
    main()
