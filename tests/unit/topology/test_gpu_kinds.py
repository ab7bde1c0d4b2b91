import pytest

from rlplacement.topology.gpu_kinds import GpuKind, gpu_kind

NVIDIA, PRODUCT = {"nvidia.com/gpu": "8", "cpu": "64"}, "nvidia.com/gpu.product"


@pytest.mark.parametrize(
    ("labels", "allocatable", "kind"),
    [
        ({}, {"cpu": "64"}, GpuKind()),
        ({}, {"nvidia.com/gpu": "0", "amd.com/gpu": "8"}, GpuKind("AMD")),
        ({}, {"nvidia.com/hostdev": "8", "amd.com/gpu": "8"}, GpuKind("AMD")),
        ({}, {"gpu.intel.com/i915": "1", **NVIDIA}, GpuKind("NVIDIA")),
        ({PRODUCT: "L4", "nvidia.com/gpu.replicas": "1"}, NVIDIA, GpuKind("NVIDIA", "L4")),
        ({PRODUCT: "L4", "nvidia.com/gpu.sharing-strategy": "none"}, NVIDIA, GpuKind("NVIDIA", "L4")),
        ({PRODUCT: "L4-SHARED"}, NVIDIA, GpuKind("NVIDIA", "L4", True)),
        ({PRODUCT: "A100-MIG-1g.5gb"}, NVIDIA, GpuKind("NVIDIA", "A100-MIG-1g.5gb", True)),
        ({"nvidia.com/gpu.sharing-strategy": "mps"}, NVIDIA, GpuKind("NVIDIA", "", True)),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, NVIDIA, GpuKind("NVIDIA", "", True)),
        ({}, {"nvidia.com/gpu.shared": "32"}, GpuKind("NVIDIA", "", True)),
        ({"ray.io/accelerator-type": "H100"}, {}, GpuKind("", "H100")),
    ],
)
def test_a_node_says_what_its_gpus_are(labels, allocatable, kind):
    assert gpu_kind(labels, allocatable) == kind
