"""Placements beside Ray's real autoscaler, which here ends whatever has been idle for a few seconds."""

import contextlib

import pytest

from e2e import faults, kube, kuberay
from e2e.cluster import kuberay_operator
from e2e.cluster.layout import FAKE_KEY, ON_GPU_NODES, RACK_KEY
from e2e.elastic.jobs import job, scale, sized_group, wait_for_replicas
from e2e.placements import Ray, component, message, placement, wait_for

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("operator")]

both_kinds = pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])


def start(namespace, kind, group, **fields):
    """Creates a RayCluster or RayJob named `ray`, and returns its cluster once the head is up."""
    owner = (
        kuberay.ray_cluster("ray", group)
        if kind == "RayCluster"
        else kuberay.ray_job("ray", "sleep 1d", group)
    )
    options = {"version": "v2", "idleTimeoutSeconds": 3, "resources": {"requests": {"cpu": "50m"}}}
    spec = owner["spec"].get("rayClusterSpec", owner["spec"])
    spec |= {"enableInTreeAutoscaling": True, "autoscalerOptions": options, **fields}
    kube.apply(owner, namespace=namespace)
    (cluster,) = kube.wait_until(lambda: kube.items("rayclusters", namespace), "the RayCluster")
    ray = Ray(cluster["metadata"]["name"], namespace)
    wait_for_rounds(ray, 1)
    return ray


def wait_for_rounds(ray, count):
    """Returns once the autoscaler has looked at the cluster this many more times."""
    head = kuberay.head_pod(ray.name, ray.namespace)["metadata"]["name"]

    def rounds():
        return kube.kubectl("logs", head, "-c", "autoscaler", namespace=ray.namespace).count(
            "Fetched pod data"
        )

    seen = rounds()
    kube.wait_until(lambda: rounds() >= seen + count, f"{count} rounds of the autoscaler")


def size_of(ray):
    (group,) = kube.get("raycluster", ray.name, ray.namespace)["spec"]["workerGroupSpecs"]
    return group["replicas"], group["minReplicas"]


def set_min_replicas(ray, count):
    change = {"op": "replace", "path": "/spec/workerGroupSpecs/0/minReplicas", "value": count}
    kube.patch("raycluster", ray.name, [change], ray.namespace)


@contextlib.contextmanager
def kuberay_stopped():
    def scale_to(count):
        deployment = f"deployment/{kuberay_operator.NAME}"
        kube.kubectl("scale", deployment, f"--replicas={count}", namespace=kuberay_operator.NAMESPACE)

    scale_to(0)
    try:
        kube.wait_until(lambda: not kube.items("pods", kuberay_operator.NAMESPACE), "KubeRay to stop")
        yield
    finally:
        scale_to(1)


@both_kinds
def test_sizing_from_0_to_32_ends_with_32_pods_however_late_kuberay_creates_them(namespace, kind):
    nodes = [faults.fake_node(f"fake-{index}", {**ON_GPU_NODES, RACK_KEY: "fake"}) for index in range(64)]
    ray = start(namespace, kind, sized_group(node_selector={FAKE_KEY: "true"}))
    with faults.fake_nodes(nodes):
        try:
            with kuberay_stopped():
                kube.apply(
                    placement("job", "ray", component("rollout", replicas=32), kind=kind), namespace=namespace
                )
                kube.wait_until(lambda: size_of(ray)[0], "the group to be sized")
                wait_for_rounds(ray, 3)
                assert size_of(ray)[0] == 32
            kube.wait_until(lambda: size_of(ray)[1] == 32, "minReplicas to follow")
            wait_for_rounds(ray, 3)
            assert (size_of(ray), len(kuberay.pods(ray.name, namespace, "worker"))) == ((32, 32), 32)
        finally:
            # No kubelet would ever confirm the end of these pods.
            kube.kubectl("delete", "rayjobs,rayclusters", "--all", "--wait=false", namespace=namespace)
            kube.wait_until(lambda: not kube.items("rayclusters", namespace), "the RayCluster to go")
            kube.kubectl("delete", "--raw", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")


@both_kinds
def test_a_replica_with_an_idle_host_stays_while_it_is_in_use(namespace, kind):
    ray = start(namespace, kind, kuberay.worker_group(replicas=2, hosts=2) | {"minReplicas": 2})
    kube.apply(placement("job", "ray", component("train"), kind=kind), namespace=namespace)
    found = wait_for("job", namespace, timeout=480)
    before = ray.groups(found)["train-0"]

    set_min_replicas(ray, 0)
    # That the other replica goes shows that the autoscaler is at work.
    ray.wait_for_workers(2)
    wait_for_rounds(ray, 4)
    assert (ray.groups(wait_for("job", namespace))["train-0"], len(ray.workers())) == (before, 2)

    kube.delete("rlp", "job", namespace)
    ray.wait_for_workers(0)


def test_a_sized_job_of_multi_host_replicas_grows_and_shrinks(namespace):
    ray = start(namespace, "RayJob", sized_group(hosts=2))
    kube.apply(job(1, kind="RayJob"), namespace=namespace)
    before = ray.groups(wait_for_replicas(namespace, 1, pods=4))
    scale(namespace, 3)
    wait_for_replicas(namespace, 3, pods=6)
    scale(namespace, 1)
    wait_for_replicas(namespace, 1, pods=4)
    wait_for_rounds(ray, 4)
    after = ray.groups(wait_for_replicas(namespace, 1, pods=4))
    assert [after[key] for key in ("train-0", "rollout-0")] == [before["train-0"], before["rollout-0"]]
    assert size_of(ray) == (2, 2)


def test_the_standby_job_does_not_keep_an_idle_cluster_from_being_suspended(namespace):
    """KubeRay takes these options for no RayJob, whose cluster ends with its job."""
    ray = start(namespace, "RayCluster", kuberay.worker_group() | {"minReplicas": 1})
    kube.apply(placement("job", "ray", component("train"), repair={"evacuate": True}), namespace=namespace)
    wait_for("job", namespace, timeout=480)
    kube.wait_until(lambda: ray.running_jobs() == ["standby"], "the standby job")

    kube.patch("raycluster", "ray", {"spec": {"idleTerminationOptions": {"timeoutSeconds": 10}}}, namespace)
    kube.wait_until(lambda: not kube.items("pods", namespace), "the pods to go", timeout=120)
    assert message(wait_for("job", namespace, "WaitingForCluster")) == "RayCluster ray is suspended"

    kube.patch(
        "raycluster", "ray", {"spec": {"idleSuspend": False, "idleTerminationOptions": None}}, namespace
    )
    wait_for("job", namespace, timeout=480)


def test_reserved_nodes_stay_and_a_refusal_says_how_many_are_needed(namespace):
    ray = start(namespace, "RayCluster", kuberay.worker_group() | {"minReplicas": 1, "maxReplicas": 5})
    kube.apply(placement("job", "ray", component("rollout", replicas=2)), namespace=namespace)
    assert "minReplicas: 2 on worker group gpu" in message(
        wait_for("job", namespace, "DoesNotFit", timeout=480)
    )

    set_min_replicas(ray, 3)
    ray.wait_for_workers(3)
    found = wait_for("job", namespace)
    groups = ray.groups(found)
    set_min_replicas(ray, 0)
    ray.wait_for_workers(2)
    assert ray.groups(found) == groups
