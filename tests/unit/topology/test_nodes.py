import pytest

from rlplacement.topology.hosts import inventory_of_nodes
from rlplacement.topology.levels import DEFAULT_LEVELS
from tests.clusters import grid, host, node, node_list


def host_with(allocatable, *gpu_resources):
    each = node(host("a"))
    each["status"]["allocatable"] = allocatable
    return inventory_of_nodes([each], DEFAULT_LEVELS, *gpu_resources).hosts[0]


def test_each_node_is_a_host():
    cluster = grid(zones=2, racks=2, hosts=2)
    assert inventory_of_nodes(node_list(cluster)["items"], DEFAULT_LEVELS) == cluster


def test_allocatable_quantities_become_resources():
    found = host_with({"cpu": "95500m", "memory": "1024Ki", "nvidia.com/gpu": "8", "rdma/ib": "1k"})
    assert (found.cpu, found.memory, found.gpus, found.custom) == (95.5, 2**20, 8, {"rdma/ib": 1000})


@pytest.mark.parametrize("name", ["amd.com/gpu", "gpu.intel.com/xe", "example.com/gpu"])
def test_other_vendors_gpus_count(name):
    assert host_with({name: "4"}).gpus == 4


def test_gpu_resources_can_be_named():
    assert host_with({"example.com/npu": "4"}).gpus == 0
    assert host_with({"example.com/npu": "4"}, ["example.com/npu"]).gpus == 4


def test_unusable_nodes_are_counted_by_cause():
    nodes = [
        node(host("fine")),
        node(host("down"), ready=False),
        node(host("silent"), ready="Unknown"),
        {"metadata": {"name": "new"}, "status": None},
        node(host("drained"), cordoned=True),
    ]
    found = inventory_of_nodes(nodes, DEFAULT_LEVELS)
    assert [each.name for each in found.hosts] == ["fine"]
    assert found.left_out == {"not Ready": 3, "cordoned": 1}
