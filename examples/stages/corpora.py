"""The public corpora, and what a user's own --data folder holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath

from settings import Settings

from fairseq_wumbr.core.cleaning import COMMON_SYMBOLS, has_moses_escapes, scheme_of
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import script_of, script_of_language
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.report.experiment import MAX_SENTENCES

CUSTOM = "custom"
SPLITS = ("train", "valid", "test")
MOSES = ("--remove-bpe", "--tokenizer", "moses")


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str | None  # SHA-256, unless it names another algorithm
    members: tuple[str, ...]  # the files that are used

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name


@dataclass(frozen=True)
class Corpus:
    title: str
    source: str
    target: str
    archives: tuple[Archive, ...] = ()  # only the paper's corpora have any
    #: fairseq-generate's flags that turn subwords back into plain text.
    detokenize: tuple[str, ...] = ("--remove-bpe", "sentencepiece")
    lowercased: bool = False
    valid_reference: str | None = None  # the validation set as plain text, seen from a step
    tokenize: str = "13a"  # sacreBLEU's tokenizer
    binarised: bool = False
    data: Path | None = None  # the --data folder
    files: dict[str, Path] = field(default_factory=dict)  # those in it, by their usual names
    # These two serve only to estimate the disk space.
    test_sentences: int = 3000
    megabytes: float = 0  # of the archives, the text at each stage, and the binarised data


def _sides(*patterns: str) -> tuple[str, ...]:
    return tuple(pattern.format(language) for pattern in patterns for language in ("de", "en"))


MULTI30K_SPLITS = ("train", "val", "test_2016_flickr")
IWSLT14 = Archive(
    "https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz",
    None,  # We know of no published checksum. gzip's own is checked.
    _sides(
        "de-en/train.tags.de-en.{}",
        *(
            f"de-en/IWSLT14.{name}.de-en.{{}}.xml"
            for name in ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
        ),
    ),
)
# The checksums are those that TensorFlow Datasets and, for the test set, sacreBLEU publish.
WMT14 = (
    Archive(
        "https://statmt.org/wmt13/training-parallel-europarl-v7.tgz",
        "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7",
        _sides("training/europarl-v7.de-en.{}"),
    ),
    Archive(
        "https://statmt.org/wmt13/training-parallel-commoncrawl.tgz",
        "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5",
        _sides("commoncrawl.de-en.{}"),
    ),
    Archive(
        "https://data.statmt.org/wmt17/translation-task/training-parallel-nc-v12.tgz",
        "2b45f30ef1d550d302fd17dd3a5cbe19134ccc4c2cf50c2dae534aee600101a2",
        _sides("training/news-commentary-v12.de-en.{}"),
    ),
    Archive(
        "https://statmt.org/wmt14/test-full.tgz",
        "md5:a8cd784e006feb32ac6f3d9ec7eb389a",
        ("test-full/newstest2014-deen-ref.de.sgm", "test-full/newstest2014-deen-src.en.sgm"),
    ),
)
CORPORA = {
    "multi30k": Corpus(
        *("Multi30k German to English", "de", "en"),
        valid_reference="in/fetch/raw/val.en",
        test_sentences=1000,
        megabytes=20,
    ),
    "iwslt14": Corpus(
        *("IWSLT14 German to English", "de", "en", (IWSLT14,), MOSES),
        lowercased=True,
        test_sentences=6750,
        megabytes=200,
    ),
    "wmt14": Corpus(
        *("WMT14 English to German", "en", "de", WMT14, MOSES), test_sentences=3003, megabytes=7000
    ),
}


def find_corpus(settings: Settings, data: Path | None, needs_data: bool = True) -> Corpus:
    if settings.corpus != CUSTOM:
        corpus = CORPORA[settings.corpus]
        files = local_copy(corpus, data) if data else {}
        return replace(corpus, tokenize=settings.tokenize or "13a", data=data, files=files)

    languages = (settings.source, settings.target)
    corpus = Corpus(" to ".join(languages), *languages, data=data)
    corpus = replace(corpus, valid_reference="in/data/valid-reference.txt")
    if data is None:
        if needs_data or settings.runs:
            raise WumbrError("--data is missing; name the folder with your text or binarised data")
        files = {}
    elif any(data.glob("dict.*.txt")) and any(data.glob("*.idx")):
        files = _binarised_files(data, languages, train=not settings.runs)
        guessed = guess_detokenize(files[f"dict.{settings.target}.txt"])
        corpus = replace(corpus, binarised=True, detokenize=settings.detokenize_flags or guessed)
        if settings.plain_text:
            names = [f"{split}.{language}" for split in SPLITS[1:] for language in languages]
            files |= _text_files(Path(settings.plain_text).expanduser(), names, "plain_text")
    else:
        for name in ("runs", "plain_text", "detokenize_flags"):
            if getattr(settings, name):
                raise WumbrError(
                    f"the setting {name} needs --data to be a folder that fairseq-preprocess "
                    f"wrote, and {data} is not; name that folder, or drop the setting"
                )
        names = [f"{split}.{language}" for split in SPLITS for language in languages]
        files = _text_files(data, names, "--data")

    references = files.get(f"test.{settings.target}")
    lines = islice(read_lines(references), 1000) if references else ()
    script = script_of_language(settings.target) or script_of(lines)
    megabytes = 3 * sum(path.stat().st_size for path in files.values()) / 1e6
    tokenize = settings.tokenize or script.tokenizer
    return replace(corpus, files=files, tokenize=tokenize, megabytes=megabytes)


def local_copy(corpus: Corpus, data: Path) -> dict[str, Path]:
    """The archives of a public corpus in the folder `data`, or for Multi30k its text."""
    if corpus.archives:
        return _require(data, {each.name: data / each.name for each in corpus.archives}, "--data")
    return _text_files(data, _sides(*(f"{split}.{{}}" for split in MULTI30K_SPLITS)), "--data")


def guess_detokenize(dictionary: Path) -> tuple[str, ...]:
    """fairseq-generate's flags that undo the splitting whose marks the dictionary shows."""
    symbols = [line.partition(" ")[0] for line in islice(read_lines(dictionary), COMMON_SYMBOLS)]
    flags: list[str] = []
    if scheme := scheme_of(symbols):
        flags += ["--remove-bpe", scheme]
    if has_moses_escapes(symbols):
        flags += ["--tokenizer", "moses"]
    return tuple(flags)


