"""Runs the greedy placer with different settings, within a budget of work, and keeps the best result."""

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from rlplacement.planner.greedy.placer import Placer
from rlplacement.planner.greedy.scoring import DomainPicker, DomainScorer
from rlplacement.planner.inputs.domains import HostIds
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cluster_state import ClusterState
from rlplacement.planner.problem.constraint_tree import NodeShape
from rlplacement.planner.problem.cost import BROKEN, REBUILT, Assignment
from rlplacement.planner.rank_order import sort_and_evaluate

# Work is counted in units placed plus hosts looked at. Most goes to finding any assignment, less to keeping
# ranks in place and preferences unbroken, and least to saving domains.
_WORK_TO_FIND = 400_000
_WORK_TO_KEEP = 40_000
_WORK_TO_IMPROVE = 12_000
_MOST_ATTEMPTS = 48
_QUICK_ATTEMPTS = 4
# An attempt favours the fewest domains that hold this multiple of the job. With None it favours none.
_MARGINS = (1.0, None, 1.02, 1.05, 1.1, 1.2, 1.4)
_ORDERS = 4
_SCOPES_PER_LEVEL = 4


class _Attempt(NamedTuple):
    # The hosts to which the whole job is confined.
    scope: HostIds
    margin: float | None
    order: Sequence[NodeShape]
    # In a replan these units start on their old hosts, and the `pinned` ones must stay there.
    restored: Sequence[int] = ()
    pinned: Sequence[int] = ()


