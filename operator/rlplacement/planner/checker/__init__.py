"""Verifies a plan against its spec and its hosts.

The checker shares no logic with the search, so that one mistake cannot be made in both. It runs on every
plan before anything is reserved, so each check is linear and works on whole columns where it can.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import cast

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker import bundles, constraints, groups, hosts, peers, pools, structure
from rlplacement.planner.checker.columns import Columns, columns_of
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host, Inventory

__all__ = ["misplaced_groups", "violations"]

_MOST_PER_CHECK = 20


def violations(
    spec: PlacementSpec, inventory: Inventory, plan: Plan, previous: Previous | None = None
) -> list[str]:
    """Returns one sentence for each way in which the plan is invalid, and at most 20 for each check.

    Bundles kept from `previous` keep their GPU numbers, even if their host now has fewer free.
    """
    components = columns_of(spec, plan)
    known = {host.name: host for host in inventory.hosts}
    # A host that is listed twice is found only the first time.
    found = [known.pop(host.name, None) for host in plan.hosts]
    numbers = previous.replicas if previous else {}
    # The other checks index into the plan's lists, so its structure must be sound first.
    unsound = structure.problems(spec, inventory.levels, plan, found, components, numbers)
    if problems := list(islice(unsound, _MOST_PER_CHECK)):
        return problems
    used = cast("list[Host]", found)
    checks = [hosts.problems(spec, used, components)]
    if spec.strategy == "RayDefault":
        checks.append(hosts.unreserved_problems(used, components))
    else:
        checks += [
            (each.message for each in constraints.required_violations(spec, plan, plan.hosts, components)),
            peers.problems(components),
            pools.problems(spec, plan, components),
            bundles.problems(plan, components),
            hosts.capacity_problems(plan, used, previous),
            groups.problems(spec.layout, plan, components, replanned=previous is not None),
        ]
    return [problem for check in checks for problem in islice(check, _MOST_PER_CHECK)]


def misplaced_groups(spec: PlacementSpec, hosts: Mapping[str, Host], plan: Plan) -> dict[str, str]:
    """Returns the keys of the groups that break a required constraint or a selector, each with the reason.

    `spec` is the one that the plan was made for. `hosts` says where each of the plan's hosts is now;
    one that is absent is lost and constrains nothing. Of the groups that a constraint binds together,
    those that have moved are blamed, or all of them if none has.
    """
    if spec.strategy == "RayDefault":
        return {}
    now = [hosts.get(host.name) for host in plan.hosts]
    components = columns_of(spec, plan)
    blamed = dict(_moved_to_unselected_nodes(plan, now, components))
    for violation in constraints.required_violations(spec, plan, now, components):
        for group in sorted(_groups_to_blame(violation)):
            blamed.setdefault(plan.groups[group].key, violation.message)
    return blamed


def _moved_to_unselected_nodes(
    plan: Plan, now: Sequence[Host | None], components: Mapping[str, Columns]
) -> Iterator[tuple[str, str]]:
    """As with a pod, a selector holds when a node is chosen, and a later change of labels evicts nothing.

    Every Kubernetes node has some labels, so those of a host with none are unknown.
    """
    moved = {
        at: host for at, host in enumerate(now) if host and host.labels and host.node != plan.hosts[at].node
    }
    for component in components.values():
        if moved and (selector := component.spec.node_selector):
            unselected = {at: host for at, host in moved.items() if not selector.matches(host.labels)}
            for at, group in zip(component.hosts.tolist(), component.groups.tolist(), strict=True):
                if host := unselected.get(at):
                    reason = f"node {host.node} does not match the nodeSelector of {component.name}"
                    yield plan.groups[group].key, reason


def _groups_to_blame(violation: constraints.Violation) -> set[int]:
    level, places = violation.level, set[tuple[int, int]]()
    for component, positions in violation.workers:
        places.update(
            zip(component.hosts[positions].tolist(), component.groups[positions].tolist(), strict=True)
        )
    bound = {(host, group) for host, group in places if level.domain[host] != constraints.LOST}
    return {group for host, group in bound if level.moved[host]} or {group for _, group in bound}
