"""The RayCluster of examples/steering on a partly used cluster, without steering and with it."""

from typing import NamedTuple

import yaml
from rich.console import Console
from rich.table import Table

from e2e import kube, kuberay
from e2e.cluster.layout import RACK_OF
from e2e.steering.clusters import other_pod
from rlplacement.api import names
from tests.paths import ROOT

NAME = "steered"
EXAMPLE = ROOT / "examples" / "steering"
# Only rack-2 has two nodes with all GPUs free, and kube-scheduler likes them least: their CPUs are busy.
OTHER_WORK = {"gpu-1": {"gpus": 1}, "gpu-3": {"cpu": "1"}, "gpu-4": {"cpu": "1"}, "gpu-6": {"gpus": 1}}


class Outcome(NamedTuple):
    nodes: list[str]
    # Of the placement's Ready condition.
    reason: str
    message: str

    @property
    def racks(self):
        return sorted({RACK_OF[node] for node in self.nodes})


def compare(namespace):
    console = Console(highlight=False, markup=False)
    console.print(f"\n==> Other people's pods take a part of {', '.join(OTHER_WORK)}", style="bold")
    others = kube.create(*(other_pod(node, **use) for node, use in OTHER_WORK.items()), namespace=namespace)
    outcomes = {}
    for label, how in (("unsteered", "without"), ("steered", "with")):
        console.print(f"\n==> kubectl apply -f examples/steering, {how} {names.STEER}", style="bold")
        outcomes[label] = _run(namespace, steered=label == "steered")
    for pod in others:
        kube.delete("pod", pod["metadata"]["name"], namespace)

    table = Table("", "nodes", "racks", "placement")
    for label, outcome in outcomes.items():
        verdict = "Ready" if outcome.reason == "Reserved" else f"{outcome.reason}: {outcome.message}"
        table.add_row(label, " ".join(outcome.nodes), str(len(outcome.racks)), verdict)
    console.print(table)
    return outcomes


def _run(namespace, *, steered):
    cluster, placement = (
        yaml.safe_load((EXAMPLE / name).read_text()) for name in ("raycluster.yaml", "placement.yaml")
    )
    if not steered:
        for group in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]):
            del group["template"]["metadata"]
    kube.apply(placement, kuberay.adapt(cluster), namespace=namespace)
    kuberay.wait_for_pods(NAME, namespace)

    def judged():
        ready = kube.condition(kube.get("rlp", NAME, namespace), "Ready")
        # If pods were slow to start, there is first a verdict on only some of them.
        final = ready.get("reason") in ("Reserved", "DoesNotFit") and "workers are up" not in ready["message"]
        return ready if final else None

    ready = kube.wait_until(judged, "the placement to be judged", timeout=480)
    nodes = sorted(
        filter(None, (pod["spec"].get("nodeName") for pod in kuberay.pods(NAME, namespace, "worker")))
    )
    kube.delete("raycluster", NAME, namespace)
    kube.delete("rlp", NAME, namespace)
    kube.wait_until(lambda: not kube.items("pods", namespace, f"ray.io/cluster={NAME}"), "the pods to end")
    return Outcome(nodes, ready["reason"], ready["message"])
