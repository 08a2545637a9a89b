"""IWSLT14 and WMT14: real text in the layout of the official archives."""

import functools
import http.server
import io
import json
import tarfile
import threading
from pathlib import Path

import pytest
from harness import run
from pipeline_rig import BARE, lines_of, pipeline

# isort: split
import fetch
import recipes
from corpora import CORPORA

from fairseq_wumbr.core.errors import WumbrError

IWSLT_TESTS = ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")


def pack(path, files):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, lines in files.items():
            content = "".join(f"{line}\n" for line in lines).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def sgml(lines):
    segments = (f'<seg id="{number}"> {line} </seg>' for number, line in enumerate(lines, 1))
    return ['<doc docid="1">', "<title>Not a segment</title>", *segments, "</doc>"]


def pack_iwslt14(folder, train, test):
    """`train` and `test` map a language to its lines."""
    files = {"de-en/README": ["unused"]}
    for language in ("de", "en"):
        title, *talk = train[language]
        metadata = ["<url>a</url>", "<keywords>b</keywords>", "<talkid>1</talkid>"]
        files[f"de-en/train.tags.de-en.{language}"] = [*metadata, f"<title>{title}</title>", *talk]
        step = len(test[language]) // len(IWSLT_TESTS)
        for place, name in enumerate(IWSLT_TESTS):
            part = test[language][place * step : (place + 1) * step]
            files[f"de-en/IWSLT14.{name}.de-en.{language}.xml"] = sgml(part)
    pack(folder / "de-en.tgz", files)


def pack_wmt14(folder, train, test):
    parts = {
        "europarl-v7": "training/europarl-v7",
        "commoncrawl": "commoncrawl",
        "nc-v12": "training/news-commentary-v12",
    }
    step = len(train["en"]) // len(parts)
    for place, (archive, name) in enumerate(parts.items()):
        part = slice(place * step, (place + 1) * step)
        files = {f"{name}.de-en.{language}": lines[part] for language, lines in train.items()}
        pack(folder / f"training-parallel-{archive}.tgz", files)
    names = {"en": "test-full/newstest2014-deen-src.en.sgm"}
    names["de"] = "test-full/newstest2014-deen-ref.de.sgm"
    pack(folder / "test-full.tgz", {names[each]: sgml(test[each]) for each in names})


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Packs, unpacks and prepares a corpus in the current folder. Returns a reader of words."""
    monkeypatch.chdir(tmp_path)
    fetch.RAW.mkdir()

    def prepare(corpus, train, test):
        {"iwslt14": pack_iwslt14, "wmt14": pack_wmt14}[corpus](tmp_path / "data", train, test)
        archives = fetch.local_files(corpus, tmp_path / "data")
        for archive, names in zip(archives, CORPORA[corpus].archives.values(), strict=True):
            fetch.unpack(archive, names)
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
    assert read("test.en") == read("reference.tokenised.txt") == tokens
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
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(WumbrError, match="damaged or cut short"):
        fetch.unpack(archive, ["d/text"])


def test_a_broken_download_leaves_no_file(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "4" if "whole" in self.path else "400")
            self.end_headers()
            self.wfile.write(b"data")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(WumbrError, match="give a local copy with --data"):
                fetch.download(f"{address}/cut.tgz")
            assert fetch.download(f"{address}/whole.tgz").read_bytes() == b"data"
        finally:
            server.shutdown()
    assert [path.name for path in tmp_path.iterdir()] == ["whole.tgz"]


def short_pairs(path, count):
    """The first pairs of 4 to 9 words, as plain text."""
    from sacremoses import MosesDetokenizer

    sides = [lines_of(Path(f"{path}.{language}")) for language in ("de", "en")]
    pairs = [p for p in zip(*sides, strict=True) if all(4 <= len(s.split()) <= 9 for s in p)]
    found = dict(zip(("de", "en"), map(list, zip(*pairs[:count], strict=True)), strict=True))
    if path.parent.name == "iwslt14":
        return {
            language: list(map(MosesDetokenizer(language).detokenize, map(str.split, lines)))
            for language, lines in found.items()
        }
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corpus", "packer", "splits", "size"),
    [
        ("iwslt14", pack_iwslt14, ("valid", "test"), 40),
        ("wmt14", pack_wmt14, ("newstest2013", "newstest2014"), 102),
    ],
)
def test_the_papers_model_from_archives_to_the_report(
    data_dir, tmp_path, corpus, packer, splits, size
):
    train, test = (data_dir / corpus / name for name in splits)
    test = short_pairs(test, 5)
    packer(tmp_path / "the archives", short_pairs(train, size), test)
    # The model, the optimizer and the validation by BLEU are the shipped ones.
    small = {
        **BARE,
        "seeds": "1 2",
        "subwords": 300,
        "max_epoch": 1,
        "samples": 2,
        "decode_flags": "--max-len-b 8",
        "report_flags": "--neural none",
    }
    if corpus == "iwslt14":
        del small["adam_flags"]
        small["extras"] = "rule"
    work = tmp_path / "work folder"
    pipeline(corpus, work, tmp_path / "the archives", small, "--jobs", 1)

    assert json.loads((work / "train/ivon-1/run.json").read_text())["metric"] == "bleu"
    assert lines_of(work / "prepare/reference.txt") == test[CORPORA[corpus].target]
    name, results = (
        "sampling-seq-mixture-M2-N2",
        json.loads((work / "report/results.json").read_text()),
    )
    output = work / "rerank" / name / "stdout.txt"
    assert not any("@@ " in line or "&apos;" in line for line in lines_of(output))
    flags = ["-m", "chrf", "-b", "-w", 6, *["--chrf-lowercase"] * (corpus == "iwslt14")]
    chrf = run("sacrebleu", work / "prepare/reference.txt", "-i", output, *flags).stdout
    assert results["scores"]["chrf"][name] == pytest.approx(float(chrf), abs=1e-5)
    if corpus == "iwslt14":
        from sacremoses import MosesDetokenizer

        tokens = lines_of(work / f"experiment/files/{name}.tokenised.txt")
        assert [MosesDetokenizer().detokenize(line.split()) for line in tokens] == lines_of(output)
        assert name in results["scores"]["tokenised_bleu"]
        # The rule's references are restored from the tokens.
        pieces = lines_of(work / "prepare/valid.en")
        plain = [MosesDetokenizer().detokenize(line.replace("@@ ", "").split()) for line in pieces]
        found = lines_of(work / "choose/dev/reference.txt")
        assert len(found) == len(plain)
        assert all(a == b or "<unk>" in a for a, b in zip(found, plain, strict=True))
