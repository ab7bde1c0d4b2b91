"""Counts the pods that a placement would use on nodes that do not exist yet, and so have no known racks."""

from collections import Counter

from rlplacement.api import names
from rlplacement.api.spec import Constraint, PlacementSpec
from rlplacement.planner import Refusal, plan
from rlplacement.steering.observed import Observed
from rlplacement.steering.pod_shapes import PodDetails
from rlplacement.topology.inventory import Inventory, build_host
from rlplacement.topology.kuberay import PodShape

# Where a pod sets no limit, Ray offers all of a node that is not known yet.
_AMPLE_CPUS, _AMPLE_MEMORY = 1024, 2**44
_MOST_PODS = 5000


def pods_on_new_nodes(observed: Observed, placement: str, details: PodDetails) -> Counter[str] | None:
    """By worker group. It is None if no nodes could help, as when the pods are too small or too few."""
    spec = observed.placements[placement].spec
    assert isinstance(spec, PlacementSpec)
    workers = sum(spec.wanted_replicas(each) * each.workers for each in spec.components)
    offered: list[tuple[PodShape, int]] = [
        (details.shapes[uid], 1) for uid, pod in observed.pods.items() if pod.head and uid in details.shapes
    ]
    for group in observed.groups.values():
        most = group.max_replicas * group.shape.hosts_per_replica
        offered.append((group.shape, most if group.sized_by == placement else group.shape.count))
    domains = ("new",) * len(observed.levels)
    hosts = {
        name: build_host(
            name, name, domains, amounts, shape.rules.selector, head=shape.head, worker_group=shape.group
        )
        for shape, count in offered
        for amounts in [shape.ray.amounts(_AMPLE_CPUS, _AMPLE_MEMORY)]
        for name in (f"{shape.group}-{number}" for number in range(min(count, workers, _MOST_PODS)))
    }
    inventory = Inventory(observed.level_names, tuple(hosts.values()))
    found = plan(_for_one_domain(spec, inventory), inventory, explain=False)
    if isinstance(found, Refusal):
        return None
    pods = Counter(hosts[host.name].worker_group for host in found.hosts)
    for largest, _ in pods.most_common(1):
        pods[largest] += sum(spec.repair.spare_hosts_per.values())
    return pods


def _for_one_domain(spec: PlacementSpec, inventory: Inventory) -> PlacementSpec:
    """What must be in different domains need only be on different hosts, and unknown labels may match."""
    apart = Constraint(required=names.HOST_LEVEL)
    components = []
    for each in spec.components:
        selector = each.node_selector
        is_known = selector and any(selector.matches(host.labels) for host in inventory.hosts)
        spread = apart if each.spread and each.spread.required else None
        components.append(
            each.model_copy(update={"spread": spread, "node_selector": selector if is_known else None})
        )
    pools = (
        each.model_copy(update={"exclusive": each.exclusive and names.HOST_LEVEL}) for each in spec.pools
    )
    return spec.model_copy(update={"components": tuple(components), "pools": tuple(pools), "topology": None})
