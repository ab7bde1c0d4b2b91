"""Counts a plan's replicas against those that its spec needs and wants."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

from rlplacement.api.plan import Plan, PlannedComponent, PlannedWorker
from rlplacement.api.spec import Component, PlacementSpec


class ReplicaCount(NamedTuple):
    """The replicas of one component. A broken replica does not count as placed."""

    component: str
    placed: int
    needed: int
    wanted: int

    def __str__(self) -> str:
        return f"{self.component} has {self.placed} of {self.wanted} replicas"


def replicas_of(component: PlannedComponent) -> dict[int, Sequence[PlannedWorker]]:
    """The workers of each replica, by its number. The numbers rise, and may have gaps."""
    workers, size = component.workers, component.replica_size
    return {workers[first].replica: workers[first : first + size] for first in range(0, len(workers), size)}


def broken_replicas(plan: Plan, component: PlannedComponent, broken_keys: Collection[str]) -> set[int]:
    """The numbers of the replicas that have a worker in one of these groups."""
    if not broken_keys:
        return set()
    groups = {position for position, group in enumerate(plan.groups) if group.key in broken_keys}
    replicas, own = (component.rows.column(field).numbers for field in ("replica", "group"))
    return set(compress(replicas, map(groups.__contains__, own)))


def count_replicas(
    spec: PlacementSpec, plan: Plan | None, broken_keys: Collection[str] = ()
) -> list[ReplicaCount]:
    """`perHostOf` components are left out, because they follow their targets."""
    placed = {
        each.name: len(each.replica_numbers) - len(broken_replicas(plan, each, broken_keys))
        for each in (plan.components if plan else ())
        if plan
    }
    return [
        ReplicaCount(
            each.name, placed.get(each.name, 0), spec.needed_replicas(each), spec.wanted_replicas(each)
        )
        for each in spec.components
        if not each.per_host_of
    ]


def in_repair_order(spec: PlacementSpec) -> list[Component]:
    """The components that have replicas of their own: Train first, and otherwise as in the spec."""
    own = (each for each in spec.components if not each.per_host_of)
    return sorted(own, key=lambda each: each.effective_role != "Train")
