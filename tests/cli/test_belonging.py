"""Files that do not belong together stop a command, and weak systems do not."""

import json
import random
from pathlib import Path

import pytest
import sacrebleu
from command_rig import read_records, write, wumbr

from fairseq_wumbr import WumbrError, rerank
from fairseq_wumbr.core.consistency import is_same_source, order_of_systems, system_names

SIZE = 120
SPOILS = {
    "out of step: among sentences 1 to 20": lambda lines: [*lines[1:], lines[0]],
    "out of step: among sentences 61 to 80": lambda lines: [*lines[:60], *lines[63:], *lines[:3]],
    "in different orders": lambda lines: sorted(lines, key=len),
}


def sentences(letters, seed=0):
    """In a language whose words are spelled with these letters. A seed gives the same lengths."""
    spelling, choosing = random.Random(letters), random.Random(seed)
    words = ["".join(spelling.choices(letters, k=5)) for _ in range(400)]
    lines = [choosing.choices(words, k=choosing.randint(4, 24)) for _ in range(SIZE)]
    return [" ".join(line).capitalize() + "." for line in lines]


SOURCES, REFERENCES = sentences("klmnou"), sentences("abcdef")


def system(seed, errors=0.3):
    choosing, others = random.Random(seed), " ".join(REFERENCES).lower().replace(".", "").split()
    outputs = []
    for first, *words, last in map(str.split, REFERENCES):
        words = [choosing.choice(others) if choosing.random() < errors else w for w in words]
        outputs.append(" ".join([first, *words, last]))
    return outputs


def lists_of_three():
    return [text for texts in zip(system(1), system(2), system(3), strict=True) for text in texts]


def write_pool(name, sources=SOURCES, checkpoint="aaaa"):
    named = {"checkpoints": [{"name": "model.pt", "fingerprint": checkpoint}]}
    rows = enumerate(zip(sources, system(1), system(2), system(3), strict=True))
    records = [
        {"id": i, "source": source, "hypotheses": [{"text": text} for text in texts], **named}
        for i, (source, *texts) in rows
    ]
    assert wumbr("rerank", write("undecided", records), "--output", name).lines
    return name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("cause", [*SPOILS, "is in another language than pool"])
@pytest.mark.parametrize("command", ["evaluate", "tune --output rule", "abstain curve"])
def test_references_that_belong_elsewhere(command, cause):
    write("ref", SPOILS[cause](REFERENCES) if cause in SPOILS else SOURCES)
    args = *command.split(), write_pool("pool"), "-r", "ref"
    assert cause in wumbr(*args).error and not Path("rule").exists()
    assert wumbr(*args, "--force").lines


def test_the_source_as_reference_of_plain_text():
    error = wumbr("evaluate", write("out", system(1)), "-r", write("source", SOURCES)).error
    assert "source is in another language than out" in error


@pytest.mark.parametrize(
    "outputs", [system(1, errors=0.95), sentences("abcdef", 1), ["A b."] * SIZE]
)
def test_a_weak_system_is_scored(outputs):
    table = wumbr("evaluate", write("out", outputs), "-r", write("ref", REFERENCES)).lines
    assert f"{sacrebleu.corpus_bleu(outputs, [REFERENCES]).score:.2f}" in table[1]
    assert len(wumbr("rerank", "out", "ref", write("other", system(2))).lines) == SIZE


@pytest.mark.parametrize("cause", SPOILS)
def test_systems_that_are_out_of_step(cause):
    files = write("a", system(1)), write("b", system(2)), write("c", SPOILS[cause](system(3)))
    result = wumbr("rerank", *files)
    assert f"a and c are {cause}" in result.error and not result.stdout


def test_a_source_file_that_is_out_of_step():
    files = write("a", system(1)), write("b", system(2)), write("c", system(3))
    write("source", [*SOURCES[1:], SOURCES[0]])
    assert "source and a are out of step" in wumbr("rerank", *files, "--source", "source").error
    assert wumbr("rerank", *files, "--source", write("source", SOURCES)).lines


def test_sources_that_contradict_each_other():
    others = [*SOURCES[:7], "Ganz etwas anderes.", *SOURCES[8:]]
    write_pool("a"), write_pool("b", others), write("source", others), write("ref", REFERENCES)
    for args in ("rerank a b", "rerank a --source source", "evaluate a b -r ref"):
        error = wumbr(*args.split()).error
        assert "'Ganz etwas anderes.'" in error and ("line 8" in error or "sentence 8" in error)
    assert wumbr("rerank", "a", "b", "--force").lines


