"""Names and words: the nearest valid name to a mistyped one, the order of names, plurals and long lists."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

_LISTED = 16
_NUMBER = re.compile(r"([0-9]+)")


def natural_order(name: str | None) -> str:
    """A sort key that puts node-9 before node-10. Different names have different keys."""
    parts = _NUMBER.split(name or "")
    # Each number loses its leading zeros, and gets its length in front as one character.
    parts[1::2] = [f"0{chr(len(digits := number.lstrip('0')) + 1)}{digits}" for number in parts[1::2]]
    return "".join([*parts, "\0", name or ""])


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_letters = {_letters(choice): choice for choice in choices}
    letters = _letters(word[:100])
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.65)
    # A word that contains a choice matches too, such as `nvidia.com/gpu` or `numWorkers`.
    within = [choice for choice in by_letters if len(choice) > 2 and choice in letters]
    best = close or sorted(within, key=len, reverse=True)
    return by_letters[best[0]] if best else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns the hint for an error about `word`: the nearest choice, or else a list of the choices."""
    choices = list(choices)
    if best := nearest(word, choices):
        return f"did you mean {best!r}?"
    more = ", ..." if len(choices) > _LISTED else ""
    return f"expected one of: {', '.join(choices[:_LISTED])}{more}" if choices else "there is none"


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def extent(numbers: Collection[int]) -> str:
    """Returns `2 to 4`, or `2` if all numbers are the same, or `-` if there are none."""
    return " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)})) if numbers else "-"
