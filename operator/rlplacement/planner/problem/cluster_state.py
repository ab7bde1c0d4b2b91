"""Tracks what the cluster has left while units are being placed. Every change can be undone."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from rlplacement.planner.inputs.bulk import assign, select
from rlplacement.planner.inputs.domains import HostIds
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.rules import UnitType
from rlplacement.planner.problem.units import ReplicaId, Units

UNLIMITED = sys.maxsize


class ClusterState:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._rules = rules = units.rules
        self._tree = tree = units.request.tree
        # `free[resource][host]` is what a host has left.
        self.free = [list(amounts) for amounts in units.request.free.amounts]
        self.host_of = [ABSENT] * units.count
        # For each domain, the units placed in it, and what it has left of the job's main resource.
        self.placed = [0] * len(tree.hosts_in)
        self.left: list[int] = units.request.free.main_by_domain.tolist()
        # How much of the main resource the units without a host still need.
        self.unplaced = sum(each.demand[0] * count for each, count in units.type_counts.items())
        # For each `perHostOf` component and host, the units of its target there.
        self._target_units = [[0] * len(tree.hosts) for _ in rules.per_host_demands]
        # For each spread and domain, the units of each replica there.
        self._replicas: list[dict[int | None, Counter[int]]] = [{} for _ in rules.spreads]
        # For each exclusive pool and domain, the units there that are (True) or are not (False) of the pool.
        self._pool_units: Counter[tuple[int, int | None, bool]] = Counter()
        # For each depth and domain, a bit for each of those counts that is not 0, to test all pools at once.
        self._pool_bits: dict[int, dict[int | None, int]] = {each.depth: {} for each in rules.exclusions}
        # For each host limit, the units that it counts on each host, and the hosts in use in each domain.
        self._limited_units = [[0] * len(tree.hosts) for _ in rules.host_limits]
        self._limited_hosts: Counter[tuple[int, int]] = Counter()
        self._log: list[tuple[Sequence[int], Sequence[int], int]] = []

    def capacities(self, unit: int, hosts: HostIds, max_replicas: int = UNLIMITED) -> list[int]:
        """Returns how many more units like this one each host can take under every rule, all at once.

        Under a preferred spread, a domain that holds `max_replicas` other replicas counts as full.
        """
        unit_type, replica_ids = self._units.types[unit], self._units.replica_ids[unit]
        counts = self.allowed_capacities(unit_type, hosts)
        conflicts: dict[int, int] = {}
        for index, in_pool in unit_type.exclusions:
            depth = self._rules.exclusions[index].depth
            conflicts[depth] = conflicts.get(depth, 0) | _pool_bit(index, not in_pool)
        for depth, bits in conflicts.items():
            keys, present = self._tree.spread_keys(depth), self._pool_bits[depth]
            counts = [0 if present.get(keys[h], 0) & bits else n for h, n in zip(hosts, counts, strict=True)]
        for replica_id in replica_ids:
            spread = self._rules.spreads[replica_id.spread]
            if spread.required and sum(each.spread == replica_id.spread for each in replica_ids) > 1:
                return [0] * len(hosts)
            if spread.required or max_replicas != UNLIMITED:
                full = self._full_domains(replica_id, hosts, 1 if spread.required else max_replicas)
                counts = [0 if spread.keys[h] in full else n for h, n in zip(hosts, counts, strict=True)]
        for index in unit_type.host_limits:
            self._apply_host_limit(index, hosts, counts)
        return counts

    def allowed_capacities(self, unit_type: UnitType, hosts: HostIds) -> list[int]:
        """Like `resource_capacities`, but gives 0 for the hosts that this type may never use."""
        counts = self.resource_capacities(unit_type, hosts)
        if allowed := unit_type.allowed:
            return [count if allowed[host] else 0 for host, count in zip(hosts, counts, strict=True)]
        return counts

    def resource_capacities(self, unit_type: UnitType, hosts: HostIds) -> list[int]:
        """Returns how many more units each host has resources for, beside their `perHostOf` replicas."""
        counts: list[int] | None = None
        for resource, (need, free) in enumerate(zip(unit_type.demand, self.free, strict=True)):
            extras = self._per_host_extras(unit_type, resource) if unit_type.per_host else ()
            amounts = select(free, hosts) if need or extras else []
            for per_host, extra in extras:
                there = self._target_units[per_host]
                amounts = [n if there[h] else n - extra for h, n in zip(hosts, amounts, strict=True)]
            if extras:
                column = [0 if n < 0 else n // need if need else UNLIMITED for n in amounts]
                counts = column if counts is None else list(map(min, counts, column))
            elif need and counts is None:
                counts = [n // need for n in amounts]
            # Most often the first resource is the only one that sets a limit.
            elif counts and need and min(amounts) < need * max(counts):
                counts = list(map(min, counts, [n // need for n in amounts]))
        return counts or []

    def _per_host_extras(self, unit_type: UnitType, resource: int) -> list[tuple[int, int]]:
        """Lists each `perHostOf` component that follows this type, with what it takes of a resource."""
        return [(at, n) for at in unit_type.per_host if (n := self._rules.per_host_demands[at][resource])]

    def _full_domains(self, own: ReplicaId, hosts: HostIds, max_replicas: int) -> set[int | None]:
        keys, replicas = self._rules.spreads[own.spread].keys, self._replicas[own.spread]
        in_use = {keys[host] for host in hosts} & replicas.keys()
        return {
            key for key in in_use if len(replicas[key]) >= max_replicas and own.replica not in replicas[key]
        }

    def _apply_host_limit(self, index: int, hosts: HostIds, counts: list[int]) -> None:
        """Of each domain's unused hosts, keeps the largest that the limit allows, and zeroes the rest."""
        limit, in_use = self._rules.host_limits[index], self._limited_units[index]
        domain_of = self._tree.domain_of[limit.depth]
        unused = [at for at, host in enumerate(hosts) if counts[at] and not in_use[host]]
        for domain, positions in groupby(unused, key=lambda at: domain_of[hosts[at]]):
            allowance = limit.hosts - self._limited_hosts[index, domain]
            for at in sorted(positions, key=lambda at: -counts[at])[allowance:]:
                counts[at] = 0

    def replica_counts(self, spread: int, keys: Iterable[int | None]) -> list[int]:
        """Returns how many replicas of this spread each of these domains holds."""
        return [len(self._replicas[spread].get(key, ())) for key in keys]

    def put(self, units: Sequence[int], host: int) -> None:
        self.put_each(units, [host] * len(units))

    def put_each(self, units: Sequence[int], hosts: Sequence[int]) -> None:
        """Takes a host for each unit. The units must have the same type and the same replica ids."""
        self._change(units, hosts, 1)
        self._log.append((units, hosts, 1))

    def remove(self, unit: int) -> None:
        self._log.append(((unit,), (self.host_of[unit],), -1))
        self._change(*self._log[-1])

    def checkpoint(self) -> int:
        return len(self._log)

    def roll_back(self, checkpoint: int) -> None:
        while len(self._log) > checkpoint:
            units, hosts, sign = self._log.pop()
            self._change(units, hosts, -sign)

    def _change(self, units: Sequence[int], hosts: Sequence[int], sign: int) -> None:
        unit_type, parent_of = self._units.types[units[0]], self._tree.parent_of
        assign(self.host_of, units, hosts if sign > 0 else [ABSENT] * len(units))
        counts = {hosts[0]: 1} if len(hosts) == 1 else Counter(hosts)
        for free, need in zip(self.free, unit_type.demand, strict=True):
            need *= sign
            for host, count in counts.items() if need else ():
                free[host] -= need * count
        placed, left, need, layer = self.placed, self.left, unit_type.demand[0] * sign, counts
        self.unplaced -= need * len(units)
        for _ in self._tree.domain_of:
            above: dict[int, int] = {}
            for domain, count in layer.items():
                placed[domain] += count * sign
                left[domain] -= count * need
                parent = parent_of[domain]
                above[parent] = above.get(parent, 0) + count
            layer = above
        replica_ids = self._units.replica_ids[units[0]]
        if unit_type.per_host or unit_type.exclusions or unit_type.host_limits or replica_ids:
            for host, count in counts.items():
                self._count_for_rules(unit_type, replica_ids, host, count * sign)

    def _count_for_rules(
        self, unit_type: UnitType, replica_ids: Sequence[ReplicaId], host: int, count: int
    ) -> None:
        rules, sign = self._rules, 1 if count > 0 else -1
        for per_host in unit_type.per_host:
            if _crosses_zero(self._target_units[per_host], host, count):
                for free, need in zip(self.free, rules.per_host_demands[per_host], strict=True):
                    free[host] -= need * sign
                for domain_of in self._tree.domain_of:
                    self.left[domain_of[host]] -= rules.per_host_demands[per_host][0] * sign
        for index, in_pool in unit_type.exclusions:
            key, bits = rules.exclusions[index].keys[host], self._pool_bits[rules.exclusions[index].depth]
            self._pool_units[index, key, in_pool] += count
            if self._pool_units[index, key, in_pool] in (0, count):
                bits[key] = bits.get(key, 0) ^ _pool_bit(index, in_pool)
        for index in unit_type.host_limits:
            if _crosses_zero(self._limited_units[index], host, count):
                self._limited_hosts[index, self._tree.domain_of[rules.host_limits[index].depth][host]] += sign
        for spread, replica in replica_ids:
            replicas = self._replicas[spread].setdefault(rules.spreads[spread].keys[host], Counter())
            replicas[replica] += count
            if not replicas[replica]:
                del replicas[replica]


def _pool_bit(exclusion: int, in_pool: bool) -> int:
    return 1 << 2 * exclusion + in_pool


def _crosses_zero(counts: list[int], at: int, change: int) -> bool:
    """Adds to a count, and says whether it was or has become zero."""
    counts[at] += change
    return counts[at] in (0, change)
