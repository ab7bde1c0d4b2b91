"""Runs the greedy placer with different settings, within a budget of work, and keeps the best result."""

from collections.abc import Iterator, Sequence
from itertools import islice, permutations, product
from typing import Literal, NamedTuple

import numpy as np

from rlplacement.planner.budget import Budget, easy_plan
from rlplacement.planner.greedy.placer import Placer
from rlplacement.planner.greedy.scoring import DomainPicker, DomainScorer
from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState
from rlplacement.planner.problem.constraint_tree import NodeShape
from rlplacement.planner.problem.cost import BROKEN, REBUILT, Assignment
from rlplacement.planner.rank_order import sort_and_evaluate

# More work goes to placing the job with its ranks in place and its preferences kept than to saving domains.
_WORK_TO_KEEP = 120_000
_WORK_TO_IMPROVE = 48_000
_MOST_ATTEMPTS = 24
_QUICK_ATTEMPTS = 4
_ORDERS = 4
_SCOPES_PER_LEVEL = 4


class _Attempt(NamedTuple):
    # The hosts to which the whole job is confined.
    scope: range
    # Whether it favours the fewest domains that could hold the job.
    has_shortlist: bool
    order: Sequence[NodeShape]
    # In a replan these groups start on their old hosts. With `pins`, the healthy ones must stay there.
    restores: Literal["nothing", "healthy", "all"] = "nothing"
    pins: bool = False


