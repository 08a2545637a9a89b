"""Decides, without evaluating it, whether a value is safe to give to `eval`."""

import ast

MAX_CHARACTERS = 10_000
MAX_VALUES = 10_000


def is_literal(value: object) -> bool:
    """Plain data, or text that spells some, with the `+` and `* N` of `[(512, 3)] * 20`."""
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
