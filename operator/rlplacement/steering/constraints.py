"""Turns `replica-within` and the stored plans into constraints on the nodes that pods may get.

Bundles stay with their slots, so a plan's constraints on workers become constraints on slots.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from rlplacement.api import names
from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.record import Reservation
from rlplacement.api.selector import Selector
from rlplacement.api.spec import Component, Levels, PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner.pods.constraints import DomainLimit, PodConstraints, SameDomain, constrained_hosts
from rlplacement.steering.observed import Observed, PodInSlot
from rlplacement.topology.objects import Pod

# How much of a stored plan's quality to keep. "job" keeps everything as close together as it was planned,
# "parts" does so for replicas and segments but not for the job as a whole, and "required" keeps no more
# than the spec requires.
Strictness = Literal["job", "parts", "required"]
STRICTEST_FIRST: tuple[Strictness, ...] = ("job", "parts", "required")


def replica_constraints(observed: Observed, members: Iterable[PodInSlot]) -> list[SameDomain]:
    """Keeps each KubeRay replica in one domain, such as a rack, of its pods' `replica-within` level."""
    return [
        SameDomain(observed.depths[pod.replica_within], slots.union(nodes_of_escaped_pods(observed, pod)))
        for slots, pod in slots_by_replica(observed, members)
        if pod.replica_within in observed.depths
    ]


def nodes_of_escaped_pods(observed: Observed, pod: Pod) -> dict[str, str]:
    """By UID, the nodes of those pods of its replica that were never gated. The rest must join them."""
    others = observed.pods_by_replica.get(pod.replica_name, ())
    return {
        other.uid: other.node for other in others if other.node and other.uid not in observed.table.by_pod
    }


def slots_by_replica(observed: Observed, members: Iterable[PodInSlot]) -> list[tuple[frozenset[str], Pod]]:
    """The slot ids of each replica that has a pod, with one of its pods."""
    pods = {
        slot.replica_id: pod for slot in observed.table.slots.values() if (pod := observed.occupant(slot))
    }
    ids = {key: {slot.id for slot in slots} for key, slots in observed.table.replicas.items()}
    for slot, pod in members:
        pods[slot.replica_id] = pod
        ids.setdefault(slot.replica_id, set()).add(slot.id)
    return [(frozenset(ids[key]), pod) for key, pod in pods.items()]


def host_keys(observed: Observed, reservation: Reservation) -> list[str]:
    """For each of the plan's hosts, its slot's id. A host without a slot gets a key that no slot can have."""
    slots = observed.table.by_label
    return [
        slots[value].id if label == names.SLOT_ID and value in slots else f"{label}={value}"
        for label, value in reservation.pins
    ]


def nodes_of_unsteered_hosts(observed: Observed) -> dict[str, str]:
    """The node of each planned host that is not steered, by its key from `host_keys`."""
    return {
        key: host.node
        for reservation in observed.reservations
        for key, host in zip(host_keys(observed, reservation), reservation.plan.hosts, strict=True)
        if key not in observed.table.slots and not key.startswith(f"{names.SLOT_ID}=")
    }


def constraints_of_plans(
    observed: Observed, strictness: Strictness, more: Iterable[SameDomain] = ()
) -> PodConstraints:
    # Where no node is labelled, a plan's racks are KubeRay's replicas, and those go wherever their pods go.
    labelled = (
        depth
        for depth, level in enumerate(observed.levels)
        if any(level.key_on(node["metadata"].get("labels") or {}) for node in observed.nodes.values())
    )
    deepest_label = max(labelled, default=-1)
    same_domain: list[SameDomain] = []
    limits: dict[str, set[DomainLimit]] = defaultdict(set)
    selectors: dict[str, list[Selector]] = defaultdict(list)
    for number, reservation in enumerate(observed.reservations):
        if reservation.plan.levels != observed.level_names:
            continue
        keys = host_keys(observed, reservation)
        if reservation.spec.strategy != "RayDefault":
            reader = _PlanReader(reservation, keys, strictness)
            same_domain += [each for each in reader.same_domain() if each.depth <= deepest_label]
            for key, limit in reader.limits():
                if limit.depth <= deepest_label or limit.depth == len(observed.levels):
                    limits[key].add(limit._replace(rule=(number, limit.rule)))
        for key, selector in _selectors_by_host(reservation.spec, reservation.plan, keys):
            selectors[key].append(selector)
    return PodConstraints([*same_domain, *more], dict(limits), dict(selectors))


