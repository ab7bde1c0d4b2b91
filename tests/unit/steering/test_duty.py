"""The order of steering's reads and writes, against an API server that fails on request."""

import asyncio
import contextlib
from itertools import count

import pytest
from prometheus_client import REGISTRY

from rlplacement.api import names
from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import read_cluster, read_node, read_pod, read_stored_plan
from rlplacement.controller.steering import Steering, duty, reporter
from rlplacement.runtime.kube import KubeError
from rlplacement.runtime.settings import Settings
from tests.steered import nodes, pod_spec

GATE = {"name": names.STEERING_GATE}


class Api:
    """Binds no pod, and sends no event for a write: the duty must not depend on either."""

    def __init__(self, *rack_sizes):
        self.cache, self.pods, self.events, self.calls = Cache(), {}, [], []
        # By method and kind, the error to answer with.
        self.faults = {}
        self._versions = count(1)
        for node in nodes(*rack_sizes):
            self.cache.nodes.put(read_node(self.stored(node)))

    def stored(self, body, **metadata):
        new = {"uid": body["metadata"]["name"], "creationTimestamp": "2025-01-01T00:00:00Z"}
        body["metadata"] = new | body["metadata"] | metadata | {"resourceVersion": str(next(self._versions))}
        return body

    def add_cluster(self, name, *, exists=True):
        group = {"groupName": "gpu", "replicas": 1, "numOfHosts": 2, "template": {"spec": pod_spec()}}
        body = self.stored(
            {"metadata": {"name": name}, "spec": {"workerGroupSpecs": [group]}}, namespace="ns"
        )
        if exists:
            self.cache.clusters.put(read_cluster(body, ()))
        for host in range(2):
            metadata = {
                "name": f"{name}-{host}",
                "labels": {
                    names.KUBERAY_CLUSTER: name,
                    names.KUBERAY_GROUP: "gpu",
                    names.KUBERAY_NODE_TYPE: "worker",
                },
                "annotations": {names.REPLICA_WITHIN: "rack"},
                "ownerReferences": [{"uid": name, "controller": True}],
            }
            pod = {"metadata": metadata, "spec": pod_spec(schedulingGates=[GATE]), "status": {}}
            self.pods[metadata["name"]] = self.stored(pod, namespace="ns")
            self.cache.pods.put(read_pod(pod))

    def sent(self):
        chosen = {
            name: pod["metadata"]["annotations"].get("rlplacement.io/node") for name, pod in self.pods.items()
        }
        return {name: node for name, node in chosen.items() if node}

    async def _call(self, method, path):
        kind = next(each for each in ("pods", "rlplans", "events") if f"/{each}" in path)
        self.calls.append((method, kind))
        await asyncio.sleep(0)
        if fault := self.faults.get((method, kind)):
            raise fault
        return kind

    async def items(self, path, params):
        await self._call("list", path)
        cluster = params.get("labelSelector", "").partition("=")[2]
        for pod in list(self.pods.values()):
            if cluster in ("", pod["metadata"]["labels"][names.KUBERAY_CLUSTER]):
                yield pod

    async def create(self, path, body):
        if await self._call("create", path) == "events":
            self.events.append((body["involvedObject"]["name"], body["reason"], body["message"]))
            return body
        return self.stored(body, namespace="ns")

    async def patch(self, path, patch):
        await self._call("patch", path)
        pod = self.pods[path.rsplit("/", 1)[1]]
        del pod["spec"]["schedulingGates"]
        for step in patch:
            if key := step["path"].partition("/annotations/")[2]:
                pod["metadata"]["annotations"][key.replace("~1", "/")] = step["value"]
        return self.stored(pod)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("_DEBOUNCE_SECONDS", "_POLL_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(duty, name, 0.01)
    monkeypatch.setattr(reporter, "_PATIENCE", dict.fromkeys(reporter._PATIENCE, 0))


@contextlib.asynccontextmanager
async def leading(api):
    steering = Steering(api.cache, api, Settings())
    task = asyncio.create_task(steering.run())
    yield steering
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.005)


async def test_clusters_that_come_at_once_get_different_racks_and_the_last_is_told_why_once():
    api = Api(2, 2)
    for name in "abc":
        api.add_cluster(name)
    async with leading(api):
        await until(lambda: len(api.sent()) == 4 and api.calls.count(("list", "pods")) > 20)
    assert api.sent() == {"a-0": "r0-h0", "a-1": "r0-h1", "b-0": "r1-h0", "b-1": "r1-h1"}
    assert sorted(name for name, reason, _ in api.events if reason == "DoesNotFit") == ["c", "c-0", "c-1"]


async def test_the_metrics_count_released_and_gated_pods():
    def read():
        samples = ("sent_pods_total", "deleted_pods_total", "gated_pods")
        return [REGISTRY.get_sample_value(f"rlplacement_steering_{name}") for name in samples]

    api = Api(2)
    for name in "ab":
        api.add_cluster(name)
    released, deleted, gated = read()
    async with leading(api):
        await until(lambda: len(api.sent()) == 2 and any(each[1] == "DoesNotFit" for each in api.events))
        assert read() == [released + 2, deleted, gated + 2]
    assert read() == [released + 2, deleted, gated]


@pytest.mark.parametrize("call", [("create", "rlplans"), ("list", "pods"), ("patch", "pods")])
async def test_a_failing_call_releases_nothing_is_shown_on_the_pods_and_is_tried_again(call):
    api = Api(2)
    api.add_cluster("a")
    api.faults[call] = KubeError(403, "denied by policy")
    async with leading(api):
        await until(
            lambda: {"a-0", "a-1"} <= {name for name, _, text in api.events if "denied by policy" in text}
        )
        assert api.sent() == {}
        api.faults.clear()
        await until(lambda: len(api.sent()) == 2)


async def test_the_next_leader_finishes_a_release_on_the_stored_nodes():
    api = Api(3, 2)
    api.add_cluster("a")
    api.faults["patch", "pods"] = KubeError(0, "no answer")
    async with leading(api):
        await until(lambda: ("patch", "pods") in api.calls)
    # Now the first rack is as tight, and would be chosen.
    api.cache.nodes.drop(api.cache.nodes.get("", "r0-h2"))
    api.faults.clear()
    async with leading(api):
        await until(lambda: len(api.sent()) == 2)
    assert api.sent() == {"a-0": "r1-h0", "a-1": "r1-h1"}


async def test_at_rest_nothing_is_read_or_written():
    api = Api(2)
    api.add_cluster("a")
    async with leading(api):
        await until(lambda: len(api.sent()) == 2)
    for name, node in api.sent().items():
        api.pods[name]["spec"]["nodeName"] = node
        api.cache.pods.put(read_pod(api.stored(api.pods[name])))
    api.calls.clear()
    assert await Steering(api.cache, api, Settings())._look(("ns", "a")) is None
    assert api.calls == []


async def test_pods_of_no_cluster_and_a_table_of_a_later_version_are_explained():
    api = Api(2, 2)
    api.add_cluster("orphan", exists=False)
    api.add_cluster("newer")
    table = {"metadata": {"name": "slots-newer"}, "spec": {"format": 2}}
    api.cache.plans.put(read_stored_plan(api.stored(table, namespace="ns")))
    async with leading(api):
        await until(lambda: len(api.events) == 5)
    said = {name: text for name, _, text in api.events}
    assert said["orphan-0"] == "no RayCluster owns them"
    assert "format 2; upgrade rlplacement" in said["newer-0"]
    assert api.sent() == {}
