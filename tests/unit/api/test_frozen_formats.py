"""What a release has stored must open in every later one. Add samples; never change these."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.history import Incident, Total, decode_history, encode_history
from rlplacement.api.incidents import incidents_of
from rlplacement.api.packing import pack, unpack
from rlplacement.api.plan_codec import decode_plan
from rlplacement.api.published import decode_nodes, read_published
from rlplacement.api.record import Move, decode_record, encode_record
from rlplacement.reservation.groups import group_names, spare_name
from rlplacement.steering.sizing.resizing import Asked, read_asked
from rlplacement.steering.slots import NodeRequest, Slot, decode_table
from rlplacement.topology.objects import RayCluster

HERE = Path(__file__).parent
RECORD = json.loads((HERE / "record-format-1.json").read_text())
HISTORY = json.loads((HERE / "history-format-1.json").read_text())


def test_a_stored_plan_of_format_1_opens_whole():
    record = decode_record(RECORD)
    assert (record.cluster_uid, record.revision, record.sequence) == ("cluster-1", 1, 7)
    assert (record.announced, record.broken_since) == ("abc", {"rollout-0": 12.5})
    assert record.reservation.pins == (("host-id", "a1"), ("host-id", "a2"), ("host-id", "c1"))
    assert record.reservation.spec.components[0].topology.required == "rack"
    assert decode_record(encode_record(record)) == record


def test_a_stored_plan_of_format_1_with_node_labels_opens_whole():
    record = decode_record(json.loads((HERE / "record-format-1-node-labels.json").read_text()))
    racks = {"a1": "a", "a2": "a", "c1": "c"}
    labels = {node: {"nvidia.com/gpu.clique": rack} for node, rack in racks.items()}
    assert record.reservation == replace(decode_record(RECORD).reservation, node_labels=labels)


def test_a_stored_plan_of_format_1_with_gaps_spares_and_moves_opens_whole():
    record = decode_record(json.loads((HERE / "record-format-1-elastic.json").read_text()))
    reservation, (spare,) = record.reservation, record.reservation.spares
    assert [worker.replica for worker in reservation.plan.components[1].workers] == [0, 2]
    assert (reservation.spec.scale.replicas, reservation.spec.components[1].min_replicas) == (3, 1)
    assert (
        spare.host.name,
        spare.resources,
    ) == ("a6", {"GPU": 4})
    assert record.moves == (Move("Evacuated", "train-0", 300.5, "Due"),)
    assert spare_name("uid-1", spare) == "rlplacement/uid-1/spare.f8208b2ad0/5ae828c882"


def test_a_stored_plan_of_format_1_with_each_kind_of_move_opens_whole():
    record = decode_record(json.loads((HERE / "record-format-1-moves.json").read_text()))
    assert record.moves == (
        Move("Evacuated", "train-0", 300.5, "Ready", slots=("gpu-0-0",)),
        Move("Edited", "rollout-0", 400, "Due", generation=2),
        Move("Evacuated", "rollout-0", 310, "Announced"),
    )


def test_a_due_group_of_format_1_whose_pods_are_replaced_becomes_a_move_of_its_slots():
    data = unpack(RECORD["data"]) | {"due": {"train-0": [300.5, True]}}
    data["reservation"]["pins"] = [["slot-id", f"gpu-{replica}-0"] for replica in range(3)]
    moves = decode_record(RECORD | {"data": pack(data)}).moves
    assert moves == (Move("Evacuated", "train-0", 300.5, slots=("gpu-0-0", "gpu-1-0")),)


def test_slots_of_format_1_with_an_assignment_open_whole():
    table = decode_table(json.loads((HERE / "slots-format-1-assignment.json").read_text()))
    made_for, hosts, is_complete, plan = table.assignments["job"]
    assert (made_for, hosts, is_complete) == ("uid-1/1/0 gpu=9", ("gpu-0-0", "other-pod"), True)
    assert decode_plan(plan) == decode_record(RECORD).reservation.plan
    assert table.slots == {"gpu-0-0": Slot("gpu", 0, 0, rank=1, node="a1", since=5)}


def test_slots_of_format_1_with_a_request_for_nodes_open_whole():
    table = decode_table(json.loads((HERE / "slots-format-1-node-request.json").read_text()))
    assert table.node_request == NodeRequest(
        cause="uid-1/1/0 gpu=9 0 0",
        since=5,
        pods=("pod-1", "pod-2"),
        sized={"gpu": 2},
        rounds=3,
        came=1,
        came_at=65,
        given_up_because="only 1 of 2 pods got new nodes (a1)",
    )


def test_slots_of_format_1_with_a_request_that_took_nodes_at_risk_open_whole():
    table = decode_table(json.loads((HERE / "slots-format-1-nodes-at-risk.json").read_text()))
    assert table.node_request == NodeRequest("uid-1/1/0 gpu=9 0 0", 5, rounds=1, nodes_at_risk=("a1", "a2"))


def test_what_sizing_asked_for_in_format_1_opens_whole():
    cluster = RayCluster(
        namespace="", name="", uid="", sized='{"format":1,"groups":{"gpu":{"replicas":3,"floor":1}}}'
    )
    assert read_asked(cluster) == {"gpu": Asked(replicas=3, floor=1)}


def test_its_groups_keep_their_names_or_an_upgrade_would_rebuild_them():
    assert group_names("uid-1", decode_record(RECORD).reservation) == {
        "train-0": "rlplacement/uid-1/train-0/7b5e768a9d",
        "rollout-0": "rlplacement/uid-1/rollout-0/e3daa5266e",
    }


def test_a_published_plan_of_format_1_opens_whole():
    published = read_published((HERE / "published-format-1.json").read_bytes())
    assert decode_plan(published.plan) == decode_record(RECORD).reservation.plan
    assert [node.ray_node_id for node in decode_nodes(published.nodes)] == ["id-a1", "id-a2", "id-c1"]
    assert (published.ready, published.groups) == (True, {"train-0": "aa", "rollout-0": "bb"})


def test_a_history_of_format_1_opens_whole():
    history = decode_history(HISTORY)
    began, now = history.began, history.began + 1150

    def incident(start, end, cause, node, steps, gpu_seconds):
        times = {"start": began + start, "end": end and began + end}
        return Incident(**times, cause=cause, nodes=(node,), steps_lost=steps, gpu_seconds_lost=gpu_seconds)

    assert incidents_of(history, now) == [
        incident(600, 690, "NodeLost", "a2", 7, 1440),
        incident(800, 1000, "HeadLost", "system", 9, 3200),
        incident(1050, None, "NodeLost", "a1", 5, 1600),
    ]
    assert history.totals == {"NodeLost": Total(incidents=2, steps_lost=10, gpu_seconds_lost=2000)}
    assert (history.gpu_seconds_at(now), history.startup_gpu_seconds) == (17_600, 320)
    assert (history.head, history.progress.step, history.progress.checkpoint) == ("pod-1/session_1", 75, 70)
    assert unpack(encode_history(history)["data"]).keys() >= unpack(HISTORY["data"]).keys()


def test_a_history_of_format_1_with_earlier_sizes_opens_whole():
    history = decode_history(json.loads((HERE / "history-format-1-resized.json").read_text()))
    assert history.gpu_seconds_between(history.began, history.began + 400) == 100 * 4 + 200 * 8 + 100 * 16


@pytest.mark.parametrize("change", [{"format": 2}, {"data": "!"}, {"data": pack([])}, {"data": pack({})}])
def test_a_later_or_damaged_stored_plan_is_unreadable(change):
    with pytest.raises(UnreadableFormat):
        decode_record(RECORD | change)
    with pytest.raises(UnreadableFormat):
        decode_history(HISTORY | change)
