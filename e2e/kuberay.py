"""RayClusters and RayJobs that suit the test cluster, and drivers that run in them."""

import base64
import copy
import textwrap

from e2e import kube
from e2e.cluster.layout import GPU, GPUS_PER_NODE, NEWEST_RAY, ON_GPU_NODES, ON_SYSTEM_NODE, ray_image
from tests.frameworks.__main__ import environment
from tests.paths import ROOT
from tests.raylab import OBJECT_STORE_BYTES, last_json

CHECKOUT = "/checkout"
AGENT_PORT = 52365


def worker_group(
    name="gpu", *, replicas=1, hosts=1, gpus=GPUS_PER_NODE, cpus=8, annotations=None, node_selector=None
):
    """A worker group; `hosts` is its numOfHosts. Change the dict for anything else."""
    selector = {**ON_GPU_NODES, **(node_selector or {})}
    template = _template(cpus, gpus, selector, _probe(AGENT_PORT, "/api/local_raylet_healthz"))
    template["metadata"] = {"annotations": dict(annotations or {}), "labels": {}}
    return {
        "groupName": name,
        "replicas": replicas,
        "minReplicas": 0,
        "maxReplicas": max(replicas, 64),
        "numOfHosts": hosts,
        "rayStartParams": {},
        "template": template,
    }


def ray_cluster(name, *groups, version=NEWEST_RAY, dashboard_port=8265, env=None):
    """A RayCluster with a token, and a head of no CPUs on the system node. `env` goes to every pod."""
    head = {
        "rayStartParams": {"num-cpus": "0"},
        "template": _template(2, 0, ON_SYSTEM_NODE, _probe(dashboard_port, "/api/gcs_healthz")),
    }
    if dashboard_port != 8265:
        head["rayStartParams"]["dashboard-port"] = str(dashboard_port)
        ports = {"gcs-server": 6379, "dashboard": dashboard_port}
        ray_container(head)["ports"] = [{"name": key, "containerPort": port} for key, port in ports.items()]
    for group in (head, *(groups := copy.deepcopy(list(groups)))):
        ray_container(group)["env"] += [{"name": key, "value": value} for key, value in (env or {}).items()]
    spec = {"rayVersion": version, "headGroupSpec": head, "workerGroupSpecs": groups}
    # The older Rays have no authentication.
    if version == NEWEST_RAY:
        spec["authOptions"] = {"mode": "token"}
    return adapt(
        {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": name}, "spec": spec}, version
    )


def ray_job(name, entrypoint, *groups, version=NEWEST_RAY, **spec):
    """A RayJob; `spec` holds further fields. KubeRay submits it over HTTP, which saves a pod."""
    cluster = ray_cluster(name, *groups, version=version)["spec"]
    spec = {"entrypoint": entrypoint, "submissionMode": "HTTPMode", "rayClusterSpec": cluster, **spec}
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": name}, "spec": spec}


def adapt(manifest, version=NEWEST_RAY):
    """Make a user's RayCluster or RayJob run here: our image, the checkout, and next to no requests.

    Other objects pass through unchanged.
    """
    manifest = copy.deepcopy(manifest)
    if manifest["kind"] not in ("RayCluster", "RayJob"):
        return manifest
    cluster = manifest["spec"].get("rayClusterSpec", manifest["spec"])
    cluster["headGroupSpec"]["template"]["spec"].setdefault("nodeSelector", dict(ON_SYSTEM_NODE))
    for group in (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])):
        pod, container = group["template"]["spec"], ray_container(group)
        group.setdefault("rayStartParams", {}).setdefault("object-store-memory", str(OBJECT_STORE_BYTES))
        pod["terminationGracePeriodSeconds"] = 1
        pod.setdefault("volumes", []).append({"name": "checkout", "hostPath": {"path": str(ROOT)}})
        container.setdefault("volumeMounts", []).append(
            {"name": "checkout", "mountPath": CHECKOUT, "readOnly": True}
        )
        container["image"] = ray_image(version)
        variables = container.setdefault("env", [])
        if not any(variable["name"] == "PYTHONPATH" for variable in variables):
            variables.append({"name": "PYTHONPATH", "value": f"{CHECKOUT}/e2e/in_pods"})
        # Ray is told the limits. The scheduler counts the requests, against this one small machine.
        container.setdefault("resources", {})["requests"] = {"cpu": "50m", "memory": "64Mi"}
    return manifest


