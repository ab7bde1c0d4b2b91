"""The one patch that gives a pod its slot, confines it to its node and lifts our gate."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlplacement.api import names
from rlplacement.steering.slots import Slot, slot_named, whole_number
from rlplacement.topology.node_rules import REQUIRED
from rlplacement.topology.pod_affinity import HOSTNAME_KEY

# Every node passes this test. It is added so that the last test of each term is always ours to take off.
_ON_ANY_NODE = {"key": "kubernetes.io/os", "operator": "Exists"}


def lift_gate_patch(pod: Mapping[str, Any], slot: Slot) -> list[dict[str, Any]]:
    ours = {
        names.SLOT_ANNOTATION: slot.id,
        names.NODE_RANK_ANNOTATION: str(slot.rank),
        names.NODE_ANNOTATION: slot.node,
    }
    return _patch(pod, slot.pod, ours, "matchFields", _on_node(slot.node))


def ask_for_node_patch(pod: Mapping[str, Any], uid: str, keep_off: Sequence[str]) -> list[dict[str, Any]]:
    """Lets the pod go to any node that has none of these hostnames."""
    test = {"key": HOSTNAME_KEY, "operator": "NotIn", "values": keep_off} if keep_off else _ON_ANY_NODE
    return _patch(pod, uid, {names.NODE_ANNOTATION: names.NEW_NODE}, "matchExpressions", test)


def _patch(
    pod: Mapping[str, Any], uid: str, ours: Mapping[str, str], kind: str, test: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """A JSON patch that fails on another pod of the same name, and unless ours is the last gate."""
    affinity = pod["spec"].get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    # Any one term may match, and the API server only lets us add to each, so our test goes into all of them.
    terms = [
        {**term, kind: [*(term.get(kind) or ()), test]} if any(term.values()) else term
        for term in (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms") or ()
    ] or [{kind: [test]}]
    return [
        {"op": "test", "path": "/metadata/uid", "value": uid},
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
    terms, kind = [], "matchExpressions" if node == names.NEW_NODE else "matchFields"
    for term in (node_affinity.pop(REQUIRED, None) or {}).get("nodeSelectorTerms") or ():
        without_ours = {**term, kind: (term.get(kind) or ())[:-1]}
        terms.append({key: tests for key, tests in without_ours.items() if tests})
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
