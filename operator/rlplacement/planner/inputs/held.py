"""Counts what some groups of the plan in force hold, with no object made for each of their bundles."""

from collections.abc import Callable, Collection
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlplacement.api.plan import Bundle, Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.inputs.bulk import as_amounts, as_array
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import in_steps
from rlplacement.planner.inputs.resources import free_in, resources_of
from rlplacement.topology.ray_resources import bundle_resources, total_by_host

# For each kind of resource that bundles hold, its field there, and how to count it given the resource's name.
_BUNDLE_FIELDS: dict[str, tuple[str, Callable[[Any, str], int]]] = {
    "gpu": ("gpus", lambda gpus, _: len(gpus)),
    "cpu": ("cpu", lambda cpu, _: in_steps(cpu)),
    "memory": ("memory", lambda memory, _: memory),
    "custom": ("custom", lambda custom, name: in_steps(dict(custom).get(name, 0))),
}


def held_on(names: Collection[str], plan: Plan, groups: Collection[int]) -> dict[str, dict[str, float]]:
    """What these groups hold on the hosts with these names, in Ray's terms."""
    (hosts, _), *others = plan.bundles.columns
    is_named = np.array([host.name in names for host in plan.hosts], bool)
    bundles = (
        Bundle(hosts[at], *((values or ())[numbers[at]] for numbers, values in others))
        for at in np.flatnonzero(is_named[hosts] & _is_in(groups, plan)).tolist()
    )
    return total_by_host((plan.hosts[each.host].name, bundle_resources(each)) for each in bundles)


def tree_beside(groups: Collection[int], plan: Plan, spec: PlacementSpec, tree: DomainTree) -> DomainTree:
    """A copy of the tree in which `free_in` gives what these groups leave, whatever the hosts say."""
    hosts = tree.numbers_of(plan.hosts)[plan.bundles.column("host").numbers]
    chosen, left = np.flatnonzero(_is_in(groups, plan) & (hosts >= 0)), copy(tree)
    left.free = {}
    for resource in (each for each in resources_of(spec) if each.kind in _BUNDLE_FIELDS):
        field, amount_of = _BUNDLE_FIELDS[resource.kind]
        numbers, values = plan.bundles.column(field)
        amounts = as_amounts([amount_of(each, resource.name) for each in values or ()])
        free = free_in(tree, resource, spec)
        free = free.astype(np.result_type(free, amounts))
        np.subtract.at(free, hosts.take(chosen), amounts.take(np.take(numbers, chosen)))
        left.free[resource, False] = free.clip(0)
    return left


def _is_in(groups: Collection[int], plan: Plan) -> NDArray[np.bool_]:
    """Says of each of the plan's bundles whether it is in one of these groups."""
    is_chosen = np.bincount(as_array(list(groups)), minlength=len(plan.groups)) > 0
    return is_chosen.repeat([len(group.bundles) for group in plan.groups])
