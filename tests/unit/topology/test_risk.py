import pytest

from rlplacement.api.errors import UnreadableFormat
from rlplacement.topology.node_rules import NodeRules
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from rlplacement.topology.notices import (
    Notice,
    NoticeTable,
    Risk,
    decode_notices,
    encode_notices,
    risk_of,
    with_notices,
)
from rlplacement.topology.risk import (
    DEFAULT_PATTERNS,
    SignalPatterns,
    avoided_nodes,
    signals_of,
    with_signals,
)

READY = {"type": "Ready", "status": "True"}
GPU = "nvidia.com/gpu"
MAINTENANCE = "cloud.google.com/scheduled-maintenance-time"
NOW = 1_800_000_000


def node(*, labels=None, annotations=None, taints=(), conditions=(), patterns=DEFAULT_PATTERNS, **status):
    body = {
        "metadata": {"name": "a", "labels": labels, "annotations": annotations},
        "spec": {"taints": list(taints)},
        "status": {"conditions": [READY, *conditions], **status},
    }
    return with_signals(body, patterns, DEFAULT_GPU_RESOURCES, NOW)


def taint(key, effect="NoSchedule", **fields):
    return {"key": key, "effect": effect, **fields}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"taints": [taint("ToBeDeletedByClusterAutoscaler", value="17")]}, "tainted ToBeDeletedByCluster"),
        ({"taints": [taint("aws-node-termination-handler/spot-itn")]}, "tainted aws-node-termination"),
        ({"taints": [taint("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule")]}, None),
        ({"taints": [taint("example.com/karpenter.sh/disrupted"), taint("karpenter.sh/disrupted2")]}, None),
        ({"taints": [taint("node.kubernetes.io/unreachable", "NoExecute")]}, None),
        ({"labels": {"cloud.google.com/active-node-maintenance": "ONGOING"}}, "labelled cloud.google.com/"),
        ({"labels": {"cloud.google.com/active-node-maintenance": "DONE"}}, None),
        ({"conditions": [{"type": "GpuNvlinkWatch", "status": "True"}]}, "reporting GpuNvlinkWatch"),
        ({"conditions": [{"type": "GpuNvlinkWatch", "status": "False"}]}, None),
        ({"conditions": [{"type": "KernelDeadlock", "status": "Unknown"}]}, None),
        ({"conditions": [{"type": "KernelReady", "status": "False"}]}, "reporting KernelReady=False"),
        ({"conditions": [{"type": "AcceleratedHardwareReady", "status": "False"}]}, "reporting Accelerated"),
        ({"conditions": [{"type": "AcceleratedHardwareReady", "status": "True"}]}, None),
        ({"conditions": [{"type": "AcceleratedHardwareReady", "status": "Unknown"}]}, None),
        ({"labels": {MAINTENANCE: str(NOW + 90 * 86400)}}, None),
        ({"labels": {MAINTENANCE: str(NOW + 3601)}}, None),
        ({"labels": {MAINTENANCE: str(NOW + 3600)}}, f"labelled {MAINTENANCE}"),
        ({"labels": {MAINTENANCE: str(NOW - 86400)}}, f"labelled {MAINTENANCE}"),
        ({"labels": {MAINTENANCE: "soon"}}, f"labelled {MAINTENANCE}"),
        ({"labels": {MAINTENANCE: ""}}, f"labelled {MAINTENANCE}"),
        ({"labels": {MAINTENANCE: f"{NOW}000"}}, f"labelled {MAINTENANCE}"),
        ({"annotations": {"rlplacement.io/avoid": ""}}, "annotated rlplacement.io/avoid"),
        ({"annotations": {"rlplacement.io/avoid": "False"}}, None),
        ({"capacity": {GPU: "8"}, "allocatable": {GPU: "7"}}, "missing 1 of 8 GPUs"),
        ({"capacity": {GPU: "8", "cpu": "64"}, "allocatable": {GPU: "8", "cpu": "63"}}, None),
        ({"capacity": {GPU: "0"}, "allocatable": {GPU: "0"}}, None),
    ],
)
def test_the_default_signals(fields, cause):
    found = [signal.cause for signal in signals_of(node(**fields))]
    assert [each[: len(cause or each)] for each in found] == ([cause] if cause else [])


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("Disk*", ["True"]), ("DiskOk=False", ["False"]), ("*Ok=*", ["True", "False", "Unknown"])],
)
def test_a_listed_condition_counts_with_the_status_that_is_given(pattern, matched):
    def is_at_risk(status):
        condition = {"type": "DiskOk", "status": status}
        return signals_of(node(conditions=[condition], patterns=SignalPatterns(conditions=(pattern,))))

    assert list(filter(is_at_risk, ["True", "False", "Unknown"])) == matched


