"""The faults. Each takes the world and a random source, and returns the nodes whose groups it may break."""

import time
from functools import partial

from e2e import faults, install, kube, kuberay
from e2e.chaos import checks
from e2e.cluster.layout import RACK_KEY
from e2e.placements import wait_for

# The writes that each change makes, to the API server and to Ray's dashboard.
WRITES = {"add_guest": (6, 2), "resize_job": (5, 2), "delete_guest": (1, 1)}
OUTAGE_SECONDS = 5


def kill_controller_at(world, _, *, change, target, write, after):
    """Just before a write reaches its server, or just after it has taken effect there."""
    switch = getattr(world, target)
    _hold(world, change, switch, write, after)
    world.controller.kill()
    switch(mode="well")
    world.controller.start()


def deliver_a_job_late(world, _, *, change):
    """The job that would reserve reaches Ray only after its plan has been replaced, or deleted."""
    _hold(world, change, world.dashboard, 1, after=False)
    world.controller.kill()
    world.controller.start()
    world.delete_guest() if change == "add_guest" else world.resize_job()
    checks.settle(world)
    world.dashboard(deliver=True)
    world.dashboard(mode="well")


def kill_controller_some_time(world, random):
    random.choice([world.toggle_guest, world.resize_job])()
    time.sleep(random.uniform(0, 6))
    world.controller.kill()
    world.controller.start()


def two_controllers(world, random):
    world.rival.start()
    world.rival.wait_until_leading()
    world.toggle_guest()
    time.sleep(random.uniform(0, 2))
    world.resize_job()
    checks.settle(world)
    world.rival.kill()


def outage(world, random, *, target, mode):
    """It begins at some point of a change."""
    switch = getattr(world, target)
    random.choice([world.toggle_guest, world.resize_job])()
    time.sleep(random.uniform(0, 3))
    switch(mode=mode)
    time.sleep(OUTAGE_SECONDS)
    switch(mode="well")


def delete_while_ray_is_unreachable(world, _):
    _prepare(world, "delete_guest")
    world.dashboard(mode="down")
    world.delete_guest()
    kube.wait_until(
        lambda: not kube.get("rlp", "guest", world.ray.namespace), "the deletion to give up on Ray"
    )
    wait_for("job", world.ray.namespace, "RayUnreachable")
    world.dashboard(mode="well")


def stop_api_server(world, random, *, state):
    random.choice([world.toggle_guest, world.resize_job])()
    with faults.api_server(state):
        # Longer than the leader keeps its Lease without renewing it.
        time.sleep(12)


def silence_the_watches(world, _):
    """The controller has to notice that it missed an edit, and list again."""
    world.controller.wait_until_leading()
    world.api(mode="deaf")
    world.resize_job()
    checks.settle(world)
    world.api(mode="well")


def wedge_the_watches(world, _):
    """Listing again does not help, so liveness must fail. We restart the controller as a kubelet would."""
    world.controller.wait_until_leading()
    world.api(mode="wedged")
    world.resize_job()
    kube.wait_until(
        lambda: world.controller.liveness() == "the watches deliver no events",
        "liveness to fail",
        timeout=360,
    )
    world.controller.kill()
    world.api(mode="well")
    world.controller.start()


def kill_pod(world, random):
    node = random.choice(_hosts(world))
    _replace_pod(world, node)
    return {node}


def kill_pod_with_webhook_down(world, random):
    node, deployment = random.choice(_hosts(world)), f"deployment/{install.RELEASE}-webhook"
    kube.kubectl("scale", deployment, "--replicas=0", namespace=install.NAMESPACE)
    try:
        kube.wait_until(lambda: not install.operator_pods("webhook"), "the webhook to stop")
        _replace_pod(world, node)
    finally:
        kube.kubectl("scale", deployment, "--replicas=2", namespace=install.NAMESPACE)
    install.wait_for_rollout("webhook")
    return {node}


def kill_node(world, random):
    node = random.choice(_hosts(world))
    with faults.nodes_down(node):
        kube.wait_for_condition("rlp", "job", world.ray.namespace, "Degraded")
        _wait_for_the_repair(world)
    return {node}


def move_node_to_another_rack(world, random):
    node = random.choice(_hosts(world, "train-0"))
    with faults.node_labels([node], {RACK_KEY: "elsewhere"}):
        wait_for("job", world.ray.namespace, "Repairing")
        _wait_for_the_repair(world)
        checks.assert_required_holds(world)
    return {node}


def _wait_for_the_repair(world):
    def reason():
        return kube.condition(kube.get("rlp", "job", world.ray.namespace), "Ready")["reason"]

    kube.wait_until(lambda: reason() in ("Reserved", "DoesNotFit"), "the repair")


def _replace_pod(world, node):
    old = {pod["metadata"]["name"] for pod in kuberay.pods("ray", world.ray.namespace)}
    world.ray.delete_pod_on(node)

    def replaced():
        pods = kuberay.pods("ray", world.ray.namespace)
        return any(pod["metadata"]["name"] not in old and kube.is_true(pod, "Ready") for pod in pods)

    kube.wait_until(replaced, "the pod to be replaced")


def _hosts(world, *keys):
    groups = world.ray.groups(kube.get("rlp", "job", world.ray.namespace))
    return sorted({host for key in keys or groups for host in groups[key]["hosts"]})


def _prepare(world, change):
    if change != "resize_job" and world.has_guest != (change == "delete_guest"):
        world.toggle_guest()
        checks.settle(world)
    world.controller.wait_until_leading()


def _hold(world, change, switch, write, after):
    _prepare(world, change)
    switch(hold=write, after=after)
    getattr(world, change)()
    kube.wait_until(lambda: switch()["held"], f"write {write} of {change}", interval=0.1)


def _catalogue():
    kinds = [
        partial(kill_controller_at, change=change, target=target, write=write, after=after)
        for change, counts in WRITES.items()
        for target, count in zip(("api", "dashboard"), counts, strict=True)
        for write in range(count)
        for after in (False, True)
    ]
    for target in ("api", "dashboard"):
        kinds += [partial(outage, target=target, mode=mode) for mode in ("down", "slow", "nonsense")] * 2
    kinds += [partial(deliver_a_job_late, change=change) for change in ("add_guest", "resize_job")] * 2
    kinds += [partial(stop_api_server, state=state) for state in ("paused", "stopped")]
    counts = {
        kill_controller_some_time: 5,
        silence_the_watches: 1,
        wedge_the_watches: 1,
        two_controllers: 4,
        delete_while_ray_is_unreachable: 3,
        kill_pod: 4,
        kill_pod_with_webhook_down: 1,
        kill_node: 2,
        move_node_to_another_rack: 2,
    }
    return kinds + [partial(fault) for fault, count in counts.items() for _ in range(count)]


# With those of `elastic`, these make a hundred faults.
CATALOGUE = _catalogue()
