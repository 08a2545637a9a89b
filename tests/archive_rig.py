"""Packs text in the layouts of the official archives of IWSLT14 and WMT14."""

import io
import tarfile
from pathlib import Path

from pipeline_rig import lines_of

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


def pack_real_text(corpus, data_dir, folder):
    """Just enough real sentences to have a validation set. Returns the test set."""
    packer, splits, size = {
        "iwslt14": (pack_iwslt14, ("valid", "test"), 40),
        "wmt14": (pack_wmt14, ("newstest2013", "newstest2014"), 102),
    }[corpus]
    train, test = (data_dir / corpus / name for name in splits)
    packer(folder, short_pairs(train, size), short_pairs(test, 5))
    return short_pairs(test, 5)
