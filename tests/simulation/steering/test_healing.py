import random

import pytest

from tests.simulation.manifests import component, node, nodes, placement, ray_cluster, workers
from tests.simulation.seeds import seeds

IN_RACK = {"required": "rack"}
TRAIN = component("train", workers=8, gpu=1, topology=IN_RACK)
# Time enough to find a node NotReady and to replace its pod, and too little for the placement to replan.
SETTLE_SECONDS = 70
PRESUMED_DEAD_SECONDS = 30


@pytest.fixture
def running(simulate):
    def start(node_list, job, replicas=2, *, on=None, seed=0, **fields):
        """A job that is Ready. With `on`, the other nodes were busy when it started."""
        sim = simulate(node_list, seed=seed)
        sim.occupy(*(name for each in node_list if on and (name := each["metadata"]["name"]) not in on))
        sim.apply(ray_cluster(workers(replicas=replicas, steer="job", **fields)), job).wait_for()
        sim.vacate()
        return sim, sim.cluster()

    return start


def is_healed(sim):
    """Ready on Ray nodes that run, with the groups of the first plan."""
    cluster = sim.cluster()
    whole = all(each.running for each in cluster.ray_workers()) and not cluster.gated()
    placed = all(group.state == "CREATED" for group in cluster.ray.groups.values())
    return whole and placed and sim.is_ready() and cluster.ray.published("job")["revision"] == 1


def heal(sim):
    sim.run(5).run_until(lambda: is_healed(sim), timeout=SETTLE_SECONDS, every=2)


def test_a_replacement_inherits_the_slot_the_rank_and_the_node(running):
    sim, cluster = running(nodes(1, 4), placement(TRAIN))
    before = cluster.nodes_of(), cluster.ranks()
    cluster.delete_pod(cluster.pod_on("r1-h1"))
    heal(sim)
    assert (cluster.nodes_of(), cluster.ranks()) == before
    assert cluster.deleted_slots() == ["gpu-1-0"]


def test_a_dead_nodes_pod_is_replaced_in_the_same_rack_and_nothing_else_moves(running):
    sim, cluster = running(nodes(1, 3), placement(TRAIN))
    ranks = cluster.ranks()
    sim.fail_node("r1-h0")
    heal(sim)
    assert cluster.nodes_of() == {"gpu-0-0": "r1-h2", "gpu-1-0": "r1-h1"}
    assert (cluster.deleted_slots(), cluster.ranks()) == (["gpu-0-0"], ranks)


@pytest.mark.parametrize("doubt", ["ray still has it", "ray is silent", "ray was never told the slot"])
def test_a_pod_on_a_not_ready_node_stays_unless_ray_has_lost_it(simulate, doubt):
    sim = simulate(nodes(3))
    if doubt == "ray was never told the slot":
        sim.network.before(lambda _: setattr(sim.webhook, "up", False), method="PATCH", path="/pods/")
    sim.apply(ray_cluster(workers(replicas=2, steer="job")), placement(TRAIN)).wait_for()
    if doubt == "ray is silent":
        sim.network.disturb("silent", target="dashboard")
    sim.fail_node("r0-h0", pods_survive=doubt != "ray is silent")
    assert sim.run(SETTLE_SECONDS).cluster().deleted_slots() == []


def test_a_slot_is_handed_on_only_when_its_ray_node_is_dead(running):
    sim, cluster = running(nodes(3), placement(TRAIN))
    sim.kubelets.termination_seconds = 70
    cluster.delete_pod(cluster.pod_on("r0-h0"), force=True)
    sim.run(60)
    assert cluster.why_gated()[0] == "WaitingForSlot"
    with sim.network.disturb("down", target="dashboard"):
        sim.run(90)
        assert len(cluster.ray_workers()) == 1
        assert cluster.why_gated()[0] == "WaitingForSlot"
    heal(sim)


def test_a_slot_is_not_handed_on_while_its_pod_is_terminating(running):
    sim, cluster = running(nodes(3), placement(TRAIN))
    sim.kubelets.termination_seconds, sim.kuberay.replaces_terminating_pods = 600, True
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.run(SETTLE_SECONDS)
    assert cluster.why_gated() == ("WaitingForSlot", "the last pod of slot gpu-0-0 has not ended yet")


