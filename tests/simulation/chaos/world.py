"""What the faults are thrown at: a RayCluster, a job with live actors, and a guest that comes and goes."""

from typing import NamedTuple

from e2e.chaos.world import GRACE_SECONDS, TRAIN
from e2e.placements import component, placement
from tests.simulation.manifests import ON_SYSTEM_NODE, nodes, pod_spec, ray_cluster, workers

WORKER_PODS = 6
SETTINGS = {"release_timeout_seconds": 30, "reserve_timeout_seconds": 30}


class Layout(NamedTuple):
    rack_sizes: tuple
    group: dict
    # KubeRay's RayMultiHostIndexing.
    indexing: bool = True


# Steering needs nodes to spare. With racks of two, a lost node takes the whole trainer to another rack.
LAYOUTS = {
    "unsteered": Layout((2, 2, 2), workers(replicas=6)),
    "steered": Layout((3, 3, 3), workers(replicas=6, steer="job")),
    "steered-full-racks": Layout((2, 2, 2, 2, 2), workers(replicas=6, steer="job"), indexing=False),
    "steered-multi-host": Layout((3, 2, 2, 2), workers(replicas=3, hosts=2, steer="job")),
    "replica-within": Layout((3, 2, 2, 2), workers(replicas=3, hosts=2, within="rack")),
}


class World:
    def __init__(self, simulate, layout, seed):
        self.layout = LAYOUTS[layout]
        node_list = nodes(*self.layout.rack_sizes)
        self.sim = simulate(node_list, seed=seed, indexing=self.layout.indexing, **SETTINGS)
        self.cluster, self.random = self.sim.cluster(), self.sim.random
        # The placement `job` always exists, with this many rollout replicas; `guest` comes and goes.
        self.replicas, self.has_guest = 1, False
        # The keys of the job's groups that an edit has taken away, though a later edit may want them again.
        self.edited_out = set()

    @property
    def steered(self):
        return "rlplacement.io/steer" in self.layout.group["template"]["metadata"]["annotations"]

    def launch(self):
        self.sim.apply(ray_cluster(self.layout.group))
        self._apply_job()

    def add_neighbour(self):
        """Another tenant, with a cluster of its own and a placement that is also called `job`."""
        group = workers("cpu", spec=pod_spec(0, **ON_SYSTEM_NODE))
        job = placement("job", "other", component("env", gpu=0, replicas=2))
        self.sim.apply(ray_cluster(group, name="other"), job, namespace="neighbour")
        self.sim.wait_for("job", namespace="neighbour")
        return self.sim.cluster("other", "neighbour")

    def resize_job(self):
        self.replicas = 3 - self.replicas
        self.edited_out |= {"rollout-1"} if self.replicas == 1 else set()
        self._apply_job()

    def add_guest(self):
        self.has_guest = True
        self.sim.apply(placement("guest", "ray", component("rollout", gpu=1, replicas=2)))

    def delete_guest(self):
        self.has_guest = False
        self.sim.delete("rlplacements", "guest")

    def toggle_guest(self):
        self.delete_guest() if self.has_guest else self.add_guest()

    def change_something(self):
        self.random.choice([self.toggle_guest, self.resize_job])()

    def restart_controller(self):
        """The new one has to wait for the old one's Lease to expire."""
        self.sim.controller.kill()
        self.sim.start_controller()

    def wait_until_leading(self):
        self.sim.run_until(lambda: self.sim.controller.leading)

    def expected_groups(self):
        """The group keys of each placement that should exist."""
        job = {"train-0", *(f"rollout-{replica}" for replica in range(self.replicas))}
        return {"job": job, **({"guest": {"rollout-0", "rollout-1"}} if self.has_guest else {})}

    def _apply_job(self):
        rollout = component("rollout", gpu=1, replicas=self.replicas)
        self.sim.apply(placement("job", "ray", TRAIN, rollout, repair={"gracePeriodSeconds": GRACE_SECONDS}))
