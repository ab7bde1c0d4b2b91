"""KAI's scheduler, binder and pod grouper. They run beside the tests, with the cluster's admin rights."""

import contextlib
import subprocess

from e2e import kube
from e2e.cluster.layout import RACK_KEY, STATE
from e2e.cluster.programs import GoProgram
from tests.affinity import HOSTNAME_KEY

MODULE, VERSION = "github.com/kai-scheduler/KAI-scheduler", "v0.16.9"
QUEUE = "training"
TOPOLOGY = "racks"
NO_SERVERS = ["--metrics-bind-address=0", "--health-probe-bind-address=0"]
FLAGS = {
    "scheduler": ["--listen-address=127.0.0.1:0", "--plugin-server-port=0"],
    "binder": NO_SERVERS,
    "podgrouper": NO_SERVERS,
}


@contextlib.contextmanager
def installed():
    binaries = {name: GoProgram(MODULE, VERSION, f"cmd/{name}").binary() for name in FLAGS}
    definitions = GoProgram(MODULE, VERSION).source() / "deployments/kai-scheduler/crds"
    with contextlib.ExitStack() as stack:
        kube.kubectl("apply", "--server-side", "-f", definitions)
        stack.callback(kube.kubectl, "delete", "-f", definitions)
        kube.kubectl("wait", "--for=condition=Established", "-f", definitions)
        levels = [{"nodeLabel": key} for key in (RACK_KEY, HOSTNAME_KEY)]
        topology = {"metadata": {"name": TOPOLOGY}, "spec": {"levels": levels}}
        kube.apply(
            {"apiVersion": "kai.scheduler/v1alpha1", "kind": "Topology", **topology},
            _queue("all"),
            _queue(QUEUE, parentQueue="all"),
        )
        for name, flags in FLAGS.items():
            log = stack.enter_context((STATE / f"kai-{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([binaries[name], *flags], stdout=log, stderr=log))
            stack.callback(process.kill)
        yield


def _queue(name, **spec):
    unlimited = {"limit": -1, "quota": -1, "overQuotaWeight": 1}
    spec["resources"] = dict.fromkeys(("cpu", "memory", "gpu"), unlimited)
    return {"apiVersion": "scheduling.run.ai/v2", "kind": "Queue", "metadata": {"name": name}, "spec": spec}
