"""A burst of pods through the real API server, with our webhook and with one that does nothing.

The idle webhook takes the place of ours in the same Deployment, so the image, the replicas, the
certificate and the rules are the same. The two take turns.
"""

import asyncio
import contextlib
import statistics
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.on_cluster import rerun_on_cluster
from e2e import faults, install, kube
from e2e.cluster import lifecycle
from e2e.cluster.layout import RACK_KEY
from rlplacement.api import names
from rlplacement.runtime.kube import PODS, Kube
from tests.unit.webhook.pods import ray_pod

BURST = 1000
WARM_UP = 100
IN_FLIGHT = 32
ROUNDS = 3
TARGET = 2
NODES = [faults.fake_node(f"burst-{number}", {RACK_KEY: f"rack-{number // 18}"}) for number in range(126)]
HOOKS = {"create": "pods.rlplacement.io", "bind": "bindings.rlplacement.io"}
DEPLOYMENT = f"{install.RELEASE}-webhook"

DO_NOTHING = """
import asyncio, ssl
from aiohttp import web

async def allow(call):
    response = {"uid": (await call.json())["request"]["uid"], "allowed": True}
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.json_response(review)

async def healthy(call):
    return web.Response()

async def serve():
    app = web.Application()
    app.add_routes([web.post("/{hook}", allow), web.get("/{probe}", healthy)])
    runner = web.AppRunner(app, access_log=None, handle_signals=True)
    await runner.setup()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("/idle/tls.crt", "/idle/tls.key")
    await web.TCPSite(runner, port=9443, ssl_context=context, backlog=1024).start()
    await web.TCPSite(runner, port=8080).start()
    await asyncio.Event().wait()

asyncio.run(serve())
"""


@contextlib.contextmanager
def idle_webhook():
    def run_pods(spec):
        change = [{"op": "replace", "path": "/spec/template/spec", "value": spec}]
        kube.patch("deployment", DEPLOYMENT, change, install.NAMESPACE)
        install.wait_for_rollout("webhook")

    ours = kube.get("deployment", DEPLOYMENT, install.NAMESPACE)["spec"]["template"]["spec"]
    container = ours["containers"][0] | {
        "command": ["python", "-c", DO_NOTHING],
        "volumeMounts": [{"name": "idle", "mountPath": "/idle"}],
    }
    volume = {"name": "idle", "secret": {"secretName": DEPLOYMENT}}
    try:
        run_pods(ours | {"containers": [container], "volumes": [volume]})
        yield
    finally:
        run_pods(ours)


def worker(number):
    """About as large as one of KubeRay's."""
    indices = {names.KUBERAY_REPLICA_INDEX: str(number // 18), names.KUBERAY_HOST_INDEX: str(number % 18)}
    pod = ray_pod(labels=indices, schedulerName="none", terminationGracePeriodSeconds=0)
    container = pod["spec"]["containers"][0]
    container["env"] += [
        {"name": f"RAY_SETTING_{each}", "value": "job-head-svc.default"} for each in range(14)
    ]
    pod["spec"]["initContainers"] = [container | {"name": "wait-gcs-ready"}]
    return pod


async def burst(namespace, count):
    """Create pods and bind each at once, which gives a watch the least time to keep up."""
    seconds, numbers = {call: [] for call in HOOKS}, iter(range(count))

    async def timed(call, path, body):
        started = time.perf_counter()
        answer = await api.create(path, body)
        seconds[call].append(time.perf_counter() - started)
        return answer

    async def client():
        for number in numbers:
            created = (await timed("create", PODS.path(namespace), worker(number)))["metadata"]
            metadata, node = {key: created[key] for key in ("name", "uid")}, NODES[number % len(NODES)]
            binding = {"kind": "Binding", "metadata": metadata, "target": {"name": node["metadata"]["name"]}}
            await timed("bind", PODS.path(namespace, created["name"]) + "/binding", binding)

    async with Kube() as api:
        await asyncio.gather(*(client() for _ in range(IN_FLIGHT)))
        pods = [pod["metadata"] async for pod in api.items(PODS.path(namespace), metadata_only=True)]
    return seconds, sum(
        "host-id=" not in pod.get("annotations", {}).get(names.RAY_LABELS_ANNOTATION, "") for pod in pods
    )


def time_in_webhooks():
    """The API server's own count of the seconds it has waited for each webhook, and of failed calls."""
    totals = dict.fromkeys([*HOOKS.values(), "failed"], 0.0)
    wanted = {
        "apiserver_admission_webhook_admission_duration_seconds_sum": None,
        "apiserver_admission_webhook_fail_open_count": "failed",
        "apiserver_admission_webhook_fail_open_count_total": "failed",
    }
    lines = [
        line
        for line in kube.kubectl("get", "--raw", "/metrics").splitlines()
        if line.startswith(tuple(wanted))
    ]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.labels["name"] in HOOKS.values():
                totals[wanted[sample.name] or sample.labels["name"]] += sample.value
    return totals


def measure():
    with kube.temporary_namespace("burst") as namespace:
        try:
            asyncio.run(burst(namespace, WARM_UP))
            before = time_in_webhooks()
            seconds, unlabelled = asyncio.run(burst(namespace, BURST))
            after = time_in_webhooks()
        finally:
            kube.kubectl("delete", "--raw", PODS.path(namespace))
    result = {"unlabelled": unlabelled, "failed": after["failed"] - before["failed"]}
    for call, hook in HOOKS.items():
        result[f"{call} p99"] = statistics.quantiles(seconds[call], n=100)[98]
        result[f"{call} mean wait"] = (after[hook] - before[hook]) / BURST
    return result


def report(ours, idle):
    missed = False
    print(f"{BURST} pods, {IN_FLIGHT} in flight; ours / idle, the median of {len(ours)} rounds")
    for figure in (f"{call} {kind}" for kind in ("p99", "mean wait") for call in HOOKS):
        mine, theirs = (statistics.median(each[figure] for each in side) for side in (ours, idle))
        rounds = " ".join(f"{a[figure] / b[figure]:.2f}" for a, b in zip(ours, idle, strict=True))
        print(f"{figure:17} {mine * 1000:7.1f} / {theirs * 1000:7.1f} ms = {mine / theirs:.2f}  ({rounds})")
        missed |= figure.endswith("p99") and mine > TARGET * theirs
    unlabelled, failed = sum(each["unlabelled"] for each in ours), sum(each["failed"] for each in ours + idle)
    print(f"unlabelled pods: {unlabelled}; failed calls: {failed:.0f}")
    # A baseline that labelled pods would have been our webhook.
    swapped = all(each["unlabelled"] == BURST + WARM_UP for each in idle)
    return int(missed or unlabelled > 0 or failed > 0 or not swapped)


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator(wait_for=["webhook"])
    ours, idle = [], []
    with faults.fake_nodes(NODES):
        for _ in range(ROUNDS):
            ours.append(measure())
            with idle_webhook():
                idle.append(measure())
    return report(ours, idle)


if __name__ == "__main__":
    sys.exit(main())
