"""Finds the KubeRay replicas that nothing runs on, which are the only ones that may be deleted."""

from collections import defaultdict
from collections.abc import Collection

from rlplacement.api import names
from rlplacement.steering.observed import Observed
from rlplacement.topology.objects import Pod

# A placement has tried every running pod this long after its grace period.
_PLANNING_SECONDS = 60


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


def escaped_replicas(observed: Observed) -> list[list[Pod]]:
    """The replicas that were created while the webhook was down, and that a stalled job has no use for.

    They had no gate, so they may run anywhere. Sizing replaces those of its own groups.
    """
    if observed.ray is None:
        return []
    found = []
    for name, group in observed.groups.items():
        state = observed.placements.get(group.steered_for or "")
        if state is None or not state.is_stalled or (group.sized_by and state.is_sized):
            continue
        wait = state.repair.grace_period_seconds + _PLANNING_SECONDS
        if observed.now >= observed.ray.workers_changed_at + wait:
            replicas = unplanned_replicas(observed, name)
            found += [
                each for each in replicas if all(p.ready and p.uid not in observed.table.by_pod for p in each)
            ]
    return found
