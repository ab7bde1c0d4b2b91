"""Faults that take pods, nodes or the head away. Each returns the nodes whose groups it may break."""

from tests.simulation.chaos import checks
from tests.simulation.manifests import RACK_KEY

_REPLICA_NAME = "ray.io/worker-group-replica-name"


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
