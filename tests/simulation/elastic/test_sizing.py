import pytest

from tests.simulation.elastic.jobs import SPARES, TRAIN, engines, hosts_in_use, job, spares, summary
from tests.simulation.manifests import (
    component,
    node,
    nodes,
    placement,
    pod_spec,
    ray_cluster,
    sized,
    workers,
)

AUTOSCALING = {"enableInTreeAutoscaling": True}


def group_of(sim, index=0):
    return sim.get("rayclusters", "ray")["spec"]["workerGroupSpecs"][index]


def with_spec(cluster, fields):
    return cluster | {"spec": cluster["spec"] | fields}


def pod_names(cluster):
    return {pod["metadata"]["name"] for pod in cluster.pods()}


def wait_for_pods(sim, count):
    sim.run_until(lambda: len(sim.cluster().pods()) == count, timeout=120)


def at_rest(sim):
    since = sim.run(30).now
    return [call for call in sim.run(60).network.calls(since, write=True) if "leases" not in call.path] == []


@pytest.mark.parametrize("fields", [{}, AUTOSCALING])
@pytest.mark.parametrize(("hosts", "indexing"), [(1, True), (1, False), (2, True), (2, False)])
def test_a_job_starts_from_no_pods_and_scales_with_no_trainer_disturbed(simulate, hosts, indexing, fields):
    sim = simulate(nodes(2, 2, 2, 2, 1), indexing=indexing)
    sim.apply(with_spec(ray_cluster(sized(hosts=hosts)), fields), job(1, hosts=hosts)).wait_for()
    cluster = sim.cluster()
    cluster.start_actors()
    before, actors = pod_names(cluster), cluster.actors()
    assert (len(before), summary(sim, "Sized")) == (2 + hosts, ("True", "Sized"))
    assert not [reason for reason, _ in sim.events("RLPlacement", "job") if reason == "DoesNotFit"]

    sim.scale(3)
    sim.wait_for_replicas(3)
    assert len(cluster.pods()) == 2 + 3 * hosts
    sim.scale(1)
    sim.wait_for_replicas(1)
    wait_for_pods(sim, 2 + hosts)
    assert at_rest(sim)
    assert (pod_names(cluster), cluster.actors()) == (before, actors)
    assert group_of(sim)["minReplicas"] == ((2 + hosts) // hosts if fields else 0)


def test_a_star_stands_for_the_only_placement_and_sized_by_is_enough_to_steer(simulate):
    group = workers(replicas=0, annotations={"rlplacement.io/sized-by": "*"})
    sim = simulate(nodes(1, 2, 1))
    sim.apply(ray_cluster(group), placement(TRAIN)).wait_for()
    assert sim.cluster().racks() == {"r1"}


def test_a_star_with_two_placements_says_so(simulate):
    sim = simulate(nodes(2))
    sim.apply(ray_cluster(workers(replicas=2, steer="*")), placement(TRAIN), placement(TRAIN, name="other"))
    assert "this cluster has 2 RLPlacements" in sim.run(10).cluster().why_gated()[1]


def test_scaling_to_zero_and_back(simulate):
    sim = simulate(nodes(2, 2))
    sim.apply(ray_cluster(sized()), job(2)).wait_for()
    sim.scale(0)
    sim.wait_for_replicas(0)
    wait_for_pods(sim, 2)
    sim.scale(1)
    sim.wait_for_replicas(1)
    assert engines(sim.cluster()) == [0]


def test_groups_of_unlike_shapes_each_get_what_they_need(simulate):
    cpu_nodes = [node(f"cpu-{index}", 0, rack="r9") for index in range(3)]
    sim = simulate([*nodes(2, 2, 2), *cpu_nodes])
    small = sized("small", spec=pod_spec(2)) | {"rayStartParams": {"resources": """'{"engine": 2}'"""}}
    cluster = ray_cluster(sized("large"), small, sized("cpu", spec=pod_spec(0, cpu=16)))
    train = component("train", workers=2, gpu=4, topology={"required": "rack"})
    rollout = component("rollout", replicas=3, gpu=2, custom={"engine": 1})
    sim.apply(cluster, placement(train, rollout, component("env", replicas=4, cpu=12))).wait_for()
    assert at_rest(sim)
    assert [group_of(sim, index)["replicas"] for index in range(3)] == [2, 3, 4]


def test_a_job_starts_at_its_minimum_and_takes_more_as_room_appears(simulate):
    sim = simulate(nodes(3, 3))
    sim.occupy("r1-h0", "r1-h1", "r1-h2")
    sim.apply(ray_cluster(sized()), job(4, 1)).wait_for_replicas(1)
    sim.run(30)
    # A RayJob's driver would not start while a pod is gated.
    assert len(sim.cluster().pods()) == 3
    assert (summary(sim, "Degraded"), summary(sim, "Sized")) == (
        ("True", "ReplicasMissing"),
        ("False", "DoesNotFit"),
    )
    before = sim.cluster().groups()
    sim.vacate()
    sim.wait_for_replicas(4)
    assert before.items() <= sim.cluster().groups().items()
    assert summary(sim, "Degraded") == ("False", "Healthy")


def test_a_job_that_does_not_fit_gets_no_pod_until_it_does(simulate):
    sim = simulate(nodes(2, 2))
    sim.occupy("r0-h0")
    message = sim.apply(ray_cluster(sized()), job(2)).wait_for(reason="DoesNotFit")
    assert ("16 GPUs" in message, sim.cluster().pods()) == (True, [])
    sim.vacate()
    sim.wait_for()


@pytest.mark.parametrize(("least", "ready"), [(1, True), (None, False)])
def test_max_replicas_is_never_passed(simulate, least, ready):
    sim = simulate(nodes(4, 4))
    sim.apply(ray_cluster(sized(most=4)), job(4, least)).run(90)
    assert (sim.is_ready(), group_of(sim)["replicas"]) == (ready, 4 if ready else 0)
    assert "gpu has maxReplicas 4" in sim.condition(kind="Sized")["message"]


@pytest.mark.parametrize("holder", ["an actor with no resources", "a group", "unknown"])
def test_a_pod_stays_while_somebody_else_uses_it(simulate, holder):
    sim = simulate(nodes(2, 2))
    sim.apply(ray_cluster(sized()), job(2)).wait_for()
    cluster = sim.cluster()
    (machine,) = set(cluster.groups()["rollout-1"]["hosts"])
    (host,) = (each for each in cluster.ray_workers() if each.machine == machine)
    if holder == "a group":
        group = cluster.ray.create_group([{"CPU": 1}], selectors=[{"ray.io/node-id": host.id}])
    elif holder == "unknown":
        outage = sim.network.disturb("nonsense", target="dashboard", path="/actors")
    else:
        cluster.ray.start_actor("theirs", {}, node=host)
    sim.scale(1)
    assert len(sim.run(120).cluster().pods()) == 4
    cluster.ray.remove_group(group) if holder == "a group" else cluster.ray.kill_actor("theirs")
    if holder == "unknown":
        outage.__exit__(None, None, None)
    wait_for_pods(sim, 3)


def test_pods_that_the_owner_starts_with_are_used_or_given_back(simulate):
    sim = simulate(nodes(2, 2, 2))
    sim.apply(ray_cluster(sized() | {"replicas": 9, "minReplicas": 4}), job(1)).wait_for()
    assert at_rest(sim)
    assert [pod["status"]["phase"] for pod in sim.cluster().pods()] == ["Running"] * 4


@pytest.mark.parametrize("fields", [{}, AUTOSCALING])
def test_replicas_that_somebody_else_adds_are_left_alone(simulate, fields):
    sim = simulate(nodes(2, 2, 2))
    sim.apply(with_spec(ray_cluster(sized()), fields), job(2)).wait_for()
    sim.cluster().scale("gpu", 5)
    assert at_rest(sim)
    assert [pod["status"]["phase"] for pod in sim.cluster().pods()] == ["Running"] * 5
    sim.scale(1)
    wait_for_pods(sim, 4)
    assert at_rest(sim)
    assert group_of(sim)["replicas"] == 4


def test_a_writer_that_keeps_lowering_the_group_wins_and_is_named(simulate):
    sim = simulate(nodes(2, 2))
    sim.apply(ray_cluster(sized()), job(2)).wait_for()
    for _ in range(2):
        sim.cluster().scale("gpu", 0)
        assert (sim.run(90).is_ready(), group_of(sim)["replicas"]) == (True, 4)
    sim.cluster().scale("gpu", 0)
    assert (summary(sim.run(90), "Sized"), group_of(sim)["replicas"]) == (("False", "ChangedByOthers"), 0)
    sim.wait_for(timeout=600)


@pytest.mark.parametrize("reason", ["ManagedByKueue", "SizingDisabled", "CannotSize"])
def test_where_it_may_not_size_the_job_runs_on_the_pods_that_there_are(simulate, reason):
    sim = simulate(nodes(3, 3), sizing=reason != "SizingDisabled")
    cluster = ray_cluster(sized() | {"replicas": 3})
    if reason == "ManagedByKueue":
        cluster["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
    elif reason == "CannotSize":
        sim.network.disturb(403, method="PATCH", path="/rayclusters/")
    sim.apply(cluster, job(3, 1)).wait_for_replicas(1)
    assert summary(sim.run(60), "Sized") == ("False", reason)
    assert sim.get("rayclusters", "ray")["metadata"]["generation"] == 1


def test_a_placement_cannot_size_a_group_that_does_not_ask_for_it(simulate):
    sim = simulate(nodes(2, 2))
    sim.apply(ray_cluster(sized(by="another")), job(1)).wait_for(reason="DoesNotFit")
    assert (group_of(sim)["replicas"], sim.condition(kind="Sized")) == (0, {})


@pytest.mark.parametrize(("hosts", "indexing"), [(1, True), (2, True), (2, False)])
def test_without_sizing_an_idle_pod_takes_over_the_slot_that_kuberay_emptied(simulate, hosts, indexing):
    sim = simulate(nodes(2, 2), indexing=indexing)
    sim.apply(ray_cluster(workers(replicas=4 // hosts, hosts=hosts, steer="job")), job(2)).wait_for()
    cluster = sim.cluster()
    sim.apply(placement(TRAIN)).wait_for()
    group = cluster.groups()["train-0"]
    sim.kuberay.prefers_to_delete = {cluster.pod_on(host)["metadata"]["name"] for host in group["hosts"]}
    cluster.scale("gpu", 2 // hosts)
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=90)
    assert (cluster.groups()["train-0"], len(cluster.pods())) == (group, 2)


@pytest.mark.parametrize("lost", range(3))
def test_a_spare_of_the_larger_of_two_shapes_is_made_up_again(simulate, lost):
    groups = sized("large", spec=pod_spec(8, 24)), sized("small", spec=pod_spec(2, 6))
    sim = simulate(nodes(*[5] * 6, gpus=8)).apply(ray_cluster(*groups), job(1, repair=SPARES))
    sim.wait_for()
    assert summary(sim.run(30), "Degraded") == ("False", "Healthy")
    used = sorted(hosts_in_use(sim.cluster()))
    sim.fail_node(used[lost % len(used)])
    assert summary(sim.run(90), "Degraded") == ("False", "Healthy")
    assert len(spares(sim.cluster())) == 1
