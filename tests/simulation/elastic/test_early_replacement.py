"""A sized job gets a new pod while the old one is still terminating, or its node still counts as Ready."""

from itertools import count

import pytest

from tests.simulation.chaos.checks import Invariants
from tests.simulation.elastic.jobs import (
    cordon,
    end_actors,
    engines,
    hosts_in_use,
    job,
    leave,
    moves,
    start,
    summary,
)
from tests.simulation.kubelets import NOT_READY_AFTER_SECONDS
from tests.simulation.manifests import sized

EVACUATE = {"evacuate": True}
PODS = 4


class World:
    def __init__(self, simulate, free_nodes=1, group=None, repair=EVACUATE):
        self.sim, self.cluster, self.before = start(
            simulate, (PODS + free_nodes,), group or sized(), job(2, repair=repair)
        )
        Invariants(self)
        self.node = self.before["train-0"]["hosts"][0]
        self.pod, self.old_pods = self.cluster.pod_on(self.node), self.pod_names()

    def pod_names(self):
        return {pod["metadata"]["name"] for pod in self.cluster.pods()}

    def new_nodes(self):
        """The nodes to which new pods are bound."""
        new = (pod for pod in self.cluster.pods() if pod["metadata"]["name"] not in self.old_pods)
        return [pod["spec"]["nodeName"] for pod in new if pod["spec"].get("nodeName")]

    def assert_settles(self, timeout):
        """No other pod or group may have suffered, and no second pod may have been started."""
        self.sim.run_until(lambda: self.sim.is_ready() and self.is_whole(), timeout)
        self.sim.run(90)
        assert self.is_whole()
        assert summary(self.sim, "Degraded") == ("False", "Healthy")
        assert self.old_pods - self.pod_names() == {self.pod["metadata"]["name"]}
        assert len(self.pod_names()) == PODS
        assert len(list(filter(None, self.cluster.deleted_slots()))) == 1
        assert self.sim.get("rayclusters", "ray")["spec"]["workerGroupSpecs"][0]["replicas"] == PODS
        after = self.cluster.groups()
        assert [key for key in after if after[key] != self.before[key]] in ([], ["train-0"])

    def is_whole(self):
        hosts = self.cluster.groups()["train-0"]["hosts"]
        return None not in hosts and set(hosts) & set(self.new_nodes())


def test_a_deleted_pods_group_moves_to_a_new_pod_within_the_grace_period(simulate):
    world = World(simulate)
    world.sim.kubelets.termination_seconds = 60
    world.cluster.delete_pod(world.pod)
    world.sim.run_until(lambda: moves(world.cluster) == {"train-0": True}, 20)
    assert world.cluster.groups() == world.before
    end_actors(world.cluster, "train-0")
    world.assert_settles(5)


def test_a_new_pod_that_outlasts_the_grace_period_is_used_as_soon_as_it_is_up(simulate):
    world = World(simulate)
    world.sim.kubelets.termination_seconds, world.sim.kubelets.pull_seconds = 30, 200
    world.cluster.delete_pod(world.pod)
    world.sim.run_until(world.new_nodes, 5)
    assert world.sim.run(190).reason() == "Repairing"
    world.assert_settles(20)


@pytest.mark.parametrize(
    "obstacle", [{"free_nodes": 0}, {"group": sized(most=PODS)}, {"repair": {}}], ids=str
)
def test_a_deleted_pod_that_cannot_be_replaced_early_heals_in_its_slot(simulate, obstacle):
    world = World(simulate, **obstacle)
    world.sim.kubelets.termination_seconds = 30
    world.cluster.delete_pod(world.pod)
    assert world.sim.run(25).cluster().groups() == world.before
    assert not world.new_nodes()
    world.assert_settles(30)
    assert world.cluster.groups()["train-0"]["id"] == world.before["train-0"]["id"]


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.long), "after"])
def test_the_next_leader_finishes_the_replacement_of_a_deleted_pod(simulate, moment):
    for writes in count():
        world = World(simulate)
        world.sim.kubelets.termination_seconds, world.sim.kubelets.pull_seconds = 30, 40

        def restart(_, sim=world.sim):
            sim.controller.kill()
            sim.start_controller()

        kill = getattr(world.sim.network, moment)(restart, write=True, skip=writes)
        world.cluster.delete_pod(world.pod)
        world.assert_settles(120)
        if kill.call is None or writes == 12:
            break
    assert writes >= 4, "the replacement wrote next to nothing"


