"""What is left of the cluster while units are being placed, with a way back."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from rlplacement.planner.inputs.domains import Region
from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.problem.rules import Kind
from rlplacement.planner.problem.units import Claim, Units

UNLIMITED = sys.maxsize


class Room:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._rules = rules = units.rules
        self._tree = tree = units.request.tree
        self._free = [list(amounts) for amounts in units.request.supply.free]
        self.host_of = [NOWHERE] * units.count
        # By domain: the units in it, and what it has left of the measuring resource.
        self.held = [0] * len(tree.hosts_in)
        measure = self._free[0]
        self.left = measure + [sum(measure[each.start : each.stop]) for each in tree.hosts_in[len(measure) :]]
        self.unplaced = sum([kind.demand[0] for kind in units.kinds])
        self._followed = [[0] * len(tree.hosts) for _ in rules.follower_demands]
        # For each spread and domain, the units of each replica there.
        self._replicas: list[dict[int | None, Counter[int]]] = [{} for _ in rules.spreads]
        self._sides: Counter[tuple[int, int | None, bool]] = Counter()
        self._quota_units = [[0] * len(tree.hosts) for _ in rules.quotas]
        self._quota_hosts: Counter[tuple[int, int]] = Counter()
        self._log: list[tuple[Sequence[int], int, int]] = []

    def capacities(
        self, kind: Kind, region: Region, claims: Sequence[Claim] = (), crowd: int = UNLIMITED
    ) -> list[int]:
        """How many more such units each host can take, all at the same time.

        Under a preferred spread, a domain that holds `crowd` other replicas counts as full.
        """
        counts = self.by_resources(kind, region)
        if allowed := kind.allowed:
            counts = [count if allowed[host] else 0 for host, count in zip(region, counts, strict=True)]
        for index, side in kind.sides:
            keys = self._rules.exclusions[index].keys
            counts = [
                0 if self._sides.get((index, keys[host], not side)) else count
                for host, count in zip(region, counts, strict=True)
            ]
        for claim in claims:
            spread = self._rules.spreads[claim.spread]
            full = self._full(claim, region, 1 if spread.required else crowd)
            if spread.required and sum(each.spread == claim.spread for each in claims) > 1:
                return [0] * len(region)
            counts = [0 if spread.keys[host] in full else n for host, n in zip(region, counts, strict=True)]
        for index in kind.quotas:
            self._apply_quota(index, region, counts)
        return counts

    def by_resources(self, kind: Kind, region: Region) -> list[int]:
        columns = []
        for resource, (need, free) in enumerate(zip(kind.demand, self._free, strict=True)):
            extras = [(at, n) for at in kind.followers if (n := self._rules.follower_demands[at][resource])]
            if extras:
                amounts = [free[host] for host in region]
                for follower, extra in extras:
                    there = self._followed[follower]
                    amounts = [n if there[h] else n - extra for h, n in zip(region, amounts, strict=True)]
                columns.append([0 if n < 0 else n // need if need else UNLIMITED for n in amounts])
            elif need:
                columns.append([free[host] // need for host in region])
        return list(map(min, *columns)) if len(columns) > 1 else columns[0]

    def _full(self, claim: Claim, region: Region, limit: int) -> set[int | None]:
        keys, replicas = self._rules.spreads[claim.spread].keys, self._replicas[claim.spread]
        return {
            key
            for key in {keys[host] for host in region} & replicas.keys()
            if len(replicas[key]) >= limit and claim.replica not in replicas[key]
        }

    def _apply_quota(self, index: int, region: Region, counts: list[int]) -> None:
        """Keeps, of each domain's hosts not yet in use, the roomiest that its quota still allows."""
        quota, in_use = self._rules.quotas[index], self._quota_units[index]
        above = self._tree.above[quota.depth]
        unused = [at for at, host in enumerate(region) if counts[at] and not in_use[host]]
        for domain, positions in groupby(unused, key=lambda at: above[region[at]]):
            allowance = quota.hosts - self._quota_hosts[index, domain]
            for at in sorted(positions, key=lambda at: -counts[at])[allowance:]:
                counts[at] = 0

    def least_crowd(self, spread: int, keys: Iterable[int | None]) -> int:
        return min((len(self._replicas[spread].get(key, ())) for key in keys), default=0)

    def crowded(self, spread: int, keys: Iterable[int | None], crowd: int) -> int:
        """How many of these domains hold at least `crowd` replicas."""
        return sum(len(self._replicas[spread].get(key, ())) >= crowd for key in keys)

    def put(self, units: Sequence[int], host: int) -> None:
        """The units are of one kind, with the same claims."""
        self._change(units, host, 1)
        self._log.append((units, host, 1))

    def lift(self, unit: int) -> None:
        host = self.host_of[unit]
        self._change((unit,), host, -1)
        self._log.append(((unit,), host, -1))

    def mark(self) -> int:
        return len(self._log)

    def undo(self, mark: int) -> None:
        while len(self._log) > mark:
            units, host, sign = self._log.pop()
            self._change(units, host, -sign)

    def _change(self, units: Sequence[int], host: int, sign: int) -> None:
        kind, count = self._units.kinds[units[0]], sign * len(units)
        for unit in units:
            self.host_of[unit] = host if sign > 0 else NOWHERE
        for free, need in zip(self._free, kind.demand, strict=True):
            free[host] -= need * count
        amount = kind.demand[0] * count
        self.unplaced -= amount
        for follower in kind.followers:
            if _crosses_zero(self._followed[follower], host, count):
                demand = self._rules.follower_demands[follower]
                amount += demand[0] * sign
                for free, need in zip(self._free, demand, strict=True):
                    free[host] -= need * sign
        for above in self._tree.above:
            self.held[above[host]] += count
            self.left[above[host]] -= amount
        for index, side in kind.sides:
            self._sides[index, self._rules.exclusions[index].keys[host], side] += count
        for index in kind.quotas:
            if _crosses_zero(self._quota_units[index], host, count):
                self._quota_hosts[index, self._tree.above[self._rules.quotas[index].depth][host]] += sign
        for spread, replica in self._units.claims[units[0]]:
            replicas = self._replicas[spread].setdefault(self._rules.spreads[spread].keys[host], Counter())
            replicas[replica] += count
            if not replicas[replica]:
                del replicas[replica]


def _crosses_zero(counts: list[int], at: int, change: int) -> bool:
    """Adds to a count, and says whether it was or has become zero."""
    counts[at] += change
    return counts[at] in (0, change)
