"""Builds the plan's bundles from an assignment, and gives out the GPU numbers of each host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count, filterfalse, islice
from typing import Any

from rlplacement.api.plan import Bundle
from rlplacement.api.spec import Component, Resources
from rlplacement.planner.inputs.bulk import assign, from_rows, select
from rlplacement.planner.inputs.bundle_table import FixedComponent
from rlplacement.planner.inputs.history import WorkerHosts
from rlplacement.planner.inputs.pools import STEPS, gpus_filled, gpus_per_worker, in_steps, positions_in_range
from rlplacement.planner.inputs.request import PlanRequest

# These are the CPU, memory and custom resources of a bundle.
_Amounts = tuple[float, int, tuple[tuple[str, float], ...]]


class Bundles:
    """`numbers` gives each host's position in the plan. The `intact` old groups keep their GPU numbers."""

    def __init__(
        self, request: PlanRequest, hosts: WorkerHosts, numbers: Mapping[int, int], intact: set[int]
    ) -> None:
        self._table, self._numbers = request.table, numbers
        self.host_of = [0] * len(self._table.is_gpu)
        for name, component in request.components.items():
            own = [numbers[host] for host in hosts[name]]
            if component.width > 1:
                own = [host for host in own for _ in range(component.width)]
            assign(self.host_of, component.bundles, own)
        kept = request.history.kept_gpus(intact) if request.history else {}
        self._kept_per_host = request.history.kept_per_host_gpus(hosts) if request.history else {}
        taken: dict[int, set[int]] = {}
        for bundle, gpu in kept.items():
            taken.setdefault(self.host_of[bundle], set()).add(gpu)
        for (_, host), gpus in self._kept_per_host.items():
            taken.setdefault(numbers[host], set()).update(gpus)
        # For each host, the GPU numbers still to give out.
        self._unused = [
            filterfalse(taken[host].__contains__, count()) if host in taken else count()
            for host in range(len(numbers))
        ]
        # A large job has many bundles and few different GPU numbers, so bundles share these tuples.
        alone, unused = cache(lambda gpu: (gpu,)), self._unused
        self._gpus: list[tuple[int, ...]] = [
            alone(kept[bundle] if bundle in kept else next(unused[host])) if is_gpu else ()
            for bundle, host, is_gpu in zip(count(), self.host_of, self._table.is_gpu)
        ]
        # An id has None here if its GPU was merged into the first bundle of its worker.
        rows = zip(self.host_of, self._gpus, *self._amounts(), strict=True)
        self.by_id: list[Bundle | None] = [*from_rows(Bundle, rows)]
        self._merge_multi_gpu_workers()

    def _amounts(self) -> list[list[Any]]:
        """Returns a column for each part of `_Amounts`, with a value for each bundle id."""
        components = self._table.components
        columns: list[list[Any]] = [[nothing] * len(self._table.is_gpu) for nothing in _total(())]
        users: dict[int, tuple[tuple[str, int], ...]] = {}
        total = cache(lambda pairs: _total([(components[name].spec.resources, n) for name, n in pairs]))
        for name, component in components.items():
            if component.overlaps or 0 < component.spec.resources.gpu < 1:
                for bundle, workers in Counter(component.first_bundles).items():
                    users[bundle] = (*users.get(bundle, ()), (name, workers))
            else:
                for column, amount in zip(columns, total(((name, 1),)), strict=True):
                    assign(column, component.first_bundles, [amount] * len(component.first_bundles))
        for at, column in enumerate(columns):
            assign(column, list(users), [total(pairs)[at] for pairs in users.values()])
        return columns

    def _merge_multi_gpu_workers(self) -> None:
        """Gives each worker with several GPUs one bundle, unless another component shares one of them."""
        wide = [each for each in self._table.components.values() if each.width > 1]
        shared = self._table.shared_bundles() if wide else set()
        for component in wide:
            for ids, gpus in zip(component.chunks(1), self.worker_gpus(component), strict=True):
                if (first := self.by_id[ids[0]]) and shared.isdisjoint(ids):
                    for bundle in ids:
                        self.by_id[bundle] = None
                    self.by_id[ids[0]] = Bundle(first.host, gpus, *first[2:])

    def worker_gpus(self, component: FixedComponent) -> Sequence[tuple[int, ...]]:
        if component.width == 1:
            return select(self._gpus, component.bundles)
        return [tuple([self._gpus[bundle][0] for bundle in ids]) for ids in component.chunks(1)]

    def add_per_host_replica(self, component: Component, host: int) -> tuple[list[Bundle], list[int]]:
        """Returns the bundles of one `perHostOf` replica, and the position of each worker's among them."""
        number, width = self._numbers[host], gpus_per_worker(component)
        gpus = self._kept_per_host.get((component.name, host))
        gpus = gpus or tuple(islice(self._unused[number], gpus_filled(component)))
        starts = positions_in_range(component) if component.resources.gpu else range(component.workers)
        total = cache(lambda workers: _total([(component.resources, workers)]))
        bundles = [Bundle(number, gpus[at : at + width], *total(n)) for at, n in Counter(starts).items()]
        return bundles, [start // width for start in starts]


def _total(workers: Iterable[tuple[Resources, int]]) -> _Amounts:
    cpu = memory = 0
    custom: Counter[str] = Counter()
    for resources, times in workers:
        cpu += in_steps(resources.cpu) * times
        memory += resources.memory * times
        custom.update({name: in_steps(amount) * times for name, amount in resources.custom.items()})
    return cpu / STEPS, memory, tuple((name, n / STEPS) for name, n in sorted(custom.items()) if n)
