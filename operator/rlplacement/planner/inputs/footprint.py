"""Numbers what the workers stand on: each GPU that a range names, and each worker that has no GPU.

These are the job's *spots*. They are numbered in rank order, trainers first, and workers that
time-share a GPU share its spot. None of this depends on the cluster.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import get_args

from rlplacement.api.spec import Component, PlacementSpec, Role
from rlplacement.planner.inputs.pools import Share, positions_in_range, shares_of
from rlplacement.planner.inputs.union_find import leaders

_ROLES = get_args(Role)


@dataclass(frozen=True)
class Member:
    """A component with a fixed number of workers."""

    component: Component
    share: Share
    # The spots of each worker in turn, `width` of them each.
    spots: Sequence[int]
    width: int
    # Whether another component uses some of its GPUs.
    overlaps: bool

    @property
    def name(self) -> str:
        return self.component.name

    @property
    def first_spots(self) -> Sequence[int]:
        return self.spots[:: self.width]

    def runs(self, workers: int) -> Iterator[Sequence[int]]:
        """The spots of each run of this many consecutive workers."""
        size = workers * self.width
        return (self.spots[start : start + size] for start in range(0, len(self.spots), size))


@dataclass(frozen=True)
class Follower:
    """A `perHostOf` component. It is not searched for: its target's hosts make room for it."""

    component: Component
    pool: str | None
    # The member whose hosts it runs on, at the end of any chain of followers.
    target: str


class Footprint:
    def __init__(self, spec: PlacementSpec) -> None:
        self.spec = spec
        self.is_gpu: list[bool] = []
        # For each pool, the spot of each of its GPUs in use.
        self.pools: dict[str | None, dict[int, int]] = {}
        shares = shares_of(spec)
        ordered = sorted(spec.components, key=lambda each: (_ROLES.index(each.effective_role), each.name))
        self.members = {each.name: self._member(each, shares) for each in ordered if each.per_host_of is None}
        targets = {each.name: each.per_host_of for each in ordered}
        self.followers = [
            Follower(each, shares[each.name].pool, _last_target(each.name, targets))
            for each in ordered
            if each.per_host_of
        ]

    def _member(self, component: Component, shares: dict[str, Share]) -> Member:
        share, start = shares[component.name], len(self.is_gpu)
        if not share.ranges:
            self.is_gpu += [False] * (component.replicas * component.workers)
            return Member(component, share, range(start, len(self.is_gpu)), 1, overlaps=False)
        others = [
            part
            for name, other in shares.items()
            if name != component.name and other.pool == share.pool
            for part in other.ranges
        ]
        overlaps = _intersect(share.ranges, others)
        known = self.pools.setdefault(share.pool, {})
        gpus = list(chain.from_iterable(share.ranges))
        fresh = [gpu for gpu in gpus if gpu not in known] if overlaps else gpus
        known.update(zip(fresh, count(start)))
        self.is_gpu += [True] * len(fresh)
        spots: Sequence[int] = [known[gpu] for gpu in gpus] if overlaps else range(start, len(self.is_gpu))
        if component.resources.gpu < 1:
            spots = [spots[position] for position in positions_in_range(component)]
        return Member(component, share, spots, max(1, int(component.resources.gpu)), overlaps)

    def shared_spots(self) -> set[int]:
        """The GPUs that more than one component uses."""
        users = Counter(
            spot for member in self.members.values() if member.overlaps for spot in set(member.spots)
        )
        return {spot for spot, components in users.items() if components > 1}

    def replica_groups(self) -> list[int]:
        """For each spot, the first spot of its PerReplica group. Replicas that share a GPU share a group."""
        runs = (
            run
            for member in self.members.values()
            if member.component.workers * member.width > 1
            for run in member.runs(member.component.workers)
        )
        return leaders(len(self.is_gpu), runs)


def _intersect(own: Sequence[range], others: Sequence[range]) -> bool:
    reached = {True: 0, False: 0}
    parts = [(part.start, part.stop, mine) for mine in reached for part in (own if mine else others)]
    for start, stop, mine in sorted(parts):
        if start < reached[not mine]:
            return True
        reached[mine] = max(reached[mine], stop)
    return False


def _last_target(name: str, targets: dict[str, str | None]) -> str:
    while target := targets[name]:
        name = target
    return name
