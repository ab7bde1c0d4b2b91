"""The life of a Move, by which an evacuation or an edit ends a healthy group. It is pure.

Announced   The group is on a node at risk. Drivers are told the deadline, and work on.
Due         There is room for it, so drivers should save their work and end its actors.
Ready       They have, or the deadline has passed. The group is now rebuilt, or its pods are replaced.

A move begins as Due if its cause is an edit, or a pod that must move to heal another group.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from rlplacement.api import published
from rlplacement.api.record import Move, hosts_by_group
from rlplacement.api.spec import Repair
from rlplacement.controller.health import Health
from rlplacement.controller.ray_view import RayView
from rlplacement.reservation.groups import group_names
from rlplacement.runtime.settings import Settings


@dataclass(frozen=True)
class Moves:
    # These are past being announced. An evacuation's include groups that only have to go along.
    due: tuple[Move, ...] = ()
    # By key, each healthy group that has a bundle on a host at risk, with the time when its notice is up.
    at_risk: Mapping[str, float] = field(default_factory=dict)
    # By group key, the slots whose pods could be replaced on other nodes.
    replaceable: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # How long a notice is that begins now.
    notice_seconds: float = 0

    @property
    def evacuations(self) -> dict[str, Move]:
        return {each.group: each for each in self.due if each.reason == "Evacuated"}

    @property
    def edits(self) -> dict[str, Move]:
        return {each.group: each for each in self.due if each.reason == "Edited"}

    @property
    def to_store(self) -> tuple[Move, ...]:
        lacking_room = sorted(self.at_risk.keys() - self.evacuations.keys())
        return *self.due, *(Move("Evacuated", key, self.at_risk[key], "Announced") for key in lacking_room)

    @property
    def needs_plan(self) -> bool:
        """Whether a group at risk still lacks room, or is ready to be rebuilt."""
        due = self.evacuations
        return not self.at_risk.keys() <= due.keys() or any(
            m.phase == "Ready" and not m.slots for m in due.values()
        )

    def make_due(self, keys: Collection[str], now: float, *, replace_pods: bool = False) -> dict[str, Move]:
        """A group whose notice has run out, or that has none, gets that of the others or else a new one."""
        deadlines = {key: at for key in keys if (at := self.at_risk.get(key, 0)) > now}
        first = min(deadlines.values(), default=now + self.notice_seconds)
        return {
            key: Move(
                "Evacuated",
                key,
                deadlines.get(key, first),
                slots=self.replaceable[key] if replace_pods else (),
            )
            for key in sorted(keys)
        }

    def after(self, changed: Collection[str], generation: int) -> "Moves":
        """What is left once these groups have been rebuilt or removed, by a plan for this generation."""
        at_risk = {key: at for key, at in self.at_risk.items() if key not in changed}
        due = [each for key, each in self.evacuations.items() if at_risk and key not in changed]
        due += [each for each in self.edits.values() if each.generation > generation]
        return replace(self, due=tuple(due), at_risk=at_risk)


def for_drivers(moves: Iterable[Move], now: float) -> dict[str, published.Move]:
    """A notice that runs out with no room is withdrawn, so that drivers work on."""
    told: dict[str, published.Move] = {}
    for move in sorted(moves, key=lambda each: each.deadline):
        is_due, first = move.phase != "Announced", told.get(move.group)
        if is_due or (now < move.deadline and not first):
            told[move.group] = published.Move(deadline=first.deadline if first else move.deadline, due=is_due)
    return told


def groups_without_actors(uid: str, health: Health, ray: RayView) -> set[str]:
    """The keys of the groups that drivers are known to have left, or never to have used."""
    if not ray.has_all_actors:
        return set()
    with_actors = {actor.group for actor in ray.actors}
    busy = {group.name for group in ray.groups if group.id in with_actors}
    return {key for key, name in group_names(uid, health.reservation).items() if name not in busy}


def advance_moves(
    stored: Collection[Move],
    uid: str,
    health: Health,
    ray: RayView,
    *,
    policy: Repair,
    pending_edit: int | None,
    replaceable_slots: Collection[str] | None,
    slots_to_vacate: Collection[str],
    settings: Settings,
    now: float,
) -> Moves:
    """Withdraws the moves whose cause or room has gone, and sees which are ready.

    The two sets of slots are those of the `SteeringReport`. Healing comes before an evacuation.
    """
    at_risk, ends = _groups_at_risk(health, ray, policy, settings, now)
    if replaceable_slots is None:
        replaceable_slots = {slot for each in stored for slot in each.slots}
    replaceable_slots = slots_to_vacate or (replaceable_slots if at_risk or health.broken else ())
    replaceable = {
        key: own
        for key, slots in (health.reservation.slots_by_group if replaceable_slots else {}).items()
        if key not in health.broken and (own := tuple(each for each in slots if each in replaceable_slots))
    }
    notice_seconds, evacuations = settings.notice_length(policy.notice_seconds), dict[str, Move]()
    healthy = {group.key for group in health.reservation.plan.groups if at_risk} - health.broken.keys()
    for move in (each for each in stored if each.reason == "Evacuated" and each.phase != "Announced"):
        if move.slots and move.phase == "Ready" and move.group in health.broken:
            # Its pods are being replaced, and it lasts until they have healed the group.
            evacuations[move.group] = move
        elif move.group in (replaceable if move.slots else healthy):
            deadline = min(move.deadline, ends.get(move.group, math.inf))
            slots = move.slots and replaceable[move.group]
            evacuations[move.group] = move._replace(deadline=deadline, slots=slots)
    for key, slots in replaceable.items() if slots_to_vacate else ():
        move = evacuations.get(key) or Move("Evacuated", key, now + notice_seconds)
        evacuations[key] = move._replace(slots=slots)
    due = [each for each in stored if each.reason == "Edited" and each.generation == pending_edit]
    due += evacuations.values()
    left = groups_without_actors(uid, health, ray) | health.broken.keys() if due else set()
    # A pod is replaced only once all of the groups on it may go.
    vacated = {each.group for each in due if each.slots and (each.group in left or now >= each.deadline)}
    in_use = {slot for key, slots in replaceable.items() if key not in vacated for slot in slots}

    def advance(move: Move) -> Move:
        is_ready = (move.group in left or now >= move.deadline) and in_use.isdisjoint(move.slots)
        return move._replace(phase="Ready" if is_ready else "Due")

    return Moves(tuple(map(advance, due)), at_risk, replaceable, notice_seconds)


def _groups_at_risk(
    health: Health, ray: RayView, policy: Repair, settings: Settings, now: float
) -> tuple[dict[str, float], dict[str, float]]:
    """By the key of each healthy group at risk, when its notice is up, and when its first host goes."""
    plan, deadlines, ends = health.reservation.plan, {}, {}
    at_risk = {host.name: host.risk for host in ray.hosts.all if host.risk} if policy.evacuate else {}
    for key, hosts in (hosts_by_group(plan) if at_risk else {}).items():
        risks = [at_risk[name] for host in set(hosts) if (name := plan.hosts[host].name) in at_risk]
        if risks and key not in health.broken:
            deadlines[key] = min(settings.notice_deadline(each, policy.notice_seconds) for each in risks)
            ends[key] = min((each.ends_at for each in risks if each.ends_at > now), default=math.inf)
    return deadlines, ends
