"""Offers each gated pod a slot: a vacant one of its worker group if there is one, and otherwise a new one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from rlplacement.api import names
from rlplacement.api.rows import NONE
from rlplacement.steering.observed import Observed, PodInSlot
from rlplacement.steering.slots import Slot, whole_number
from rlplacement.topology.levels import label_value
from rlplacement.topology.objects import Pod


def offer_slots(observed: Observed, gated: Sequence[Pod]) -> tuple[list[PodInSlot], list[Pod]]:
    """The offers, and the pods that get no slot yet because the rest of their replica is missing."""

    def order(pod: Pod) -> tuple[int, int, str]:
        return _replica_index(pod) or 0, whole_number(pod.labels.get(names.KUBERAY_HOST_INDEX)) or 0, pod.name

    groups: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(gated, key=order):
        groups[pod.group].append(pod)
    members = [each for group, pods in groups.items() for each in _offer_in_group(observed, group, pods)]
    offered = {each.pod.uid for each in members}
    return members, [pod for pod in gated if pod.uid not in offered]


def urgency_of_slots(observed: Observed) -> Callable[[Iterable[Slot]], int]:
    """Where there is room for only some pods, those of the slots with the lowest value get it."""
    of_trainers = {
        each.pins[host]
        for each in observed.reservations
        for component in each.plan.components
        if component.role == "Train"
        for host in set(component.rows.column("host").numbers) - {NONE}
    }

    def urgency(slot: Slot) -> int:
        if observed.has_bundles(slot):
            return 0 if (names.SLOT_ID, label_value(slot.id)) in of_trainers else 1
        return 2 if slot.id in observed.table.assigned else 3

    return lambda slots: min(map(urgency, slots))


def _offer_in_group(observed: Observed, group: str, pods: Sequence[Pod]) -> list[PodInSlot]:
    size = observed.groups[group].shape.hosts_per_replica if group in observed.groups else 1
    known = {slots[0].replica: slots for slots in observed.table.replicas.values() if slots[0].group == group}
    empty = {slot.id for slot in observed.empty_slots} - observed.given_up_slots
    urgency = urgency_of_slots(observed)
    # The vacant slots that bundles are waiting for are filled first, starting with a trainer's.
    vacancies = sorted(
        (vacant for slots in known.values() if (vacant := [slot for slot in slots if slot.id in empty])),
        key=lambda slots: (urgency(slots), slots[0].replica),
    )
    if any(pod.replica_name for pod in pods):
        members = [each for pod in pods if (each := _beside_its_replica(observed, pod))]
        joining = {each.pod.uid for each in members}
        replicas = _whole_replicas(observed, [pod for pod in pods if pod.uid not in joining], size)
        numbers = [slots[0].replica for slots in vacancies]
        inherited = _inherit_numbers(replicas, [n for n in numbers if not _stays(observed, known[n], size)])
    else:
        # KubeRay treats these pods one by one, so any of them can fill any vacancy. The most urgent goes to
        # one that holds a new node, as it would otherwise have to wait for that pod to leave the node too.
        vacant = [slot for slots in vacancies for slot in slots]
        pods = sorted(pods, key=lambda pod: pod.uid not in observed.held_nodes)
        members = [PodInSlot(slot, pod) for slot, pod in zip(vacant, pods, strict=False)]
        rest = pods[len(members) :]
        incomplete = len(rest) % size if observed.pods_to_come(group) else 0
        replicas = [rest[first : first + size] for first in range(0, len(rest) - incomplete, size)]
        inherited = {}
    new_numbers: Iterator[int] = (number for number in count() if number not in known)
    for position, replica in enumerate(replicas):
        number = inherited[position] if position in inherited else next(new_numbers)
        for host, pod in enumerate(replica):
            slot = Slot(group, number, host)
            members.append(PodInSlot(observed.table.slots.get(slot.id, slot), pod))
    return members


def _beside_its_replica(observed: Observed, pod: Pod) -> PodInSlot | None:
    """If others of the pod's replica have their slots already, its own follows from theirs."""
    others = observed.pods_by_replica.get(pod.replica_name, ())
    slot = next(
        (observed.table.by_pod[each.uid] for each in others if each.uid in observed.table.by_pod), None
    )
    if slot is None or (host := whole_number(pod.labels.get(names.KUBERAY_HOST_INDEX))) is None:
        return None
    own = observed.table.slots.get((new := Slot(slot.group, slot.replica, host)).id, new)
    return None if observed.occupant(own) else PodInSlot(own, pod)


def _replica_index(pod: Pod) -> int | None:
    return whole_number(pod.labels.get(names.KUBERAY_REPLICA_INDEX))


def _replica_is_whole(observed: Observed, pod: Pod, size: int) -> bool:
    return len(observed.pods_by_replica.get(pod.replica_name, ())) >= size


def _stays(observed: Observed, slots: Sequence[Slot], size: int) -> bool:
    """Whether the replica in these slots lives on. It does if a pod that escaped the gate completes it."""
    return any((pod := observed.occupant(slot)) and _replica_is_whole(observed, pod, size) for slot in slots)


def _whole_replicas(observed: Observed, pods: Sequence[Pod], size: int) -> list[Sequence[Pod]]:
    replicas: dict[str | None, list[Pod]] = defaultdict(list)
    for pod in pods:
        replicas[pod.replica_name].append(pod)
    return [members for members in replicas.values() if _replica_is_whole(observed, members[0], size)]


def _inherit_numbers(replicas: Sequence[Sequence[Pod]], vacant: Sequence[int]) -> dict[int, int]:
    """By position, the vacant number that each replica takes over, which is KubeRay's index if possible."""
    left = dict.fromkeys(vacant[: len(replicas)])
    inherited = {}
    for position, replica in enumerate(replicas):
        if (index := _replica_index(replica[0])) is not None and index in left:
            inherited[position] = index
            del left[index]
    others = (position for position in range(len(replicas)) if position not in inherited)
    return inherited | dict(zip(others, left, strict=False))
