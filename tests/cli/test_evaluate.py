"""`wumbr evaluate` against the `sacrebleu` command."""

import gzip
import json
import random
import re
import tracemalloc
from itertools import permutations
from statistics import fmean

import pytest
import sacrebleu
from command_rig import wumbr
from harness import run

WORDS = ["a", "the", "Dog", "dog", "runs", "park", "über", "草地", "in,", "red", "<unk>", "sits."]
SIZE = 40


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    base = [rng.choices(WORDS, k=rng.randint(3, 12)) for _ in range(SIZE)]

    def noisy(rate):
        return [" ".join(rng.choice(WORDS) if rng.random() < rate else w for w in s) for s in base]

    texts = {"ref": noisy(0), "ref2": noisy(0.2), "a": noisy(0.3), "b": noisy(0.3), "c": noisy(0.6)}
    texts["a"][0] = ""
    texts["a"][5] += "\u2028more\x0cand\x85more"
    return texts


@pytest.fixture
def folder(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    records = [
        {
            "id": index,
            "total": SIZE,
            "output": texts["b"][index],
            "abstained": index < 3,
            "hypotheses": [
                {"text": text, "member": member}
                for member, name in enumerate("abc")
                for text in (texts[name][index], "a later sample")
            ],
        }
        for index in reversed(range(SIZE))
    ]
    (tmp_path / "pool").write_text("".join(json.dumps(each) + "\n" for each in records))
    return tmp_path


def evaluate(*args, **kwargs):
    return json.loads(run("wumbr", "evaluate", *args, "--json", **kwargs).stdout)


def score(result, metric="bleu", system=0):
    return result["systems"][system]["scores"][metric]["score"]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("", "-m bleu chrf"),
        (
            "--metrics bleu,chrf++ --tokenize zh --lowercase",
            "-m bleu chrf --chrf-word-order 2 -tok zh -lc --chrf-lowercase",
        ),
    ],
)
def test_scores_and_signatures_equal_sacrebleus(folder, ours, theirs):
    result = evaluate("a", "-r", "ref", "-r", "ref2", *ours.split())
    expected = json.loads(
        run("sacrebleu", "ref", "ref2", "-i", "a", "-w", 8, *theirs.split()).stdout
    )
    for metric, each in zip(result["signatures"], expected, strict=True):
        assert score(result, metric) == pytest.approx(each["score"], abs=1e-7)
        assert result["signatures"][metric] == each["signature"]


def test_the_bootstrap_equals_sacrebleus(folder):
    result = evaluate("a", "b", "c", "-r", "ref", "--resamples", 300)
    flags = "-m bleu chrf --paired-bs --paired-bs-n 300 -f text -w 2"
    table = run("sacrebleu", "ref", "-i", "a", "b", "c", *flags.split()).stdout
    # Both come row by row, BLEU before chrF.
    cells = [cell for row in result["systems"] for cell in row["scores"].values()]
    assert re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)", table) == [
        (f"{cell['score']:.2f}", f"{cell['interval']:.2f}") for cell in cells
    ]
    assert re.findall(r"\(p = ([\d.]+)\)", table) == [f"{c['p_value']:.4f}" for c in cells[2:]]
    printed = wumbr("evaluate", "a", "b", "c", "-r", "ref", "--resamples", 300).lines[3]
    shown = [f"{c['score']:.2f} ± {c['interval']:.2f} {c['p_value']:.4f}" for c in cells[4:]]
    assert printed.split() == " ".join(["c", *shown]).split()
    assert result["systems"][0]["scores"]["bleu"]["p_value"] is None
    assert result["signatures"]["bootstrap"].startswith("bs:300|seed:12345|")


def test_memory_does_not_grow_with_the_resamples(folder):
    peaks = []
    for resamples in (1, 1, 2000):  # the first run also imports
        tracemalloc.start()
        assert wumbr("evaluate", "a", "b", "-r", "ref", "--resamples", resamples).lines
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 200_000


