"""Follows a packing: gives each piece of the job its bin, and each of its units a host there."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.patterns.capacity import PackingBuilder, Path
from rlplacement.planner.patterns.packing import Solution
from rlplacement.planner.patterns.pieces import Part
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cluster_state import ClusterState
from rlplacement.planner.problem.rules import UnitType

# For each unit type, its units in the order in which they should fill the hosts.
UnitsByType = dict[UnitType, list[int]]
# Given the units of a bin and its hosts, this returns how many units of each type go on each host.
HostPacker = Callable[[UnitsByType, range], dict[UnitType, Numbers] | None]


def units_in_bins(
    problem: Problem, builder: PackingBuilder, job: Part, solution: Solution
) -> list[UnitsByType]:
    """A solution may have room for more parts than the job has, and the last of that stays empty."""
    found: list[UnitsByType] = [{} for _ in builder.bins]
    piece_of, types = {path: at for at, path in enumerate(builder.pieces)}, problem.units.types

    def share_out(sets: Sequence[Sequence[Part]], path: Path) -> None:
        """`sets` has the sets of one kind in each domain of their level."""
        model = next(own[0] for own in sets if own)
        domain_of_bin = builder.domain_of_bins(model.depth)
        for kind, (first, *_) in (model.children or {}).items():
            queues: list[Iterator[Part]] = [
                iter([part for each in own for part in (each.children or {})[kind]]) for own in sets
            ]
            if first.children:
                starts = np.unique(builder.domain_of_bins(first.depth), return_index=True)[1]
                counts = solution.set_counts[builder.first_set_count[(*path, kind)] :].tolist()
                pairs = zip(domain_of_bin[starts].tolist(), counts, strict=False)
                share_out([list(islice(queues[domain], count)) for domain, count in pairs], (*path, kind))
                continue
            counts = solution.patterns[:, piece_of[(*path, kind)]].tolist()
            for own, domain, count in zip(found, domain_of_bin.tolist(), counts, strict=True):
                for piece in islice(queues[domain], count):
                    for unit_type, units in groupby(piece.units, types.__getitem__):
                        own.setdefault(unit_type, []).extend(units)

    share_out([[job]], ())
    return found


class HostFiller:
    """Puts the units of one bin after another on hosts, under every rule of the job."""

    def __init__(self, problem: Problem, state: ClusterState, pack_hosts: HostPacker) -> None:
        self._problem, self._state, self._pack_hosts = problem, state, pack_hosts

    def fill(self, units: UnitsByType, hosts: range) -> bool:
        """The largest units go first, which is nearly always right. Where it is not, the hosts are packed."""
        capacity, checkpoint = self._problem.capacity, self._state.checkpoint()
        ease = {each: capacity[each][hosts.start : hosts.stop].sum() for each in units}
        order = sorted(units, key=lambda each: (not each.demand[0], ease[each]))
        if all(self._put(units[each], hosts, None) for each in order):
            return True
        self._state.roll_back(checkpoint)
        counts = self._pack_hosts(units, hosts)
        if counts is not None and all(self._put(units[each], hosts, counts[each]) for each in order):
            return True
        self._state.roll_back(checkpoint)
        return False

    def _put(self, units: Sequence[int], hosts: range, most: Numbers | None) -> bool:
        state, numbers = self._state, as_array(hosts)
        for _, same in groupby(units, self._problem.units.replica_ids.__getitem__):
            waiting = list(same)
            room = state.capacities(waiting[0], numbers)
            if (room := room if most is None else np.minimum(room, most)).sum() < len(waiting):
                return False
            # Hosts that are in use go first, and then the largest, so that the job takes few.
            order = np.lexsort([-room, state.placed[numbers] == 0])
            chosen = np.sort(order[room[order].cumsum().searchsorted(np.arange(len(waiting)), "right")])
            state.claim(waiting[0], numbers[chosen].tolist())
            state.put(waiting, numbers[chosen])
            if most is not None:
                most = most - np.bincount(chosen, minlength=len(hosts))
        return True
