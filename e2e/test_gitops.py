"""What each way of applying does to the fields that the operator writes, as docs/tasks/gitops.md tells it."""

import json

import pytest

from e2e import kube, kuberay
from e2e.cluster.programs import CommandFailed
from e2e.placements import component, placement
from rlplacement.api import names

SERVER_SIDE = ("--server-side", "--force-conflicts", "--field-manager=gitops")


def apply(manifest, namespace, flags=SERVER_SIDE):
    kube.kubectl("apply", *flags, "-f", "-", namespace=namespace, stdin=json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "flags", "in_git", "after"),
    [
        ("omitted", SERVER_SIDE, {}, 3),
        ("in-git", SERVER_SIDE, {"replicas": 0}, 3),
        ("client-side", (), {}, 3),
        ("client-side-in-git", (), {"replicas": 0}, 3),
        ("higher", (), {"replicas": 5}, 5),
        ("named", (), {"replicas": 2, "scaleStrategy": {"workersToDelete": ["a"]}}, 2),
        ("no-longer-sized", (), {"template": kuberay.worker_group()["template"]}, 0),
    ],
)
def test_an_apply_keeps_the_replicas_that_sizing_asked_for(
    operator, module_namespace, name, flags, in_git, after
):
    def cluster(**fields):
        group = kuberay.worker_group(annotations={names.SIZED_BY: "absent"})
        del group["replicas"], group["minReplicas"]
        found = kuberay.ray_cluster(name, group | fields)
        found["spec"]["suspend"] = True
        return found

    apply(cluster(), module_namespace, flags)
    asked = json.dumps({"format": 1, "groups": {"gpu": {"replicas": 3, "floor": 0}}})
    kube.kubectl(
        "annotate", "raycluster", name, f"{names.SIZED_ANNOTATION}={asked}", namespace=module_namespace
    )
    resize = [{"op": "add", "path": "/spec/workerGroupSpecs/0/replicas", "value": 3}]
    kube.patch("raycluster", name, resize, module_namespace)

    apply(cluster(**in_git), module_namespace, flags)
    assert kube.get("raycluster", name, module_namespace)["spec"]["workerGroupSpecs"][0]["replicas"] == after


@pytest.mark.long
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
