"""A placement with live actors on one RayCluster: six workers, one on each GPU node."""

import pytest

from e2e import faults, install, kube, kuberay
from e2e.cluster.layout import RACK_KEY, RACK_OF
from e2e.placements import Ray, component, events, fetch, message, placement, reserved, wait_for

TRAIN = component("train", workers=2, topology={"required": "rack"})
ROLLOUT = component("rollout", replicas=2)


@pytest.fixture(scope="module")
def cluster_of_six(operator, module_namespace):
    kube.apply(kuberay.ray_cluster("ray", kuberay.worker_group(replicas=6)), namespace=module_namespace)
    return Ray("ray", module_namespace)


@pytest.fixture
def ray(cluster_of_six):
    cluster_of_six.wait_for_workers(6)
    yield cluster_of_six
    kube.kubectl("delete", "rlp", "--all", namespace=cluster_of_six.namespace)


def start(ray, name, **spec):
    """Reserve a trainer that fills a rack and two rollout replicas, and start their actors."""
    kube.apply(placement(name, "ray", TRAIN, ROLLOUT, **spec), namespace=ray.namespace)
    found = wait_for(name, ray.namespace)
    ray.start_actors(name)
    return found, ray.groups(found), ray.actors(name)


def edit(ray, name, *components):
    kube.patch("rlp", name, {"spec": {"components": list(components)}}, ray.namespace)


def ids(groups, *keys):
    return {key: groups[key]["id"] for key in keys or groups}


def rollout_actors(actors):
    return {name: process for name, process in actors.items() if name.startswith("rollout")}


def leader():
    holder = kube.get("lease", "rlplacement-controller", install.NAMESPACE)["spec"]["holderIdentity"]
    return next(
        (p for p in install.operator_pods("controller") if holder.startswith(p["metadata"]["name"])), None
    )


def test_groups_are_reserved_as_planned_and_freed_on_delete(ray):
    with reserved(placement("job", "ray", TRAIN, ROLLOUT), ray.namespace) as found:
        groups = ray.groups(found)
        assert {key: group["state"] for key, group in groups.items()} == dict.fromkeys(
            ["train-0", "rollout-0", "rollout-1"], "CREATED"
        )
        assert len({RACK_OF[host] for host in groups["train-0"]["hosts"]}) == 1
        assert len({RACK_OF[host] for group in groups.values() for host in group["hosts"]}) == 2
        assert found["status"]["plan"]["domains"]["rack"] == 2
        assert kube.condition(found, "Degraded")["status"] == "False"
        kube.wait_until(lambda: ("Reserved", message(found)) in events("job", ray.namespace), "the Event")
        metrics = fetch(f"http://{leader()['status']['podIP']}:8080/metrics")
        assert "rlplacement_leader 1.0" in metrics
        assert "rlplacement_plans_total 0.0" not in metrics
        assert 'rlplacement_placements{reason="Reserved"}' in metrics
    assert ray.all_groups() == []
    kube.wait_until(lambda: not ray.our_jobs(), "our jobs to be deleted")
    kube.wait_until(lambda: not kube.get("rlplan", "job", ray.namespace), "the stored plan to go")


def test_a_pod_that_returns_heals_its_group_and_nothing_is_rebuilt(ray):
    found, groups, actors = start(ray, "heal", repair={"replan": False, "gracePeriodSeconds": 0})
    lost = groups["train-0"]["hosts"][1]
    ray.remember("heal")
    with faults.cordoned(lost):
        ray.delete_pod_on(lost)
        broken = wait_for("heal", ray.namespace, "Repairing")
        assert message(broken, "Degraded") == f"train replica 0 ranks 1 (group train-0: lost {lost})"
        assert "spec.repair.replan is false" in message(broken)
        refusal = ray.drive("""
            import time
            while True:
                try:
                    rlplacement.connect("heal", timeout=1)
                except rlplacement.NotReady as error:
                    if "replan is false" in error.message:
                        print(json.dumps([error.reason]))
                        break
                time.sleep(1)
        """)
        assert refusal == ["Repairing"]
    healed = wait_for("heal", ray.namespace)
    assert ray.groups(found) == groups
    assert healed["status"]["plan"]["revision"] == 1
    after = kube.wait_until(lambda: len(now := ray.actors("heal")) == 4 and now, "the actor to restart")
    assert [name for name in actors if after[name] != actors[name]] == ["train/0/1"]
    assert ray.change_since("heal") == {"healed": [["train", 1, lost]]}


@pytest.mark.long
def test_a_lost_rack_is_replanned_and_other_actors_keep_their_processes(ray):
    found, groups, actors = start(ray, "rack", repair={"gracePeriodSeconds": 10})
    ray.remember("rack")
    with faults.nodes_down(*groups["train-0"]["hosts"]):
        wait_for("rack", ray.namespace, "Repairing")
        repaired = wait_for("rack", ray.namespace)
        after = ray.groups(found)
        assert ids(after, "rollout-0", "rollout-1") == ids(groups, "rollout-0", "rollout-1")
        assert after["train-0"]["state"] == "CREATED"
        (rack,) = {RACK_OF[host] for host in after["train-0"]["hosts"]}
        assert rack != RACK_OF[groups["train-0"]["hosts"][0]]
        assert repaired["status"]["plan"]["revision"] == 2
        assert kube.condition(repaired, "Degraded")["status"] == "False"
        assert rollout_actors(ray.actors("rack")) == rollout_actors(actors)
        rebuilt = [["train", rank, host] for rank, host in enumerate(after["train-0"]["hosts"])]
        assert ray.change_since("rack") == {"rebuilt": rebuilt}


