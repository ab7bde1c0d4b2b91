"""The base model and the field types that the resource is made of."""

import math
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt
from pydantic.alias_generators import to_camel

from rlplacement.api.quantity import parse_quantity
from rlplacement.api.ranges import parse_ranges

MAX_COMPONENTS = 64
MAX_WORKERS = 262_144
# Ray counts every resource in these steps.
RAY_PRECISION = Decimal("0.0001")
_MAX_AMOUNT = 10**14


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True
    )


def _bounded(value: object) -> Decimal:
    amount = parse_quantity(value)
    if amount < 0:
        raise ValueError("must not be negative")
    if amount > _MAX_AMOUNT:
        raise ValueError(f"must be at most {_MAX_AMOUNT:.0e}, the most that Ray can count")
    return amount


def _amount(value: object) -> float:
    amount = _bounded(value)
    if 0 < amount < RAY_PRECISION:
        raise ValueError(f"must be 0 or at least {RAY_PRECISION}, the least that Ray can count")
    # The amount is rounded down, so that three workers of 1/3 still share a GPU.
    return float(amount // RAY_PRECISION * RAY_PRECISION)


def _bytes(value: object) -> int:
    return math.ceil(_bounded(value))


def _gpu_range(value: object) -> object:
    # YAML reads the one-GPU range `3` as a number.
    return str(value) if type(value) is int else value


def _checked_range(text: str) -> str:
    parse_ranges(text)
    return text


Amount = Annotated[float, BeforeValidator(_amount)]
Bytes = Annotated[int, BeforeValidator(_bytes)]
Count = Annotated[StrictInt, Field(ge=1, le=MAX_WORKERS)]
CountOrZero = Annotated[StrictInt, Field(ge=0, le=MAX_WORKERS)]
GpuRange = Annotated[
    str, Field(max_length=16_384), BeforeValidator(_gpu_range), AfterValidator(_checked_range)
]
LevelName = Annotated[str, Field(max_length=32, pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$")]
Name = Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")]
