"""The webhook fails open, so pods that are created while it is down have no gate and get no slot."""

import pytest

from tests.simulation.elastic.jobs import cordon, hosts_in_use, job, leave, start
from tests.simulation.manifests import nodes, ray_cluster, sized, workers


def start_with_the_webhook_down(simulate, group, **fields):
    sim = simulate(nodes(8))
    sim.webhook.up = False
    sim.apply(ray_cluster(group), job(2, **fields)).wait_for(timeout=30)
    sim.webhook.up, cluster = True, sim.cluster()
    assert cluster.nodes_of() == {}
    return sim, cluster


def assert_has_only_the_pods_it_uses(sim, count):
    cluster = sim.run(60).cluster()
    assert sim.is_ready()
    assert len(cluster.pods()) == len(hosts_in_use(cluster)) == count


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_sized_job_starts_on_the_pods_that_it_asked_for_and_keeps_them(simulate, hosts):
    sim, cluster = start_with_the_webhook_down(simulate, sized(hosts=hosts))
    assert_has_only_the_pods_it_uses(sim, 4)
    assert cluster.deleted_slots() == []


@pytest.mark.parametrize("change", ["scale", "lose a pod"])
def test_pods_that_escape_the_gate_do_not_make_sizing_ask_for_ever_more(simulate, change):
    sim, cluster, before = start(simulate, (12,), sized(), job(2))
    sim.webhook.up, wanted = False, 5 if change == "scale" else 4
    if change == "scale":
        sim.scale(3)
    else:
        cluster.delete_pod(cluster.pod_on(before["rollout-0"]["hosts"][0]))
    assert max(len(sim.run(1).cluster().pods()) for _ in range(150)) == wanted
    assert_has_only_the_pods_it_uses(sim, wanted)
    assert cluster.groups()["train-0"] == before["train-0"]


def test_another_pod_is_asked_for_once_one_has_escaped_to_the_wrong_rack(simulate):
    sim, cluster, before = start(simulate, (4,), sized(), job(2))
    sim.apply(*nodes(0, 1))
    sim.webhook.up = False
    cluster.delete_pod(cluster.pod_on(node := before["train-0"]["hosts"][0]))
    sim.occupy(node)
    sim.run_until(lambda: any(pod["spec"].get("nodeName") == "r1-h0" for pod in cluster.pods()))
    sim.webhook.up = True
    sim.vacate()
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=330)
    assert_has_only_the_pods_it_uses(sim, 4)
    assert cluster.groups() == before


def test_a_sized_job_grows_although_none_of_its_pods_has_a_slot(simulate):
    sim, _ = start_with_the_webhook_down(simulate, sized())
    sim.scale(3)
    sim.wait_for_replicas(3, timeout=30)
    assert_has_only_the_pods_it_uses(sim, 5)


@pytest.mark.parametrize("group", [sized(), workers(replicas=4, steer="job")], ids=["sized", "fixed"])
@pytest.mark.parametrize("lost", ["pod", "node"])
def test_a_lost_pod_that_had_no_slot_is_replaced(simulate, group, lost):
    sim, cluster = start_with_the_webhook_down(simulate, group)
    node = cluster.groups()["rollout-0"]["hosts"][0]
    sim.fail_node(node) if lost == "node" else cluster.delete_pod(cluster.pod_on(node))
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=150)
    assert_has_only_the_pods_it_uses(sim, 4)


def test_a_sized_job_gets_a_new_pod_to_evacuate_one_that_has_no_slot(simulate):
    sim, cluster = start_with_the_webhook_down(simulate, sized(), repair={"evacuate": True})
    cordon(sim, node := cluster.groups()["train-0"]["hosts"][0])
    leave(sim, cluster, node)
    assert_has_only_the_pods_it_uses(sim, 4)


def test_a_pod_with_no_slot_stays_while_ray_runs_on_although_its_node_is_not_ready(simulate):
    sim, cluster = start_with_the_webhook_down(simulate, sized())
    before = cluster.groups()
    sim.fail_node(before["rollout-0"]["hosts"][0], pods_survive=True)
    assert (sim.run(200).cluster().groups(), cluster.deleted_slots()) == (before, [])


@pytest.mark.parametrize("replan", [True, False])
@pytest.mark.parametrize("is_busy", [False, True])
def test_an_idle_pod_that_escaped_to_the_wrong_rack_is_replaced(simulate, replan, is_busy):
    sim, cluster, before = start(
        simulate, (4,), workers(replicas=4, steer="job"), job(2, repair={"replan": replan})
    )
    sim.apply(*nodes(0, 1))
    sim.webhook.up = False
    cluster.delete_pod(cluster.pod_on(node := before["train-0"]["hosts"][0]))
    sim.occupy(node)
    (escaped,) = sim.run_until(lambda: [each for each in cluster.ray_workers() if each.machine == "r1-h0"])
    sim.webhook.up = True
    sim.vacate()
    if is_busy:
        cluster.ray.start_actor("theirs", {"CPU": 1}, node=escaped)
        assert (sim.run(600).is_ready(), escaped.running) == (False, True)
        cluster.ray.kill_actor("theirs")
    sim.wait_for(reason="Repairing" if not (replan and is_busy) else "DoesNotFit")
    sim.wait_for(timeout=220)
    assert cluster.groups() == before
    assert "ReplacingPod" in dict(cluster.events())


def test_a_job_starts_although_all_of_its_pods_escaped_to_the_wrong_racks(simulate):
    sim = simulate(nodes(1, 1, 1, 1))
    sim.webhook.up = False
    sim.apply(ray_cluster(workers(replicas=4, steer="job")), job(2)).wait_for(reason="DoesNotFit")
    sim.webhook.up = True
    sim.apply(*nodes(0, 0, 0, 0, 2)).wait_for(timeout=220)
    assert sim.cluster().machines_of("train") == {"r4-h0", "r4-h1"}


def test_the_idle_pods_of_a_job_that_runs_stay_although_they_escaped(simulate):
    sim, cluster = start_with_the_webhook_down(simulate, workers(replicas=6, steer="job"))
    assert (sim.run(600).is_ready(), cluster.deleted_slots()) == (True, [])
