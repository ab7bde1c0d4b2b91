"""A spec from wherever a driver has it: a manifest file, a resource as plain data, or a bare spec."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.names import KIND
from rlplacement.api.parsing import parse_spec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.yaml_reader import Malformed, YamlReader

SpecSource = str | os.PathLike[str] | Mapping[str, Any] | PlacementSpec


def read_spec(source: SpecSource, name: str) -> PlacementSpec:
    if isinstance(source, PlacementSpec):
        return source
    data: object = source if isinstance(source, Mapping) else _placement_in(Path(source), name)
    if isinstance(data, Mapping) and "spec" in data:
        data = data["spec"]
    # Plain Ray has no cluster object to refer to.
    return parse_spec({"clusterRef": {"name": "ray"}, **data} if isinstance(data, Mapping) else data)


def _placement_in(path: Path, name: str) -> object:
    reader = YamlReader(as_text=False, trim=lambda mapping: mapping, warn=warnings.warn)
    try:
        documents = [each for each in reader.read(path.read_bytes()) if isinstance(each, dict)]
    except Malformed as error:
        raise InvalidSpec(str(path), str(error)) from None
    found = [each for each in documents if each.get("kind", KIND) == KIND]
    if len(found) > 1:
        found = [each for each in found if (each.get("metadata") or {}).get("name") == name]
    if len(found) != 1:
        raise InvalidSpec(str(path), f"must hold one {KIND}, or one that is named {name!r}")
    return found[0]
