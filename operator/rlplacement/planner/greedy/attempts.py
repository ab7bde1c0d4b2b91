"""Runs the greedy search in several ways, within a budget of work, and keeps the best placement."""

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from rlplacement.planner.greedy.cover import Cover
from rlplacement.planner.greedy.nests import Greedy
from rlplacement.planner.inputs.domains import Region
from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.problem.bounds import Bounds
from rlplacement.planner.problem.cost import BROKEN, REBUILT, Placement, judge
from rlplacement.planner.problem.nesting import Nesting, Shape
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order.alike_nests import sort_alike_nests

# In units placed plus hosts looked at. Most goes to finding any placement, then to keeping ranks in
# place and preferences unbroken, and least to saving domains.
_WORK_TO_IMPROVE = 12_000
_WORK_TO_KEEP = 40_000
_WORK_TO_FIND = 400_000
_MOST_ATTEMPTS = 48
_QUICK_ATTEMPTS = 4
# The shortlist is the fewest domains that hold this much more than the job; with None there is none.
_MARGINS = (1.0, None, 1.02, 1.05, 1.1, 1.2, 1.4)
_ORDERS = 4
_REGIONS_PER_LEVEL = 4


class _Attempt(NamedTuple):
    region: Region
    margin: float | None
    order: Sequence[Shape]
    # In a replan, who starts on the host that they had: 2 everyone, 1 healthy groups, 0 nobody.
    keep: int = 0
    # Whether healthy groups must then stay there.
    fixed: bool = False


