import random
from itertools import product

import pytest

from rlplacement.api.parsing import parse_spec
from rlplacement.api.summary import domains_spanned
from rlplacement.planner import Refusal, plan
from tests import clusters
from tests.simulation.manifests import (
    RACK_KEY,
    component,
    node,
    nodes,
    placement,
    pod_spec,
    ray_cluster,
    workers,
)
from tests.simulation.seeds import seeds

IN_RACK = {"required": "rack"}
MAX_RETRIES = 5


def train(count=8):
    return component("train", workers=count, gpu=1, topology=IN_RACK)


def steered(replicas=2, name="gpu", **fields):
    return workers(name, replicas, steer="job", **fields)


def launch(sim, job, *groups):
    """Runs until the job is Ready or refused, and returns its cluster."""
    sim.apply(ray_cluster(*groups), job)
    sim.run_until(lambda: sim.reason() in ("Reserved", "DoesNotFit"))
    return sim.cluster()


def test_the_pods_go_where_the_plan_fits_on_a_partly_used_cluster(simulate):
    sim = simulate(nodes(2, 2, 2))
    sim.occupy("r0-h0", "r2-h1", gpus=1)
    assert launch(sim, placement(train()), steered()).nodes_of() == {"gpu-0-0": "r1-h0", "gpu-1-0": "r1-h1"}


def test_none_is_released_when_the_job_does_not_fit(simulate):
    cluster = launch(simulate(nodes(1, 1, 1)), placement(train()), steered())
    reason, message = cluster.why_gated()
    assert (reason, len(cluster.gated())) == ("DoesNotFit", 2)
    refusal = plan(clusters.job(train()), clusters.racks([4], [4], [4]))
    assert refusal.reason.split(";")[0].rstrip(".") in message


def test_none_is_released_when_a_spare_pod_has_no_room(simulate):
    cluster = launch(simulate(nodes(2)), placement(train()), steered(3))
    assert "room for 2 of the 3 pods of gpu, and they start together" in cluster.why_gated()[1]
    assert cluster.sent_to() == {}


def test_too_few_pods_for_the_job_is_a_refusal(simulate):
    cluster = launch(simulate(nodes(4)), placement(train()), steered(1))
    assert "takes 2 pods of gpu, which has 1" in cluster.why_gated()[1]


def test_spare_pods_stay_close_to_the_job(simulate):
    assert launch(simulate(nodes(1, 3)), placement(train()), steered(3)).racks() == {"r1"}


def test_none_is_released_before_all_exist(simulate):
    sim = simulate(nodes(4))
    sim.kuberay.stall_after(pods=3)
    cluster = sim.apply(ray_cluster(steered(), steered(1, "late")), placement(train())).run(60).cluster()
    assert cluster.why_gated() == ("WaitingForPods", "KubeRay has not created all pods of late yet")


@pytest.mark.parametrize(
    ("placements", "words"),
    [
        ([], "no RLPlacement named 'job'"),
        ([placement(component("train", gpu=1, topology={"required": "rak"}))], "spec.components[0].topology"),
    ],
)
def test_pods_wait_for_a_usable_placement(simulate, placements, words):
    sim = simulate(nodes(2)).apply(ray_cluster(steered()), *placements).run(30)
    reason, message = sim.cluster().why_gated()
    assert reason == "WaitingForPlacement"
    assert words in message


def test_several_groups_and_several_pods_to_a_node(simulate):
    job = placement(
        train(),
        component("rollout", replicas=2, workers=2, gpu=1, topology={"required": "host"}),
        component("env", replicas=2, cpu=30, near={"component": "train", "required": "rack"}),
    )
    small, cpu = steered(2, "small", spec=pod_spec(gpus=2)), steered(2, "cpu", spec=pod_spec(0, cpu=30))
    cluster = launch(simulate(nodes(1, 2)), job, steered(), small, cpu)
    assert len(cluster.nodes_of()) == 6
    train_racks, env_racks = ({node[:2] for node in cluster.machines_of(name)} for name in ("train", "env"))
    assert train_racks == env_racks


def requiring(key, values):
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


