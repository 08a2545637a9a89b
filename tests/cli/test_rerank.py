import gzip
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import pytest
from harness import BIN, run
from rule_rig import wumbr as wumbr
from sacrebleu.metrics import BLEU

from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.fitted_files import threshold_json


@pytest.fixture
def rerank(wumbr):
    """`wumbr rerank` in this process and in an empty folder. Returns the lines it prints."""

    def rerank(*args):
        lines = wumbr("rerank", *args)
        rerank.messages = wumbr.messages
        return lines

    return rerank


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def lines_of(path):
    return Path(path).read_bytes().decode().removesuffix("\n").split("\n")


def records(path):
    return [json.loads(line) for line in lines_of(path)]


def record(number, *members, **fields):
    entries = [{"text": t, "member": m} for m, texts in enumerate(members) for t in texts]
    return json.dumps({"id": number, "hypotheses": entries, **fields})


def test_files_are_members_and_the_pool_file_holds_everything(rerank):
    write("a", "ca@@ t", "cat")
    write("b", "0 ||| dog ||| F0= -2 ||| -1")
    flags = "a b -n 2 --remove-bpe --utility exact --output pool --source"
    assert rerank(*flags.split(), write("source", "Kat@@ ze"), "--member-weights", "1,3") == ["dog"]
    signature = "utility:exact|estimator:pooled|weighting:uniform|weights:0.25,0.75|M:2|N:2"
    assert records("pool") == [
        {
            "version": 1,
            "id": 0,
            "source": "Katze",
            "output": "dog",
            "confidence": {"best": 75, "mean": 100, "disagreement": 100},
            "abstained": False,
            "hypotheses": [
                *[{"text": "cat", "member": 0, "utility": 25}] * 2,
                {"text": "dog", "member": 1, "logprob": -2, "score": -1, "utility": 75},
            ],
            "signature": f"{signature}|input:text,nbest|v:1",
        }
    ]
    assert f"signature: {signature}" in rerank.messages
    assert "\n1 sentences, 9 comparisons, " in rerank.messages


def test_a_pool_file_names_its_own_members(rerank):
    write("pool", record(0, ["a"], ["b"]))
    rerank("pool", write("text", "c"), "pool", "--output", "joined")
    assert [each["member"] for each in records("joined")[0]["hypotheses"]] == [0, 1, 2, 3, 4]


def test_twelve_sentences_in_two_shards_come_out_in_order(rerank):
    shards = [[f"D-{i}\t-1\tsentence {i}" for i in range(shard, 12, 2)] for shard in (0, 1)]
    assert rerank(write("log", *shards[1], *shards[0])) == [f"sentence {i}" for i in range(12)]


def test_model_weighting_and_model_score_from_a_log(rerank):
    hypotheses = [("a", -1, -9), ("a", -1, -9), ("b", -2, -4), ("c", -0.5, -8)]
    write("log", *(f"D-0\t{score}\t{text}\nP-0\t{p}" for text, score, p in hypotheses))
    assert rerank("log") == ["a"]
    assert rerank("log", "--weighting", "model", "--output", "pool") == ["b"]
    assert rerank("pool", "--utility", "none") == ["c"]


def test_pseudo_references_are_counted_stored_and_reused(rerank):
    write("beam", "a", "b", "c", "d")
    write("samples", "b", "b", "a", "x", "x", "c")
    assert rerank("beam", "-n", 2, "--pseudo-references", "samples", "--output", "p") == ["b", "c"]
    assert "|refs:3|" in rerank.messages
    assert rerank("p") == ["b", "c"]


def test_subset_of_samples_sorted_by_score_is_unbiased(rerank):
    settings = "2024-01-02 03:04:05 | INFO | fairseq_cli.generate | {'sampling': True}"
    write("log", settings, *(f"D-{i}\t-{k}\trank{k}" for i in range(200) for k in range(4)))
    chosen = rerank("log", "--samples", 1)
    counts = Counter(chosen)
    assert len(counts) == 4 and max(counts.values()) < 75
    # The order stays marked as lost in a pool file, and the shuffle is the same each time.
    rerank("log", "--output", "pool")
    assert rerank("pool", "--samples", 1) == chosen
    assert rerank("log", "--samples", 2, "--print", "hypotheses")[::2] == chosen


def test_subset_keeps_draw_order_and_beam_rank(rerank):
    write("pool", record(0, "cba", "fed", "ihg", signature="search:sampling|seed:3"))
    assert rerank("pool", "--samples", 2, "--members", 2, "--print", "hypotheses") == list("cbfe")
    assert "|M:2|N:2|search:sampling|seed:3|" in rerank.messages
    flags = ["-n", 3, "--samples", 2, "--search", "beam", "--print", "hypotheses"]
    assert rerank(write("text", *"cba"), *flags) == list("cb")


