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
from rlplacement.steering.demand import awaits_replacements, lacks_pods
from rlplacement.steering.observed import Observed, PodInSlot, pods_of
from rlplacement.steering.reports import WaitingPods, WaitReason
from rlplacement.steering.slot_lifecycle import why_slot_is_taken
from rlplacement.steering.slot_offers import offer_slots, urgency_of_slots
from rlplacement.steering.slots import Slot
from rlplacement.topology.kuberay import unknown_level

# Node ranks follow the topology only among pods that get their nodes together, so the first batch
# waits this long for each further pod.
WAIT_FOR_NEXT_POD_SECONDS = 5

_Obstacle = tuple[WaitReason, str]


@dataclass(frozen=True)
class Batch:
    """Pods that get their nodes together or not at all."""

    members: tuple[PodInSlot, ...]
    # The ids of all slots that must share some domain with theirs.
    related_slots: frozenset[str] = frozenset()
    # The placement that must be planned on these pods. Replacements, spares and pods that only ask for
    # `replica-within` need no new plan.
    plan_for: str | None = None
    # Whether that has been done already, so that the slots have their nodes.
    is_assigned: bool = False


@dataclass(frozen=True)
class GatedPods:
    # This has the table that the members refer to.
    observed: Observed
    batches: tuple[Batch, ...] = ()
    waiting: tuple[WaitingPods, ...] = ()


def classify_gated_pods(observed: Observed) -> GatedPods:
    table, gated = observed.table, observed.unsent_pods
    # A placement that is sized may need pods that do not exist yet, so it is planned even on none.
    lacking = {name for name in observed.placements if lacks_pods(observed, name)}
    sized = (name for name in lacking if observed.placements[name].is_sized)
    by_placement: dict[str | None, list[PodInSlot]] = defaultdict(list)
    by_placement |= {name: [] for name in sized if not awaits_replacements(observed, name)}
    if not gated and not by_placement:
        return GatedPods(observed)
    is_in_use = observed.reservations or table.assignments
    if not is_in_use and not any(why_slot_is_taken(observed, each) for each in table.slots.values()):
        # Nothing is left that knows the old node ranks, so they can follow the topology again.
        observed = replace(observed, table=replace(table, slots={}))
    if gated and not observed.table.slots and _more_pods_are_coming(observed):
        creating = WaitingPods("WaitingForPods", "KubeRay is creating the pods", tuple(gated))
        return GatedPods(observed, waiting=(creating,))

    members, incomplete = offer_slots(observed, gated)
    waiting = [
        WaitingPods("WaitingForPods", "the rest of their replica does not exist yet", tuple(incomplete))
    ]
    for each in members:
        by_placement[each.pod.steered_for if _needs_new_plan(observed, each, lacking) else None].append(each)
    batches = batches_without_plan(observed, by_placement.pop(None, []))
    # The placements are in the order of their age, and the oldest goes first.
    for name in filter(None, dict.fromkeys([*observed.placements, *by_placement])):
        if (own := by_placement.get(name)) is None:
            continue
        if not (unfilled := {slot.id for slot in observed.unfilled_slots(name)}):
            batches.append(Batch(tuple(own), plan_for=name))
            continue
        if len(filling := tuple(each for each in own if each.slot.id in unfilled)) == len(unfilled):
            batches.append(Batch(filling, plan_for=name, is_assigned=True))
            own = [each for each in own if each.slot.id not in unfilled]
        waiting.append(WaitingPods("WaitingForPods", "KubeRay has not created all pods yet", pods_of(own)))
    ready = []
    for batch in batches:
        obstacle = why_not_plan_yet(observed, batch.plan_for) if batch.plan_for else None
        if obstacle := obstacle or _pod_obstacle(observed, batch) or _related_slot_obstacle(observed, batch):
            waiting.append(WaitingPods(*obstacle, pods_of(batch.members)))
        else:
            ready.append(batch)
    return GatedPods(observed, tuple(ready), tuple(each for each in waiting if each.pods))


