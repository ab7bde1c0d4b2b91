"""Counts what hosts have free and what workers ask for, in whole numbers of the resources that a job uses.

Two limits are modelled as resources too. Each host has `maxWorkersPerHost` of the resource "workers". It
also has one of the resource "pool" for each pool with `gpusPerHost`, as it can be only one host of it.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.inputs.bulk import LARGEST, Numbers, as_amounts
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import (
    STEPS,
    gpus_filled,
    gpus_reserved,
    in_steps,
    pool_usages,
    worker_count,
)
from rlplacement.topology.inventory import Host

# One amount for each of `FreeResources.resources`.
Demand = tuple[int, ...]


class Resource(NamedTuple):
    kind: Literal["gpu", "cpu", "memory", "custom", "workers", "pool"]
    # The name of the custom resource or of the pool.
    name: str = ""

    def asked_by(self, component: Component) -> int:
        """Returns what one worker asks for. GPUs give 0: workers may share them, so they count by bundle."""
        asks = component.resources
        if self.kind == "cpu":
            return in_steps(asks.cpu)
        if self.kind == "memory":
            return asks.memory
        if self.kind == "custom":
            return in_steps(asks.custom.get(self.name, 0))
        return int(self.kind == "workers")


GPU = Resource("gpu")


def resources_of(spec: PlacementSpec) -> list[Resource]:
    """The first is the job's main resource, by which domains are compared: GPUs, if the job has any."""
    customs = sorted({name for each in spec.components for name in each.resources.custom})
    plain = [Resource("cpu"), Resource("memory"), *(Resource("custom", name) for name in customs)]
    resources = [GPU] if any(each.resources.gpu for each in spec.components) else []
    resources += [each for each in plain if any(map(each.asked_by, spec.components))]
    resources += [Resource("workers")] if spec.max_workers_per_host else []
    return resources + [Resource("pool", pool.name) for pool in spec.pools if pool.gpus_per_host]


def free_on(hosts: Sequence[Host], resource: Resource, spec: PlacementSpec) -> Numbers:
    if resource.kind in ("workers", "pool"):
        return np.full(len(hosts), (spec.max_workers_per_host or 0) if resource.kind == "workers" else 1)
    if resource == GPU:
        return as_amounts([host.gpus for host in hosts]).clip(0)
    if resource.kind == "memory":
        return as_amounts([host.memory for host in hosts]).clip(0)
    name = resource.name
    amounts = [host.custom.get(name, 0) for host in hosts] if name else [host.cpu for host in hosts]
    # The margin keeps 0.3 from becoming 2,999 steps.
    steps = np.maximum(np.array(amounts, float) * STEPS + 1e-4, 0)
    return steps.astype(np.int64) if steps.max(initial=0) < LARGEST else as_amounts(list(map(int, steps)))


def free_in(tree: DomainTree, resource: Resource, spec: PlacementSpec) -> Numbers:
    """Like `free_on` for all the hosts of a tree, which keeps the result. The caller must not change it."""
    key = resource, resource.kind == "workers" and spec.max_workers_per_host
    if key not in tree.free:
        tree.free[key] = free_on(tree.hosts, resource, spec)
    is_vast = any(resource.asked_by(each) * worker_count(each) >= 2**56 for each in spec.components)
    return tree.free[key].astype(object) if is_vast else tree.free[key]


def total_need(spec: PlacementSpec, resource: Resource) -> int:
    """Returns the least that the whole job takes, with each `perHostOf` component on one host."""
    if resource != GPU:
        return sum(resource.asked_by(each) * worker_count(each) for each in spec.components)
    if spec.strategy == "RayDefault":
        return math.ceil(round(sum(worker_count(each) * each.resources.gpu for each in spec.components), 4))
    per_host = (each for each in spec.components if each.per_host_of)
    return gpus_reserved(pool_usages(spec).values()) + sum(map(gpus_filled, per_host))


class FreeResources:
    def __init__(self, spec: PlacementSpec, tree: DomainTree) -> None:
        self.resources = resources_of(spec)
        # `arrays[resource][host]` is what a host has free.
        self.arrays = [free_in(tree, each, spec) for each in self.resources]
        # For each depth, what each of its domains has of the main resource.
        self.main = [tree.sums_at(depth, self.arrays[0]) for depth in range(tree.host_depth + 1)]
        self.main_by_domain = np.concatenate([self.main[-1], *self.main[:-1]])

    def per_host_demand(self, component: Component) -> Demand:
        """Returns what a `perHostOf` component takes on each of its hosts."""
        return tuple(
            gpus_filled(component) if each == GPU else each.asked_by(component) * component.workers
            for each in self.resources
        )
