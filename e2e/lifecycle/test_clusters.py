"""The status follows the cluster: restarts, suspension, RayJobs and unusual heads."""

import textwrap

import pytest

from e2e import install, kube, kuberay
from e2e.cluster.layout import UNSUPPORTED_RAY
from e2e.placements import Ray, component, events, fetch, message, placement, wait_for
from tests.ray_versions import OLDEST_RAY

pytestmark = pytest.mark.usefixtures("operator")

TRAIN = component("train")


def is_whole(ray, found):
    return [group["state"] for group in ray.groups(found).values()] == ["CREATED"]


def restart_ray_and_expect_a_new_group(ray, found):
    first = ray.groups(found)["train-0"]["id"]
    # A worker outlives its head by a minute, to no purpose.
    kube.kubectl("delete", "pods", "--all", namespace=ray.namespace)
    kube.wait_until(lambda: is_whole(ray, found), "the group to come back", timeout=480, retry=OSError)
    assert ray.groups(found)["train-0"]["id"] != first
    wait_for("job", ray.namespace)


@pytest.mark.long
def test_groups_come_back_after_the_head_restarts(namespace):
    cluster = kuberay.ray_cluster("ray", kuberay.worker_group())
    kube.apply(cluster, placement("job", "ray", TRAIN), namespace=namespace)
    restart_ray_and_expect_a_new_group(Ray("ray", namespace), wait_for("job", namespace, timeout=480))


@pytest.mark.long
def test_groups_come_back_on_the_oldest_ray_whatever_happens_to_the_cluster(namespace):
    cluster, ray = (
        kuberay.ray_cluster("ray", kuberay.worker_group(), version=OLDEST_RAY),
        Ray("ray", namespace),
    )
    kube.apply(placement("job", "ray", TRAIN), namespace=namespace)
    assert message(wait_for("job", namespace, "WaitingForCluster")) == "RayCluster ray does not exist"
    kube.apply(cluster, namespace=namespace)
    found = wait_for("job", namespace)

    restart_ray_and_expect_a_new_group(ray, found)
    ray.start_actors("job")

    kube.patch("raycluster", "ray", {"spec": {"suspend": True}}, namespace)
    suspended = wait_for("job", namespace, "WaitingForCluster")
    assert message(suspended) == "RayCluster ray is suspended"
    assert "plan" not in suspended["status"]
    kube.wait_until(lambda: not kube.items("pods", namespace), "the pods to go")
    kube.patch("raycluster", "ray", {"spec": {"suspend": False}}, namespace)
    wait_for("job", namespace)
    assert is_whole(ray, found)

    kube.delete("raycluster", "ray", namespace)
    wait_for("job", namespace, "WaitingForCluster")
    kube.apply(cluster, namespace=namespace)
    wait_for("job", namespace)
    assert is_whole(ray, found)

    kube.delete("raycluster", "ray", namespace)
    kube.kubectl("delete", "rlp", "job", "--timeout=60s", namespace=namespace)


@pytest.mark.long
def test_an_older_ray_starts_and_its_placement_says_why_nothing_is_reserved(namespace):
    cluster = kuberay.ray_cluster("ray", version=UNSUPPORTED_RAY)
    kube.apply(cluster, placement("job", "ray", TRAIN), namespace=namespace)

    found = wait_for("job", namespace, "UnsupportedRay", timeout=480)
    assert message(found) == "the cluster runs Ray 2.46; 2.49 or later is needed"
    assert Ray("ray", namespace).our_jobs() == []
    kube.kubectl("delete", "rlp", "job", "--timeout=60s", namespace=namespace)


@pytest.mark.long
def test_a_ray_job_that_fails_is_reported_with_kuberays_cause(namespace):
    job = kuberay.ray_job("rl", "exit 3")
    kube.apply(job, placement("job", "rl", TRAIN, kind="RayJob"), namespace=namespace)
    found = kube.wait_for_condition("rlp", "job", namespace, "Degraded", reason="JobFailed", timeout=480)
    assert message(found).startswith("RayJob rl has failed: AppFailed: ")
    assert "exit code 3" in message(found)


@pytest.mark.long
def test_a_ray_job_is_planned_afresh_on_retry_and_released_when_it_finishes(namespace):
    driver = textwrap.dedent("""
        import pathlib, sys, time, ray, rlplacement
        ray.init()
        pathlib.Path('/tmp/host').write_text(rlplacement.connect('job')['train'][0].host)
        while not pathlib.Path('/tmp/exit').exists(): time.sleep(0.5)
        sys.exit(int(pathlib.Path('/tmp/exit').read_text() or 1))
    """)
    job = kuberay.ray_job("rl", f'python -c "{driver}"', kuberay.worker_group(), backoffLimit=1)
    kube.apply(job, placement("job", "rl", TRAIN, kind="RayJob"), namespace=namespace)

    def run_until_exit(code):
        found = wait_for("job", namespace, timeout=480)
        ray = Ray(found["status"]["cluster"], namespace)
        host = kube.wait_until(lambda: kuberay.execute(ray.name, namespace, "cat", "/tmp/host"), "the driver")
        assert [host] == ray.groups(found)["train-0"]["hosts"]
        kuberay.execute(ray.name, namespace, "sh", "-c", f"echo {code} >/tmp/code; mv /tmp/code /tmp/exit")
        return ray

    first = run_until_exit(1)
    kube.wait_until(
        lambda: kube.get("rlp", "job", namespace)["status"].get("cluster") != first.name, "the retry"
    )
    second = run_until_exit(0)
    assert second.name != first.name
    assert message(wait_for("job", namespace, "Released")) == "RayJob rl has finished"
    kube.wait_until(lambda: "plan" not in kube.get("rlp", "job", namespace)["status"], "the release")
    assert second.all_groups() == []


@pytest.mark.long
def test_a_head_with_a_token_of_its_own_another_port_another_service_and_the_host_network(namespace):
    token = "0123456789abcdef-s3cret"
    cluster = kuberay.ray_cluster("ray", kuberay.worker_group(), dashboard_port=8300)
    cluster["spec"]["authOptions"]["secretName"] = "ray-token"
    cluster["spec"]["headGroupSpec"]["headService"] = {"metadata": {"name": "renamed"}}
    for group in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]):
        group["template"]["spec"] |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        # With no route out, Ray can't find the node's address by itself.
        group["rayStartParams"]["node-ip-address"] = "$POD_IP"
        address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        kuberay.ray_container(group)["env"].append(address)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "ray-token"}}
    secret["stringData"] = {"auth_token": token}
    kube.delete("rolebinding", kube.TOKEN_BINDING, namespace)
    kube.apply(secret, cluster, placement("job", "ray", TRAIN), namespace=namespace)

    refusal = kube.wait_until(
        lambda: (
            "to allow it" in (text := message(wait_for("job", namespace, "RayUnreachable", timeout=480)))
            and text
        ),
        "the command that grants the token",
    )
    kube.kubectl("create", "rolebinding", "owner", "--clusterrole=admin", "--user=owner", namespace=namespace)
    kube.kubectl(*refusal.partition("to allow it: kubectl ")[2].split(), "--as=owner")
    assert is_whole(Ray("ray", namespace, port=8300), wait_for("job", namespace, timeout=480))
    with pytest.raises(OSError, match="401"):
        fetch(f"http://{kuberay.head_pod('ray', namespace)['status']['podIP']}:8300/api/v0/nodes")
    selector = "app.kubernetes.io/component=controller"
    logs = kube.kubectl("logs", "-l", selector, "--tail=-1", namespace=install.NAMESPACE)
    assert namespace in logs
    assert token not in logs + str(events("job", namespace))
