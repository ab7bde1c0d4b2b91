"""Inclusive ranges of a pool's GPUs, such as `0-3,8-11`."""

import re
from collections.abc import Iterable
from itertools import pairwise

_PART = re.compile(r" *(\d{1,7}) *(?:- *(\d{1,7}) *)?", re.ASCII)


def parse_ranges(text: str) -> tuple[range, ...]:
    """The parts in the order written, which is the order in which ranks fill them."""
    parts = []
    for part in text.split(","):
        match = _PART.fullmatch(part)
        if match is None:
            raise ValueError(f"{part.strip()[:40]!r} is not a GPU number or a range such as 0-3")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"the range {first}-{last} runs backwards")
        parts.append(range(first, last + 1))
    for before, after in pairwise(sorted(parts, key=lambda part: part.start)):
        if after.start < before.stop:
            raise ValueError(f"GPU {after.start} is named twice")
    return tuple(parts)


def format_ranges(numbers: Iterable[int]) -> str:
    return format_parts(range(number, number + 1) for number in numbers)


def format_parts(parts: Iterable[range]) -> str:
    runs: list[list[int]] = []
    for part in parts:
        if runs and part.start == runs[-1][1] + 1:
            runs[-1][1] = part[-1]
        else:
            runs.append([part.start, part[-1]])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
