"""What the hosts offer and what workers ask for, as whole numbers of the resources that the job uses.

Two limits are counted as resources too: `maxWorkersPerHost`, and the one host of a pool with
`gpusPerHost` that each real host can be.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import STEPS, gpus_filled, in_steps

# One amount for each of the supply's resources.
Demand = tuple[int, ...]


@dataclass(frozen=True)
class Resource:
    sort: Literal["gpu", "cpu", "memory", "custom", "workers", "pool"]
    # Of the custom resource or the pool.
    name: str = ""

    def asked_by(self, component: Component) -> int:
        """By one worker. GPUs are left out: they are counted by spot, since workers may share them."""
        asks = component.resources
        if self.sort == "cpu":
            return in_steps(asks.cpu)
        if self.sort == "memory":
            return asks.memory
        if self.sort == "custom":
            return in_steps(asks.custom.get(self.name, 0))
        return int(self.sort == "workers")


GPU = Resource("gpu")


class Supply:
    def __init__(self, spec: PlacementSpec, tree: DomainTree) -> None:
        self._tree = tree
        self._worker_cap = spec.max_workers_per_host or 0
        customs = sorted({name for each in spec.components for name in each.resources.custom})
        plain = [Resource("cpu"), Resource("memory"), *(Resource("custom", name) for name in customs)]
        # The first is the one by which domains are measured: GPUs, if the job has any.
        self.resources = [GPU] if any(each.resources.gpu for each in spec.components) else []
        self.resources += [each for each in plain if any(map(each.asked_by, spec.components))]
        self.resources += [Resource("workers")] if self._worker_cap else []
        self.resources += [Resource("pool", pool.name) for pool in spec.pools if pool.gpus_per_host]
        # By resource, then host.
        self.free = [self._free(each) for each in self.resources]

    def _free(self, resource: Resource) -> list[int]:
        hosts = self._tree.hosts
        if resource.sort == "gpu":
            return [max(0, host.gpus) for host in hosts]
        if resource.sort == "memory":
            return [max(0, host.memory) for host in hosts]
        if resource.sort == "cpu":
            return _whole_steps([host.cpu for host in hosts])
        if resource.sort == "custom":
            return _whole_steps([host.custom.get(resource.name, 0) for host in hosts])
        return [self._worker_cap if resource.sort == "workers" else 1] * len(hosts)

    def of_follower(self, component: Component) -> Demand:
        """What a `perHostOf` component takes on each of its hosts."""
        return tuple(
            gpus_filled(component) if each == GPU else each.asked_by(component) * component.workers
            for each in self.resources
        )


def _whole_steps(amounts: Sequence[float]) -> list[int]:
    # The margin keeps 0.3 from becoming 2,999 steps.
    steps = {amount: max(0, math.floor(amount * STEPS + 1e-4)) for amount in set(amounts)}
    return [steps[amount] for amount in amounts]
