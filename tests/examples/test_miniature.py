"""The pipeline in miniature, from a user's raw text to the report. It is killed on the way."""

import json
import re
import shutil

import pytest
import sacrebleu
from harness import run
from pipeline_rig import (
    BARE,
    TEST_SIZE,
    TINY,
    kill_when,
    lines_of,
    pipeline,
    report_of,
    unfinished,
    write_own_corpus,
    write_toy_corpus,
)

# isort: split
from run_files import saved_epochs, write_average

from fairseq_wumbr.formats.pool_file import read_pool_file
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

# Each fairseq process takes seconds to start, so one test holds the run and all its checks.
SETTINGS = {
    **TINY,
    "source": "de",
    "target": "zh",
    "posteriors": "snapshot mixture",
    "extras": "rule long_run",
    "aggregations": "seq",
    "figures": "2 3",
    "scaling_members": 2,
    "scaling_samples": 4,
    "searches": "sampling",
    "adam_flags": "",
}


def test_from_raw_text_to_the_report(tmp_path):
    data = write_own_corpus(tmp_path / "raw data", "zh")
    for language, line in (("de", "Hund."), ("zh", "")):
        with (data / f"train.{language}").open("a") as file:
            file.write(f"{line}\n")
    work = tmp_path / "my runs: $HOME's"
    job = ("custom", work, data, SETTINGS)

    kill_when(job, lambda: any(work.glob("train/*.partial/checkpoint2.pt")))
    (killed,) = work.glob("train/*.partial")
    name = killed.name.partition(".")[0]
    assert f"train/{name}" in unfinished(*job) and not (work / "train" / name).exists()

    result = pipeline(*job, "--jobs", 1)
    printed = result.stdout
    assert f"started  train/{name}" in printed
    assert "started  prepare" not in printed
    begun = re.findall(
        r"begin training epoch (\d)", (work / "train" / name / "log.txt").read_text()
    )
    assert begun.count("1") == begun.count("2") == 1 and begun[-1] == "4"

    check_scores(work, data)
    check_the_model_folder(work, data)
    check_extras(work)
    check_words(work, result.stderr)
    check_a_report_made_by_hand_stays(job, work / "report")
    check_members(work)
    check_budgets(work)
    check_what_changes_redo(job)


def check_scores(work, data):
    results = json.loads((work / "report/results.json").read_text())
    bleu = sacrebleu.BLEU(tokenize="zh", references=[lines_of(data / "test.zh")])
    for name, score in results["scores"]["bleu"].items():
        outputs = lines_of(work / "rerank" / name / "stdout.txt")
        assert score == pytest.approx(bleu.corpus_score(outputs, None).score)
    # The models have learned enough for a misaligned line to show.
    outputs = lines_of(work / "rerank/sampling-mean-M1-N8/stdout.txt")
    shifted = bleu.corpus_score(outputs[1:] + outputs[:1], None).score
    assert results["scores"]["bleu"]["sampling-mean-M1-N8"] > 2 * shifted
    assert "，" in "".join(outputs) and "," not in "".join(outputs)
    assert "|tok:zh|" in (work / "rerank/sampling-mean-M1-N8/log.txt").read_text()
    mixture = results["scores"]["bleu"]["sampling-seq-mixture-M2-N4"]
    report = report_of(work)
    assert f"| seq, mixture, pooled | {mixture:.2f} ±" in report
    for figure in ("coverage", "scaling"):
        assert f"({figure}.svg)" in report
        assert (work / f"report/{figure}.pdf").read_bytes().startswith(b"%PDF")


def check_the_model_folder(work, data):
    moved = shutil.copytree(work / "model", work.parent / "moved", ignore=lambda *_: ["in"])
    outputs = run("wumbr", "translate", moved, data / "test.de").stdout.splitlines()
    bleu = sacrebleu.BLEU(tokenize="zh", references=[lines_of(data / "test.zh")])
    shifted = bleu.corpus_score(outputs[1:] + outputs[:1], None).score
    assert bleu.corpus_score(outputs, None).score > 2 * shifted


def check_extras(work):
    # The long run took over the first seed's epochs, and trained only the rest.
    long, seed = work / "extend/long", work / "train/ivon-1"
    assert list(json.loads((long / "run.json").read_text())["scores"]) == list("12345678")
    own_log = (long / "log.txt").read_text().partition("that was the log of")[2]
    assert re.findall(r"begin training epoch (\d+)", own_log) == list("5678")

    # The slow test of trained runs decodes with an average; here only its weights are checked.
    epochs = list(saved_epochs(seed).values())[-2:]
    write_average(epochs, average := work / "average.pt")
    mean, *two = (read_checkpoint(path)["model"] for path in (average, *epochs))
    name = "decoder.layers.0.fc1.weight"
    assert mean[name].allclose((two[0][name] + two[1][name]) / 2)
    assert not mean[name].allclose(two[0][name])

    dev = read_pool_file(work / "decode/sampling-mean-M1-N4-dev/pool.jsonl.gz")
    assert [record.pool.source for record in dev] == lines_of(work / "fetch/raw/valid.de")
    assert "|rule:" in (work / "rerank/sampling-mean-M1-N4-rule/log.txt").read_text()


