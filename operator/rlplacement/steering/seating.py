"""Gives each gated pod a slot: a vacant one of its group if there is one, else a new one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from rlplacement.steering.scene import RayPod, Scene, Seat
from rlplacement.steering.slots import Slot


def seat_pods(scene: Scene, waiting: Sequence[RayPod]) -> tuple[list[Seat], list[RayPod]]:
    """The seats, and the pods that have none because the rest of their replica is missing."""
    groups: dict[str, list[RayPod]] = defaultdict(list)
    for pod in sorted(waiting, key=lambda pod: (pod.replica_index or 0, pod.host_index or 0, pod.name)):
        groups[pod.group].append(pod)
    seats = [seat for group, pods in groups.items() for seat in _seat_group(scene, group, pods)]
    seated = {seat.pod.uid for seat in seats}
    return seats, [pod for pod in waiting if pod.uid not in seated]


def _seat_group(scene: Scene, group: str, pods: Sequence[RayPod]) -> list[Seat]:
    size = scene.groups[group].hosts_per_replica if group in scene.groups else 1
    known = {slots[0].replica: slots for slots in scene.table.replicas.values() if slots[0].group == group}
    # Bundles wait for some of the vacancies, so those are filled first.
    vacancies = sorted(
        (vacant for slots in known.values() if (vacant := [s for s in slots if not scene.occupant(s)])),
        key=lambda slots: (not any(map(scene.pinned, slots)), slots[0].replica),
    )
    if any(pod.replica_name for pod in pods):
        seats: list[Seat] = []
        replicas = _whole_replicas(scene, pods, size)
        numbers = [slots[0].replica for slots in vacancies]
        inherited = _inherit(replicas, [each for each in numbers if not _goes_on(scene, known[each], size)])
    else:
        # KubeRay treats these pods one by one, so any of them can fill any vacancy.
        vacant = [slot for slots in vacancies for slot in slots]
        seats = [Seat(slot, pod) for slot, pod in zip(vacant, pods, strict=False)]
        rest = pods[len(seats) :]
        short = len(rest) % size if scene.missing(group) else 0
        replicas = [rest[first : first + size] for first in range(0, len(rest) - short, size)]
        inherited = {}
    new_numbers: Iterator[int] = (number for number in count() if number not in known)
    for position, replica in enumerate(replicas):
        number = inherited[position] if position in inherited else next(new_numbers)
        slots = (Slot(group, number, host) for host in count())
        seats += [Seat(scene.table.slots.get(s.id, s), pod) for s, pod in zip(slots, replica, strict=False)]
    return seats


def _is_whole(scene: Scene, pod: RayPod, size: int) -> bool:
    return len(scene.replica_pods.get(pod.replica_name, ())) >= size


def _goes_on(scene: Scene, slots: Sequence[Slot], size: int) -> bool:
    """KubeRay deletes what is left of a replica that lost a pod, but not one with a pod that has no slot."""
    return any((pod := scene.occupant(slot)) and _is_whole(scene, pod, size) for slot in slots)


def _whole_replicas(scene: Scene, pods: Sequence[RayPod], size: int) -> list[Sequence[RayPod]]:
    replicas: dict[str | None, list[RayPod]] = defaultdict(list)
    for pod in pods:
        replicas[pod.replica_name].append(pod)
    return [members for members in replicas.values() if _is_whole(scene, members[0], size)]


def _inherit(replicas: Sequence[Sequence[RayPod]], vacant: Sequence[int]) -> dict[int, int]:
    """By position, the number that each replica takes over. Where it can, that is KubeRay's own index."""
    left = dict.fromkeys(vacant[: len(replicas)])
    inherited = {}
    for position, replica in enumerate(replicas):
        if (index := replica[0].replica_index) is not None and index in left:
            inherited[position] = index
            del left[index]
    others = (position for position in range(len(replicas)) if position not in inherited)
    return inherited | dict(zip(others, left, strict=False))
