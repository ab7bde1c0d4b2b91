"""Seeded jobs on pods of several shapes that are known to fit, as each is built backwards from its plan."""

import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from rlplacement.planner.pods.constraints import PendingPod, SameDomain
from rlplacement.planner.pods.planning import plan_pods
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.ray_start import RayResources
from tests.clusters import component, host, inventory, job, node
from tests.planning.oracle import optimum

FEATURES = ("shapes", "mixed nodes", "numOfHosts", "sized")
RACK_DEPTH = 2


class PodCase(NamedTuple):
    spec: object
    # Its hosts are the nodes.
    cluster: object
    pods: list
    same_domain: list

    def plan(self, *, explain=False):
        capacity = NodeCapacity(map(node, self.cluster.hosts), DEFAULT_LEVELS)
        planned = plan_pods(self.spec, self.pods, capacity, same_domain=self.same_domain, explain=explain)
        assert not capacity.overdrawn()
        return planned

    def optimum(self):
        """The least cost over all the nodes that the pods could have. It knows no `same_domain`."""
        assert not self.same_domain
        shapes = {pod.shape.group: (pod.shape, pod.optional) for pod in self.pods}
        hosts = [
            replace(each, name=f"{each.name} {group} {at}", gpus=own.ray.gpus, cpu=own.ray.cpu)
            for each in self.cluster.hosts
            for group, (own, _) in shapes.items()
            for at in range(min(own.count, each.gpus // own.ray.gpus))
        ]

        def restrict(model, used):
            runs = {each.name: model.new_bool_var("") for each in hosts}
            for name, variable in runs.items():
                model.add_implication(used[name], variable)
            for each in self.cluster.hosts:
                model.add(
                    sum(pod.gpus * runs[pod.name] for pod in hosts if pod.node == each.name) <= each.gpus
                )
            for group, (own, optional) in shapes.items():
                pods = sum(variable for name, variable in runs.items() if name.split()[1] == group)
                model.add_linear_constraint(pods, 0 if optional else own.count, own.count)

        return optimum(self.spec, inventory(*hosts), restrict=restrict)


def shape(group, gpus, count, hosts_per_replica=1):
    requests = {"nvidia.com/gpu": Decimal(gpus), "cpu": Decimal(gpus * 4), "pods": Decimal(1)}
    return PodShape(group, count, requests, RayResources(gpus, gpus * 4), hosts_per_replica=hosts_per_replica)


def pods_of(own, *, optional=False):
    size = own.hosts_per_replica
    replicas = [f"{own.group}-{at // size}" for at in range(own.count)]
    return [
        PendingPod(f"{replica}-{at % size}", own, None, replica, replica if size > 1 else None, optional)
        for at, replica in enumerate(replicas)
    ]


def small(seed):
    """A job that was not built from a plan, on a few uneven racks, with about the pods that it needs."""
    draw = random.Random(f"small {seed}")
    hosts = [
        host(f"r{rack}-n{at}", draw.choice([2, 4, 4, 4, 8]), block=f"b{rack // 3}", rack=f"r{rack}")
        for rack in range(draw.randint(2, 4))
        for at in range(draw.randint(1, 4))
    ]
    components, pods = [], []
    for name, size in (("train", 4), ("rollout", draw.choice([1, 2, 2]))):
        replicas, per_replica = draw.randint(1, 3), draw.randint(1, 3)
        fields = draw.choice(
            [{}, {"topology": {"preferred": "rack"}}, *[{"topology": {"required": "rack"}}] * 3]
        )
        fields |= draw.choice([{}, {"segments": [{"size": size, "required": "host"}]}])
        components.append(component(name, gpu=1, replicas=replicas, workers=size * per_replica, **fields))
        count = replicas * per_replica + draw.choice([0, 0, 0, 1, 2])
        pods += pods_of(shape(name, size, count), optional=draw.random() < 0.3)
    return PodCase(job(*components), inventory(*hosts), pods, [])


def planted(seed, feature, nodes, fill):
    """About `nodes` nodes, of whose GPUs the pods take up to `fill`. Each component has its own pod size."""
    draw = random.Random(f"{seed} {feature} {nodes} {fill}")
    gpus, rack_nodes = draw.choice([(4, 18), (8, 8)] if nodes > 20 else [(4, 2), (4, 3), (8, 2)])
    sizes = [gpus, gpus // 2, draw.choice([gpus, gpus // 2, gpus // 4])]
    # The GPUs of a pod, and the pods of a replica, which must share a rack.
    parts = [(size, draw.randint(1, max(2, gpus * rack_nodes * 3 // 5 // size))) for size in sizes]
    hosts, replicas, allowance = [], Counter(), 0
    for rack in range(-(-nodes // rack_nodes)):
        free = [
            draw.choice([gpus, gpus, gpus // 2]) if feature == "mixed nodes" else gpus
            for _ in range(rack_nodes)
        ]
        place = {"block": f"b{rack // 8}", "rack": f"r{rack}"}
        hosts += [host(f"r{rack}-n{at}", amount, **place) for at, amount in enumerate(free)]
        allowance += fill * sum(free)
        fillings = [_filling(draw, parts, list(free), allowance) for _ in range(20)]
        taken, added = max(fillings, key=lambda each: each[0])
        allowance -= taken
        replicas.update(added)
    components, pods, same_domain = [], [], []
    for at, count in sorted(replicas.items()):
        size, per_replica = parts[at]
        segments = [{"size": size, "required": "host"}] if draw.random() < 0.5 else []
        fields = {"replicas": count, "workers": size * per_replica, "segments": segments}
        components.append(component(f"c{at}", gpu=1, topology={"required": "rack"}, **fields))
        is_sized = feature == "sized" and at > 0
        own = shape(
            f"g{at}",
            size,
            count * per_replica * (1 + is_sized),
            per_replica if feature == "numOfHosts" else 1,
        )
        pods += (new := pods_of(own, optional=is_sized))
        for first in range(0, len(new), per_replica) if feature == "numOfHosts" else ():
            same_domain.append(
                SameDomain(RACK_DEPTH, frozenset(pod.id for pod in new[first : first + per_replica]))
            )
    return PodCase(job(*components), inventory(*hosts), pods, same_domain)


def _filling(draw, parts, free, allowance):
    """Adds random replicas to a rack as far as they fit. Returns their GPUs and their components."""
    taken, added = 0, []
    for at in draw.choices(range(len(parts)), k=sum(free)):
        size, pods = parts[at]
        if taken + size * pods > allowance or sum(left // size for left in free) < pods:
            continue
        for _ in range(pods):
            free[min((left, index) for index, left in enumerate(free) if left >= size)[1]] -= size
        taken, added = taken + size * pods, [*added, at]
    return taken, added
