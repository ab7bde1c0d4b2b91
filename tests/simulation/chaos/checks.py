"""What must be true after every fault, and what must be true all along.

`settle` and `assert_required_holds` say what their namesakes in `e2e/chaos/checks.py` say. Where those
can only sample, `Invariants` sees every change.
"""

from dataclasses import replace
from datetime import datetime
from functools import partial

from e2e.chaos.checks import State, assert_undisturbed
from rlplacement.api.record import decode_record
from rlplacement.api.status import condition_of
from rlplacement.controller.history.update import SETTLE_SECONDS
from tests.simulation.chaos.world import WORKER_PODS
from tests.simulation.manifests import RACK_KEY
from tests.simulation.ray_jobs import FINISHED


def settle(world):
    """Runs until the cluster is as the placements ask, and returns its state."""
    return world.sim.run_until(lambda: _settled_state(world), every=2)


def _settled_state(world):
    sim, cluster, expected = world.sim, world.cluster, world.expected_groups()
    uids = {each["metadata"]["name"]: each["metadata"]["uid"] for each in sim.items("rlplacements")}
    assert uids.keys() == expected.keys(), f"a finalizer is stuck: {list(uids)}"
    for name in uids:
        assert sim.is_ready(name), f"{name} is not Ready: {sim.condition(name)}"
    pods = [pod for pod in cluster.pods() if "deletionTimestamp" not in pod["metadata"]]
    assert [pod["status"]["phase"] for pod in pods] == ["Running"] * WORKER_PODS, "a pod is blocked"
    ray = cluster.ray
    assert ray.running, "the head is down"
    assert [node.running for node in cluster.ray_workers()] == [True] * WORKER_PODS, "a worker is not in Ray"

    groups = {}
    for name, uid in uids.items():
        held, published = cluster.groups(name), ray.published(name) or {}
        assert held.keys() == expected[name], f"{name} holds {list(held)}"
        assert all(group["state"] == "CREATED" for group in held.values()), held
        ids = {key: group["id"] for key, group in held.items()}
        assert (published.get("ready"), published.get("groups")) == (True, ids), "drivers have not been told"
        groups |= {(uid, key): group for key, group in held.items()}
    ours = [group for group in ray.live_groups() if group.name.startswith("rlplacement/")]
    assert len(ours) == len(groups), f"a group has leaked: {[group.name for group in ours]}"
    assert all(job.status in FINISHED for job in ray.jobs.values()), "a Ray job is still running"
    return State(groups, uids["job"], cluster.actors("job"))


def assert_recovers(world, before, victims):
    """All that is checked after a fault. `victims` are the nodes whose groups it may have broken."""
    after = settle(world)
    edited_out = {(before.job, key) for key in world.edited_out}
    world.edited_out.clear()
    kept = {key: group for key, group in before.groups.items() if key not in edited_out}
    assert_undisturbed(replace(before, groups=kept), after, victims or set())
    assert_required_holds(world)
    assert not world.sim.logged_bugs, world.sim.logged_bugs[0]
    return after


def assert_required_holds(world):
    """If the job says Ready, its trainer is within one rack, as the nodes are labelled now."""
    if world.sim.is_ready("job"):
        hosts = filter(None, world.cluster.groups("job")["train-0"]["hosts"])
        racks = {world.sim.get("nodes", host)["metadata"]["labels"][RACK_KEY] for host in hosts}
        assert len(racks) == 1, f"Ready with the trainer in {racks}"


def assert_comes_to_rest(world):
    """A new leader deletes the Ray jobs that are left, settles the last incident, and then writes nothing."""
    sim = world.sim
    world.restart_controller()
    sim.run(SETTLE_SECONDS + 20).run_until(lambda: not world.cluster.ray.jobs)
    since = sim.now
    assert sim.run(60).network.calls(since, write=True) == []


