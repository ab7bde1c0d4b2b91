"""Finds the KubeRay replicas that nothing runs on, which are the only ones that may be deleted."""

from collections import defaultdict
from collections.abc import Collection

from rlplacement.api import names
from rlplacement.steering.observed import Observed
from rlplacement.topology.objects import Pod


def unplanned_replicas(observed: Observed, group: str) -> list[list[Pod]]:
    """The replicas past the gate of which no stored plan or assignment uses a pod, newest first.

    KubeRay deletes a replica as a whole.
    """
    table, pins = observed.table, (spare.pin for each in observed.reservations for spare in each.spares)
    spares = (table.by_label.get(value) for label, value in pins if label == names.SLOT_ID)
    planned = {slot.pod for slot in (*spares, *map(table.slots.get, table.assigned)) if slot}
    planned |= observed.pods_in_plans
    if all(pod.head for uid, pod in observed.pods.items() if uid not in planned):
        return []
    replicas: dict[str, list[Pod]] = defaultdict(list)
    for pod in observed.pods.values():
        slot = table.by_pod.get(pod.uid)
        if pod.group == group and not (pod.head or pod.terminating) and (slot or not pod.gated):
            replicas[pod.replica_name or (slot.replica_id if slot else pod.uid)].append(pod)
    found = (r for r in replicas.values() if not any(p.uid in planned or p.name in table.assigned for p in r))
    return sorted(found, key=lambda pods: (pods[0].created, pods[0].name), reverse=True)


def is_idle(observed: Observed, replica: Collection[Pod]) -> bool:
    """Whether Ray has just shown that these pods hold no group, actor or task, whoever's they are."""
    busy = observed.ray.busy_pods if observed.ray and observed.has_recent_poll else None
    return busy is not None and not any(pod.name in busy for pod in replica)
