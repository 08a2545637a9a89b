"""examples/custom: raw text, binarised data and trained runs. test_miniature.py runs the first."""

import gzip
import json
import random
import re
import shlex

import pytest
import sacrebleu
from harness import run
from pipeline_rig import BARE, EXAMPLES, TINY, lines_of, pipeline, report_of, write_own_corpus

# isort: split
from alignment import check_alignment
from binarize import encode, learn_pieces
from corpora import find_corpus, guess_detokenize
from settings import load_settings

from fairseq_wumbr.core.errors import WumbrError

PAIR = {"source": "de", "target": "en"}


@pytest.fixture
def data(tmp_path):
    return write_own_corpus(tmp_path / "my text")


def fetch(data, work, **settings):
    return pipeline("custom", work, data, {**PAIR, **settings}, "--until", "fetch", check=False)


def corpus_of(data, *overrides):
    path = EXAMPLES / "custom/settings.ini"
    return find_corpus(load_settings(path, ["source=de", "target=en", *overrides]), data)


def test_files_as_windows_or_gzip_saves_them_are_the_same_corpus(data, tmp_path):
    before = {path.name: path.read_bytes() for path in data.iterdir()}
    for name in ("train.de", "test.en"):
        text = before[name].decode().rstrip("\n").replace("\n", "\r\n")
        (data / name).write_bytes(text.encode("utf-8-sig"))
    (data / "valid.de").rename(data / "valid.de.gz").write_bytes(gzip.compress(before["valid.de"]))
    assert fetch(data, tmp_path / "work").stderr == ""
    assert {p.name: p.read_bytes() for p in (tmp_path / "work/fetch/raw").iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.partition("\n")[2], "train.en has 599; the two sides must be aligned"),
        (lambda text: text + "\n", "remove the empty line(s) at the end of"),
        (lambda text: text.partition("\n")[2] + "Last.\n", "1 line(s) too early"),
        (lambda text: "".join(sorted(text.splitlines(True))), "hardly go together"),
        (lambda text: text.replace("\n", "\r"), "ends its lines with CR alone"),
        (lambda text: text.replace("o", "o@@ "), "has the subword marks of subword_nmt"),
    ],
)
def test_text_that_cannot_be_trained_on_is_refused(data, tmp_path, change, message):
    (data / "train.en").write_text(change((data / "train.en").read_text()))
    result = fetch(data, tmp_path / "work")
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "pattern",
    [
        "multi30k/val.{de,en}",
        "wmt14/newstest2014.{en,de}",
        "iwslt14/test.{de,en}",
        "tatoeba/{source.en,reference.fr}",
        "wmt22/en-zh/generaltest2022.en-zh.{src.en,ref.A.zh}",
    ],
)
def test_real_corpora_pass_until_a_line_moves(data_dir, capsys, pattern):
    start, ends = pattern.removesuffix("}").split("{")
    one, other = ([*map(len, lines_of(data_dir / f"{start}{end}"))] for end in ends.split(","))
    check_alignment("ab", [one, other], "test", force=False)
    assert capsys.readouterr().err == ""
    with pytest.raises(WumbrError, match=r"in lines 501 to 600, .* 2 line\(s\) too late"):
        check_alignment("ab", [one, [*other[:500], 9, 9, *other[500:-2]]], "train", force=False)
    shuffled = [one, random.Random(0).sample(other, len(other))]
    with pytest.raises(WumbrError, match="hardly go together"):
        check_alignment("ab", shuffled, "train", force=False)
    check_alignment("ab", shuffled, "train", force=True)
    by_length = zip(*sorted(zip(one, other, strict=True)), strict=True)
    check_alignment("ab", list(by_length), "train", force=False)


