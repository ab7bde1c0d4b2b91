"""A plan: the host, the GPUs and the bundle of every worker.

Hosts, groups and peers are referred to by position. The small parts are named tuples because a plan
holds up to 262,144 of each.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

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
    bundles: tuple[Bundle, ...]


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
    workers: tuple[PlannedWorker, ...]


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
