"""Faults that strike before the last one has been dealt with, against jobs with random settings.

Most failed nodes never return and most cordons stay, so the job must find its own way to the latest spec.
"""

import math

import pytest

from rlplacement.api import names
from tests.simulation.drains import Drain
from tests.simulation.elastic.jobs import SPARES, cordon
from tests.simulation.elastic.random_job import LONGEST_PLANNING_SECONDS, RandomJob, node_of, replica_of
from tests.simulation.manifests import SYSTEM_NODE
from tests.simulation.seeds import seeds

FAULTS_PER_SEED = 7
MOST_ENGINES = 4


def scale(job):
    job.wanted = job.random.choice([each for each in range(1, MOST_ENGINES + 1) if each != job.wanted])
    job.sim.scale(job.wanted)


def toggle_spares(job):
    has_spares = job.sim.get("rlplacements", "job")["spec"]["repair"].get("spareHostsPer")
    repair = {"spareHostsPer": None} if has_spares else SPARES
    job.sim.patch("rlplacements", "job", {"spec": {"repair": repair}})


def restart_controller(job):
    job.sim.controller.kill()
    job.sim.start_controller()


def plan_slowly(job):
    job.sim.planning_seconds["default"] = job.random.uniform(1, LONGEST_PLANNING_SECONDS)


def delete_head(job):
    for head in job.cluster.pods("head"):
        job.cluster.delete_pod(head)


def cut_the_network(job):
    job.later(5, 30, job.sim.network.disturb("down", target=job.random.choice(["api", "dashboard"])).end)


def delay_watches(job):
    kind = job.random.choice(["pods", "nodes", "rayclusters", "rlplans", "rlplacements"])
    job.later(3, 20, job.sim.network.disturb("silent", method="WATCH", path=kind).end)


def stop_the_webhook(job):
    job.sim.webhook.up = False
    job.later(5, 90, setattr, job.sim.webhook, "up", True)


def take_free_nodes_for_a_while(job):
    used = {*map(node_of, job.cluster.pods()), *job.bad_nodes, SYSTEM_NODE}
    free = sorted({each["metadata"]["name"] for each in job.sim.items("nodes")} - used)
    job.sim.occupy(*job.random.sample(free, job.random.randint(len(free) // 2, len(free))))
    job.later(5, 150, job.sim.vacate)


def suspend_the_cluster(job):
    def suspend(value):
        job.is_suspended = value
        job.sim.patch("rayclusters", "ray", {"spec": {"suspend": value}})

    job.struck |= set(map(replica_of, job.cluster.pods()))
    suspend(True)
    job.later(20, 60, suspend, False)


def stall_kuberay(job):
    job.sim.kuberay.stall_after(0)
    job.later(5, 90, job.sim.kuberay.resume)


def lower_the_quota(job):
    job.sim.kuberay.limit_pods(len(job.sim.api.items("pods")) - job.random.randint(0, 1))
    job.later(5, 150, job.sim.kuberay.limit_pods, math.inf)


def delete_pod(job):
    if pod := job.strike_a_pod():
        job.cluster.delete_pod(pod, force=job.random.random() < 0.3)


def crash_container(job):
    if (pod := job.strike_a_pod()) and pod["status"]["phase"] == "Running":
        job.sim.kubelets.crash_container(pod)


def on_a_node(strike):
    def fault(job):
        if pod := job.strike_a_pod():
            print("   ", node := node_of(pod))
            job.struck |= {replica_of(each) for each in job.cluster.pods() if node_of(each) == node}
            job.bad_nodes.add(node)
            strike(job, node)

    fault.__name__ = strike.__name__
    return fault


@on_a_node
def fail_node(job, node):
    job.sim.fail_node(node)


@on_a_node
def delete_node(job, node):
    job.sim.delete("nodes", node)


@on_a_node
def cordon_node(job, node):
    cordon(job.sim, node)


@on_a_node
def drain_node(job, node):
    job.drains.append(Drain(job.sim, node))


@on_a_node
def avoid_node(job, node):
    job.sim.patch("nodes", node, {"metadata": {"annotations": {names.AVOID: "slow"}}})


@on_a_node
def reboot_node(job, node):
    job.sim.fail_node(node, pods_survive=job.random.random() < 0.3)
    job.returning_nodes.add(node)
    job.later(5, 150, lambda: job.sim.get("nodes", node) and job.sim.restore_node(node))


@on_a_node
def cordon_node_for_a_while(job, node):
    cordon(job.sim, node)
    job.returning_nodes.add(node)
    job.later(1, 60, lambda: job.sim.get("nodes", node) and cordon(job.sim, node, value=False))


FAULTS = [scale, scale, RandomJob.edit, restart_controller, delete_head, cut_the_network, stop_the_webhook]
FAULTS += [take_free_nodes_for_a_while, delete_pod, delete_pod, crash_container]
FAULTS += [fail_node, fail_node, delete_node, cordon_node, drain_node]
FAULTS += [suspend_the_cluster, stall_kuberay, lower_the_quota, toggle_spares, delay_watches, plan_slowly]
FAULTS += [reboot_node, cordon_node_for_a_while, avoid_node]


@pytest.mark.parametrize("seed", seeds(200, by_default=3))
def test_the_job_reaches_its_latest_spec_and_comes_to_rest(simulate, seed):
    job = RandomJob(simulate, seed)
    sim = job.sim
    sim.run_until(job.is_as_wanted, every=2)
    for fault in job.random.sample(FAULTS, FAULTS_PER_SEED):
        print(sim.clock.timestamp(), fault.__name__)
        fault(job)
        job.run(job.random.uniform(0, job.random.choice([3, 15, 60])))

    def is_at_rest():
        since = sim.now
        job.run(30)
        # The history is still written for a while after the last incident.
        written = [call.path for call in sim.network.calls(since, write=True) if "history" not in call.path]
        assert not written, f"the controller still writes {written}"
        return job.is_as_wanted()

    sim.run_until(is_at_rest, 900)
