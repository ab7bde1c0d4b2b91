"""The real Karpenter, with its provider of nodes that have no kubelet."""

import contextlib
import json
import os
import subprocess
import threading

from e2e import faults, kube
from e2e.cluster.layout import FAKE_KEY, GPU, GPUS_PER_NODE, KUBECONFIG, RACK_KEY, ZONE_KEY, node_labels
from e2e.cluster.programs import CommandFailed, GoProgram
from tests.raylab import free_port

PROGRAM = GoProgram("sigs.k8s.io/karpenter", "v1.14.1", "kwok")
POOL = "gpu"
IN_POOL = {"karpenter.sh/nodepool": POOL}

_ZONE = node_labels("system")[ZONE_KEY]
_OFFERED_IN = {"karpenter.sh/capacity-type": "on-demand", ZONE_KEY: _ZONE}
_INSTANCE_TYPE = {
    "name": "gpu-4x",
    "architecture": "amd64",
    "operatingSystems": ["linux"],
    "resources": {"cpu": "64", "memory": "512Gi", "pods": "110", GPU: str(GPUS_PER_NODE)},
    "offerings": [
        {
            "Price": 1,
            "Available": True,
            "Requirements": [{"key": k, "operator": "In", "values": [v]} for k, v in _OFFERED_IN.items()],
        }
    ],
}


def nodes():
    return kube.items("nodes", selector=f"karpenter.sh/nodepool={POOL}")


@contextlib.contextmanager
def running(folder, racks):
    """Runs Karpenter with an empty pool. Yields the names of all nodes that it has made so far.

    `racks` has the rack of each node to come.
    """
    source = PROGRAM.source()
    crds = [flag for each in ("pkg/apis/crds", "kwok/apis/crds") for flag in ("-f", source / each)]
    (types := folder / "instance-types.json").write_text(json.dumps([_INSTANCE_TYPE]))
    variables = {
        "KUBECONFIG": str(KUBECONFIG),
        "INSTANCE_TYPES_FILE_PATH": str(types),
        "DISABLE_LEADER_ELECTION": "true",
        "METRICS_PORT": str(free_port()),
        "HEALTH_PROBE_PORT": str(free_port()),
    }
    # A cloud's cluster always has a node for its own services.
    in_cloud = faults.fake_node("services", gpus=0) | {"spec": {"providerID": "example://services"}}
    with contextlib.ExitStack() as stack:
        kube.kubectl("apply", "--server-side", *crds)
        stack.callback(kube.kubectl, "delete", *crds)
        kube.kubectl("wait", "--for=condition=Established", *crds)
        stack.enter_context(faults.fake_nodes([in_cloud]))
        log = stack.enter_context((folder / "karpenter.log").open("w"))
        process = subprocess.Popen(PROGRAM.binary(), env=os.environ | variables, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.terminate)
        made = stack.enter_context(_kubelets(iter(racks)))
        kube.apply(*_pool())
        stack.callback(kube.kubectl, "delete", "nodepools,nodeclaims", "--all")
        yield made


def _pool():
    node_class = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": POOL}
    template = {
        "metadata": {"labels": {FAKE_KEY: "true"}},
        "spec": {"nodeClassRef": node_class, "requirements": []},
    }
    disruption = {
        "consolidationPolicy": "WhenEmpty",
        "consolidateAfter": "30s",
        "budgets": [{"nodes": "100%"}],
    }
    return (
        {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": POOL}},
        {
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodePool",
            "metadata": {"name": POOL},
            "spec": {"template": template, "disruption": disruption},
        },
    )


@contextlib.contextmanager
def _kubelets(racks):
    """Does the least that a machine would: it says that it is Ready and in which rack, and ends its pods."""
    made, stop = [], threading.Event()

    def act():
        for name in (name for each in nodes() if (name := each["metadata"]["name"]) not in made):
            kube.patch("node", name, {"metadata": {"labels": {RACK_KEY: next(racks)}}})
            ready = {"conditions": [{"type": "Ready", "status": "True"}]}
            kube.patch("node", name, {"status": ready}, subresource="status")
            made.append(name)
        for pod in json.loads(kube.kubectl("get", "pods", "--all-namespaces", "-o", "json"))["items"]:
            if "deletionTimestamp" in (metadata := pod["metadata"]) and pod["spec"].get("nodeName") in made:
                kube.delete("pod", metadata["name"], metadata["namespace"], force=True)

    def keep_acting():
        while not stop.wait(2):
            # A node may go while it is being patched.
            with contextlib.suppress(CommandFailed):
                act()

    (thread := threading.Thread(target=keep_acting)).start()
    try:
        yield made
    finally:
        stop.set()
        thread.join()
