"""Counts what hosts have free and what workers ask for, in whole numbers of the resources that a job uses.

Two limits are modelled as resources too. Each host has `maxWorkersPerHost` of the resource "workers". It
also has one of the resource "pool" for each pool with `gpusPerHost`, as it can be only one host of it.
"""

import math
from typing import Literal, NamedTuple

from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import STEPS, gpus_filled, in_steps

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


class FreeResources:
    def __init__(self, spec: PlacementSpec, tree: DomainTree) -> None:
        self._hosts, self._worker_cap = tree.hosts, spec.max_workers_per_host or 0
        customs = sorted({name for each in spec.components for name in each.resources.custom})
        plain = [Resource("cpu"), Resource("memory"), *(Resource("custom", name) for name in customs)]
        # The first is the job's main resource, by which domains are compared: GPUs, if the job has any.
        self.resources = [GPU] if any(each.resources.gpu for each in spec.components) else []
        self.resources += [each for each in plain if any(map(each.asked_by, spec.components))]
        self.resources += [Resource("workers")] if self._worker_cap else []
        self.resources += [Resource("pool", pool.name) for pool in spec.pools if pool.gpus_per_host]
        # `amounts[resource][host]` is what a host has free.
        self.amounts = [self._on_each_host(each) for each in self.resources]
        self.main = self.amounts[0]

    def _on_each_host(self, resource: Resource) -> list[int]:
        hosts = self._hosts
        if resource.kind in ("gpu", "memory"):
            return [max(0, host.gpus if resource == GPU else host.memory) for host in hosts]
        if resource.kind in ("workers", "pool"):
            return [self._worker_cap if resource.kind == "workers" else 1] * len(hosts)
        amounts = [host.custom.get(resource.name, 0) if resource.name else host.cpu for host in hosts]
        # The margin keeps 0.3 from becoming 2,999 steps.
        steps = {amount: max(0, math.floor(amount * STEPS + 1e-4)) for amount in set(amounts)}
        return [steps[amount] for amount in amounts]

    def per_host_demand(self, component: Component) -> Demand:
        """Returns what a `perHostOf` component takes on each of its hosts."""
        return tuple(
            gpus_filled(component) if each == GPU else each.asked_by(component) * component.workers
            for each in self.resources
        )
