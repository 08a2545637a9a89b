"""Checks JSON against a msgspec struct, and says in plain words which field is wrong.

The pool, rule, threshold and resume files each declare their fields as a struct. A field's type
carries a description, such as "a finite number", from which the error message is made.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

_LARGEST = sys.float_info.max

Text = Annotated[str, Meta(description="a string")]
Flag = Annotated[bool, Meta(description="true or false")]
Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
# The bounds also refuse NaN and Infinity, which Python's json module reads and writes.
Number = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST, description="a finite number")]
Object = Annotated[dict[str, Any], Meta(description="an object")]

HALF_A_CHARACTER = "a \\u escape is half of a character (a lone surrogate)"

AnyStruct = TypeVar("AnyStruct", bound=Struct)

# The two parts of msgspec's messages that say which field is meant.
_PATH = re.compile(r" - at `\$\.(.*)`$")
_MISSING = re.compile(r"Object missing required field `(\w+)`")


class FieldError(ValueError):
    """A field is missing or has a wrong value. The caller adds the file and line to the message."""


def validate(fields: Mapping[str, Any], struct: type[AnyStruct]) -> AnyStruct:
    """Turn a parsed JSON object into a `struct`, or raise a `FieldError`.

    Keys that the struct does not declare are ignored.
    """
    try:
        return msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        raise FieldError(_explain(str(error), fields, struct)) from None
    except UnicodeError:  # msgspec's answer to a lone surrogate where no string belongs
        raise FieldError(HALF_A_CHARACTER) from None


def is_number(value: object) -> bool:
    """Whether a JSON value is a finite number. `true` and `false` are not numbers."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) <= _LARGEST


def list_keys(fields: Mapping[str, Any]) -> str:
    """The first keys of a JSON object, to show in an error message."""
    keys = [key[:40] for key in fields]
    return (", ".join(keys[:20]) or "none") + (", ..." if len(keys) > 20 else "")


def _explain(message: str, fields: Mapping[str, Any], struct: type[Struct]) -> str:
    """Reword msgspec's message, which speaks of Python types, as `"KEY" must be DESCRIPTION`."""
    path, missing = _PATH.search(message), _MISSING.match(message)
    steps = path[1].split(".") if path else []  # such as ["hypotheses[3]", "logprob"]
    if missing:
        steps.append(missing[1])

    annotation: Any = struct
    for step in steps:
        key = step.partition("[")[0]
        parent = next(part for part in _parts(annotation) if hasattr(part, "__struct_fields__"))
        annotation = next(f.type for f in msgspec.structs.fields(parent) if f.name == key)
    description = next(part.description for part in _parts(annotation) if isinstance(part, Meta))

    explanation = f'"{key}" must be {description}'
    if missing:
        explanation += ", but is missing"
    if steps != [key]:
        return f"{explanation} (at {'.'.join(steps)})"
    return f"{explanation} (the keys are {list_keys(fields)})" if missing else explanation


def _parts(annotation: Any) -> Iterator[Any]:
    """A type and everything that it is built from, with outer descriptions before inner ones."""
    yield annotation
    for argument in reversed(get_args(annotation)):
        yield from _parts(argument)
