"""A placement beside other users of its Ray cluster, and with a Ray that is hard to read."""

from dataclasses import replace

import pytest

from rlplacement.api.record import decode_record, encode_record
from tests.simulation.manifests import component, nodes, placement, ray_cluster, workers

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})


@pytest.fixture
def sim(simulate):
    """Four Ray workers in two racks, and no placement yet."""
    sim = simulate(nodes(2, 2)).apply(ray_cluster(workers(replicas=4)))
    sim.run_until(lambda: len(sim.cluster().ray_workers()) == 4)
    return sim


def test_a_placement_waits_for_gpus_that_other_users_hold_and_takes_them_when_they_are_free(sim):
    cluster = sim.cluster()
    group = cluster.ray.create_group([{"GPU": 1}], selectors=[{"host-id": "r0-h0"}])
    (node,) = (each for each in cluster.ray_workers() if each.machine == "r1-h1")
    cluster.ray.start_actor("theirs", {"GPU": 0.5}, node=node)
    sim.apply(placement(TRAIN)).wait_for("job", "DoesNotFit")
    cluster.ray.kill_actor("theirs")
    sim.wait_for(timeout=30)
    assert (cluster.machines_of("train"), group.state) == ({"r1-h0", "r1-h1"}, "CREATED")


def test_a_list_of_groups_that_ray_cuts_off_breaks_nothing(sim):
    cluster = sim.cluster()
    cluster.ray.row_limit = 20
    for _ in range(20):
        cluster.ray.remove_group(cluster.ray.create_group([{"CPU": 1}]))
    sim.apply(placement(TRAIN)).wait_for()
    groups = cluster.groups()
    assert all(sim.run(5).is_ready() for _ in range(40))
    assert cluster.groups() == groups


def test_a_head_that_wants_a_token_is_named_as_the_cause(sim):
    sim.cluster().ray.token = "secret"
    assert "Ray wants a token" in sim.apply(placement(TRAIN)).wait_for("job", "RayUnreachable")


@pytest.mark.parametrize(
    "source",
    [{"value": "old"}, {"valueFrom": {"secretKeyRef": {"name": "gone", "key": "k", "optional": True}}}],
)
def test_a_token_that_is_left_over_on_a_head_without_authentication_is_not_used(simulate, source):
    cluster = ray_cluster(workers(replicas=2))
    (head,) = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    head["env"] = [{"name": "RAY_AUTH_TOKEN", **source}]
    sim = simulate(nodes(2)).apply(cluster, placement(TRAIN))
    sim.wait_for()
    assert not [call for call in sim.network.calls() if "/secrets/" in call.path]


def test_a_seed_decides_the_whole_run(simulate):
    def calls(seed):
        sim = simulate(nodes(2, 2), seed=seed).apply(
            ray_cluster(workers(replicas=2, steer="job")), placement(TRAIN)
        )
        sim.wait_for()
        sim.fail_node("r0-h0")
        return [(call.at, call.method, call.path) for call in sim.run(60).network.calls()]

    assert calls(1) == calls(1) != calls(2)


@pytest.mark.parametrize("steer", [None, "job"])
def test_a_refusal_names_the_placement_that_holds_the_gpus(simulate, steer):
    sim = simulate(nodes(2)).apply(
        ray_cluster(workers("shared")), placement(component("a", gpu=3), name="first")
    )
    sim.wait_for("first")
    sim.apply(
        ray_cluster(workers("shared"), workers(steer=steer)), placement(component("b", workers=2, gpu=4))
    )
    sim.run_until(lambda: "RLPlacement first holds 3 GPUs" in sim.wait_for("job", "DoesNotFit"))


def test_a_refusal_says_first_that_a_worker_is_missing(simulate):
    sim = simulate(nodes(1)).apply(
        ray_cluster(workers(replicas=2)), placement(component("a", workers=2, gpu=4))
    )
    assert sim.wait_for("job", "DoesNotFit").startswith(
        "only 1 of the cluster's 2 workers are up; until the rest are, "
    )


@pytest.mark.parametrize(
    ("command", "advice"),
    [("kubectl grant", "kubectl grant -n default"), ("", "set the chart's rayTokens.enabled")],
)
def test_a_token_that_may_not_be_read_is_named_with_the_way_to_allow_it(simulate, command, advice):
    cluster = ray_cluster(workers(replicas=2))
    (head,) = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    head["env"] = [{"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": {"name": "ray", "key": "k"}}}]
    sim = simulate(nodes(2), grant_tokens_command=command).apply(cluster)
    sim.run_until(lambda: sim.cluster().ray).token = "secret"
    sim.network.disturb(403, path="/secrets/")
    assert sim.apply(placement(TRAIN)).wait_for("job", "RayUnreachable") == (
        f"the operator may not read the head's token Secret ray; to allow it: {advice}"
    )


def test_a_leader_that_finds_another_digest_publishes_once_and_changes_nothing(simulate):
    sim = simulate(nodes(2))
    sim.apply(ray_cluster(workers(replicas=2)), placement(component("train", workers=8, gpu=1))).wait_for()
    cluster = sim.run(30).cluster()
    groups, published, ready = cluster.groups(), cluster.ray.published("job"), sim.condition()
    sim.controller.kill()
    record = decode_record(sim.get("rlplans", "job")["spec"])
    sim.patch("rlplans", "job", {"spec": encode_record(replace(record, announced="0" * 20))})
    sim.start_controller()
    sim.run(120)

    assert (cluster.groups(), sim.condition()) == (groups, ready)
    assert cluster.ray.published("job") == published | {"sequence": published["sequence"] + 1}


def test_a_cluster_at_rest_is_asked_for_little_but_its_nodes(sim):
    sim.apply(placement(TRAIN)).wait_for()
    since = sim.run(120).now
    sim.run(120)
    nodes, groups, reports = (
        len(sim.network.calls(since, target="dashboard", path=path))
        for path in ("/v0/nodes", "/v0/placement_groups", "/api/jobs/")
    )
    assert 22 <= nodes <= 24
    assert 5 <= groups <= 6
    assert 3 <= reports <= 4


@pytest.mark.parametrize("rest", range(60, 80, 3))
def test_a_group_that_somebody_removes_from_a_cluster_at_rest_comes_back(sim, rest):
    sim.apply(placement(TRAIN)).wait_for()
    cluster = sim.run(rest).cluster()
    (group,) = cluster.ray.live_groups()
    cluster.ray.remove_group(group)
    sim.wait_for(reason="Repairing", timeout=22)
    sim.wait_for(timeout=15)
    assert cluster.groups()["train-0"]["state"] == "CREATED"
