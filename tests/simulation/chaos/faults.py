"""The faults. Each takes the world, and returns the nodes whose groups it may break."""

from functools import partial

from tests.simulation.chaos import checks
from tests.simulation.manifests import RACK_KEY

_REPLICA_NAME = "ray.io/worker-group-replica-name"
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
    # The first job only surveys.
    held = sim.network.before(lambda _: world.restart_controller(), cluster="ray", write=True, skip=1)
    change()
    sim.run_until(lambda: held.call)
    change()
    checks.settle(world)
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
    sim.network.before(take, cluster="ray", write=True, skip=1)
    world.add_guest()
    sim.wait_for("guest", "DoesNotFit")
    assert world.cluster.groups("guest") == {}, "a part of the guest's groups was left behind"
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


def kill_pod(world, *, force=False):
    node = world.random.choice(_hosts(world))
    victims, pod = _with_their_replicas(world, node), world.cluster.pod_on(node)
    world.cluster.delete_pod(pod, force=force)
    world.sim.run_until(lambda: not world.sim.get("pods", pod["metadata"]["name"]))
    return victims


def kill_pod_with_webhook_down(world):
    """The replacement has no gate and no Ray labels, so its groups cannot heal and are planned again."""
    world.sim.webhook.up = False
    victims = kill_pod(world)
    world.sim.run(15)
    world.sim.webhook.up = True
    return victims


def crash_container(world):
    node = world.random.choice(_hosts(world))
    world.sim.kubelets.crash_container(world.cluster.pod_on(node))
    return {node}


def kill_node(world):
    sim, node = world.sim, world.random.choice(_hosts(world))
    victims = _with_their_replicas(world, *_moving_with(world, node))
    sim.fail_node(node)
    sim.run_until(lambda: sim.condition("job", "Degraded")["status"] == "True")
    _wait_for_the_repair(world)
    sim.restore_node(node)
    return victims


def lose_kubelet(world):
    """The node turns NotReady for a while, but Ray runs on, so nothing may be rebuilt."""
    node = world.random.choice(_hosts(world))
    world.sim.fail_node(node, pods_survive=True)
    world.sim.run(world.random.uniform(30, 60))
    world.sim.restore_node(node)


def move_node_to_another_rack(world):
    sim, node = world.sim, world.random.choice(_hosts(world, "train-0"))
    sim.label_node(node, {RACK_KEY: "elsewhere"})
    sim.wait_for("job", "Repairing")
    _wait_for_the_repair(world)
    checks.assert_required_holds(world)
    sim.label_node(node, {RACK_KEY: node.split("-")[0]})
    return {node}


def restart_head(world):
    """Ray forgets every group, perhaps in the middle of a change."""
    if world.random.random() < 0.5:
        world.change_something()
        world.sim.run(world.random.uniform(0, 6))
    old = world.cluster.ray
    world.cluster.delete_pod(world.cluster.pods("head")[0])
    world.sim.run_until(lambda: world.cluster.ray is not old)
    return {node["metadata"]["name"] for node in world.sim.items("nodes")}


def kill_controller_during(world, *, fault):
    sim, random = world.sim, world.random
    hook = random.choice([sim.network.before, sim.network.after])
    with hook(lambda _: world.restart_controller(), write=True, skip=random.randrange(10)):
        victims = fault(world)
        checks.settle(world)
    return victims


def _wait_for_the_repair(world):
    world.sim.run_until(lambda: world.sim.reason("job") in ("Reserved", "DoesNotFit"))


def _hosts(world, *keys):
    groups = world.cluster.groups("job")
    return sorted({host for key in keys or groups for host in groups[key]["hosts"]})


def _moving_with(world, node):
    """Steering moves the whole trainer when its rack has no empty node to replace this one."""
    trainer, rack = _hosts(world, "train-0"), node.split("-")[0]
    in_rack = {each["metadata"]["name"] for each in world.sim.items("nodes") if _rack_of(each) == rack}
    empty = in_rack - {pod["spec"]["nodeName"] for pod in world.cluster.pods()}
    return trainer if world.steered and node in trainer and not empty else [node]


def _rack_of(node):
    return node["metadata"]["labels"].get(RACK_KEY)


def _with_their_replicas(world, *nodes):
    """KubeRay deletes the rest of a multi-host replica when one of its pods goes."""
    replicas = {world.cluster.pod_on(node)["metadata"]["labels"].get(_REPLICA_NAME) for node in nodes} - {
        None
    }
    mates = (pod for pod in world.cluster.pods() if pod["metadata"]["labels"].get(_REPLICA_NAME) in replicas)
    return {*nodes, *(pod["spec"]["nodeName"] for pod in mates)}


def _catalogue():
    kinds = [
        partial(outage, target=target, mode=mode)
        for target in ("api", "dashboard")
        for mode in ("down", "silent", "slow", "nonsense")
    ]
    kinds += [partial(kill_controller_during, fault=fault) for fault in (kill_pod, kill_node, restart_head)]
    kinds += [partial(kill_pod, force=True)]
    counts = {
        kill_controller_at_a_write: 7,
        kill_controller_some_time: 2,
        hand_the_lease_over: 2,
        cut_the_leader_off: 2,
        two_controllers: 3,
        deliver_a_job_late: 2,
        start_jobs_late: 1,
        kill_a_job: 3,
        take_the_gpus_meanwhile: 1,
        delay_events: 3,
        edit_twice: 2,
        delete_while_ray_is_unreachable: 1,
        kill_pod: 2,
        kill_pod_with_webhook_down: 1,
        crash_container: 1,
        kill_node: 2,
        lose_kubelet: 1,
        move_node_to_another_rack: 1,
        restart_head: 1,
    }
    return kinds + [partial(fault) for fault, count in counts.items() for _ in range(count)]


# Fifty faults, with every kind among them.
CATALOGUE = _catalogue()
