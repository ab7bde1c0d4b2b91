"""Ties a new plan and its spares to Ray nodes, and works out which groups Ray must create. It is pure."""

from dataclasses import dataclass, replace

from rlplacement.api.plan import Group, Plan
from rlplacement.api.record import Move, Reservation, Spare
from rlplacement.api.replicas import count_replicas
from rlplacement.controller.health import Health, with_domain_labels
from rlplacement.controller.observed import ObservedPlacement
from rlplacement.controller.status import ReadyCondition
from rlplacement.planner.replicas.shortfall import shortfall_of
from rlplacement.planner.replicas.spares import choose_spares
from rlplacement.reservation.groups import group_names, spare_key
from rlplacement.topology.inventory import Inventory


@dataclass(frozen=True)
class Proposal:
    reservation: Reservation
    # The keys of the groups to create, all or none.
    create: frozenset[str]
    # This plan is in force again if those groups are rolled back.
    fallback: Reservation | None
    # A repair that cannot mend everything leaves these groups as they are.
    still_broken: frozenset[str] = frozenset()

    @property
    def is_enough(self) -> bool:
        replicas = count_replicas(self.reservation.spec, self.reservation.plan)
        return not self.still_broken and all(each.placed >= each.needed for each in replicas)

    @property
    def lacks(self) -> tuple[int, ...]:
        """Of two proposals, the one with the lower value gives the job more of what it wants."""
        return len(self.still_broken), *shortfall_of(self.reservation).size

    @property
    def nodes_of_new_groups(self) -> set[str]:
        plan = self.reservation.plan
        new = (group for group in plan.groups if group.key in self.create)
        spares = (each.host.node for each in self.reservation.spares if spare_key(each) in self.create)
        return {*spares, *(plan.hosts[each.host].node for group in new for each in group.bundles)}

    def changed_groups(self, old: Reservation) -> set[str]:
        """The keys of the groups that are added, rebuilt or removed. Those of spares are left out."""
        before, after = ({group.key for group in each.plan.groups} for each in (old, self.reservation))
        return (before ^ after) | (after & self.create)

    def ended_groups(self, health: Health) -> set[str]:
        """The keys of the healthy groups that are rebuilt or removed, and whose actors therefore end."""
        healthy = {group.key for group in health.reservation.plan.groups} - health.broken.keys()
        return healthy & self.changed_groups(health.reservation)


@dataclass(frozen=True)
class NoProposal:
    # This is None if the stored plan only has to be corrected before the next attempt.
    refusal: ReadyCondition | None
    # The plan that stays in force. One that drivers have never seen does not.
    in_force: Reservation | None
    # If this is set, these are the moves that are due, which drivers must be given time for.
    due: tuple[Move, ...] | None = None


def proposal_for(
    observed: ObservedPlacement,
    unpinned: Reservation,
    inventory: Inventory,
    health: Health | None,
    broken: frozenset[str],
) -> Proposal:
    """The `broken` groups are created again, unless the plan leaves them on hosts that are lost."""
    live, uid, new = observed.view.hosts, observed.placement.uid, unpinned.plan
    old = health.reservation if health else None
    pins = dict(zip((host.name for host in old.plan.hosts), old.pins, strict=True)) if old else {}
    usable = {host.name for host in inventory.hosts}
    pins |= {host.name: host.pin for host in live.all if host.name in usable}
    lost = {position for position, host in enumerate(new.hosts) if host.name not in usable}
    still_broken = frozenset(
        group.key
        for group in (new.groups if lost else ())
        if any(each.host in lost for each in group.bundles)
    )
    old_spares = {each.host.name: each for each in (old.spares if old else ())}
    spares = tuple(
        old_spares.get(host.name) or Spare(host, pins[host.name], resources)
        for host, resources in choose_spares(unpinned.spec, new, inventory, old_spares)
    )
    reservation = replace(unpinned, pins=tuple(pins[host.name] for host in new.hosts), spares=spares)
    kept = _names_of_unchanged_groups(health, new, uid, still_broken) if health else {}
    reservation = with_domain_labels(
        with_group_names(reservation, kept, uid), live.all, observed.settings.levels
    )
    create = {group.key for group in new.groups} - (kept.keys() - broken) - still_broken
    create |= {spare_key(each) for each in spares if each.host.name not in old_spares}
    # These two are cached, so working them out here spares the leader that.
    _ = reservation.encoded_plan, reservation.summary
    return Proposal(reservation, frozenset(create), None, still_broken)


def _names_of_unchanged_groups(
    health: Health, new: Plan, uid: str, still_broken: frozenset[str]
) -> dict[str, str]:
    """By key, the names in Ray of the groups that the new plan leaves exactly as they are."""
    old, old_names = health.reservation.plan, group_names(uid, health.reservation)
    rebuilt = health.broken.keys() - still_broken
    staying = {group.key: _content(group, old) for group in old.groups if group.key not in rebuilt}
    return {
        group.key: old_names[group.key]
        for group in new.groups
        if staying.get(group.key) == _content(group, new)
    }


def rebuilds_a_group(old: Plan, new: Plan) -> bool:
    before = {group.key: _content(group, old) for group in old.groups}
    return any(before[group.key] != _content(group, new) for group in new.groups if group.key in before)


def _content(group: Group, of: Plan) -> list[tuple[object, ...]]:
    return [
        (of.hosts[each.host].name, len(each.gpus), each.cpu, each.memory, each.custom)
        for each in group.bundles
    ]


def with_group_names(reservation: Reservation, actual: dict[str, str], uid: str) -> Reservation:
    """Records the names that differ from those which the reservation's pins would give."""
    derived = group_names(uid, reservation)
    return replace(
        reservation, inherited_names={key: name for key, name in actual.items() if name != derived[key]}
    )
