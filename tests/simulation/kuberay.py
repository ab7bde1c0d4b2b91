"""KubeRay's RayCluster controller: keeps a head and each group's workers in being.

As in the real one, a pod that is terminating still counts, so it is replaced only once it is gone.
"""

import math
from collections import defaultdict
from itertools import count, islice

from tests.simulation.api_server import key_of, merged
from tests.simulation.scheduler import quantity

_REPLICA_NAME = "ray.io/worker-group-replica-name"
_REPLICA_INDEX = "ray.io/worker-group-replica-index"


def owner_uid(body):
    return next((owner["uid"] for owner in body["metadata"].get("ownerReferences", ())), None)


class KubeRay:
    def __init__(self, clock, api, webhook, *, indexing):
        self._api, self._webhook = api, webhook
        # The feature gate RayMultiHostIndexing.
        self.indexing = indexing
        # The flag --batch-scheduler.
        self.batch_scheduler = None
        # Whether it makes a replacement as soon as a pod is terminating. KubeRay 1.5 does not.
        self.replaces_terminating_pods = False
        # Of too many pods, the real one deletes any. Here these names go first, and then the newest.
        self.prefers_to_delete = set()
        # How many more pods it creates before it stalls, and how many a ResourceQuota allows at a time.
        self._quota, self._most_pods = math.inf, math.inf
        self._was_refused = False
        self._reconcile_soon = clock.debounced(0.3, self._reconcile)
        api.watchers.append(lambda kind, *_: kind in ("pods", "rayclusters") and self._reconcile_soon())

    def stall_after(self, pods):
        """Creates this many more pods, then does nothing until `resume`."""
        self._quota = pods

    def limit_pods(self, most):
        self._most_pods = most
        self._reconcile_soon()

    def resume(self):
        self._quota = math.inf
        self._reconcile_soon()

    def catch_up(self):
        """Resumes, and acts before anybody else can."""
        self.resume()
        self._reconcile()

    def _reconcile(self):
        for cluster in self._api.items("rayclusters") if self._quota else ():
            metadata, spec = cluster["metadata"], cluster["spec"]
            groups = defaultdict(list)
            for pod in self._api.items("pods", metadata["namespace"]):
                ignored = self.replaces_terminating_pods and "deletionTimestamp" in pod["metadata"]
                if owner_uid(pod) == metadata["uid"] and not ignored:
                    groups[pod["metadata"]["labels"]["ray.io/group"]].append(pod)
            if spec.get("suspend") or spec.get("idleSuspend"):
                self._delete(pod for pods in groups.values() for pod in pods)
            elif "deletionTimestamp" not in metadata:
                self._delete(filter(_has_ended, groups["headgroup"]))
                if not groups["headgroup"]:
                    self._create(cluster, spec["headGroupSpec"], "head", {"ray.io/group": "headgroup"})
                for group in spec.get("workerGroupSpecs", ()):
                    self._reconcile_group(cluster, group, groups[group["groupName"]])
                self._report_refusal(cluster)

    def _report_refusal(self, cluster):
        failure = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreateWorkerPod"}
        conditions, self._was_refused = [failure] * self._was_refused, False
        if conditions != cluster.get("status", {}).get("conditions", []):
            self._api.patch("rayclusters", *key_of(cluster), {"status": {"conditions": conditions}}, "status")

    def _reconcile_group(self, cluster, group, pods):
        wanted = max(group.get("replicas", 0), group.get("minReplicas", 0))
        wanted = 0 if group.get("suspend") else min(wanted, group.get("maxReplicas", wanted))
        size = group.get("numOfHosts", 1)
        if not self.indexing:
            wanted, size = wanted * size, 1
        replicas = defaultdict(list)
        for pod in pods:
            replicas[pod["metadata"]["labels"].get(_REPLICA_NAME, pod["metadata"]["name"])].append(pod)
        broken = [own for own in replicas.values() if len(own) < size or any(map(_has_ended, own))]
        names = group.get("scaleStrategy", {}).get("workersToDelete", ())
        named = [key for key, own in replicas.items() if any(pod["metadata"]["name"] in names for pod in own)]
        self._delete(pod for key in named for pod in replicas.pop(key))
        by_preference = sorted(
            replicas.values(), key=lambda own: own[0]["metadata"]["name"] in self.prefers_to_delete
        )
        # With the autoscaler, only pods that are named are deleted for being too many.
        excess = [] if cluster["spec"].get("enableInTreeAutoscaling") else by_preference[wanted:]
        if (doomed := broken or excess) or (named and size > 1):
            self._delete(pod for own in doomed for pod in own)
            return
        used = {pod["metadata"]["labels"].get(_REPLICA_INDEX) for pod in pods}
        unused = (each for each in map(str, count()) if each not in used)
        for index in islice(unused, max(0, wanted - len(replicas))):
            self._create_replica(cluster, group, index, size)

    def _create_replica(self, cluster, group, index, size):
        labels = {"ray.io/group": group["groupName"], **({_REPLICA_INDEX: index} if self.indexing else {})}
        name = f"{group['groupName']}-{self._api.random_suffix()}"
        for host in range(size):
            of_replica = {_REPLICA_NAME: name, "ray.io/replica-host-index": str(host)} if size > 1 else {}
            self._create(cluster, group, "worker", labels | of_replica)

    def _create(self, cluster, group, node_type, labels):
        if not self._quota:
            return
        if self._most_pods < math.inf and len(list(self._api.items("pods"))) >= self._most_pods:
            self._was_refused = True
            return
        self._quota -= 1
        namespace, name = key_of(cluster)
        owner = {"kind": "RayCluster", "name": name, "uid": cluster["metadata"]["uid"], "controller": True}
        ray, *sidecars = group["template"]["spec"]["containers"]
        command = _start_command(group, ray, node_type)
        variables = [*ray.get("env", ()), {"name": "KUBERAY_GEN_RAY_START_CMD", "value": command}]
        ray = ray | {
            "command": ["/bin/bash", "-c", "--"],
            "args": [f"ulimit -n 65536; {command}"],
            "env": variables,
        }
        metadata = {
            "generateName": f"{name}-{group['groupName']}-worker-"
            if node_type == "worker"
            else f"{name}-head-",
            "labels": {"ray.io/cluster": name, "ray.io/node-type": node_type, **labels},
            "ownerReferences": [owner],
        }
        additions = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": {"containers": [ray, *sidecars]}
            | ({"schedulerName": self.batch_scheduler} if self.batch_scheduler else {}),
        }
        self._api.create("pods", namespace, self._webhook.admit_pod(merged(group["template"], additions)))

    def _delete(self, pods):
        for pod in pods:
            self._api.delete("pods", *key_of(pod))


def _start_command(group, container, node_type):
    limits = container.get("resources", {}).get("limits", {})
    flags = {"num-cpus": "cpu", "num-gpus": "nvidia.com/gpu", "memory": "memory"}
    values = {flag: math.ceil(quantity(limits[name])) for flag, name in flags.items() if name in limits}
    values |= group.get("rayStartParams", {})
    role = "--head" if node_type == "head" else "--address=head:6379"
    return "  ".join(["ray start", role, "--block", *(f"--{flag}={value}" for flag, value in values.items())])


def _has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")
