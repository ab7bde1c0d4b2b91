"""Faults of the controller, its calls and its jobs, which may break no group. `CATALOGUE` adds `losses`."""

from functools import partial

import pytest

from tests.simulation.api_server import ApiError
from tests.simulation.chaos import checks, losses
from tests.simulation.ray_jobs import FINISHED

# The Lease is lost in a longer outage, and kept in a shorter one.
_OUTAGE_SECONDS = (3, 25)


def kill_controller_at_a_write(world):
    """Just before the write reaches its server, or just after it has taken effect there."""
    sim, random = world.sim, world.random
    world.wait_until_leading()
    hook = random.choice([sim.network.before, sim.network.after])
    with hook(lambda _: world.restart_controller(), write=True, skip=random.randrange(7)) as rule:
        world.change_something()
        checks.settle(world)
    if rule.call is None:
        # This change took fewer writes, so the controller dies after its last.
        world.restart_controller()


def kill_controller_some_time(world):
    world.change_something()
    world.sim.run(world.random.uniform(0, 8))
    world.restart_controller()


def hand_the_lease_over(world):
    """A rolling update, in the middle of a change."""
    world.wait_until_leading()
    old = world.sim.controller
    world.sim.start_controller()
    world.change_something()
    world.sim.run(world.random.uniform(0, 8))
    old.stop()


def cut_the_leader_off(world):
    """It still reaches Ray, but not the API server, and the standby takes over."""
    sim = world.sim
    world.wait_until_leading()
    old, standby = sim.controller, sim.start_controller()
    world.change_something()
    sim.run(world.random.uniform(0, 6))
    with sim.network.disturb(world.random.choice(["down", "silent"]), caller=old, target="api"):
        sim.run_until(lambda: standby.leading)
        assert not old.leading
    checks.settle(world)
    old.stop()


def two_controllers(world):
    world.wait_until_leading()
    rival = world.sim.start_controller(lease_namespace=f"rival-{len(world.sim.controllers)}")
    world.toggle_guest()
    world.sim.run(world.random.uniform(0, 4))
    world.resize_job()
    checks.settle(world)
    rival.kill()


def deliver_a_job_late(world):
    """The job that would reserve reaches Ray only after its plan has been replaced, or deleted."""
    sim, of_guest = world.sim, not world.has_guest and world.random.random() < 0.5
    world.wait_until_leading()
    change = world.toggle_guest if of_guest else world.resize_job
    held = sim.network.before(lambda _: world.restart_controller(), cluster="ray", job="apply")
    change()
    sim.run_until(lambda: held.call)
    change()
    checks.settle(world)
    held.call.deliver()


def race_two_jobs(world):
    """A dead leader's job starts at the same moment as its successor's, which undoes the edit."""
    sim, ray = world.sim, world.cluster.ray
    world.wait_until_leading()
    old = sim.network.before(lambda _: world.restart_controller(), cluster="ray", job="apply")
    world.resize_job()
    sim.run_until(lambda: old.call)
    world.resize_job()
    new = sim.network.after(lambda _: old.call.deliver(), cluster="ray", job="apply")
    sim.run_until(lambda: new.call)
    ray.hold_jobs = True
    sim.run(3)
    ray.hold_jobs = False


def deliver_a_write_late(world):
    """A dead leader's write reaches the API server only after the next leader has moved on."""
    sim, path = world.sim, world.random.choice(["/rlplans/job", "/rlplacements/job"])
    world.wait_until_leading()
    skip = world.random.randrange(2)
    held = sim.network.before(lambda _: world.restart_controller(), path=path, write=True, skip=skip)
    world.resize_job()
    sim.run_until(lambda: held.call)
    world.resize_job()
    checks.settle(world)
    with pytest.raises(ApiError, match="has been modified"):
        held.call.deliver()


def start_jobs_late(world):
    """Ray accepts the jobs of one leader after another, and then starts them all at once."""
    ray = world.cluster.ray
    ray.hold_jobs = True
    for _ in range(2):
        world.wait_until_leading()
        world.resize_job()
        world.sim.run(world.random.uniform(0, 3))
        world.restart_controller()
    world.sim.run(world.random.uniform(0, 25))
    ray.hold_jobs = False


