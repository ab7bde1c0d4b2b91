"""Finds the KubeRay replicas that nothing runs on, which are the only ones that may be deleted."""

from collections import defaultdict
from collections.abc import Collection

from rlplacement.steering.observed import Observed
from rlplacement.topology.objects import Pod


def _running_replicas(observed: Observed, group: str) -> list[list[Pod]]:
    """A group's pods that are past the gate, by replica, since KubeRay deletes a replica as a whole."""
    replicas: dict[str, list[Pod]] = defaultdict(list)
    for pod in observed.pods.values():
        slot = observed.table.by_pod.get(pod.uid)
        if pod.group == group and not (pod.head or pod.terminating) and (slot or not pod.gated):
            replicas[pod.replica_name or (slot.replica_id if slot else pod.uid)].append(pod)
    return list(replicas.values())


def unplanned_replicas(observed: Observed, group: str) -> list[list[Pod]]:
    """The running replicas of which no stored plan or assignment uses a pod, newest first."""

    def is_planned(pod: Pod) -> bool:
        slot = observed.table.by_pod.get(pod.uid)
        is_assigned = (slot.id if slot else pod.name) in observed.table.assigned
        return is_assigned or observed.is_in_a_plan(pod) or (slot is not None and observed.is_spare(slot))

    replicas = (each for each in _running_replicas(observed, group) if not any(map(is_planned, each)))
    return sorted(replicas, key=lambda pods: (pods[0].created, pods[0].name), reverse=True)


def is_idle(observed: Observed, replica: Collection[Pod]) -> bool:
    """Whether Ray has just shown that these pods hold no group, actor or task, whoever's they are."""
    busy = observed.ray.busy_pods if observed.ray and observed.has_recent_poll else None
    return busy is not None and not any(pod.name in busy for pod in replica)
