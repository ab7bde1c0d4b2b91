"""Sizing against the real KubeRay."""

import pytest

from e2e import faults, kube, kuberay
from e2e.cluster.layout import GPU_NODES
from e2e.cluster.programs import CommandFailed
from e2e.elastic.jobs import TRAIN, job, scale, sized_group, wait_for_replicas
from e2e.placements import Ray, component, placement, wait_for

pytestmark = pytest.mark.long


def group_of(namespace):
    return kube.get("raycluster", "ray", namespace)["spec"]["workerGroupSpecs"][0]


def test_a_pod_stays_while_somebody_elses_actor_lives_there(operator, namespace):
    kube.apply(kuberay.ray_cluster("ray", sized_group()), job(1), namespace=namespace)
    ray = Ray("ray", namespace)
    (host,) = ray.groups(wait_for_replicas(namespace, 1, pods=3))["rollout-0"]["hosts"]
    ray.drive(f"""
        @ray.remote(num_cpus=0, label_selector={{"host-id": {host!r}}})
        class Theirs:
            def ping(self): pass
        ray.get(Theirs.options(name="theirs", lifetime="detached").remote().ping.remote())
    """)
    scale(namespace, 0)
    wait_for_replicas(namespace, 0, pods=3)
    with pytest.raises(TimeoutError):
        kube.wait_until(lambda: group_of(namespace)["replicas"] == 2, "the pod to go", timeout=15)
    ray.drive('ray.kill(ray.get_actor("theirs"))')
    wait_for_replicas(namespace, 0, pods=2)
    for replicas, error in ((-1, "spec.scale.replicas|must be"), (300_000, "spec.scale.replicas")):
        with pytest.raises(CommandFailed, match=error):
            scale(namespace, replicas)


def test_without_sizing_the_job_recovers_when_kuberay_deletes_a_trainers_pod(operator, namespace):
    group = kuberay.worker_group(replicas=3, annotations={"rlplacement.io/steer": "job"})
    kube.apply(kuberay.ray_cluster("ray", group), placement("job", "ray", TRAIN), namespace=namespace)
    ray = Ray("ray", namespace)
    before = ray.groups(wait_for("job", namespace))
    busy = next(
        pod for pod in kuberay.pods("ray", namespace) if pod["spec"]["nodeName"] in before["train-0"]["hosts"]
    )
    # KubeRay would choose any pod, so it is told to take the one that hurts.
    changes = {"replicas": 2, "scaleStrategy": {"workersToDelete": [busy["metadata"]["name"]]}}
    patch = [
        {"op": "add", "path": f"/spec/workerGroupSpecs/0/{key}", "value": value}
        for key, value in changes.items()
    ]
    kube.patch("raycluster", "ray", patch, namespace)
    wait_for("job", namespace, "Repairing")
    assert ray.groups(wait_for("job", namespace)) == before
    assert len(kuberay.pods("ray", namespace, "worker")) == 2


def test_a_surplus_engine_is_lost_and_returns_while_the_job_stays_ready(operator, namespace):
    kube.apply(kuberay.ray_cluster("ray", sized_group()), job(len(GPU_NODES) - 2, 2), namespace=namespace)
    ray = Ray("ray", namespace)
    found = wait_for_replicas(namespace, 4)
    before = ray.groups(found)
    ray.remember("job")
    with faults.nodes_down(*before.pop("rollout-1")["hosts"]):
        degraded = kube.wait_for_condition("rlp", "job", namespace, "Degraded", reason="ReplicasMissing")
        assert ray.groups(degraded) == before
        assert list(ray.change_since("job")) == ["removed"]
    after = wait_for_replicas(namespace, 4, pods=6)
    assert before.items() <= ray.groups(after).items()
    assert (
        kube.condition(after, "Ready")["lastTransitionTime"]
        == kube.condition(found, "Ready")["lastTransitionTime"]
    )


def test_a_job_runs_on_the_pods_that_a_quota_allows_and_shrinks_below_them(operator, namespace):
    kube.kubectl("create", "quota", "pods", "--hard=pods=5", namespace=namespace)
    kube.apply(kuberay.ray_cluster("ray", sized_group()), job(4, 1), namespace=namespace)
    assert kube.condition(wait_for_replicas(namespace, 2, pods=4), "Sized")["reason"] == "CannotSize"
    scale(namespace, 1)
    wait_for_replicas(namespace, 1, pods=3)
    kube.wait_for_condition("rlp", "job", namespace, "Sized")


def test_a_drain_of_an_idle_pod_waits_for_the_group_in_the_rest_of_its_replica(operator, namespace):
    spec = placement("job", "ray", component("train"), repair={"evacuate": True})
    kube.apply(kuberay.ray_cluster("ray", sized_group(hosts=2)), spec, namespace=namespace)
    ray = Ray("ray", namespace)
    (busy,) = ray.groups(wait_for("job", namespace))["train-0"]["hosts"]
    (idle,) = {pod["spec"]["nodeName"] for pod in kuberay.pods("ray", namespace, "worker")} - {busy}
    with faults.cordoned(idle):
        kube.kubectl("drain", idle, "--pod-selector=ray.io/cluster=ray", "--delete-emptydir-data")
        found = kube.get("rlp", "job", namespace)
        assert kube.is_true(found, "Ready")
        assert not {None, busy, idle} & set(ray.groups(found)["train-0"]["hosts"])
    reasons = {each["reason"] for each in kube.items("events", namespace)}
    assert ("Evacuated" in reasons, "GroupsBroken" in reasons) == (True, False)
