"""Cuts a plan's pods into sets that another scheduler can place by counting alone.

Kueue and KAI know no ranks. They can put a number of identical pods in one domain. If each set of pods that
the plan requires in one domain is delivered so, the plan can be laid on them, whichever domains they got.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.selector import Selector
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.planner.pods.constraints import connected_sets, constrained_hosts


class PodKind(NamedTuple):
    """Pods of one kind can stand in for each other."""

    group: str
    # The components that run on the pod and have a `nodeSelector`.
    selected_by: tuple[str, ...] = ()


class PodSet(NamedTuple):
    """This becomes one worker group."""

    kind: PodKind
    size: int
    # The level at which all of the pods share a domain.
    required: str | None = None
    # The level at which each `slice_size` of the pods share a domain.
    slice_level: str | None = None
    slice_size: int = 1


class NotExpressed(NamedTuple):
    """A required constraint that the scheduler is not asked for, so that its pods may not meet it."""

    text: str
    # The constraint holds anyway if the cluster has only one domain of this level.
    level: str | None = None


class _Together(NamedTuple):
    """Hosts of a plan, by position, that must share a domain. `inner` are those that share a narrower one."""

    level: str | None
    hosts: frozenset[int]
    inner: Sequence["_Together"]


def selectors_of(kind: PodKind, spec: PlacementSpec) -> list[Selector]:
    return [
        each.node_selector for each in spec.components if each.node_selector and each.name in kind.selected_by
    ]


def pod_sets(
    spec: PlacementSpec,
    plan: Plan,
    groups: Mapping[int, str],
    spare_pods: Mapping[str, int],
    *,
    with_slices: bool,
) -> tuple[list[PodSet], list[NotExpressed]]:
    """`groups` has the worker group of each of the plan's hosts but the head, by position.

    Kueue can cut a set into slices. Without them, each slice is a set of its own.
    """
    components: dict[int, list[str]] = defaultdict(list)
    for planned in plan.components:
        for host in {worker.host or 0 for worker in planned.workers}:
            components[host].append(planned.name)
    selecting = {each.name for each in spec.components if each.node_selector}
    kinds = {
        host: PodKind(group, tuple(name for name in components[host] if name in selecting))
        for host, group in groups.items()
    }
    cutter = _Cutter(kinds, components, with_slices)
    cutter.cut(_required_sets(spec, plan))
    cutter.counts.update({PodSet(PodKind(group), 0): count for group, count in spare_pods.items() if count})
    merged = [each._replace(size=count) for each, count in cutter.counts.items()]
    return [*cutter.whole, *merged], list(dict.fromkeys([*cutter.not_expressed, *_keeping_apart(spec, plan)]))


def _required_sets(spec: PlacementSpec, plan: Plan) -> _Together:
    """The tree of what must share a domain. Sets that overlap at a level are one set there."""
    levels, everything = (*plan.levels, names.HOST_LEVEL), set(range(len(plan.hosts)))
    asked = [(everything, spec.topology.required if spec.topology else None)]
    for component, planned in zip(spec.components, plan.components, strict=True):
        asked += [
            (hosts, each.required) for hosts, each in constrained_hosts(component, planned, plan) if each
        ]
    required = [(hosts, levels.index(level)) for hosts, level in asked if level and len(hosts) > 1]
    set_of = [
        connected_sets(hosts for hosts, narrowest in required if narrowest >= depth)
        for depth in range(len(levels))
    ]

    def sets_within(hosts: Collection[int], depth: int) -> Iterator[_Together]:
        found = set_of[depth] if depth < len(levels) else {}
        for members in dict.fromkeys(found[host] for host in sorted(hosts) if host in found):
            inner = list(sets_within(members, depth + 1))
            yield (
                inner[0] if inner and inner[0].hosts == members else _Together(levels[depth], members, inner)
            )

    return _Together(None, frozenset(everything), list(sets_within(everything, 0)))


class _Cutter:
    def __init__(
        self, kinds: Mapping[int, PodKind], components: Mapping[int, list[str]], with_slices: bool
    ) -> None:
        self._kinds, self._components, self._with_slices = kinds, components, with_slices
        self.whole: list[PodSet] = []
        # Slices that are alike share a set, and so do unconstrained pods. The keys have a size of 0.
        self.counts = Counter[PodSet]()
        self.not_expressed: list[NotExpressed] = []

    def cut(self, together: _Together) -> None:
        """Where a set can't be asked for, the sets inside it still are."""
        if together.level:
            if not (obstacle := self._obstacle(together)):
                return self._add(together)
            users = sorted({name for host in together.hosts for name in self._components[host]})
            text = f"{len(together.hosts):,} pods of {some(users)} in one {together.level}: {obstacle}"
            self.not_expressed.append(NotExpressed(text, together.level))
        for inner in together.inner:
            self.cut(inner)
        for host in sorted(together.hosts.difference(*(inner.hosts for inner in together.inner))):
            if host in self._kinds:
                self.counts[PodSet(self._kinds[host], 0)] += 1
        return None

    def _obstacle(self, together: _Together) -> str | None:
        kinds, inner = {self._kinds.get(host) for host in together.hosts}, together.inner
        if None in kinds:
            return "one of them is the head"
        if len(kinds) > 1:
            return "they differ in their worker group or their nodeSelector"
        if not inner:
            return None
        if not self._with_slices or any(each.inner for each in inner):
            return "they hold smaller sets that must each stay together too"
        alike = len({(each.level, len(each.hosts)) for each in inner}) == 1
        if not alike or len(inner) * len(inner[0].hosts) < len(together.hosts):
            return "they are not all in smaller sets of one size"
        return None

    def _add(self, together: _Together) -> None:
        kind, count = self._kinds[min(together.hosts)], len(together.hosts)
        if together.inner:
            first = together.inner[0]
            self.whole.append(PodSet(kind, count, together.level, first.level, len(first.hosts)))
        elif self._with_slices:
            self.counts[PodSet(kind, 0, None, together.level, count)] += count
        else:
            self.whole.append(PodSet(kind, count, together.level))


def _keeping_apart(spec: PlacementSpec, plan: Plan) -> Iterator[NotExpressed]:
    """Neither scheduler has a way to keep a job's pods out of each other's domains."""
    for each in spec.components:
        if each.spread and each.spread.required and (each.replicas > 1 or each.per_host_of):
            yield NotExpressed(f"the spread of {each.name} over each {each.spread.required}")
    for level, most in spec.topology.max_hosts_per.items() if spec.topology else ():
        if level != names.HOST_LEVEL and most < len(plan.hosts):
            yield NotExpressed(f"maxHostsPer of {most} for each {level}")
    for pool in spec.pools:
        if pool.exclusive:
            yield NotExpressed(f"that the pool {pool.name} has each {pool.exclusive} to itself")
