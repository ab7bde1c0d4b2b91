"""Sizing against the real KubeRay."""

import pytest

from e2e import faults, kube, kuberay
from e2e.cluster.layout import GPU_NODES
from e2e.cluster.programs import CommandFailed
from e2e.elastic.jobs import TRAIN, job, scale, sized_group, wait_for_replicas
from e2e.placements import Ray, component, message, placement, wait_for

pytestmark = pytest.mark.long


def group_of(namespace):
    return kube.get("raycluster", "ray", namespace)["spec"]["workerGroupSpecs"][0]


def test_a_pod_stays_while_somebody_elses_work_is_there_and_all_go_with_the_placement(operator, namespace):
    kube.apply(kuberay.ray_cluster("ray", sized_group()), job(2), namespace=namespace)
    ray = Ray("ray", namespace)
    groups = ray.groups(wait_for_replicas(namespace, 2, pods=4))
    with_actor, with_task = (groups[key]["hosts"][0] for key in ("rollout-0", "rollout-1"))
    driver = f"""
import time, ray
ray.init(namespace="test")

@ray.remote(num_cpus=0, label_selector={{"host-id": {with_task!r}}})
def work(): time.sleep(3600)

@ray.remote(num_cpus=0, label_selector={{"host-id": {with_actor!r}}})
class Theirs:
    def start(self): self.task = work.remote()
    def stop(self): ray.cancel(self.task, force=True)

theirs = Theirs.options(name="theirs").remote()
theirs.start.remote()
time.sleep(3600)
"""
    kuberay.execute("ray", namespace, "sh", "-c", 'nohup python -c "$0" >/dev/null 2>&1 &', driver)
    kube.wait_until(
        lambda: any(row["state"] == "RUNNING" and row["name"] == "work" for row in ray.rows("tasks")),
        "the task",
        timeout=60,
    )
    scale(namespace, 0)
    wait_for_replicas(namespace, 0, pods=4)
    with pytest.raises(TimeoutError):
        kube.wait_until(lambda: group_of(namespace)["replicas"] < 4, "a pod to go", timeout=15)
    ray.drive('ray.get(ray.get_actor("theirs").stop.remote())')
    wait_for_replicas(namespace, 0, pods=3)
    ray.drive('ray.kill(ray.get_actor("theirs"))')
    wait_for_replicas(namespace, 0, pods=2)
    for replicas, error in ((-1, "spec.scale.replicas|must be"), (300_000, "spec.scale.replicas")):
        with pytest.raises(CommandFailed, match=error):
            scale(namespace, replicas)
    kube.delete("rlp", "job", namespace)
    kube.wait_until(lambda: not kuberay.pods("ray", namespace, "worker"), "the pods to go")


def test_a_move_waits_for_the_pods_disruption_budget(operator, namespace):
    group = kuberay.worker_group(annotations={"rlplacement.io/steer": "job"})
    spec = placement("job", "ray", component("train"), repair={"evacuate": True})
    kube.apply(kuberay.ray_cluster("ray", group), spec, namespace=namespace)
    kube.kubectl(
        "create", "pdb", "all", "--selector=ray.io/node-type=worker", "--min-available=1", namespace=namespace
    )
    ray = Ray("ray", namespace)
    found = wait_for("job", namespace, timeout=480)
    before = ray.groups(found)["train-0"]

    def refusals():
        return [
            each["message"] for each in kube.items("events", namespace) if each["reason"] == "CannotEvict"
        ]

    with faults.cordoned(*before["hosts"]):
        assert "disruption budget" in kube.wait_until(refusals, "the refusal to be reported")[0]
        assert ray.groups(wait_for("job", namespace))["train-0"] == before
        kube.delete("pdb", "all", namespace)
        kube.wait_until(
            lambda: ray.groups(found)["train-0"]["hosts"] not in ([None], before["hosts"]), "the pod to move"
        )
    assert ray.groups(wait_for("job", namespace))["train-0"]["id"] == before["id"]


def test_a_scale_down_waits_for_an_actor_that_is_still_starting_and_connect_waits_for_it(operator, namespace):
    kube.apply(
        kuberay.ray_cluster("ray", sized_group()), job(1, repair={"evacuate": True}), namespace=namespace
    )
    ray = Ray("ray", namespace)
    wait_for_replicas(namespace, 1, pods=3)
    ray.drive("""
        import time

        @ray.remote
        class Engine:
            def __init__(self): time.sleep(3600)
        (worker,) = rlplacement.connect("job")["rollout"]
        Engine.options(**worker.options(), name="engine", lifetime="detached").remote()
        time.sleep(5)
    """)
    scale(namespace, 0)
    kube.wait_until(
        lambda: "to leave rollout-0" in message(wait_for("job", namespace, "Reserving")), "the notice"
    )
    assert ray.drive("""
        try:
            rlplacement.connect("job", timeout=10)
        except rlplacement.NotReady as error:
            ray.kill(ray.get_actor("engine"))
            print(json.dumps([error.reason, len(rlplacement.connect("job", timeout=60)["rollout"])]))
    """) == ["Moving", 0]
    wait_for_replicas(namespace, 0, pods=2)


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
