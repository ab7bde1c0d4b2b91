"""Seeded faults against a job that is sized, has surplus replicas and spares, and evacuates."""

from itertools import count

import pytest

from tests.simulation.chaos.checks import Invariants
from tests.simulation.elastic.jobs import SPARES, cordon, end_actors, job, leave, moves
from tests.simulation.manifests import nodes, ray_cluster, sized
from tests.simulation.seeds import seeds

FAULTS_PER_SEED = 12
LAYOUTS = {
    "plain": ({}, 1, {}),
    "spares": (SPARES, 1, {}),
    "multi-host": ({}, 2, {}),
    "autoscaler": (SPARES, 1, {"enableInTreeAutoscaling": True}),
}


class World:
    def __init__(self, simulate, layout, seed):
        repair, self.hosts, fields = LAYOUTS[layout]
        self.sim = simulate(nodes(4, 4, 4), seed=f"{layout}-{seed}", reserve_timeout_seconds=30)
        self.cluster, self.random, self.wanted = self.sim.cluster(), self.sim.random, 2
        # What each rollout worker asks for. An edit changes it.
        self.cpu = 0.5
        Invariants(self)
        cluster = ray_cluster(sized(hosts=self.hosts, most=12 // self.hosts))
        self.sim.apply(
            cluster | {"spec": cluster["spec"] | fields}, job(2, 1, repair={"evacuate": True} | repair)
        )
        self.edit()

    def edit(self):
        self.cpu = 1.5 - self.cpu
        change = {"op": "add", "path": "/spec/components/1/resources/cpu", "value": self.cpu}
        self.sim.patch("rlplacements", "job", [change])

    def a_host(self):
        return self.random.choice(
            sorted({host for each in self.cluster.groups().values() for host in each["hosts"]})
        )

    def with_their_replicas(self, node):
        """KubeRay deletes the rest of a multi-host replica when one of its pods goes."""
        slots = {host: slot.rpartition("-")[0] for slot, host in self.cluster.nodes_of().items()}
        return {host for host, replica in slots.items() if replica == slots[node]}

    def restart_controller(self):
        self.sim.controller.kill()
        self.sim.start_controller()

    def settle(self):
        """Answers each notice until the job is as its latest spec says, with no pod that it does not use."""

        def settled():
            if self.cluster.ray and self.cluster.ray.published("job"):
                end_actors(self.cluster, *(key for key, due in moves(self.cluster).items() if due))
            status = self.sim.get("rlplacements", "job").get("status", {})
            assert (self.sim.is_ready(), status.get("replicas")) == (True, self.wanted), status
            engines = [each for each in self.cluster.ray.live_groups() if "/rollout-" in each.name]
            assert [each.bundles[0]["CPU"] for each in engines] == [self.cpu] * self.wanted
            assert not moves(self.cluster)
            groups, slots = self.cluster.groups(), self.cluster.nodes_of()
            assert {each["state"] for each in groups.values()} == {"CREATED"}
            assert {pod["status"]["phase"] for pod in self.cluster.pods()} == {"Running"}
            assert all(each.running for each in self.cluster.ray_workers())
            used = {host for each in groups.values() for host in each["hosts"]}
            replicas = {slot.rpartition("-")[0] for slot, host in slots.items() if host in used}
            assert len(self.cluster.pods()) == len(replicas) * self.hosts, "a pod is left over"
            return groups

        return self.sim.run(5).run_until(settled, every=2)


def scale(world):
    world.wanted = world.random.choice([each for each in range(5) if each != world.wanted])
    world.sim.scale(world.wanted)


def scale_twice(world):
    scale(world)
    world.sim.run(world.random.uniform(0, 10))
    scale(world)


def scale_in_an_outage(world):
    scale(world)
    world.sim.run(world.random.uniform(0, 8))
    with world.sim.network.disturb(
        world.random.choice(["down", "slow", "nonsense"]), target=world.random.choice(["api", "dashboard"])
    ):
        world.sim.run(world.random.uniform(5, 30))


def scale_and_kill_the_controller(world):
    hook = world.random.choice([world.sim.network.before, world.sim.network.after])
    with hook(lambda _: world.restart_controller(), write=True, skip=world.random.randrange(10)):
        scale(world)
        world.settle()


def scale_with_no_room(world):
    world.sim.occupy(
        *sorted({each["metadata"]["name"] for each in nodes(4, 4, 4)} - {*world.cluster.nodes_of().values()})
    )
    scale(world)
    world.sim.run(40).vacate()


def kill_pod(world):
    victims = world.with_their_replicas(node := world.a_host())
    world.cluster.delete_pod(world.cluster.pod_on(node))
    return victims


def kill_node(world):
    victims = world.with_their_replicas(node := world.a_host())
    world.sim.fail_node(node)
    world.sim.run(world.random.uniform(60, 120)).restore_node(node)
    return victims


def kill_node_while_scaling(world):
    victims = world.with_their_replicas(node := world.a_host())
    scale(world)
    world.sim.run(world.random.uniform(0, 8)).fail_node(node)
    world.sim.run(90).restore_node(node)
    return victims


def drain(world):
    victims = world.with_their_replicas(node := world.a_host())
    world.cluster.start_actors()
    cordon(world.sim, node)
    if world.random.random() < 0.5:
        world.sim.run(world.random.uniform(0, 20))
        world.restart_controller()
    leave(world.sim, world.cluster, node, timeout=150)
    cordon(world.sim, node, value=None)
    return victims


def change_the_spec(world):
    world.sim.run(world.random.uniform(0, 40))
    world.random.choice([scale, World.edit])(world)


def change_during_a_repair(world):
    victims = world.with_their_replicas(node := world.a_host())
    world.cluster.start_actors()
    world.sim.fail_node(node)
    change_the_spec(world)
    world.sim.run(90).restore_node(node)
    return victims


def change_during_a_move(world):
    victims = world.with_their_replicas(node := world.a_host())
    world.cluster.start_actors()
    cordon(world.sim, node)
    change_the_spec(world)
    leave(world.sim, world.cluster, node, timeout=150)
    cordon(world.sim, node, value=None)
    return victims


def change_during_an_edits_notice(world):
    world.cluster.start_actors()
    world.edit()
    change_the_spec(world)
    if world.random.random() < 0.5:
        world.restart_controller()


FAULTS = [scale, scale_twice, scale_in_an_outage, scale_and_kill_the_controller, scale_with_no_room]
FAULTS += [kill_pod, kill_node, kill_node_while_scaling, drain, drain]
FAULTS += [change_during_a_repair, change_during_a_move, change_during_an_edits_notice]


@pytest.mark.parametrize("seed", seeds(6, by_default=1))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_job_survives_a_series_of_faults(simulate, layout, seed):
    world = World(simulate, layout, seed)
    before = world.settle()
    for fault in world.random.sample(FAULTS, FAULTS_PER_SEED):
        print(world.sim.clock.timestamp(), fault.__name__)
        victims = fault(world) or set()
        after = world.settle()
        assert victims & set(before["train-0"]["hosts"]) or after["train-0"] == before["train-0"]
        before = after


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.long), "after"])
@pytest.mark.parametrize("wanted", [0, 4])
def test_the_next_leader_finishes_a_resize_that_is_cut_short_at_any_write(simulate, wanted, moment):
    for writes in count():
        world = World(simulate, "plain", seed=1)
        before = world.settle()
        kill = getattr(world.sim.network, moment)(
            lambda _, world=world: world.restart_controller(), write=True, skip=writes
        )
        world.wanted = wanted
        world.sim.scale(wanted)
        assert world.settle()["train-0"] == before["train-0"]
        if kill.call is None:
            break
    assert writes >= 4, "the resize wrote next to nothing"
