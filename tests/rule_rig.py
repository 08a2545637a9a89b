"""Dev sets whose best rule is known, and `wumbr` run in this process."""

import json
import logging
import random
from pathlib import Path

import pytest

from fairseq_wumbr.cli.main import main

WORDS = [
    first + second
    for first in ("ba", "ke", "mi", "no", "su")
    for second in ("dar", "lek", "mo", "nit", "pus", "r")
]


@pytest.fixture
def wumbr(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Returns the lines it prints, and keeps `messages`."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("fairseq_wumbr")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def wumbr(words, *more):
        main([*words.split(), *map(str, more)])
        output, wumbr.messages = capsys.readouterr()
        return output.split("\n")[:-1]

    return wumbr


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def read_json(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def read_records(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def noisy_lists(sentences, seed, size=6):
    """Each reference, with `size` pairs of a damaged copy and the number of its errors.

    Copies share their mistakes, as a model's hypotheses do, so that agreement can mislead.
    """
    rng = random.Random(seed)
    for _ in range(sentences):
        reference, copies = rng.sample(WORDS, rng.randint(8, 14)), []
        mistakes = [(place, rng.choice(WORDS)) for place in range(5)]
        for _ in range(size):
            words, errors = reference[: rng.randint(-3, -1)], rng.randint(0, 4)
            for place, mistake in rng.sample(mistakes, errors):
                words[place] = mistake
            copies.append((" ".join(words), errors))
        yield " ".join(reference), copies


def write_nbest(name, sentences=120, seed=0, size=6):
    """`Good0` counts a hypothesis's errors. `Noise0` and the order of the list say nothing."""
    rng, lines, references = random.Random(-seed), [], []
    for number, (reference, copies) in enumerate(noisy_lists(sentences, seed, size)):
        references.append(reference)
        for rank, (text, errors) in enumerate(copies):
            features = f"Good0= {-errors} Noise0= {rng.random():.3f} {rng.random():.3f}"
            lines.append(f"{number} ||| {text} ||| {features} ||| {-rank}")
    write(name, lines)
    write(f"{name}.ref", references)
    return references


def write_rule(name, weights, signature="M:1|N:var", predictor=None, **fields):
    confidence = {"metric": "chrf", "intercept": 10, "weights": predictor or {}}
    rule = {"version": 1, "weights": weights, "confidence": confidence, "settings": {}}
    return write(name, [json.dumps(rule | {"signature": signature} | fields)])