def check_test_size(sentences: int) -> None:
    if sentences > MAX_SENTENCES:
        raise WumbrError(
            f"the test set has {sentences:,} sentences, and a report takes {MAX_SENTENCES:,} at "
            "most; give a part of it"
        )


def _text_files(folder: Path, names: Sequence[str], setting: str) -> dict[str, Path]:
    """Each file may be gzipped. `setting` is what named the folder."""
    found = {}
    for name in names:
        plain, packed = folder / name, folder / f"{name}.gz"
        if plain.is_file() and packed.is_file():
            raise WumbrError(f"{folder} has both {name} and {packed.name}; remove one")
        found[name] = packed if packed.is_file() else plain
    return _require(folder, found, setting)


def _binarised_files(data: Path, languages: Sequence[str], train: bool) -> dict[str, Path]:
    """Like fairseq, we also accept a folder that was made for the other direction."""
    pair = prefix = "-".join(languages)
    if any(data.glob(f"*.{'-'.join(languages[::-1])}.*.idx")) and not any(data.glob(f"*.{pair}.*")):
        prefix = "-".join(languages[::-1])
    splits = ["valid", "test"]
    if train:
        # fairseq trains on train1, train2 and so on too.
        numbered = {path.name.partition(".")[0] for path in data.glob(f"train[0-9]*.{prefix}.*")}
        splits += ["train", *sorted(numbered)]
    found = {f"dict.{language}.txt": data / f"dict.{language}.txt" for language in languages}
    for split in splits:
        for end in (f"{language}.{kind}" for language in languages for kind in ("bin", "idx")):
            found[f"{split}.{pair}.{end}"] = data / f"{split}.{prefix}.{end}"
    return _require(data, found, "--data")


def _require(folder: Path, files: dict[str, Path], setting: str) -> dict[str, Path]:
    if missing := [path.name for path in files.values() if not path.is_file()]:
        names = ", ".join(missing[:6]) + (", …" if len(missing) > 6 else "")
        raise WumbrError(f"{setting} {folder} must be a folder that holds {names}")
    return files
