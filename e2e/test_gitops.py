"""What each way of applying does to the fields that the operator writes, as docs/tasks/gitops.md tells it."""

import json

import pytest

from e2e import kube, kuberay
from e2e.cluster.programs import CommandFailed
from e2e.placements import component, placement

pytestmark = pytest.mark.long

SERVER_SIDE = ("--server-side", "--force-conflicts", "--field-manager=gitops")


def apply(manifest, namespace, flags=SERVER_SIDE):
    kube.kubectl("apply", *flags, "-f", "-", namespace=namespace, stdin=json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "flags", "in_git", "after"),
    [("kept", SERVER_SIDE, {}, 3), ("in-git", SERVER_SIDE, {"replicas": 0}, 0), ("client-side", (), {}, 0)],
)
def test_only_a_server_side_apply_that_omits_replicas_keeps_them(
    module_namespace, name, flags, in_git, after
):
    group = {
        key: value for key, value in kuberay.worker_group().items() if key not in ("replicas", "minReplicas")
    }
    cluster = kuberay.ray_cluster(name, group | in_git)
    cluster["spec"]["suspend"] = True
    apply(cluster, module_namespace, flags)
    resize = [{"op": "add", "path": "/spec/workerGroupSpecs/0/replicas", "value": 3}]
    kube.patch("raycluster", name, resize, module_namespace)

    apply(cluster, module_namespace, flags)
    assert kube.get("raycluster", name, module_namespace)["spec"]["workerGroupSpecs"][0]["replicas"] == after


def test_a_server_side_apply_leaves_the_scale_to_the_operator_and_to_whoever_scales(
    operator, module_namespace
):
    def job(replicas, **spec):
        return placement("job", "absent", component("rollout", replicas=replicas), **spec)

    def spec():
        return kube.get("rlp", "job", module_namespace)["spec"]

    for replicas in (2, 3):
        apply(job(replicas, scale={"component": "rollout"}), module_namespace)
        kube.wait_until(
            lambda count=replicas: spec()["scale"].get("replicas") == count, "the scale", timeout=60
        )
    kube.kubectl("scale", "rlp/job", "--replicas=5", namespace=module_namespace)
    apply(job(4, scale={"component": "rollout"}), module_namespace)
    assert spec()["scale"]["replicas"] == 5

    with pytest.raises(CommandFailed, match=r"spec\.scale\.component: Required"):
        apply(job(4), module_namespace)
    kube.patch("rlp", "job", {"spec": {"scale": None}}, module_namespace)
    apply(job(4), module_namespace)
    assert "scale" not in spec()
