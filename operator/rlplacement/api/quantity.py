"""Kubernetes quantities, such as `500m`, `"1"` and `64Gi`."""

import re
from decimal import Decimal
from functools import lru_cache

_SUFFIXES = {
    "": Decimal(1),
    **{suffix: Decimal(1000) ** -power for power, suffix in enumerate("mun", 1)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2}$)?)([a-zA-Z]{0,2})", re.ASCII
)


def parse_quantity(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected a quantity such as 2, 0.5, 500m or 64Gi, not {type(value).__name__}")
    return _parse(str(value))


@lru_cache(maxsize=1024)
def _parse(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    if match is None or match[2] not in _SUFFIXES:
        raise ValueError(f"{text[:40]!r} is not a quantity such as 2, 0.5, 500m or 64Gi")
    return Decimal(match[1]) * _SUFFIXES[match[2]]