class Invariants:
    """Makes `sim.run` raise at the very change that breaks one."""

    def __init__(self, world, *, trainer_needs_one_rack=True):
        self._sim, self._cluster = world.sim, world.cluster
        self._trainer_needs_one_rack = trainer_needs_one_rack
        # By Ray session and placement UID, the sequence number that was last published.
        self._sequences = {}
        self._sim.api.watchers.append(self._on_object)
        self._sim.kubelets.on_ray_started.append(self._watch)

    def _watch(self, ray):
        if ray.name == self._cluster.name:
            ray.watchers.append(partial(self._on_ray, ray))

    def _on_object(self, kind, change, body):
        ours = kind == "rlplacements" and body["metadata"]["namespace"] == self._cluster.namespace
        if ours and (ray := self._cluster.ray):
            try:
                self._check_trainer_is_in_one_rack(ray)
                if change == "DELETED":
                    self._check_groups_were_removed(ray, body)
                else:
                    self._check_drivers_were_told_first(ray, body)
            except AssertionError as error:
                self._sim.clock.fail(error)

    def _on_ray(self, ray, change, subject):
        if change == "node added":
            self._check_slot_has_one_pod(ray, subject)
        elif change == "group created":
            self._check_plan_was_stored_first(ray, subject)
        elif change == "group placed":
            self._check_trainer_is_in_one_rack(ray)
        elif change == "group removed":
            assert subject.name.startswith("rlplacement/"), f"another user's group {subject.name} was removed"
            self._check_ready_was_cleared_first(ray, subject)
        elif subject.startswith("placement/"):
            self._check_publication(ray, ray.published(subject.removeprefix("placement/")))

    def _check_trainer_is_in_one_rack(self, ray):
        for group in ray.live_groups():
            if "/train-0/" in group.name and self._trainer_needs_one_rack:
                # A node's name starts with the rack that it really stands in.
                racks = {ray.nodes[node].machine.split("-")[0] for node in group.nodes if node}
                assert len(racks) <= 1 or not self._sim.is_ready("job"), f"Ready with the trainer in {racks}"

    def _check_groups_were_removed(self, ray, placement):
        metadata = placement["metadata"]
        if left := [group.name for group in ray.live_groups() if metadata["uid"] in group.name]:
            deleted = datetime.fromisoformat(metadata["deletionTimestamp"]).timestamp()
            overdue = self._sim.clock.wall_time() >= deleted + self._sim.settings.release_timeout_seconds
            assert overdue, f"{metadata['name']} is gone, and Ray still holds {left}"

    def _check_drivers_were_told_first(self, ray, placement):
        ready, name = condition_of(placement.get("status", {}), "Ready"), placement["metadata"]["name"]
        if (
            ready.get("status") == "True"
            and ready["observedGeneration"] == placement["metadata"]["generation"]
        ):
            published = ray.published(name) or {}
            told = (published.get("uid"), published.get("generation"))
            assert told == (placement["metadata"]["uid"], ready["observedGeneration"]), (
                f"{name} is Ready too soon"
            )

    def _check_slot_has_one_pod(self, ray, added):
        if slot := added.labels.get("slot-id"):
            pods = {node.pod for node in ray.live_nodes() if node.labels.get("slot-id") == slot}
            assert len(pods) == 1, f"the Ray nodes of {pods} share slot {slot}"

    def _check_plan_was_stored_first(self, ray, group):
        for placement in self._sim.items("rlplacements"):
            name, uid = placement["metadata"]["name"], placement["metadata"]["uid"]
            if uid in group.name:
                stored = self._sim.get("rlplans", name)
                assert stored, f"{group.name} was created with no plan stored"
                running = int(ray.kv["rlplacement", f"sequence/{uid}"])
                assert decode_record(stored["spec"]).sequence >= running, f"order {running} was not stored"

    def _check_ready_was_cleared_first(self, ray, group):
        for published in filter(None, map(ray.published, ("job", "guest"))):
            in_use = published["ready"] and group.id in published["groups"].values()
            assert not in_use, f"{group.name} was removed while drivers were told to use it"

    def _check_publication(self, ray, published):
        key = ray.session, published["uid"]
        assert published["sequence"] >= self._sequences.get(key, 0), "an older order replaced a newer one"
        self._sequences[key] = published["sequence"]
        states = {ray.groups[group].state for group in published["groups"].values()}
        assert not (published["ready"] and states & {"PENDING", "REMOVED"}), f"ready with groups {states}"
