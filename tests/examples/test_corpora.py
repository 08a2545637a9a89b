"""IWSLT14 and WMT14: real text in the layout of the official archives."""

import functools
import gzip
import hashlib
import http.server
import json
import re
import sys
import threading
from pathlib import Path

import pytest
import sacrebleu
from archive_rig import pack, pack_iwslt14, pack_real_text, pack_wmt14
from harness import run
from pipeline_rig import BARE, EXAMPLES, lines_of, pipeline, report_of

# isort: split
import fetch
import prepare as recipes
from corpora import CORPORA

from fairseq_wumbr.core.errors import WumbrError


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Packs, unpacks and prepares a corpus in the current folder. Returns a reader of words."""
    monkeypatch.chdir(tmp_path)
    fetch.RAW.mkdir()

    def prepare(corpus, train, test):
        {"iwslt14": pack_iwslt14, "wmt14": pack_wmt14}[corpus](tmp_path / "data", train, test)
        for archive in CORPORA[corpus].archives:
            fetch.unpack(tmp_path / "data" / archive.name, archive.members)
        getattr(recipes, corpus)(fetch.RAW, 20, 1)
        return lambda name: [line.replace("@@ ", "") for line in lines_of(Path(name))]

    return prepare


def numbered(count):
    return {
        "de": [f"Satz {number} ist gut." for number in range(1, count + 1)],
        "en": [f"Line {number} is well-made." for number in range(1, count + 1)],
    }


def test_iwslt14_is_filtered_then_split(prepare):
    train = numbered(48)
    train["de"][1], train["en"][2] = "", "far too many words for so short a source"
    test = {"de": ["Ja."] * 5, "en": ["It’s OK.", "B", "C", "D", 'A "B".']}
    read = prepare("iwslt14", train, test)
    assert read("valid.en") == ["line 25 is well-made .", "line 48 is well-made ."]
    assert read("train.de")[:2] == ["satz 1 ist gut .", "satz 4 ist gut ."]
    assert len(read("train.de")) == len(read("train.en")) == 44
    tokens = ["it &apos;s ok .", "b", "c", "d", "a &quot; b &quot; ."]
    assert read("test.en") == tokens
    assert read("reference.txt") == test["en"]


def test_wmt14_is_split_then_filtered_and_keeps_its_test_set_whole(prepare):
    train = numbered(201)
    train["de"][0] = "„Satz\u2028eins\r ist\u200bgut“"
    train["en"][0] = "“Line one is good”"
    train["de"][1] = "zu " * 300
    test = {"en": ["A well-made cake.", "No."], "de": ["Ein Kuchen.", "Nein " * 9 + "nein."]}
    read = prepare("wmt14", train, test)
    assert read("valid.en") == [f"Line {n} is well @-@ made ." for n in (100, 200)]
    assert read("train.de")[:2] == ["&quot; Satz eins ist gut &quot;", "Satz 3 ist gut ."]
    assert read("test.en") == ["A well @-@ made cake .", "No ."]
    assert read("source.txt") == test["en"]


def test_sides_of_unequal_length_are_refused(prepare):
    train = numbered(30)
    del train["en"][3]
    with pytest.raises(WumbrError, match=r"de-en\.en ends after 29 sentences"):
        prepare("iwslt14", train, {"de": ["a"] * 5, "en": ["a"] * 5})


def test_tokens_agree_with_the_perl_tokeniser(data_dir):
    """The real test set went through Moses. Its first sentences are restored, and sent again."""
    from sacremoses import MosesDetokenizer

    sides = [lines_of(data_dir / f"iwslt14/test.{language}")[:600] for language in ("de", "en")]
    # Once lower-cased, a full stop inside a line cannot be told from an abbreviation's.
    pairs = [pair for pair in zip(*sides, strict=True) if all("." not in s[:-1] for s in pair)]
    restore = [MosesDetokenizer(language).detokenize for language in ("de", "en")]
    raw = [(restore[0](de.split()), restore[1](en.split())) for de, en in pairs]
    again = [recipes.tokenize_pair(pair, ("de", "en"), split_hyphens=False) for pair in raw]
    assert len(pairs) > 400
    assert sum(a == b for a, b in zip(again, pairs, strict=True)) > 0.97 * len(pairs)


def test_bad_archives_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fetch.RAW.mkdir()
    archive = tmp_path / "a.tgz"
    pack(archive, {"../outside": ["x"], "./d/text": map(str, range(20_000))})
    fetch.unpack(archive, ["d/text"])
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["a.tgz", "text"]
    assert not (tmp_path.parent / "outside").exists()
    assert len(lines_of(fetch.RAW / "text")) == 20_000
    with pytest.raises(WumbrError, match="lacks d/other"):
        fetch.unpack(archive, ["d/other"])
    for length in (-4, 9000):
        archive.write_bytes(archive.read_bytes()[:length])
        with pytest.raises(WumbrError, match="damaged or cut short"):
            fetch.unpack(archive, ["d/text"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path/served` on loopback, and cuts short any file whose name starts with cut."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            output.write(source.read(2 if self.path.startswith("/cut") else -1))

    (tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_kept_only_if_it_is_whole_and_right(server, tmp_path):
    for name in ("cut.tgz", "whole.tgz"):
        (tmp_path / "served" / name).write_bytes(b"data")
    right, path = hashlib.sha256(b"data").hexdigest(), tmp_path / "downloads/a.tgz"
    for name, checksum in (("cut.tgz", None), ("whole.tgz", right[::-1]), ("absent.tgz", right)):
        with pytest.raises(WumbrError) as refusal:
            fetch.download(f"{server}/{name}", checksum, path)
        assert f"{server}/{name}" in str(refusal.value) and f"a copy at {path}" in str(
            refusal.value
        )
        assert not list(path.parent.iterdir())
    assert fetch.download(f"{server}/whole.tgz", right, path).read_bytes() == b"data"
    assert fetch.download(f"{server}/absent.tgz", right, path) == path  # the copy is enough


def test_multi30k_is_kept_only_with_the_right_checksum(server, data_dir, tmp_path):
    for path in (data_dir / "multi30k").iterdir():
        (tmp_path / f"served/{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    command = sys.executable, EXAMPLES / "stages/fetch_multi30k.py", "--mirror", server
    run(*command, tmp_path / "good")
    assert (tmp_path / "good/val.en").read_bytes() == (data_dir / "multi30k/val.en").read_bytes()

    (tmp_path / "served/train.de.gz").write_bytes(gzip.compress(b"Hallo\n"))
    done = run(*command, tmp_path / "bad", check=False)
    assert done.returncode == 1 and "train.de.gz (it has the wrong checksum)" in done.stderr
    assert not list((tmp_path / "bad").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["iwslt14", "wmt14"])
def test_the_papers_model_and_recipe_from_archives_to_the_report(data_dir, tmp_path, corpus):
    test = pack_real_text(corpus, data_dir, tmp_path / "the archives")
    # The model, the optimizer and the validation by BLEU are the shipped ones.
    small = {"seeds": "1 2", "subwords": 300, "max_epoch": 1, "samples": 2, "recipe": "paper"}
    small |= {"posteriors": "", "decode_flags": "--max-len-b 8", "report_flags": "--neural none"}
    work = tmp_path / "work folder"
    pipeline(corpus, work, tmp_path / "the archives", BARE | small, "--jobs", 1)

    report, source, target = report_of(work), CORPORA[corpus].source, CORPORA[corpus].target
    assert "trained with the paper's recipe" in report and "mc samples 2" in report
    assert ("is not the official file" in report) == (corpus == "wmt14")
    assert json.loads((work / "train/ivon-1/run.json").read_text())["metric"] == "bleu"
    assert lines_of(work / "prepare/reference.txt") == test[target]
    scores = json.loads((work / "report/results.json").read_text())["scores"]
    name = "sampling-mean-M1-N2"
    output = work / "rerank" / name / "stdout.txt"
    assert not any("@@ " in line or "&apos;" in line for line in lines_of(output))
    flags = ["-m", "chrf", "-b", "-w", 6, *["--chrf-lowercase"] * (corpus == "iwslt14")]
    chrf = run("sacrebleu", work / "prepare/reference.txt", "-i", output, *flags).stdout
    assert scores["chrf"][name] == pytest.approx(float(chrf), abs=1e-5)

    # As the authors score: the H- lines of stock fairseq against its T- lines.
    flags = ["--path", "choose/runs/1.pt", "-s", source, "-t", target, "--remove-bpe"]
    stock = run("fairseq-generate", "prepare/bin", *flags, "--max-len-b", 8, cwd=work).stdout
    found = dict(re.findall(r"^([HT]-\d+)\t(?:.*\t)?(.*)$", stock, re.M))
    outputs, references = ([found[f"{kind}-{line}"] for line in range(5)] for kind in "HT")
    files, name = work / "experiment/files", "beam-mean-M1-N5-top"
    assert lines_of(files / f"{name}.tokenised.txt") == outputs
    assert lines_of(files / "reference.tokenised.txt") == references
    expected = sacrebleu.corpus_bleu(outputs, [references]).score
    assert scores["authors_bleu"][name] == pytest.approx(expected)
