"""Guesses how many pods of each worker group a job could use, for a plan that may choose among them.

Groups of unlike shapes compete for the nodes, and pods that are offered for one take room from the other.
So it matters to offer no more than a group could need, although the plan decides what is really used.
"""

import math
from collections.abc import Callable, Mapping

from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.inputs.pools import workers_on_one_host
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.inventory import ROUNDING_ERROR
from rlplacement.topology.kuberay import PodShape


def pods_to_offer(
    spec: PlacementSpec, shapes: Mapping[str, PodShape], capacity: NodeCapacity
) -> list[dict[str, int]]:
    """Numbers of pods by group, to be tried in this order. The last has all that any plan could use."""
    workers = sum(spec.wanted_replicas(each) * each.workers for each in spec.components)
    # No host of a plan is without a worker, and no domain that has spares is without a host.
    most = dict.fromkeys(shapes, workers * (1 + sum(spec.repair.spare_hosts_per.values())))
    if len(shapes) == 1:
        return [most]
    return [
        *(_estimate(spec, shapes, capacity, size) for size in (spec.wanted_replicas, spec.needed_replicas)),
        most,
    ]


def _estimate(
    spec: PlacementSpec,
    shapes: Mapping[str, PodShape],
    capacity: NodeCapacity,
    size: Callable[[Component], int],
) -> dict[str, int]:
    pods = dict.fromkeys(shapes, 0)
    for component in (each for each in spec.components if not each.per_host_of):
        fitting = {
            name: fit
            for name, shape in shapes.items()
            if (fit := _workers_in_pod(component, shape, capacity))
        }
        # A worker with no GPU is no reason to ask for a pod that has some, if another will do.
        without_gpus = [name for name in fitting if not shapes[name].ray.gpus]
        for name in without_gpus or fitting:
            pods[name] += _pods_for(component, size(component), fitting[name])
    return pods


def _pods_for(component: Component, replicas: int, workers_in_pod: int) -> int:
    if workers_in_pod < component.workers or component.spread:
        return replicas * math.ceil(component.workers / workers_in_pod)
    return math.ceil(replicas / (workers_in_pod // component.workers))


def _workers_in_pod(component: Component, shape: PodShape, capacity: NodeCapacity) -> int:
    selector, asked = component.node_selector, component.resources
    nodes = (
        node for node in capacity.room_for(shape) if not selector or selector.matches(capacity.labels(node))
    )
    if (node := next(nodes, None)) is None:
        return 0
    whole_node = capacity.allocatable(node)
    offered = shape.ray.amounts(float(whole_node.get("cpu", 0)), int(whole_node.get("memory", 0)))
    needs = {"GPU": asked.gpu, "CPU": asked.cpu, "memory": asked.memory, **asked.custom}
    fit = min(int(offered.get(name, 0) / amount + ROUNDING_ERROR) for name, amount in needs.items() if amount)
    return fit - fit % workers_on_one_host(component)
