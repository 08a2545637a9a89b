"""Notices JSON that is no pool file, and guesses which of its paths holds what."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fairseq_wumbr.formats.cells import nearly_all
from fairseq_wumbr.formats.fitted_file import is_number
from fairseq_wumbr.formats.guess import Guess, Wanted, id_options, name_rank, score_options
from fairseq_wumbr.formats.json_records import EACH, list_keys

Path = tuple[str, ...]
Leaves = dict[Path, list[Any]]

_OPENING = re.compile(r"\s*[\[{]")
_OPENERS = {"]": "[", "}": "{"}
# A string that never ends is one token too, or each quote in it would start another search.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]')
_STRING = re.compile(r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')
_DOCUMENT_LINE = re.compile(r'\s*([\[\]{}"]|-?[0-9.e-]+,?$)')
_STRAY_LINES = 5
# A server makes these up for each response, so they match nothing in another file.
_RESPONSE_ID = re.compile(r"(chatcmpl|cmpl|gen|vllm)-|(batch_req|resp|msg)_")
_MAX_DEPTH = 12
_SAMPLE = 100


def head_values(lines: list[str]) -> list[Any]:
    """The values in the first lines of a JSON file, or none for another file."""
    lines = [line for line in lines if line.strip()]
    values = [value for value in map(_container, lines[:_SAMPLE]) if value]
    # JSON Lines, with a comment or a fence among them at most.
    if len(values) >= max(min(len(lines), 2), min(len(lines), _SAMPLE) / 2):
        return values
    if not lines or not _OPENING.match(lines[0]) or _container(lines[0]):
        return []
    # JSON that is spread over lines goes on past the head, so close whatever is open there.
    text = "\n".join(lines)
    unclosed: list[str] = []
    end = 0
    for token in _TOKEN.finditer(text):
        if token[0] in "[{":
            unclosed.append("]" if token[0] == "[" else "}")
        elif token[0] in _OPENERS and unclosed:
            unclosed.pop()
        end = token.end()
        if not unclosed:
            # Several values may follow one another, as `jq` prints them.
            value, rest = _container(text[:end]), text[end:]
            if not value or (rest.strip() and not _OPENING.match(rest)):
                return []
            return [value, value] if rest.strip() else [value]
    value = _container(text.rstrip().removesuffix(",") + "".join(reversed(unclosed)))
    return [value] if value else []


def guess_json(lines: list[str], wanted: Wanted) -> Guess | None:
    values = head_values(lines)
    if not values:
        return _guess_strings(lines) or _guess_damaged(lines)
    options: dict[str, str | bool] = {}
    records = values
    if len(values) == 1 and isinstance(values[0], list):
        records = values[0][:_SAMPLE]
    elif len(values) == 1 and (found := _collection(values[0])):
        options["records_field"], records = found
    cause = "the file is JSON, but not a whole JSON object on each line, as a pool file is"
    if isinstance(values[0], dict):
        cause = (
            'the file is JSON, but no pool file, where "id" must be a whole number and '
            f'"hypotheses" a list of objects with a "text" ({list_keys(values[0])})'
        )
    elif isinstance(records[0], dict):
        cause += f" ({list_keys(records[0])})"

    # The first record may be of a request that failed.
    all_leaves = [_leaves(record) for record in records]
    leaves = max(all_leaves[:5], key=len)
    if (text := _text_path(leaves, wanted)) is None:
        return Guess(f"{cause}, and no text was found in it; name that with --text-field")
    options["text_field"] = _spelled(text)
    count = len(leaves[text])
    if path := _named(leaves, "id", 1, _is_id):
        ids = [str(each[path][0]) for each in all_leaves if path in each]
        options |= id_options(_spelled(path), ids, wanted if count == 1 else Wanted())
    if path := _named(leaves, "score", count, is_number):
        scores = [value for each in all_leaves for value in each.get(path, ()) if is_number(value)]
        options |= score_options(_spelled(path), _name(path), scores)
    if path := _named(leaves, "logprob", count, is_number):
        options["logprob_field"] = _spelled(path)
    for name in ("source", "src"):
        if (name,) != text and isinstance(leaves.get((name,), [None])[0], str):
            options["source_field"] = name
    return Guess(cause, options, leaves[text][0])


def _guess_strings(lines: list[str]) -> Guess | None:
    """As `jq` prints them without -r. Only an escape tells them from quoted speech."""
    if not nearly_all(lines, _STRING.fullmatch) or not any("\\" in line for line in lines):
        return None
    first = json.loads(next(filter(_STRING.fullmatch, lines)))
    return Guess("the lines are JSON strings", {"format": "json", "text_field": "."}, first)


def _guess_damaged(lines: list[str]) -> Guess | None:
    """A document that is spread over lines, and has a comment, a fence or a comma too many."""
    has_opening = any(line.strip() in ("[", "{") for line in lines[:_STRAY_LINES])
    if has_opening and nearly_all(lines, _DOCUMENT_LINE.match):
        return Guess(
            "the file looks like JSON, but is not valid; remove any comment or fence around it, "
            "and any comma before a closing bracket"
        )
    return None


def _container(text: str) -> Any:
    """The list or object that `text` is, if it is one and not empty."""
    with suppress(RecursionError, ValueError):
        if _OPENING.match(text):
            return json.loads(text)
    return None


def _collection(document: dict[str, Any]) -> tuple[str, list[Any]] | None:
    """Where a file's only object keeps its records: under their ids, or under one key."""
    parts = ("hypothesis", "reference", "source", "id", "score")
    has_fields = any(name_rank(key, part) is not None for key in document for part in parts)
    if not has_fields and len(document) > 1 and len(set(map(type, document.values()))) == 1:
        return ".", list(document.values())[:_SAMPLE]
    if any(name_rank(key, "id") is not None or key == "choices" for key in document):
        return None
    for key, value in document.items():
        items = list(value.values()) if isinstance(value, dict) else value
        if isinstance(items, list) and items and all(isinstance(i, list | dict) for i in items):
            return key, items[:_SAMPLE]
    return None


