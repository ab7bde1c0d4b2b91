"""Finds a reservation's missing, broken or misplaced groups, and updates its hosts to the live ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.ranges import format_ranges
from rlplacement.api.record import Pin, Reservation, groups_on, hosts_by_group
from rlplacement.api.replicas import ReplicaCount, broken_replicas, count_replicas
from rlplacement.api.spelling import some
from rlplacement.planner import validate
from rlplacement.planner.checker import misplaced_groups
from rlplacement.planner.inputs.pools import final_targets
from rlplacement.planner.replicas.shortfall import Shortfall, shortfall_of
from rlplacement.reservation.groups import group_names, spare_name
from rlplacement.reservation.script import is_placeholder
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import PARENT_KEYS, Level, domain_labels, domains_of, once_for_each_rack
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.ray_state import RayGroup

_MOST_LISTED = 12
_MISSING = "it is not in Ray"


@dataclass(frozen=True)
class Health:
    # This has the hosts as they are now, since Ray may have healed a group onto another pod or node.
    reservation: Reservation
    # What is wrong with each broken group, by its key. RayDefault has no groups, and uses component names.
    broken: Mapping[str, str]
    # The broken groups that Ray does not hold, and so will never heal.
    missing: frozenset[str]
    # These are positions among the plan's hosts.
    lost_hosts: frozenset[int]
    # Whether Ray holds groups of this placement that the reservation does not have.
    has_other_groups: bool

    @property
    def holds_nothing(self) -> bool:
        return 0 < len(self.missing) == len(self.reservation.plan.groups)

    @cached_property
    def replicas(self) -> list[ReplicaCount]:
        return count_replicas(self.reservation.spec, self.reservation.plan, self.broken)

    @cached_property
    def is_enough(self) -> bool:
        """Whether the job has all that it needs to be Ready, which leaves out surplus replicas and spares."""
        if any(each.placed < each.needed for each in self.replicas):
            return False
        if not self.broken:
            return True
        plan, targets = self.reservation.plan, final_targets(self.reservation.spec)
        with_surplus = {each.component for each in self.replicas if each.needed < each.wanted}
        others = (each for each in plan.components if targets.get(each.name, each.name) not in with_surplus)
        return bool(with_surplus) and not any(broken_replicas(plan, each, self.broken) for each in others)

    @property
    def has_room_at_hand(self) -> bool:
        """Whether a repair could use spares or surplus replicas, so that there is no reason to wait."""
        has_surplus = any(each.placed > each.needed for each in self.replicas)
        return self.is_enough or has_surplus or bool(self.reservation.spares)

    @cached_property
    def shortfall(self) -> Shortfall:
        return shortfall_of(self.reservation)

    @cached_property
    def damage(self) -> str:
        """Which ranks are affected, for the Degraded condition."""
        if self.holds_nothing:
            return "Ray holds none of the groups"
        plan = self.reservation.plan
        ranks: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        hit = groups_on(plan, self.lost_hosts)
        for component in plan.components:
            columns = (component.rows.column(field).cells() for field in ("replica", "rank", "host", "group"))
            for replica, rank, host, group in zip(*columns, strict=True):
                key = component.name if group is None else plan.groups[group].key
                if key in self.broken and (host in self.lost_hosts or (group is not None and key not in hit)):
                    ranks[key, component.name, replica].append(rank)
        return some(
            [
                f"{name} replica {replica} ranks {format_ranges(found)} (group {key}: {self.broken[key]})"
                for (key, name, replica), found in ranks.items()
            ],
            _MOST_LISTED,
            "; ",
        )


def assess_health(
    uid: str,
    reservation: Reservation,
    groups: Sequence[RayGroup],
    hosts: Sequence[LiveHost],
    installed_levels: Sequence[Level],
) -> Health:
    plan, levels = reservation.plan, tuple(level.name for level in installed_levels)
    by_name = {group.name: group for group in groups}
    in_ray = {key: by_name.pop(name, None) for key, name in group_names(uid, reservation).items()}
    planned = hosts_by_group(plan)
    located = _locate_hosts(reservation.pins, planned, in_ray, hosts)

    node_ids = {position: host.ray.id for position, host in located.items()}
    problems = {key: _why_broken(own, in_ray[key], node_ids, plan) for key, own in planned.items()}
    broken = {key: problem for key, problem in problems.items() if problem}
    missing = frozenset(key for key, problem in broken.items() if problem == _MISSING)
    lost = frozenset(range(len(plan.hosts))).difference(located)
    for component in plan.components if lost and not plan.groups else ():
        if not lost.isdisjoint(component.rows.column("host").numbers):
            broken[component.name] = "a host is lost"

    # The check blames the groups whose hosts have changed nodes or domains, so it needs the old ones.
    renamed = _with_current_hosts(plan, located, levels, keep_places=plan.levels == levels)
    misplaced = _misplaced_groups(reservation, renamed, located)
    if misplaced and (as_planned := _without_parent_labels(plan, located, installed_levels)):
        located, misplaced = as_planned, _misplaced_groups(reservation, renamed, as_planned)
    current = renamed if misplaced else _with_current_hosts(plan, located, levels, keep_places=False)
    if current is not plan:
        reservation = replace(reservation, plan=current)
    if reservation.spares:
        reservation = _with_live_spares(reservation, uid, by_name, hosts)
    return Health(
        reservation=with_domain_labels(reservation, hosts, installed_levels),
        broken=misplaced | broken,
        missing=missing,
        lost_hosts=lost,
        has_other_groups=any(
            group.owner == uid and not is_placeholder(group.name) for group in by_name.values()
        ),
    )


def _with_live_spares(
    reservation: Reservation, uid: str, groups: dict[str, RayGroup], hosts: Sequence[LiveHost]
) -> Reservation:
    """Leaves out the spares that are lost or take no new work. Every spare's group leaves `groups`."""
    usable = {host.ray.id: host for host in hosts if not host.unusable_because}
    spares = []
    for spare in reservation.spares:
        group = groups.pop(spare_name(uid, spare), None)
        if group and group.state == "CREATED" and (host := usable.get(next(iter(group.nodes), ""))):
            spares.append(spare._replace(host=PlannedHost(host.name, host.node, host.domains)))
    return reservation if tuple(spares) == reservation.spares else replace(reservation, spares=tuple(spares))


