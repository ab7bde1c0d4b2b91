import pytest

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack
from rlplacement.steering.release import release_patch, slot_of
from rlplacement.steering.slots import Slot, SlotTable, decode_table, encode_table

SLOT = Slot("my-group", 3, 1, rank=8, node="node-7", pod="uid", since=5.0)
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ON_NODE = {"key": "metadata.name", "operator": "In", "values": ["node-7"]}


def written(spec):
    patch = release_patch({"metadata": {"annotations": {"a": "b"}}, "spec": spec}, SLOT)
    return {step["path"].replace("~1", "/"): step["value"] for step in patch if step["op"] == "add"}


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
    assert written({"affinity": affinity})["/spec/affinity"] == {
        "podAffinity": {"x": 1},
        "nodeAffinity": {"y": 2, REQUIRED: {"nodeSelectorTerms": narrowed}},
    }


def test_a_pod_carries_its_slot():
    prefix = "/metadata/annotations/"
    annotations = {path.removeprefix(prefix): text for path, text in written({}).items() if prefix in path}
    assert slot_of(annotations) == SLOT._replace(pod="", since=0)
    for damaged in ("", "gpu", "gpu-1", "gpu-x-1", "gpu-²-1"):
        assert slot_of(annotations | {names.SLOT_ANNOTATION: damaged}) is None
