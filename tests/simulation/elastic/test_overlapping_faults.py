"""Faults that strike before the last one has been dealt with, against jobs with random settings.

Failed nodes never return and cordons stay, so the job must find its own way to the latest spec.
"""

import pytest

from tests.simulation.chaos.checks import Invariants
from tests.simulation.drains import Drain
from tests.simulation.elastic.jobs import SPARES, cordon, end_actors, hosts_in_use, job, moves
from tests.simulation.manifests import nodes, ray_cluster, sized, workers
from tests.simulation.seeds import seeds

FAULTS_PER_SEED = 7
MOST_ENGINES = 4


class World:
    def __init__(self, simulate, seed):
        # The largest job still fits, with its spares, if each fault takes one node.
        self.sim = sim = simulate(nodes(6, 6, 6), seed=seed, reserve_timeout_seconds=30)
        self.cluster, self.random, choice = sim.cluster(), sim.random, sim.random.choice
        self.hosts, self.is_sized = choice([1, 1, 2]), choice([True, True, False])
        self.least, self.evacuates = choice([None, 1]), choice([True, True, False])
        repair, autoscaling = choice([{}, SPARES]), self.is_sized and choice([True, False])
        sim.kubelets.termination_seconds, sim.kubelets.pull_seconds = choice([2, 14]), choice([0, 20])
        sim.api.max_unavailable = choice([None, None, self.hosts, 2 * self.hosts])
        print(f"{self.hosts=} {self.is_sized=} {self.least=} {self.evacuates=} {repair=} {autoscaling=}")
        self.wanted, self.cpu, self.drains, self._actors_started_at = 2, 0.5, [], 0
        # These are the nodes and the KubeRay replicas that the test itself has struck.
        self.bad_nodes, self.struck = set(), set()
        Invariants(self)
        sim.kubelets.on_ray_started.append(self._check_notices_in)
        sim.api.watchers.append(self._check_pod_was_left)
        fixed = workers(replicas=10 // self.hosts, hosts=self.hosts, steer="job")
        cluster = ray_cluster(sized(hosts=self.hosts, most=12 // self.hosts) if self.is_sized else fixed)
        cluster["spec"]["enableInTreeAutoscaling"] = autoscaling
        sim.apply(cluster, job(2, self.least, repair={"evacuate": self.evacuates} | repair))
        edit(self)

    def drive(self):
        """Does what a driver does: it answers the notices that are due, and starts actors on a new plan."""
        ray = self.cluster.ray
        if not (published := ray and ray.running and ray.published("job")):
            return
        end_actors(self.cluster, *(key for key, due in moves(self.cluster).items() if due))
        if published["ready"] and not published["moves"]:
            with_actors = {actor.group.id for actor in ray.actors.values() if actor.state != "DEAD"}
            if not with_actors.issuperset(published["groups"].values()):
                self._actors_started_at = self.sim.now
                self.cluster.start_actors()

    def run(self, seconds):
        end = self.sim.now + seconds
        self.sim.run_until(lambda: self.drive() or self.sim.now >= end, seconds + 2, every=1)

    def strike_a_pod(self):
        """Any worker that has a working node, whether it runs, starts or ends."""
        pods = [pod for pod in self.cluster.pods() if node_of(pod) not in {None, *self.bad_nodes}]
        if pod := pods and self.random.choice(pods):
            self.struck.add(replica_of(pod))
        return pod

    def is_as_wanted(self):
        self.drive()
        sim, cluster, pods = self.sim, self.cluster, self.cluster.pods()
        status = sim.get("rlplacements", "job").get("status", {})
        assert (sim.is_ready(), status.get("replicas")) == (True, self.wanted), status
        engines = [each for each in cluster.ray.live_groups() if "/rollout-" in each.name]
        assert [each.bundles[0]["CPU"] for each in engines] == [self.cpu] * self.wanted, "an edit is pending"
        assert {each["state"] for each in cluster.groups().values()} == {"CREATED"}, "a group is broken"
        assert not moves(cluster), "a move is open"
        assert all(drain.done for drain in self.drains), "a drain is held"
        assert not (self.evacuates and hosts_in_use(cluster) & self.bad_nodes), "a node was not left"
        assert not any("deletionTimestamp" in pod["metadata"] for pod in pods), "a pod is terminating"
        assert all(each.running for each in cluster.ray_workers()), "Ray lists a dead node"
        if self.is_sized:
            used = {replica_of(pod) for pod in pods if node_of(pod) in hosts_in_use(cluster)}
            assert len(pods) == len(used) * self.hosts, "a pod is left over"
        return True

    def _is_at_work(self, ray, group):
        """Whether it is whole, and has actors that no fault of the test's is about to end."""
        on = [ray.nodes[node] for node in group.nodes] if group.state == "CREATED" and ray.running else []
        pods = {pod["metadata"]["name"] for pod in self.cluster.pods()}
        is_whole = on and all(n.running and n.pod in pods and n.machine not in self.bad_nodes for n in on)
        # An actor that starts between a survey and the change that follows it has no work to lose.
        is_new = self.sim.now < self._actors_started_at + 5
        has_actors = any(each.group is group and each.state == "ALIVE" for each in ray.actors.values())
        return is_whole and has_actors and not is_new and group.name.split("/")[2] not in self._broken(ray)

    @staticmethod
    def _broken(ray):
        return ray.published("job")["broken"]

    def _check_notices_in(self, ray):
        remove = ray.remove_group

        def remove_after_notice(group):
            # A repair takes a surplus replica's room at once.
            is_surplus = self.least and "/rollout-" in group.name and self.struck
            if self.evacuates and not is_surplus and self._is_at_work(ray, group):
                self.sim.clock.fail(AssertionError(f"{group.name} was removed with no notice"))
            remove(group)

        ray.remove_group = remove_after_notice

    def _check_pod_was_left(self, kind, change, pod):
        is_leaving = kind == "pods" and (change == "DELETED" or "deletionTimestamp" in pod["metadata"])
        if is_leaving and replica_of(pod) not in self.struck and (ray := self.cluster.ray):
            self.struck.add(replica_of(pod))
            own = {node.id for node in ray.live_nodes() if node.pod == pod["metadata"]["name"]}
            if any(own.intersection(g.nodes) and self._is_at_work(ray, g) for g in ray.live_groups()):
                self.sim.clock.fail(AssertionError(f"{pod['metadata']['name']} was deleted while at work"))


def node_of(pod):
    return pod["spec"].get("nodeName")


def replica_of(pod):
    return pod["metadata"].get("labels", {}).get("ray.io/worker-group-replica-name", pod["metadata"]["name"])


def scale(world):
    world.wanted = world.random.choice([each for each in range(1, MOST_ENGINES + 1) if each != world.wanted])
    world.sim.scale(world.wanted)


def edit(world):
    world.cpu = 1.5 - world.cpu
    change = {"op": "add", "path": "/spec/components/1/resources/cpu", "value": world.cpu}
    world.sim.patch("rlplacements", "job", [change])


def restart_controller(world):
    world.sim.controller.kill()
    world.sim.start_controller()


def delete_head(world):
    for head in world.cluster.pods("head"):
        world.cluster.delete_pod(head)


def cut_the_network(world):
    rule = world.sim.network.disturb("down", target=world.random.choice(["api", "dashboard"]))
    world.sim.clock.call_later(world.random.uniform(5, 30), rule.end)


def stop_the_webhook(world):
    world.sim.webhook.up = False
    world.sim.clock.call_later(world.random.uniform(5, 90), setattr, world.sim.webhook, "up", True)


def take_free_nodes_for_a_while(world):
    used = set(map(node_of, world.cluster.pods())) | world.bad_nodes
    free = sorted({each["metadata"]["name"] for each in nodes(6, 6, 6)} - used)
    world.sim.occupy(*world.random.sample(free, world.random.randint(len(free) // 2, len(free))))
    world.sim.clock.call_later(world.random.uniform(5, 150), world.sim.vacate)


def delete_pod(world):
    if pod := world.strike_a_pod():
        world.cluster.delete_pod(pod, force=world.random.random() < 0.3)


def crash_container(world):
    if (pod := world.strike_a_pod()) and pod["status"]["phase"] == "Running":
        world.sim.kubelets.crash_container(pod)


def on_a_node(strike):
    def fault(world):
        if pod := world.strike_a_pod():
            print("   ", node_of(pod))
            world.bad_nodes.add(node_of(pod))
            strike(world, node_of(pod))

    fault.__name__ = strike.__name__
    return fault


@on_a_node
def fail_node(world, node):
    world.sim.fail_node(node)


@on_a_node
def delete_node(world, node):
    world.sim.delete("nodes", node)


@on_a_node
def cordon_node(world, node):
    cordon(world.sim, node)


@on_a_node
def drain_node(world, node):
    world.drains.append(Drain(world.sim, node))


FAULTS = [scale, scale, edit, restart_controller, delete_head, cut_the_network, stop_the_webhook]
FAULTS += [take_free_nodes_for_a_while, delete_pod, delete_pod, crash_container]
FAULTS += [fail_node, fail_node, delete_node, cordon_node, drain_node]


@pytest.mark.parametrize("seed", seeds(200, by_default=3))
def test_the_job_reaches_its_latest_spec_and_comes_to_rest(simulate, seed):
    world = World(simulate, seed)
    sim = world.sim
    sim.run_until(world.is_as_wanted, every=2)
    for fault in world.random.sample(FAULTS, FAULTS_PER_SEED):
        print(sim.clock.timestamp(), fault.__name__)
        fault(world)
        world.run(world.random.uniform(0, world.random.choice([3, 15, 60])))

    def is_at_rest():
        since = sim.now
        world.run(30)
        # The history is still written for a while after the last incident.
        written = [call.path for call in sim.network.calls(since, write=True) if "history" not in call.path]
        assert not written, f"the controller still writes {written}"
        return world.is_as_wanted()

    sim.run_until(is_at_rest, 600)
