"""Mistakes stop the run before decoding, with a message that says what to change."""

import shutil

import pytest
from decoding_rig import generate as generate_in_process

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.decoding.scheduler import Scheduler

SEQ = "--mbr-aggregation seq"


@pytest.fixture(autouse=True)
def no_decoding(monkeypatch, tmp_path):
    monkeypatch.setattr(Scheduler, "run", lambda *args: pytest.fail("decoding began"))
    yield
    assert not list(tmp_path.glob("pool*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SEQ} --constraints", "only fairseq-interactive reads --constraints"),
        (f"{SEQ} --results-path /dev/null/results", "cannot write to --results-path"),
        ("--mbr-utility bleu", "--mbr-utility has no effect without --mbr-aggregation"),
        (f"{SEQ} --task language_modeling", "cannot serve --task language_modeling"),
        (f"{SEQ} --sampling --beam 7", "add --nbest 7"),
        (f"{SEQ} --posterior-temperature -1", "--posterior-temperature"),
        (f"{SEQ} --posterior-temperature nan", "--posterior-temperature"),
        (f"{SEQ} --posterior-temperature 2 --posterior-samples 0", "no draws"),
        ("--mbr-aggregation hier --posterior-samples 0", "add --posterior-samples"),
        (f"{SEQ} --mbr-utility blue", "--mbr-utility"),
        (f"{SEQ} --mbr-utility similarity --mbr-reference-samples 2", "samples has no effect"),
        (f"{SEQ} --mbr-member-weights 1,2", "2 weights for 1 checkpoints"),
        (f"{SEQ} --mbr-output /no/such/folder/pool.jsonl", "cannot write /no/such/folder"),
        (f"{SEQ} --mbr-abstain missing.json", "missing.json"),
        (f"{SEQ} --mbr-abstain=", "--mbr-abstain is empty"),
        (f"{SEQ} --mbr-output=", "--mbr-output is empty"),
        (f"{SEQ} --mbr-rule=", "--mbr-rule is empty"),
        (f"{SEQ} --mbr-resume --retain-dropout", "--mbr-resume cannot repeat"),
        (f"{SEQ} --remove-bpe spm", "--remove-bpe spm is unknown"),
        (f"{SEQ} --gen-subset tset", "--gen-subset"),
        (f"{SEQ} --num-shards 2 --shard-id 2", "--shard-id must be between 0 and 1"),
        (f"{SEQ} --max-source-positions 6", r"line \d is longer"),
        (f"{SEQ} --max-tokens 5", r"line \d.*--max-tokens"),
        (f"{SEQ} --temperature 0", "--temperature must be a finite number above 0"),
        (f"{SEQ} --sampling-epsilon 0.1 --mbr-utility bleu", "--sampling-epsilon needs --sampling"),
        (
            f"{SEQ} --sampling --nbest 5 --sampling-topk 3 --sampling-topp 0.5",
            "ignores --sampling-",
        ),
        (f"{SEQ} --min-len 13", "--min-len 13 is above"),
        (f"{SEQ} --beam 3000", "limit of 10,000"),
        (f"{SEQ} --score-reference", "--score-reference does not work with MBR"),
        (f"{SEQ} --mbr-decoder stock --mbr-memory 1", "cannot honour --mbr-memory"),
        (f"{SEQ} --diversity-rate 0.5 --mbr-weighting model", "--diversity-rate leaves no log"),
        ("--mbr-rule builtin --diversity-rate 0.5", "no log-probabilities for the built-in rule"),
    ],
)
def test_impossible_flags(generate, flags, message):
    with pytest.raises(WumbrError, match=message):
        generate(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --source-lang"),
        ("--batch-size 32", "add --buffer-size 32"),
        ("--input missing.txt", "cannot read --input missing.txt"),
        ("--mbr-resume", "add --mbr-output"),
        ("--prefix-size 2", "only fairseq-generate honours --prefix-size"),
    ],
)
def test_mistakes_in_interactive_use(flags, message, tmp_path):
    with pytest.raises(WumbrError, match=message):
        Translator("unread.pt", tmp_path, flags=flags.split())


def test_no_silent_fall_back_to_the_mean(generate, adam_checkpoint):
    with pytest.raises(WumbrError, match=f"{adam_checkpoint} holds no posterior"):
        generate(f"{SEQ} --posterior-samples 2", adam_checkpoint)


def test_a_mismatched_dictionary_names_the_checkpoint(corpus, adam_checkpoint, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data")
    with (data / "dict.tgt.txt").open("a") as dictionary:
        dictionary.write("extra 1\n")
    with pytest.raises(WumbrError, match=f"{adam_checkpoint} was trained with a target dictionary"):
        generate_in_process(data, adam_checkpoint, SEQ, tmp_path / "pool.jsonl")
