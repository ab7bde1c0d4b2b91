"""A placement is planned once, and that assignment is stored before its pods exist."""

import pytest

from rlplacement.controller import proposal
from rlplacement.steering import pod_planning
from rlplacement.steering.slots import decode_table
from tests.simulation.elastic.jobs import cordon, end_actors, hosts_in_use, job, moves, start
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, workers


@pytest.fixture
def plans(monkeypatch):
    """Gets an entry for each call of the planner: on pods, or on Ray's nodes."""
    made = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, **options: made.append(name) or real(*args, **options)
        )

    count(pod_planning, "plan_pods")
    count(proposal, "plan")
    return made


def table(cluster):
    return decode_table(cluster.slot_table()["spec"])


def with_no_pods_yet(simulate):
    sim = simulate(nodes(4, 4, 5))
    sim.kuberay.stall_after(pods=1)
    cluster = sim.apply(ray_cluster(sized()), job(2)).run(20).cluster()
    assert cluster.pods() == []
    return sim, cluster, {slot.node for slot in table(cluster).slots.values()}


@pytest.mark.parametrize("group", [sized(), workers(replicas=4, steer="job")], ids=["sized", "fixed"])
def test_a_start_takes_one_plan(simulate, plans, group):
    sim, _, _ = start(simulate, (4, 4), group, job(2))
    assert (plans, table(sim.run(5).cluster()).assignments) == (["plan_pods"], {})


def test_one_more_engine_takes_one_plan(simulate, plans):
    sim, _, _ = start(simulate, (4, 4), sized(), job(2, 1))
    plans.clear()
    sim.scale(3)
    sim.wait_for_replicas(3)
    assert plans == ["plan_pods"]


def test_the_next_leader_starts_the_job_on_the_stored_nodes(simulate):
    sim, cluster, assigned = with_no_pods_yet(simulate)
    sim.controller.kill()
    sim.start_controller()
    sim.kuberay.resume()
    sim.wait_for()
    assert (len(assigned), hosts_in_use(cluster)) == (4, assigned)


def test_other_clusters_keep_off_the_nodes_of_pods_that_do_not_exist_yet(simulate):
    sim, _, assigned = with_no_pods_yet(simulate)
    sim.apply(ray_cluster(sized()), job(2), namespace="other").run(20)
    theirs = {slot.node for slot in table(sim.cluster(namespace="other")).slots.values()}
    assert (len(theirs), theirs & assigned) == (4, set())


@pytest.mark.parametrize("change", ["taken", "cordoned", "deleted"])
def test_a_node_that_is_gone_when_the_pods_come_has_the_job_planned_again(simulate, change):
    sim, cluster, assigned = with_no_pods_yet(simulate)
    node = min(assigned)
    if change == "taken":
        sim.occupy(node)
    elif change == "cordoned":
        sim.patch("nodes", node, {"spec": {"unschedulable": True}})
    else:
        sim.delete("nodes", node)
    sim.run(1).kuberay.resume()
    sim.wait_for(timeout=40)
    assert (len(cluster.racks()), node in hosts_in_use(cluster), sim.deleted_pods) == (1, False, [])


@pytest.mark.parametrize("guest_is_sized", [False, True])
def test_healing_waits_for_no_other_placements_plan(simulate, guest_is_sized):
    sim = simulate(nodes(6))
    groups = [sized(), *([sized("guests", by="guest")] if guest_is_sized else [])]
    cluster = sim.apply(ray_cluster(*groups), job(1)).cluster()
    sim.wait_for()
    sim.planning_seconds["default", "guest"] = 500
    sim.apply(placement(component("env"), name="guest")).run(20)
    cluster.delete_pod(cluster.pods()[0])
    sim.wait_for(reason="Repairing", timeout=30)
    sim.wait_for(timeout=30)
    assert not sim.is_ready("guest")


