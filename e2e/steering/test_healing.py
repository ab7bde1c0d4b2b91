"""A running job heals by itself: the same groups, the same ranks, and no help from a driver."""

import pytest

from e2e import faults, kube, kuberay, placements
from e2e.cluster.layout import RACK_OF
from e2e.steering.clusters import bound_slots, events
from rlplacement.api import names

pytestmark = pytest.mark.long

ASKS = {names.STEER: "job", names.NODE_RANK_VARIABLE: "RLINF_NODE_RANK"}


@pytest.fixture(scope="module")
def ray(operator, module_namespace):
    """Train on one KubeRay replica of two hosts and rollout on two single pods; the third rack is free."""
    pair = kuberay.worker_group("pair", hosts=2, annotations=ASKS)
    single = kuberay.worker_group("single", replicas=2, annotations=ASKS)
    cluster = kuberay.ray_cluster("ray", pair, single)
    cluster["spec"]["headGroupSpec"]["template"]["metadata"] = {"annotations": ASKS}
    components = []
    for name, group in zip(("train", "rollout"), cluster["spec"]["workerGroupSpecs"], strict=True):
        group["resources"] = {name: "1"}
        component = placements.component(name, workers=2, topology={"required": "rack"})
        component["resources"]["custom"] = {name: 1}
        components.append(component)
    job = placements.placement("job", "ray", *components, repair={"gracePeriodSeconds": 900})
    kube.apply(job, cluster, namespace=module_namespace)
    placements.wait_for("job", module_namespace, timeout=480)
    found = placements.Ray("ray", module_namespace)
    found.start_actors("job")
    return found


def labels(ray):
    return [row["labels"] for row in ray.rows("nodes") if row["state"] == "ALIVE"]


def state(ray):
    """What healing must leave as it is."""
    found = placements.wait_for("job", ray.namespace, timeout=480)
    return {
        "revision": found["status"]["plan"]["revision"],
        "groups": {key: (group["id"], group["state"]) for key, group in ray.groups(found).items()},
        "node ranks": sorted((each["node-rank"], each.get("slot-id")) for each in labels(ray)),
    }


def heal(ray, before, component):
    """Waits until the component's actors run on new Ray nodes, and checks that no other was touched."""
    lost = {name for name in before if name.startswith(f"{component}/")}

    def restarted():
        now = ray.actors("job")
        return now if all(name in now and now[name][0] != before[name][0] for name in lost) else None

    after = kube.wait_until(restarted, f"the actors of {component} to come back", timeout=480)
    assert len(lost) == 2
    assert {name: after[name] for name in before.keys() - lost} == {
        name: before[name] for name in before.keys() - lost
    }


def nodes_of(ray, group):
    return sorted(
        node for slot, (node, _) in bound_slots("ray", ray.namespace, 4).items() if slot.startswith(group)
    )


def test_node_ranks_follow_the_topology_and_reach_ray_and_the_environment(ray):
    ranked = sorted(labels(ray), key=lambda each: int(each["node-rank"]))
    assert [each["node-rank"] for each in ranked] == ["0", "1", "2", "3", "4"]
    assert [each["host-id"] for each in ranked] == ["system", *sorted(nodes_of(ray, ""))]
    rank_on = {each["host-id"]: each["node-rank"] for each in ranked}
    for pod in kuberay.pods("ray", ray.namespace):
        command = ["exec", pod["metadata"]["name"], "--", "printenv", "RLINF_NODE_RANK"]
        assert kube.kubectl(*command, namespace=ray.namespace).strip() == rank_on[pod["spec"]["nodeName"]]


def test_a_replica_that_kuberay_deletes_for_one_pod_comes_back_in_place(ray):
    before, actors, nodes = state(ray), ray.actors("job"), nodes_of(ray, "pair")
    ray.delete_pod_on(nodes[0])
    heal(ray, actors, "train")
    assert (state(ray), nodes_of(ray, "pair")) == (before, nodes)


def test_a_replica_moves_whole_when_a_node_of_its_rack_is_killed(ray):
    before, actors, nodes = state(ray), ray.actors("job"), nodes_of(ray, "single")
    (free,) = set(RACK_OF.values()) - {RACK_OF[node] for node in nodes_of(ray, "")}
    with faults.nodes_down(nodes[0]):
        heal(ray, actors, "rollout")
        assert state(ray) == before
        assert [RACK_OF[node] for node in nodes_of(ray, "single")] == [free, free]
    assert [len(events(ray.namespace, reason)) for reason in ("ReplacingPod", "MovingPods")] == [1, 1]
