"""Gives an id to each bundle that the job needs: one for each GPU, and one for each worker with no GPU.

Ids run in rank order, trainers first, and workers that time-share a GPU share its id. None of this depends
on the cluster. `assembly.bundles` later merges the bundles of a worker with several GPUs where it can.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Any, NamedTuple, TypeVar, get_args

from rlplacement.api.spec import Component, Levels, PlacementSpec, Role
from rlplacement.planner.inputs import pools

_ROLES = get_args(Role)
_Row = TypeVar("_Row", bound=tuple[Any, ...])


@dataclass(frozen=True)
class FixedComponent:
    """A component with a fixed number of workers, which is any but a `perHostOf` one."""

    spec: Component
    usage: pools.PoolUsage
    # The bundle ids of each worker in turn, `width` of them for each.
    bundles: Sequence[int]
    width: int
    # Whether another component uses some of its GPUs.
    overlaps: bool

    @property
    def first_bundles(self) -> Sequence[int]:
        """The first bundle id of each worker."""
        return self.bundles[:: self.width]

    def chunks(self, workers: int) -> Iterator[Sequence[int]]:
        """Yields the bundle ids of this many consecutive workers at a time."""
        size = workers * self.width
        return (self.bundles[start : start + size] for start in range(0, len(self.bundles), size))


class PerHostComponent(NamedTuple):
    """A `perHostOf` component. The search does not place it, but leaves room on its target's hosts."""

    spec: Component
    pool: str | None
    # The fixed component at the end of its chain of `perHostOf`.
    target: str


class BundleTable:
    def __init__(self, spec: PlacementSpec) -> None:
        # For each bundle id, whether the bundle has a GPU.
        self.is_gpu: list[bool] = []
        # For each pool, the bundle id of each of its GPUs in use.
        self.pools: dict[str | None, dict[int, int]] = {}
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
            self.is_gpu += [False] * pools.worker_count(component)
            return FixedComponent(component, usage, range(start, len(self.is_gpu)), 1, overlaps=False)
        known = self.pools.setdefault(usage.pool, {})
        gpus = list(chain.from_iterable(usage.ranges))
        new = [gpu for gpu in gpus if gpu not in known] if overlaps else gpus
        known.update(zip(new, count(start)))
        self.is_gpu += [True] * len(new)
        bundles: Sequence[int] = [known[gpu] for gpu in gpus] if overlaps else range(start, len(self.is_gpu))
        if component.resources.gpu < 1:
            bundles = [bundles[position] for position in pools.positions_in_range(component)]
        return FixedComponent(component, usage, bundles, pools.gpus_per_worker(component), overlaps)

    def shared_bundles(self) -> set[int]:
        """Returns the bundles whose GPU more than one component uses."""
        users = Counter(at for each in self.components.values() if each.overlaps for at in set(each.bundles))
        return {bundle for bundle, components in users.items() if components > 1}

    def replica_groups(self) -> list[int]:
        """Maps each bundle to the first of its PerReplica group. Replicas that share a GPU share a group."""
        if not any(each.overlaps or 0 < each.spec.resources.gpu < 1 for each in self.components.values()):
            replicas = (ids for each in self.components.values() for ids in each.chunks(each.spec.workers))
            return list(chain.from_iterable([ids[0]] * len(ids) for ids in replicas))
        larger = (each for each in self.components.values() if each.spec.workers * each.width > 1)
        return union_find(
            len(self.is_gpu), (ids for each in larger for ids in each.chunks(each.spec.workers))
        )


def rank_constraints(component: Component) -> list[tuple[int, str, Levels]]:
    """Lists the constraints on consecutive ranks, each as (ranks, what messages call it, its levels)."""
    segments = [(each.size, f"segments of {each.size}", each) for each in component.segments]
    return [*segments, *([(component.workers, "replicas", component.topology)] if component.topology else [])]


def from_rows(kind: type[_Row], rows: Iterable[tuple[Any, ...]]) -> list[_Row]:
    """Makes many named tuples, in a third of the time that calling their class takes."""
    return list(map(tuple.__new__, repeat(kind), rows))


def union_find(size: int, joins: Iterable[Iterable[int]]) -> list[int]:
    """Maps each number below `size` to the lowest number that `joins` connect it to."""
    parent = list(range(size))
    for joined in joins:
        roots = set()
        for number in joined:
            root = number
            while parent[root] != root:
                parent[root] = parent[parent[root]]
                root = parent[root]
            roots.add(root)
        lowest = min(roots)
        for root in roots:
            parent[root] = lowest
    for number in range(size):
        parent[number] = parent[parent[number]]
    return parent
