"""`test` and arithmetic, on text that is already expanded. None stands for a result that is not known."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlplacement.importer import unknown

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # The shell rounds towards zero.
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    ast.Pow: lambda a, b: a ** min(b, 64),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MAX_EXPRESSION = 1000


def any_of(results: Sequence[bool | None]) -> bool | None:
    return True if True in results else None if None in results else False


def negated(result: bool | None) -> bool | None:
    return None if result is None else not result


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    # An opening parenthesis belongs to one of bash's extended patterns.
    return None if unknown.cause(text + pattern) or "(" in pattern else fnmatchcase(text, pattern)


def test(words: Sequence[str], *, patterns: bool) -> bool | None:
    """`patterns` is true for `[[ ]]`. A test of a file is unknown: the job sees the cluster's files."""
    if any(word.startswith("(") and word != "(" for word in words):
        return None
    for joints, invert in ((("||", "-o"), False), (("&&", "-a"), True)):
        if len(parts := _split(words, joints)) > 1:
            results = [test(part, patterns=patterns) for part in parts]
            return negated(any_of([negated(each) for each in results])) if invert else any_of(results)
    match list(words):
        case ["!", *rest] if rest:
            return negated(test(rest, patterns=patterns))
        case ["(", *inner, ")"]:
            return test(inner, patterns=patterns)
        case []:
            return False
        case [text] | ["-n", text]:
            return None if unknown.cause(text) else bool(text)
        case ["-z", text]:
            return None if unknown.cause(text) else not text
        case [left, "=" | "==" | "!=" as sign, right]:
            equal = matches(left, right) if patterns or unknown.cause(left + right) else left == right
            return negated(equal) if sign == "!=" else equal
        case [left, sign, right] if sign in _COMPARISONS:
            if all(re.fullmatch(r"\s*-?[0-9]{1,18}\s*", side) for side in (left, right)):
                return _COMPARISONS[sign](int(left), int(right))
    return None


def _split(words: Sequence[str], joints: tuple[str, ...]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if word in joints and depth == 0:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def calculated(expression: str, place: str) -> str:
    result = arithmetic(expression)
    cause = unknown.cause(expression) or f"the arithmetic on {place}"
    return unknown.mark(cause) if result is None else str(result)


def arithmetic(expression: str) -> int | None:
    """Variables are already replaced. Python's parser reads the operators that the two languages share."""
    if len(expression) > _MAX_EXPRESSION:
        return None
    if choice := re.fullmatch(r"([^?:]*)\?([^?:]*):(.*)", expression, re.DOTALL):
        condition = arithmetic(choice[1])
        return None if condition is None else arithmetic(choice[2] if condition else choice[3])
    text = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return _evaluated(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _evaluated(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int() as result):
            pass
        case ast.UnaryOp(op=op, operand=operand):
            result = _OPERATORS[type(op)](_evaluated(operand))
        case ast.BinOp(left=left, op=binary, right=right):
            result = _OPERATORS[type(binary)](_evaluated(left), _evaluated(right))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            result = _OPERATORS[type(comparison)](_evaluated(left), _evaluated(right))
        case ast.BoolOp(op=joint, values=values):
            result = (all if isinstance(joint, ast.And) else any)(map(_evaluated, values))
        case _:
            raise ValueError(node)
    if not isinstance(result, int) or abs(result) >= 2**63:
        raise ValueError(result)
    return int(result)