def kill_a_job(world):
    """Its process dies between two of its writes, and leaves the cluster's lock behind."""
    ray, writes = world.cluster.ray, world.random.randrange(1, 12)

    def count_down(change, _):
        nonlocal writes
        writes -= change in ("key written", "group created", "group removed")
        for job in ray.jobs.values() if writes == 0 else ():
            if job.status == "RUNNING":
                job.kill()

    ray.watchers.append(count_down)
    world.change_something()
    checks.settle(world)
    ray.watchers.remove(count_down)


def take_the_gpus_meanwhile(world):
    """Another user takes every free GPU between the survey and the reservation, which is rolled back."""
    sim, ray, actors = world.sim, world.cluster.ray, []

    def take(_):
        for node, free in ray.available().items():
            actors.append(ray.start_actor(f"thief-{node}", {"GPU": free["GPU"]}, node=ray.nodes[node]))

    if world.has_guest:
        world.delete_guest()
        checks.settle(world)
    world.wait_until_leading()
    sim.network.before(take, cluster="ray", creates_groups=True)
    world.add_guest()
    sim.run_until(lambda: world.cluster.groups("guest"))
    reserving = list(ray.jobs.values())[-1]
    sim.run_until(lambda: reserving.status in FINISHED)
    assert world.cluster.groups("guest") == {}, "the job left pending groups behind"
    sim.wait_for("guest", "DoesNotFit")
    for actor in actors:
        ray.kill_actor(actor.name)


def outage(world, *, target, mode):
    """It begins at some point of a change."""
    world.change_something()
    world.sim.run(world.random.uniform(0, 6))
    with world.sim.network.disturb(mode, target=target):
        world.sim.run(world.random.uniform(*_OUTAGE_SECONDS))


def delay_events(world):
    """The events of one kind, or of all, are held up while the controller acts on what it has."""
    kind = world.random.choice(["/rlplacements", "/rlplans", "/pods", "/"])
    world.change_something()
    world.sim.run(world.random.uniform(0, 4))
    with world.sim.network.disturb(world.random.choice(["silent", "slow"]), method="WATCH", path=kind):
        world.resize_job()
        world.sim.run(world.random.uniform(*_OUTAGE_SECONDS))


def edit_twice(world):
    """The second edit comes while the first is being carried out."""
    world.resize_job()
    world.sim.run(world.random.uniform(0, 7))
    world.toggle_guest()
    world.resize_job()


def delete_while_ray_is_unreachable(world):
    sim = world.sim
    if not world.has_guest:
        world.add_guest()
        checks.settle(world)
    with sim.network.disturb("down", target="dashboard"):
        world.delete_guest()
        sim.run_until(lambda: not sim.get("rlplacements", "guest"))
        sim.wait_for("job", "RayUnreachable")
        if world.random.random() < 0.5:
            world.restart_controller()


def _catalogue():
    kinds = [
        partial(outage, target=target, mode=mode)
        for target in ("api", "dashboard")
        for mode in ("down", "silent", "slow", "nonsense")
    ]
    kinds += [
        partial(losses.kill_controller_during, fault=fault)
        for fault in (losses.kill_pod, losses.kill_node, losses.restart_head)
    ]
    kinds += [partial(losses.kill_pod, force=True)]
    counts = {
        kill_controller_at_a_write: 5,
        kill_controller_some_time: 2,
        hand_the_lease_over: 2,
        cut_the_leader_off: 2,
        two_controllers: 3,
        deliver_a_job_late: 2,
        start_jobs_late: 1,
        race_two_jobs: 2,
        deliver_a_write_late: 2,
        kill_a_job: 2,
        take_the_gpus_meanwhile: 1,
        delay_events: 3,
        edit_twice: 1,
        delete_while_ray_is_unreachable: 1,
        losses.kill_pod: 2,
        losses.kill_pod_with_webhook_down: 1,
        losses.crash_container: 1,
        losses.kill_node: 2,
        losses.lose_kubelet: 1,
        losses.move_node_to_another_rack: 1,
        losses.restart_head: 1,
    }
    return kinds + [partial(fault) for fault, count in counts.items() for _ in range(count)]


# Fifty faults, with every kind among them.
CATALOGUE = _catalogue()
