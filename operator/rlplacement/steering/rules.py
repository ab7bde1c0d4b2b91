"""What `replica-within` and the stored plans ask of the nodes behind the slots.

Bundles stay with their slots, so the plan's constraints on workers become constraints on slots: a
`Tie` keeps slots together, a `Cap` keeps them apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from rlplacement.api import names
from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.record import Reservation
from rlplacement.api.selector import Selector
from rlplacement.api.spec import Component, Levels
from rlplacement.api.summary import closest_domain
from rlplacement.steering.scene import RayPod, Scene, Seat
from rlplacement.topology.levels import label_value

# How much is kept, from most to least: all as close as it was; the same but for the job as a whole;
# only what is required.
Rigour = Literal["job", "parts", "required"]
RIGOURS: tuple[Rigour, ...] = ("job", "parts", "required")


class Tie(NamedTuple):
    """These slots share a domain."""

    depth: int
    slots: frozenset[str]
    whole_job: bool = False


class Cap(NamedTuple):
    """No domain may hold more than `most` different values of one rule.

    For a spread the value is the replica; for `maxHostsPer`, the host; for `exclusive`, being in the pool.
    """

    rule: Hashable
    depth: int
    value: Hashable
    most: int = 1
    # Keeping apart needs to know the domain.
    needs_label: bool = True


@dataclass(frozen=True)
class Rules:
    ties: Sequence[Tie] = ()
    # By slot id.
    caps: Mapping[str, set[Cap]] = field(default_factory=dict)
    selectors: Mapping[str, list[Selector]] = field(default_factory=dict)

    @cached_property
    def _joined(self) -> dict[int, dict[str, frozenset[str]]]:
        depths = range(max((tie.depth for tie in self.ties), default=-1) + 1)
        return {depth: joined(tie.slots for tie in self.ties if tie.depth >= depth) for depth in depths}

    def tied(self, slot: str, depth: int) -> frozenset[str] | None:
        """All the slots that must share this one's domain at a depth, if any must."""
        return self._joined.get(depth, {}).get(slot)


def joined(sets: Iterable[Iterable[str]]) -> dict[str, frozenset[str]]:
    """For each member, the union of the sets that it is connected to through shared members."""
    owner: dict[str, set[str]] = {}
    for members in sets:
        parts = {id(part): part for member in members for part in [owner.setdefault(member, {member})]}
        largest, *rest = sorted(parts.values(), key=len, reverse=True)
        for part in rest:
            largest |= part
            owner.update(dict.fromkeys(part, largest))
    frozen = {key: frozenset(part) for key, part in {id(each): each for each in owner.values()}.items()}
    return {member: frozen[id(part)] for member, part in owner.items()}


def replica_ties(scene: Scene, seats: Iterable[Seat]) -> list[Tie]:
    """What `replica-within` asks, of the seats and of the slots that have pods."""
    return [
        Tie(scene.depths[pod.within], slots.union(escaped_mates(scene, pod)))
        for slots, pod in replicas_of(scene, seats)
        if pod.within in scene.depths
    ]


def escaped_mates(scene: Scene, pod: RayPod) -> dict[str, str]:
    """By UID, the nodes of the replica's pods that got past the gate: the rest must join them."""
    mates = scene.replica_pods.get(pod.replica_name, ())
    return {mate.uid: mate.node for mate in mates if mate.node and mate.uid not in scene.table.by_pod}


def replicas_of(scene: Scene, seats: Iterable[Seat]) -> list[tuple[frozenset[str], RayPod]]:
    """The slot ids of each replica that has a pod, with one of its pods."""
    pods = {slot.replica_id: pod for slot in scene.table.slots.values() if (pod := scene.occupant(slot))}
    members = {key: {slot.id for slot in slots} for key, slots in scene.table.replicas.items()}
    for slot, pod in seats:
        pods[slot.replica_id] = pod
        members.setdefault(slot.replica_id, set()).add(slot.id)
    return [(frozenset(members[key]), pod) for key, pod in pods.items()]


def host_keys(scene: Scene, reservation: Reservation) -> list[str]:
    """For each of the plan's hosts, its slot's id; for one that has none, a key that is no slot's."""
    ids = {(names.SLOT_ID, label_value(slot_id)): slot_id for slot_id in scene.table.slots}
    return [ids.get(pin) or "=".join(pin) for pin in reservation.pins]


def unslotted_hosts(scene: Scene) -> dict[str, str]:
    """By key, the node of each planned host that is not steered."""
    return {
        key: host.node
        for reservation in scene.reservations
        for key, host in zip(host_keys(scene, reservation), reservation.plan.hosts, strict=True)
        if key not in scene.table.slots and not key.startswith(f"{names.SLOT_ID}=")
    }