@pytest.mark.parametrize("repair", [EVACUATE, {}], ids=str)
def test_a_silent_nodes_pod_is_replaced_before_kubernetes_notices_and_its_group_heals(simulate, repair):
    world = World(simulate, repair=repair)
    ray_node = next(each for each in world.cluster.ray_workers() if each.machine == world.node)
    world.sim.fail_node(world.node)
    # The launcher ends a silent Ray node like this.
    world.cluster.ray.stop_node(ray_node, gracefully=True)
    world.sim.run_until(world.new_nodes, NOT_READY_AFTER_SECONDS - 8)
    world.assert_settles(15)
    assert world.cluster.groups()["train-0"]["id"] == world.before["train-0"]["id"]


@pytest.mark.parametrize("max_unavailable", [None, 0])
@pytest.mark.parametrize("repair", [EVACUATE, {}], ids=str)
def test_a_silent_pod_is_not_counted_on_for_the_engine_that_gave_way(simulate, repair, max_unavailable):
    """With `evacuate`, the standby job makes the repair so quick that it is over before the pod is silent."""
    sim, cluster, before = start(simulate, (PODS + 1,), sized(), job(2, least=1, repair=repair))
    sim.api.max_unavailable, node = max_unavailable, before["train-0"]["hosts"][0]
    ray_node = next(each for each in cluster.ray_workers() if each.machine == node)
    sim.fail_node(node)
    cluster.ray.stop_node(ray_node, gracefully=True)
    not_ready_at = sim.now + NOT_READY_AFTER_SECONDS
    for count_of_engines in (1, 2):
        sim.run_until(lambda n=count_of_engines: len(engines(cluster)) == n, not_ready_at - sim.now)
    assert node not in hosts_in_use(cluster)


def test_a_container_that_is_slow_to_restart_keeps_its_pod(simulate):
    world = World(simulate)
    world.sim.kubelets.pull_seconds = 60
    world.sim.kubelets.crash_container(world.pod)
    assert world.sim.run(50).reason() == "Repairing"
    assert (world.sim.run(40).is_ready(), world.pod_names()) == (True, world.old_pods)


def test_workers_that_a_new_head_has_not_met_yet_keep_their_pods(simulate):
    world = World(simulate)
    world.sim.kubelets.crash_container(world.cluster.pods("head")[0])
    assert (world.sim.run(120).is_ready(), world.pod_names()) == (True, world.old_pods)


@pytest.mark.parametrize("cause", ["a deleted pod", "a scale that is taken back"])
def test_no_running_pod_is_lost_if_kuberay_creates_one_just_as_sizing_lowers_the_replicas(simulate, cause):
    world = World(simulate)
    sim, kuberay = world.sim, world.sim.kuberay
    kuberay.prefers_to_delete = world.old_pods
    if cause == "a deleted pod":
        sim.kubelets.termination_seconds, sim.kubelets.pull_seconds = 30, 40
        kuberay.stall_after(1)
        world.cluster.delete_pod(world.pod)
        sim.run(10)
    else:
        kuberay.stall_after(0)
        sim.scale(3)
        sim.run(10).scale(2)
    sim.network.before(lambda _: kuberay.catch_up(), write=True, path="rayclusters")
    sim.run(60)
    kuberay.resume()
    sim.run(120)
    assert world.old_pods - world.pod_names() <= {world.pod["metadata"]["name"]}
    assert (sim.is_ready(), len(world.pod_names())) == (True, PODS)


def test_sizing_takes_no_replica_from_a_terminating_pod(simulate):
    """KubeRay still counts that pod, and would delete any other to make up for it."""
    world = World(simulate)
    world.sim.kubelets.termination_seconds = 60
    cordon(world.sim, world.node)
    world.sim.run_until(lambda: moves(world.cluster) == {"train-0": True}, 40)
    world.cluster.delete_pod(world.pod)
    leave(world.sim, world.cluster, world.node)
    world.assert_settles(5)