@pytest.mark.parametrize(
    ("fields", "node_spec", "rack"),
    [
        ({}, {}, "r0"),
        ({"nodeSelector": {RACK_KEY: "r1"}}, {}, "r1"),
        ({"affinity": requiring(RACK_KEY, ["r1"])}, {}, "r1"),
        ({}, {"unschedulable": True}, "r1"),
        ({}, {"taints": [{"key": "x", "effect": "NoSchedule"}]}, "r1"),
        ({"tolerations": [{"key": "x"}]}, {"taints": [{"key": "x", "effect": "NoSchedule"}]}, "r0"),
    ],
)
def test_the_pods_own_rules_hold(simulate, fields, node_spec, rack):
    sim = simulate(nodes(2, 3))
    sim.patch("nodes", "r0-h0", {"spec": node_spec})
    cluster = launch(sim, placement(train()), steered(spec=pod_spec(**fields)))
    assert (cluster.racks(), len(cluster.nodes_of()), cluster.deleted_slots()) == ({rack}, 2, [])


def test_a_kuberay_replica_does_not_straddle_racks_that_it_need_not(simulate):
    job = placement(component("rollout", replicas=6, workers=4, gpu=1))
    found = launch(simulate(nodes(3, 2, 1)), job, steered(3, hosts=2)).nodes_of()
    racks = [{found[f"gpu-{replica}-{host}"][:2] for host in (0, 1)} for replica in range(3)]
    assert sorted(map(len, racks)) == [1, 1, 2]


def test_steer_and_replica_within_hold_together(simulate):
    # The plan alone would take all of r0 and one node of r1.
    job = placement(component("rollout", replicas=4, workers=4, gpu=1))
    cluster = launch(simulate(nodes(3, 1, 2)), job, steered(2, hosts=2, within="rack"))
    assert sorted(cluster.nodes_of().values()) == ["r0-h0", "r0-h1", "r2-h0", "r2-h1"]


def test_the_head_is_planned_on_once_it_has_a_node_and_is_never_steered(simulate):
    sim = simulate(nodes(2, 2))
    sim.scheduler.pause()
    sim.apply(ray_cluster(steered(1), head=steered()["template"]), placement(train(), useHead=True))
    cluster = sim.run(30).cluster()
    assert "has no node yet" in cluster.why_gated()[1]
    (head,) = cluster.pods("head")
    assert not {"schedulingGates", "affinity"} & head["spec"].keys()
    sim.scheduler.bind(head, "r1-h1")
    sim.scheduler.resume()
    sim.wait_for()
    assert cluster.nodes_of() == {"gpu-0-0": "r1-h0"}


def test_more_replicas_are_placed_around_the_running_ones(simulate):
    def rollout(replicas):
        return placement(component("rollout", replicas=replicas, workers=8, gpu=1, topology=IN_RACK))

    sim = simulate(nodes(3, 4))
    cluster = launch(sim, rollout(1), steered())
    before = cluster.nodes_of()
    sim.apply(rollout(2))
    cluster.scale("gpu", 4)
    sim.wait_for()
    assert cluster.nodes_of() == before | {"gpu-2-0": "r1-h0", "gpu-3-0": "r1-h1"}


def take_node(sim, name):
    sim.occupy(name)


def lose_node(sim, name):
    sim.fail_node(name)
    sim.kubelets.set_ready(name, False)


@pytest.mark.parametrize("lose", [take_node, lose_node])
@pytest.mark.parametrize(
    ("racks", "expected", "deleted"), [((3, 4), ["r0-h1", "r0-h2"], 1), ((2, 4), ["r1-h0", "r1-h1"], 2)]
)
def test_a_node_that_is_taken_or_lost_before_binding_is_planned_around(
    simulate, lose, racks, expected, deleted
):
    sim = simulate(nodes(*racks))
    sim.network.before(lambda _: lose(sim, "r0-h0"), method="PATCH", path="/pods/")
    cluster = launch(sim, placement(train()), steered())
    assert sorted(cluster.nodes_of().values()) == expected
    assert (len(cluster.deleted_slots()), sorted(cluster.ranks().values())) == (deleted, [1, 2])
    assert cluster.stored_slots()["retries"] == {}


@pytest.mark.parametrize("asks", [{"steer": "job"}, {"within": "rack"}])
def test_retries_are_bounded(simulate, asks):
    sim = simulate(nodes(*[2] * 20))
    sim.scheduler.refusal = "volume node affinity conflict"
    cluster = sim.apply(ray_cluster(workers(hosts=2, **asks)), placement(train())).run(440).cluster()
    assert [reason for reason, _ in cluster.events()].count("SteeringAgain") == MAX_RETRIES
    reason, message = cluster.events()[-1]
    assert reason == "SteeringGaveUp"
    assert "volume node affinity conflict" in message
    assert (cluster.gated(), len(cluster.deleted_slots())) == ([], 2 * MAX_RETRIES)


