"""The faults. Each strikes on entry, and gives the node back on exit, once the job is whole without it."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.training.job import CHECKPOINT_STEPS, ENGINES, RANKS
from benchmarks.training.setups import NAME
from e2e import faults, kube
from e2e.cluster.local import nodes
from rlplacement.api import names


@contextlib.contextmanager
def delete_pod(job, victim):
    kube.delete("pod", victim["pod"], job.namespace, wait=False)
    yield


@contextlib.contextmanager
def drain_node(job, victim):
    flags = ["--delete-emptydir-data", f"--pod-selector={names.KUBERAY_CLUSTER}={NAME}", "--timeout=400s"]
    try:
        with ThreadPoolExecutor() as threads:
            drain = threads.submit(kube.kubectl, "drain", victim["node"], *flags)
            yield
            drain.result()
    finally:
        kube.kubectl("uncordon", victim["node"])


@contextlib.contextmanager
def kill_node(job, victim):
    try:
        # A machine that loses power says nothing, whereas a refused connection would tell Ray at once.
        nodes.unplug(victim["node"])
        # KubeRay never replaces a pod on a dead node. Steering forces that pod out, and so that plain
        # KubeRay is at its best, the benchmark does it there as soon as Kubernetes notices.
        faults.kill_node(victim["node"], evict=not job.setup.has_placement)
        yield
    finally:
        faults.start_node(victim["node"])


POD_DELETED = "A trainer's pod is deleted"
DRAINED = "A trainer's node is drained"
TRAINER_KILLED = "A trainer's node is killed"
ENGINE_KILLED = "An engine's node is killed"
STRIKE = {POD_DELETED: delete_pod, DRAINED: drain_node, TRAINER_KILLED: kill_node, ENGINE_KILLED: kill_node}


class Fault(NamedTuple):
    kind: str
    # The victim's position among the trainers or the engines.
    position: int
    steps_after_checkpoint: int

    def victim(self, step):
        return step["engines" if self.kind == ENGINE_KILLED else "trainers"][self.position]


def seeded_faults(seed, rounds):
    """Each round has every kind once."""
    chance = random.Random(seed)
    return [
        Fault(
            kind,
            chance.randrange(ENGINES if kind == ENGINE_KILLED else RANKS),
            chance.randrange(CHECKPOINT_STEPS),
        )
        for _ in range(rounds)
        for kind in chance.sample(list(STRIKE), len(STRIKE))
    ]
