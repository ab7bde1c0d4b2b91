"""Pods that wait for a node, and the constraints on which nodes they may get."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.selector import Selector
from rlplacement.api.spec import Component, Levels
from rlplacement.topology.gpu_kinds import GpuKinds
from rlplacement.topology.kuberay import PodShape

_Member = TypeVar("_Member")


class PendingPod(NamedTuple):
    # Constraints and results refer to the pod by this id. Steering uses the id of the pod's slot.
    id: str
    # Pods of one shape must share this object, because free room is cached by its identity.
    shape: PodShape
    # The pod should be on this node, or close to it.
    near: str | None = None
    # This is the same for the pods of one KubeRay replica.
    replica: str = ""
    # See `topology.levels.replica_rack`.
    replica_rack: str | None = None
    # If the plan needs no pod of its replica, an optional pod needs no node either.
    optional: bool = False
    # `find_nodes` keeps the pod to nodes with these kinds of GPU, unless there are none.
    gpu_kinds: GpuKinds = frozenset()


class SameDomain(NamedTuple):
    """These pods must share a domain at this depth."""

    depth: int
    pods: frozenset[str]
    whole_job: bool = False


class DomainLimit(NamedTuple):
    """A pod brings a `value` to its domain, which may hold at most `limit` different values of one `rule`.

    For a spread the value is the pod's replica, for `maxHostsPer` it is the pod itself, and for an
    exclusive pool it is whether the pod belongs to that pool.
    """

    rule: Hashable
    depth: int
    value: Hashable
    limit: int = 1
    # Two unlabelled nodes may be in one domain, so keeping pods apart needs the label.
    needs_label: bool = True


@dataclass(frozen=True)
class PodConstraints:
    same_domain: Sequence[SameDomain] = ()
    # These two are by pod id.
    limits: Mapping[str, set[DomainLimit]] = field(default_factory=dict)
    selectors: Mapping[str, list[Selector]] = field(default_factory=dict)

    @cached_property
    def _sets_by_depth(self) -> dict[int, dict[str, frozenset[str]]]:
        deepest = max((each.depth for each in self.same_domain), default=-1)
        return {
            depth: connected_sets(each.pods for each in self.same_domain if each.depth >= depth)
            for depth in range(deepest + 1)
        }

    def with_selectors(self, selectors: Mapping[str, list[Selector]]) -> "PodConstraints":
        """The copy shares the sets that were worked out for this one, which take long on a large plan."""
        changed = replace(self, selectors=selectors)
        vars(changed)["_sets_by_depth"] = self._sets_by_depth
        return changed

    def sharing_domain_with(self, pod: str, depth: int) -> frozenset[str] | None:
        """All the pods that must be in this pod's domain at a depth, or None if it is unconstrained there."""
        return self._sets_by_depth.get(depth, {}).get(pod)


def connected_sets(sets: Iterable[Iterable[_Member]]) -> dict[_Member, frozenset[_Member]]:
    """For each member, the union of the sets that it is connected to through shared members."""
    owner: dict[_Member, set[_Member]] = {}
    for members in sets:
        parts = {id(part): part for member in members for part in [owner.setdefault(member, {member})]}
        largest, *rest = sorted(parts.values(), key=len, reverse=True)
        for part in rest:
            largest |= part
            owner.update(dict.fromkeys(part, largest))
    frozen = {key: frozenset(part) for key, part in {id(each): each for each in owner.values()}.items()}
    return {member: frozen[id(part)] for member, part in owner.items()}


def constrained_hosts(
    asked: Component, planned: PlannedComponent, plan: Plan
) -> Iterator[tuple[set[int], Levels | None]]:
    """The hosts of each replica, segment and pair of peers, with the levels that the spec asks for them."""
    hosts = [host or 0 for host in planned.rows.column("host").cells()]
    runs: list[tuple[int, Levels | None]] = [(asked.workers, asked.topology)]
    for size, levels in [*runs, *((segment.size, segment) for segment in asked.segments)]:
        yield from ((set(hosts[first : first + size]), levels) for first in range(0, len(hosts), size))
    if asked.near:
        target = next(each for each in plan.components if each.name == asked.near.component)
        pairs = {
            (host, target.workers[peer].host or 0)
            for host, worker in zip(hosts, planned.workers, strict=True)
            for peer in worker.peers
        }
        yield from ((set(pair), asked.near) for pair in sorted(pairs))
