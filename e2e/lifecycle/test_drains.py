"""A real `kubectl drain`, of a job that fills its two workers and so has nowhere to move."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import faults, install, kube, kuberay
from e2e.cluster.programs import CommandFailed
from e2e.placements import Ray, component, events, message, placement, reserved, wait_for

CLUSTER = "drained"
NOTICE = 15
# kubectl asks again every five seconds, and then waits for the pod to end.
SLACK = 20


@pytest.fixture(scope="module")
def cluster_of_two(operator, module_namespace):
    kube.apply(kuberay.ray_cluster(CLUSTER, kuberay.worker_group(replicas=2)), namespace=module_namespace)
    return Ray(CLUSTER, module_namespace)


@pytest.fixture
def pod(cluster_of_two):
    """One of the two workers of a placement that evacuates."""
    namespace, repair = cluster_of_two.namespace, {"evacuate": True, "noticeSeconds": NOTICE}
    with reserved(placement("job", CLUSTER, component("rollout", replicas=2), repair=repair), namespace):
        found = kuberay.pods(CLUSTER, namespace, "worker")[0]
        yield found
        kube.kubectl("uncordon", found["spec"]["nodeName"])


def drain(pod, *flags):
    """Returns how many seconds it took."""
    began, only_ours = time.monotonic(), f"--pod-selector=ray.io/cluster={CLUSTER}"
    kube.kubectl(
        "drain", pod["spec"]["nodeName"], only_ours, "--delete-emptydir-data", "--timeout=90s", *flags
    )
    return time.monotonic() - began


def evict(pod):
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    kube.kubectl("create", f"--raw=/api/v1/namespaces/{namespace}/pods/{name}/eviction", "-f-", stdin=body)
    return True


def is_running(pod):
    now = kube.get("pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
    return now is not None and "deletionTimestamp" not in now["metadata"]


def wait_for_risk(pod, status="True"):
    found = kube.wait_for_condition("rlp", "job", pod["metadata"]["namespace"], "AtRisk", status=status)
    return message(found, "AtRisk")


@pytest.mark.long
def test_the_standby_job_and_warm_processes_work_behind_a_token(cluster_of_two, pod):
    kube.wait_until(lambda: cluster_of_two.running_jobs() == ["standby"], "the standby job")
    preloaded = cluster_of_two.drive("""
        import sys, time

        @ray.remote
        class Engine:
            def __init__(self, asked_at): self.asked_at = asked_at
            def is_warm(self):
                import psutil
                return "wave" in sys.modules and psutil.Process().create_time() < self.asked_at - 1.5

        def start(worker): return Engine.options(**worker.options()).remote(time.time())

        with rlplacement.Supervisor(rlplacement.connect("job")) as supervisor:
            engines, seen = supervisor.keep("rollout", start, preload=["wave"]), []
            while True not in seen and len(seen) < 8:
                with supervisor.step():
                    engine = next(iter(engines.values()))
                    seen.append(ray.get(engine.is_warm.remote()))
                time.sleep(3)
                ray.kill(engine)
        print(json.dumps(seen))
    """)
    assert (preloaded[0], preloaded[-1]) == (False, True)


def test_a_drain_is_reported_and_waits_until_the_notice_is_up(pod):
    assert drain(pod, "--dry-run=server") < NOTICE
    assert is_running(pod)
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(drain, pod)
        said = wait_for_risk(pod)
        assert NOTICE <= draining.result() < NOTICE + SLACK
    assert said.startswith(f"{pod['spec']['nodeName']} is cordoned: rollout replica ")
    assert ("NodesAtRisk", said) in events("job", pod["metadata"]["namespace"])
    assert not is_running(pod)


@pytest.mark.long
@pytest.mark.parametrize(("part", "least"), [("controller", NOTICE), ("webhook", 0)])
def test_a_drain_ends_without_the_operator(pod, part, least):
    deployment = f"deployment/{install.RELEASE}-{part}"
    try:
        kube.kubectl("scale", deployment, "--replicas=0", namespace=install.NAMESPACE)
        kube.wait_until(lambda: not install.operator_pods(part), f"the {part} to stop")
        assert least <= drain(pod) < least + SLACK
    finally:
        kube.kubectl("scale", deployment, "--replicas=2", namespace=install.NAMESPACE)
        install.wait_for_rollout(part)


@pytest.mark.long
def test_an_eviction_without_a_cordon_starts_a_notice(pod):
    with pytest.raises(CommandFailed, match=r"TooManyRequests.*RLPlacement job is moving its work"):
        evict(pod)
    assert "is losing a pod to an eviction" in wait_for_risk(pod)
    kube.wait_until(lambda: evict(pod), "the notice to be up", timeout=NOTICE + SLACK)


@pytest.mark.long
def test_signals_on_a_real_node_and_the_placements_own_annotation(pod):
    node, namespace = pod["spec"]["nodeName"], pod["metadata"]["namespace"]
    kube.patch("rlp", "job", {"spec": {"repair": {"evacuate": False}}}, namespace)
    wait_for("job", namespace)
    at_risk_from = int(time.time()) + 10
    with faults.node_labels(
        [node], {"cloud.google.com/scheduled-maintenance-time": str(at_risk_from + 3600)}
    ):
        assert f"{node} is labelled cloud.google.com/" in wait_for_risk(pod)
        assert time.time() >= at_risk_from
    wait_for_risk(pod, "False")
    kube.kubectl("annotate", "rlp", "job", f"rlplacement.io/avoid={node}", namespace=namespace)
    assert f"{node} is named in the placement's" in wait_for_risk(pod)
    assert drain(pod) < NOTICE
