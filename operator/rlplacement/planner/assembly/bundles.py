"""Builds the plan's bundles from the hosts of its workers, and gives out the GPU numbers of each host."""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlplacement.api.plan import Bundle
from rlplacement.api.rows import Column, Rows
from rlplacement.api.spec import Component, Resources
from rlplacement.planner.inputs.bulk import Numbers, count_earlier, distinct
from rlplacement.planner.inputs.history import ABSENT, History
from rlplacement.planner.inputs.pools import STEPS, PoolUsage, in_steps

# Two numbers below this are sorted and compared as one.
_PAIR = 2**32


class PlacedComponent(NamedTuple):
    spec: Component
    usage: PoolUsage
    # The number of each replica.
    replicas: Sequence[int]
    # These have each worker's host, its row of bundle ids, and its peers.
    hosts: Numbers
    bundles: Numbers
    peers: Column
    # The position in the previous plan of each worker that keeps its GPU numbers, and ABSENT for the others.
    kept: Numbers


def column(numbers: Numbers, values: Sequence[object] | None = None) -> Column:
    (cells := array("q")).frombytes(np.ascontiguousarray(numbers, np.int64).view(np.uint8).data)
    return Column(cells, values)


class Bundles:
    """Its arrays are by bundle id."""

    def __init__(self, components: Sequence[PlacedComponent], history: History | None) -> None:
        self._components, count = components, 1 + max(int(each.bundles.max()) for each in components)
        self.host_of, users = np.zeros((2, count), np.int64)
        for each in components:
            self.host_of[each.bundles] = each.hosts[:, None]
            users[each.bundles] += 1
        gpus = self._gpu_numbers(history)
        self._gpus, self._gpu_sets = gpus - ABSENT, [tuple[int, ...](), *zip(range(gpus.max() + 1))]
        # A worker with several GPUs has only its first bundle, unless another component shares one of them.
        self.exists = np.ones(count, bool)
        self.worker_gpus = [column(self._gpus[each.bundles[:, 0]], self._gpu_sets) for each in components]
        for at, each in enumerate(components):
            if each.bundles.shape[1] > 1:
                own = self.worker_gpus[at] = Column.of(map(tuple, gpus[each.bundles].tolist()))
                merged = (users[each.bundles] == 1).all(axis=1)
                self.exists[each.bundles[merged, 1:]] = False
                self._gpus[each.bundles[merged, 0]] = len(self._gpu_sets) + np.asarray(own.numbers)[merged]
                self._gpu_sets += own.values or ()

    def rows(self, ids: Numbers, hosts: Numbers) -> Rows[Bundle]:
        """`hosts` gives each host's position in the plan."""
        # Each bundle has one of a few loads, which say how many workers of each component it holds.
        load_of, loads = np.zeros_like(self.host_of), [tuple[tuple[Resources, int], ...]()]
        for each in self._components:
            workers = np.bincount(each.bundles[:, 0])
            own = np.flatnonzero(workers)
            pairs = distinct(codes := load_of[own] * _PAIR + workers[own])
            load_of[own] = len(loads) + np.searchsorted(pairs, codes)
            loads += [(*loads[pair // _PAIR], (each.spec.resources, pair % _PAIR)) for pair in pairs.tolist()]
        positions = column(load_of[ids]).numbers
        amounts = (Column(positions, values) for values in zip(*map(_total, loads), strict=True))
        return Rows(
            Bundle, [column(hosts[self.host_of[ids]]), column(self._gpus[ids], self._gpu_sets), *amounts]
        )

    def _gpu_numbers(self, history: History | None) -> Numbers:
        """A bundle that keeps no number gets the lowest one of its host that is still unused."""
        gpus, has_gpu = np.full_like(self.host_of, ABSENT), np.zeros(len(self.host_of), bool)
        for each in (each for each in self._components if each.spec.resources.gpu):
            has_gpu[each.bundles], stays, width = True, each.kept != ABSENT, each.bundles.shape[1]
            if history and stays.any():
                positions, gpu_sets = history.components[each.spec.name].rows.column("gpus")
                table = np.array([own if len(own) == width else (ABSENT,) * width for own in gpu_sets or ()])
                gpus[each.bundles[stays]] = table[np.asarray(positions)[each.kept[stays]]]
        new = has_gpu & (gpus == ABSENT)
        hosts = self.host_of[new]
        is_beside = (gpus != ABSENT) & (np.bincount(hosts, minlength=self.host_of.max() + 1) > 0)[
            self.host_of
        ]
        taken = np.sort(self.host_of[is_beside] * _PAIR + gpus[is_beside])
        # This counts, for each number that is taken, the unused ones below it.
        taken -= count_earlier(taken // _PAIR)
        gpus[new] = earlier = count_earlier(hosts)
        if len(taken):
            gpus[new] += taken.searchsorted(hosts * _PAIR + earlier, "right") - taken.searchsorted(
                hosts * _PAIR
            )
        return gpus


def _total(workers: Sequence[tuple[Resources, int]]) -> tuple[float, int, tuple[tuple[str, float], ...]]:
    cpu = memory = 0
    custom: Counter[str] = Counter()
    for resources, times in workers:
        cpu += in_steps(resources.cpu) * times
        memory += resources.memory * times
        custom.update({name: in_steps(amount) * times for name, amount in resources.custom.items()})
    return cpu / STEPS, memory, tuple((name, n / STEPS) for name, n in sorted(custom.items()) if n)
