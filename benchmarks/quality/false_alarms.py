"""Counts how often the checks of input files refuse good files, and how often they find faults.

    python benchmarks/quality/false_alarms.py DATA [POOL REFERENCE]...

DATA has multi30k/, iwslt14/, wmt14/, wmt22/, tatoeba/, nbest/ and human/. Each further pair is a
pool file of your own, such as a weak model's, with its references. Every pair of files is checked
whole and in pieces, and then with each fault put in.
"""

import argparse
import gzip
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from fairseq_wumbr.core.alignment import (
    Lines,
    check_in_step,
    check_lengths_in_step,
    check_references,
    find_lists,
)
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.systems import read_system
from fairseq_wumbr.formats.detection import find_layout
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.plain_text import parse_plain_text
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "stages"))
from alignment import check_alignment  # the pipelines' check of a corpus

# A data set's name, its sources, its references, and its systems' outputs.
DataSet = tuple[str, list[str] | None, list[list[str]], list[list[str]]]
Check = Callable[[list[str], list[str]], None]

PIECES = (20, 100, 500)
FAULTS: dict[str, Callable[[list[str]], list[str]]] = {
    "shifted by a line": lambda lines: [*lines[1:], lines[0]],
    "shifted from the middle": lambda lines: [
        *lines[: len(lines) // 2],
        *lines[len(lines) // 2 + 1 :],
        "The end.",
    ],
    "shuffled": lambda lines: random.Random(1).sample(lines, len(lines)),
}


def text(path: Path) -> list[str]:
    return list(read_lines(path))


def data_sets(data: Path, own: list[Path]) -> Iterator[DataSet]:
    for name in ("multi30k", "iwslt14", "wmt14"):
        for source in sorted((data / name).glob("*.de")):
            yield source.stem, text(source), [text(source.with_suffix(".en"))], []
    for folder in sorted((data / "wmt22").glob("*-*")):
        sources, references, systems = (
            list(map(text, sorted(folder.glob(f"*.{kind}.*")))) for kind in ("src", "ref", "hyp")
        )
        yield folder.name, sources[0], references, systems
    folder = data / "tatoeba"
    systems = [text(folder / "ancestral5.fr")[::5], text(folder / "beam10.fr")[::10]]
    yield "tatoeba", text(folder / "source.en"), [text(folder / "reference.fr")], systems
    lists = Input.open(data / "nbest" / "moses_scorer.nbest").records()
    tops = [record.pool.hypotheses[0].text for record in lists]
    # Its outputs are in lower case and its references are not, which is rightly refused.
    references = [line.lower() for line in text(data / "nbest" / "moses_scorer.ref")]
    yield "moses", None, [references], [tops]
    for path in sorted((data / "human").glob("*.gz")):
        yield rated_set(path)
    for pool, reference in zip(own[::2], own[1::2], strict=True):
        system = read_system(pool)
        yield pool.name, system.sources, [text(reference)], [system.outputs]


def rated_set(path: Path) -> DataSet:
    """A rated WMT set, cut down to the segments that all of its main systems translated."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    outputs = [{each["system"]: each["text"] for each in row["outputs"]} for row in rows]
    counts = Counter(name for each in outputs for name in each)
    names = [name for name, count in counts.items() if count > 0.9 * len(rows)]
    whole = [i for i, each in enumerate(outputs) if all(name in each for name in names)]
    sources, references = ([rows[i][key] for i in whole] for key in ("source", "reference"))
    return path.name, sources, [references], [[outputs[i][name] for i in whole] for name in names]


def pairs(data_set: DataSet) -> Iterator[tuple[str, Check, list[str], list[str]]]:
    """Each check, with two files that belong together."""
    _, sources, references, systems = data_set
    for outputs in systems:
        for each in references:
            yield "outputs and references", _references, outputs, each
    for one, other in pairwise(systems):
        yield "two systems", lambda a, b: check_in_step(Lines("a", a), Lines("b", b)), one, other
    for each in [*references, *systems] if sources else []:
        yield "sources and outputs", _lengths, sources, each
    for each in references if sources else []:
        yield "a pipeline's corpus", _corpus, sources, each


def lists(data: Path, own: list[Path]) -> Iterator[tuple[str, list[str], int]]:
    """Files with several lines for each source, and how many."""
    for name, size in (("ancestral5.fr", 5), ("beam10.fr", 10)):
        yield name, text(data / "tatoeba" / name), size
    for name, _, _, systems in data_sets(data, []):
        if len(systems) > 2:
            yield name, [line for row in zip(*systems, strict=True) for line in row], len(systems)
    for pool in own[::2]:
        pools = [record.pool for record in Input.open(pool).records() if not record.skipped]
        if (size := min(len(each.hypotheses) for each in pools)) > 1:
            yield pool.name, [h.text for each in pools for h in each.hypotheses[:size]], size


def _lists(lines: list[str], _: list[str], size: int) -> None:
    list(parse_plain_text(lines, "lists", size, "-n", ReadOptions()))


def _references(outputs: list[str], references: list[str]) -> None:
    check_references([Lines("outputs", outputs)], Lines("references", references), None, False)


def _lengths(sources: list[str], outputs: list[str]) -> None:
    check_lengths_in_step(Lines("sources", sources), Lines("outputs", outputs))


def _corpus(*sides: list[str]) -> None:
    check_alignment("ab", [[len(line) for line in side] for side in sides], "test", force=False)


def alarm(check: Check, one: list[str], other: list[str]) -> str | None:
    try:
        check(one, other)
    except WumbrError as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("own", type=Path, nargs="*")
    args = parser.parse_args()
    found: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for data_set in data_sets(args.data, args.own):
        name, sources, references, systems = data_set
        for label, check, one, other in pairs(data_set):
            runs = [slice(None)]
            for size in PIECES:
                starts = range(0, len(one) - size, max(size, len(one) // 5))
                runs += [slice(start, start + size) for start in starts]
            for run in runs:
                message = alarm(check, one[run], other[run])
                found[label]["whole" if run.stop is None else "pieces"].append(bool(message))
                if message:
                    print(f"false alarm in {name}, {run}: {message}", file=sys.stderr)
            for fault, spoil in FAULTS.items():
                found[label][fault].append(bool(alarm(check, one, spoil(other))))
        for outputs in systems if sources else []:
            stopped = alarm(_references, outputs, sources)
            found["outputs and references"]["the source"].append(bool(stopped))
        for lines in [*references, *systems, *([sources] if sources else [])]:
            for size in (*PIECES, 1000):
                for start in range(0, len(lines) - size, max(size, len(lines) // 5)):
                    piece = [line for line in lines[start : start + size] if line.strip()]
                    refused = find_layout(piece) or find_lists(piece)
                    found["the layout of text"]["pieces"].append(bool(refused))
                    if refused:
                        print(f"false alarm in {name}, from {start}: {refused}", file=sys.stderr)

    for name, lines, size in lists(args.data, args.own):
        for start in range(0, len(lines) - 20 * size, max(20, len(lines) // size // 20) * size):
            piece = lines[start : start + 200 * size]
            message = alarm(partial(_lists, size=size), piece, [])
            found["lists of `-n` lines"]["pieces"].append(bool(message))
            if message:
                print(f"false alarm in {name}, from {start}: {message}", file=sys.stderr)
            stopped = alarm(partial(_lists, size=size), FAULTS["shifted by a line"](piece), [])
            found["lists of `-n` lines"]["shifted by a line"].append(bool(stopped))

    columns = ["whole", "pieces", *FAULTS, "the source"]
    print(f"| Check | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for label, results in found.items():
        cells = [f"{sum(r):,} of {len(r):,}" if (r := results[c]) else "" for c in columns]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
