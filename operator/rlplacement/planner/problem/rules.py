"""The limits on where a unit may go, apart from its ties: selectors, spreads, exclusive pools and caps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlplacement.planner.inputs.pools import exclusive_pools
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.inputs.supply import Demand, Resource


@dataclass(frozen=True)
class Spread:
    member: str
    depth: int
    required: bool
    # For each host, what it counts as. Hosts with no label at the level all count as None.
    keys: Sequence[int | None]


@dataclass(frozen=True)
class Exclusion:
    """No domain holds both this pool and another."""

    pool: str
    depth: int
    keys: Sequence[int | None]


@dataclass(frozen=True)
class Quota:
    """At most this many hosts in each domain hold the pool's GPUs or, with no pool, any worker."""

    depth: int
    hosts: int
    pool: str | None = None


@dataclass(frozen=True, eq=False)
class Kind:
    """All that units of one kind ask of a host. Rules and followers are given by position."""

    # The workers of each member in one unit.
    workers: Mapping[str, int]
    demand: Demand
    # For each host, whether it may go there; None if it may go anywhere.
    allowed: Sequence[bool] | None
    followers: tuple[int, ...]
    # (exclusion, whether the unit is of that exclusion's pool).
    sides: tuple[tuple[int, bool], ...]
    quotas: tuple[int, ...]


class Rules:
    def __init__(self, request: Request) -> None:
        self._request = request
        spec, tree = request.spec, request.tree
        self.spreads = [
            Spread(name, tree.depth_of(level), required, tree.apart(tree.depth_of(level)))
            for name, member in request.members.items()
            if (spread := member.component.spread)
            for level, required in ((spread.required, True), (spread.preferred, False))
            if level and (required or level != spread.required)
        ]
        self.exclusions = [
            Exclusion(pool, tree.depth_of(level), tree.apart(tree.depth_of(level)))
            for pool, level in exclusive_pools(spec).items()
        ]
        caps = spec.topology.max_hosts_per if spec.topology else {}
        self.quotas = [Quota(tree.depth_of(level), hosts) for level, hosts in sorted(caps.items())]
        self.quotas += [Quota(0, pool.hosts, pool.name) for pool in spec.pools if pool.hosts]
        self.follower_demands = [
            request.supply.of_follower(each.component) for each in request.footprint.followers
        ]
        self._selected = {
            each.name: [each.node_selector.matches(host.labels) for host in tree.hosts]
            for each in spec.components
            if each.node_selector
        }

    def kind(self, counts: Mapping[str | Resource, int]) -> Kind:
        """From a unit's workers by member name, and its amounts of what is not counted by worker."""
        members, followers = self._request.members, self._request.footprint.followers
        workers = {name: counts[name] for name in members if counts.get(name)}
        demand = tuple(
            counts.get(resource, 0)
            + sum(resource.asked_by(members[name].component) * count for name, count in workers.items())
            for resource in self._request.supply.resources
        )
        following = {at: each for at, each in enumerate(followers) if each.target in workers}
        pools = {members[name].share.pool for name in workers} | {each.pool for each in following.values()}
        gpu_pools = {members[name].share.pool for name in workers if members[name].share.ranges}
        sides = sorted(
            {(at, pool == each.pool) for at, each in enumerate(self.exclusions) for pool in pools if pool}
        )
        names = [*workers, *(each.component.name for each in following.values())]
        return Kind(
            workers=workers,
            demand=demand,
            allowed=self._allowed(names, sides),
            followers=tuple(following),
            sides=tuple(sides),
            quotas=tuple(at for at, each in enumerate(self.quotas) if each.pool in {None, *gpu_pools}),
        )

    def _allowed(self, names: Sequence[str], sides: Sequence[tuple[int, bool]]) -> list[bool] | None:
        exclusions = {at for at, _ in sides}
        if len(exclusions) < len(sides):
            return [False] * len(self._request.tree.hosts)
        labelled = [self.exclusions[at].keys for at in exclusions]
        labelled += [each.keys for each in self.spreads if each.required and each.member in names]
        tests = [[key is not None for key in keys] for keys in labelled]
        tests += [self._selected[name] for name in names if name in self._selected]
        return list(map(all, zip(*tests, strict=True))) if tests else None