def test_where_ray_cannot_be_asked_a_forced_out_pod_is_given_time_to_die(simulate):
    sim = simulate(nodes(2))
    sim.network.disturb("down", target="dashboard")
    cluster = sim.apply(ray_cluster(workers(hosts=2, within="rack"))).run(20).cluster()
    cluster.delete_pod(cluster.pod_on("r0-h0"), force=True)
    sim.run(PRESUMED_DEAD_SECONDS - 1)
    assert len(cluster.gated()) == 2
    sim.run(5)
    assert len(cluster.nodes_of()) == 2


def test_only_the_segment_moves_when_its_rack_is_full(running):
    job = placement(component("train", workers=16, gpu=1, segments=[{"size": 8, "required": "rack"}]))
    sim, cluster = running(nodes(2, 2, 1, 3), job, 4, on=["r0-h0", "r0-h1", "r1-h0", "r1-h1"])
    ranks = cluster.ranks()
    sim.fail_node("r0-h1")
    heal(sim)
    assert sorted(cluster.deleted_slots()) == ["gpu-0-0", "gpu-1-0"]
    assert (cluster.racks(), cluster.ranks(), cluster.stored_slots()["retries"]) == ({"r1", "r3"}, ranks, {})


def test_the_replica_moves_when_its_block_has_no_rack_for_the_segment(running):
    blocks = {"a": "b0", "b": "b0", "c": "b1", "d": "b1"}
    node_list = [
        node(f"{rack}-{index}", block=blocks[rack], rack=rack) for rack in blocks for index in (0, 1)
    ]
    trainer = component(
        "train", workers=16, gpu=1, topology={"required": "block"}, segments=[{"size": 8, "required": "rack"}]
    )
    sim, cluster = running(node_list, placement(trainer), 4, on=["a-0", "a-1", "b-0", "b-1"])
    sim.fail_node("a-0")
    heal(sim)
    assert cluster.racks() == {"c", "d"}


@pytest.mark.parametrize(
    ("fields", "racks", "words"),
    [
        ({}, (2, 1, 1), "even if the rest of its segment or replica moves too"),
        ({"repair": {"replan": False}}, (2, 3), "spec.repair.replan of job is false"),
    ],
)
def test_no_running_pod_is_deleted_when_moving_is_useless_or_unwanted(running, fields, racks, words):
    sim, cluster = running(nodes(*racks), placement(TRAIN, **fields))
    sim.fail_node("r0-h0")
    sim.run(SETTLE_SECONDS)
    reason, message = cluster.why_gated()
    assert (reason, cluster.deleted_slots()) == ("DoesNotFit", ["gpu-0-0"])
    assert words in message


def test_healthy_replicas_are_not_moved_to_keep_the_job_together(running):
    job = placement(component("rollout", replicas=2, workers=4, gpu=1), topology=IN_RACK)
    sim, cluster = running(nodes(2, 3), job)
    sim.fail_node("r0-h0")
    sim.run(SETTLE_SECONDS)
    assert (cluster.why_gated()[0], cluster.deleted_slots()) == ("DoesNotFit", ["gpu-0-0"])


@pytest.mark.parametrize(("racks", "expected"), [((3, 4), {"r0"}), ((2, 1, 4), {"r2"})])
def test_kuberay_deletes_the_whole_replica_for_one_lost_pod(running, racks, expected):
    sim, cluster = running(nodes(*racks), placement(TRAIN), 1, hosts=2)
    ranks = cluster.ranks()
    sim.fail_node("r0-h0")
    heal(sim)
    assert (cluster.racks(), cluster.ranks(), len(cluster.deleted_slots())) == (expected, ranks, 2)


def test_a_whole_rack_is_lost_one_node_after_the_other(running):
    sim, cluster = running(nodes(2, 1, 3), placement(TRAIN))
    sim.fail_node("r0-h0")
    sim.fail_node("r0-h1", pods_survive=True)
    sim.run(SETTLE_SECONDS)
    assert "slot gpu-1-0, whose pod is lost" in cluster.why_gated()[1]
    sim.fail_node("r0-h1")
    heal(sim)
    assert cluster.racks() == {"r2"}


def test_a_preferred_rack_is_kept_if_it_can_be_and_no_pod_moves_for_it(running):
    job = placement(component("train", workers=8, gpu=1, topology={"preferred": "rack"}))
    whole, _ = running(nodes(2, 1, 3), job, 1, hosts=2)
    single, _ = running(nodes(2, 1, 3), job)
    for sim in (whole, single):
        sim.fail_node("r0-h0")
        heal(sim)
    assert (whole.cluster().racks(), single.cluster().deleted_slots()) == ({"r2"}, ["gpu-0-0"])