@pytest.mark.parametrize(
    ("target", "text", "expected"),
    [
        ("fr", "Un chien.", {"13a"}),
        ("zh-TW", "我們 去 公園", {"zh"}),
        ("tgt", "我们今天去公园散步。", {"zh"}),
        ("ja", "今日は公園へ行きます。", {"ja-mecab"}),
        ("th", "วันนี้ฉันไปสวนสาธารณะ", {"char"}),
    ],
)
def test_the_target_language_chooses_the_tokenizer(data, target, text, expected):
    for split in ("train", "valid", "test"):
        (data / f"{split}.{target}").write_text(f"{text}\n", encoding="utf-8")
    corpus = corpus_of(data, f"target={target}")
    assert corpus.tokenize in expected
    assert len(sacrebleu.BLEU(tokenize=corpus.tokenize).tokenizer(text).split()) > 2
    assert corpus_of(data, f"target={target}", "tokenize=intl").tokenize == "intl"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target=", "give --set target=de"),
        ("target=../en", "target must be the ending"),
        ("target=DE", "source and target are the same"),
        ("target=fr", "must be a folder that holds train.fr, valid.fr, test.fr"),
        ("runs=a b", "runs needs --data to be a folder that fairseq-preprocess wrote"),
        ("adam_runs=a", "set runs too"),
    ],
)
def test_bad_settings_are_named(data, override, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        corpus_of(data, override)


def test_pieces_give_the_text_back_and_long_lines_are_named(tmp_path, capsys):
    lines = ["你好，世界！（１）", "a\tb\u3000c\u00a0d ﬁ ²", "好" + " 世" * 1001]
    paths, model = [tmp_path / "text.a", tmp_path / "text.b"], tmp_path / "spm.model"
    for path in paths:
        path.write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(WumbrError, match="set subwords to 20 or more"):
        learn_pieces(paths, model, 19, "identity")
    learn_pieces(paths, model, 20, "identity")
    pairs = encode(paths, model, is_training=True)
    # As fairseq splits them, and as --remove-bpe sentencepiece joins them.
    joined = ["".join(target.split()).replace("▁", " ").strip() for _, target in pairs]
    assert joined == [lines[0], "a b c d ﬁ ²"]
    assert "1 of 3 training pairs are left out, first line 3" in capsys.readouterr().err
    with pytest.raises(WumbrError, match=r"text.b, line 3: .* over the limit of 1,000"):
        list(encode(paths, model, is_training=False))


@pytest.mark.parametrize(
    ("symbols", "expected"),
    [
        ("▁the s", "--remove-bpe sentencepiece"),
        ("the un@@ &apos;s", "--remove-bpe subword_nmt --tokenizer moses"),
        ("the dog", ""),
    ],
)
def test_a_dictionary_shows_how_its_text_was_split(tmp_path, symbols, expected):
    (tmp_path / "dict").write_text("".join(f"{each} 1\n" for each in symbols.split()), "utf-8")
    assert " ".join(guess_detokenize(tmp_path / "dict")) == expected


@pytest.mark.slow
def test_binarised_data_and_then_its_trained_runs(data, tmp_path):
    """Stock fairseq binarises the other direction, with `@@`, and decodes to compare with."""
    (tmp_path / "bpe").mkdir()
    for path in data.iterdir():
        (tmp_path / "bpe" / path.name).write_text(path.read_text().replace(".\n", "@@ .\n"))
    flags = [f"--{split}pref=bpe/{split}" for split in ("train", "valid", "test")]
    flags += ["-s", "en", "-t", "de", "--joined-dictionary", "--destdir", "my bin"]
    run("fairseq-preprocess", *flags, cwd=tmp_path)
    binary, work, references = tmp_path / "my bin", tmp_path / "work", lines_of(data / "test.en")

    beam = {**PAIR, "searches": "beam", "aggregations": "tok", "samples": 2}
    settings = {**TINY, **BARE, **beam, "extras": "adam_ensemble", "adam_flags": "--lr 0.02"}
    result = pipeline("custom", work, binary, settings, "--jobs", 1)
    assert "the references are restored from tokens, and 0 of 24" in result.stderr
    assert lines_of(work / "prepare/reference.txt") == references
    flags = ["--path", "1.pt:2.pt", "--beam", 2, "--max-len-b", 12, "--remove-bpe"]
    flags += ["-s", "de", "-t", "en"]
    stock = run("fairseq-generate", binary, *flags, cwd=work / "choose/adam").stdout
    found = dict(re.findall(r"^D-(\d+)\t.*\t(.*)$", stock, re.M))
    outputs = lines_of(work / "rerank/beam-tok-adams-M2-N2-top/stdout.txt")
    assert outputs == [found[str(index)] for index in range(len(references))]

    in_pieces = {**settings, "plain_text": data, "detokenize_flags": "--remove-bpe=none"}
    stopped = pipeline("custom", tmp_path / "pieces", binary, in_pieces, check=False)
    assert "would not match test.en of plain_text in case or in tokenisation" in stopped.stderr

    # One Adam run, as a user of stock fairseq has it.
    given = {key: settings[key] for key in ("decode_flags", "report_flags", "figures", "seeds")}
    given |= {**beam, "runs": shlex.quote(str(work / "train/adam")), "plain_text": data}
    given["tune_sentences"] = 10
    job = ("custom", other := tmp_path / "other", binary)
    refusal = pipeline(*job, given, check=False).stderr
    assert "was not trained with IVON" in refusal and "there is only one run" in refusal
    advice = shlex.split(refusal.partition(". Add ")[2])
    assert "restored" not in pipeline(*job, given, *advice, "--jobs", 1).stderr
    assert lines_of(other / "choose/dev/reference.txt") == lines_of(data / "valid.en")[::2]
    assert (other / "choose/runs/1.pt").samefile(work / "train/adam/best.pt")
    scores = json.loads((other / "report/results.json").read_text())["scores"]["bleu"]
    outputs = lines_of(other / "rerank/beam-mean-M1-N2-R4-rule/stdout.txt")
    expected = sacrebleu.corpus_bleu(outputs, [references]).score
    assert scores["beam-mean-M1-N2-R4-rule"] == pytest.approx(expected)
    assert "optimizer adam, lr 0.02" in report_of(other)
