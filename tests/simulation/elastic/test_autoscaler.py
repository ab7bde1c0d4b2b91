"""What Ray's autoscaler finds, where it would otherwise add or delete pods. `e2e/` runs the real one."""

import pytest

from rlplacement.api.names import KUBERAY_REPLICA_NAME
from tests.simulation.elastic.jobs import job
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, workers


def autoscaled(group):
    cluster = ray_cluster(group)
    cluster["spec"]["enableInTreeAutoscaling"] = True
    return cluster


def size_of(sim):
    (group,) = sim.get("rayclusters", "ray")["spec"]["workerGroupSpecs"]
    return group["replicas"], group["minReplicas"]


def idle_machines(cluster):
    """Ray's autoscaler ends the hosts that have no bundle."""
    busy = {node for group in cluster.ray.live_groups() for node in group.nodes}
    return {node.machine for node in cluster.ray_workers() if node.id not in busy}


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize("floor", [0, 1])
def test_min_replicas_is_raised_only_over_pods_that_exist(simulate, floor, new_leader):
    sim = simulate(nodes(2, 2, 2))
    sim.kuberay.stall_after(3)
    sim.apply(autoscaled(sized() | {"replicas": floor, "minReplicas": floor}), job(4))
    assert size_of(sim.run(60)) == (6, 2)
    if new_leader:
        sim.controller.kill()
        sim.start_controller()
    sim.kuberay.resume()
    sim.wait_for()
    assert size_of(sim) == (6, 6)

    # The owner's own minimum has not been mistaken for one of the steps on the way.
    sim.apply(placement(component("rollout", gpu=4))).run_until(lambda: size_of(sim) == (1, 1))


@pytest.mark.parametrize("steer", [None, "job"])
def test_no_host_of_a_replica_in_use_is_idle(simulate, steer):
    sim = simulate(nodes(2, 2))
    sim.apply(
        autoscaled(workers(replicas=2, hosts=2, steer=steer)), placement(component("a", gpu=4))
    ).wait_for()
    cluster = sim.cluster()

    def unused_replica():
        (used,) = cluster.machines_of("a")
        replica = {
            pod["spec"].get("nodeName"): pod["metadata"]["labels"][KUBERAY_REPLICA_NAME]
            for pod in cluster.pods()
        }
        return {node for node, name in replica.items() if name != replica[used]}

    assert idle_machines(cluster) == unused_replica()
    assert len(unused_replica()) == 2

    (used,) = cluster.machines_of("a")
    cluster.delete_pod(cluster.pod_on(used))
    sim.wait_for(reason="Repairing")
    sim.run(200).wait_for()
    assert idle_machines(cluster) == unused_replica()
    assert [group.state for group in cluster.ray.live_groups()] == ["CREATED"] * 2

    sim.delete("rlplacements", "job")
    sim.run_until(lambda: not cluster.ray.live_groups())


def test_a_running_job_gets_its_placeholder_with_no_word_to_its_drivers(simulate):
    sim = simulate(nodes(2)).apply(ray_cluster(workers(hosts=2)), placement(component("a", gpu=4)))
    sim.wait_for()
    cluster, ready = sim.cluster(), []
    assert len(idle_machines(cluster)) == 1
    cluster.ray.watchers.append(lambda *_: ready.append(cluster.ray.published("job")["ready"]))

    sim.apply(autoscaled(workers(hosts=2))).run_until(lambda: not idle_machines(cluster))
    sim.apply(ray_cluster(workers(hosts=2))).run_until(lambda: idle_machines(cluster))
    assert set(ready) == {True}


def test_a_cluster_that_was_suspended_for_being_idle_is_waited_for(simulate):
    sim = simulate(nodes(2)).apply(autoscaled(workers()), placement(component("a", gpu=4)))
    sim.wait_for()
    sim.patch("rayclusters", "ray", {"spec": {"idleSuspend": True}})
    assert sim.wait_for(reason="WaitingForCluster") == "RayCluster ray is suspended"
