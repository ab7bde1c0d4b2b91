"""Small builders of clusters and specs.

    racks([4, 4], [4, 2])             # two racks; each number is a host's free GPUs
    grid(zones=2, racks=3, hosts=18)  # uniform; counts are per parent domain
    node_list(racks([8, 8]))          # the same cluster as `kubectl get nodes -o json` gives it
    job(component("train", workers=8, gpu=1, topology={"required": "rack"}))

Hosts are made from node labels, so their domain ids are those of a real cluster.
"""

from itertools import product

from rlplacement.api.parsing import parse_spec
from rlplacement.topology.gpu_kinds import gpu_kind
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import DEFAULT_LEVELS, domains_of

GIB = 2**30
LEVELS = tuple(level.name for level in DEFAULT_LEVELS)
LABEL_KEYS = {level.name: level.node_labels[0] for level in DEFAULT_LEVELS}


def host(name, gpus=4, *, zone="z0", block="b0", rack="r0", cpu=64, memory=512 * GIB, **fields):
    """A level that is None has no label. `fields` are `node`, `labels`, `custom`, `head` and `resource`."""
    places = {"zone": zone, "block": block, "rack": rack}
    labels = {LABEL_KEYS[level]: value for level, value in places.items() if value is not None}
    labels |= fields.pop("labels", {})
    node = fields.pop("node", name)
    fields["gpu_kind"] = gpu_kind(labels, {fields.pop("resource", "nvidia.com/gpu"): gpus})
    return Host(name, node, domains_of(labels, DEFAULT_LEVELS), gpus, cpu, memory, labels=labels, **fields)


def inventory(*hosts):
    return Inventory(LEVELS, hosts)


def racks(*free_gpus, **shape):
    """Racks r0, r1, … of one block, with hosts named r0-h0, r0-h1, …."""
    return inventory(
        *(
            host(f"r{rack}-h{index}", gpus, rack=f"r{rack}", **shape)
            for rack, hosts in enumerate(free_gpus)
            for index, gpus in enumerate(hosts)
        )
    )


def grid(*, zones=1, blocks=1, racks=1, hosts=1, gpus=4, **shape):
    """Hosts named z0-b0-r0-h0 and so on."""
    return inventory(
        *(
            host(f"z{z}-b{b}-r{r}-h{h}", gpus, zone=f"z{z}", block=f"b{b}", rack=f"r{r}", **shape)
            for z, b, r, h in product(range(zones), range(blocks), range(racks), range(hosts))
        )
    )


def without(cluster, *names):
    return Inventory(cluster.levels, tuple(each for each in cluster.hosts if each.name not in names))


def node(each, *, ready=True, cordoned=False):
    """The Kubernetes Node that a host fills."""
    allocatable = {"cpu": str(each.cpu), "memory": str(each.memory)}
    allocatable |= {"nvidia.com/gpu": str(each.gpus)} if each.gpus else {}
    allocatable |= {name: str(amount) for name, amount in each.custom.items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": each.node, "labels": dict(each.labels)},
        "spec": {"unschedulable": True} if cordoned else {},
        "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def node_list(cluster):
    return {"apiVersion": "v1", "kind": "List", "items": [node(each) for each in cluster.hosts]}


def component(name, **fields):
    """A component as plain data. `gpu`, `cpu`, `memory` and `custom` go into its resources."""
    resources = {key: fields.pop(key) for key in ("gpu", "cpu", "memory", "custom") if key in fields}
    return {"name": name, **({"resources": resources} if resources else {}), **fields}


def job(*components, **fields):
    """A parsed spec. Fields are spelled as in YAML, such as `maxWorkersPerHost`."""
    return parse_spec({"clusterRef": {"name": "ray"}, "components": components, **fields})
