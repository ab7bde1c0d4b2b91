"""Sorts a cluster's gated pods into batches that can be given nodes now, and pods that must wait.

This needs neither the pods' specs nor the nodes' free room, so those are fetched only if there is a batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.spelling import counted
from rlplacement.planner.pods.constraints import connected_sets
from rlplacement.steering.constraints import constraints_of_plans, slots_by_replica
from rlplacement.steering.slot_assignment import assign_slots
from rlplacement.steering.slot_lifecycle import is_on_unready_node, why_slot_is_taken
from rlplacement.steering.slots import Slot
from rlplacement.steering.snapshot import ClusterSnapshot, SlotAssignment, WaitingPods, WaitReason, pods_of
from rlplacement.topology.kuberay import unknown_level

# Node ranks follow the topology only among pods that get their nodes together, so the first batch
# waits this long for each further pod.
WAIT_FOR_NEXT_POD_SECONDS = 5

_Obstacle = tuple[WaitReason, str]


@dataclass(frozen=True)
class Batch:
    """Pods that get their nodes together or not at all."""

    assignments: tuple[SlotAssignment, ...]
    # The ids of all slots that must share some domain with theirs.
    related_slots: frozenset[str] = frozenset()
    # The placement that must be planned on these pods. Replacements, spares and pods that only ask for
    # `replica-within` need no new plan.
    plan_for: str | None = None


@dataclass(frozen=True)
class GatedPods:
    # This has the table that the assignments refer to.
    snapshot: ClusterSnapshot
    batches: tuple[Batch, ...] = ()
    waiting: tuple[WaitingPods, ...] = ()


def classify_gated_pods(snapshot: ClusterSnapshot) -> GatedPods:
    table = snapshot.table
    gated = [p for p in snapshot.pods.values() if p.gated and not p.terminating and p.uid not in table.by_pod]
    if not gated:
        return GatedPods(snapshot)
    if not snapshot.reservations and not any(why_slot_is_taken(snapshot, s) for s in table.slots.values()):
        # Nothing is left that knows the old node ranks, so they can follow the topology again.
        snapshot = replace(snapshot, table=replace(table, slots={}))
    if not snapshot.table.slots and _more_pods_are_coming(snapshot):
        creating = WaitingPods("WaitingForPods", "KubeRay is creating the pods", tuple(gated))
        return GatedPods(snapshot, waiting=(creating,))

    assignments, incomplete = assign_slots(snapshot, gated)
    waiting = [
        WaitingPods("WaitingForPods", "the rest of their replica does not exist yet", tuple(incomplete))
    ]
    by_placement: dict[str | None, list[SlotAssignment]] = defaultdict(list)
    for each in assignments:
        by_placement[each.pod.steered_for if _needs_new_plan(snapshot, each) else None].append(each)
    batches = batches_without_plan(snapshot, by_placement.pop(None, []))
    batches += [Batch(tuple(by_placement[name]), plan_for=name) for name in sorted(by_placement, key=str)]
    ready = []
    for batch in batches:
        obstacle = why_not_plan_yet(snapshot, batch.plan_for) if batch.plan_for else None
        if obstacle := obstacle or _pod_obstacle(snapshot, batch) or _related_slot_obstacle(snapshot, batch):
            waiting.append(WaitingPods(*obstacle, pods_of(batch.assignments)))
        else:
            ready.append(batch)
    return GatedPods(snapshot, tuple(ready), tuple(each for each in waiting if each.pods))


def why_not_plan_yet(snapshot: ClusterSnapshot, name: str) -> _Obstacle | None:
    """Pods cannot be moved later, so they are planned only when all of them and the placement exist."""
    placement = snapshot.placements.get(name)
    if name == names.ONLY_PLACEMENT:
        count = counted(len(snapshot.placements), "RLPlacement")
        return "WaitingForPlacement", f'"{name}" stands for the only placement, and this cluster has {count}'
    if placement is None:
        return "WaitingForPlacement", f"no RLPlacement named {name[:253]!r} refers to this cluster"
    if isinstance(placement.spec, str):
        return "WaitingForPlacement", f"RLPlacement {name} is not valid: {placement.spec}"
    own = [pod for pod in snapshot.pods.values() if pod.steered_for == name and not pod.head]
    groups = {pod.group for pod in own}
    groups |= {group for group, template in snapshot.groups.items() if template.steered_for == name}
    is_sized = any(group.sized_by == name for group in snapshot.groups.values())
    makes_do = snapshot.cannot_create_workers and (is_sized or placement.spec.can_start_smaller)
    if not makes_do and (incomplete := sorted(filter(snapshot.pods_to_come, groups))):
        return "WaitingForPods", f"KubeRay has not created all pods of {', '.join(incomplete)} yet"
    slots = snapshot.table.by_pod
    if any(pod.terminating or (pod.uid in slots and slots[pod.uid].leaving) for pod in own):
        return "WaitingForPods", "pods that are being replaced have not ended yet"
    if placement.spec.use_head and not any(pod.head and pod.node for pod in snapshot.pods.values()):
        return "WaitingForPods", "the placement uses the head, which has no node yet"
    return None


def _more_pods_are_coming(snapshot: ClusterSnapshot) -> bool:
    newest = max(pod.created for pod in snapshot.pods.values())
    return (
        any(map(snapshot.pods_to_come, snapshot.groups)) and snapshot.now < newest + WAIT_FOR_NEXT_POD_SECONDS
    )


def _needs_new_plan(snapshot: ClusterSnapshot, assignment: SlotAssignment) -> bool:
    placement = snapshot.placements.get(assignment.pod.steered_for or "")
    if placement is None or isinstance(placement.spec, str):
        # A replacement does not wait for a placement that has been deleted or made invalid.
        return not assignment.slot.node
    lacks_pods = assignment.pod.steered_for in snapshot.placements_lacking_pods
    return lacks_pods and not snapshot.has_bundles(assignment.slot)


def batches_without_plan(snapshot: ClusterSnapshot, assignments: Sequence[SlotAssignment]) -> list[Batch]:
    """Replacements in broken groups come first, because spare pods could take their room."""
    if not assignments:
        return []
    required = constraints_of_plans(snapshot, "required").same_domain
    replicas = slots_by_replica(snapshot, assignments)
    related = connected_sets(
        [
            *([each.slot.id] for each in assignments),
            *(each.pods for each in required if not each.whole_job),
            *(slots for slots, pod in replicas if pod.replica_within or pod.replica_name),
        ]
    )
    together: dict[frozenset[str], list[SlotAssignment]] = defaultdict(list)
    for each in assignments:
        together[related[each.slot.id]].append(each)
    batches = [Batch(tuple(members), slots) for slots, members in together.items()]
    return sorted(
        batches, key=lambda b: (snapshot.urgency(slot for slot, _ in b.assignments), -len(b.assignments))
    )


def _pod_obstacle(snapshot: ClusterSnapshot, batch: Batch) -> _Obstacle | None:
    pods = pods_of(batch.assignments)
    for pod in pods:
        if problem := unknown_level(pod.group, pod.replica_within, snapshot.depths):
            return "CannotSteer", problem
    if gates := sorted({gate for pod in pods for gate in pod.gates} - {names.STEERING_GATE}):
        return "WaitingForPods", f"another controller has yet to lift its gate: {', '.join(gates)}"
    taken = next(filter(None, (why_slot_is_taken(snapshot, each.slot) for each in batch.assignments)), None)
    return ("WaitingForSlot", taken) if taken else None


def _related_slot_obstacle(snapshot: ClusterSnapshot, batch: Batch) -> _Obstacle | None:
    """Half of a segment must not be sent to a rack that may have no room for the other half."""
    others = (snapshot.table.slots.keys() & batch.related_slots) - {a.slot.id for a in batch.assignments}
    for slot in (snapshot.table.slots[each] for each in sorted(others)):
        if _will_get_new_pod(snapshot, slot):
            return (
                "WaitingForPods",
                f"they go together with slot {slot.id}, whose pod is lost or being replaced",
            )
    return None


def _will_get_new_pod(snapshot: ClusterSnapshot, slot: Slot) -> bool:
    if pod := snapshot.occupant(slot):
        return is_on_unready_node(snapshot, pod)
    if slot.pod in snapshot.unevictable:
        # Its disruption budget may be waiting for these very pods to be ready. Its new node is kept for it.
        return False
    return slot.pod in snapshot.pods or snapshot.pods_to_come(slot.group) > 0