def test_a_pool_file_counts_as_its_outputs_and_a_copy_is_not_significant(folder):
    printed = run("wumbr", "evaluate", "b", "pool", "-r", "ref", "--metrics", "bleu")
    header, text, pool = (line.split() for line in printed.stdout.splitlines()[:3])
    assert header == ["file", "BLEU", "p"]
    assert pool == ["pool", *text[1:4], "1.0000"]
    assert "pool marks 3 abstention(s)" in printed.stderr


def test_files_as_users_save_them_score_alike(folder):
    for name in ("a", "pool", "ref"):
        saved = b"\xef\xbb\xbf" + (folder / name).read_bytes()[:-1].replace(b"\n", b"\r\n")
        (folder / f"{name}.gz").write_bytes(gzip.compress(saved))
    clean = evaluate("a", "pool", "a", "-r", "ref", "--resamples", 0)
    with open(folder / "a") as piped:
        messy = evaluate("a.gz", "pool.gz", "-", "-r", "ref.gz", "--resamples", 0, stdin=piped)
    assert [row["scores"] for row in messy["systems"]] == [
        row["scores"] for row in clean["systems"]
    ]


def test_diversity_is_100_less_the_mean_bleu_between_members(folder, texts):
    pairs = permutations([texts[name] for name in "abc"], 2)
    expected = pytest.approx(100 - fmean(sacrebleu.corpus_bleu(x, [y]).score for x, y in pairs))
    assert evaluate("a", "pool", "b", "c", "--metrics", "diversity")["diversity"] == [
        {"files": ["pool"], "members": 3, "score": expected},
        {"files": ["a", "b", "c"], "members": 3, "score": expected},
    ]
    table = run("wumbr", "evaluate", "b", "b", "--metrics", "diversity").stdout
    assert table.splitlines()[1].split()[-2:] == ["2", "0.00"]


@pytest.mark.parametrize(
    "args, bad, message",
    [
        ("a bad -r ref", b"one\n", "bad has 1 line.* but a has 40"),
        ("a -r bad", b"one\n", "bad has 1 line.* but a has 40"),
        ("bad -r ref", b"", "bad is empty"),
        ("bad -r ref", b"one\ncaf\xe9\n", "bad, line 2: not UTF-8"),
        ("bad -r ref", b"one\n" + b"x" * 20_001, "bad, line 2: .*limit of 20,000"),
        ("bad -r ref", b'{"id": 0, "hypotheses": [{"text": "x"}]}', 'bad, line 1: .*no "output"'),
        ("bad -r ref", b'{"version": 1, "id": 0, "hypoth', "bad, line 1: .*cut short"),
        ("bad -r ref", b"0 ||| x ||| F0= -1 ||| -1\n", "bad is an n-best list"),
        ("a", b"", "give --reference"),
        ("a -r ref --metrics nist", b"", "--metrics has no 'nist'"),
        ("a -r ref --metrics comet", b"", "give --source"),
        ("a -r ref --comet-model x", b"", "--comet-model applies only to comet"),
        ("a -r ref --tokenize moses", b"", "--tokenize must be one of"),
        ("a --metrics diversity", b"", "two members or more"),
        ("a b -r ref --resamples 9999999", b"", "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_gets_one_message(folder, args, bad, message):
    (folder / "bad").write_bytes(bad)
    result = wumbr("evaluate", *args.split())
    assert (result.stdout, result.warnings) == ("", [])
    assert re.fullmatch(f"error: .*{message}.*", result.error)


def test_the_best_wmt22_system(data_dir):
    stem = data_dir / "wmt22/de-en/generaltest2022.de-en"
    references = ["-r", f"{stem}.ref.A.en", "-r", f"{stem}.ref.B.en"]
    result = evaluate(f"{stem}.hyp.Online-A.en", *references, "--metrics", "bleu")
    assert score(result) == pytest.approx(50.15, abs=0.005)
