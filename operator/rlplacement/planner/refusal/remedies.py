"""Looks for the smallest changes that would make a job fit. It names only changes that it has planned.

Counting rules out the changes that are too small. So the first change that is planned usually fits.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.budget import Budget, easy_plan, first_passing
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import gpus_reserved, pool_usages, worker_count
from rlplacement.planner.inputs.request import PlanRequest, usable_tree
from rlplacement.planner.inputs.spacing import range_choices
from rlplacement.planner.like_gpus import across_makers, search_on_like_gpus
from rlplacement.planner.limits import TooManyUnitTypes, exceeded_limit
from rlplacement.planner.outcome import Previous
from rlplacement.planner.refusal import edits, new_hosts
from rlplacement.planner.refusal.counting import Counting, NewHosts
from rlplacement.planner.refusal.edits import EditSeries, changed
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.search import find_any
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.levels import Domains

# The remedies get what the search has left, within these limits, or two easy plans if that is more.
_LEAST_WORK, _MOST_WORK = 450_000, 1_200_000
# Once there is a remedy, others are sought only within this much work, or half an easy plan if that is more.
_WORK_FOR_MORE = 300_000
# Below this work for a plan, planning a change is quicker than asking a linear program about it.
_CHEAP_PLAN = 20_000
_MOST_NEW_HOSTS = 32_768
# A change is named only if the search was in doubt about at most this share of its size, or this many steps.
_DOUBTFUL_SHARE, _DOUBTFUL_STEPS = 0.03, 24


class _Change(NamedTuple):
    spec: PlacementSpec
    hosts: Sequence[NewHosts] = ()


def fits(
    spec: PlacementSpec, tree: DomainTree, previous: Previous | None, budget: Budget
) -> tuple[bool, bool]:
    """Says whether a brief search finds any plan, and whether there is proved to be none."""
    if exceeded_limit(spec, {}):
        return False, True
    for choice in range_choices(spec, previous):
        try:
            found, is_impossible = find_any(request := PlanRequest(choice, tree, previous), budget)
            if found and across_makers(request, found):
                found = search_on_like_gpus(request, budget).assignment
        except TooManyUnitTypes:
            return False, True
        if found and not across_makers(request, found):
            return not exceeded_limit(spec, found.host_counts()), False
    return False, is_impossible


class Remedies:
    """`blamed` is the component that is short, if it is a single one."""

    def __init__(
        self,
        spec: PlacementSpec,
        inventory: Inventory,
        tree: DomainTree,
        previous: Previous | None,
        blamed: Component | None,
        budget: Budget,
    ) -> None:
        self._spec, self._inventory, self._tree = spec, inventory, tree
        self._previous = previous if previous and previous.repair else None
        self._suspects = [each for each in spec.components if not blamed or each.name == blamed.name]
        self._plan_work = easy_plan(spec, len(tree.hosts))
        # This is the budget of the kind of change in hand. Each kind is begun with at least one plan to go.
        self._budget = Budget(0, budget)
        self._work = max(min(budget.left, _MOST_WORK), _LEAST_WORK, 2 * self._plan_work)
        self._counting = Counting(tree, self._budget)

    def find(self, *, generated: bool) -> list[str]:
        """Returns at most one change of each kind: a looser constraint, more hosts, and a smaller job."""
        kinds: list[Callable[[], str | None]] = [
            partial(self._looser_constraint, generated),
            self._more_hosts,
            self._smallest_cut,
        ]
        found: list[str] = []
        spent = 0
        for position, kind in enumerate(kinds):
            limit = min(self._work, max(_WORK_FOR_MORE, self._plan_work // 2)) if found else self._work
            if spent >= (limit if found else limit + 2 * self._plan_work):
                break
            # More hosts nearly always help, so that kind may take all that is left for a first remedy.
            parts = len(kinds) - position if found or kind != self._more_hosts else 1
            share = self._budget.left = max((limit - spent) // parts, self._plan_work)
            found += filter(None, [kind()])
            spent += share - self._budget.left
        return found

    def _looser_constraint(self, generated: bool) -> str | None:
        spec, tree, inventory = self._spec, self._tree, self._inventory
        if len(tree.hosts) < len(inventory.hosts):
            with_head = changed(spec, use_head=True)
            wider = usable_tree(with_head, inventory)
            if (
                not Counting(wider, self._budget).too_few(spec)
                and fits(with_head, wider, self._previous, self._budget.part(0.5))[0]
            ):
                return "set useHead: true"
        # The user cannot loosen the constraints that RayDefault generated.
        if generated:
            return self._mildest(edits.dropped_selectors(spec, self._suspects))
        constraints = [
            c for one in spec.components for c in (*one.segments, one.topology, one.spread, one.near)
        ]
        named = {each.required for each in (spec.topology, *constraints) if each}
        levels = [level for at, level in enumerate(tree.levels, 1) if level in named or tree.is_labelled(at)]
        looser = edits.looser_constraints(spec, self._suspects, levels)
        return self._mildest(chain(edits.higher_caps(spec, len(tree.hosts)), looser))

    def _mildest(self, all_series: Iterable[EditSeries]) -> str | None:
        best: tuple[int, str] | None = None
        for series in all_series:
            step = self._first_edit(series._replace(steps=min(series.steps, best[0])) if best else series)
            if step is not None:
                best = step, series.at(step).text
        return best[1] if best else None

    def _smallest_cut(self) -> str | None:
        # A repair cannot change the size of the job.
        for generate in () if self._previous else (edits.smaller_sizes, edits.smaller_workers):
            steps = [(series, self._first_edit(series)) for series in generate(self._spec, self._suspects)]
            if fitting := [series.at(step) for series, step in steps if step is not None]:
                return max(fitting, key=lambda edit: _size(edit.spec)).text
        return None

    def _more_hosts(self) -> str | None:
        neediest = max(self._suspects, key=lambda each: (each.resources.gpu > 0, worker_count(each)))
        hosts = [
            self._tree.hosts[at] for at in Shortages(self._spec, self._tree).eligible_hosts(neediest)[0].data
        ]
        if not hosts:
            return None
        additions = new_hosts.Additions(self._spec, self._tree, hosts, neediest)
        gpus, workers = _size(self._spec)
        most, best = min(max(workers, gpus // max(1, additions.template.gpus)), _MOST_NEW_HOSTS), None
        for places in additions.places():
            paths = list(islice(places, most))
            change = partial(self._with_hosts, additions, paths)
            if (step := self._first_step(len(paths), change, len(hosts))) is not None:
                most, best = step, change(step).hosts
        return new_hosts.describe(best, self._tree) if best else None

    def _with_hosts(self, additions: new_hosts.Additions, paths: Sequence[Domains], step: int) -> _Change:
        return _Change(self._spec, additions.hosts_in(paths[: step + 1]))

    def _first_edit(self, series: EditSeries) -> int | None:
        return self._first_step(series.steps, lambda step: _Change(series.at(step).spec), series.steps)

    def _first_step(self, steps: int, change: Callable[[int], _Change], size: int) -> int | None:
        """Returns the first of these ever larger changes that fits. `size` is the whole that they change."""
        if self._budget.is_spent:
            return None
        low = first_passing(0, steps, lambda step: self._counts_fit(change(step)), Budget(1))
        if self._plan_work > _CHEAP_PLAN:
            cannot = self._counting.cannot_be_packed
            low = first_passing(low, steps, lambda step: not cannot(*change(step)), self._budget)
        # All the steps before this one are proved not to fit.
        proved = low

        def is_planned(step: int) -> bool:
            nonlocal proved
            found, is_impossible = self._plan(change(step))
            proved = max(proved, step + 1) if is_impossible else proved
            return found

        step = first_passing(low, steps, is_planned, self._budget)
        return (
            step if step < steps and step - proved <= max(_DOUBTFUL_STEPS, _DOUBTFUL_SHARE * size) else None
        )

    def _counts_fit(self, change: _Change) -> bool:
        self._budget.charge(100 * _complexity(change.spec))
        return not self._counting.too_few(*change)

    def _plan(self, change: _Change) -> tuple[bool, bool]:
        """Returns whether a plan is found, and whether there is proved to be none."""
        spec, tree = change.spec, self._tree
        try:
            validate(spec, self._inventory.levels)
        except InvalidSpec:
            return False, True
        if change.hosts:
            tree = usable_tree(spec, new_hosts.with_hosts(self._inventory, change.hosts))
        self._budget.charge(len(tree.hosts) * (2 + _complexity(spec) // 8))
        return fits(spec, tree, self._previous, self._budget.part(0.8))


def _complexity(spec: PlacementSpec) -> int:
    """Counts the parts of a spec that each cost a look at every host."""
    ranges = sum((each.gpu_range or "").count(",") + 1 for each in spec.components)
    tests = sum(len(each.node_selector.match_expressions) for each in spec.components if each.node_selector)
    return (
        ranges
        + tests
        + len({name for each in spec.components for name in each.resources.custom})
        + len(spec.pools)
    )


def _size(spec: PlacementSpec) -> tuple[int, int]:
    return gpus_reserved(pool_usages(spec).values()), sum(map(worker_count, spec.components))