def test_a_slow_scheduler_is_not_a_refusal(simulate):
    sim = simulate(nodes(2))
    sim.scheduler.pause()
    cluster = sim.apply(ray_cluster(steered()), placement(train())).run(3600).cluster()
    assert (len(cluster.sent_to()), cluster.deleted_slots()) == (2, [])


def test_pods_that_have_run_for_long_are_not_all_deleted_for_one_that_is_lost(simulate):
    sim = simulate(nodes(2, 2))
    # With its jobs held, Ray never reserves the placement, so there is no plan to heal by.
    sim.kubelets.on_ray_started.append(lambda ray: setattr(ray, "hold_jobs", True))
    cluster = sim.apply(ray_cluster(steered()), placement(train())).run(3600).cluster()
    sim.fail_node("r0-h0")
    sim.run_until(cluster.deleted_slots, timeout=400)
    sim.run(60)
    assert (cluster.why_gated()[0], len(cluster.deleted_slots())) == ("DoesNotFit", 1)


@pytest.mark.parametrize("seed", seeds(40, by_default=8))
def test_the_plan_on_the_steered_pods_is_as_good_as_one_on_the_free_nodes(simulate, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 6) for _ in range(rng.randint(3, 6))]
    trainer, engines, engine = rng.choice([2, 4, 6]), rng.randint(1, 3), rng.choice([1, 2])
    job = placement(
        component("train", workers=4 * trainer, gpu=1, segments=[{"size": 8, "required": "rack"}]),
        component("rollout", replicas=engines, workers=4 * engine, gpu=1, topology=IN_RACK),
    )
    cluster = launch(simulate(nodes(*sizes), seed=seed), job, steered(trainer + engines * engine))
    best = plan(parse_spec(job["spec"]), clusters.racks(*([4] * size for size in sizes)))
    if isinstance(best, Refusal):
        assert (cluster.why_gated()[0], cluster.sent_to()) == ("DoesNotFit", {})
    else:
        assert domains_spanned(cluster.plan()) == domains_spanned(best)
        assert domains_spanned(cluster.plan(), "train") == domains_spanned(best, "train")


@pytest.mark.parametrize("seed", seeds(60, by_default=10))
def test_groups_of_different_shapes_are_released_whenever_each_has_a_rack(simulate, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 3) for _ in range(rng.randint(2, 3))]
    large, small = rng.randint(1, 3), rng.randint(2, 3)
    job = placement(
        train(4 * large),
        component("rollout", workers=2 * small, gpu=1, topology=IN_RACK),
        component("env", cpu=20, near=rng.choice([None, {"component": "train", "required": "rack"}])),
    )
    groups = (
        steered(large),
        steered(small, "small", spec=pod_spec(2)),
        steered(1, "cpu", spec=pod_spec(0, 20)),
    )
    half_used = [node["metadata"]["name"] for node in nodes(*sizes) if rng.random() < 0.3]
    sim = simulate(nodes(*sizes), seed=seed)
    sim.occupy(*half_used, gpus=2)
    whole = [size - sum(node.startswith(f"r{rack}") for node in half_used) for rack, size in enumerate(sizes)]
    halves = [size + free for size, free in zip(sizes, whole, strict=True)]
    each_has_a_rack = any(
        whole[one] >= large and halves[other] - 2 * large * (one == other) >= small
        for one, other in product(range(len(sizes)), repeat=2)
    )
    cluster = launch(sim, job, *groups)
    # Ranks may be shared out otherwise than by group, so the job can fit in other cases too.
    assert sim.is_ready() or not each_has_a_rack
    assert sim.is_ready() == (cluster.gated() == [])


def test_a_refusal_counts_apart_the_nodes_that_no_pod_could_ever_use(simulate):
    sim = simulate([*nodes(2), node("cpu", 0), node("small", 2)])
    sim.occupy("r0-h0", "r0-h1")
    sim.apply(ray_cluster(workers(within="rack")))
    assert (
        sim.run(20)
        .cluster()
        .why_gated()[1]
        .endswith("2 short of nvidia.com/gpu, 1 tainted example.com/system, 2 too small in nvidia.com/gpu")
    )