def test_a_repair_goes_ahead_of_another_placements_plan_which_is_then_made_again(simulate):
    spec = job(1, repair={"gracePeriodSeconds": 0})
    sim, cluster, before = start(simulate, (5,), workers(replicas=5), spec)
    sim.planning_seconds["default", "guest"] = 100
    sim.apply(placement(component("rollout", gpu=4), name="guest")).run(20)
    sim.fail_node(node := before["train-0"]["hosts"][0])
    sim.run_until(lambda: sim.is_ready() and not hosts_in_use(cluster) & {node, None}, timeout=50)
    sim.wait_for("guest", timeout=300)
    assert not [message for _, message in sim.events("RLPlacement", "guest") if "rolled back" in message]


@pytest.mark.parametrize("engine", ["rollout-0", "rollout-1"])
def test_a_kuberay_replica_keeps_its_slots_together_when_only_one_has_bundles_left(simulate, engine):
    sim, cluster, before = start(simulate, (6,), sized(hosts=2), job(2, 1, repair={"evacuate": True}))
    slots = set(cluster.nodes_of())
    cluster.delete_pod(cluster.pod_on(before[engine]["hosts"][0]))
    sim.run(90).wait_for_replicas(2)
    replicas = {slot.rpartition("-")[0] for slot in cluster.nodes_of()}
    assert (len(cluster.nodes_of()), len(replicas)) == (len(slots), 2)


@pytest.mark.parametrize("group", [sized(), workers(replicas=4, steer="job")], ids=["sized", "fixed"])
def test_a_refusal_names_those_who_hold_the_gpus_only_within_its_namespace(simulate, group):
    sim = simulate(nodes(5))
    sim.occupy("r0-h0", "r0-h1")
    sim.apply(ray_cluster(workers(), name="neighbour")).run(10)
    message = sim.apply(ray_cluster(group), job(2)).wait_for(reason="DoesNotFit")
    assert " and RayCluster default/neighbour holds 4 GPUs" in message
    assert ("; work in other namespaces holds 8 GPUs" in message, "others/" in message) == (True, False)


@pytest.mark.parametrize("cause", ["a drain", "a scale", "a lost node"])
def test_no_group_goes_onto_a_pod_that_kuberay_has_been_told_to_delete(simulate, cause):
    sim, cluster, _ = start(simulate, (7,), sized(), job(3, 1, repair={"evacuate": True}))
    sim.kuberay.stall_after(0)
    sim.scale(2)
    end_actors(cluster, "rollout-2")
    sim.wait_for_replicas(2)
    (group,) = sim.run(20).get("rayclusters", "ray")["spec"]["workerGroupSpecs"]
    (name,) = group["scaleStrategy"]["workersToDelete"]
    leaving, trainer = sim.get("pods", name)["spec"]["nodeName"], min(cluster.machines_of("train"))
    if cause == "a scale":
        sim.scale(3)
    elif cause == "a drain":
        cordon(sim, trainer)
    else:
        sim.fail_node(trainer)
    for _ in range(80):
        end_actors(cluster, *(key for key, due in moves(cluster).items() if due))
        assert leaving not in hosts_in_use(sim.run(2).cluster())
    sim.kuberay.resume()
    sim.wait_for_replicas(3 if cause == "a scale" else 2)


def test_no_group_goes_onto_a_pod_that_is_named_for_deletion_while_the_plan_is_made(simulate):
    sim, cluster, _ = start(simulate, (6,), workers(replicas=6), job(2))
    sim.kuberay.stall_after(0)
    sim.planning_seconds["default"] = 20
    sim.scale(3)
    sim.run(10)
    leaving, staying = sorted({each.machine for each in cluster.ray_workers()} - hosts_in_use(cluster))
    strategy = {"workersToDelete": [cluster.pod_on(leaving)["metadata"]["name"]]}
    path = "/spec/workerGroupSpecs/0/scaleStrategy"
    sim.patch("rayclusters", "ray", [{"op": "add", "path": path, "value": strategy}])
    sim.wait_for_replicas(3, timeout=300)
    assert hosts_in_use(cluster) & {leaving, staying} == {staying}
