import pytest

from rlplacement.api.names import INJECT, RAY_LABELS_ANNOTATION, TOPOLOGY_UNKNOWN, history_name
from rlplacement.controller.cache import Cache
from rlplacement.controller.metrics import CacheCollector
from rlplacement.controller.objects import Placement, RayJob, RLPlan
from rlplacement.topology.objects import Pod, RayCluster
from tests.snapshots import placement
from tests.unit.api.test_frozen_formats import HISTORY


@pytest.mark.parametrize(
    ("node", "annotations", "unlabelled"),
    [
        ("a", {}, 1),
        ("a", {RAY_LABELS_ANNOTATION: f"{TOPOLOGY_UNKNOWN}=true"}, 1),
        ("a", {RAY_LABELS_ANNOTATION: "rack-id=r0,host-id=a"}, 0),
        ("a", {INJECT: "false"}, 0),
        ("a", {INJECT: "False"}, 0),
        (None, {}, 0),
    ],
)
def test_a_pod_is_unlabelled_if_it_is_bound_without_labels_that_it_wanted(node, annotations, unlabelled):
    cache = Cache()
    cache.pods.put(Pod(namespace="team", name="w", uid="u", labels={}, annotations=annotations, node=node))
    values = {family.name: family.samples for family in CacheCollector(cache).collect()}
    assert values["rlplacement_unlabelled_pods"][0].value == unlabelled


@pytest.mark.parametrize(
    ("status", "expected"), [({"nodesAtRisk": 2}, [2]), ({"nodesAtRisk": 0}, [0]), ({}, [])]
)
def test_nodes_at_risk_are_counted_for_each_placement_where_they_are_known(status, expected):
    cache = Cache()
    cache.placements.put(placement(status=status))
    samples = {each.name: each.samples for each in CacheCollector(cache).collect()}[
        "rlplacement_nodes_at_risk"
    ]
    labels = {"namespace": "ns", "placement": "job"}
    assert [(each.labels, each.value) for each in samples] == [(labels, value) for value in expected]


@pytest.mark.parametrize(
    ("kind", "state", "ready", "expected"),
    [
        ("RayJob", "Running", "True", [1]),
        ("RayJob", "Running", "False", [0]),
        ("RayJob", "Initializing", None, [0]),
        ("RayJob", "Complete", "False", []),
        ("RayJob", "Failed", "False", [0]),
        ("RayJob", "Suspended", "False", []),
        ("RayJob", None, "False", [0]),
        ("RayCluster", "Running", "False", [0]),
        ("RayCluster", "Suspended", "False", []),
        ("RayCluster", None, "False", [0]),
    ],
)
def test_readiness_is_reported_unless_the_job_has_succeeded_or_is_suspended(kind, state, ready, expected):
    cache, identity = Cache(), {"namespace": "team", "name": "job", "uid": "u"}
    if state:
        cache.jobs.put(RayJob(**identity, cluster="job", state=state))
        cache.clusters.put(RayCluster(**identity, suspended=state == "Suspended"))
    status = {"conditions": [{"type": "Ready", "status": ready, "reason": "Any"}]} if ready else {}
    spec = {"clusterRef": {"kind": kind, "name": "job"}}
    cache.placements.put(Placement(**identity, generation=1, raw_spec=spec, levels=(), status=status))
    samples = {family.name: family.samples for family in CacheCollector(cache).collect()}["rlplacement_ready"]
    assert [each.value for each in samples] == expected
    assert all(each.labels == {"namespace": "team", "placement": "job"} for each in samples)


def test_a_stored_history_gives_totals_for_every_cause_and_the_last_step():
    cache, job = Cache(), placement()
    cache.placements.put(job)
    name = history_name(job.uid)
    cache.plans.put(RLPlan(namespace="ns", name=name, uid="h", owner_uid=job.uid, raw_spec=HISTORY))
    samples = [each for family in CacheCollector(cache).collect() for each in family.samples]
    values = {
        (each.name.removeprefix("rlplacement_"), each.labels.get("cause")): each.value for each in samples
    }
    counters = ("incidents_total", "lost_steps_total", "lost_gpu_seconds_total")
    assert [values[name, "NodeLost"] for name in counters] == [2, 10, 2000]
    assert [values[name, "Stalled"] for name in counters] == [0, 0, 0]
    assert [values[name, None] for name in ("step", "checkpoint_step", "stalled")] == [75, 70, 0]
