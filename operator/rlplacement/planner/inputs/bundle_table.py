"""Gives an id to each bundle that the job needs: one for each GPU, and one for each worker with no GPU.

Ids run in rank order, trainers first, and workers that time-share a GPU share its id. None of this depends
on the cluster. `assembly` later merges the bundles of a worker with several GPUs where it can.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple, get_args

import numpy as np

from rlplacement.api.spec import Component, Levels, PlacementSpec, Role
from rlplacement.planner.inputs import pools
from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.inputs.overlaps import lowest_connected

_ROLES = get_args(Role)


@dataclass(frozen=True)
class FixedComponent:
    """A component with a fixed number of workers, which is any but a `perHostOf` one."""

    spec: Component
    usage: pools.PoolUsage
    # The bundle ids of each worker in turn, `width` of them for each.
    bundles: Numbers
    width: int
    # Whether another component uses some of its GPUs.
    overlaps: bool

    @property
    def first_bundles(self) -> Numbers:
        """The first bundle id of each worker."""
        return self.bundles[:: self.width]

    def rows(self, workers: int) -> Numbers:
        """Has the bundle ids of this many consecutive workers in each row."""
        return self.bundles.reshape(-1, workers * self.width)


class PerHostComponent(NamedTuple):
    """A `perHostOf` component. The search does not place it, but leaves room on its target's hosts."""

    spec: Component
    pool: str | None
    # The fixed component at the end of its chain of `perHostOf`.
    target: str


class BundleTable:
    def __init__(self, spec: PlacementSpec) -> None:
        # For each bundle id, whether the bundle has a GPU.
        self.is_gpu = np.zeros(0, bool)
        # For each pool, the bundle id of each GPU of the components that overlap.
        self._overlapped: dict[str | None, dict[int, int]] = {}
        usages, targets = pools.pool_usages(spec), pools.final_targets(spec)
        overlapping = pools.overlapping(usages)
        self.components: dict[str, FixedComponent] = {}
        self.per_host: list[PerHostComponent] = []
        for each in sorted(spec.components, key=lambda each: (_ROLES.index(each.effective_role), each.name)):
            if each.per_host_of:
                self.per_host.append(PerHostComponent(each, usages[each.name].pool, targets[each.name]))
            else:
                self.components[each.name] = self._add(each, usages[each.name], each.name in overlapping)

    def _add(self, component: Component, usage: pools.PoolUsage, overlaps: bool) -> FixedComponent:
        start = len(self.is_gpu)
        if not usage.ranges:
            self.is_gpu = np.append(self.is_gpu, np.zeros(pools.worker_count(component), bool))
            return FixedComponent(component, usage, np.arange(start, len(self.is_gpu)), 1, overlaps=False)
        new = sum(map(len, usage.ranges))
        bundles = np.arange(start, start + new)
        if overlaps:
            known, gpus = self._overlapped.setdefault(usage.pool, {}), list(chain.from_iterable(usage.ranges))
            unknown = [gpu for gpu in gpus if gpu not in known]
            known.update(zip(unknown, count(start)))
            new, bundles = len(unknown), as_array([known[gpu] for gpu in gpus])
        self.is_gpu = np.append(self.is_gpu, np.ones(new, bool))
        if component.resources.gpu < 1:
            bundles = bundles[as_array(pools.positions_in_range(component))]
        return FixedComponent(component, usage, bundles, pools.gpus_per_worker(component), overlaps)

    def gpus_of(self, pool: str) -> dict[int, int]:
        """Returns the bundle id of each of a pool's GPUs that is in use."""
        found: dict[int, int] = {}
        for each in self.components.values():
            if each.usage.pool == pool and each.usage.ranges:
                gpus = chain.from_iterable(each.usage.ranges)
                found.update(zip(gpus, dict.fromkeys(each.bundles.tolist()), strict=False))
        return found

    @cached_property
    def replica_groups(self) -> Numbers:
        """Maps each bundle to the first of its PerReplica group. Replicas that share a GPU share a group."""
        return lowest_connected(
            len(self.is_gpu), [each.rows(each.spec.workers) for each in self.components.values()]
        )


def rank_constraints(component: Component) -> list[tuple[int, str, Levels]]:
    """Lists the constraints on consecutive ranks, each as (ranks, what messages call it, its levels)."""
    segments = [(each.size, f"segments of {each.size}", each) for each in component.segments]
    return [*segments, *([(component.workers, "replicas", component.topology)] if component.topology else [])]
