"""Builds the problem to search, and computes lower bounds on its cost by counting what each domain holds.

A search can stop as soon as it meets the bounds, and need not start if they show that the job cannot fit.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.inputs.pools import gpus_reserved, worker_count
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.inputs.resources import GPU
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState
from rlplacement.planner.problem.constraint_tree import ConstraintTree, NodeShape
from rlplacement.planner.problem.cost import SPANS, UNEVEN
from rlplacement.planner.problem.rules import HostLimit, Spread, UnitType
from rlplacement.planner.problem.units import Preferences, Units

# For each depth, the capacity of each domain.
_Capacities = list[Numbers]
_SIZES_TO_TRY = 8


def fewest(capacities: Sequence[int] | Numbers, need: int) -> int:
    """Counts the domains that it takes to hold `need`, or gives UNLIMITED if all of them do not."""
    count = int(np.count_nonzero(np.sort(capacities)[::-1].cumsum() < need)) + 1
    return count if count <= len(capacities) else UNLIMITED


class Problem:
    """The units to place, the tree of their constraints, and the bounds on any assignment of them."""

    def __init__(self, request: PlanRequest, preferences: Preferences) -> None:
        self.request, self.tree = request, request.tree
        self.units = Units(request, preferences)
        self.constraints = ConstraintTree(self.units)
        tree, root, empty = request.tree, self.constraints.root, ClusterState(self.units)
        self._types = self.units.type_counts
        self._job_limits = [limit for limit in self.units.rules.host_limits if limit.pool is None]
        # How many units of each type each host could take if it held nothing else.
        self.capacity = {each: empty.allowed_capacities(each, tree.domain_array[-1]) for each in self._types}
        self.eligible_hosts = np.count_nonzero(sum(each > 0 for each in self.capacity.values()))
        # For each depth, the job takes a multiple of this much of the main resource from every domain.
        self.multiples = [max(1, _common_amount(root, depth)) for depth in range(tree.host_depth)]
        self.multiples.append(max(1, math.gcd(*(each.demand[0] for each in self._types))))
        self.multiples[0] = self.multiples[1]
        # How much of the main resource the job needs, and how much of it the job could use on each host.
        self.total, self.usable = root.amount, self._usable()
        self.shapes: Counter[NodeShape] = Counter()
        for shape, copies in root.walk():
            self.shapes[shape] += copies
        self._main_capacities = self._capacities(self.usable, self.multiples, self._job_limits)
        # For each depth, the fewest domains that the job spans, and that all nodes of a shape span in sum.
        self.job_domains = self._job_domains()
        self._spans = {shape: self._fewest_spans(shape) for shape in self.shapes}
        self.may_fit = self._may_fit()
        self._bound = self._tight_bound = tuple[int, ...]()
        if self.may_fit:
            self._set_bounds()

    def raise_bound(self, depth: int, domains: int) -> None:
        """Takes in a proof that the job spans at least this many domains at this depth."""
        if domains > self.job_domains[depth]:
            self.job_domains[depth:] = [max(domains, each) for each in self.job_domains[depth:]]
            self._set_bounds()

    def at_bound(self, cost: Sequence[int], terms: int | None = None) -> bool:
        """Whether a cost is at the lower bound, in all its terms or in the first few."""
        return all(value <= self.next_bound(cost[:term]) for term, value in enumerate(cost[:terms]))

    def next_bound(self, earlier: Sequence[int]) -> int:
        """Returns the lower bound on the term of the cost that follows these."""
        term, tight = len(earlier), self._tight_bound
        least = (tight if tuple(earlier[: UNEVEN + 1]) == tight[: UNEVEN + 1] else self._bound)[term]
        depth = term - (SPANS + self.tree.host_depth) + 1
        if 1 < depth < self.tree.host_depth and self.total:
            return max(least, self._fewest_inside(depth, earlier[-1]))
        return least

    def _set_bounds(self) -> None:
        self._bound = self._lowest_cost()
        # This higher bound holds for assignments that break no more preferences than `_bound` does.
        self._tight_bound = self._bound[: -self.tree.host_depth] + self._fully_spread()

    def _fewest_inside(self, depth: int, parents: int) -> int:
        """Bounds the job's racks if it is in this many blocks, as the best racks may lie in too many.

        Take any `size`. Each rack holds that much and an excess, and the blocks offer only so much excess.
        """
        sums, least = self._main_capacities[depth], 0
        for size in np.unique(sums[sums > 0])[-_SIZES_TO_TRY:].tolist():
            excess = np.sort(self.tree.sums_at(depth - 1, (sums - size).clip(0), depth))[::-1]
            least = max(least, math.ceil((self.total - int(excess[:parents].sum())) / size))
        return least

    def _usable(self) -> Numbers:
        free, size = self.request.free.arrays[0], self.multiples[-1]
        amounts = sum(counts.astype(free.dtype) * each.demand[0] for each, counts in self.capacity.items())
        return np.minimum(amounts, free) // size * size  # type: ignore[no-any-return]

    def _capacities(
        self, counts: Numbers, multiples: Sequence[int], limits: Iterable[HostLimit]
    ) -> _Capacities:
        """Sums a count for each host. Each sum is rounded down to its depth's multiple, and passed up."""
        tree, most_hosts = self.tree, {limit.depth: limit.hosts for limit in limits}
        layers = [counts // multiples[-1] * multiples[-1]]
        for depth in reversed(range(tree.host_depth)):
            sums = tree.sums_at(depth, layers[-1], depth + 1)
            if depth in most_hosts:
                sums = np.minimum(
                    sums, tree.sums_at(depth, tree.only_largest(depth, counts, most_hosts[depth]))
                )
            layers.append(sums // multiples[depth] * multiples[depth])
        return layers[::-1]

    def _type_capacities(self, unit_type: UnitType, multiples: Sequence[int]) -> _Capacities:
        limits = [self.units.rules.host_limits[index] for index in unit_type.host_limits]
        return self._capacities(self.capacity[unit_type], multiples, limits)

    def _job_domains(self) -> list[int]:
        ones = [1] * (self.tree.host_depth + 1)
        needs = [(self._main_capacities, self.total)] if self.total else []
        for resource, free in enumerate(self.request.free.arrays[1:], 1):
            if total := sum(each.demand[resource] * count for each, count in self._types.items()):
                needs.append((self._capacities(free, ones, self._job_limits), total))
        needs += [(self._type_capacities(each, ones), count) for each, count in self._types.items()]
        domains = [max(fewest(offer[depth], need) for offer, need in needs) for depth in range(len(ones))]
        for spread in self.units.rules.spreads:
            if spread.required:
                need = spread.replicas if self._spread_domains(spread) == spread.replicas else UNLIMITED
                domains[spread.depth] = max(domains[spread.depth], need)
        for depth, pools in Counter(each.depth for each in self.units.rules.exclusions).items():
            domains[depth] = max(
                domains[depth], pools if pools <= len(self.tree.domains_at(depth)) else UNLIMITED
            )
        for limit in self._job_limits:
            domains[limit.depth] = max(domains[limit.depth], math.ceil(domains[-1] / limit.hosts))
        return list(accumulate(domains, max))

    def _spread_domains(self, spread: Spread) -> int:
        """Counts the most domains that the replicas of a spread could be in, at one domain for each."""
        columns = [counts for each, counts in self.capacity.items() if spread.component in each.workers]
        keys = set(compress(spread.keys, np.any(columns, axis=0)))
        return min(spread.replicas, len(keys))

    def _fewest_spans(self, shape: NodeShape) -> list[int]:
        copies = self.shapes[shape]
        if shape.size == 1 or not (shape.unit_type or shape.amount):
            return [copies] * (self.tree.host_depth + 1)
        offers, need = self._main_capacities, shape.amount
        if shape.unit_type:
            offers, need = self._type_capacities(shape.unit_type, shape.multiples(self.tree)), shape.size
        return list(accumulate((_spans_of_copies(offer, need, copies) for offer in offers), max))

    def _may_fit(self) -> bool:
        return (
            self.job_domains[-1] <= len(self.tree.hosts)
            and self.job_domains[self.request.required] == 1
            and all(
                spans[shape.required] == self.shapes[shape] and spans[-1] < UNLIMITED
                for shape, spans in self._spans.items()
            )
        )

    def _lowest_cost(self) -> tuple[int, ...]:
        request, depths = self.request, range(1, self.tree.host_depth + 1)
        broken, uneven = int(self.job_domains[request.preferred] > 1), 0
        for spread in self.units.rules.spreads:
            if not spread.required:
                domains = self._spread_domains(spread)
                least, extra = divmod(spread.replicas, domains)
                broken += spread.replicas - domains
                uneven += domains * math.comb(least, 2) + extra * least
        spans = [sum(each.spec.replicas for each in request.components.values())] * len(depths)
        for shape, copies in self.shapes.items():
            for depth in depths:
                spans[depth - 1] += shape.replicas * (self._spans[shape][depth] - copies)
        crossing = (each.units for each in self.constraints.crossing if each.is_replica)
        amounts = Counter(sum(self.units.types[unit].demand[0] for unit in units) for units in crossing)
        for amount, copies in amounts.items():
            for depth in depths if amount else ():
                spans[depth - 1] += copies * (fewest(self._main_capacities[depth], amount) - 1)
        return (0, 0, broken, uneven, *spans, *self.job_domains[1:])

    def _fully_spread(self) -> tuple[int, ...]:
        """Bounds the job's domains at each level, given that each spread uses all the domains it can."""
        domains = list(self.job_domains)
        for spread in self.units.rules.spreads:
            used = self._spread_domains(spread)
            for depth in range(1, spread.depth + 1):
                pairs = set(zip(self.tree.domain_of[depth], spread.keys, strict=True))
                offers = list(Counter(domain for domain, _ in pairs).values())
                domains[depth] = max(domains[depth], fewest(offers, used))
        return tuple(accumulate(domains[1:], max))


def fewest_by_capacity(request: PlanRequest, name: str | None = None) -> list[int]:
    """For each depth, counts the domains that the main resource of the job, or of one component, fills."""
    resource = request.free.resources[0]
    components = [request.components[name]] if name else list(request.components.values())
    if resource == GPU:
        need = gpus_reserved(each.usage for each in components)
    else:
        need = sum(resource.asked_by(each.spec) * worker_count(each.spec) for each in components)
    return [fewest(layer, need) for layer in request.free.main]


def unavoidably_broken(request: PlanRequest) -> int:
    """Counts the preferences of the job and of spreads that the size of the cluster alone breaks."""
    tree, broken = request.tree, int(fewest_by_capacity(request)[request.preferred] > 1)
    for each in request.components.values():
        if each.spec.spread and (level := each.spec.spread.preferred):
            broken += max(0, each.spec.replicas - len(np.unique(tree.spread_keys(tree.depth_of(level)))))
    return broken


def _spans_of_copies(capacities: Numbers, need: int, copies: int) -> int:
    # A copy that does not fit whole into one domain spans two at least.
    whole = int((capacities // need).sum())
    bounds = fewest(capacities, need) * copies, fewest(capacities, need * copies), 2 * copies - whole
    return min(UNLIMITED, max(bounds))


def _common_amount(node: NodeShape, depth: int) -> int:
    """Returns the greatest common divisor of the largest nodes that each lie in one domain at this depth."""
    amounts = (
        shape.amount if shape.size == 1 or shape.required >= max(depth, 1) else _common_amount(shape, depth)
        for shape, _ in node.children
    )
    return math.gcd(*amounts)