class Attempts:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._units = problem, problem.units
        self._request, self._tree, self._root = problem.request, problem.tree, problem.constraints.root
        self._order = self._hardest_first()
        self._work = 0
        self._best: Assignment | None = None
        self._failed_shape: NodeShape | None = None

    def first(self) -> Assignment | None:
        """Returns the first assignment that a few attempts find."""
        return next(filter(None, map(self._run, islice(self._attempts(), _QUICK_ATTEMPTS))), None)

    def best(self) -> Assignment | None:
        for attempt in islice(self._attempts(), _MOST_ATTEMPTS):
            found = self._run(attempt)
            if found and (self._best is None or found.key < self._best.key):
                self._best = found
            if self._work > self._budget() or (self._best and self._problem.at_bound(self._best.cost)):
                break
        return self._best

    def _budget(self) -> int:
        if self._best is None:
            return _WORK_TO_FIND
        return _WORK_TO_IMPROVE if self._problem.at_bound(self._best.cost, BROKEN + 1) else _WORK_TO_KEEP

    def _hardest_first(self) -> list[NodeShape]:
        # Units with a preferred `near` go last, so that their peers already have hosts.
        near_types = {self._units.types[each.units[0]] for each in self._units.near}

        def ease(shape: NodeShape) -> tuple[object, ...]:
            own = shape.unit_type
            largest = max((each.size for each in shape.segments if each.required), default=1)
            hosts = sum(map(bool, self._problem.capacity[own])) if own and own.allowed else 0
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
        top = [shape for shape in self._order if shape in self._root.children]
        inner = [shape for shape in self._order if shape not in self._root.children]
        others = [[*inner, *first, *top[3:]] for first in islice(permutations(top[:3]), 1, _ORDERS)]
        return [self._order, *others, *([self._order[::-1]] if len(inner) > 1 or len(top) > 2 else [])]

    def _attempts(self) -> Iterator[_Attempt]:
        scopes = self._scopes()
        if any(self._units.old_hosts):
            yield from self._replans(scopes)
            if self._request.repair:
                return
        for scope in scopes:
            yield _Attempt(scope, _MARGINS[0], self._order)
            if self._best is None and (failed := self._failed_shape) and failed is not self._order[0]:
                yield _Attempt(scope, None, [failed, *(each for each in self._order if each is not failed)])
        for margin in _MARGINS:
            for order in self._orders():
                if (margin, order) != (_MARGINS[0], self._order):
                    yield from (_Attempt(scope, margin, order) for scope in self._promising(scopes))

    def _promising(self, scopes: Sequence[HostIds]) -> Sequence[HostIds]:
        """Once there is an assignment, further attempts stay in the scope that holds it."""
        if self._best is None:
            return scopes
        hosts = {host for own in self._best.hosts.values() for host in own}
        first, last = min(hosts), max(hosts)
        return [each for each in scopes if first in each and last in each][:1] or scopes[-1:]

    def _replans(self, scopes: Sequence[HostIds]) -> Iterator[_Attempt]:
        old_hosts = self._units.old_hosts
        hosts = [old.host for own in old_hosts for old in own]
        if self._request.required:
            scopes = self._domains_that_fit(self._request.required)
        likely = sorted(scopes, key=lambda scope: (-sum(host in scope for host in hosts), len(scope)))[:3]
        healthy = [unit for unit, own in enumerate(old_hosts) if any(old.group != ABSENT for old in own)]
        everyone = list(dict.fromkeys(healthy + [unit for unit, own in enumerate(old_hosts) if own]))
        starts = [(everyone, healthy), (healthy, healthy)] + (
            [] if self._request.repair else [(everyone, [])]
        )
        for restored, pinned in starts:
            for order in self._orders()[:2]:
                yield from (_Attempt(scope, None, order, restored, pinned) for scope in likely)

    def _domains_that_fit(self, depth: int) -> list[HostIds]:
        """Returns the domains that could hold the whole job, the tightest first."""
        tree, usable = self._tree, self._problem.usable
        sizes = tree.sums_at(depth, [usable.get(host, 0) for host in tree.all_hosts])
        ranked = sorted(zip(sizes, tree.domains_at(depth), strict=True))
        return [tree.hosts_in[domain] for size, domain in ranked if size >= self._problem.total]

    def _scopes(self) -> list[HostIds]:
        """Lists where to confine the job: the shortlist's domain, then others, then the whole cluster."""
        required, preferred = self._request.required, self._request.preferred
        scopes: list[HostIds] = []
        for depth in dict.fromkeys((max(required, preferred), required)):
            if self._problem.job_domains[depth] == 1:
                domains = self._domains_that_fit(depth)
                if len(domains) > 1:
                    shortlist = self._shortlist(ClusterState(self._units), self._tree.all_hosts, 1)
                    domains.sort(key=lambda hosts: not all(host in hosts for host in shortlist))
                few = domains[:_SCOPES_PER_LEVEL] + domains[::-1][:_SCOPES_PER_LEVEL]
                scopes += few + (domains if depth == required else [])
        return list(dict.fromkeys(scopes))

    def _shortlist(self, state: ClusterState, scope: HostIds, margin: float) -> list[int]:
        """Returns the hosts in the fewest domains that hold `margin` times the job."""
        problem, size = self._problem, self._problem.multiples[0]
        usable = {host: amount for host, amount in problem.usable.items() if host in scope}
        picker = DomainPicker(
            DomainScorer(self._tree, state, looks_ahead=False), usable, problem.multiples, 0
        )
        need = min(picker.total, -(-int(problem.total * margin) // size) * size)
        return list(picker.take(need)) if need else []

    def _run(self, attempt: _Attempt) -> Assignment | None:
        placer = Placer(self._units, attempt.order, attempt.pinned, _WORK_TO_FIND)
        if attempt.margin is not None:
            placer.scorer.favour(self._shortlist(placer.state, attempt.scope, attempt.margin))
        placer.restore(attempt.restored, attempt.scope)
        placed = placer.place_children(self._root, attempt.scope)
        self._work += self._units.count + len(self._tree.hosts) + placer.work
        if not placed:
            self._failed_shape = placer.failed_shape
            return None
        found = sort_and_evaluate(self._problem.constraints, placer.state.host_of)
        return None if self._request.repair and found.cost[REBUILT] else found
