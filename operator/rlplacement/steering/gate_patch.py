"""The one patch that gives a pod its slot, confines it to its node and lifts our gate."""

from collections.abc import Mapping
from typing import Any

from rlplacement.api import names
from rlplacement.steering.slots import Slot, slot_named, whole_number
from rlplacement.topology.node_rules import REQUIRED


def lift_gate_patch(pod: Mapping[str, Any], slot: Slot) -> list[dict[str, Any]]:
    """A JSON patch that fails on another pod of the same name, and unless ours is the last gate."""
    affinity = pod["spec"].get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    on_node = _on_node(slot.node)
    # Any one term may match, and the API server only lets us add to each, so our node goes into all of them.
    terms = [
        {**term, "matchFields": [*(term.get("matchFields") or ()), on_node]} if any(term.values()) else term
        for term in (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms") or ()
    ] or [{"matchFields": [on_node]}]
    ours = {
        names.SLOT_ANNOTATION: slot.id,
        names.NODE_RANK_ANNOTATION: str(slot.rank),
        names.NODE_ANNOTATION: slot.node,
    }
    return [
        {"op": "test", "path": "/metadata/uid", "value": slot.pod},
        {"op": "test", "path": "/spec/schedulingGates", "value": [{"name": names.STEERING_GATE}]},
        {"op": "remove", "path": "/spec/schedulingGates"},
        _add(
            "/spec/affinity",
            {**affinity, "nodeAffinity": {**node_affinity, REQUIRED: {"nodeSelectorTerms": terms}}},
        ),
        *([] if pod["metadata"].get("annotations") else [_add("/metadata/annotations", {})]),
        *(_add(f"/metadata/annotations/{key.replace('/', '~1')}", text) for key, text in ours.items()),
    ]


def spec_before_steering(pod: Mapping[str, Any]) -> Mapping[str, Any]:
    """The pod's spec as it was before our patch and its binding, which is what its replacement will have."""
    spec: Mapping[str, Any] = pod["spec"]
    if not (node := (pod["metadata"].get("annotations") or {}).get(names.NODE_ANNOTATION)):
        return spec
    affinity = spec.get("affinity") or {}
    node_affinity = dict(affinity.get("nodeAffinity") or {})
    terms = []
    for term in (node_affinity.pop(REQUIRED, None) or {}).get("nodeSelectorTerms") or ():
        fields = list(term.get("matchFields") or ())
        if _on_node(node) in fields:
            fields.remove(_on_node(node))
        terms.append({key: tests for key, tests in {**term, "matchFields": fields}.items() if tests})
    if any(terms):
        node_affinity[REQUIRED] = {"nodeSelectorTerms": terms}
    return {**spec, "nodeName": None, "affinity": {**affinity, "nodeAffinity": node_affinity}}


def slot_in_annotations(annotations: Mapping[str, str]) -> Slot | None:
    """Reads back the slot that the patch wrote."""
    slot = slot_named(annotations.get(names.SLOT_ANNOTATION, ""))
    rank = whole_number(annotations.get(names.NODE_RANK_ANNOTATION))
    node = annotations.get(names.NODE_ANNOTATION)
    return slot._replace(rank=rank, node=node) if slot and rank and node else None


def _on_node(node: str) -> dict[str, Any]:
    return {"key": "metadata.name", "operator": "In", "values": [node]}


def _add(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}
