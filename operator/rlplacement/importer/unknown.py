"""Marks the part of a text that only running a script would tell, and remembers why.

The mark travels with the text through variables, arrays and arguments. It stops an import only if it reaches
a setting that the placement depends on. It starts with a NUL, which no shell word or YAML value holds.
"""

import re

_MARK = re.compile("\0([0-9a-f]*)\1")


def mark(cause: str) -> str:
    # In hexadecimal, the cause survives the splitting of words and of `key=value`.
    return f"\0{cause[:200].encode(errors='replace').hex()}\1"


def cause(text: str) -> str | None:
    return next(iter(causes(text)), None)


def causes(text: str) -> list[str]:
    return [bytes.fromhex(found).decode() for found in _MARK.findall(text)]


def without_marks(text: str, replacement: str = "") -> str:
    return _MARK.sub(replacement, text)
