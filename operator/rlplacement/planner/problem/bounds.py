"""Costs that no placement can go below, and quick proofs that there is none."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from rlplacement.planner.inputs.pools import gpus_reserved
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.inputs.supply import GPU
from rlplacement.planner.problem.counting import nonzero, required_multiples, roll_up
from rlplacement.planner.problem.nesting import Nest, Nesting, Shape
from rlplacement.planner.problem.room import UNLIMITED, Room
from rlplacement.planner.problem.rules import Kind, Quota
from rlplacement.planner.problem.units import Units

# For each depth, what each domain holds, the largest first.
Holdings = list[list[int]]


def fewest(holdings: Sequence[int], need: int) -> int:
    """The domains that it takes to hold `need`; UNLIMITED if all of them do not."""
    count = bisect_left(list(accumulate(holdings)), need) + 1
    return count if count <= len(holdings) else UNLIMITED


class Bounds:
    def __init__(self, units: Units, nesting: Nesting) -> None:
        self._units = units
        self._request = request = units.request
        self._tree = tree = request.tree
        room = Room(units)
        self.kinds = Counter(units.kinds)
        # How many units of each kind each host could take if it held nothing else.
        self.alone = {kind: self._alone(room, kind) for kind in self.kinds}
        self.open_hosts = sum(map(any, zip(*self.alone.values(), strict=True)))
        self.total = nesting.root.shape.amount
        # For each depth, what the job's share of a domain is always a multiple of.
        self.multiples = [max(1, _common_amount(nesting.root, depth)) for depth in range(tree.host_depth)]
        self.multiples.append(max(1, math.gcd(*(kind.demand[0] for kind in self.kinds))))
        self.multiples[0] = self.multiples[1]
        self.usable = self._usable()
        self.shapes: Counter[Shape] = Counter()
        for shape, nests in nesting.root.walk():
            self.shapes[shape] += len(nests)
        self._by_amount = self.holdings(self.usable, self.multiples, self._job_quotas())
        self.job_domains = self._job_domains()
        # For each shape and depth, the fewest domains that all its nests span between them.
        self.spans = {shape: self._spans(shape) for shape in self.shapes}
        self.possible = self._possible()
        self.cost = self._cost(nesting) if self.possible else ()
        # A higher bound, for placements that break no more preferences than the first one does.
        self._ideal = self.cost[: -tree.host_depth] + self._spread_out() if self.possible else ()

    def _alone(self, room: Room, kind: Kind) -> list[int]:
        counts = room.by_resources(kind, self._tree.everywhere)
        if kind.allowed:
            counts = [count if allowed else 0 for count, allowed in zip(counts, kind.allowed, strict=True)]
        return counts

    def _job_quotas(self) -> list[Quota]:
        return [quota for quota in self._units.rules.quotas if quota.pool is None]

    def _usable(self) -> dict[int, int]:
        """By host, the most of the measuring resource that the job could take."""
        amounts = [0] * len(self._tree.hosts)
        for kind, counts in self.alone.items():
            if need := kind.demand[0]:
                amounts = [amount + count * need for amount, count in zip(amounts, counts, strict=True)]
        size, free = self.multiples[-1], self._request.supply.free[0]
        return nonzero(self._tree.everywhere, [n // size * size for n in map(min, amounts, free)])

    def holdings(self, counts: Mapping[int, int], sizes: Sequence[int], quotas: Iterable[Quota]) -> Holdings:
        tree = self._tree
        holds, children = roll_up(tree, counts, sizes)
        limits = {quota.depth: quota.hosts for quota in quotas}
        for depth in range(tree.host_depth - 1, -1, -1) if limits else ():
            for domain in children.keys() & tree.at(depth):
                most = sum(holds[child] for child in children[domain])
                if depth in limits:
                    largest = sorted((counts.get(host, 0) for host in tree.hosts_in[domain]), reverse=True)
                    most = min(most, sum(largest[: limits[depth]]))
                holds[domain] = most // sizes[depth] * sizes[depth]
        return [
            sorted(filter(None, map(holds.get, tree.at(depth))), reverse=True)
            for depth in range(tree.host_depth + 1)
        ]

    def of_run(self, kind: Kind, sizes: Sequence[int]) -> Holdings:
        quotas = [self._units.rules.quotas[index] for index in kind.quotas]
        return self.holdings(nonzero(self._tree.everywhere, self.alone[kind]), sizes, quotas)

    def _job_domains(self) -> list[int]:
        tree, supply = self._tree, self._request.supply
        ones = [1] * (tree.host_depth + 1)
        needs = [(self._by_amount, self.total)] if self.total else []
        for resource in range(1, len(supply.resources)):
            total = sum(kind.demand[resource] * count for kind, count in self.kinds.items())
            free = nonzero(tree.everywhere, supply.free[resource])
            needs += [(self.holdings(free, ones, self._job_quotas()), total)] if total else []
        needs += [(self.of_run(kind, ones), count) for kind, count in self.kinds.items()]
        domains = [max(fewest(holds[depth], need) for holds, need in needs) for depth in range(len(ones))]
        for spread in self._units.rules.spreads:
            if spread.required:
                replicas = self._request.members[spread.member].component.replicas
                offered = self.spread_domains(spread.member, spread.keys)
                domains[spread.depth] = max(
                    domains[spread.depth], replicas if offered >= replicas else UNLIMITED
                )
        for quota in self._job_quotas():
            domains[quota.depth] = max(domains[quota.depth], math.ceil(domains[-1] / quota.hosts))
        return list(accumulate(domains, max))

    def spread_domains(self, member: str, keys: Sequence[int | None]) -> int:
        """The domains in which some worker of this member could go."""
        columns = [counts for kind, counts in self.alone.items() if member in kind.workers]
        return len({key for counts in columns for key, count in zip(keys, counts, strict=True) if count})

    def _spans(self, shape: Shape) -> list[int]:
        copies = self.shapes[shape]
        if shape.size == 1 or not (shape.kind or shape.amount):
            return [copies] * (self._tree.host_depth + 1)
        if shape.kind:
            sizes = required_multiples(shape.segments, self._tree.host_depth)
            holdings, need = self.of_run(shape.kind, sizes), shape.size
        else:
            holdings, need = self._by_amount, shape.amount
        return list(accumulate((_spans_of_copies(holds, need, copies) for holds in holdings), max))

    def _possible(self) -> bool:
        required = self._request.depth(self._request.topology.required)
        return (
            self.job_domains[-1] <= len(self._tree.hosts)
            and self.job_domains[required] == 1
            and all(
                spans[shape.required] == self.shapes[shape] and spans[-1] < UNLIMITED
                for shape, spans in self.spans.items()
            )
        )

    def _cost(self, nesting: Nesting) -> tuple[int, ...]:
        request, depths = self._request, range(1, self._tree.host_depth + 1)
        broken = int(self.job_domains[request.depth(request.topology.preferred)] > 1)
        uneven = 0
        for spread in self._units.rules.spreads:
            if not spread.required:
                replicas = request.members[spread.member].component.replicas
                domains = min(replicas, self.spread_domains(spread.member, spread.keys))
                least, extra = divmod(replicas, domains)
                broken += replicas - domains
                uneven += domains * math.comb(least, 2) + extra * least
        spans = [sum(member.component.replicas for member in request.members.values())] * len(depths)
        for shape, copies in self.shapes.items():
            for depth in depths:
                spans[depth - 1] += shape.replicas * (self.spans[shape][depth] - copies)
        kinds = self._units.kinds
        loose = Counter(
            sum(kinds[unit].demand[0] for unit in tie.units) for tie in nesting.loose if tie.replica
        )
        for amount, copies in loose.items():
            for depth in depths if amount else ():
                spans[depth - 1] += copies * (fewest(self._by_amount[depth], amount) - 1)
        return (0, 0, broken, uneven, *spans, *self.job_domains[1:])

    def _spread_out(self) -> tuple[int, ...]:
        """The job's domains, if each preferred spread uses all that it can."""
        domains = list(self.job_domains)
        for spread in self._units.rules.spreads:
            replicas = self._request.members[spread.member].component.replicas
            used = min(replicas, self.spread_domains(spread.member, spread.keys))
            for depth in range(1, spread.depth + 1):
                pairs = set(zip(self._tree.above[depth], spread.keys, strict=True))
                offers = sorted(Counter(domain for domain, _ in pairs).values(), reverse=True)
                domains[depth] = max(domains[depth], fewest(offers, used))
        return tuple(accumulate(domains[1:], max))

    def reached_by(self, cost: Sequence[int], terms: int | None = None) -> bool:
        """Whether a cost is at the bound, in all its terms or in the first few."""
        return tuple(cost[:terms]) == self._ideal[:terms]

    def least(self, earlier: Sequence[int]) -> int:
        """The bound on the term that follows these."""
        return (self._ideal if self.reached_by(earlier, len(earlier)) else self.cost)[len(earlier)]