def why_not_plan_yet(observed: Observed, name: str) -> _Obstacle | None:
    """Pods cannot be moved later, so they are planned only when all of them and the placement exist."""
    placement = observed.placements.get(name)
    if name == names.ONLY_PLACEMENT:
        count = counted(len(observed.placements), "RLPlacement")
        return "WaitingForPlacement", f'"{name}" stands for the only placement, and this cluster has {count}'
    if placement is None:
        return "WaitingForPlacement", f"no RLPlacement named {name[:253]!r} refers to this cluster"
    if isinstance(placement.spec, str):
        return "WaitingForPlacement", f"RLPlacement {name} is not valid: {placement.spec}"
    own = [pod for pod in observed.pods.values() if pod.steered_for == name and not pod.head]
    groups = {pod.group for pod in own}
    groups |= {group for group, template in observed.groups.items() if template.steered_for == name}
    is_sized = any(group.sized_by == name for group in observed.groups.values())
    makes_do = observed.cannot_create_workers and (is_sized or placement.spec.can_start_smaller)
    if not makes_do and (incomplete := sorted(filter(observed.pods_to_come, groups))):
        return "WaitingForPods", f"KubeRay has not created all pods of {', '.join(incomplete)} yet"
    slots = observed.table.by_pod
    ending = (pod for pod in own if pod.terminating or (pod.uid in slots and slots[pod.uid].leaving))
    if not all(map(observed.is_replaced_early, ending)):
        return "WaitingForPods", "pods that are being replaced have not ended yet"
    if placement.spec.use_head and not any(pod.head and pod.node for pod in observed.pods.values()):
        return "WaitingForPods", "the placement uses the head, which has no node yet"
    return None


def _more_pods_are_coming(observed: Observed) -> bool:
    newest = max(pod.created for pod in observed.pods.values())
    return (
        any(map(observed.pods_to_come, observed.groups)) and observed.now < newest + WAIT_FOR_NEXT_POD_SECONDS
    )


def _needs_new_plan(observed: Observed, member: PodInSlot, lacking: set[str]) -> bool:
    placement = observed.placements.get(member.pod.steered_for or "")
    if placement is None or isinstance(placement.spec, str):
        # A replacement does not wait for a placement that has been deleted or made invalid.
        return not member.slot.node
    # The pods of a KubeRay replica get their nodes together.
    replica = observed.table.replicas.get(member.slot.replica_id, ()) if member.pod.replica_name else ()
    is_replacement = any(map(observed.has_bundles, (member.slot, *replica)))
    if is_replacement or member.pod.steered_for not in lacking:
        return False
    # A pod that a complete assignment does not use is only a spare.
    assignment = observed.table.assignments.get(member.pod.steered_for or "")
    return not (assignment and assignment.is_complete) or member.slot.id in observed.table.assigned


def batches_without_plan(observed: Observed, members: Sequence[PodInSlot]) -> list[Batch]:
    """Replacements in broken groups come first, because spare pods could take their room."""
    if not members:
        return []
    required = constraints_of_plans(observed, "required").same_domain
    replicas = slots_by_replica(observed, members)
    related = connected_sets(
        [
            *([each.slot.id] for each in members),
            *(each.pods for each in required if not each.whole_job),
            *(slots for slots, pod in replicas if pod.replica_within or pod.replica_name),
        ]
    )
    together: dict[frozenset[str], list[PodInSlot]] = defaultdict(list)
    for each in members:
        together[related[each.slot.id]].append(each)
    batches = [Batch(tuple(members), slots) for slots, members in together.items()]
    urgency = urgency_of_slots(observed)
    return sorted(batches, key=lambda b: (urgency(slot for slot, _ in b.members), -len(b.members)))


def _pod_obstacle(observed: Observed, batch: Batch) -> _Obstacle | None:
    pods = pods_of(batch.members)
    for pod in pods:
        if problem := unknown_level(pod.group, pod.replica_within, observed.depths):
            return "CannotSteer", problem
    if gates := sorted({gate for pod in pods for gate in pod.gates} - {names.STEERING_GATE}):
        return "WaitingForPods", f"another controller has yet to lift its gate: {', '.join(gates)}"
    taken = next(filter(None, (why_slot_is_taken(observed, each.slot) for each in batch.members)), None)
    return ("WaitingForSlot", taken) if taken else None


def _related_slot_obstacle(observed: Observed, batch: Batch) -> _Obstacle | None:
    """Half of a segment must not be sent to a rack that may have no room for the other half."""
    others = (observed.table.slots.keys() & batch.related_slots) - {a.slot.id for a in batch.members}
    for slot in (observed.table.slots[each] for each in sorted(others)):
        if _will_get_new_pod(observed, slot):
            return (
                "WaitingForPods",
                f"they go together with slot {slot.id}, whose pod is lost or being replaced",
            )
    return None


def _will_get_new_pod(observed: Observed, slot: Slot) -> bool:
    if pod := observed.occupant(slot):
        return pod.uid in observed.on_unready_nodes
    if slot.pod in observed.unevictable:
        # Its disruption budget may be waiting for these very pods to be ready. Its new node is kept for it.
        return False
    return slot.pod in observed.pods or observed.pods_to_come(slot.group) > 0