class Attempts:
    def __init__(self, units: Units, nesting: Nesting, bounds: Bounds) -> None:
        self._units, self._nesting, self._root, self._bounds = units, nesting, nesting.root, bounds
        self._request = units.request
        self._tree = units.request.tree
        self._order = self._hardest_first()
        self._work = 0
        self._best: Placement | None = None
        # The shape that last found no place.
        self.stuck: Shape | None = None

    def first(self) -> Placement | None:
        """Any placement, from a few attempts."""
        attempts = islice(self._attempts(), _QUICK_ATTEMPTS)
        return next(filter(None, map(self._run, attempts)), None)

    def best(self) -> Placement | None:
        for attempt in islice(self._attempts(), _MOST_ATTEMPTS):
            found = self._run(attempt)
            if found and (self._best is None or found.key < self._best.key):
                self._best = found
            if self._best and self._bounds.reached_by(self._best.cost):
                break
            if self._work > self._budget():
                break
        return self._best

    def _budget(self) -> int:
        if self._best is None:
            return _WORK_TO_FIND
        return _WORK_TO_IMPROVE if self._bounds.reached_by(self._best.cost, BROKEN + 1) else _WORK_TO_KEEP

    def _hardest_first(self) -> list[Shape]:
        followers = {self._units.kinds[tie.units[0]] for tie in self._units.near}

        def ease(shape: Shape) -> tuple[object, ...]:
            steps = [(shape.size, shape.required), *((each.size, each.required) for each in shape.segments)]
            largest_tied = max((size for size, required in steps if required), default=1)
            unit = shape.kind.demand[0] if shape.kind else 0
            hosts = sum(map(bool, self._bounds.alone[shape.kind])) if shape.kind and shape.kind.allowed else 0
            return (
                shape.kind in followers,
                not shape.amount,
                hosts or len(self._tree.hosts),
                -largest_tied * shape.amount // shape.size,
                -unit,
                -shape.amount,
            )

        return sorted(self._bounds.shapes, key=ease)

    def _orders(self) -> list[Sequence[Shape]]:
        top = [shape for shape in self._order if shape in self._root.parts]
        inner = [shape for shape in self._order if shape not in self._root.parts]
        others = islice(permutations(top[:3]), 1, _ORDERS)
        orders: list[Sequence[Shape]] = [self._order, *([*inner, *first, *top[3:]] for first in others)]
        return orders + ([self._order[::-1]] if len(inner) > 1 or len(top) > 2 else [])

    def _attempts(self) -> Iterator[_Attempt]:
        regions = self._regions()
        if any(self._units.homes):
            yield from self._replans(regions)
            if self._request.repair:
                return
        for region in regions:
            yield _Attempt(region, _MARGINS[0], self._order)
            if self._best is None and self.stuck is not None and self.stuck is not self._order[0]:
                yield _Attempt(region, None, [self.stuck, *(s for s in self._order if s is not self.stuck)])
        for margin in _MARGINS:
            for order in self._orders():
                if (margin, order) != (_MARGINS[0], self._order):
                    yield from (_Attempt(region, margin, order) for region in self._promising(regions))

    def _promising(self, regions: Sequence[Region]) -> Sequence[Region]:
        if self._best is None:
            return regions
        hosts = {host for own in self._best.hosts.values() for host in own}
        return [each for each in regions if min(hosts) in each and max(hosts) in each][:1] or regions[-1:]

    def _replans(self, regions: Sequence[Region]) -> Iterator[_Attempt]:
        homes = [home.host for each in self._units.homes for home in each]
        if self._request.topology.required:
            regions = self._domains(self._request.depth(self._request.topology.required))
        likely = sorted(regions, key=lambda region: (-sum(host in region for host in homes), len(region)))[:3]
        for keep, fixed in [(2, True), (1, True), *([] if self._request.repair else [(2, False)])]:
            for order in self._orders()[:2]:
                yield from (_Attempt(region, None, order, keep, fixed) for region in likely)

    def _domains(self, depth: int) -> list[Region]:
        """Those that could hold the whole job, the tightest first."""
        usable, hosts_in = self._bounds.usable, self._tree.hosts_in
        sized = [(sum([usable.get(host, 0) for host in hosts_in[d]]), d) for d in self._tree.at(depth)]
        return [hosts_in[domain] for size, domain in sorted(sized) if size >= self._bounds.total]

    def _regions(self) -> list[Region]:
        """Where to confine the job: where the shortlist is, then other domains, then the whole cluster."""
        topology, depth_of = self._request.topology, self._request.depth
        required, preferred = depth_of(topology.required), depth_of(topology.preferred)
        regions: list[Region] = []
        for depth in dict.fromkeys((max(required, preferred), required)):
            if self._bounds.job_domains[depth] == 1:
                domains = self._domains(depth)
                if len(domains) > 1:
                    shortlist = self._shortlist(Greedy(self._units, {}, 0), self._tree.everywhere, 1)
                    domains.sort(key=lambda hosts: not all(host in hosts for host in shortlist))
                few = domains[:_REGIONS_PER_LEVEL] + domains[::-1][:_REGIONS_PER_LEVEL]
                regions += few + (domains if depth == required else [])
        return list(dict.fromkeys(regions))

    def _shortlist(self, greedy: Greedy, region: Region, margin: float) -> list[int]:
        bounds = self._bounds
        usable = {host: amount for host, amount in bounds.usable.items() if host in region}
        greedy.taste.thinks_ahead = False
        cover = Cover(self._tree, greedy.taste, usable, bounds.multiples, 0)
        size = bounds.multiples[0]
        need = min(cover.total, -(-int(bounds.total * margin) // size) * size)
        hosts = list(cover.take(need)) if need else []
        greedy.taste.thinks_ahead = True
        return hosts

    def _run(self, attempt: _Attempt) -> Placement | None:
        units = self._units
        greedy = Greedy(units, {shape: at for at, shape in enumerate(attempt.order)}, _WORK_TO_FIND)
        if attempt.margin is not None:
            greedy.taste.shortlist(self._shortlist(greedy, attempt.region, attempt.margin))
        if attempt.keep:
            housed = [unit for unit, homes in enumerate(units.homes) if homes]
            healthy = [unit for unit in housed if any(home.group != NOWHERE for home in units.homes[unit])]
            greedy.settle(healthy, attempt.region)
            if attempt.keep > 1:
                greedy.settle(sorted(set(housed).difference(healthy)), attempt.region)
            greedy.fixed = set(healthy) if attempt.fixed else set()
        placed = greedy.place_parts(self._root, attempt.region)
        self._work += units.count + len(self._tree.hosts) + greedy.work
        if not placed:
            self.stuck = greedy.stuck
            return None
        hosts = sort_alike_nests(units, self._nesting, greedy.room.host_of)
        found = judge(self._request, units.hosts_of_workers(hosts))
        return None if self._request.repair and found.cost[REBUILT] else found
