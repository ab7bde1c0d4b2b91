"""A job with random settings, its driver, and the checks that hold for it whatever strikes."""

from itertools import repeat

from tests.simulation.chaos.checks import Invariants
from tests.simulation.elastic.jobs import SPARES, end_actors, hosts_in_use, job, moves
from tests.simulation.manifests import nodes, pod_spec, ray_cluster, sized, workers
from tests.simulation.node_autoscaler import NodeAutoscaler

LONGEST_PLANNING_SECONDS = 10


def node_of(pod):
    return pod["spec"].get("nodeName")


def replica_of(pod):
    return pod["metadata"].get("labels", {}).get("ray.io/worker-group-replica-name", pod["metadata"]["name"])


class DrivenJob:
    """Plays the driver, and fails the simulation if work is ended without the notice that it is owed."""

    def __init__(self, simulate, seed, *, trainer_needs_one_rack=True):
        self.sim = sim = simulate(seed=seed, reserve_timeout_seconds=30)
        self.cluster, self.random = sim.cluster(), sim.random
        self.least, self.evacuates, self.drains, self.is_suspended = None, False, [], False
        # These are the KubeRay replicas and the nodes that the test has struck, and the nodes that come back.
        self.struck, self.bad_nodes, self.returning_nodes = set(), set(), set()
        # By group id, when a broken group was last seen.
        self._broken_at, self._actors_started_at = {}, 0
        Invariants(self, trainer_needs_one_rack=trainer_needs_one_rack)
        sim.kubelets.on_ray_started.append(self._check_notices_in)
        sim.api.watchers.append(self._check_pod_was_left)

    def drive(self):
        """Does what a driver does: it answers the notices that are due, and starts actors on a new plan."""
        ray = self.cluster.ray
        if not (published := ray and ray.running and ray.published("job")):
            return
        self._broken_at |= {each.id: self.sim.now for each in ray.live_groups() if each.state != "CREATED"}
        end_actors(self.cluster, *(key for key, due in moves(self.cluster).items() if due))
        if published["ready"] and not published["moves"]:
            with_actors = {actor.group.id for actor in ray.actors.values() if actor.state != "DEAD"}
            if not with_actors.issuperset(published["groups"].values()):
                self._actors_started_at = self.sim.now
                self.cluster.start_actors()

    def run(self, seconds):
        end = self.sim.now + seconds
        self.sim.run_until(lambda: self.drive() or self.sim.now >= end, seconds + 2, every=1)

    def later(self, least_seconds, most_seconds, action, *arguments):
        self.sim.clock.call_later(self.random.uniform(least_seconds, most_seconds), action, *arguments)

    def strike_a_pod(self):
        """Any worker that has a working node, whether it runs, starts or ends."""
        pods = [pod for pod in self.cluster.pods() if node_of(pod) not in {None, *self.bad_nodes}]
        if pod := pods and self.random.choice(pods):
            self.struck.add(replica_of(pod))
        return pod

    def replicas_left_over(self):
        """The KubeRay replicas that hold no bundle."""
        ray, pods = self.cluster.ray, self.cluster.pods()
        with_bundles = {ray.nodes[node].pod for group in ray.live_groups() for node in group.nodes}
        used = {replica_of(pod) for pod in pods if pod["metadata"]["name"] in with_bundles}
        return set(map(replica_of, pods)) - used

    def _is_at_work(self, ray, group):
        """Whether it is whole, and has actors that no fault of the test's is about to end."""
        on = [ray.nodes[node] for node in group.nodes] if group.state == "CREATED" and ray.running else []
        pods = {pod["metadata"]["name"] for pod in self.cluster.pods()}
        is_whole = on and all(n.running and n.pod in pods and n.machine not in self.bad_nodes for n in on)
        # An actor that starts, or restarts, between a survey and the change that follows has no work to lose.
        planned_by = self._broken_at.get(group.id, 0) + LONGEST_PLANNING_SECONDS
        is_new = self.sim.now < max(self._actors_started_at, planned_by) + 5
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
            # A `perHostOf` replica goes wherever a repair puts its target.
            follows = "/buffer-" in group.name and self.struck
            if self.evacuates and not (is_surplus or follows) and self._is_at_work(ray, group):
                self.sim.clock.fail(AssertionError(f"{group.name} was removed with no notice"))
            remove(group)

        ray.remove_group = remove_after_notice

    def _check_pod_was_left(self, kind, change, pod):
        is_leaving = kind == "pods" and (change == "DELETED" or "deletionTimestamp" in pod["metadata"])
        if is_leaving and not self.is_suspended and replica_of(pod) not in self.struck and self.cluster.ray:
            self.struck.add(replica_of(pod))
            ray = self.cluster.ray
            own = {node.id for node in ray.live_nodes() if node.pod == pod["metadata"]["name"]}
            on_it = [each for each in ray.live_groups() if own.intersection(each.nodes)]
            # Without `evacuate`, a pod that moves to heal one group takes its other groups along.
            is_healing = self.shares_pods and any(each.state != "CREATED" for each in on_it)
            may_go = is_healing and not self.evacuates
            if not may_go and any(self._is_at_work(ray, each) for each in on_it):
                self.sim.clock.fail(AssertionError(f"{pod['metadata']['name']} was deleted while at work"))