def test_ragged_pools_print_a_fixed_number_of_lines(rerank):
    write("pool", record(0, "abbc"), record(1, "de"), record(2, ["f\ng"]))
    assert rerank("pool", "--nbest", 2) == [*"ba", *"de", "f g", "f g"]
    for message in ("N:var", "line 3: fewer than 2 distinct", "line 3: a hypothesis holds a line"):
        assert message in rerank.messages
    assert rerank("pool", "--print", "hypotheses") == [*"abbc", *"dede", *["f g"] * 4]
    assert "line 2: fewer than 4 hypotheses" in rerank.messages

    listed = rerank("pool", "--nbest", 2, "--print", "nbest")
    assert listed[0] == "0 ||| b ||| utility= 50.000000 ||| 50.000000"
    assert rerank(write("list", *listed), "--utility", "none") == ["b", "d", "f g"]


def test_abstention_keeps_lines_aligned_and_is_bound_to_its_settings(rerank):
    write("text", "a", "a", "b", "c", "d", "d")
    rerank("text", "-n", 2, "--output", "dev")
    write("threshold", threshold_json(Threshold("best", 75, records("dev")[0]["signature"]), {}))
    assert rerank("dev", "--abstain", "threshold", "--output", "test") == ["a", "", "d"]
    assert [(r["abstained"], r["output"]) for r in records("test")[:2]] == [
        (False, "a"),
        (True, "b"),
    ]
    assert rerank("dev", "--abstain", "threshold", "--nbest", 2) == ["a", "a", "", "", "d", "d"]
    for flags, change in ((["-n", 3], "N was 2"), (["-n", 2, "--utility", "chrf"], "utility was")):
        with pytest.raises(SystemExit, match=change):
            rerank("text", "--abstain", "threshold", *flags)


def test_removing_sentencepiece_does_not_run_whole_words_together(rerank):
    files = write("pieces", "▁a ▁c at", "c at"), write("words", "a cat", "a dog")
    flags = "-n 2 --remove-bpe sentencepiece --print hypotheses --output pool --source"
    printed = rerank(*files, *flags.split(), write("source", "eine Katze"))
    assert printed == ["a cat", "cat", "a cat", "a dog"]
    assert records("pool")[0]["source"] == "eine Katze"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("two three", "three, line 3: the file goes on, but two ends after 2 sentences"),
        ("three --source two", "three, line 3: the file goes on, but two ends"),
        ("three -n 2", "three, line 3: .* -n 2 does not divide"),
        ("two --pseudo-references three", "three, line 3: .* cannot be shared evenly"),
        ("two --pseudo-references three --pseudo-n 1", "three, line 3: the file goes on"),
        ("absent", "cannot read absent: No such file"),
        (".", "cannot read .: Is a directory"),
        ("- -", "only once"),
        ("two -n 10001", "limit of 10,000"),
        ("pool -n 2", "-n is for plain text"),
        ("two --format pool", "two, line 1: not a whole JSON object"),
        ("two --weighting model", "--weighting model needs the log-probability"),
        ("moses --weighting model", "--weighting model needs the log-probability"),
        ("two two --member-weights 1,2,3", "2 member.*gives 3"),
        ("two --member-weights x", "--member-weights takes numbers"),
        ("two --members 2", "--members 2 is more than the 1"),
        ("two -n 2 --samples 1", "add --search beam"),
        ("two --samples 2 --search beam", "--samples 2 is more than the 1"),
        ("moses --samples 2 --search beam", "--samples 2 is more than the 1"),
        ("pool --search sampling", "its search was beam"),
        ("pool --print hypotheses", "pool, line 2: this pool has 2 hypotheses"),
        ("pool two", "pool, line 2: member 1 is not in the file's first record"),
        ("two --output two", "would replace an input"),
        ("two --output -", "--output cannot be standard output"),
        ("two --output absent/out", "cannot write absent/out"),
    ],
)
def test_mistakes_give_one_message_and_leave_no_file(rerank, flags, message):
    write("two", "a", "b")
    write("three", "a", "b", "c")
    write("moses", "0 ||| a ||| lm: -1 ||| -1")
    write("pool", record(0, "a", signature="search:beam"), record(1, "a", "b"))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        rerank("--output", "out", *flags.split())
    assert sorted(path.name for path in Path().iterdir()) == ["moses", "pool", "three", "two"]


def test_gzip_on_standard_input_in_an_ascii_locale_imports_nothing_heavy(tmp_path):
    path = tmp_path / "text.gz"
    path.write_bytes(gzip.compress("猫\n犬\n犬\n".encode()))
    env = {"PYTHONIOENCODING": "ascii", "PYTHONPROFILEIMPORTTIME": "1"}
    with path.open("rb") as stdin:
        result = run("wumbr", "rerank", "-", "-n", 3, stdin=stdin, env=env)
    assert result.stdout == "犬\n"
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "fairseq"}
    assert " numpy\n" not in run("wumbr", "rerank", "--help", env=env).stderr