def _leaves(record: Any) -> Leaves:
    leaves: Leaves = {}
    for path, value in _walk(record, ()):
        leaves.setdefault(path, []).append(value)
    return leaves


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if len(path) > _MAX_DEPTH:
        return
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _walk(each, (*path, key))
    elif _is_conversation(value):
        yield from _walk(value[-1], (*path, "-1"))
    elif isinstance(value, list):
        # A pair such as [text, score] has its parts by place, and so has a list inside a list.
        kinds = {float if type(each) is int else type(each) for each in value} - {type(None)}
        by_place = len(kinds) > 1 or (len(value) == 1 and EACH in path)
        for place, each in enumerate(value[:_SAMPLE]):
            yield from _walk(each, (*path, str(place) if by_place else EACH))
    elif value is not None:
        yield path, value


def _is_conversation(value: Any) -> bool:
    """Its turns are no alternatives: only the last is the answer."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        return False
    return any(each.get("role") != value[0].get("role") for each in value)


def _text_path(leaves: Leaves, wanted: Wanted) -> Path | None:
    """The path with a usual name; otherwise the one with the most texts, and the longest."""
    others = ("source", "reference" if wanted.role == "hypothesis" else "source")

    def merit(path: Path) -> tuple[object, ...]:
        is_other = any(name_rank(step, part) is not None for step in path for part in others)
        is_own = any(name_rank(step, wanted.role) is not None for step in path)
        rank = name_rank(_name(path), wanted.role)
        if rank is None:
            rank = name_rank(_name(path), "hypothesis")
        texts = leaves[path]
        words = sum(text.count(" ") for text in texts)
        is_list = len(texts) > 1 and (rank is not None or words > 0)
        return not is_other, is_list, is_own, rank is not None, -(rank or 0), words

    paths = [
        path
        for path, values in leaves.items()
        if path.count(EACH) <= 1 and all(isinstance(value, str) for value in values)
    ]
    return max(paths, key=merit, default=None)


def _named(leaves: Leaves, part: str, count: int, test: Callable[[Any], bool]) -> Path | None:
    """The path of `count` values that pass `test`, with the likeliest name for `part`."""
    ranks = {
        path: rank
        for path, values in leaves.items()
        if (rank := name_rank(_name(path), part)) is not None
        and len(values) == count
        and all(map(test, values))
        and (part != "id" or len(path) == 1)
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def _is_id(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and not _RESPONSE_ID.match(value))


def _name(path: Path) -> str:
    return next(
        (step for step in reversed(path) if step != EACH and not step.lstrip("-").isdigit()), ""
    )


def _spelled(path: Path) -> str:
    """A path into a list of texts or numbers needs no `[]` at its end."""
    if path[-1:] == (EACH,):
        path = path[:-1]
    return ".".join(path).replace(f".{EACH}", EACH) or "."
