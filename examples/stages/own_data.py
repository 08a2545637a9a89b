"""What a user's --data folder holds: raw text, or the output of fairseq-preprocess."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fairseq_wumbr.core.cleaning import COMMON_SYMBOLS, has_moses_escapes, scheme_of
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

SPLITS = ("train", "valid", "test")
# Crawled text has very long lines. They are read, and dropped later for their length.
MAX_LINE_CHARACTERS = 1_000_000


def is_binarised(data: Path) -> bool:
    return any(data.glob("dict.*.txt")) and any(data.glob("*.idx"))


def text_files(
    folder: Path, splits: Sequence[str], languages: Sequence[str], setting: str
) -> dict[str, Path]:
    """By their names, less any `.gz`. `setting` is what named the folder."""
    found = {}
    for name in (f"{split}.{language}" for split in splits for language in languages):
        plain, packed = folder / name, folder / f"{name}.gz"
        if plain.is_file() and packed.is_file():
            raise WumbrError(f"{folder} has both {name} and {packed.name}; remove one")
        found[name] = packed if packed.is_file() else plain
    _require(folder, found, setting)
    return found


def binary_files(data: Path, languages: Sequence[str], train: bool) -> dict[str, Path]:
    """By the names that they get: fairseq also reads a folder made for the other direction."""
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
    _require(data, found, "--data")
    return found


def guess_detokenize(dictionary: Path) -> tuple[str, ...]:
    """fairseq-generate's flags that undo the splitting whose marks the dictionary has."""
    symbols = [line.partition(" ")[0] for line in islice(read_lines(dictionary), COMMON_SYMBOLS)]
    flags: list[str] = []
    if scheme := scheme_of(symbols):
        flags += ["--remove-bpe", scheme]
    if has_moses_escapes(symbols):
        flags += ["--tokenizer", "moses"]
    return tuple(flags)


def _require(folder: Path, files: dict[str, Path], setting: str) -> None:
    missing = [path.name for path in files.values() if not path.is_file()]
    if missing:
        more = ", …" if len(missing) > 6 else ""
        raise WumbrError(
            f"{setting} {folder} must be a folder that holds {', '.join(missing[:6])}{more}; "
            "check it, and the settings source and target"
        )
