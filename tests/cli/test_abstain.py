"""`wumbr abstain`, on pools that `wumbr rerank` writes from samples of varying noise."""

import json
import random
import re
from statistics import fmean
from xml.etree import ElementTree

import pytest
import sacrebleu
from command_rig import wumbr
from harness import run

WORDS = [f"w{index}" for index in range(50)]
SIZE = 300


def make_split(folder, name, seed, noise):
    """Writes NAME.ref, the samples NAME.raw, and the reranked NAME.pool."""
    rng = random.Random(seed)
    references, lines = [], []
    for index in range(SIZE):
        words, rate = rng.choices(WORDS, k=rng.randint(6, 12)), rng.uniform(*noise)
        hypotheses = [
            {
                "text": " ".join(rng.choice(WORDS) if rng.random() < rate else w for w in words),
                "member": sample // 3,
                "logprob": -rng.uniform(1, 9),
            }
            for sample in range(6)
        ]
        references.append(" ".join(words))
        lines.append(json.dumps({"id": index, "hypotheses": hypotheses}))
    (folder / f"{name}.ref").write_text("\n".join(references) + "\n")
    (folder / f"{name}.raw").write_text("\n".join(lines) + "\n")
    run("wumbr", "rerank", f"{name}.raw", "--output", f"{name}.pool", cwd=folder)


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    make_split(folder, "dev", 1, (0.05, 0.6))
    make_split(folder, "test", 2, (0.05, 0.6))
    make_split(folder, "foreign", 3, (0.5, 0.9))
    return folder


@pytest.fixture(autouse=True)
def folder(splits, tmp_path, monkeypatch):
    for path in splits.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def lines(path):
    with open(path) as file:
        return file.read().splitlines()


def records(path):
    return [json.loads(line) for line in lines(path)]


def write(path, edited):
    path.write_text("".join(json.dumps(record) + "\n" for record in edited))


def fit(*flags):
    run("wumbr", "abstain", "fit", "dev.pool", "--output", "t.json", *flags)
    return json.loads("".join(lines("t.json")))


def answers(split):
    """(output, reference) for each input that t.json lets through."""
    outputs = run("wumbr", "rerank", f"{split}.raw", "--abstain", "t.json").stdout.splitlines()
    return [pair for pair in zip(outputs, lines(f"{split}.ref"), strict=True) if pair[0]]


@pytest.mark.parametrize(
    "metric, corpus, sentence",
    [
        ("bleu", sacrebleu.corpus_bleu, sacrebleu.sentence_bleu),
        ("chrf", sacrebleu.corpus_chrf, sacrebleu.sentence_chrf),
    ],
)
def test_curves_equal_sacrebleu_on_what_is_kept(metric, corpus, sentence):
    command = ["abstain", "curve", "dev.pool", "-r", "dev.ref", "--metric", metric, "--json"]
    curves = json.loads(run("wumbr", *command).stdout)["curves"]
    pairs = list(zip(records("dev.pool"), lines("dev.ref"), strict=True))

    def logprob(record):
        return fmean(h["logprob"] for h in record["hypotheses"] if h["text"] == record["output"])

    orders = {
        "best": lambda record, _: -record["confidence"]["best"],
        "mean": lambda record, _: -record["confidence"]["mean"],
        "disagreement": lambda record, _: record["confidence"]["disagreement"],
        "logprob": lambda record, _: -logprob(record),
        "logprob/char": lambda record, _: -logprob(record) / (len(record["output"]) + 1),
        "length": lambda record, _: len(record["output"]),
        "oracle": lambda record, reference: -sentence(record["output"], [reference]).score,
    }
    assert set(curves) == {*orders, "random"}
    for name, order in orders.items():
        ranked = sorted(pairs, key=lambda pair: order(*pair))
        keys = [order(*pair) for pair in ranked]
        # The first coverage from a half upwards that does not part a tie.
        percent = next(p for p in range(50, 100) if keys[3 * p] - keys[3 * p - 1] > 1e-9)
        kept = ranked[: 3 * percent]
        expected = corpus([r["output"] for r, _ in kept], [[reference for _, reference in kept]])
        assert curves[name]["quality"][percent - 1] == pytest.approx(expected.score), name
        assert curves[name]["area"] == pytest.approx(fmean(curves[name]["quality"]))
    assert curves["oracle"]["area"] > curves["mean"]["area"] > curves["random"]["area"] + 5