@pytest.mark.parametrize(
    "copy",
    [
        "peter &apos;s straße in köln , 12 häuser",
        "Peter's <unk> in <unk>, 12 Häuser",
        "Translate into English: Peter's Straße in Köln, 12 Häuser",
        "Peter's Strasse in Koln",
    ],
)
def test_a_models_copy_of_a_source_is_that_source(copy):
    assert is_same_source("Peter's Straße in Köln, 12 Häuser", copy)


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [(lambda text: text.replace(".", " ."), "--tokenizer moses"), (str.lower, "--lowercase")],
)
def test_outputs_in_another_form_than_the_references(spoil, cure):
    lists = list(map(spoil, lists_of_three()))
    write("ref", REFERENCES), write("lists", lists), write("out", lists[::3])
    assert cure in wumbr("tune", "lists", "-n", 3, "-r", "ref", "--output", "rule").error
    assert cure in wumbr("evaluate", "out", "-r", "ref").error


def test_tune_can_ignore_case():
    lists = [text.lower() for text in lists_of_three()]
    write("ref", REFERENCES), write("lists", lists)
    assert wumbr("tune", "lists", "-n", 3, "-r", "ref", "--output", "rule", "--lowercase").lines
    expected = sacrebleu.corpus_bleu(lists[::3], [REFERENCES], lowercase=True).score
    scores = json.loads(Path("rule").read_text())["fit"]["scores"]
    assert scores["the top of the list"]["bleu"] == round(expected, 2)


@pytest.mark.parametrize("flags", [["--output", "pool"], ["-n", 2], ["-n", 6]])
def test_a_wrong_or_forgotten_count_of_lines(flags):
    write("lists", lists_of_three())
    assert "seems to have 3 lines for each source" in wumbr("rerank", "lists", *flags).error
    assert wumbr("rerank", "lists", *flags, "--force").lines


def test_a_line_lost_among_the_lists():
    lists = lists_of_three()
    write("lists", [*lists[:150], *lists[151:], "Done."])
    assert "out of step with -n 3" in wumbr("rerank", "lists", "-n", 3).error


def test_a_copy_of_the_source_may_be_a_baseline():
    files = write("out", system(1)), write("copy", SOURCES)
    assert wumbr("evaluate", *files, "-r", write("ref", REFERENCES)).lines


def test_a_threshold_holds_only_for_its_checkpoints():
    wumbr("abstain", "fit", write_pool("dev"), "--coverage", 0.5, "--output", "cut")
    assert wumbr("rerank", write_pool("same"), "--abstain", "cut").lines.count("") == SIZE // 2
    other = wumbr("rerank", write_pool("other", checkpoint="bbbb"), "--abstain", "cut")
    assert "cut was fitted with other checkpoints" in other.error and not other.stdout


def test_only_the_shards_of_one_checkpoint_are_merged():
    write("a", read_records(write_pool("one"))[::2])
    write("b", read_records(write_pool("two", checkpoint="bbbb"))[1::2])
    assert "b, line 1 was decoded by model.pt [bbbb]" in wumbr("merge", "a", "b").error


def test_two_systems_need_something_to_tell_them_apart():
    files = write("a", system(1)), write("b", system(2))
    assert "fit a rule with `wumbr tune`" in wumbr("rerank", *files).error
    with pytest.raises(WumbrError, match="arbitrary"):
        rerank(["A cat."], ["A dog."])
    assert wumbr("rerank", *files, "--member-weights", "1,9").lines == system(2)
    assert wumbr("rerank", *files, "--pseudo-references", "b").lines == system(2)
    wumbr("rerank", *files, "--force", "--output", "draws")
    assert wumbr("rerank", "draws", "--utility", "chrf").lines


@pytest.mark.parametrize(
    ("dev", "test", "order"),
    [
        ("a.dev b.dev", "b.test a.test", [1, 0]),
        ("dev/x/out dev/y/out", "/test/y/out.gz /test/x/out", [1, 0]),
        ("A/dev.A.zh B-2/dev.B-2.zh", "B-2/test.B-2.zh A/test.A.zh", [1, 0]),
        ("deva devb", "testb testa", [1, 0]),
        ("dev1 dev2 dev10", "test1 test10 test2", [0, 2, 1]),
        ("a.dev b.dev", "a.test c.test", None),
    ],
)
def test_systems_are_matched_by_what_tells_their_files_apart(dev, test, order):
    assert order_of_systems(system_names(dev.split()), test.split()) == order
