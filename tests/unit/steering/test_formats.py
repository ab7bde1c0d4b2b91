import jsonpatch
import pytest

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack
from rlplacement.steering.gate_patch import lift_gate_patch, slot_in_annotations, spec_before_steering
from rlplacement.steering.slots import Slot, SlotTable, decode_table, encode_table
from rlplacement.topology.node_rules import node_rules

SLOT = Slot("my-group", 3, 1, rank=8, node="node-7", pod="uid", since=5.0)
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ON_NODE = {"key": "metadata.name", "operator": "In", "values": ["node-7"]}


def written(spec):
    """A pod with this spec, after steering's patch."""
    metadata = {"uid": SLOT.pod, "annotations": {"a": "b"}}
    pod = {"metadata": metadata, "spec": spec | {"schedulingGates": [{"name": names.STEERING_GATE}]}}
    return jsonpatch.apply_patch(pod, lift_gate_patch(pod, SLOT))


def test_format_1_stays_readable():
    row = ["my-group", 3, 1, 8, "node-7", "uid", 5.0, False]
    stored = {"format": 1, "data": pack({"slots": [row], "retries": {"my-group-3": 2}, "shunned": {"n": 9}})}
    table = SlotTable({"my-group-3-1": SLOT}, {"my-group-3": 2}, {"n": 9})
    assert decode_table(stored) == table
    assert encode_table(table) == stored


@pytest.mark.parametrize(
    "stored", [{"format": 2}, {"format": 1}, {"format": 1, "data": "?"}, {"format": 1, "data": pack([1])}]
)
def test_a_later_or_damaged_table_is_refused(stored):
    with pytest.raises(UnreadableFormat):
        decode_table(stored)


def test_the_patch_narrows_every_term_and_keeps_other_affinity():
    zone = {"key": "zone", "operator": "Exists"}
    terms = [{"matchExpressions": [zone]}, {"matchFields": [zone]}, {}]
    affinity = {"podAffinity": {"x": 1}, "nodeAffinity": {"y": 2, REQUIRED: {"nodeSelectorTerms": terms}}}
    narrowed = [{"matchExpressions": [zone], "matchFields": [ON_NODE]}, {"matchFields": [zone, ON_NODE]}, {}]
    assert written({"affinity": affinity})["spec"]["affinity"] == {
        "podAffinity": {"x": 1},
        "nodeAffinity": {"y": 2, REQUIRED: {"nodeSelectorTerms": narrowed}},
    }


@pytest.mark.parametrize("terms", [None, [{"matchExpressions": [ON_NODE]}, {"matchFields": [ON_NODE]}]])
def test_a_running_pod_is_judged_by_the_rules_that_its_replacement_will_have(terms):
    spec = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}} if terms else {}
    assert node_rules(spec_before_steering(written(spec | {"nodeName": "node-7"}))) == node_rules(spec)


def test_a_pod_carries_its_slot():
    annotations = written({})["metadata"]["annotations"]
    assert slot_in_annotations(annotations) == SLOT._replace(pod="", since=0)
    for damaged in ("", "gpu", "gpu-1", "gpu-x-1", "gpu-²-1"):
        assert slot_in_annotations(annotations | {names.SLOT_ANNOTATION: damaged}) is None
