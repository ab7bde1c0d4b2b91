"""The one patch that gives a pod its slot, confines it to its node and lifts our gate."""

from collections.abc import Mapping
from typing import Any

from rlplacement.api import names
from rlplacement.steering.slots import Slot, slot_named, whole_number

NODE_ANNOTATION = f"{names.GROUP}/node"

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def release_patch(pod: Mapping[str, Any], slot: Slot) -> list[dict[str, Any]]:
    """A JSON patch that fails on another pod of the same name, and unless ours is the last gate."""
    affinity = pod["spec"].get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    on_node = {"key": "metadata.name", "operator": "In", "values": [slot.node]}
    # Terms are alternatives, and the API server lets each only be narrowed.
    terms = [
        {**term, "matchFields": [*(term.get("matchFields") or ()), on_node]} if any(term.values()) else term
        for term in (node_affinity.get(_REQUIRED) or {}).get("nodeSelectorTerms") or ()
    ] or [{"matchFields": [on_node]}]
    ours = {
        names.SLOT_ANNOTATION: slot.id,
        names.NODE_RANK_ANNOTATION: str(slot.rank),
        NODE_ANNOTATION: slot.node,
    }
    return [
        {"op": "test", "path": "/metadata/uid", "value": slot.pod},
        {"op": "test", "path": "/spec/schedulingGates", "value": [{"name": names.STEERING_GATE}]},
        {"op": "remove", "path": "/spec/schedulingGates"},
        _add(
            "/spec/affinity",
            {**affinity, "nodeAffinity": {**node_affinity, _REQUIRED: {"nodeSelectorTerms": terms}}},
        ),
        *([] if pod["metadata"].get("annotations") else [_add("/metadata/annotations", {})]),
        *(_add(f"/metadata/annotations/{key.replace('/', '~1')}", text) for key, text in ours.items()),
    ]


def slot_of(annotations: Mapping[str, str]) -> Slot | None:
    """Reads back what the patch wrote."""
    slot = slot_named(annotations.get(names.SLOT_ANNOTATION, ""))
    rank = whole_number(annotations.get(names.NODE_RANK_ANNOTATION))
    node = annotations.get(NODE_ANNOTATION)
    return slot._replace(rank=rank, node=node) if slot and rank and node else None


def _add(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}
