"""A plan: the host, the GPUs and the bundle of every worker.

Hosts, groups and peers are referred to by position. A plan holds up to 262,144 workers and bundles, so the
planner and the codec give them as `rows`, which read and compare like tuples.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from rlplacement.api.rows import RowRange, Rows
from rlplacement.api.spec import Resources, Role


class PlannedHost(NamedTuple):
    name: str
    # The Kubernetes node, which several hosts may share.
    node: str
    # The domain's id at each of the plan's levels; None where it is unknown.
    domains: tuple[str | None, ...]


class Bundle(NamedTuple):
    host: int
    # Whole GPUs, numbered from 0 among those of the host that were free to this placement.
    gpus: tuple[int, ...]
    cpu: float
    memory: int
    custom: tuple[tuple[str, float], ...] = ()


class Group(NamedTuple):
    # Unique in the plan. A replan that keeps the group's workers in place keeps its key and bundles.
    key: str
    bundles: Sequence[Bundle]


def split_into_groups(bundles: Rows[Bundle], keys: Iterable[str], sizes: Iterable[int]) -> tuple[Group, ...]:
    ends = list(accumulate(sizes, initial=0))
    if ends[-1] != len(bundles) or ends != sorted(ends):
        raise ValueError("the groups' sizes do not match their bundles")
    rows = zip(keys, ends[:-1], ends[1:], strict=True)
    return tuple([Group(key, RowRange(bundles, start, stop)) for key, start, stop in rows])


class PlannedWorker(NamedTuple):
    replica: int
    rank: int
    # None only under RayDefault, where Ray chooses.
    host: int | None
    gpus: tuple[int, ...]
    # None only under RayDefault.
    group: int | None
    # A multi-GPU worker has one bundle, unless it overlaps another component. Then each of its GPUs
    # is a bundle of the same group, and this is the first, which holds the worker's CPU and memory.
    bundle_index: int | None
    # Positions among the workers of the component's `peer_component`.
    peers: tuple[int, ...] = ()


@dataclass(frozen=True)
class PlannedComponent:
    name: str
    role: Role
    pool: str | None
    # The pool's GPUs that it fills, in the syntax of `gpuRange`; None if it uses no GPU.
    gpu_range: str | None
    resources: Resources
    # The target of `near` or `perHostOf`.
    peer_component: str | None
    # In replica, then rank order.
    workers: Sequence[PlannedWorker]

    @cached_property
    def rows(self) -> Rows[PlannedWorker]:
        if isinstance(self.workers, Rows):
            return self.workers
        numeric = (field not in ("gpus", "peers") for field in PlannedWorker._fields)
        return Rows.of(PlannedWorker, self.workers, numeric)

    @property
    def replica_size(self) -> int:
        ranks = self.rows.column("rank").numbers
        return ranks[-1] + 1 if ranks else 1

    @property
    def replica_numbers(self) -> Sequence[int]:
        """They rise, and may have gaps."""
        return self.rows.column("replica").numbers[:: self.replica_size]


@dataclass(frozen=True)
class Plan:
    # Wide to narrow, without `host`.
    levels: tuple[str, ...]
    # Hosts that the plan does not use are left out.
    hosts: tuple[PlannedHost, ...]
    groups: tuple[Group, ...]
    # In the order of the spec.
    components: tuple[PlannedComponent, ...]
    optimal: bool
    # For each level and `host`, a number of domains that no plan of this job could go below.
    fewest_domains: Mapping[str, int]
    # One sentence for each kind of `preferred` constraint that the plan breaks, with its count.
    broken_preferences: tuple[str, ...] = ()

    @cached_property
    def bundles(self) -> Rows[Bundle]:
        """The bundles of one group after another."""
        parts = [group.bundles for group in self.groups]
        ranges = [each for each in parts if isinstance(each, RowRange)]
        if ranges and len(ranges) == len(parts) and all(each.whole is ranges[0].whole for each in ranges):
            whole = ranges[0].whole
            if [0, *(each.stop for each in ranges)] == [*(each.start for each in ranges), len(whole)]:
                return whole
        return Rows.of(Bundle, chain.from_iterable(parts), (field == "host" for field in Bundle._fields))