@pytest.mark.long
def test_blips_failover_and_a_deleted_stored_plan_change_nothing(ray):
    found, groups, actors = start(ray, "calm", repair={"gracePeriodSeconds": 0})
    node = groups["train-0"]["hosts"][0]
    not_ready = {"status": {"conditions": [{"type": "Ready", "status": "False", "reason": "Blip"}]}}
    kube.patch("node", node, not_ready, subresource="status")
    kube.wait_until(lambda: kube.is_true(kube.get("node", node), "Ready"), "the kubelet to report")

    old = leader()["metadata"]["name"]
    kube.delete("pod", old, install.NAMESPACE, wait=False)
    kube.wait_until(lambda: (now := leader()) and now["metadata"]["name"] != old, "the standby to lead")
    assert [reason for reason, _ in events("calm", ray.namespace)].count("Reserved") == 1
    assert kube.get("rlp", "calm", ray.namespace)["status"] == found["status"]

    kube.delete("rlplan", "calm", ray.namespace)
    kube.wait_until(lambda: kube.get("rlplan", "calm", ray.namespace), "the plan to be stored again")
    assert wait_for("calm", ray.namespace)["status"]["plan"] == found["status"]["plan"]
    assert ray.groups(found) == groups
    assert ray.actors("calm") == actors
    install.wait_for_rollout("controller")


@pytest.mark.long
def test_ready_is_withdrawn_when_a_required_constraint_stops_holding(ray):
    with reserved(placement("moved", "ray", TRAIN), ray.namespace) as found:
        groups = ray.groups(found)
        with faults.node_labels(groups["train-0"]["hosts"][:1], {RACK_KEY: "elsewhere"}):
            assert "train-0" in message(wait_for("moved", ray.namespace, "Repairing"), "Degraded")
        wait_for("moved", ray.namespace)
        assert ray.groups(found) == groups


@pytest.mark.long
def test_a_rack_label_that_vanishes_rebuilds_nothing_though_a_later_key_answers(ray):
    found, groups, actors = start(ray, "unlabelled", repair={"gracePeriodSeconds": 0})
    vanished = {RACK_KEY: None, "cloud.google.com/gce-topology-subblock": "elsewhere"}
    with faults.node_labels(groups["train-0"]["hosts"][:1], vanished):
        # Only a pass that has seen the node's change can report on an edit that came after it.
        kube.patch("rlp", "unlabelled", {"spec": {"repair": {"gracePeriodSeconds": 1}}}, ray.namespace)
        found = wait_for("unlabelled", ray.namespace)
        assert ray.groups(found) == groups
        assert ray.actors("unlabelled") == actors


@pytest.mark.long
def test_edits_keep_the_other_replicas_and_one_that_does_not_fit_changes_nothing(ray):
    found, groups, actors = start(ray, "edit")
    edit(ray, "edit", TRAIN, {**ROLLOUT, "replicas": 4})
    wait_for("edit", ray.namespace)
    grown = ray.groups(found)
    assert len(grown) == 5
    assert ids(grown, *groups) == ids(groups)

    edit(ray, "edit", TRAIN, {**ROLLOUT, "replicas": 5})
    refused = wait_for("edit", ray.namespace, "DoesNotFit")
    assert "the plan of generation 2 stays in force" in message(refused)
    assert refused["status"]["plan"]["generation"] == 2
    seen = ray.drive("""
            try:
                rlplacement.connect("edit", min_generation=3, timeout=120, fail_fast=True)
            except rlplacement.Refused as error:
                print(json.dumps([rlplacement.connect("edit").generation, error.message]))
    """)
    assert seen == [2, message(refused)]
    assert ("DoesNotFit", message(refused)) in events("edit", ray.namespace)
    assert ray.groups(found) == grown
    assert ray.actors("edit") == actors

    edit(ray, "edit", TRAIN, {**ROLLOUT, "replicas": 1})
    wait_for("edit", ray.namespace)
    assert ids(ray.groups(found)) == ids(groups, "train-0", "rollout-0")
    assert ray.actors("edit").items() >= {name: actors[name] for name in ("train/0/0", "rollout/0/0")}.items()


@pytest.mark.long
def test_placements_take_turns_and_leave_alone_what_is_not_theirs(ray):
    ray.drive("""
            @ray.remote(num_gpus=0.5, num_cpus=0)
            class Squatter:
                def ping(self): pass
            group = ray.util.placement_group(
                [{"GPU": 4}], name="theirs", lifetime="detached", bundle_label_selector=[{"host-id": "gpu-1"}]
            )
            pin = {"host-id": "gpu-2"}
            actor = Squatter.options(name="theirs/actor", lifetime="detached", label_selector=pin)
            assert group.wait(120)
            ray.get(actor.remote().ping.remote())
    """)
    squatter = ray.actors("theirs")
    three_hosts = component("rollout", replicas=3)
    kube.apply(
        *(placement(name, "ray", three_hosts) for name in ("first", "second")), namespace=ray.namespace
    )
    first, second = wait_for("first", ray.namespace), wait_for("second", ray.namespace, "DoesNotFit")
    assert not {"gpu-1", "gpu-2"} & {host for group in ray.groups(first).values() for host in group["hosts"]}
    assert ray.groups(second) == {}
    assert ray.actors("theirs") == squatter
    assert [group["state"] for group in ray.all_groups() if group["name"] == "theirs"] == ["CREATED"]

    ray.drive("""
            ray.kill(ray.get_actor("theirs/actor"))
            ray.util.remove_placement_group(ray.util.get_placement_group("theirs"))
    """)
    wait_for("second", ray.namespace)
    groups = [*ray.groups(first).values(), *ray.groups(second).values()]
    assert sorted(host for group in groups for host in group["hosts"]) == sorted(RACK_OF)
