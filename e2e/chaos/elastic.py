"""Faults against a RayJob that is sized, has a surplus engine and spares, and evacuates.

Its driver is the example's, and the operator is the installed one. For a spare to fit beside the trainer, the
nodes are labelled as two racks of three. Each fault returns the nodes whose actors it may restart.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from e2e import faults, install, kube, kuberay
from e2e.cluster.layout import GPU_NODES, RACK_KEY
from e2e.cluster.programs import CommandFailed
from e2e.elastic.example import Job
from e2e.placements import Ray

RACKS = {"left": GPU_NODES[:3], "right": GPU_NODES[3:]}
NOTICE_SECONDS = 180


class World:
    def __init__(self, namespace):
        repair = {"spareHostsPer": {"rack": 1}, "evacuate": True, "noticeSeconds": NOTICE_SECONDS}
        self.job, self.namespace, self.engines = Job(namespace, repair=repair), namespace, 2
        cluster = kube.wait_until(lambda: self.job.status().get("rayClusterName"), "the RayJob's cluster")
        self.ray, self.places = Ray(cluster, namespace), None

    def hosts(self, *components):
        return sorted(each["host"] for name in components or self.places for each in self.places[name])

    def settle(self):
        problems = []

        def settled():
            try:
                return self._check()
            except AssertionError as problem:
                problems.append(problem)

        try:
            self.places = kube.wait_until(
                settled, "the job to settle", timeout=360, interval=2, retry=(CommandFailed, OSError)
            )
        except TimeoutError as error:
            raise AssertionError(f"{error}: {problems[-1:]}") from None

    def _check(self):
        found = kube.get("rlp", self.job.name, self.namespace) or {}
        status = found.get("status", {})
        assert kube.is_true(found, "Ready"), status
        assert (status["observedGeneration"], status["replicas"]) == (
            found["metadata"]["generation"],
            self.engines,
        )
        groups, places = self.ray.groups(found), self.job.places()
        assert len(self.ray.all_groups()) == len(groups), "a group has leaked"
        assert {each["state"] for each in groups.values()} == {"CREATED"}, groups
        pods = kuberay.pods(self.ray.name, self.namespace, "worker")
        held = sorted(host or "" for each in groups.values() for host in each["hosts"])
        assert all(held), f"a bundle is on a lost host: {groups}"
        assert sorted(pod["spec"].get("nodeName", "") for pod in pods) == held, (
            "a pod is blocked or left over"
        )
        assert any(key.startswith("spare.") for key in groups), "no spare has been made up"
        assert places, "the driver has not started"
        working = sorted(
            host for key, each in groups.items() if "spare." not in key for host in each["hosts"]
        )
        for nodes in RACKS.values():
            used = len(set(working) & set(nodes))
            spares = len(set(held) & set(nodes)) - used
            assert spares == (0 < used < len(nodes)), f"{nodes} have {used} workers and {spares} spares"
        assert sorted(each["host"] for own in places.values() for each in own) == working, places
        assert len({each["rack"] for each in places["train"]}) == 1, places
        assert self.ray.running_jobs() == ["standby"], self.ray.running_jobs()
        return places


def scale(world, _):
    world.engines = 3 - world.engines
    world.job.scale(world.engines)


def scale_and_kill_the_controller(world, random):
    scale(world, random)
    time.sleep(random.uniform(0, 10))
    _kill_controllers()


def scale_and_pause_the_api_server(world, random):
    scale(world, random)
    time.sleep(random.uniform(0, 5))
    with faults.api_server("paused"):
        time.sleep(12)


def kill_a_sized_pod(world, random):
    node = random.choice(world.hosts())
    world.ray.delete_pod_on(node)
    _wait_for_new_actors(world)
    return {node}


def kill_a_sized_node(world, random):
    with faults.nodes_down(node := random.choice(world.hosts())):
        _wait_for_new_actors(world)
    return {node}


def drain(world, random, *, kill_controller=False):
    """It must end because the groups have moved, well before the notice is up."""
    node, began = random.choice(world.hosts()), time.monotonic()
    flags = [f"--pod-selector=ray.io/cluster={world.ray.name}", "--delete-emptydir-data"]
    with faults.cordoned(node), ThreadPoolExecutor() as pool:
        draining = pool.submit(kube.kubectl, "drain", node, *flags)
        if kill_controller:
            time.sleep(random.uniform(0, 10))
            _kill_controllers()
        draining.result()
        assert time.monotonic() - began < NOTICE_SECONDS, "the drain waited for the whole notice"
        _wait_for_new_actors(world)
    return {node}


def _wait_for_new_actors(world):
    kube.wait_until(
        lambda: world.job.places() != world.places, "the driver to notice", retry=(CommandFailed, OSError)
    )


def _kill_controllers():
    for pod in install.operator_pods("controller"):
        kube.delete("pod", pod["metadata"]["name"], install.NAMESPACE, force=True)


def run(chosen, random):
    with contextlib.ExitStack() as stack:
        for rack, nodes in RACKS.items():
            stack.enter_context(faults.node_labels(nodes, {RACK_KEY: rack}))
        world = World(stack.enter_context(kube.temporary_namespace("chaos")))
        world.settle()
        for number, fault in enumerate(chosen, 1):
            began, before, trainer = time.monotonic(), world.places, set(world.hosts("train"))
            print(f"{number:3} {fault.func.__name__} {fault.keywords or ''}", end=" ", flush=True)
            victims = fault(world, random) or set()
            world.settle()
            assert victims & trainer or world.places["train"] == before["train"], "the trainer was disturbed"
            print(f"ok, {time.monotonic() - began:.0f} s", flush=True)
        world.job.delete()


_COUNTS = {
    partial(scale): 4,
    partial(scale_and_kill_the_controller): 4,
    partial(scale_and_pause_the_api_server): 2,
    partial(kill_a_sized_pod): 4,
    partial(kill_a_sized_node): 3,
    partial(drain): 5,
    partial(drain, kill_controller=True): 3,
}
CATALOGUE = [fault for fault, count in _COUNTS.items() for _ in range(count)]
