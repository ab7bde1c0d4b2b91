"""The rules other than same-domain constraints: selectors, spreads, exclusive pools and limits on hosts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.inputs.domains import UNLABELLED
from rlplacement.planner.inputs.pools import exclusive_pools
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.inputs.resources import Demand, Resource
from rlplacement.topology.gpu_kinds import GpuKinds


class Spread(NamedTuple):
    """The replicas of a component must, or should, be on hosts whose `DomainTree.spread_keys` differ."""

    component: str
    replicas: int
    depth: int
    required: bool
    keys: Sequence[int]


class Exclusion(NamedTuple):
    """No domain holds both this pool and another."""

    pool: str
    depth: int
    keys: Numbers


class HostLimit(NamedTuple):
    """At most this many hosts in each domain hold the pool's GPUs or, with no pool, any worker."""

    depth: int
    hosts: int
    pool: str | None = None


@dataclass(frozen=True, eq=False)
class UnitType:
    """Everything that a unit asks of a host. Equal types are the same object."""

    # The number of workers of each component in one unit.
    workers: Mapping[str, int]
    demand: Demand
    # For each host, whether the unit may go there; None if it may go anywhere.
    allowed: NDArray[np.bool_] | None
    # These are positions in the lists of `Rules`. Each exclusion comes with whether the unit is of its pool.
    per_host: tuple[int, ...]
    exclusions: tuple[tuple[int, bool], ...]
    host_limits: tuple[int, ...]


class Rules:
    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        spec, tree, depth = request.spec, request.tree, request.tree.depth_of
        self.spreads = [
            Spread(name, component.spec.replicas, depth(level), required, tree.spread_keys(depth(level)).data)
            for name, component in request.components.items()
            if (spread := component.spec.spread)
            for level, required in ((spread.required, True), (spread.preferred, False))
            if level and (required or level != spread.required)
        ]
        exclusive = exclusive_pools(spec).items()
        self.exclusions = [Exclusion(pool, depth(at), tree.spread_keys(depth(at))) for pool, at in exclusive]
        caps = spec.topology.max_hosts_per if spec.topology else {}
        self.host_limits = [HostLimit(depth(level), hosts) for level, hosts in sorted(caps.items())]
        self.host_limits += [HostLimit(0, pool.hosts, pool.name) for pool in spec.pools if pool.hosts]
        self.per_host_demands = [request.free.per_host_demand(each.spec) for each in request.table.per_host]
        self._selected = {c.name: tree.matching(c.node_selector) for c in spec.components if c.node_selector}

    def unit_type(self, counts: Mapping[str | Resource | GpuKinds, int]) -> UnitType:
        """`counts` has a unit's workers by component name and by the kinds of GPU to which they are held.

        It also has the unit's resources that do not go by worker.
        """
        components = self._request.components
        workers = {name: counts[name] for name in components if counts.get(name)}
        demand = tuple(
            counts.get(resource, 0)
            + sum(resource.asked_by(components[name].spec) * count for name, count in workers.items())
            for resource in self._request.free.resources
        )
        per_host = {
            at: each for at, each in enumerate(self._request.table.per_host) if each.target in workers
        }
        usages = [components[name].usage for name in workers]
        pools = {each.pool for each in usages} | {each.pool for each in per_host.values()}
        limited = {None, *(each.pool for each in usages if each.ranges)}
        exclusions = sorted(
            {(at, pool == each.pool) for at, each in enumerate(self.exclusions) for pool in pools if pool}
        )
        tests = list(
            self._host_tests([*workers, *(each.spec.name for each in per_host.values())], exclusions)
        )
        for kinds in (key for key, count in counts.items() if count and isinstance(key, frozenset)):
            tests.append([host.gpu_kind.is_among(kinds) for host in self._request.tree.hosts])
        limits = tuple(at for at, each in enumerate(self.host_limits) if each.pool in limited)
        allowed = np.array(tests, bool).min(axis=0) if tests else None
        return UnitType(workers, demand, allowed, tuple(per_host), tuple(exclusions), limits)

    def _host_tests(
        self, names: Sequence[str], exclusions: Sequence[tuple[int, bool]]
    ) -> Iterator[ArrayLike]:
        positions = {at for at, _ in exclusions}
        # A unit that is both inside and outside an exclusive pool can go nowhere.
        if len(positions) < len(exclusions):
            yield [False] * len(self._request.tree.hosts)
        depths = {self.exclusions[at].depth for at in positions}
        depths |= {each.depth for each in self.spreads if each.required and each.component in names}
        yield from (self._request.tree.spread_keys(depth) != UNLABELLED for depth in depths)
        yield from (self._selected[name] for name in names if name in self._selected)
