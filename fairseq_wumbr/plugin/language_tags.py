"""The tags that fairseq's multilingual tasks append to a dictionary, and the order of their ids.

No file of a model lists these symbols. The task derives them from its flags, so other flags than in
training give each tag another language's embedding.
"""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any

#: NLLB-200 was trained with a branch of fairseq that puts these symbols after the languages' tags.
#: They marked mined and back-translated sentences. Decoding never uses them, but they have rows.
DATA_TAGS = ("<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>")
#: That branch's setting, which its checkpoints store.
DATA_TAGS_SETTING = "add_data_source_prefix_tags"


def add_data_tags_flag(add_args: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    """Wraps `MultilingualDatasetManager.add_args`."""
    add_args(parser)
    parser.add_argument(
        "--add-data-source-prefix-tags",
        action="store_true",
        default=argparse.SUPPRESS,  # so that other models' settings stay as in stock fairseq
        help="append NLLB-200's three data tags to the dictionary; no sentence is given one",
    )


def append_data_tags(
    init: Callable[..., None],
    task: Any,
    args: Any,
    langs: list[str],
    dicts: Mapping[str, Any],
    training: bool,
) -> None:
    """Wraps `TranslationMultiSimpleEpochTask.__init__`. `dicts` have the languages' tags by now."""
    if getattr(args, DATA_TAGS_SETTING, False):
        for dictionary in dicts.values():
            for tag in DATA_TAGS:
                if tag not in dictionary:
                    dictionary.add_symbol(tag)
    init(task, args, langs, dicts, training)


def tag_mismatch(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """How a checkpoint's `stored` task differs from the `given` one in its tags, and the cure.

    The result completes a sentence that starts with "it was trained with".
    """
    then, now = languages(stored), languages(given)
    if then != now and sorted(then) == sorted(now) and not _file_has_tags(given):
        return f"its languages in another order; give --langs {','.join(then)}"
    if stored.get(DATA_TAGS_SETTING) and not given.get(DATA_TAGS_SETTING) and takes_langs(given):
        return "NLLB-200's three data tags; add --add-data-source-prefix-tags"
    return None


def takes_langs(settings: Mapping[str, Any]) -> bool:
    """Whether these are settings of `translation_multi_simple_epoch`, or of a task like it."""
    return "lang_dict" in settings


def languages(settings: Mapping[str, Any]) -> list[str]:
    """The languages in the multilingual tasks' order. Empty if their file is not here."""
    if file := settings.get("lang_dict"):
        if not os.path.isfile(file):
            return []
        with open(file, encoding="utf-8", errors="replace") as lines:
            return [line.strip() for line in lines if line.strip()]
    if named := _as_list(settings.get("langs")):
        return named
    pairs = _as_list(settings.get("lang_pairs"))
    return sorted({language for pair in pairs for language in pair.split("-")})


def _as_list(value: Any) -> list[str]:
    if not value:
        return []
    return value.split(",") if isinstance(value, str) else list(map(str, value))


def _file_has_tags(settings: Mapping[str, Any]) -> bool:
    """Whether --fixed-dictionary sets the tags' ids itself, as M2M-100's does. NLLB's does not."""
    file = settings.get("fixed_dictionary")
    if not file:
        return False
    with open(file, encoding="utf-8", errors="replace") as lines:
        symbols = {line.partition(" ")[0] for line in lines}
    return all(f"__{each}__" in symbols or f"[{each}]" in symbols for each in languages(settings))
