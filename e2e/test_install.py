"""Installing, upgrading and uninstalling around a running job."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import faults, install, kube, kuberay, placements
from e2e.cluster.layout import FAKE_KEY, RACK_KEY, RACK_OF, ray_image
from e2e.cluster.programs import call
from e2e.install import CHART, NAMESPACE, PARTS, RELEASE, install_operator
from rlplacement.api import names

OURS = "app.kubernetes.io/name=rlplacement"

ACTOR = """
import json, os, ray, rlplacement

@ray.remote
class Trainer:
    def process(self):
        return [os.uname().nodename, os.getpid()]

ray.init(namespace="test")
worker = next(iter(rlplacement.connect("{name}", timeout=300)["train"]))
trainer = Trainer.options(**worker.options(name="{name}", lifetime="detached", get_if_exists=True)).remote()
print(json.dumps(ray.get(trainer.process.remote())))
"""


def placement(name, cluster):
    return placements.placement(name, cluster, placements.component("train", gpu=1, workers=2))


def ray_pod(name, **spec):
    """What the webhook takes for one of KubeRay's workers. It never starts."""
    labels = {names.KUBERAY_CLUSTER: name, names.KUBERAY_NODE_TYPE: "worker", names.KUBERAY_GROUP: "gpu"}
    container = {"name": "ray", "image": ray_image(), "command": ["ray", "start", "--block"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": f"{name}-worker-", "labels": labels},
        "spec": {"containers": [container], "nodeSelector": {FAKE_KEY: "true"}, **spec},
    }


def group_ids(cluster, namespace):
    return {
        group["placement_group_id"]: group["state"]
        for group in placements.Ray(cluster, namespace).all_groups()
    }


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def leftovers():
    kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles,clusterrolebindings"
    kinds += ",validatingadmissionpolicies,validatingadmissionpolicybindings"
    kinds += ",deployments,services,secrets,serviceaccounts,roles,rolebindings,pdb,jobs,pods"
    return kube.kubectl("get", kinds, "-A", "-l", OURS, "-o", "name").split()


def template(*flags):
    return install.helm("template", RELEASE, CHART, *flags, values=install.cluster_values())


def finish_uninstall_job():
    kube.wait_for_condition("job", f"{RELEASE}-uninstall", NAMESPACE, "Complete")


@contextlib.contextmanager
def pods_being_created(namespace):
    """Create and bind two Ray pods or so a second, and afterwards fill the yielded list with them."""
    stop, pods = threading.Event(), []

    def create():
        while not stop.wait(0.4):
            kube.create(ray_pod("load"), namespace=namespace)

    def all_bound():
        found = kuberay.pods("load", namespace)
        return found if all("nodeName" in pod["spec"] for pod in found) else None

    nodes = [faults.fake_node(f"load-{index}", {RACK_KEY: "load"}) for index in range(16)]
    with faults.fake_nodes(nodes), ThreadPoolExecutor() as pool:
        creating = pool.submit(create)
        try:
            yield pods
            stop.set()
            creating.result()
            pods += kube.wait_until(all_bound, "every pod to be bound")
        finally:
            stop.set()
            creating.exception()
            query = f"labelSelector={names.KUBERAY_CLUSTER}=load&gracePeriodSeconds=0"
            kube.kubectl("delete", "--raw", f"/api/v1/namespaces/{namespace}/pods?{query}")


@pytest.fixture(scope="module")
def reinstalled_afterwards(operator):
    yield
    install_operator()


@pytest.fixture(scope="module")
def ns(reinstalled_afterwards, module_namespace):
    """A namespace with a RayCluster, `running`, that started while no operator was installed."""
    install.helm("uninstall", RELEASE)
    cluster = kuberay.ray_cluster("running", kuberay.worker_group(replicas=2))
    kube.apply(cluster, namespace=module_namespace)
    pods = kuberay.wait_for_pods("running", module_namespace)
    assert not any(names.RAY_LABELS_ANNOTATION in pod["metadata"].get("annotations", {}) for pod in pods)
    return module_namespace


@pytest.fixture
def reserve(ns):
    """Reserve a placement on the running cluster, and start an actor in it; return the actor's process."""

    def start(name):
        kube.apply(placement(name, "running"), namespace=ns)
        kube.wait_for_condition("rlp", name, ns)
        return kuberay.run_driver("running", ns, ACTOR.format(name=name))

    yield start
    kube.kubectl("delete", "rlp", "--all", "--timeout=200s", namespace=ns)


@pytest.mark.long
def test_applied_without_helm_it_serves_a_cluster_that_ran_before_it(ns, reserve):
    kube.kubectl("apply", "-f", "-", stdin=template())
    finish_uninstall_job()
    for part in PARTS:
        install.wait_for_rollout(part)
    pod, _ = reserve("plain")
    assert kube.get("pod", pod, ns)["spec"]["nodeName"] in RACK_OF

    # The hook was applied as a plain Job. Run again with a placement there, it must not touch it.
    kube.kubectl("scale", f"deployment/{RELEASE}-controller", "--replicas=0", namespace=NAMESPACE)
    kube.wait_until(lambda: not install.operator_pods("controller"), "the controller to stop")
    hook = template("--show-only=templates/uninstall.yaml")
    kube.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=hook)
    kube.kubectl("apply", "-f", "-", stdin=hook)
    finish_uninstall_job()
    assert kube.get("rlp", "plain", ns)["metadata"]["finalizers"] == [names.FINALIZER]

    # The way out that docs/tasks/install.md gives.
    kube.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=template("--set=crds.install=false"))
    kube.kubectl("apply", "-f", "-", stdin=hook)
    finish_uninstall_job()
    kube.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=hook)
    assert not kube.get("rlp", "plain", ns)["metadata"].get("finalizers")
    kube.wait_until(lambda: not leftovers(), "everything to be gone")


