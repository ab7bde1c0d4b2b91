from decimal import Decimal

from rlplacement.planner.refusal.wording import held_by
from rlplacement.topology.holders import gpus_by_holder, holder_of
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES


def pod(namespace, name, gpus, **metadata):
    requests = {"nvidia.com/gpu": Decimal(gpus), "cpu": Decimal(8)}
    return holder_of({"namespace": namespace, "name": name, **metadata}), requests


def test_a_tenant_is_told_the_names_in_its_own_namespace_and_only_a_total_for_the_rest():
    pods = [
        pod("lab", "a-0", 4, labels={"ray.io/cluster": "sweep"}),
        pod("lab", "a-1", 4, labels={"ray.io/cluster": "sweep"}),
        pod("lab", "notebook", 1),
        pod("lab", "proxy", 0),
        pod("shop", "ranker-0", 2, ownerReferences=[{"kind": "StatefulSet", "name": "ranker"}]),
        pod("vault", "merger", 1),
    ]
    assert held_by(gpus_by_holder(pods, DEFAULT_GPU_RESOURCES, tenant="lab")) == (
        "RayCluster lab/sweep holds 8 GPUs, work in other namespaces holds 3 GPUs "
        "and Pod lab/notebook holds 1 GPU"
    )
    assert gpus_by_holder(pods, DEFAULT_GPU_RESOURCES)["StatefulSet shop/ranker"] == 2