@pytest.mark.parametrize(
    "job",
    [
        placement(component("rollout", replicas=2, workers=4, gpu=1, spread=IN_RACK)),
        placement(component("rollout", replicas=2, workers=4, gpu=1, spread={"preferred": "rack"})),
        placement(component("rollout", replicas=2, workers=4, gpu=1), topology={"maxHostsPer": {"rack": 1}}),
        placement(
            component("train", workers=4, gpu=1),
            component("rollout", workers=4, gpu=1),
            pools=[{"name": "train", "exclusive": "rack"}],
        ),
    ],
)
def test_a_replacement_keeps_apart_what_the_plan_keeps_apart(running, job):
    sim, cluster = running(nodes(1, 2, 5), job, on=["r0-h0", "r1-h0"])
    sim.fail_node("r0-h0")
    heal(sim)
    assert cluster.racks() == {"r1", "r2"}


def test_a_replacement_keeps_the_components_node_selector(running):
    node_list = nodes(3, 1)
    for each in (node_list[0], node_list[3]):
        each["metadata"]["labels"]["fast"] = "yes"
    job = placement(component("train", workers=4, gpu=1, nodeSelector={"matchLabels": {"fast": "yes"}}))
    sim, cluster = running(node_list, job, 1, on=["r0-h0"])
    sim.fail_node("r0-h0")
    heal(sim)
    assert cluster.racks() == {"r1"}


def test_the_room_of_a_healing_slot_is_not_offered_to_another_cluster(running):
    sim, cluster = running(nodes(2), placement(TRAIN), 1, hosts=2)
    other = sim.apply(ray_cluster(workers(hosts=2, within="rack"), name="other")).run(5).cluster("other")
    sim.kuberay.stall_after(pods=0)
    for pod in cluster.pods():
        cluster.delete_pod(pod)
    sim.run(30)
    assert (cluster.pods(), other.why_gated()[0]) == ([], "DoesNotFit")
    cluster.scale("gpu", 0)
    sim.run(30)
    assert len(other.nodes_of()) == 2


def test_a_replacement_does_not_wait_for_a_deleted_placement(running):
    sim, cluster = running(nodes(3), placement(TRAIN))
    sim.delete("rlplacements", "job")
    sim.run_until(lambda: not sim.get("rlplacements", "job"))
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.run(SETTLE_SECONDS)
    assert (cluster.gated(), len(cluster.nodes_of()), cluster.deleted_slots()) == ([], 2, ["gpu-0-0"])


def test_a_lost_table_is_recovered_from_the_pods(running):
    def slots():
        """Without the time at which each pod was sent, which the pods do not record."""
        return [row[:6] + row[7:] for row in cluster.stored_slots()["slots"]]

    sim, cluster = running(nodes(3), placement(TRAIN))
    before = slots()
    sim.delete("rlplans", cluster.slot_table()["metadata"]["name"])
    sim.run_until(cluster.slot_table)
    assert (slots(), len(before)) == (before, 2)


@pytest.mark.parametrize("seed", seeds(60, by_default=10))
def test_any_series_of_losses_heals_while_there_are_empty_racks(running, seed):
    rng = random.Random(seed)
    hosts = rng.choice([1, 2])
    job = placement(
        component("train", workers=16, gpu=1, segments=[{"size": rng.choice([8, 16]), "required": "rack"}]),
        component(
            "rollout", replicas=2, workers=8, gpu=1, topology=IN_RACK, spread=rng.choice([None, IN_RACK])
        ),
        component("env", replicas=4, cpu=1, near={"component": "rollout", "required": "rack"}),
        component("buffer", cpu=1, perHostOf="train"),
    )
    sizes = [rng.randint(2, 5) for _ in range(4)] + [8] * 7
    sim, cluster = running(nodes(*sizes), job, (8 + 2 * rng.randint(0, 1)) // hosts, hosts=hosts, seed=seed)
    ranks = cluster.ranks()
    for _ in range(3):
        lost = rng.sample(sorted(cluster.nodes_of().values()), rng.randint(1, 2))
        for name in lost:
            sim.fail_node(name)
        sim.run_until(lambda lost=lost: set(lost).isdisjoint(cluster.nodes_of().values()), every=2)
        sim.run_until(lambda: len(cluster.ray_workers()) == len(ranks) and is_healed(sim), every=2)
        assert cluster.ranks() == ranks