class Attempts:
    """Each call begins one attempt even if its budget is spent."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._units = problem, problem.units
        self._request, self._tree, self._top = problem.request, problem.tree, problem.constraints.top
        self._order = self._hardest_first()
        self._easy_plan = easy_plan(self._request.spec, len(self._tree.hosts))
        self._best: Assignment | None = None
        self._failed_shape: NodeShape | None = None
        self.scopes = self._scopes()

    def first(self, budget: Budget) -> Assignment | None:
        """Returns the first assignment that a few attempts find."""
        for attempt in islice(self._attempts(), _QUICK_ATTEMPTS):
            # A shortlist only saves domains.
            if (found := self._run(attempt._replace(has_shortlist=False), budget)) or budget.is_spent:
                return found
        return None

    def best(self, budget: Budget) -> Assignment | None:
        """Returns the best assignment found. It soon gives up on a job that does not fit."""
        # An easy plan makes one attempt too, so the first does not count against the budget for a hard one.
        work, charged = 0, Budget(budget.left)
        for attempt in islice(self._attempts(), _MOST_ATTEMPTS):
            before = charged.left
            found = self._run(attempt, charged, finishes=charged is not budget)
            work, charged = work + before - charged.left, budget
            if found and (self._best is None or found.key < self._best.key):
                self._best = found
            if budget.is_spent or self._will_do(work):
                break
        return self._best

    def with_healthy_groups(self, budget: Budget) -> tuple[ClusterState, range] | None:
        """Returns a state that has the healthy groups and what is tied to them, and hosts for the rest."""
        scope = self._scopes_of_old_hosts()[0] if self._request.required else self._tree.all_hosts
        placer = Placer(self._units, self._order, budget, UNLIMITED)
        placer.restore(scope, only_healthy=True, pins=True)
        return None if placer.complete_started(self._top, as_array(scope)) is None else (placer.state, scope)

    def _will_do(self, work: int) -> bool:
        if self._best is None or not self._problem.at_bound(self._best.cost, BROKEN + 1):
            return work > _WORK_TO_KEEP
        return work > _WORK_TO_IMPROVE or self._problem.at_bound(self._best.cost)

    def _hardest_first(self) -> list[NodeShape]:
        # Units with a preferred `near` go last, so that their peers already have hosts.
        near_types = {self._units.types[each.units[0]] for each in self._units.near}

        def ease(shape: NodeShape) -> tuple[object, ...]:
            own = shape.unit_type
            largest = max((each.size for each in shape.segments if each.required), default=1)
            hosts = np.count_nonzero(self._problem.capacity[own]) if own and own.allowed is not None else 0
            return (
                own in near_types,
                not shape.amount,
                hosts or len(self._tree.hosts),
                -(shape.size if shape.required else largest) * shape.amount // shape.size,
                -own.demand[0] if own else 0,
                -shape.amount,
            )

        return sorted(self._problem.shapes, key=ease)

    def _orders(self) -> list[Sequence[NodeShape]]:
        top = [shape for shape in self._order if shape in self._top]
        inner = [shape for shape in self._order if shape not in self._top]
        others = [[*inner, *first, *top[3:]] for first in islice(permutations(top[:3]), 1, _ORDERS)]
        return [self._order, *others, *([self._order[::-1]] if len(inner) > 1 or len(top) > 2 else [])]

    def _attempts(self) -> Iterator[_Attempt]:
        if self._units.has_old_hosts:
            yield from self._replans()
            if self._request.repair:
                return
        for scope in self.scopes:
            yield _Attempt(scope, True, self._order)
            if self._best is None and (failed := self._failed_shape) and failed is not self._order[0]:
                yield _Attempt(scope, False, [failed, *(each for each in self._order if each is not failed)])
        for has_shortlist, order in islice(product((True, False), self._orders()), 1, None):
            yield from (_Attempt(scope, has_shortlist, order) for scope in self._promising())

    def _promising(self) -> Sequence[range]:
        """Once there is an assignment, further attempts stay in the scope that holds it."""
        if self._best is None:
            return self.scopes
        hosts = self._best.used_hosts()
        first, last = int(hosts[0]), int(hosts[-1])
        return [each for each in self.scopes if first in each and last in each][:1] or self.scopes[-1:]

    def _scopes_of_old_hosts(self) -> list[range]:
        """Returns the few scopes that hold most of the previous plan."""
        ranks = np.bincount(self._units.old_ranks[1], minlength=len(self._tree.hosts))
        scopes = self._domains_that_fit(self._request.required) if self._request.required else self.scopes
        return sorted(scopes, key=lambda scope: (-ranks[scope[0] : scope[-1] + 1].sum(), len(scope)))[:3]

    def _replans(self) -> Iterator[_Attempt]:
        likely, first = self._scopes_of_old_hosts(), _Attempt(range(0), False, (), "all", pins=True)
        starts = [first, first._replace(restores="healthy"), first._replace(pins=False)]
        starts = starts[:2] if self._request.repair else starts
        for start, order, scope in product(starts, self._orders()[:2], likely):
            yield start._replace(scope=scope, order=order)

    def _domains_that_fit(self, depth: int) -> list[range]:
        """Returns the domains that could hold the whole job, the tightest first."""
        tree = self._tree
        sizes = tree.sums_at(depth, self._problem.usable).tolist()
        ranked = sorted(zip(sizes, tree.domains_at(depth), strict=True))
        return [tree.hosts_in(domain) for size, domain in ranked if size >= self._problem.total]

    def _scopes(self) -> list[range]:
        """Lists where to confine the job: the tightest domains, the roomiest ones, then the whole cluster."""
        required, preferred = self._request.required, self._request.preferred
        scopes: list[range] = []
        for depth in dict.fromkeys((max(required, preferred), required)):
            if self._problem.job_domains[depth] == 1:
                domains = self._domains_that_fit(depth)
                few = domains[:_SCOPES_PER_LEVEL] + domains[::-1][:_SCOPES_PER_LEVEL]
                scopes += few + (domains if depth == required else [])
        return list(dict.fromkeys(scopes))

    def _shortlist(self, state: ClusterState, scope: range) -> Numbers:
        """Returns the hosts in the fewest domains that hold the job."""
        problem, size, hosts = self._problem, self._problem.multiples[0], as_array(scope)
        scorer = DomainScorer(self._tree, state, looks_ahead=False)
        picker = DomainPicker(scorer, hosts, problem.usable[hosts], problem.multiples, 0)
        return hosts[picker.take(min(picker.total, -(-problem.total // size) * size)) > 0]

    def _run(self, attempt: _Attempt, budget: Budget, *, finishes: bool = False) -> Assignment | None:
        overdraft = UNLIMITED if finishes else _WORK_TO_KEEP + 2 * self._easy_plan
        placer = Placer(self._units, attempt.order, budget, overdraft)
        if attempt.has_shortlist:
            placer.scorer.favour(self._shortlist(placer.state, attempt.scope))
        if attempt.restores != "nothing":
            placer.restore(attempt.scope, only_healthy=attempt.restores == "healthy", pins=attempt.pins)
        placed = placer.place_children(self._top, as_array(attempt.scope))
        budget.charge(self._easy_plan // 3)
        if not placed:
            self._failed_shape = placer.failed_shape
            return None
        found = sort_and_evaluate(self._problem.constraints, placer.state.host_of)
        return None if self._request.repair and found.cost[REBUILT] else found
