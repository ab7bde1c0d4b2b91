"""What must be true after every fault, and what must be true all along."""

import contextlib
import threading
from dataclasses import dataclass

from e2e import kube, kuberay
from e2e.cluster.layout import GPU_NODES, RACK_KEY, RACK_OF
from e2e.cluster.programs import CommandFailed


@dataclass(frozen=True)
class State:
    # By placement UID and group key.
    groups: dict
    # The UID of the placement `job`, and its actors.
    job: str
    actors: dict


def settle(world):
    """Wait until the cluster is as the placements ask, and return its state."""
    seen = {}

    def settled():
        try:
            return _settled_state(world)
        except AssertionError as problem:
            seen["problem"] = problem

    try:
        return kube.wait_until(settled, "the cluster to settle", timeout=300, retry=(CommandFailed, OSError))
    except TimeoutError as error:
        raise AssertionError(f"{error}: {seen.get('problem')}") from None


def _settled_state(world):
    ray, expected = world.ray, world.expected_groups()
    found = {each["metadata"]["name"]: each for each in kube.items("rlp", ray.namespace)}
    assert found.keys() == expected.keys(), f"a finalizer is stuck: {list(found)}"
    for name, each in found.items():
        assert _is_ready(each), f"{name} is not Ready: {each.get('status')}"
    pods = kuberay.pods("ray", ray.namespace, "worker")
    assert [pod["status"]["phase"] for pod in pods] == ["Running"] * len(GPU_NODES), "a pod is blocked"
    assert len(ray.workers()) == len(GPU_NODES), "a worker has not joined Ray"

    groups = {}
    for name, each in found.items():
        held = ray.groups(each)
        assert held.keys() == expected[name], f"{name} holds {list(held)}"
        assert all(group["state"] == "CREATED" and all(group["hosts"]) for group in held.values()), held
        groups |= {(each["metadata"]["uid"], key): group for key, group in held.items()}
    assert len(ray.all_groups()) == len(groups), f"a group has leaked: {ray.all_groups()}"
    assert not ray.running_jobs(), "a Ray job is still running"
    return State(groups, found["job"]["metadata"]["uid"], ray.actors("job"))


def assert_undisturbed(before, after, victims):
    """Groups with no bundle on a victim are the same groups, and their actors the same processes."""
    for (uid, key), old in before.groups.items():
        new = after.groups.get((uid, key))
        if new and not victims & set(old["hosts"]):
            assert new == old, f"the healthy group {key} was rebuilt: {old} became {new}"
    for name in ("train/0/0", "train/0/1", "rollout/0/0"):
        component, replica, _ = name.split("/")
        if not victims & set(before.groups[before.job, f"{component}-{replica}"]["hosts"]):
            assert after.actors.get(name) == before.actors[name], f"the actor {name} lost its process"


def assert_required_holds(world):
    """If the job says Ready, its trainer is within one rack, as the nodes are labelled now."""
    found = kube.get("rlp", "job", world.ray.namespace)
    hosts = world.ray.groups(found)["train-0"]["hosts"]
    racks = {kube.get("node", host)["metadata"]["labels"][RACK_KEY] for host in hosts if host}
    assert len(racks) == 1 or not _is_ready(found), f"Ready with the trainer in {racks}"


@contextlib.contextmanager
def ready_is_honest(world):
    """Samples all along: while the job says Ready, no trainer group in Ray spans two racks."""
    stop, lies = threading.Event(), []

    def watch():
        while not stop.wait(3):
            with contextlib.suppress(CommandFailed, OSError):
                if _is_ready(kube.get("rlp", "job", world.ray.namespace)):
                    hosts = world.ray.workers()
                    for group in world.ray.all_groups():
                        racks = {RACK_OF.get(hosts.get(each["node_id"])) for each in group["bundles"]} - {
                            None
                        }
                        if "/train-0/" in group["name"] and len(racks) > 1:
                            lies.append(group)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield lies
    finally:
        stop.set()
        thread.join()


def _is_ready(found):
    ready = kube.condition(found, "Ready")
    return ready.get("status") == "True" and ready["observedGeneration"] == found["metadata"]["generation"]