def latest_selectors(observed: Observed, members: Sequence[PodInSlot]) -> dict[str, list[Selector]]:
    """By slot id, the node selectors in the latest specs, whether or not those are in force yet.

    A spare pod is there to replace another of its worker group, so it gets the selectors of all of those.
    """
    slots = observed.table.slots
    by_slot: dict[str, list[Selector]] = defaultdict(list)
    by_group: dict[str, list[Selector]] = defaultdict(list)
    for placement in observed.placements.values():
        if reservation := placement.reservation:
            spec = placement.spec if isinstance(placement.spec, PlacementSpec) else reservation.spec
            for key, selector in _selectors_by_host(spec, reservation.plan, host_keys(observed, reservation)):
                by_slot[key].append(selector)
                if key in slots and selector not in by_group[slots[key].group]:
                    by_group[slots[key].group].append(selector)
    return {
        slot.id: by_slot[slot.id] if observed.has_bundles(slot) else by_group[slot.group]
        for slot, _ in members
    }


def hosts_of_gpu_replicas(observed: Observed) -> Iterable[list[str]]:
    """For each planned replica that has GPUs, the keys of its hosts."""
    found: dict[tuple[int, str, int], list[str]] = defaultdict(list)
    for number, reservation in enumerate(observed.reservations):
        keys = host_keys(observed, reservation)
        for component in (each for each in reservation.plan.components if each.resources.gpu):
            for host, replica in _replicas_on_hosts(component):
                found[number, component.name, replica].append(keys[host])
    return found.values()


def _selectors_by_host(
    spec: PlacementSpec, plan: Plan, keys: Sequence[str]
) -> Iterator[tuple[str, Selector]]:
    selectors = {component.name: component.node_selector for component in spec.components}
    for component in plan.components:
        if selector := selectors.get(component.name):
            yield from (
                (keys[host], selector) for host in {host for host, _ in _replicas_on_hosts(component)}
            )


def _replicas_on_hosts(component: PlannedComponent) -> set[tuple[int, int]]:
    """Pairs each host's position with the number of each replica that has a worker there."""
    pairs = set(zip(*(component.rows.column(each).cells() for each in ("host", "replica")), strict=True))
    return {(host, replica) for host, replica in pairs if host is not None}


class _PlanReader:
    """Turns one stored plan into constraints on the keys of its hosts."""

    def __init__(self, reservation: Reservation, keys: Sequence[str], strictness: Strictness) -> None:
        self._spec, self._plan, self._keys = reservation.spec, reservation.plan, keys
        self._strictness = strictness
        self._depths = {name: depth for depth, name in enumerate((*self._plan.levels, names.HOST_LEVEL))}
        self._components = list(zip(self._spec.components, self._plan.components, strict=True))

    def same_domain(self) -> list[SameDomain]:
        found = [self._keep_together(range(len(self._keys)), self._spec.topology, whole_job=True)]
        for asked, planned in self._components:
            found += [self._keep_together(*each) for each in constrained_hosts(asked, planned, self._plan)]
        return [each for each in found if each]

    def _keep_together(
        self, hosts: Iterable[int], levels: Levels | None, *, whole_job: bool = False
    ) -> SameDomain | None:
        members = [self._plan.hosts[host] for host in hosts]
        if len(members) < 2:
            return None
        depth = self._depths[levels.required] if levels and levels.required else -1
        if self._strictness == "job" or (self._strictness == "parts" and not whole_job):
            shared = (
                each
                for each in range(len(self._plan.levels))
                if len({closest_domain(host.name, host.domains, each) for host in members}) == 1
            )
            depth = max([depth, *shared])
        return (
            SameDomain(depth, frozenset(self._keys[host] for host in hosts), whole_job)
            if depth >= 0
            else None
        )

    def limits(self) -> Iterator[tuple[str, DomainLimit]]:
        for level, most in self._spec.topology.max_hosts_per.items() if self._spec.topology else ():
            for key in self._keys if level != names.HOST_LEVEL else ():
                yield key, DomainLimit(level, self._depths[level], key, most, needs_label=False)
        for asked, planned in self._components:
            placed = [(self._keys[host], replica) for host, replica in sorted(_replicas_on_hosts(planned))]
            for depth in self._spread_depths(asked, planned):
                yield from (
                    (key, DomainLimit(("spread", asked.name), depth, replica)) for key, replica in placed
                )
            for pool in self._spec.pools:
                if pool.exclusive and any(each.pool == pool.name for each in self._plan.components):
                    limit = DomainLimit(
                        ("pool", pool.name), self._depths[pool.exclusive], planned.pool == pool.name
                    )
                    yield from ((key, limit) for key, _ in placed)

    def _spread_depths(self, asked: Component, planned: PlannedComponent) -> list[int]:
        """A preferred spread is kept only if the plan achieved it."""
        if asked.spread is None:
            return []
        depths = [self._depths[asked.spread.required]] if asked.spread.required else []
        if asked.spread.preferred and self._strictness != "required":
            depth = self._depths[asked.spread.preferred]
            hosts = [(self._plan.hosts[host], replica) for host, replica in _replicas_on_hosts(planned)]
            pairs = {((*host.domains, host.node)[depth], replica) for host, replica in hosts}
            domains = {domain for domain, _ in pairs}
            if None not in domains and len(domains) == len(pairs):
                depths.append(depth)
        return depths
