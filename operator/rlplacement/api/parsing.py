"""Turns plain data into a spec, or into an error that names the field."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import PlacementSpec


def parse_spec(data: object) -> PlacementSpec:
    try:
        return PlacementSpec.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidSpec(_path(first["loc"]), first["msg"].removeprefix("Value error, ")) from None


def dump_spec(spec: PlacementSpec) -> dict[str, Any]:
    """The shortest plain data that parses to this spec."""
    return spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def _path(location: Iterable[int | str]) -> str:
    return "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
