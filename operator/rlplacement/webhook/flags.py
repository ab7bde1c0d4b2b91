"""Reads the `--labels` flags among the arguments of one `ray start`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rlplacement.webhook.shell import CannotRewrite, Word

FLAG = "--labels"
LABELS_VARIABLE = "RLPLACEMENT_RAY_LABELS"

# An expansion after one of these flags is its value. Anywhere else it could expand to a `--labels`.
_TAKE_A_VALUE = re.compile(
    r"--(address|labels-file|node-name|num-[cg]pus|redis-(password|username)|resources|system-config"
    r"|([-a-z]+-)?(dir|host|ip-address|memory|port))"
)
_NAME = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_NAME}/)?{_NAME}"
_PAIR = re.compile(rf"{_KEY}=(?:{_NAME})?")
_STARTS_WITH_KEY = re.compile(rf"{_KEY}=")
_JOINED_FLAG = re.compile(rf"""(["']?){FLAG}=(.*)""", re.DOTALL)


class UserLabels(NamedTuple):
    # Each flag's word or two words, in order.
    flags: tuple[tuple[Word, ...], ...]
    # Source text that gives `key=value` pairs, weakest first. Only the last can hold an expansion.
    # This is empty unless the flag that Ray reads has pairs.
    parts: tuple[str, ...]
    literal: bool
    # The last flag already refers to our variable.
    merged: bool


def user_labels(arguments: Sequence[Word]) -> UserLabels:
    flags = _flags(arguments)
    if flags and LABELS_VARIABLE in flags[-1][-1].source:
        return UserLabels(flags, (), literal=False, merged=True)
    # Ray ignores all but the last flag. An earlier one that we can't check might make Ray fail once merged.
    if not all(flag[-1].literal for flag in flags[:-1]):
        raise CannotRewrite(f"a {FLAG} that Ray would ignore has an expansion")
    parts = tuple(part for flag in flags for part in _parts(flag)) if flags and _parts(flags[-1]) else ()
    return UserLabels(flags, parts, literal=all(flag[-1].literal for flag in flags), merged=False)


def _flags(arguments: Sequence[Word]) -> tuple[tuple[Word, ...], ...]:
    flags: list[tuple[Word, ...]] = []
    words = iter(arguments)
    for word in words:
        if word.equals(FLAG):
            if (value := next(words, None)) is None:
                raise CannotRewrite(f"{FLAG} has no value")
            flags.append((word, value))
        elif word.known.startswith(f"{FLAG}="):
            flags.append((word,))
        elif word.literal and _TAKE_A_VALUE.fullmatch(word.known):
            next(words, None)
        elif word.equals("--") or (not word.literal and FLAG.startswith(word.known)):
            raise CannotRewrite("an argument of `ray start` may hide flags")
    return tuple(flags)


def _parts(flag: tuple[Word, ...]) -> list[str]:
    word, joined = flag[-1], len(flag) == 1
    known = word.known.removeprefix(f"{FLAG}=") if joined else word.known
    if word.literal:
        return _pairs(known)
    # Only a value that starts with a key is sure to be neither empty nor JSON.
    if _STARTS_WITH_KEY.match(known):
        if not joined:
            return [word.source]
        if match := _JOINED_FLAG.fullmatch(word.source):
            return [match[1] + match[2]]
    raise CannotRewrite(f"the value of {FLAG} comes from an expansion")


def _pairs(value: str) -> list[str]:
    """Reads a value as Ray does. The pairs need no quoting."""
    # Ray drops quotes that reach it.
    bare = value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
    pairs = ["=".join(side.strip() for side in pair.split("=")) for pair in bare.split(",") if bare]
    if not all(map(_PAIR.fullmatch, pairs)):
        raise CannotRewrite(f"{FLAG} has text that is not a label")
    return pairs
