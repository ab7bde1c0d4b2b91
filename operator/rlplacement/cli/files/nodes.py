"""Nodes, and the pods and devices on them, from the output of kubectl."""

from typing import Any, NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.cli.files.documents import parse_documents
from rlplacement.cli.files.objects import Found, objects_in
from rlplacement.cli.files.schemas import SCHEMAS, prune
from rlplacement.cli.messages import BadInput
from rlplacement.topology.device_catalog import API_VERSION, PLURALS

# Other kinds are skipped. Skipping one of these for a misspelt `kind` would silently change what is free.
_TYPICAL_FIELDS = {
    "Node": ("status", {"allocatable"}),
    "Pod": ("spec", {"containers", "nodeName"}),
    "ResourceSlice": ("spec", {"driver", "pool"}),
    "ResourceClaim": ("status", {"allocation"}),
}


class ClusterState(NamedTuple):
    nodes: list[dict[str, Any]]
    pods: list[dict[str, Any]]
    # The objects of Dynamic Resource Allocation, each with its `kind`.
    device_objects: list[dict[str, Any]]


class _Trimmed(dict[str, Any]):
    """An object that has already been checked and pruned."""


def parse_state(text: str, source: str, expected: str | None = "Node") -> ClusterState:
    """An empty list is an empty cluster; a file with none of the `expected` kind is the wrong file."""
    documents = parse_documents(text, source, as_text=True, trim=_trim)
    state = ClusterState([], [], [])
    names, kinds = set(), set()
    for found in objects_in(documents, source, default_kind=expected or ""):
        kinds.add(found.kind)
        if found.kind == "Pod":
            state.pods.append(_fields(found))
        elif found.kind == "Node":
            state.nodes.append(_fields(found))
            if (name := state.nodes[-1]["metadata"]["name"]) in names:
                raise found.mistake("metadata.name", f"the node {name!r} is listed twice")
            names.add(name)
        elif found.kind in PLURALS:
            if found.data.get("apiVersion") not in (None, API_VERSION):
                advice = f"list them as {PLURALS[found.kind]}.v1.resource.k8s.io, or leave them out"
                raise found.mistake("apiVersion", f"only {API_VERSION} can be read; {advice}")
            state.device_objects.append(_fields(found) | {"kind": found.kind})
        elif meant := _kind_by_fields(found.data):
            raise found.mistake("kind", f"{found.kind[:40]!r} is not a known kind; did you mean {meant!r}?")
    if not documents or (kinds and expected and expected not in kinds):
        raise BadInput(f"{source}: holds no {expected}; expected the output of `kubectl get nodes -o json`")
    return state


def _kind_by_fields(data: dict[str, Any]) -> str | None:
    for kind, (section, fields) in _TYPICAL_FIELDS.items():
        if isinstance(data.get(section), dict) and fields <= data[section].keys():
            return kind
    return None


def _fields(found: Found) -> dict[str, Any]:
    return found.data if isinstance(found.data, _Trimmed) else found.checked()


def _trim(mapping: dict[str, Any]) -> dict[str, Any]:
    # Most of a Node is its list of images, so each object is pruned as soon as it is read, to save memory.
    if "metadata" not in mapping or (kind := mapping.get("kind")) not in ("Node", "Pod"):
        return mapping
    try:
        return _Trimmed(prune(mapping, SCHEMAS[kind]), kind=kind)
    except InvalidSpec:
        # The error is raised again later, when the object's place in the file is known.
        return mapping