def with_domain_labels(
    reservation: Reservation, hosts: Sequence[LiveHost], levels: Sequence[Level]
) -> Reservation:
    """Records the labels by which the plan's nodes were chosen. A lost host keeps its last ones."""
    selectors = filter(None, (each.node_selector for each in reservation.spec.components))
    keys = sorted({key for each in selectors for key in each.required_keys})
    live = once_for_each_rack(domain_labels, {host.node: host.labels for host in hosts}, levels)
    for host in hosts if keys else ():
        live[host.node] = live[host.node] | {key: host.labels[key] for key in keys if key in host.labels}
    nodes = dict.fromkeys(host.node for host in reservation.plan.hosts)
    labels = {node: found for node in nodes if (found := live.get(node) or reservation.node_labels.get(node))}
    return reservation if labels == reservation.node_labels else replace(reservation, node_labels=labels)


def _locate_hosts(
    pins: Sequence[Pin],
    planned: Mapping[str, Sequence[int]],
    in_ray: Mapping[str, RayGroup | None],
    hosts: Sequence[LiveHost],
) -> dict[int, LiveHost]:
    """Finds the live host behind each planned one: where its bundles are, or else what its pin selects."""
    unclaimed = {host.ray.id: host for host in hosts}
    pairs = (zip(own, found.nodes, strict=False) for key, own in planned.items() if (found := in_ray[key]))
    votes = Counter(chain.from_iterable(pairs))
    located: dict[int, LiveHost] = {}
    for (position, node), _ in votes.most_common():
        if position not in located and node in unclaimed:
            located[position] = unclaimed.pop(node)
    selected = {
        (label, host.ray.labels.get(label)): node
        for node, host in unclaimed.items()
        for label in (names.SLOT_ID, names.HOST_ID, names.RAY_NODE_ID)
    }
    for position, pin in enumerate(pins):
        if position not in located and selected.get(pin) in unclaimed:
            located[position] = unclaimed.pop(selected[pin])
    return located


def _why_broken(
    hosts: Sequence[int], found: RayGroup | None, node_ids: Mapping[int, str], plan: Plan
) -> str | None:
    if found is None or (found.state in ("PENDING", "PREPARED") and not any(found.nodes)):
        return _MISSING
    if None in (nodes := tuple(map(node_ids.get, hosts))):
        lost = {plan.hosts[host].name for host in hosts if host not in node_ids}
        return f"lost {some(sorted(lost), _MOST_LISTED)}"
    if found.state != "CREATED":
        return "Ray is rescheduling it"
    return None if found.nodes == nodes else "its bundles are not on the planned hosts"


def _with_current_hosts(
    plan: Plan, located: Mapping[int, LiveHost], levels: tuple[str, ...], *, keep_places: bool
) -> Plan:
    taken = {host.name for host in located.values()}
    hosts = []
    for position, old in enumerate(plan.hosts):
        if live := located.get(position):
            place = old if keep_places else live
            new = live.name, place.node, place.domains
            hosts.append(old if new == old else PlannedHost(*new))
        else:
            name = f"{old.name}~{position}" if old.name in taken else old.name
            hosts.append(
                PlannedHost(name, old.node, old.domains if plan.levels == levels else (None,) * len(levels))
            )
    return (
        plan
        if (levels, tuple(hosts)) == (plan.levels, plan.hosts)
        else replace(plan, levels=levels, hosts=tuple(hosts))
    )


def _without_parent_labels(
    plan: Plan, located: Mapping[int, LiveHost], levels: Sequence[Level]
) -> dict[int, LiveHost] | None:
    """The hosts in the domains that they have without `PARENT_KEYS`, if the plan was made in those.

    Such a plan took superpod 1 of two fabrics for one block. Its groups have not moved, so they stay.
    """
    found, is_as_planned = dict(located), False
    for position, host in located.items():
        labels = {key: value for key, value in host.labels.items() if key not in PARENT_KEYS.values()}
        pairs = zip(domains_of(labels, levels), host.domains, strict=True)
        found[position] = replace(host, domains=tuple(without or live for without, live in pairs))
        is_as_planned |= host.domains != found[position].domains == plan.hosts[position].domains
    return found if is_as_planned else None


def _misplaced_groups(
    reservation: Reservation, plan: Plan, located: Mapping[int, LiveHost]
) -> dict[str, str]:
    try:
        validate(reservation.spec, plan.levels)
    except InvalidSpec:
        # The installation has lost a level that the spec names. Ready says so; no group is rebuilt for it.
        return {}
    hosts = {
        each.name: Host(each.name, each.node, each.domains, 0, 0, 0, labels=each.labels)
        for each in located.values()
    }
    return dict(misplaced_groups(reservation.spec, hosts, plan))
