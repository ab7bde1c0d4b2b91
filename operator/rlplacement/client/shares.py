"""How much of a GPU to ask Ray for, where components time-share it."""

from collections import Counter

from rlplacement.api.fields import RAY_PRECISION
from rlplacement.api.plan import Plan, PlannedWorker

_STEPS = int(1 / RAY_PRECISION)


class GpuShares:
    """Footprints on one GPU may add up to more than 1. Then each is scaled down until they fit."""

    def __init__(self, plan: Plan) -> None:
        self._load: Counter[tuple[int | None, int]] = Counter()
        for component in plan.components:
            steps = _steps_on_each_gpu(component.resources.gpu)
            for worker in component.workers:
                for gpu in worker.gpus:
                    self._load[worker.host, gpu] += steps
        self._bundle_of = {
            (bundle.host, gpu): index
            for group in plan.groups
            for index, bundle in enumerate(group.bundles)
            for gpu in bundle.gpus
        }

    def bundles(self, worker: PlannedWorker) -> tuple[int, ...]:
        """The bundles of the worker's group that hold its GPUs, in the order of the GPUs."""
        if worker.group is None or worker.host is None:
            return ()
        return tuple(dict.fromkeys(self._bundle_of[worker.host, gpu] for gpu in worker.gpus))

    def num_gpus(self, worker: PlannedWorker, footprint: float) -> float:
        bundles = self.bundles(worker)
        if not bundles or (footprint > 1 and len(bundles) == 1):
            return footprint
        load = max(self._load[worker.host, worker.gpus[0]], _STEPS)
        return max(1, _steps_on_each_gpu(footprint) * _STEPS // load) / _STEPS


def _steps_on_each_gpu(footprint: float) -> int:
    return round(min(footprint, 1) * _STEPS)
