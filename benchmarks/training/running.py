"""A set-up's job while it runs on the test cluster."""

import contextlib
import json
import shutil
import time

from benchmarks.training.job import STEPS, heartbeat_file
from benchmarks.training.setups import NAME, SETUPS, manifests
from e2e import install, kube
from rlplacement.api import names
from tests.paths import CACHE

WORKER_PODS = f"{names.KUBERAY_NODE_TYPE}=worker"
_TIMEOUT_SECONDS = 480


class RunningJob:
    def __init__(self, name, namespace, folder):
        self.name, self.setup, self.namespace, self.folder = name, SETUPS[name], namespace, folder
        self._steps, self._bytes_read = [], 0

    def say(self, text):
        print(f"{time.strftime('%X')} {self.name}: {text}", flush=True)

    @property
    def steps(self):
        """All that the program has finished so far, over all of its starts."""
        with (self.folder / STEPS).open("rb") as file:
            file.seek(self._bytes_read)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, whole_lines))
        self._steps += map(json.loads, whole_lines)
        return self._steps

    def next_step(self, accept, what, *, after=None, timeout=_TIMEOUT_SECONDS):
        """Waits for a step that `accept` returns true for, and returns its position among the steps.

        It looks at those after the position `after`, or else at those still to come.
        """
        first = len(self.steps) if after is None else after + 1

        def found():
            steps = self.steps
            return [at for at in range(first, len(steps)) if accept(steps[at])]

        return kube.wait_until(found, f"{what} (see {self.folder}/log)", timeout=timeout, interval=0.1)[0]

    def end_of(self, step):
        """When the start of the program that made this step ended. It must have ended by now."""
        return heartbeat_file(self.folder, step["attempt"]).stat().st_mtime

    def wait_for_pods(self):
        """Waits until the pods are all up, the spare included, and no others, so that no faults overlap."""

        def all_up():
            pods = kube.items("pods", self.namespace, WORKER_PODS)
            ready = [
                pod
                for pod in pods
                if kube.is_true(pod, "Ready") and "deletionTimestamp" not in pod["metadata"]
            ]
            return len(pods) == len(ready) == self.setup.pods

        kube.wait_until(all_up, f"{self.setup.pods} ready workers", timeout=_TIMEOUT_SECONDS, interval=2)
        if self.setup.is_under_run:
            kube.wait_for_condition("rlp", NAME, self.namespace, "Degraded", status="False", reason="Healthy")


@contextlib.contextmanager
def running_job(name, nodes_label):
    """The folder stays afterwards, for whoever wants to read the job's log."""
    folder = CACHE / NAME / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / STEPS).touch()
    with kube.temporary_namespace(f"{NAME}-{name}") as namespace:
        kube.apply(
            *manifests(SETUPS[name], folder, nodes_label, install.operator_image()), namespace=namespace
        )
        job = RunningJob(name, namespace, folder)
        try:
            yield job
        except Exception:
            job.say(kube.kubectl("get", "rayjobs,rlp,pods,events", "-o", "wide", namespace=namespace))
            raise