def plan_rules(scene: Scene, rigour: Rigour, more: Iterable[Tie] = ()) -> Rules:
    ties: list[Tie] = []
    caps: dict[str, set[Cap]] = defaultdict(set)
    selectors: dict[str, list[Selector]] = defaultdict(list)
    for number, reservation in enumerate(scene.reservations):
        if reservation.plan.levels != scene.level_names:
            continue
        reader = _PlanReader(reservation, host_keys(scene, reservation), rigour)
        if reservation.spec.strategy != "RayDefault":
            ties += reader.ties()
            for key, cap in reader.caps():
                caps[key].add(cap._replace(rule=(number, cap.rule)))
        for key, selector in reader.selectors():
            selectors[key].append(selector)
    # Where no node is labelled, a plan's racks are KubeRay's replicas, and those go wherever their pods go.
    labelled = [
        depth
        for depth, level in enumerate(scene.levels)
        if any(level.key_on(node["metadata"].get("labels") or {}) for node in scene.nodes.values())
    ]
    known = max(labelled, default=-1)
    kept = {
        key: {cap for cap in own if not known < cap.depth < len(scene.levels)} for key, own in caps.items()
    }
    return Rules([*(tie for tie in ties if tie.depth <= known), *more], kept, dict(selectors))


class _PlanReader:
    def __init__(self, reservation: Reservation, keys: Sequence[str], rigour: Rigour) -> None:
        self._spec, self._plan, self._keys, self._rigour = reservation.spec, reservation.plan, keys, rigour
        self._depths = {name: depth for depth, name in enumerate((*self._plan.levels, names.HOST_LEVEL))}
        self._parts = list(zip(self._spec.components, self._plan.components, strict=True))

    def ties(self) -> list[Tie]:
        found = [self._tie(range(len(self._keys)), self._spec.topology, whole_job=True)]
        for asked, planned in self._parts:
            found += [
                self._tie(hosts, levels) for hosts, levels in _constrained_hosts(asked, planned, self._plan)
            ]
        return [tie for tie in found if tie]

    def _tie(self, hosts: Iterable[int], levels: Levels | None, *, whole_job: bool = False) -> Tie | None:
        members = [self._plan.hosts[host] for host in hosts]
        if len(members) < 2:
            return None
        depth = self._depths[levels.required] if levels and levels.required else -1
        if self._rigour == "job" or (self._rigour == "parts" and not whole_job):
            shared = (
                each
                for each in range(len(self._plan.levels))
                if len({closest_domain(host.name, host.domains, each) for host in members}) == 1
            )
            depth = max([depth, *shared])
        return Tie(depth, frozenset(self._keys[host] for host in hosts), whole_job) if depth >= 0 else None

    def caps(self) -> Iterator[tuple[str, Cap]]:
        for level, most in self._spec.topology.max_hosts_per.items() if self._spec.topology else ():
            if level != names.HOST_LEVEL:
                yield from (
                    (key, Cap(level, self._depths[level], key, most, needs_label=False)) for key in self._keys
                )
        for asked, planned in self._parts:
            placed = {(self._keys[w.host], w.replica) for w in planned.workers if w.host is not None}
            for depth in self._spread_depths(asked, planned):
                yield from ((key, Cap(("spread", asked.name), depth, replica)) for key, replica in placed)
            for pool in self._spec.pools:
                if pool.exclusive and any(each.pool == pool.name for each in self._plan.components):
                    cap = Cap(("pool", pool.name), self._depths[pool.exclusive], planned.pool == pool.name)
                    yield from ((key, cap) for key, _ in placed)

    def _spread_depths(self, asked: Component, planned: PlannedComponent) -> list[int]:
        if asked.spread is None:
            return []
        depths = [self._depths[asked.spread.required]] if asked.spread.required else []
        if asked.spread.preferred and self._rigour != "required":
            depth = self._depths[asked.spread.preferred]
            hosts = [(self._plan.hosts[w.host], w.replica) for w in planned.workers if w.host is not None]
            pairs = {((*host.domains, host.node)[depth], replica) for host, replica in hosts}
            domains = {domain for domain, _ in pairs}
            if None not in domains and len(domains) == len(pairs):
                depths.append(depth)
        return depths

    def selectors(self) -> Iterator[tuple[str, Selector]]:
        for asked, planned in self._parts:
            if asked.node_selector:
                hosts = {worker.host for worker in planned.workers if worker.host is not None}
                yield from ((self._keys[host], asked.node_selector) for host in hosts)


def _constrained_hosts(
    asked: Component, planned: PlannedComponent, plan: Plan
) -> Iterator[tuple[set[int], Levels | None]]:
    """The hosts of each replica, segment and pair of peers, with what was asked for it."""
    hosts = [worker.host or 0 for worker in planned.workers]
    runs: list[tuple[int, Levels | None]] = [(asked.workers, asked.topology)]
    for size, levels in [*runs, *((segment.size, segment) for segment in asked.segments)]:
        yield from ((set(hosts[first : first + size]), levels) for first in range(0, len(hosts), size))
    if asked.near:
        target = next(each for each in plan.components if each.name == asked.near.component)
        pairs = {
            (host, target.workers[peer].host or 0)
            for host, worker in zip(hosts, planned.workers, strict=True)
            for peer in worker.peers
        }
        yield from ((set(pair), asked.near) for pair in sorted(pairs))
