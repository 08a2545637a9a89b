"""What the stages know about each corpus."""

from dataclasses import dataclass, field
from pathlib import Path

# A user's own corpus, which own_corpus.py describes.
CUSTOM = "custom"


@dataclass(frozen=True)
class Corpus:
    title: str
    source: str
    target: str
    # The address of each archive, and the files in it that are used.
    archives: dict[str, tuple[str, ...]]
    # How fairseq-generate turns subwords back into plain text.
    detokenize: tuple[str, ...] = ("--remove-bpe", "--tokenizer", "moses")
    lowercased: bool = False
    # The validation set's plain references, if there are any, as a task's folder sees them.
    valid_reference: str | None = None
    tokenize: str = "13a"  # sacreBLEU's tokenizer
    # The rest is for a user's corpus. `files` has its paths, by the names that they get in raw/.
    binarised: bool = False
    files: dict[str, Path] = field(default_factory=dict)


def _sides(*patterns: str) -> tuple[str, ...]:
    return tuple(pattern.format(language) for pattern in patterns for language in ("de", "en"))


MULTI30K_SPLITS = ("train", "val", "test_2016_flickr")
MULTI30K_FILES = _sides(*(name + ".{}" for name in MULTI30K_SPLITS))

IWSLT14_TRAIN = "de-en/train.tags.de-en.{}"
IWSLT14_TESTS = tuple(
    f"de-en/IWSLT14.{name}.de-en.{{}}.xml"
    for name in ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
)
WMT14_TRAIN = (
    "training/europarl-v7.de-en.{}",
    "commoncrawl.de-en.{}",
    "training/news-commentary-v12.de-en.{}",
)
WMT14_TEST = (
    "test-full/newstest2014-deen-src.en.sgm",
    "test-full/newstest2014-deen-ref.de.sgm",
)

_FAIRSEQ = "https://dl.fbaipublicfiles.com/fairseq/data"
_WMT17 = "https://data.statmt.org/wmt17/translation-task"

CORPORA = {
    "multi30k": Corpus(
        "Multi30k German to English",
        "de",
        "en",
        {},
        ("--remove-bpe", "sentencepiece"),
        valid_reference="in/fetch/raw/val.en",
    ),
    "iwslt14": Corpus(
        "IWSLT14 German to English",
        "de",
        "en",
        {f"{_FAIRSEQ}/iwslt14/de-en.tgz": _sides(IWSLT14_TRAIN, *IWSLT14_TESTS)},
        lowercased=True,
    ),
    "wmt14": Corpus(
        "WMT14 English to German",
        "en",
        "de",
        {
            "https://statmt.org/wmt13/training-parallel-europarl-v7.tgz": _sides(WMT14_TRAIN[0]),
            "https://statmt.org/wmt13/training-parallel-commoncrawl.tgz": _sides(WMT14_TRAIN[1]),
            f"{_WMT17}/training-parallel-nc-v12.tgz": _sides(WMT14_TRAIN[2]),
            "https://statmt.org/wmt14/test-full.tgz": WMT14_TEST,
        },
    ),
}
