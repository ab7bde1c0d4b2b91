"""The kubelets, which start and stop the Ray process of each pod, and the controller that minds nodes."""

import json
import re
from dataclasses import dataclass
from itertools import count

from tests.simulation.api_server import key_of
from tests.simulation.kuberay import owner_uid
from tests.simulation.ray_state import Ray, RayNode
from tests.simulation.scheduler import quantity

NOT_READY_AFTER_SECONDS = 25
EVICTION_SECONDS = 300
_UNREACHABLE = "node.kubernetes.io/unreachable"
_LABELS_ANNOTATION = "rlplacement.io/ray-labels"
# A worker whose head is gone exits after this long, and its container is started again.
_ORPHAN_SECONDS = 20
_START_FLAG = re.compile(r"--(num-cpus|num-gpus|memory)=(\d+)")

_RESOURCES_FLAG = re.compile(r"--resources='([^']*)'")


@dataclass
class _Process:
    pod: dict
    ray: Ray
    ray_node: RayNode


class Kubelets:
    def __init__(self, clock, random, api, network="10.1"):
        """Pods get addresses that begin with `network`."""
        self._clock, self._random, self._api = clock, random, api
        # How long a pod takes to end once it is deleted.
        self.termination_seconds = 2
        # How long each pod waits for its image.
        self.pull_seconds = 0
        # By RayCluster UID, the Ray that its latest head started.
        self.rays = {}
        # Each is called with a Ray that has just started.
        self.on_ray_started = []
        # By pod UID.
        self._processes, self._busy = {}, set()
        # By node name, when its kubelet fell silent.
        self._silent_since = {}
        self._addresses = (f"{network}.{number // 250}.{number % 250 + 1}" for number in count())
        self._sync_soon = clock.debounced(0.1, self._sync)
        api.watchers.append(self._on_change)

    def fail_node(self, name, *, pods_survive=False):
        """With `pods_survive`, only the kubelet is lost: the node turns NotReady while Ray runs on."""
        since = self._silent_since.setdefault(name, self._clock.time())
        for uid, process in list(self._processes.items()):
            if process.pod["spec"]["nodeName"] == name and not pods_survive:
                self._end_process(uid, gracefully=False)
        self._clock.call_later(NOT_READY_AFTER_SECONDS, self._mark_not_ready, name, since)
        self._clock.call_later(NOT_READY_AFTER_SECONDS + EVICTION_SECONDS, self._evict, name, since)

    def restore_node(self, name):
        del self._silent_since[name]
        self.set_ready(name, True)
        self._sync_soon()

    def set_ready(self, name, ready):
        """Changes only what the API server says of the node, and does so at once."""
        node = self._api.get("nodes", "", name)
        taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != _UNREACHABLE]
        taints += (
            [] if ready else [{"key": _UNREACHABLE, "effect": each} for each in ("NoSchedule", "NoExecute")]
        )
        condition = {"type": "Ready", "status": "True" if ready else "Unknown"}
        self._api.patch("nodes", "", name, {"status": {"conditions": [condition]}}, "status")
        self._api.patch("nodes", "", name, {"spec": {"taints": taints or None}})

    def crash_container(self, pod):
        """The container is started again in the same pod, as a new Ray node."""
        self._end_process(pod["metadata"]["uid"], gracefully=False)
        self._set_status(pod, "Running", ready=False)

    def _on_change(self, kind, change, body):
        if kind == "pods":
            self._sync_soon()
        elif kind == "nodes" and change == "DELETED":
            for pod in self._pods_on(body["metadata"]["name"]):
                self._api.delete("pods", *key_of(pod), {"gracePeriodSeconds": 0})

    def _sync(self):
        pods = {pod["metadata"]["uid"]: pod for pod in self._api.items("pods")}
        for uid, process in self._processes.items():
            if uid not in pods:
                self._schedule(self.termination_seconds, self._kill_forced_out, process.pod)
        for uid, pod in pods.items():
            if "deletionTimestamp" in pod["metadata"]:
                self._schedule(self.termination_seconds, self._terminate, pod)
            elif pod["spec"].get("nodeName") and uid not in self._processes and self._can_start(pod):
                self._schedule(self.pull_seconds + self._random.uniform(2, 4), self._start, pod)

    def _schedule(self, seconds, step, pod):
        """A kubelet does one thing at a time to a pod, and nothing while it is silent."""
        uid, node = pod["metadata"]["uid"], pod["spec"].get("nodeName")

        def run():
            self._busy.remove(uid)
            if node not in self._silent_since:
                current = self._api.get("pods", *key_of(pod))
                step(uid, current if current and current["metadata"]["uid"] == uid else None)
                self._sync_soon()

        if uid not in self._busy and node not in self._silent_since:
            self._busy.add(uid)
            self._clock.call_later(seconds, run)

    def _can_start(self, pod):
        if _node_type(pod) is None or pod["status"]["phase"] in ("Succeeded", "Failed"):
            return pod["status"]["phase"] == "Pending"
        # A worker's init container waits for the head.
        ray = self.rays.get(owner_uid(pod))
        return _node_type(pod) == "head" or (ray is not None and ray.running)

    def _start(self, uid, pod):
        if pod is None or "deletionTimestamp" in pod["metadata"] or not self._can_start(pod):
            return
        address = pod["status"].get("podIP") or next(self._addresses)
        pod = self._set_status(pod, "Running", ready=True, podIP=address)
        head = _node_type(pod) == "head"
        if head:
            name = pod["metadata"]["labels"]["ray.io/cluster"]
            self.rays[owner_uid(pod)] = Ray(self._clock, self._random, name, address)
            for listener in self.on_ray_started:
                listener(self.rays[owner_uid(pod)])
        if _node_type(pod):
            ray = self.rays[owner_uid(pod)]
            node = ray.add_node(pod, _ray_labels(pod), self._ray_resources(pod), head=head)
            self._processes[uid] = _Process(pod, ray, node)

    def _terminate(self, uid, pod):
        self._end_process(uid, gracefully=True)
        if pod:
            self._set_status(pod, "Succeeded", ready=False)
            self._api.delete("pods", *key_of(pod), {"gracePeriodSeconds": 0})

    def _kill_forced_out(self, uid, _):
        self._end_process(uid, gracefully=False)

    def _end_process(self, uid, *, gracefully):
        if process := self._processes.pop(uid, None):
            process.ray.stop_node(process.ray_node, gracefully=gracefully)
            if process.ray_node.head:
                self._clock.call_later(_ORPHAN_SECONDS, self._end_workers_of, process.ray)
            self._sync_soon()

    def _end_workers_of(self, ray):
        for uid in [uid for uid, process in self._processes.items() if process.ray is ray]:
            self._end_process(uid, gracefully=False)

    def _mark_not_ready(self, name, since):
        if self._silent_since.get(name) == since and self._api.get("nodes", "", name):
            self.set_ready(name, False)

    def _evict(self, name, since):
        for pod in self._pods_on(name) if self._silent_since.get(name) == since else ():
            self._api.delete("pods", *key_of(pod))

    def _pods_on(self, name):
        return [pod for pod in self._api.items("pods") if pod["spec"].get("nodeName") == name]

    def _set_status(self, pod, phase, *, ready, **fields):
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}], **fields}
        return self._api.patch("pods", *key_of(pod), {"status": status}, "status")

    def _ray_resources(self, pod):
        """Where no flag sets an amount, Ray takes what it sees of the machine."""
        machine = self._api.get("nodes", "", pod["spec"]["nodeName"])["status"]["allocatable"]
        flags = {"num-cpus": machine["cpu"], "num-gpus": 0, "memory": quantity(machine["memory"]) * 7 // 10}
        flags |= dict(_START_FLAG.findall(" ".join(pod["spec"]["containers"][0]["args"])))
        amounts = zip(("CPU", "GPU", "memory"), map(quantity, flags.values()), strict=True)
        custom = _RESOURCES_FLAG.search(" ".join(pod["spec"]["containers"][0]["args"]))
        return {name: float(amount) for name, amount in amounts if amount} | json.loads(
            custom[1] if custom else "{}"
        )


def _node_type(pod):
    return pod["metadata"].get("labels", {}).get("ray.io/node-type")


def _ray_labels(pod):
    text = pod["metadata"].get("annotations", {}).get(_LABELS_ANNOTATION)
    return dict(pair.split("=") for pair in text.split(",")) if text else {}