@pytest.mark.long
def test_the_packaged_chart_works_with_the_fewest_rights(ns, tmp_path):
    call("helm", "package", CHART, "--destination", tmp_path)
    values = {"namespaces": [ns], "steering": {"enabled": False}, "rayTokens": {"enabled": False}}
    install_operator(values, chart=next(tmp_path.glob("*.tgz")))

    kube.apply(placement("early", "late"), namespace=ns)
    kube.wait_for_condition("rlp", "early", ns, status="False", reason="WaitingForCluster")
    cluster = kuberay.ray_cluster("late", kuberay.worker_group(), env={"RAY_AUTH_MODE": "disabled"})
    del cluster["spec"]["authOptions"]
    kube.apply(cluster, namespace=ns)
    kube.wait_for_condition("rlp", "early", ns, timeout=480)
    assert list(group_ids("late", ns).values()) == ["CREATED"]
    kube.delete("raycluster", "late", ns)
    kube.delete("rlp", "early", ns)

    (outside,) = kube.create(ray_pod("outside"), namespace="default")
    kube.delete("pod", outside["metadata"]["name"], "default")
    assert names.RAY_LABELS_ANNOTATION not in outside["metadata"].get("annotations", {})

    check = "import importlib.util as u, os; print(os.getuid(), u.find_spec('ray'))"
    inside = kube.kubectl(
        "exec", f"deployment/{RELEASE}-controller", "--", "python", "-c", check, namespace=NAMESPACE
    )
    assert inside.split() == ["65532", "None"]


@pytest.mark.long
def test_an_upgrade_under_load_disturbs_no_pod_and_no_group(ns, reserve):
    install_operator()
    actor = reserve("upgraded")
    groups, ray_pods = group_ids("running", ns), uids(kuberay.pods("running", ns))
    ready = kube.condition(kube.get("rlp", "upgraded", ns), "Ready")
    old = uids(pod for part in PARTS for pod in install.operator_pods(part))
    # As an older chart would have left it.
    columns = [{"op": "remove", "path": "/spec/versions/0/additionalPrinterColumns"}]
    kube.patch("crd", f"{names.PLURAL}.{names.GROUP}", columns)

    with pods_being_created(ns) as load:
        install_operator({"podAnnotations": {"upgraded": "yes"}})

    assert old.isdisjoint(uids(pod for part in PARTS for pod in install.operator_pods(part)))
    assert len(load) >= 10
    for pod in load:
        labels = pod["metadata"].get("annotations", {}).get(names.RAY_LABELS_ANNOTATION, "")
        assert f"host-id={pod['spec']['nodeName']}" in labels.split(",")
    assert "READY" in kube.kubectl("get", "rlp", namespace=ns)
    # Once the new controller has reserved this one, it has also seen the first.
    reserve("later")
    assert groups.items() <= group_ids("running", ns).items()
    assert uids(kuberay.pods("running", ns)) == ray_pods
    assert kube.condition(kube.get("rlp", "upgraded", ns), "Ready") == ready
    assert kuberay.run_driver("running", ns, ACTOR.format(name="upgraded")) == actor


@pytest.mark.long
def test_an_uninstall_leaves_no_webhook_and_nothing_stuck(ns, reserve):
    install_operator({"podAnnotations": {"upgraded": "yes"}})
    actor = reserve("orphan")
    waiting = ray_pod("waiting", schedulingGates=[{"name": "example.com/other"}])
    waiting["metadata"]["annotations"] = {names.STEER: "absent"}
    (waiting,) = kube.create(waiting, namespace=ns)
    assert {"name": names.STEERING_GATE} in waiting["spec"]["schedulingGates"]

    install.helm("uninstall", RELEASE)

    kube.wait_until(lambda: not leftovers(), "everything to be gone")
    gates = kube.get("pod", waiting["metadata"]["name"], ns)["spec"]["schedulingGates"]
    assert gates == [{"name": "example.com/other"}]
    assert not kube.get("rlp", "orphan", ns)["metadata"].get("finalizers")
    assert kuberay.run_driver("running", ns, ACTOR.format(name="orphan")) == actor
