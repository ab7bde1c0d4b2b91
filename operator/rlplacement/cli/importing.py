"""`rlplacement import`."""

import os.path
import re
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

from rlplacement import planner
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.cli.files.documents import MANIFEST_LIMIT, parse_documents, read_text, source_name
from rlplacement.cli.files.placements import is_object_name, manifest
from rlplacement.cli.messages import BadInput, note
from rlplacement.cli.output import write_data
from rlplacement.frameworks.configs.conversion import convert, with_section_key
from rlplacement.frameworks.configs.hydra import Composer, ConfigFile, merged

_PACKAGE_LINE = re.compile(r"^#\s*@package\s+([\w.]+)", re.MULTILINE)


def run(
    paths: Sequence[str],
    *,
    framework: str | None,
    name: str | None,
    cluster: str | None,
    namespace: str | None,
    gpus_per_host: int | None,
    output: str,
) -> None:
    for flag, value in (("--name", name), ("--cluster", cluster), ("--namespace", namespace)):
        if value is not None and not is_object_name(value):
            raise BadInput(
                f"{flag}: {value!r} is not a Kubernetes name: use lower-case letters, digits and dashes"
            )
    name = name or re.sub(r"[^a-z0-9]+", "-", Path(paths[0]).stem.lower())[:63].strip("-") or "imported"
    source = ", ".join(map(source_name, paths))
    try:
        converted = convert(reduce(merged, map(_composed, paths)), framework, gpus_per_host)
    except InvalidSpec as error:
        raise BadInput(f"{source}: {error}") from None
    for text in converted.notes:
        note(text)
    try:
        spec = parse_spec({"clusterRef": {"name": cluster or name}, **converted.spec})
        planner.validate(spec, ())
    except InvalidSpec as error:
        position = re.match(r"spec\.components\[(\d+)\]", error.path)
        about = f" for {converted.spec['components'][int(position[1])]['name']}" if position else ""
        raise BadInput(f"{source}: this makes no valid placement{about}: {error}") from None
    write_data(manifest({"name": name, "namespace": namespace}, spec), output)


def _composed(path: str) -> dict[str, Any]:
    composer = Composer(partial(_included, Path(path).parent))
    config = with_section_key(composer.compose(_read(path).data))
    for missing in composer.missing:
        note(f"defaults: {missing}.yaml is not beside {source_name(path)}; give it as a further FILE")
    return config


def _included(folder: Path, name: str) -> ConfigFile | None:
    paths = (f"{folder / name}{suffix}" for suffix in (".yaml", ".yml", ""))
    return next((_read(path) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 (never raises)


def _read(path: str) -> ConfigFile:
    text = read_text(path, MANIFEST_LIMIT)
    # Scalars are read as text, because RLinf's `1:0` and a node group named `4090` are not numbers.
    documents = parse_documents(text, source_name(path), as_text=True)
    if len(documents) > 1:
        raise BadInput(f"{source_name(path)}: holds {len(documents)} documents; a config is one")
    if documents and isinstance(documents[0], dict) and {"apiVersion", "kind"} <= documents[0].keys():
        raise BadInput(f"{source_name(path)}: is a Kubernetes object; expected an RLightning or RLinf config")
    package = _PACKAGE_LINE.search(text)
    return ConfigFile(documents[0] if documents else {}, package[1] if package else None)
