"""A pod that must move to heal the trainer also holds an engine, which is healthy.

before   r0: [train 0-7]  [train 8-11, engine]      r1: empty
loss     r0:     lost     [train 8-11, engine]      The trainer needs one rack, so only r1 will do.
"""

import pytest

from tests.simulation.manifests import (
    component,
    node,
    nodes,
    placement,
    pod_spec,
    ray_cluster,
    sized,
    workers,
)

TRAIN = component("train", workers=12, gpu=1, topology={"required": "rack"})
ENGINE = component("rollout", workers=4, gpu=1)
NOTICE_SECONDS = 100
EVACUATE = {"evacuate": True, "noticeSeconds": NOTICE_SECONDS, "gracePeriodSeconds": 600}
FIXED, SIZED = workers(replicas=2, steer="job", spec=pod_spec(8)), sized(spec=pod_spec(8))


def after_the_loss(simulate, *placements, group=FIXED, max_unavailable=None):
    """The last placement has the engine. Also returns a check that the engine's actors are undisturbed."""
    sim = simulate(nodes(2, gpus=8)).apply(ray_cluster(group))
    cluster, sim.api.max_unavailable = sim.cluster(), max_unavailable
    for each in placements:
        sim.apply(each).wait_for(name := each["metadata"]["name"])
        cluster.start_actors(name)
    sim.apply(*(node(f"r1-h{index}", 8, rack="r1") for index in range(2))).run(5)
    (lost,) = cluster.machines_of("train") - cluster.machines_of("rollout", name)
    before = cluster.actors(name)["rollout/0/0"]
    sim.fail_node(lost)
    return sim, cluster, lambda: cluster.actors(name).get("rollout/0/0") == before


def due_move(cluster):
    return (cluster.ray.published("job")["moves"].get("rollout-0") or {}).get("due")


def wait_until_healed(sim, timeout):
    sim.run_until(lambda: sim.is_ready() and sim.cluster().racks() == {"r1"}, timeout)


def test_without_evacuate_the_engine_restarts_along_with_the_trainer(simulate):
    sim, cluster, _ = after_the_loss(simulate, placement(TRAIN, ENGINE))
    wait_until_healed(sim, 70)
    assert cluster.ray.published("job")["revision"] == 1


@pytest.mark.parametrize("group", [FIXED, SIZED], ids=["fixed", "sized"])
@pytest.mark.parametrize(("new_leader", "budget"), [(False, None), (True, None), (False, 1)])
def test_the_engine_has_its_whole_notice(simulate, group, new_leader, budget):
    sim, cluster, is_undisturbed = after_the_loss(
        simulate, placement(TRAIN, ENGINE, repair=EVACUATE), group=group, max_unavailable=budget
    )
    sim.run_until(lambda: due_move(cluster), 70)
    if new_leader:
        sim.controller.kill()
        sim.start_controller()
    sim.run(NOTICE_SECONDS - 10)
    assert is_undisturbed()
    assert due_move(cluster)
    wait_until_healed(sim, 50)
    assert not sim.run(10).cluster().ray.published("job")["moves"]


def test_the_pod_moves_as_soon_as_the_driver_has_left_the_engine(simulate):
    sim, cluster, _ = after_the_loss(simulate, placement(TRAIN, ENGINE, repair=EVACUATE))
    sim.run_until(lambda: due_move(cluster), 70)
    for rank in range(4):
        cluster.ray.kill_actor(f"job/rollout/0/{rank}")
    # The driver must not be invited back into the pod while it terminates.
    sim.run_until(lambda: not due_move(cluster), 60, every=0.1)
    assert not any(each.running and each.machine.startswith("r0") for each in cluster.ray_workers())
    wait_until_healed(sim, 30)


def test_no_notice_is_given_while_a_disruption_budget_would_keep_the_pod(simulate):
    job = placement(TRAIN, ENGINE, repair=EVACUATE)
    sim, cluster, is_undisturbed = after_the_loss(simulate, job, max_unavailable=0)
    assert not any(due_move(sim.run(2).cluster()) for _ in range(100))
    assert is_undisturbed()
    assert "CannotEvict" in dict(cluster.events())
    sim.api.max_unavailable = None
    sim.run_until(lambda: due_move(cluster), 10)
    wait_until_healed(sim, NOTICE_SECONDS + 40)


@pytest.mark.parametrize("repair", [{}, EVACUATE])
def test_another_placements_engine_is_never_moved_for_the_trainer(simulate, repair):
    job, guest = placement(TRAIN, repair=repair), placement(ENGINE, name="guest", repair=repair)
    sim, _, is_undisturbed = after_the_loss(simulate, job, guest)
    assert "no pod is moved that also holds a group of guest" in sim.run(300).cluster().why_gated()[1]
    assert is_undisturbed()
    sim.delete("rlplacements", "guest")
    wait_until_healed(sim, 60)