def check_words(work, stderr):
    report = report_of(work)
    assert report.startswith("# de to zh\n")
    for label in ("best mean, tuned rule", "long run, N = 4", "best mean, built-in rule"):
        assert f"\n| {label} | " in report
    assert "prepare: 1 of 601 training pairs are left out" in stderr
    assert "prepare: 1 of 601 training pairs are left out" in report
    assert "optimizer ivon, lr 0.6, ess " in report and "hessian estimator mirrored" in report
    assert "trained with the default recipe, changed by --lr 0.6" in report
    assert "Rule for sampling-mean-M1-N4" in report
    logged = re.search(r"num. trained: ([\d,]+)", (work / "train/ivon-1/log.txt").read_text())
    # fairseq 0.12.2 also counts an unused copy of the encoder layer's six matrices and biases.
    assert f"{int(logged[1].replace(',', '')) - 6 * (32 * 32 + 32):,} parameters" in report


def check_a_report_made_by_hand_stays(job, folder):
    """Users run `wumbr report` again once they have COMET."""
    (folder / "report.md").write_text("mine")
    assert "started" not in pipeline(*job).stdout
    assert (folder / "report.md").read_text() == "mine"


def check_members(work):
    """The best run comes first, by the validation losses that fairseq itself logged."""
    losses = {}
    for name in ("ivon-1", "ivon-2"):
        log = (work / "train" / name / "log.txt").read_text()
        losses[name] = min(map(float, re.findall(r"'valid' subset \| loss ([\d.]+)", log)))
    best = (work / "train" / min(losses, key=losses.get)).resolve()
    assert (work / "choose/runs/1.pt").resolve().parent == best
    snapshots = {(work / f"choose/snapshots/{number}.pt").resolve() for number in (1, 2)}
    assert len(snapshots) == 2
    assert snapshots <= {path for epoch, path in saved_epochs(best).items() if epoch >= 2}


def check_budgets(work):
    experiment = json.loads((work / "experiment/experiment.json").read_text())
    counts = {name: each["comparisons"] / TEST_SIZE for name, each in experiment["systems"].items()}
    pairs = {
        row["label"]: (counts[row["system"]], counts.get(row["baseline"]))
        for row in experiment["tables"][0]["rows"]
    }
    assert pairs["seq, mixture, pooled"] == (8**2, 8**2)
    assert pairs["seq, mixture, blocks"] == (2 * 4**2, 6**2)
    # Three rows and a curve's points come from one run of the best mean.
    assert (
        len([path for path in work.glob("decode/sampling-mean-*[0-9]") if path.is_symlink()]) == 1
    )


def check_what_changes_redo(job):
    def stages(**changes):
        return unfinished(*job[:3], {**SETTINGS, **changes})

    assert stages(report_flags="--neural labse") == {"report"}
    assert stages(title="Mine") == {"experiment", "report"}
    redone = stages(rerank_flags="--utility chrf")
    assert {name.partition("/")[0] for name in redone} == {"rerank", "experiment", "report"}
    redone = stages(adam_flags="--lr 0.001")
    assert redone == {
        "train/adam",
        "decode/sampling-adam-M1-N4",
        "rerank/sampling-adam-M1-N4",
        "experiment",
        "report",
    }
    assert {"prepare", "train/ivon-2"} <= stages(subwords=80)
    assert not {"train/ivon-1", "train/ivon-2"} & stages(seeds="1 2 3", average_epochs=2)
    # The same text in another place is fetched again, and that is all.
    moved = job[0], job[1], job[2].rename(job[2].with_name("moved data")), SETTINGS
    assert "0 of " in pipeline(*moved, "--until", "fetch").stdout
    assert unfinished(*moved) == set()


@pytest.mark.slow
def test_beam_rows_without_mbr_are_stock_fairseq(tmp_path):
    data, work = write_toy_corpus(tmp_path / "raw"), tmp_path / "work"
    beam = {"searches": "beam", "aggregations": "tok", "figures": "1"}
    pipeline("multi30k", work, data, TINY | BARE | beam, "--only", "table1", "--only", "figure1")
    assert re.findall("^## (?:Table|Figure) .", report_of(work), re.M) == [
        "## Table 1",
        "## Figure 1",
    ]
    for name, path, size in (("mean-M1", "1.pt", 5), ("tok-mixture-M2", "1.pt:2.pt", 4)):
        flags = ["--path", path, "--beam", size, "--max-len-b", 12, "--remove-bpe", "sentencepiece"]
        stock = run("fairseq-generate", work / "prepare/bin", *flags, cwd=work / "choose/runs")
        found = dict(re.findall(r"^D-(\d+)\t.*\t(.*)$", stock.stdout, re.M))
        expected = [found[str(index)] for index in range(TEST_SIZE)]
        assert lines_of(work / f"rerank/beam-{name}-N{size}-top/stdout.txt") == expected


@pytest.mark.slow
def test_a_killed_decode_carries_on(tmp_path):
    data, work = write_toy_corpus(tmp_path / "raw"), tmp_path / "work"
    flags = f"{TINY['decode_flags']} --batch-size 1"
    job = ("multi30k", work, data, TINY | BARE | {"decode_flags": flags, "posteriors": ""})
    name = "sampling-mean-M1-N8"

    def has_begun():
        kept = work.glob(f"decode/{name}.*.partial/pool.jsonl.gz.resume")
        return any(path.read_bytes().count(b"\n") > 1 for path in kept)

    kill_when(job, has_begun)
    folder = work / "decode" / name
    assert not folder.exists()
    pipeline(*job, "--jobs", 1)
    assert "resuming after the" in (folder / "log.txt").read_text()
    systems = json.loads((work / "experiment/experiment.json").read_text())["systems"]
    assert systems[name]["seconds"] is None and systems["builtin-mean-M1-N8"]["seconds"] > 0
    assert "resumed have no times" in report_of(work)

    resumed = (folder / "pool.jsonl.gz").read_bytes()
    shutil.rmtree(folder.resolve())
    pipeline(*job, "--until", "decode")
    assert (folder / "pool.jsonl.gz").read_bytes() == resumed
