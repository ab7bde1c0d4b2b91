"""Tracks what the cluster has left while units are being placed. Every change can be undone."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import or_

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers, as_array, count_earlier, distinct, runs
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.rules import UnitType
from rlplacement.planner.problem.units import ReplicaId, Units

UNLIMITED = sys.maxsize
# This is more units than any job has, and few enough that the sum over all hosts cannot overflow.
_PLENTY = 2**31


class ClusterState:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._rules = rules = units.rules
        self._tree = tree = units.request.tree
        # `free[resource][host]` is what a host has left.
        self.free = [amounts.copy() for amounts in units.request.free.arrays]
        self.host_of = np.full(units.count, ABSENT)
        # For each domain, the units placed in it, and what it has left of the job's main resource.
        self.placed = np.zeros(tree.domain_count, np.int64)
        self.left = units.request.free.main_by_domain.copy()
        # How much of the main resource the units without a host still need.
        self.unplaced = sum(each.demand[0] * count for each, count in units.type_counts.items())
        # For each `perHostOf` component and host, the units of its target there.
        self._target_units = np.zeros((len(rules.per_host_demands), len(tree.hosts)), np.int64)
        # For each spread and domain, the units of each replica there.
        self._replicas: list[dict[int, dict[int, int]]] = [{} for _ in rules.spreads]
        # For each exclusive pool, the units in each domain that are not (row 0) and are (row 1) of the pool.
        self._pool_units = np.zeros((len(rules.exclusions), 2, tree.domain_count), np.int64)
        # For each host limit, the units that it counts on each host, and the hosts in use in each domain.
        self._limited = np.zeros((len(rules.host_limits), tree.domain_count), np.int64)
        self._log: list[tuple[Numbers, Numbers, int]] = []

    def capacities(self, unit: int, hosts: Sequence[int] | Numbers, max_replicas: int = UNLIMITED) -> Numbers:
        """Returns how many more units like this one each host can take under every rule, all at once.

        Under a preferred spread, a domain that holds `max_replicas` other replicas counts as full.
        """
        return self._capacities(
            self._units.types[unit], as_array(hosts), self._units.replica_ids[unit], max_replicas
        )

    def _capacities(
        self, unit_type: UnitType, hosts: Numbers, ids: Sequence[ReplicaId] = (), most: int = UNLIMITED
    ) -> Numbers:
        counts = self.allowed_capacities(unit_type, hosts)
        for index, in_pool in unit_type.exclusions:
            counts[self._pool_units[index, 1 - in_pool][self._rules.exclusions[index].keys[hosts]] > 0] = 0
        if ids:
            counts[self._are_barred(ids, hosts.tolist(), most)] = 0
        for index in unit_type.host_limits:
            self._apply_host_limit(index, hosts, counts)
        return counts

    def allowed_capacities(self, unit_type: UnitType, hosts: Numbers) -> Numbers:
        """Counts only resources, beside the `perHostOf` replicas, on the hosts that this type may use."""
        allowed, demands = unit_type.allowed, self._rules.per_host_demands
        counts = np.full(len(hosts), _PLENTY) if allowed is None else allowed[hosts] * _PLENTY
        for resource, (need, free) in enumerate(zip(unit_type.demand, self.free, strict=True)):
            extras = [(at, demands[at][resource]) for at in unit_type.per_host if demands[at][resource]]
            amounts = free[hosts] if need or extras else free
            for per_host, extra in extras:
                amounts[self._target_units[per_host, hosts] == 0] -= extra
                counts[amounts < 0] = 0
            if need:
                counts = np.minimum(counts, (np.maximum(amounts, 0) if extras else amounts) // need)
        return counts.astype(np.int64, copy=False)

    def _are_barred(self, ids: Sequence[ReplicaId], hosts: Sequence[int], max_replicas: int) -> list[bool]:
        """Says for each host whether a spread keeps a unit of these replicas off it."""
        barred = [False] * len(hosts)
        for index, replica in ids:
            spread, present = self._rules.spreads[index], self._replicas[index]
            if spread.required and len(ids) > 1 and sum(each.spread == index for each in ids) > 1:
                return [True] * len(hosts)
            keys, most = list(map(spread.keys.__getitem__, hosts)), 1 if spread.required else max_replicas
            if full := {
                k for k in present.keys() & keys if len(present[k]) >= most and replica not in present[k]
            }:
                barred = list(map(or_, barred, map(full.__contains__, keys)))
        return barred

    def _apply_host_limit(self, index: int, hosts: Numbers, counts: Numbers) -> None:
        """Of each domain's unused hosts, keeps the largest that the limit allows, and zeroes the rest."""
        limit, in_use = self._rules.host_limits[index], self._limited[index]
        unused = (in_use[hosts] == 0).nonzero()[0]
        largest_first = unused[(-counts[unused]).argsort(kind="stable")]
        domains = self._tree.domain_array[limit.depth, hosts[largest_first]]
        counts[largest_first[in_use[domains] + count_earlier(domains) >= limit.hosts]] = 0

    def replica_counts(self, spread: int, keys: Iterable[int]) -> list[int]:
        """Returns how many replicas of this spread each of these domains holds."""
        return [len(self._replicas[spread].get(key, ())) for key in keys]

    def claim(self, unit: int, hosts: Sequence[int], max_replicas: int = UNLIMITED) -> bool:
        """Counts units of this one's replicas on these hosts, if their spreads allow it. `put` must follow.

        Each replica changes where the next may go, but all of them can then take their resources at once.
        """
        ids = self._units.replica_ids[unit]
        if is_allowed := not any(self._are_barred(ids, hosts, max_replicas)):
            self._count_replicas(ids, hosts, 1)
        return is_allowed

    def put(self, units: Sequence[int] | Numbers, hosts: Numbers) -> None:
        """Takes a host for each of these units of one type. Those with a spread must have been claimed."""
        self._log.append((as_array(units), hosts, 1))
        self._change(*self._log[-1], is_claimed=True)

    def put_fitting(self, units: Numbers, hosts: Numbers) -> bool:
        """Takes units of any types, and leaves out those that do not fit. It says whether all did."""
        for run in runs(self._units.run_of[units]):
            own, wanted = units[run], hosts[run]
            asked = np.bincount(offsets := wanted - (first := wanted.min()))
            room, used, at = asked.copy(), asked.nonzero()[0], np.arange(len(own))
            room[used] = self._capacities(self._units.types[own[0]], used + first)
            at = at[count_earlier(offsets) < room[offsets]] if (asked > room).any() else at
            if self._units.replica_ids[own[0]]:
                pairs = zip(own[at].tolist(), wanted[at].tolist(), strict=True)
                at = at[[fits for same in self._by_replicas(pairs) for fits in self._claim_each(*same)]]
            if len(at):
                self.put(own[at], wanted[at])
        return bool((self.host_of[units] != ABSENT).all())

    def _by_replicas(self, pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, Sequence[int]]]:
        """Takes (unit, host) pairs, and yields one unit and all hosts of each run with the same replicas."""
        for _, same in groupby(pairs, lambda pair: self._units.replica_ids[pair[0]]):
            units, hosts = zip(*same, strict=True)
            yield units[0], hosts

    def _claim_each(self, unit: int, hosts: Sequence[int]) -> list[bool]:
        return (
            [True] * len(hosts) if self.claim(unit, hosts) else [self.claim(unit, [host]) for host in hosts]
        )

    def remove(self, units: Numbers) -> None:
        for run in runs(self._units.run_of[units]):
            self._log.append((units[run], self.host_of[units[run]], -1))
            self._change(*self._log[-1])

    def checkpoint(self) -> int:
        return len(self._log)

    def roll_back(self, checkpoint: int) -> None:
        while len(self._log) > checkpoint:
            units, hosts, sign = self._log.pop()
            self._change(units, hosts, -sign)

    def _change(self, units: Numbers, hosts: Numbers, sign: int, *, is_claimed: bool = False) -> None:
        unit_type, rules = self._units.types[units[0]], self._rules
        self.host_of[units] = hosts if sign > 0 else ABSENT
        self.unplaced -= unit_type.demand[0] * sign * len(units)
        np.add.at(self.placed, self._take(hosts, unit_type.demand, sign), sign)
        for per_host in unit_type.per_host:
            changed = _crossing_zero(self._target_units[per_host], hosts, sign)
            self._take(changed, rules.per_host_demands[per_host], sign)
        for index in unit_type.host_limits:
            if (depth := rules.host_limits[index].depth) < self._tree.host_depth:
                changed = _crossing_zero(self._limited[index], hosts, sign)
                np.add.at(self._limited[index], self._tree.domain_array[depth, changed], sign)
        for index, in_pool in unit_type.exclusions:
            np.add.at(self._pool_units[index, int(in_pool)], rules.exclusions[index].keys[hosts], sign)
        if not is_claimed and self._units.replica_ids[units[0]]:
            for unit, own in self._by_replicas(zip(units.tolist(), hosts.tolist(), strict=True)):
                self._count_replicas(self._units.replica_ids[unit], own, sign)

    def _take(self, hosts: Numbers, demand: Sequence[int], sign: int) -> Numbers:
        """Takes the demand once for each time that a host is listed, and returns all of their domains."""
        for free, need in zip(self.free, demand, strict=True):
            if need:
                np.subtract.at(free, hosts, need * sign)
        domains = self._tree.domain_array.take(hosts, axis=1).ravel()
        np.subtract.at(self.left, domains, demand[0] * sign)
        return domains

    def _count_replicas(self, ids: Sequence[ReplicaId], hosts: Sequence[int], sign: int) -> None:
        for spread, replica in ids:
            for key in map(self._rules.spreads[spread].keys.__getitem__, hosts):
                present = self._replicas[spread].setdefault(key, {})
                if count := present.pop(replica, 0) + sign:
                    present[replica] = count


def _crossing_zero(counts: Numbers, hosts: Numbers, change: int) -> Numbers:
    """Adds to the count of each listed host, and returns those whose count was or has become zero."""
    was_zero = counts[hosts] == 0
    np.add.at(counts, hosts, change)
    return distinct(hosts[was_zero | (counts[hosts] == 0)])
