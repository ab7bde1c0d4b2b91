"""Ties a new plan and its spares to Ray nodes, and works out which groups Ray must create. It is pure."""

from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.record import Move, Reservation, Spare, by_group, groups_on, hosts_by_group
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
        hosts = {host for key, own in hosts_by_group(plan).items() if key in self.create for host in own}
        spares = (each.host.node for each in self.reservation.spares if spare_key(each) in self.create)
        return {*spares, *(plan.hosts[host].node for host in hosts)}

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
    for host in (each for each in live.all if each.name in usable):
        # Steering sends a replacement only to a slot that is pinned, so that pin outlasts the host's pod.
        if pins.get(host.name) != (names.SLOT_ID, host.ray.labels.get(names.SLOT_ID)):
            pins[host.name] = host.pin
    lost = {position for position, host in enumerate(new.hosts) if host.name not in usable}
    still_broken = frozenset(groups_on(new, lost))
    old_spares = {each.host.name: each for each in (old.spares if old else ())}
    spares = tuple(
        old_spares.get(host.name) or Spare(host, pins[host.name], resources)
        for host, resources in choose_spares(unpinned.spec, new, inventory, old_spares)
    )
    reservation = replace(unpinned, pins=tuple(pins[host.name] for host in new.hosts), spares=spares)
    kept = {}
    if health:
        # A group that stays exactly as it is keeps its name in Ray.
        rebuilt, old_names = health.broken.keys() - still_broken, group_names(uid, health.reservation)
        kept = {
            key: old_names[key]
            for key in unchanged_groups(health.reservation.plan, new)
            if key not in rebuilt
        }
    reservation = with_domain_labels(
        with_group_names(reservation, kept, uid), live.all, observed.settings.levels
    )
    create = {group.key for group in new.groups} - (kept.keys() - broken) - still_broken
    create |= {spare_key(each) for each in spares if each.host.name not in old_spares}
    # These two are cached, so working them out here spares the leader that.
    _ = reservation.encoded_plan, reservation.summary
    return Proposal(reservation, frozenset(create), None, still_broken)


def unchanged_groups(old: Plan, new: Plan) -> list[str]:
    """The keys of the groups that have the same bundles on the same hosts in both plans."""

    def contents(plan: Plan) -> dict[str, list[tuple[object, ...]]]:
        hosts, gpus, *rest = (each.cells() for each in plan.bundles.columns)
        name_of = [host.name for host in plan.hosts]
        return by_group(plan, zip(map(name_of.__getitem__, hosts), map(len, gpus), *rest, strict=True))

    before = contents(old)
    return [key for key, content in contents(new).items() if before.get(key) == content]


def with_group_names(reservation: Reservation, actual: dict[str, str], uid: str) -> Reservation:
    """Records the names that differ from those which the reservation's pins would give."""
    derived = group_names(uid, reservation)
    return replace(
        reservation, inherited_names={key: name for key, name in actual.items() if name != derived[key]}
    )
