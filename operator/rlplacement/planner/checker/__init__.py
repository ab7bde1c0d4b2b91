"""Judges a plan against its spec and its hosts.

It shares no logic with the search, so that one mistake cannot be made in both. It runs on every plan
before anything is reserved, so each check is linear and works on whole columns where it can.
"""

from collections.abc import Mapping
from itertools import islice

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker import bundles, constraints, groups, hosts, peers, pools, roster
from rlplacement.planner.checker.columns import Part, parts_of
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host, Inventory

__all__ = ["misplaced_groups", "violations"]

_MOST_PER_CHECK = 20


def violations(
    spec: PlacementSpec, inventory: Inventory, plan: Plan, previous: Previous | None = None
) -> list[str]:
    """One sentence for each way in which the plan is invalid, up to 20 of a kind.

    Bundles kept from `previous` keep their GPU numbers, even if their host now has fewer free.
    """
    parts = parts_of(spec, plan)
    known = {host.name: host for host in inventory.hosts}
    # The other checks follow the plan's positions, so those must be sound first.
    if faults := list(islice(roster.faults(spec, inventory.levels, known, plan, parts), _MOST_PER_CHECK)):
        return faults
    used = [known[host.name] for host in plan.hosts]
    checks = [hosts.faults(spec, used, parts)]
    if spec.strategy == "RayDefault":
        checks.append(hosts.unreserved_faults(used, parts))
    else:
        checks += [
            (breach.message for breach in constraints.breaches(spec, plan, used, parts)),
            peers.faults(parts),
            pools.faults(spec, plan, parts),
            bundles.faults(plan, parts),
            hosts.capacity_faults(plan, used, previous),
            groups.faults(spec.layout, plan, parts, replanned=previous is not None),
        ]
    return [fault for check in checks for fault in islice(check, _MOST_PER_CHECK)]


def misplaced_groups(spec: PlacementSpec, hosts: Mapping[str, Host], plan: Plan) -> dict[str, str]:
    """The keys of the groups that break a required topology constraint, each with the reason.

    `spec` is the one that the plan was made for. `hosts` says where each of the plan's hosts is now;
    one that is absent is lost and constrains nothing. Of the groups that a constraint binds together,
    those that have moved are blamed, or all of them if none has.
    """
    if spec.strategy == "RayDefault":
        return {}
    now = [hosts.get(host.name) for host in plan.hosts]
    blamed: dict[str, str] = {}
    for breach in constraints.breaches(spec, plan, now, parts_of(spec, plan)):
        for group in sorted(_groups_to_blame(breach)):
            blamed.setdefault(plan.groups[group].key, breach.message)
    return blamed


def _groups_to_blame(breach: constraints.Breach) -> set[int]:
    def groups_of(part: Part, positions: list[int]) -> set[int]:
        return {part.groups[position] for position in positions}

    moved: set[int] = set()
    bound: set[int] = set()
    for part, positions in breach.workers:
        present = [each for each in positions if breach.level.domain[part.hosts[each]] is not None]
        bound |= groups_of(part, present)
        moved |= groups_of(part, [each for each in present if part.hosts[each] in breach.level.moved])
    return moved or bound