def test_own_utility_from_the_working_directory(tmp_path):
    code = "def f(cs, rs, source): return [[c == source for r in rs] for c in cs]"
    for name, lines in {"mine.py": [code], "text": "aab", "source": "b"}.items():
        write(tmp_path / name, *lines)
    flags = "text -n 3 --source source --utility mine:f"
    assert run("wumbr", "rerank", *flags.split(), cwd=tmp_path).stdout == "b\n"


def test_closed_pipe_ends_quietly(tmp_path):
    write(tmp_path / "text", *["word " * 200] * 500)
    command = [BIN / "wumbr", "rerank", "text", "--output", "pool"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        messages = process.stderr.read().splitlines()
    assert [line for line in messages if b"sentences in" not in line] == []
    assert process.returncode == 141
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_is_one_message(tmp_path):
    write(tmp_path / "text", "a")
    result = run("sh", "-c", "wumbr rerank text -n 1 > /dev/full", cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert result.stderr == "error: cannot write to standard output: No space left on device\n"


def assert_winners(winners, pools, step, tokenize="13a"):
    """Every `step`-th winner is the first best candidate of a plain loop over sacreBLEU."""
    bleu = BLEU(effective_order=True, tokenize=tokenize)
    assert len(winners) == len(pools)
    for winner, pool in zip(winners[::step], pools[::step], strict=True):
        scores = [mean(bleu.sentence_score(c, [r]).score for r in pool) for c in pool]
        assert winner == next(
            c for c, s in zip(pool, scores, strict=True) if s > max(scores) - 1e-9
        )


@pytest.mark.parametrize(
    ("name", "size", "step"),
    [
        ("nbest/marian_transformer_bpe.nbest", None, 2),
        ("nbest/marian_wmt16_en-de.nbest", None, 4),
        ("nbest/moses_scorer.nbest", None, 100),
        ("fairseq-logs/hhu_generate_with_log.txt", None, 1),
        ("fairseq-logs/hhu_interactive.txt", None, 1),
        ("tatoeba/ancestral5.fr", 5, 50),
        ("tatoeba/beam10.fr", 10, 125),
    ],
)
def test_real_files(rerank, data_dir, name, size, step):
    pools = {}
    for number, line in enumerate(lines_of(data_dir / name)):
        if size:
            pools.setdefault(number // size, []).append(line)
        elif name.startswith("nbest"):
            words = re.sub("@@( |$)", "", line.split("|||")[1].strip())
            pools.setdefault(int(line.split("|||")[0]), []).append(words)
        elif line.startswith("D-"):
            pools.setdefault(int(line[2:].split("\t")[0]), []).append(line.split("\t")[2])
    winners = rerank(data_dir / name, *(["-n", size] if size else []))
    assert_winners(winners, [pools[number] for number in sorted(pools)], step)


def test_a_pool_of_1024_samples(rerank, data_dir):
    """The plain loop would take minutes, so it checks the winner and a few of the others."""
    pool, bleu = lines_of(data_dir / "samples1024.txt"), BLEU(effective_order=True)
    (winner,) = rerank(data_dir / "samples1024.txt", "-n", 1024, "--output", "pool")
    stored = {each["text"]: each["utility"] for each in records("pool")[0]["hypotheses"]}
    assert winner == max(stored, key=stored.get)
    for text in (winner, pool[0], pool[-1]):
        expected = mean(bleu.sentence_score(text, [reference]).score for reference in pool)
        assert stored[text] == pytest.approx(expected)


def test_combining_wmt22_systems_beats_the_best_one(rerank, data_dir):
    systems = sorted(data_dir.glob("wmt22/de-en/*.hyp.*"))
    winners = rerank(*systems)
    assert_winners(winners, list(zip(*map(lines_of, systems), strict=True)), step=100)
    references = [lines_of(path) for path in data_dir.glob("wmt22/de-en/*.ref.*")]
    # The best of the nine scores 50.15.
    assert BLEU().corpus_score(winners, references).score == pytest.approx(51.46, abs=0.03)


def test_combining_chinese_systems(rerank, data_dir):
    systems = [lines_of(path)[::100] for path in sorted(data_dir.glob("wmt22/en-zh/*.hyp.*"))]
    files = [write(f"system{number}", *lines) for number, lines in enumerate(systems)]
    winners = rerank(*files)
    assert_winners(winners, list(zip(*systems, strict=True)), step=2, tokenize="zh")
    assert winners != rerank(*files, "--tokenize", "13a")
