"""Nodes, and the pods on them, from the output of kubectl."""

from dataclasses import dataclass, field
from typing import Any

from rlplacement.cli.files.documents import parse_documents
from rlplacement.cli.files.objects import objects_in
from rlplacement.cli.files.outlines import OUTLINES, Mismatch, conform
from rlplacement.cli.messages import BadInput


@dataclass(frozen=True)
class ClusterState:
    nodes: list[dict[str, Any]]
    pods: list[dict[str, Any]] = field(default_factory=list)


class _Trimmed(dict[str, Any]):
    """An object that has been held to its outline."""


def parse_state(text: str, source: str) -> ClusterState:
    documents = parse_documents(text, source, as_text=True, trim=_trim)
    state = ClusterState([], [])
    names = set()
    for found in objects_in(documents, source, default_kind="Node"):
        if found.kind not in ("Node", "Pod"):
            continue
        data = found.data if isinstance(found.data, _Trimmed) else found.checked()
        if found.kind == "Pod":
            state.pods.append(data)
            continue
        if (name := data["metadata"]["name"]) in names:
            raise found.mistake("metadata.name", f"the node {name!r} is listed twice")
        names.add(name)
        state.nodes.append(data)
    if not documents or not (
        state.nodes or all(isinstance(each, dict) and "items" in each for each in documents)
    ):
        raise BadInput(f"{source}: holds no Node; expected the output of `kubectl get nodes -o json`")
    return state


def _trim(mapping: dict[str, Any]) -> dict[str, Any]:
    # Most of a node is its list of images, so each is cut down as soon as it has been read.
    if "metadata" not in mapping or (kind := mapping.get("kind")) not in ("Node", "Pod"):
        return mapping
    try:
        return _Trimmed(conform(mapping, OUTLINES[kind]), kind=kind)
    except Mismatch:
        # Reported later, when its place in the file is known.
        return mapping
