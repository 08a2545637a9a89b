"""Refuses the settings through which a checkpoint could run code after it is unpickled."""

import ast
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from omegaconf import Container, ValueNode

from fairseq_wumbr.core.errors import WumbrError

# Limits on a literal, so that `[0] * 10**9` cannot fill the memory.
MAX_CHARACTERS = 10_000
MAX_VALUES = 10_000


def is_literal(value: object) -> bool:
    """Whether `value` is safe to give to `eval`, judged without evaluating it.

    That is plain data, or text that spells some, with the `+` and `* N` of `[(512, 3)] * 20`.
    """
    if type(value) is str:
        return _is_literal_text(value)
    return _is_plain(value)


def _is_plain(value: object) -> bool:
    """Exact types only: `eval` also reads source code from bytes and from arrays."""
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(each) for key, each in value.items())
    if type(value) is list or type(value) is tuple:
        return all(_is_plain(each) for each in value)
    return value is None or type(value) in (bool, int, float, str)


def _is_literal_text(text: str) -> bool:
    # hydra unescapes and interpolates on the way, so `eval` would get other text than we saw.
    if len(text) > MAX_CHARACTERS or "\\" in text or "${" in text:
        return False
    if not text.strip():
        return True
    try:
        node = ast.parse(text.strip(), mode="eval").body
        # fairseq takes one pair of quotes off some settings, and evaluates what was inside.
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return False
        return _count_values(node) <= MAX_VALUES
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: deep nesting
        return False


def _count_values(node: ast.expr | None) -> int:
    """An upper bound on the values and characters that `node` makes. ValueError if it is code."""
    match node:
        case ast.Constant(value=str(text)):
            return 1 + len(text)
        case ast.Constant(value=None | int() | float()):
            return 1
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return 1
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return 1 + sum(_count_values(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return 1 + sum(_count_values(item) for item in [*keys, *values])
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return _count_values(left) + _count_values(right)
        case ast.BinOp(op=ast.Mult(), left=repeated, right=ast.Constant(value=int(times))):
            return _count_values(repeated) * max(times, 1)
        case ast.BinOp(op=ast.Mult(), left=ast.Constant(value=int(times)), right=repeated):
            return _count_values(repeated) * max(times, 1)
    raise ValueError("not a literal")


# What fairseq gives to `eval`, directly or through `eval_str_list`, `eval_str_dict` or `eval_bool`.
# A test finds these in the installed fairseq's source.
EVALUATED = frozenset(
    {
        # models
        "adaptive_input_cutoff",
        "adaptive_softmax_cutoff",
        "character_filters",
        "conv_aggregator_layers",
        "conv_feature_layers",
        "decoder_attention",
        "decoder_layers",
        "downsample",
        "encoder_attention",
        "encoder_layers",
        "gated_attention",
        "pipeline_balance",
        "pipeline_decoder_balance",
        "pipeline_decoder_devices",
        "pipeline_devices",
        "pipeline_encoder_balance",
        "pipeline_encoder_devices",
        "pretrained",
        "project_input",
        "self_attention",
        # tasks, criteria and optimizers
        "left_pad_source",
        "left_pad_target",
        "wer_args",
        "adafactor_eps",
        "adam_betas",
        "adamax_betas",
        "lamb_betas",
    }
)
# Also evaluated. A Transformer takes it with `encoder_` or `decoder_` in front, or without.
EVALUATED_ENDING = "xformers_att_config"

# Our own options that import a module or write a file. Training never stores them, but a task that
# fairseq builds from a checkpoint's settings would obey them.
DECODING_ONLY = frozenset({"mbr_utility", "mbr_features", "mbr_rule", "mbr_output"})

# Far above the 40,000 language pairs that a multilingual model stores several times.
MAX_ENTRIES = 1_000_000

_REFERENCE = re.compile(r"\$\{[\w.]+\}")
# A third party's model may keep a name or a path in `pretrained`. Neither can call anything.
_NAME_OR_PATH = re.compile(r"[\w/-]+|/[\w./-]+")


def check_settings(state: Mapping[str, Any]) -> None:
    """Look through `args` and `cfg`, and the other models' settings that they may hold."""
    for root in ("args", "cfg"):
        # omegaconf would read text as YAML, and so find settings that we never saw.
        if not isinstance(state.get(root), dict | Namespace | Container | None):
            raise _refusal(root, "is not a table of settings")
        try:
            for place, name, value in _entries(root, state.get(root)):
                _check_entry(place, name, value)
        except RecursionError:
            raise _refusal(root, "is nested without end") from None


def _check_entry(place: str, name: str, value: object) -> None:
    if name in EVALUATED or name.endswith(EVALUATED_ENDING):
        # Counted first, since a few lists that share their items can stand for billions.
        for _ in _entries(place, value):
            pass
        plain = _unwrapped(value)
        is_inert = isinstance(plain, str) and _NAME_OR_PATH.fullmatch(plain)
        if not is_inert and not is_literal(plain):
            raise _refusal(place, "is not a small literal, and fairseq would run it as code")
    if name in DECODING_ONLY and _unwrapped(value) is not None:
        raise _refusal(place, "is an option of decoding, which could run code or write a file")
    if isinstance(value, str) and _calls_resolver(value):
        raise _refusal(place, "has a ${...} that omegaconf could run as code")


def _calls_resolver(text: str) -> bool:
    """`${group.name}` only copies a setting, but `${name:...}` calls a function."""
    if _REFERENCE.fullmatch(text):
        return False
    # fairseq reads some settings as literals first, and an escape or `'$' '{'` hides the sign.
    if len(text) <= MAX_CHARACTERS and ("'" in text or '"' in text):
        errors = (SyntaxError, ValueError, TypeError, MemoryError)
        with suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            text += str(ast.literal_eval(text))
    return "${" in text


def _entries(root: str, settings: object) -> Iterator[tuple[str, str, object]]:
    """The dotted place, the name and the value of everything that can be reached from `settings`.

    fairseq reads items and attributes alike, and a pickle can give attributes to most objects.
    """
    waiting: list[tuple[str, str, object]] = [(root, "", settings)]
    seen, count = set(), 0
    while waiting:
        place, name, value = waiting.pop()
        yield place, name, value
        seen.add(id(value))
        children: list[tuple[object, object]] = list(getattr(value, "__dict__", {}).items())
        if isinstance(value, dict):
            children += dict.items(value)
        elif isinstance(value, list | tuple | set):
            children += [("", item) for item in value]
        count += len(children)
        if count > MAX_ENTRIES:
            raise _refusal(root, f"has more than {MAX_ENTRIES:,} entries")
        for key, child in children:
            # omegaconf's nodes point back at the table that holds them.
            if key == "_parent" and id(child) in seen:
                continue
            name = str(key) if isinstance(key, str) else ""
            is_shown = name and not name.startswith("_")
            waiting.append((f"{place}.{name}"[-100:] if is_shown else place, name, child))


def _unwrapped(value: object) -> object:
    """Without omegaconf's nodes. Asking them for their values would resolve interpolations."""
    if isinstance(value, ValueNode):
        return vars(value).get("_val")
    if not isinstance(value, Container):
        return value
    content = vars(value).get("_content")
    if isinstance(content, dict):
        return {key: _unwrapped(each) for key, each in content.items()}
    if isinstance(content, list):
        return [_unwrapped(each) for each in content]
    return content


def _refusal(place: str, problem: str) -> WumbrError:
    # The name comes from the file, and must not reach the terminal as control codes.
    return WumbrError(
        f"its setting {repr(place)[1:-1]} {problem}, so it was not loaded; get the file again from"
        " a source that you trust"
    )
