"""Rules a job out by counting what the domains have free, in a time that does not grow with its workers.

A job that passes may still not fit, as selectors, spreads and `near` are left out.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rlplacement.api.spec import PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs import pools
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.resources import GPU, Resource, free_in, free_on, resources_of, total_need
from rlplacement.planner.patterns.packer import cannot_hold
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import Domains

# At each level, this many of the largest sizes are counted.
_MOST_SIZES = 8


class NewHosts(NamedTuple):
    """Hosts to add to the cluster: a copy of `template` in each of these places, so many times."""

    template: Host
    paths: Counter[Domains]


class TooFew(NamedTuple):
    """In whole lots of `size` of a resource, the job needs more than the domains at this depth hold."""

    resource: Resource
    depth: int
    size: int
    needed: int
    held: int


class _Level(NamedTuple):
    resource: Resource
    depth: int
    # For each amount that must lie in one domain, how often the job needs it.
    pieces: Counter[int]
    # For each amount that a domain has free, how many domains have it.
    domains: Counter[int]


class Counting:
    """It keeps the sums of the domains, so that each further edit of the job or the cluster costs little."""

    def __init__(self, tree: DomainTree, budget: Budget) -> None:
        self._tree, self._budget = tree, budget
        self._sums: dict[object, tuple[Numbers, Counter[int]]] = {}
        self._positions: dict[int, dict[Hashable, int]] = {}

    def too_few(self, spec: PlacementSpec, new: Sequence[NewHosts] = ()) -> TooFew | None:
        for resource in resources_of(spec):
            free = self._domains(spec, resource, 0, 1, new)
            if (need := total_need(spec, resource)) > (held := sum(size * n for size, n in free.items())):
                return TooFew(resource, 0, 1, need, held)
        for resource, depth, pieces, domains in self._levels(spec, new):
            for size in dict.fromkeys([*sorted(pieces, reverse=True)[:_MOST_SIZES], math.gcd(*pieces)]):
                needed, held = (
                    sum([n // size * times for n, times in own.items()]) for own in (pieces, domains)
                )
                if needed > held:
                    return TooFew(resource, depth, size, needed, held)
        return None

    def cannot_be_packed(self, spec: PlacementSpec, new: Sequence[NewHosts]) -> bool:
        """A closer look, by a linear program. Where each size divides the next, `too_few` is exact."""
        return any(
            cannot_hold(domains, pieces, self._budget)
            for resource, depth, pieces, domains in self._levels(spec, new)
            if resource == GPU and depth < self._tree.host_depth
            if any(larger % size for size, larger in pairwise(sorted(pieces)))
        )

    def _levels(self, spec: PlacementSpec, new: Sequence[NewHosts]) -> Iterator[_Level]:
        tree = self._tree
        # For each component, each number of workers that must share a domain, with that domain's depth.
        rules = {
            each.name: [(1, tree.host_depth)]
            + [(n, tree.depth_of(at.required)) for n, _, at in rank_constraints(each) if at.required]
            for each in spec.components
        }
        depths = sorted({depth for own in rules.values() for _, depth in own}, reverse=True)
        shares_gpus = pools.overlapping(pools.pool_usages(spec))
        for resource in resources_of(spec):
            counted = [each for each in spec.components if not each.per_host_of]
            if resource == GPU:
                # Of the components that share GPUs, only one can be counted.
                overlapping = [each for each in counted if each.name in shares_gpus]
                counted = [each for each in counted if each.name not in shares_gpus]
                counted += sorted(overlapping, key=pools.gpus_filled)[-1:]
            asks = [
                (each, int(each.resources.gpu) if resource == GPU else resource.asked_by(each))
                for each in counted
            ]
            asks, step = [(each, ask) for each, ask in asks if ask], 0
            self._budget.charge(50 + 10 * len(spec.components) * len(depths))
            for depth in depths if asks else ():
                pieces = Counter[int]()
                for each, ask in asks:
                    workers = max(n for n, at in rules[each.name] if at >= depth)
                    pieces[ask * workers] += pools.worker_count(each) // workers
                # The hosts come first. What is left over on one counts for no wider domain.
                step = step or math.gcd(*pieces)
                yield _Level(resource, depth, pieces, self._domains(spec, resource, depth, step, new))

    def _domains(
        self, spec: PlacementSpec, resource: Resource, depth: int, step: int, new: Sequence[NewHosts]
    ) -> Counter[int]:
        """Counts the domains by what they have free, with each host's amount rounded down to whole steps."""
        tree, cap = self._tree, resource.kind == "workers" and spec.max_workers_per_host
        key = resource, cap, depth, step
        if key not in self._sums:
            self._budget.charge(len(tree.hosts) // 4)
            sums = free_in(tree, resource, spec) // step * step
            sums = sums if depth == tree.host_depth else tree.sums_at(depth, sums)
            amounts, counts = np.unique(sums, return_counts=True)
            self._sums[key] = sums, Counter(dict(zip(amounts.tolist(), counts.tolist(), strict=True)))
        sums, domains = self._sums[key]
        if not new:
            return domains
        domains, added = domains.copy(), Counter[Hashable]()
        for template, paths in new:
            self._budget.charge(paths.total() // 8)
            amount = int(free_on([template], resource, spec)[0]) // step * step
            for path, count in paths.items() if 0 < depth < tree.host_depth else [((), paths.total())]:
                if (known := _domain_of(path, depth)) == "":
                    domains[amount] += count
                else:
                    added[known] += count * amount
        if added and depth not in self._positions:
            firsts = (tree.paths[tree.hosts_in(each).start] for each in tree.domains_at(depth))
            self._positions[depth] = {_domain_of(path, depth): at for at, path in enumerate(firsts)}
        for known, amount in added.items():
            before = int(sums[self._positions[depth][known]]) if known in self._positions[depth] else 0
            domains[before] -= bool(before)
            domains[before + amount] += 1
        return +domains


def _domain_of(path: Domains, depth: int) -> Hashable:
    """It is an empty name if a host with these labels is a domain of its own."""
    return closest_domain("", path, depth - 1) if depth else ()
