"""Sorts a cluster's gated pods into those that can be given nodes now and those that must wait.

It needs no pod specs and no free room, so those are fetched only when there is a task.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.spelling import suggestion
from rlplacement.steering.rules import joined, plan_rules, replicas_of
from rlplacement.steering.scene import Hold, Reason, Scene, Seat, pods_of
from rlplacement.steering.seating import seat_pods
from rlplacement.steering.slots import Slot
from rlplacement.steering.upkeep import on_lost_node, still_taken

# Node ranks follow the topology among the pods that are released together, so the first release waits
# this long for each further pod.
GATHER_SECONDS = 5

_Obstacle = tuple[Reason, str]


@dataclass(frozen=True)
class Launch:
    """Pods for which a placement must be planned. They are released together or not at all."""

    placement: str
    seats: tuple[Seat, ...]


@dataclass(frozen=True)
class Fill:
    """Pods that need no new plan, only nodes that keep the rules. They too go together."""

    seats: tuple[Seat, ...]
    # All the slots that are tied to theirs.
    slots: frozenset[str]


@dataclass(frozen=True)
class Triage:
    # With the table that the seats refer to.
    scene: Scene
    fills: tuple[Fill, ...] = ()
    launches: tuple[Launch, ...] = ()
    holds: tuple[Hold, ...] = ()


def triage(scene: Scene) -> Triage:
    waiting = [p for p in scene.pods.values() if p.gated and not p.going and p.uid not in scene.table.by_pod]
    if not waiting:
        return Triage(scene)
    if not scene.reservations and not any(still_taken(scene, slot) for slot in scene.table.slots.values()):
        # Nothing is left that knows the old node ranks, so they can follow the topology again.
        scene = replace(scene, table=replace(scene.table, slots={}))
    if not scene.table.slots and _more_pods_are_due(scene):
        return Triage(scene, holds=(Hold("WaitingForPods", "KubeRay is creating the pods", tuple(waiting)),))

    seats, unseated = seat_pods(scene, waiting)
    holds = [Hold("WaitingForPods", "the rest of their replica does not exist yet", tuple(unseated))]
    planned: dict[str, list[Seat]] = defaultdict(list)
    others = []
    for seat in seats:
        if seat.pod.steer and _needs_plan(scene, seat):
            planned[seat.pod.steer].append(seat)
        else:
            others.append(seat)
    fills, launches = [], []
    for fill in _fills(scene, others):
        if obstacle := _seat_obstacle(scene, fill.seats) or _fill_obstacle(scene, fill):
            holds.append(Hold(*obstacle, pods_of(fill.seats)))
        else:
            fills.append(fill)
    for name, together in sorted(planned.items()):
        if obstacle := _launch_obstacle(scene, name) or _seat_obstacle(scene, together):
            holds.append(Hold(*obstacle, pods_of(together)))
        else:
            launches.append(Launch(name, tuple(together)))
    return Triage(scene, tuple(fills), tuple(launches), tuple(hold for hold in holds if hold.pods))


def _more_pods_are_due(scene: Scene) -> bool:
    newest = max(pod.created for pod in scene.pods.values())
    return any(map(scene.missing, scene.groups)) and scene.now < newest + GATHER_SECONDS


def _needs_plan(scene: Scene, seat: Seat) -> bool:
    placement = scene.placements.get(seat.pod.steer or "")
    if placement is None or isinstance(placement.spec, str):
        # A replacement does not wait for a placement that was deleted or spoilt.
        return not seat.slot.node
    return not placement.current and not scene.pinned(seat.slot)


def _fills(scene: Scene, seats: Sequence[Seat]) -> list[Fill]:
    """Broken groups come first, as spare pods could take their room."""
    if not seats:
        return []
    tied = joined(
        [
            *([seat.slot.id] for seat in seats),
            *(tie.slots for tie in plan_rules(scene, "required").ties if not tie.whole_job),
            *(slots for slots, pod in replicas_of(scene, seats) if pod.within or pod.replica_name),
        ]
    )
    together: dict[frozenset[str], list[Seat]] = defaultdict(list)
    for seat in seats:
        together[tied[seat.slot.id]].append(seat)
    fills = [Fill(tuple(own), slots) for slots, own in together.items()]
    return sorted(fills, key=lambda fill: (not scene.pinned(fill.seats[0].slot), -len(fill.seats)))


def _seat_obstacle(scene: Scene, seats: Sequence[Seat]) -> _Obstacle | None:
    for _, pod in seats:
        if pod.within and pod.within not in scene.depths:
            problem = f"{names.REPLICA_WITHIN} of group {pod.group} names no level: {pod.within[:63]!r}"
            return "CannotSteer", f"{problem}; {suggestion(pod.within[:63], scene.depths)}"
    if gates := sorted({gate for _, pod in seats for gate in pod.gates} - {names.STEERING_GATE}):
        return "WaitingForPods", f"another controller has yet to lift its gate: {', '.join(gates)}"
    taken = next(filter(None, (still_taken(scene, seat.slot) for seat in seats)), None)
    return ("WaitingForSlot", taken) if taken else None


def _fill_obstacle(scene: Scene, fill: Fill) -> _Obstacle | None:
    """Half of a segment could be sent to a rack that has no room for the other half."""
    others = fill.slots.intersection(scene.table.slots) - {seat.slot.id for seat in fill.seats}
    for slot in (scene.table.slots[each] for each in sorted(others)):
        if _awaits_pod(scene, slot):
            return (
                "WaitingForPods",
                f"they go together with slot {slot.id}, whose pod is lost or being replaced",
            )
    return None


def _awaits_pod(scene: Scene, slot: Slot) -> bool:
    if pod := scene.occupant(slot):
        return on_lost_node(scene, pod)
    return slot.pod in scene.pods or scene.missing(slot.group) > 0


def _launch_obstacle(scene: Scene, name: str) -> _Obstacle | None:
    placement = scene.placements.get(name)
    if placement is None:
        return "WaitingForPlacement", f"no RLPlacement named {name[:253]!r} refers to this cluster"
    if isinstance(placement.spec, str):
        return "WaitingForPlacement", f"RLPlacement {name} is not valid: {placement.spec}"
    own = [pod for pod in scene.pods.values() if pod.steer == name and not pod.head]
    groups = {pod.group for pod in own} | {
        group for group, asks in scene.groups.items() if asks.steer == name
    }
    if short := sorted(filter(scene.missing, groups)):
        return "WaitingForPods", f"KubeRay has not created all pods of {', '.join(short)} yet"
    slots = scene.table.by_pod
    if any(pod.going or (pod.uid in slots and slots[pod.uid].leaving) for pod in own):
        return "WaitingForPods", "pods that are being replaced have not ended yet"
    if placement.spec.use_head and not any(pod.head and pod.node for pod in scene.pods.values()):
        return "WaitingForPods", "the placement uses the head, which has no node yet"
    return None
