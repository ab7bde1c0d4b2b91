"""Looks for the smallest changes that would make a job fit. It names only changes that it has planned."""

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
from rlplacement.planner.inputs.pools import gpus_reserved, in_steps, pool_usages, worker_count
from rlplacement.planner.inputs.request import PlanRequest, usable_tree
from rlplacement.planner.inputs.resources import Resource
from rlplacement.planner.limits import TooManyUnitTypes, exceeded_limit
from rlplacement.planner.outcome import Previous
from rlplacement.planner.refusal import edits
from rlplacement.planner.refusal.edits import EditSeries, changed
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.refusal.wording import quantity
from rlplacement.planner.search import find_any
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Host, Inventory

# Each kind of change has this budget, in workers and hosts over all its trials. A trial plan costs at least
# `_LEAST_WORK`, and a check of the totals costs a fraction of the hosts.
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
        self._complexity = _complexity(spec)

    def find(self, *, generated: bool) -> list[str]:
        """Returns at most one change of each kind: a looser constraint, more hosts, and a smaller job."""
        found = []
        for search in (partial(self._looser_constraint, generated), self._more_hosts, self._smallest_cut):
            self._work = 0
            found.append(search())
        return [text for text in found if text]

    def _looser_constraint(self, generated: bool) -> str | None:
        spec, tree = self._spec, self._tree
        has_head = len(tree.hosts) < len(self._inventory.hosts)
        if has_head and self._fits(changed(spec, use_head=True), self._inventory):
            return "set useHead: true"
        # The user cannot loosen the constraints that RayDefault generated.
        if generated:
            return self._mildest(edits.dropped_selectors(spec, self._suspects))
        constraints = [
            c for one in spec.components for c in (*one.segments, one.topology, one.spread, one.near)
        ]
        named = {each.required for each in (spec.topology, *constraints) if each}
        levels = [
            level
            for depth, level in enumerate(tree.levels, 1)
            if level in named or any(key is not None for key in tree.spread_keys(depth))
        ]
        looser = edits.looser_constraints(spec, self._suspects, levels)
        return self._mildest(chain(edits.higher_caps(spec, len(tree.hosts)), looser))

    def _totals_fit(self, spec: PlacementSpec, inventory: Inventory) -> bool:
        """Checks the sums of resources, which costs far less than planning."""
        if self._work > _WORK:
            return False
        self._work += len(inventory.hosts) // _SUMS_PER_PLAN * (1 + self._complexity // 8) + self._complexity
        return Shortages(spec, self._tree_of(spec, inventory)).of_totals() is None

    def _tree_of(self, spec: PlacementSpec, inventory: Inventory) -> DomainTree:
        same = inventory is self._inventory and spec.use_head == self._spec.use_head
        return self._tree if same else usable_tree(spec, inventory)

    def _fits(self, spec: PlacementSpec, inventory: Inventory) -> bool:
        if self._work > _WORK:
            return False
        try:
            validate(spec, inventory.levels)
            if not self._totals_fit(spec, inventory) or exceeded_limit(spec, {}):
                return False
            work = sum(map(worker_count, spec.components)) + len(inventory.hosts) * (1 + self._complexity)
            self._work += max(_LEAST_WORK, work)
            found = find_any(PlanRequest(spec, self._tree_of(spec, inventory), self._previous))[0]
        except (InvalidSpec, TooManyUnitTypes):
            return False
        return found is not None and not exceeded_limit(spec, found.host_counts())

    def _first_fitting_step(
        self, steps: int, case: Callable[[int], tuple[PlacementSpec, Inventory]]
    ) -> int | None:
        """The first step that fits is most often close to the first whose totals fit, so it starts there."""
        if not steps or not self._totals_fit(*case(steps - 1)):
            return None
        low = high = bisect_left(range(steps - 1), True, key=lambda step: self._totals_fit(*case(step)))
        stride = 1
        while not self._fits(*case(high)):
            if high == steps - 1:
                return None
            low, high, stride = high + 1, min(steps - 1, high + stride), stride * 8
        return low + bisect_left(range(low, high), True, key=lambda step: self._fits(*case(step)))

    def _first_step(self, series: EditSeries) -> int | None:
        return self._first_fitting_step(series.steps, lambda step: (series.at(step).spec, self._inventory))

    def _mildest(self, all_series: Iterable[EditSeries]) -> str | None:
        best: tuple[int, str] | None = None
        for series in all_series:
            step = self._first_step(series._replace(steps=min(series.steps, best[0])) if best else series)
            if step is not None:
                best = step, series.at(step).text
        return best[1] if best else None

    def _smallest_cut(self) -> str | None:
        # A repair cannot change the size of the job.
        for generate in () if self._previous else (edits.smaller_sizes, edits.smaller_workers):
            steps = [(series, self._first_step(series)) for series in generate(self._spec, self._suspects)]
            if fitting := [series.at(step) for series, step in steps if step is not None]:
                return max(fitting, key=lambda edit: _size(edit.spec)).text
        return None

    def _more_hosts(self) -> str | None:
        shortages = Shortages(self._spec, self._tree)
        neediest = max(self._suspects, key=lambda each: (each.resources.gpu > 0, worker_count(each)))
        hosts = [self._tree.hosts[host] for host in shortages.eligible_hosts(neediest)[0]]
        if not hosts:
            return None
        template = max(hosts, key=lambda h: (h.gpus if neediest.resources.gpu else 0, h.cpu, h.memory))
        gpus, workers = _size(self._spec)
        most, best = min(max(workers, gpus // max(1, template.gpus)), _WORK // 8), None
        for sequence in _ways_to_add_hosts(hosts, template):
            extra = list(islice(sequence, most))
            step = self._first_fitting_step(len(extra), partial(self._with_hosts, extra))
            if step is not None:
                most, best = step, extra[: step + 1]
        return _describe(best, self._tree) if best else None

    def _with_hosts(self, extra: Sequence[Host], step: int) -> tuple[PlacementSpec, Inventory]:
        return self._spec, replace(self._inventory, hosts=(*self._inventory.hosts, *extra[: step + 1]))


def _complexity(spec: PlacementSpec) -> int:
    """Estimates how many more times a trial visits each host than it does for an ordinary spec."""
    ranges = sum((each.gpu_range or "").count(",") + 1 for each in spec.components)
    tests = sum(len(each.node_selector.match_expressions) for each in spec.components if each.node_selector)
    customs = len({name for each in spec.components for name in each.resources.custom})
    return (ranges + tests + customs + len(spec.pools)) // 16


def _size(spec: PlacementSpec) -> tuple[int, int]:
    return gpus_reserved(pool_usages(spec).values()), sum(map(worker_count, spec.components))


def _ways_to_add_hosts(hosts: Sequence[Host], template: Host) -> Iterator[Iterator[Host]]:
    """Yields ways to add hosts: to racks with gaps and then to new racks, or all to one rack."""
    size = (lambda host: host.gpus) if template.gpus else (lambda _: 1)
    racks = Counter[tuple[str | None, ...]]()
    for host in hosts:
        racks[host.domains] += size(host)
    [(largest, full), *_] = ranked = racks.most_common()
    gaps = (path for path, have in ranked for _ in range(-((have - full) // size(template))))
    labelled = bool(largest and largest[-1])
    new = (
        (*largest[:-1], f"new {n}") if labelled else largest
        for n in count()
        for _ in range(max(1, full // size(template)))
    )

    def hosts_at(paths: Iterable[tuple[str | None, ...]]) -> Iterator[Host]:
        return (replace(template, name=f"new {n}", node=f"new {n}", domains=at) for n, at in enumerate(paths))

    yield hosts_at(chain(gaps, new))
    if labelled:
        for path, _ in ranked[:3]:
            yield hosts_at([path] * 64)


def _describe(extra: Sequence[Host], tree: DomainTree) -> str:
    template, paths = extra[0], {host.domains for host in extra}
    cpus = quantity(Resource("cpu"), in_steps(template.cpu), "free")
    each = counted(template.gpus, "free GPU") if template.gpus else cpus
    text = f"add {counted(len(extra), 'host')} with {each}{' each' if len(extra) > 1 else ''}"
    if not template.domains or not template.domains[-1]:
        return text
    level = tree.levels[-2]
    known = paths & {host.domains for host in tree.hosts}
    where = f"to {level} {template.domains[-1]}" if len(known) == 1 else f"to {len(known)} {level}s"
    places = [where] if known else []
    places += [f"in {counted(len(paths - known), f'new {level}')}"] if paths - known else []
    return f"{text} {' and '.join(places)}"
