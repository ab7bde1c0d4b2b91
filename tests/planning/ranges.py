"""The pool and the pool's GPUs of every worker, as the strategies define them."""

import math
from collections import Counter
from fractions import Fraction

from rlplacement.api.ranges import parse_ranges


def pool_of(spec, component):
    if spec.strategy == "Manual":
        return component.pool
    if spec.strategy == "Colocate":
        return "main"
    return "train" if component.effective_role in ("Train", "Buffer") else "rollout"


def pool_gpus(spec):
    """For each component but those with `perHostOf`, a tuple of the pool's GPUs for each worker."""
    ends = Counter()
    result = {}
    for component in spec.components:
        if component.per_host_of:
            continue
        offsets = _offsets(component)
        demand = max((offset + 1 for each in offsets for offset in each), default=0)
        if component.gpu_range:
            numbers = [number for run in parse_ranges(component.gpu_range) for number in run]
        else:
            layer = _layer(spec, component)
            numbers = range(ends[layer], ends[layer] + demand)
            ends[layer] += demand
        result[component.name] = [tuple(numbers[offset] for offset in each) for each in offsets]
    return result


def _offsets(component):
    gpu, workers = component.resources.gpu, range(component.replicas * component.workers)
    if 0 < gpu < 1:
        sharing = math.floor(1 / Fraction(str(gpu)))
        size = component.workers
        if component.spread and component.spread.required:
            return [(at // size * math.ceil(size / sharing) + at % size // sharing,) for at in workers]
        return [(worker // sharing,) for worker in workers]
    return [tuple(range(worker * int(gpu), (worker + 1) * int(gpu))) for worker in workers]


def _layer(spec, component):
    """Components of one layer lie end to end. This takes Rollout to come first in its pool."""
    role = component.effective_role
    if spec.strategy == "Colocate" and role == "Train":
        return component.name
    return pool_of(spec, component), role == "Env" and spec.env_strategy == "DeviceColocate"