def test_the_table_and_the_plot_leave_out_what_the_pool_lacks(folder):
    edited = records("dev.pool")
    del edited[7]["confidence"]["disagreement"]
    edited[7]["signature"] = edited[7]["signature"].replace("M:2", "M:1")
    write(folder / "dev.pool", edited)
    result = run("wumbr", "abstain", "curve", "dev.pool", "-r", "dev.ref", "--plot", "p.svg")
    header, *rows = (line.split() for line in result.stdout.split("\n\n")[0].splitlines())
    whole = sacrebleu.corpus_bleu([each["output"] for each in edited], [lines("dev.ref")])

    assert header[-2:] == ["100%", "area"]
    assert {row[-2] for row in rows} == {f"{whole.score:.1f}"}
    assert "no curve for disagreement" in result.stderr
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
    legend = re.findall(r"<!-- (\S+) \([\d.]+\) -->", (folder / "p.svg").read_text())
    assert legend == [row[0] for row in rows] and "disagreement" not in legend


@pytest.mark.parametrize("score", ["best", "mean", "disagreement"])
def test_a_coverage_holds_on_dev_and_carries_over(score):
    assert fit("--coverage", 0.8, "--score", score)["fit"]["dev_coverage"] == 0.8
    assert len(answers("dev")) == 0.8 * SIZE
    assert 0.7 < len(answers("test")) / SIZE < 0.9


def test_a_threshold_rejects_noisier_input_and_refuses_other_settings():
    fit("--coverage", 0.8)
    assert len(answers("foreign")) < 0.2 * SIZE
    flags = ["--abstain", "t.json", "--estimator", "blocks"]
    result = run("wumbr", "rerank", "test.raw", *flags, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "t.json was fitted under other settings (estimator was pooled" in result.stderr


def test_a_minimum_quality_holds_on_new_data_and_more_confidence_costs_coverage():
    def quality(pairs):
        return fmean(sacrebleu.sentence_bleu(text, [reference]).score for text, reference in pairs)

    everything = zip([r["output"] for r in records("test.pool")], lines("test.ref"), strict=True)
    assert quality(everything) < 75
    sure = fit("--min-quality", 75, "-r", "dev.ref", "--confidence", 1 - 1e-9)["fit"]
    usual = fit("--min-quality", 75, "-r", "dev.ref")["fit"]
    assert 0 < sure["dev_coverage"] < usual["dev_coverage"]
    assert usual["dev_quality"] == pytest.approx(quality(answers("dev")))
    assert quality(answers("test")) > 75


def test_ties_that_swell_the_coverage_are_refused(folder):
    edited = [{**each, "confidence": {"best": 1, "mean": 1}} for each in records("dev.pool")]
    write(folder / "dev.pool", edited)
    fit = "abstain", "fit", "dev.pool", "--coverage", 0.5, "--output", "t.json"
    assert "passes 0% or 100% of them, and not --coverage 0.5" in wumbr(*fit).error
    assert not (folder / "t.json").exists()
    assert "300 of 300" in wumbr(*fit, "--force").stderr


@pytest.mark.parametrize(
    "args, change, message",
    [
        ("fit dev.pool --coverage 80", {}, "--coverage must be above 0 and below 1"),
        ("fit dev.pool --coverage nan", {}, "--coverage must be"),
        ("fit dev.pool --coverage .8 --confidence .9", {}, "--confidence has no effect"),
        ("fit dev.pool --min-quality 50", {}, "give --reference"),
        ("fit dev.pool --min-quality 99.9 -r dev.ref", {}, "no threshold can be shown"),
        ("fit t.json --coverage .8", {}, "would replace an input"),
        ("fit dev.ref --coverage .8", {}, "dev.ref is not a pool file"),
        ("fit dev.pool --coverage .8", {"confidence": None}, 'line 1: .*"confidence"'),
        ("fit dev.pool --coverage .8", {"signature": "N:9"}, "line 2: the settings .* differ"),
        (
            "fit dev.pool --coverage .8 --score disagreement",
            {"confidence": {"best": 1, "mean": 1}},
            "needs several members",
        ),
        ("curve dev.pool -r dev.ref --plot t.json", {}, "must end in .png"),
        ("curve dev.pool -r t.json --plot p.png", {}, "t.json has 1 line"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(folder, args, change, message):
    first, *rest = records("dev.pool")
    write(folder / "dev.pool", [{**first, **change}, *rest])
    (folder / "t.json").write_text("the old threshold")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    output = ["--output", "t.json"] * args.startswith("fit")
    result = wumbr("abstain", *args.split(), *output)
    assert result.stderr == "" and re.fullmatch(f"error: .*{message}.*", result.error)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