def plain_domains(request: Request, member: str | None = None) -> list[int]:
    """For each depth, the domains that the GPUs or CPUs of the job, or of one member, fill by themselves."""
    tree, resource = request.tree, request.supply.resources[0]
    members = [request.members[member]] if member else list(request.members.values())
    if resource == GPU:
        need = gpus_reserved(each.share for each in members)
    else:
        need = sum(resource.asked_by(each.component) * len(each.first_spots) for each in members)
    before = [0, *accumulate(request.supply.free[0])]
    layers = ([tree.hosts_in[domain] for domain in tree.at(depth)] for depth in range(tree.host_depth + 1))
    return [
        fewest(sorted([before[hosts.stop] - before[hosts.start] for hosts in layer], reverse=True), need)
        for layer in layers
    ]


def unavoidably_broken(request: Request) -> int:
    """The preferences of the job and of spreads that the size of the cluster alone breaks."""
    broken = int(plain_domains(request)[request.depth(request.topology.preferred)] > 1)
    for component in (member.component for member in request.members.values()):
        if component.spread and (level := component.spread.preferred):
            broken += max(0, component.replicas - len(set(request.tree.apart(request.depth(level)))))
    return broken


def _spans_of_copies(holdings: Sequence[int], need: int, copies: int) -> int:
    alone = fewest(holdings, need)
    together = fewest(holdings, need * copies)
    whole = sum([holds // need for holds in holdings])
    return min(UNLIMITED, max(alone * copies, together, 2 * copies - whole))


def _common_amount(nest: Nest, depth: int) -> int:
    """The greatest common divisor of the largest parts that each lie in one domain at this depth."""
    return math.gcd(
        *(
            shape.amount
            if shape.size == 1 or shape.required >= max(depth, 1)
            else _common_amount(parts[0], depth)
            for shape, parts in nest.parts.items()
        )
    )