def test_empty_lists_match_nothing():
    marks = {"labels": {"a": "b", MAINTENANCE: "1"}, "taints": [taint("karpenter.sh/disrupted")]}
    assert signals_of(node(**marks, patterns=SignalPatterns((), (), ()))) == ()


@pytest.mark.parametrize(
    ("key", "toleration", "at_risk"),
    [
        ("example.com/going", {"key": "example.com/going", "operator": "Exists"}, False),
        ("example.com/going", {"operator": "Exists"}, True),
        ("example.com/going", {"operator": "Exists", "effect": "NoExecute"}, True),
        ("example.com/going", {"key": "example.com/going", "tolerationSeconds": 300}, True),
        ("node.kubernetes.io/unreachable", {"key": "node.kubernetes.io/unreachable"}, True),
    ],
)
def test_default_and_blanket_tolerations_hide_no_signal(key, toleration, at_risk):
    tainted = node(taints=[taint(key, "NoExecute")], patterns=SignalPatterns(taints=("*",)))
    rules = NodeRules(tolerations=(toleration,))
    expected = f"tainted {key}" if at_risk else None
    assert (rules.rejects(tainted), rules.why_no_new_groups(tainted, "pod")) == (expected, expected)


def test_a_running_pod_stays_usable_while_all_gpus_are_missing_until_that_has_lasted():
    blank = node(capacity={GPU: "4"}, allocatable={GPU: "0"})
    assert NodeRules().why_no_new_groups(blank, "pod") is None
    assert NodeRules().why_no_new_groups(with_notices(blank, [Notice("a", "missing", 1)]), "pod") == "missing"


def test_an_eviction_counts_before_the_nodes_signal_and_that_before_a_placements_annotation():
    notices = [
        Notice("a", "all", 30),
        Notice("a", "job's", 20, placement="job"),
        Notice("a", "p's", 10, pod="p"),
    ]
    marked = with_notices(node(), notices)
    assert risk_of(marked, pod="p", placement="job") == Risk("p's", 10)
    assert risk_of(marked, pod="q", placement="job") == Risk("all", 30)
    assert risk_of(with_notices(node(), notices[1:]), pod="q", placement="job") == Risk("job's", 20)
    assert risk_of(marked, pod="q", placement="other") == Risk("all", 30)


@pytest.mark.parametrize("text", ["a,b", " a, b\n", "a b", "a,,b,a"])
def test_a_list_of_nodes_as_people_write_it(text):
    assert avoided_nodes({"annotations": {"rlplacement.io/avoid": text}}) == {"a", "b"}


def test_notices_in_the_first_format_can_be_read():
    data = "eJyrVsrLL8lMTi1WsoqOVkpU0lFKzi9Kyc9LTVHSMdUz1VHKyk8CChbkA/nm"
    data += "sbE6SukFpcW+mcXFmXnpwZl5yalKVtVKSUpWxrW1AIjxGAQ="
    stored = {"format": 1, "data": data}
    assert decode_notices(stored) == NoticeTable((Notice("a", "cordoned", 5.5, "job", "pod", 7),), {"b": 3})
    limited = NoticeTable(
        (Notice("a", "spot", 1, strength=3, ends_at=101), Notice("b", "cordoned", 2, strength=2))
    )
    assert decode_notices(encode_notices(limited)) == limited
    with pytest.raises(UnreadableFormat, match="upgrade"):
        decode_notices(stored | {"format": 2})
