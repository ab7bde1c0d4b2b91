"""Looks for the smallest changes that would make a job fit. Each one named has been planned."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import gpus_reserved, in_steps, shares_of
from rlplacement.planner.inputs.request import Request, usable_tree
from rlplacement.planner.inputs.supply import Resource
from rlplacement.planner.outcome import Previous
from rlplacement.planner.refusal.edits import (
    Scale,
    changed,
    dropped_selectors,
    higher_caps,
    looser_constraints,
    smaller_sizes,
    smaller_workers,
)
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.refusal.wording import quantity
from rlplacement.planner.search import has_placement
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Host, Inventory

# For each kind of change, in workers and hosts over all its trials. A trial costs at least `_LEAST_WORK`.
_WORK = 150_000
_LEAST_WORK = 4_000
_SUMS_PER_PLAN = 8


class Remedies:
    """`blamed` is the component that is short, if it is a single one."""

    def __init__(
        self, spec: PlacementSpec, inventory: Inventory, previous: Previous | None, blamed: Component | None
    ) -> None:
        self._spec, self._inventory = spec, inventory
        self._previous = previous if previous and previous.repair else None
        self._tree = usable_tree(spec, inventory)
        self._suspects = [each for each in spec.components if not blamed or each.name == blamed.name]
        self._work = 0

    def find(self, *, implied: bool) -> list[str]:
        """At most one of each kind, the mildest first: a looser constraint, more hosts, a smaller job.

        `implied` constraints come from the strategy, so the user cannot loosen them.
        """
        spec, found = self._spec, []
        if implied:
            looser = dropped_selectors(spec, self._suspects)
        else:
            caps = higher_caps(spec, len(self._tree.hosts))
            looser = chain(caps, looser_constraints(spec, self._suspects, self._levels()))
        kinds: list[Callable[[], str | None]] = [
            lambda: self._head() or self._mildest(looser),
            self._more_hosts,
            lambda: None if self._previous else self._smallest_cut(),
        ]
        for kind in kinds:
            self._work = 0
            found.append(kind())
        return [text for text in found if text]

    def _levels(self) -> list[str]:
        tree = self._tree
        named = {level for each in self._spec.components for level in _required_levels(each)}
        named.add(self._spec.topology.required if self._spec.topology else None)
        return [
            level
            for depth, level in enumerate(tree.levels, 1)
            if level in named or any(key is not None for key in tree.apart(depth))
        ]

    def _adds_up(self, spec: PlacementSpec, inventory: Inventory) -> bool:
        """A test that costs far less than planning."""
        if self._work > _WORK:
            return False
        self._work += len(inventory.hosts) // _SUMS_PER_PLAN
        return Shortages(spec, self._tree_of(spec, inventory)).of_totals() is None

    def _tree_of(self, spec: PlacementSpec, inventory: Inventory) -> DomainTree:
        same = inventory is self._inventory and spec.use_head == self._spec.use_head
        return self._tree if same else usable_tree(spec, inventory)

    def _fits(self, spec: PlacementSpec, inventory: Inventory) -> bool:
        try:
            validate(spec, inventory.levels)
        except InvalidSpec:
            return False
        if not self._adds_up(spec, inventory):
            return False
        workers = sum(each.replicas * each.workers for each in spec.components)
        self._work += max(_LEAST_WORK, workers + len(inventory.hosts))
        return has_placement(Request(spec, self._tree_of(spec, inventory), self._previous))

    def _least(self, steps: int, case: Callable[[int], tuple[PlacementSpec, Inventory]]) -> int | None:
        """The first step that fits. It is most often close to the first at which the totals add up."""
        if not steps or not self._adds_up(*case(steps - 1)):
            return None
        low = high = bisect_left(range(steps - 1), True, key=lambda step: self._adds_up(*case(step)))
        stride = 1
        while not self._fits(*case(high)):
            if high == steps - 1:
                return None
            low, high, stride = high + 1, min(steps - 1, high + stride), stride * 8
        return low + bisect_left(range(low, high), True, key=lambda step: self._fits(*case(step)))

    def _head(self) -> str | None:
        has_head = len(self._tree.hosts) < len(self._inventory.hosts)
        return (
            "set useHead: true"
            if has_head and self._fits(changed(self._spec, use_head=True), self._inventory)
            else None
        )

    def _first_step(self, scale: Scale) -> int | None:
        return self._least(scale.steps, lambda step: (scale.at(step).spec, self._inventory))

    def _mildest(self, scales: Iterable[Scale]) -> str | None:
        best: tuple[int, str] | None = None
        for scale in scales:
            step = self._first_step(scale._replace(steps=min(scale.steps, best[0])) if best else scale)
            if step is not None:
                best = step, scale.at(step).text
        return best[1] if best else None

    def _smallest_cut(self) -> str | None:
        for scales in (smaller_sizes, smaller_workers):
            edits = [
                scale.at(step)
                for scale in scales(self._spec, self._suspects)
                if (step := self._first_step(scale)) is not None
            ]
            if edits:
                return max(edits, key=lambda edit: _size(edit.spec)).text
        return None

    def _more_hosts(self) -> str | None:
        shortages = Shortages(self._spec, self._tree)
        neediest = max(
            self._suspects, key=lambda each: (each.resources.gpu > 0, each.replicas * each.workers)
        )
        hosts = [self._tree.hosts[host] for host in shortages.open_hosts(neediest)[0]]
        if not hosts:
            return None
        model = max(
            hosts, key=lambda host: (host.gpus if neediest.resources.gpu else 0, host.cpu, host.memory)
        )
        workers = sum(each.replicas * each.workers for each in self._spec.components)
        most, best = min(max(workers, _size(self._spec)[0] // max(1, model.gpus)), _WORK // 8), None
        for sequence in _additions(hosts, model):
            extra = list(islice(sequence, most))
            step = self._least(len(extra), partial(self._with_hosts, extra))
            if step is not None:
                most, best = step, extra[: step + 1]
        return _describe(best, self._tree) if best else None

    def _with_hosts(self, extra: Sequence[Host], step: int) -> tuple[PlacementSpec, Inventory]:
        return self._spec, replace(self._inventory, hosts=(*self._inventory.hosts, *extra[: step + 1]))


def _required_levels(component: Component) -> Iterator[str | None]:
    constraints = (*component.segments, component.topology, component.spread, component.near)
    return (each.required for each in constraints if each)


def _size(spec: PlacementSpec) -> tuple[int, int]:
    return gpus_reserved(shares_of(spec).values()), sum(
        each.replicas * each.workers for each in spec.components
    )


def _additions(hosts: Sequence[Host], model: Host) -> Iterator[Iterator[Host]]:
    """Ways to add ever more hosts like `model`: to racks with gaps and then new racks, or all to one rack."""
    size = (lambda host: host.gpus) if model.gpus else (lambda _: 1)
    racks = Counter[tuple[str | None, ...]]()
    for host in hosts:
        racks[host.domains] += size(host)
    [(largest, full), *_] = ranked = racks.most_common()
    gaps = [path for path, have in ranked for _ in range(-((have - full) // size(model)))]
    labelled = bool(largest and largest[-1])
    new = (
        (*largest[:-1], f"new {n}") if labelled else largest
        for n in count()
        for _ in range(max(1, full // size(model)))
    )

    def hosts_at(paths: Iterable[tuple[str | None, ...]]) -> Iterator[Host]:
        return (
            replace(model, name=f"new {n}", node=f"new {n}", domains=path) for n, path in enumerate(paths)
        )

    yield hosts_at(chain(gaps, new))
    if labelled:
        for path, _ in ranked[:3]:
            yield hosts_at([path] * 64)


def _describe(extra: Sequence[Host], tree: DomainTree) -> str:
    model, paths = extra[0], {host.domains for host in extra}
    cpus = quantity(Resource("cpu"), in_steps(model.cpu), "free")
    each = counted(model.gpus, "free GPU") if model.gpus else cpus
    text = f"add {counted(len(extra), 'host')} with {each}{' each' if len(extra) > 1 else ''}"
    if not model.domains or not model.domains[-1]:
        return text
    level = tree.levels[-2]
    known = paths & {host.domains for host in tree.hosts}
    places = (
        [f"to {level} {model.domains[-1]}" if len(known) == 1 else f"to {len(known)} {level}s"]
        if known
        else []
    )
    places += [f"in {counted(len(paths - known), f'new {level}')}"] if paths - known else []
    return f"{text} {' and '.join(places)}"
