"""A whole cluster in memory, for synchronous tests. Time passes only in `run`, `run_until` and `wait_for`."""

import asyncio
import logging
from random import Random

from rlplacement.api.status import condition_of
from rlplacement.runtime.settings import Settings
from rlplacement.topology.device_catalog import PLURALS
from tests.simulation.api_server import ApiServer
from tests.simulation.clock import Clock
from tests.simulation.cluster_view import ClusterView
from tests.simulation.controller import Controller
from tests.simulation.kubelets import Kubelets
from tests.simulation.kuberay import KubeRay
from tests.simulation.manifests import other_pod, pod_spec, system_node
from tests.simulation.network import Network
from tests.simulation.scheduler import Scheduler
from tests.simulation.webhook import Webhook

DEFAULT = "default"


class Simulation:
    """Kinds are named by their plurals. The objects that it returns are shared, and must not be changed."""

    def __init__(self, nodes=(), *, seed=0, indexing=True, start=True, **settings):
        """`indexing` is KubeRay's RayMultiHostIndexing, and `settings` are the operator's."""
        self.random, self.settings = Random(seed), Settings(**settings)
        self.clock = clock = Clock(self.random)
        self.network, self.api = Network(clock, self.random), ApiServer(clock, self.random)
        self.webhook = Webhook(self.settings)
        self.kuberay = KubeRay(clock, self.api, self.webhook, indexing=indexing)
        self.scheduler = Scheduler(clock, self.random, self.api, self.webhook)
        self.kubelets = Kubelets(clock, self.random, self.api)
        self.fail_node, self.restore_node = self.kubelets.fail_node, self.kubelets.restore_node
        self.controllers, self.deleted_pods = [], []
        # The controller logs a traceback only for a bug. A test that provokes one must clear this list.
        self.logged_bugs = []
        # By namespace, how long each plan takes, and the limit for which it is stopped. The first also takes
        # a namespace with the name of one placement.
        self.planning_seconds, self.planning_errors = {}, {}
        self.api.watchers.append(self._remember_deleted_pod)
        self.apply(system_node(), *nodes)
        if start:
            self.start_controller()

    @property
    def now(self):
        return self.clock.time()

    @property
    def controller(self):
        """The one that was started last, of those that still run."""
        return next(each for each in reversed(self.controllers) if each.running)

    def start_controller(self, *, lease_namespace="rlplacement"):
        """With a Lease in another namespace, it leads beside the others."""
        self.controllers.append(Controller(self, f"controller-{len(self.controllers)}", lease_namespace))
        return self.controllers[-1]

    def run(self, seconds):
        logger = logging.getLogger("rlplacement")
        logger.addHandler(handler := _BugHandler(self.logged_bugs))
        try:
            self.clock.advance(seconds)
        finally:
            logger.removeHandler(handler)
        return self

    def run_until(self, check, timeout=300, *, every=0.5):
        """Returns the first true value of `check()`. A failed assertion in it counts as "not yet"."""
        deadline = self.now + timeout
        while True:
            try:
                if result := check():
                    return result
                problem = f"the check gave {result!r}"
            except AssertionError as error:
                problem = error
            if self.now >= deadline:
                raise AssertionError(f"after {timeout} s, {problem}\n{self.describe()}")
            self.run(every)

    def wait_for(self, name="job", reason="Reserved", namespace=DEFAULT, *, timeout=300):
        """Runs until Ready has this reason for the placement's latest spec, and returns its message."""
        self.run_until(lambda: self.reason(name, namespace) == reason, timeout)
        return self.condition(name, namespace=namespace)["message"]

    def apply(self, *manifests, namespace=DEFAULT):
        """Creates each object, or replaces its spec."""
        for body in manifests:
            kind, name = PLURALS.get(body["kind"]) or body["kind"].lower() + "s", body["metadata"]["name"]
            scope = _scope(kind, body["metadata"].get("namespace", namespace))
            if self.api.get(kind, scope, name):
                self.api.patch(kind, scope, name, [{"op": "add", "path": "/spec", "value": body["spec"]}])
            else:
                self.api.create(kind, scope, body)
        return self

    def get(self, kind, name, namespace=DEFAULT):
        return self.api.get(kind, _scope(kind, namespace), name)

    def items(self, kind, namespace=DEFAULT):
        return self.api.items(kind, _scope(kind, namespace))

    def patch(self, kind, name, patch, namespace=DEFAULT, *, subresource=""):
        return self.api.patch(kind, _scope(kind, namespace), name, patch, subresource)

    def delete(self, kind, name, namespace=DEFAULT, *, force=False):
        self.api.delete(kind, _scope(kind, namespace), name, {"gracePeriodSeconds": 0} if force else None)

    def scale(self, replicas, name="job"):
        """Does what `kubectl scale` does to a placement."""
        self.patch("rlplacements", name, {"spec": {"scale": {"replicas": replicas}}})

    def wait_for_replicas(self, placed, name="job", *, timeout=120):
        """Runs until the placement is Ready with this many replicas of its scaled component."""
        self.run_until(
            lambda: self.is_ready(name) and self.get("rlplacements", name)["status"]["replicas"] == placed,
            timeout,
        )

    def label_node(self, name, labels):
        """None removes a label."""
        self.patch("nodes", name, {"metadata": {"labels": labels}})

    def occupy(self, *node_names, gpus=4):
        """Runs a pod of somebody else's on each node."""
        for name in node_names:
            self.apply(other_pod(f"other-{self.api.random_suffix()}", name, pod_spec(gpus, cpu=0)))

    def vacate(self):
        """Removes all the pods that `occupy` made."""
        for pod in self.items("pods", "others"):
            self.delete("pods", pod["metadata"]["name"], "others", force=True)

    def cluster(self, name="ray", namespace=DEFAULT):
        return ClusterView(self, name, namespace)

    def condition(self, name="job", kind="Ready", namespace=DEFAULT):
        return condition_of(self.get("rlplacements", name, namespace).get("status", {}), kind)

    def reason(self, name="job", namespace=DEFAULT):
        """The reason of the Ready condition, or None until that is about the placement's latest spec."""
        ready = self.condition(name, namespace=namespace)
        generation = self.get("rlplacements", name, namespace)["metadata"]["generation"]
        return ready["reason"] if ready.get("observedGeneration") == generation else None

    def is_ready(self, name="job", namespace=DEFAULT):
        return (
            bool(self.reason(name, namespace))
            and self.condition(name, "Ready", namespace)["status"] == "True"
        )

    def events(self, kind, name, namespace=DEFAULT):
        """The reason and message of each Event about an object, oldest first. `kind` is as in a manifest."""
        return [
            (event["reason"], event["message"])
            for event in self.items("events", namespace)
            if (event["involvedObject"]["kind"], event["involvedObject"]["name"]) == (kind, name)
        ]

    def describe(self):
        """The pods and the last Events, for the message of a failed test."""
        lines = [f"It is {self.clock.timestamp()}."]
        for pod in self.api.items("pods"):
            metadata, where = pod["metadata"], "gated" if pod["spec"].get("schedulingGates") else "unbound"
            phase = "Terminating" if "deletionTimestamp" in metadata else pod["status"]["phase"]
            slot = metadata.get("annotations", {}).get("rlplacement.io/slot-id", "")
            lines.append(f"{metadata['name']} {phase} {pod['spec'].get('nodeName', where)} {slot}")
        for event in self.api.items("events")[-25:]:
            about = event["involvedObject"]["name"]
            lines.append(f"{event['lastTimestamp'][11:]} {about} {event['reason']}: {event['message']}")
        return "\n".join([*lines, *self.logged_bugs[:3]])

    def close(self):
        for controller in self.controllers:
            controller.kill()
        for ray in self.kubelets.rays.values():
            ray.watchers.clear()
            for job in ray.jobs.values():
                job.kill()
        self.run(0.1)
        leaked = asyncio.all_tasks(self.clock)
        self.clock.close()
        assert not leaked, f"these tasks outlive their controller: {leaked}"
        assert not self.logged_bugs, self.logged_bugs[0]

    def _remember_deleted_pod(self, kind, change, body):
        if (kind, change) == ("pods", "DELETED"):
            self.deleted_pods.append(body)


class _BugHandler(logging.Handler):
    def __init__(self, bugs):
        super().__init__()
        self._bugs = bugs

    def emit(self, record):
        if record.exc_info:
            self._bugs.append(self.format(record))


def _scope(kind, namespace):
    return "" if kind in ("nodes", "deviceclasses", "resourceslices") else namespace