class RandomJob(DrivenJob):
    shares_pods = False

    def __init__(self, simulate, seed):
        super().__init__(simulate, seed)
        sim, choice = self.sim, self.random.choice
        if cloud := choice([None, None, None, "Karpenter", "Cluster Autoscaler"]):
            NodeAutoscaler(sim, repeat("r0"), is_karpenter=cloud == "Karpenter")
        else:
            # The largest job still fits, with its spares, if each fault takes one node.
            sim.apply(*nodes(7, 7, 7))
        gpus = 4 if cloud else choice([4, 4, 2])
        self.hosts, self.is_sized = choice([1, 1, 2]), choice([True, True, False])
        self.least, self.evacuates = choice([None, 1]), choice([True, True, False])
        repair, autoscaling = choice([{}, SPARES]), self.is_sized and choice([True, False])
        sim.kubelets.termination_seconds, sim.kubelets.pull_seconds = choice([2, 14]), choice([0, 20])
        sim.api.max_unavailable = choice([None, None, self.hosts, 2 * self.hosts])
        print(f"{self.hosts=} {self.is_sized=} {self.least=} {self.evacuates=} {repair=} {autoscaling=}")
        print(f"{cloud=} {gpus=} {sim.api.max_unavailable=}")

        self.wanted, self.cpu = 2, 0.5
        shape, per_replica = {"hosts": self.hosts, "spec": pod_spec(gpus, 2 * gpus)}, gpus * self.hosts
        fixed = workers(replicas=40 // per_replica, steer="job", **shape)
        cluster = ray_cluster(sized(most=48 // per_replica, **shape) if self.is_sized else fixed)
        cluster["spec"]["enableInTreeAutoscaling"] = autoscaling
        sim.apply(cluster, job(2, self.least, repair={"evacuate": self.evacuates} | repair))
        self.edit()

    def edit(self):
        """Changes the engines' CPUs, which rebuilds their groups."""
        self.cpu = 1.5 - self.cpu
        change = {"op": "add", "path": "/spec/components/1/resources/cpu", "value": self.cpu}
        self.sim.patch("rlplacements", "job", [change])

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
        at_risk = hosts_in_use(cluster) & (self.bad_nodes - self.returning_nodes)
        assert not (self.evacuates and at_risk), "a node was not left"
        assert not any("deletionTimestamp" in pod["metadata"] for pod in pods), "a pod is terminating"
        assert all(each.running for each in cluster.ray_workers()), "Ray lists a dead node"
        if self.is_sized:
            assert not self.replicas_left_over(), "a pod is left over"
            assert len(pods) == len(set(map(replica_of, pods))) * self.hosts, "a replica is incomplete"
        return True