def with_frameworks(manifest):
    """Runs Ray from a mount of the framework tests' environment, as an image with torch is too large."""
    manifest, home = copy.deepcopy(manifest), str(environment().parents[1])
    cluster = manifest["spec"].get("rayClusterSpec", manifest["spec"])
    variables = {
        "PATH": f"{home}/bin:/usr/bin:/bin",
        "PYTHONPATH": f"{CHECKOUT}/e2e/in_pods:{CHECKOUT}/operator",
    }
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod, container = group["template"]["spec"], ray_container(group)
        pod["volumes"].append({"name": "frameworks", "hostPath": {"path": home}})
        container["volumeMounts"].append({"name": "frameworks", "mountPath": home, "readOnly": True})
        container["env"] = [each for each in container["env"] if each["name"] not in variables]
        container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    return manifest


def ray_container(group):
    return group["template"]["spec"]["containers"][0]


def pods(cluster, namespace, node_type=None):
    """A RayCluster's pods that are not being deleted: all, or its `head` or `worker` ones."""
    selector = f"ray.io/cluster={cluster}" + (f",ray.io/node-type={node_type}" if node_type else "")
    return [
        pod for pod in kube.items("pods", namespace, selector) if "deletionTimestamp" not in pod["metadata"]
    ]


def head_pod(cluster, namespace):
    def ready():
        return next((pod for pod in pods(cluster, namespace, "head") if kube.is_true(pod, "Ready")), None)

    return kube.wait_until(ready, f"the head of {cluster} to be ready", timeout=480)


def token_of(head):
    """The token that a head pod takes from a Secret, or None."""
    for variable in head["spec"]["containers"][0]["env"]:
        if variable["name"] == "RAY_AUTH_TOKEN":
            source = variable["valueFrom"]["secretKeyRef"]
            secret = kube.get("secret", source["name"], head["metadata"]["namespace"])
            return base64.b64decode(secret["data"][source["key"]]).decode()
    return None


def wait_for_pods(cluster, namespace, *, timeout=480):
    """Wait until the head and every desired worker is ready, and return them."""
    groups = kube.get("raycluster", cluster, namespace)["spec"].get("workerGroupSpecs", [])
    wanted = 1 + sum(group["replicas"] * group.get("numOfHosts", 1) for group in groups)

    def ready():
        found = pods(cluster, namespace)
        return found if len(found) == wanted and all(kube.is_true(pod, "Ready") for pod in found) else None

    return kube.wait_until(ready, f"{wanted} ready pods of {cluster}", timeout=timeout, interval=2)


def execute(cluster, namespace, *command, stdin=None, timeout=480):
    """Run a command in the head's Ray container and return its output."""
    pod = head_pod(cluster, namespace)
    target = [pod["metadata"]["name"], "-c", pod["spec"]["containers"][0]["name"]]
    return kube.kubectl(
        "exec", "-i", *target, "--", *command, namespace=namespace, stdin=stdin, timeout=timeout
    )


def run_driver(cluster, namespace, script, *, timeout=480):
    """Run Python in the head pod, and return the last JSON list or object that it prints.

    The script calls `ray.init()` itself. Actors outlive it only if they are detached.
    """
    return last_json(execute(cluster, namespace, "python", "-c", textwrap.dedent(script), timeout=timeout))


def _template(cpus, gpus, node_selector, readiness):
    container = {
        "name": "ray",
        "env": [],
        "resources": {"limits": {"cpu": str(cpus), "memory": "8Gi", **({GPU: str(gpus)} if gpus else {})}},
        # KubeRay's own probes start a shell and wget every five seconds, and only after ten.
        "readinessProbe": readiness,
        "livenessProbe": {**readiness, "periodSeconds": 60},
    }
    return {"spec": {"nodeSelector": dict(node_selector), "containers": [container]}}


def _probe(port, path):
    return {
        "httpGet": {"port": port, "path": path},
        "periodSeconds": 2,
        "timeoutSeconds": 10,
        "failureThreshold": 10,
    }
