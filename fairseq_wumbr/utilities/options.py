"""Declares an option as one field of a dataclass, from which everything else is derived.

That one declaration gives the option its flags in `wumbr` and in fairseq's commands, its keyword
in the Python API, and its place in signatures, pool files and rule files. The utilities' options
are declared in `catalogue.py`, and those of MBR itself in `mbr/settings.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal


@dataclass(frozen=True)
class Option:
    """What the commands and the stored files need to know about an option."""

    default: Any
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    #: `parse(text, flag)` converts the flag's text, if the value is not a string.
    parse: Callable[[str, str], Any] | None = None
    #: True for a flag that takes no value.
    switch: bool = False
    #: For an option of the utilities, the names of those that read it.
    read_by: tuple[str, ...] = ()
    #: When a signature names the option. With "if_changed" it leaves the default out, so adding an
    #: option does not change the signatures that existing thresholds and rules were fitted under.
    signed: Literal["always", "if_changed", "never"] = "if_changed"
    #: What a signature calls the option, if not by the name of its field.
    signature_key: str | None = None
    #: Whether a rule file stores the option, because the rule's weights depend on its value.
    in_rule: bool = True


def option(default: object, help: str, **details: Any) -> Any:
    """A dataclass field that is an option. `details` are the other fields of `Option`."""
    return field(default=default, metadata={"option": Option(default, help, **details)})


def declared_options(dataclass_or_instance: Any) -> dict[str, Option]:
    """The options among the fields of a dataclass, by name."""
    return {
        each.name: each.metadata["option"]
        for each in fields(dataclass_or_instance)
        if "option" in each.metadata
    }
