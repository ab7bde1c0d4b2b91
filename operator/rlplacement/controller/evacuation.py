"""Says which groups must leave nodes that are at risk, and how far each has come. It is pure.

A group is first announced to drivers with its deadline. It becomes *due* once there is room for it, and is
*ready* to move when its actors have ended or the deadline has passed.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from rlplacement.api import names
from rlplacement.api.published import Move
from rlplacement.api.record import DueMove, Record
from rlplacement.api.spec import Repair
from rlplacement.controller.health import Health
from rlplacement.controller.ray_view import RayView
from rlplacement.reservation.groups import group_names
from rlplacement.runtime.settings import Settings


@dataclass(frozen=True)
class Evacuation:
    # By key, each healthy group that has a bundle on a host at risk, with the time when its notice is up.
    deadlines: Mapping[str, float] = field(default_factory=dict)
    # These include groups that are not at risk themselves, but must go along.
    due: Mapping[str, DueMove] = field(default_factory=dict)
    ready: frozenset[str] = frozenset()
    # The groups on pods that steering could replace on other nodes.
    replaceable: frozenset[str] = frozenset()
    # The slots of those pods that it may replace now, because all of their groups are ready.
    vacated_slots: frozenset[str] = frozenset()
    # How long a driver gets if room is found only after the first deadline.
    notice_seconds: float = 0
    # When the latest of the groups' notices began.
    began: float = 0

    @property
    def needs_plan(self) -> bool:
        """Whether a group still lacks room, or is ready for the controller to move it."""
        ours = (key for key in self.ready if not self.due[key].by_steering)
        return bool(self.deadlines.keys() - self.due.keys()) or any(ours)

    def moves(self, now: float) -> dict[str, Move]:
        """What drivers are told. A notice that runs out with no room is withdrawn, so that they work on."""
        waiting = {key: Move(deadline=at, due=False) for key, at in self.deadlines.items() if now < at}
        return waiting | {key: Move(deadline=each.deadline, due=True) for key, each in self.due.items()}

    def make_due(self, keys: Collection[str], now: float, *, by_steering: bool) -> dict[str, DueMove]:
        deadlines = [self.deadlines[key] for key in keys if self.deadlines.get(key, 0) > now]
        first = min(deadlines, default=now + self.notice_seconds)
        return {
            key: DueMove(at if (at := self.deadlines.get(key, 0)) > now else first, by_steering)
            for key in keys
        }

    def without(self, keys: Collection[str]) -> "Evacuation":
        """What is left once these groups have been rebuilt or removed."""
        deadlines = {key: at for key, at in self.deadlines.items() if key not in keys}
        return replace(
            self,
            deadlines=deadlines,
            due={key: each for key, each in self.due.items() if deadlines and key not in keys},
        )


def groups_without_actors(uid: str, health: Health, ray: RayView) -> set[str]:
    """The keys of the groups that drivers are known to have left, or never to have used."""
    if not ray.has_all_actors:
        return set()
    with_actors = {actor.group for actor in ray.actors}
    busy = {group.name for group in ray.groups if group.id in with_actors}
    return {key for key, name in group_names(uid, health.reservation).items() if name not in busy}


def assess_evacuation(
    uid: str,
    health: Health,
    record: Record,
    ray: RayView,
    *,
    policy: Repair,
    replaceable_slots: Collection[str],
    settings: Settings,
    now: float,
) -> Evacuation:
    at_risk = {host.name: host.risk for host in ray.hosts.all if host.risk} if policy.evacuate else {}
    if not at_risk:
        return Evacuation()
    plan, pins = health.reservation.plan, health.reservation.pins
    deadlines, ends, began, healthy = {}, {}, 0.0, set[str]()
    # By group key, the group's slots that steering could replace.
    replaceable: dict[str, set[str]] = {}
    for group in (each for each in plan.groups if each.key not in health.broken):
        healthy.add(group.key)
        hosts = {bundle.host for bundle in group.bundles}
        if risks := [at_risk[name] for host in hosts if (name := plan.hosts[host].name) in at_risk]:
            deadlines[group.key] = min(
                settings.notice_deadline(each, policy.notice_seconds) for each in risks
            )
            ends[group.key] = min((each.ends_at for each in risks if each.ends_at > now), default=math.inf)
            began = max(began, *(each.since for each in risks))
        slots = {value for label, value in map(pins.__getitem__, hosts) if label == names.SLOT_ID}
        if found := slots.intersection(replaceable_slots):
            replaceable[group.key] = found
    if not deadlines:
        return Evacuation()
    due = {
        key: each._replace(deadline=min(each.deadline, ends.get(key, math.inf)))
        for key, each in record.due.items()
        if key in (replaceable if each.by_steering else healthy)
    }
    idle = groups_without_actors(uid, health, ray) if due else set()
    ready = frozenset(key for key, each in due.items() if now >= each.deadline or key in idle)
    in_use = {
        slot
        for key, slots in replaceable.items()
        if not (key in ready and due[key].by_steering)
        for slot in slots
    }
    return Evacuation(
        deadlines=deadlines,
        due=due,
        ready=ready,
        replaceable=frozenset(replaceable),
        vacated_slots=frozenset().union(*replaceable.values()) - in_use,
        notice_seconds=settings.notice_length(policy.notice_seconds),
        began=began,
    )
