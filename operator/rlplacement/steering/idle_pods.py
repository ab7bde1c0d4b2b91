"""Finds the KubeRay replicas that nothing runs on, which are the only ones that may be deleted."""

from collections import defaultdict
from collections.abc import Collection

from rlplacement.steering.snapshot import ClusterSnapshot
from rlplacement.topology.objects import Pod


def running_replicas(snapshot: ClusterSnapshot, group: str) -> list[list[Pod]]:
    """A group's pods that are past the gate, by replica, since KubeRay deletes a replica as a whole."""
    replicas: dict[str, list[Pod]] = defaultdict(list)
    for pod in snapshot.pods.values():
        slot = snapshot.table.by_pod.get(pod.uid)
        if pod.group == group and not (pod.head or pod.terminating) and (slot or not pod.gated):
            replicas[pod.replica_name or (slot.replica_id if slot else pod.uid)].append(pod)
    return list(replicas.values())


def unplanned_replicas(
    snapshot: ClusterSnapshot, group: str, needed: Collection[str] = ()
) -> list[list[Pod]]:
    """The running replicas of which no stored plan uses a pod, newest first. `needed` has more pod names."""

    def is_planned(pod: Pod) -> bool:
        slot = snapshot.table.by_pod.get(pod.uid)
        return pod.name in needed or bool(slot and (snapshot.has_bundles(slot) or snapshot.is_spare(slot)))

    replicas = (each for each in running_replicas(snapshot, group) if not any(map(is_planned, each)))
    return sorted(replicas, key=lambda pods: (pods[0].created, pods[0].name), reverse=True)


def is_idle(snapshot: ClusterSnapshot, replica: Collection[Pod]) -> bool:
    """Whether Ray has just shown that these pods hold no group, actor or task, whoever's they are."""
    busy = snapshot.ray.busy_pods if snapshot.ray and snapshot.has_recent_poll else None
    return busy is not None and not any(pod.name in busy for pod in replica)
