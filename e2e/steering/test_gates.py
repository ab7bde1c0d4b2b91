"""Gates, nodes and slots, with the real KubeRay and scheduler on fake nodes. Each test has its own pool."""

import pytest
import yaml

from e2e import faults, install, kube, kuberay, placements
from e2e.cluster.layout import RACK_KEY
from e2e.steering.clusters import (
    POOL_KEY,
    annotation,
    bound_slots,
    events,
    gates,
    idle_cluster,
    idle_namespace,
    nodes_in,
    other_pod,
    pool_nodes,
    wait_for_event,
)
from e2e.steering.comparison import EXAMPLE
from rlplacement.api import names
from rlplacement.steering.slot_lifecycle import MAX_RETRIES
from tests import devices
from tests.affinity import HOSTNAME_KEY, with_affinity

WITHIN_RACK = {names.REPLICA_WITHIN: "rack"}
STEERED = {names.STEER: "job"}
# The nodes of each rack.
POOLS = {
    "whole": (3, 2, 1, 2),
    "rules": (2, 2, 2, 2, 3),
    "rivals": (2, 2),
    "short": (1, 1, 1),
    "taken": (2, 3),
    "lost": (2, 3),
    "never": (1,) * (MAX_RETRIES + 1),
    "queued": (3,),
    "restart": (2, 2),
    "claims": (2, 2, 3, 4),
    "gpus": (2, 3),
    "unjudged": (2, 3),
    "affine": (1, 3, 2),
}


@pytest.fixture(scope="module", autouse=True)
def nodes(operator):
    with faults.fake_nodes([node for pool, racks in POOLS.items() for node in pool_nodes(pool, *racks)]):
        yield


@pytest.fixture(scope="module", autouse=True)
def never_bound(nodes):
    """It takes over a minute to give up on this cluster, so it starts first."""
    with idle_namespace() as namespace:
        group = with_volume(kuberay.worker_group(annotations=WITHIN_RACK))
        kube.apply(idle_cluster("ray", "never", group), namespace=namespace)
        yield namespace


@pytest.fixture
def namespace():
    with idle_namespace() as name:
        yield name


def with_volume(group):
    """The scheduler binds none of its pods until `provide_volume`."""
    group["template"]["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    return group


def provide_volume(namespace):
    access = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Mi"}, "hostPath": {"path": "/nowhere"}, **access}
    claim = {"resources": {"requests": {"storage": "1Mi"}}, "volumeName": namespace, **access}
    metadata = {"name": namespace, **kube.owned_by(namespace)}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume})
    # If the volume controller sees the claim first, it binds it only at its next resync, up to 15 s later.
    kube.wait_until(lambda: kube.get("pv", namespace)["status"]["phase"] == "Available", "the volume")
    kube.create(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim},
        namespace=namespace,
    )


def trainer(*more):
    train = placements.component("train", workers=2, topology={"required": "rack"})
    return placements.placement("job", "ray", train, *more)


def workers(namespace, count, cluster="ray"):
    def created():
        found = kuberay.pods(cluster, namespace, "worker")
        return found if len(found) == count else None

    return kube.wait_until(created, f"{count} workers")


def scale(namespace, replicas):
    """The patch that Ray's autoscaler sends."""
    change = {"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": replicas}
    kube.patch("raycluster", "ray", [change], namespace)


def test_replicas_land_whole_in_the_tightest_rack_or_wait_whole(namespace):
    example = yaml.safe_load((EXAMPLE / "replica-within.yaml").read_text())
    kube.create(other_pod("whole-r3-h0", gpus=1), namespace=namespace)
    kube.apply(idle_cluster("ray", "whole", *example["spec"]["workerGroupSpecs"]), namespace=namespace)
    first = bound_slots("ray", namespace, 4)
    assert first == {
        "gpu-0-0": ("whole-r1-h0", 3),
        "gpu-0-1": ("whole-r1-h1", 4),
        "gpu-1-0": ("whole-r0-h0", 1),
        "gpu-1-1": ("whole-r0-h1", 2),
    }

    scale(namespace, 3)
    refusal = "a replica of gpu needs one rack with room for 2 pods; the best have room for 1, 1, 1"
    assert refusal in wait_for_event(namespace, "DoesNotFit")
    assert refusal in wait_for_event(namespace, "DoesNotFit", "Pod")
    assert sum(gates(pod) == [names.STEERING_GATE] for pod in workers(namespace, 6)) == 2
    kube.delete("pod", "other-whole-r3-h0", namespace)
    grown = bound_slots("ray", namespace, 6)
    assert grown == first | {"gpu-2-0": ("whole-r3-h0", 5), "gpu-2-1": ("whole-r3-h1", 6)}

    # KubeRay deletes the other pod of the replica too.
    before = {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in workers(namespace, 6)}
    lost, mate = (name for name, node in before.items() if node.startswith("whole-r1"))
    kube.delete("pod", lost, namespace)
    kube.wait_until(lambda: not kube.get("pod", mate, namespace), "KubeRay to delete the replica")
    assert bound_slots("ray", namespace, 6) == grown


def test_a_placement_is_planned_within_the_pods_own_rules(namespace):
    kube.kubectl("cordon", "rules-r0-h0")
    kube.kubectl("taint", "node", "rules-r1-h1", "reserved:NoSchedule")
    kube.create(other_pod("rules-r2-h0", gpus=1), namespace=namespace)
    large = kuberay.worker_group("large", hosts=2, annotations=STEERED)
    small = kuberay.worker_group("small", replicas=2, gpus=2, annotations=STEERED)
    terms = [
        {"matchExpressions": [{"key": "nvidia.com/gpu.clique", "operator": "NotIn", "values": ["rules-r3"]}]}
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    large["template"]["spec"]["affinity"] = {"nodeAffinity": required}
    kube.apply(idle_cluster("ray", "rules", large, small), namespace=namespace)
    assert "no RLPlacement named 'job'" in wait_for_event(namespace, "WaitingForPlacement")
    assert all(gates(pod) for pod in workers(namespace, 4))

    kube.apply(trainer(placements.component("rollout", replicas=2, gpu=2)), namespace=namespace)
    slots = bound_slots("ray", namespace, 4)
    assert {slots[f"large-0-{host}"][0][:-3] for host in (0, 1)} == {"rules-r4"}
    assert [rank for _, rank in sorted(slots.values())] == [1, 2, 3, 4]
    assert events(namespace, "SteeringAgain") == []
    for pod in workers(namespace, 4):
        slot = annotation(pod, names.SLOT_ANNOTATION)
        assert f"slot-id={slot},node-rank={slots[slot][1]}" in annotation(pod, names.RAY_LABELS_ANNOTATION)
    assert gates(kuberay.pods("ray", namespace, "head")[0]) == []


@pytest.mark.long
def test_clusters_that_are_steered_at_once_do_not_share_nodes(namespace):
    clusters = ("a", "b", "c")
    train = placements.component("train", workers=2, topology={"required": "rack"})
    for name in clusters:
        group = kuberay.worker_group(replicas=2, annotations={names.STEER: name})
        kube.apply(idle_cluster(name, "rivals", group), namespace=namespace)
    for name in clusters:
        workers(namespace, 2, name)
    kube.create(*(placements.placement(name, name, train) for name in clusters), namespace=namespace)

    wait_for_event(namespace, "DoesNotFit")

    def winners():
        found = [name for name in clusters if not any(map(gates, kuberay.pods(name, namespace, "worker")))]
        return found if len(found) == 2 else None

    first, second = kube.wait_until(winners, "two clusters to be released")
    racks = [{node[:-3] for node in nodes_in(bound_slots(name, namespace, 2))} for name in (first, second)]
    assert sorted(map(sorted, racks)) == [["rivals-r0"], ["rivals-r1"]]
    assert events(namespace, "SteeringAgain") == []
    kube.delete("raycluster", first, namespace)
    (third,) = set(clusters) - {first, second}
    assert {node[:-3] for node in nodes_in(bound_slots(third, namespace, 2))} == racks[0]


def test_claimed_devices_are_counted_as_the_scheduler_counts_them(namespace):
    """The tighter racks each have one node that will not do: it lacks a channel, or its channel is taken."""
    nodes = [node["metadata"]["name"] for node in pool_nodes("claims", *POOLS["claims"])]
    channels = [devices.channel_on(node) for node in nodes if node != "claims-r0-h1"]
    kube.create_for(namespace, *devices.classes(), *channels)
    holder = other_pod("claims-r1-h0")
    holder["spec"]["nodeSelector"] = {HOSTNAME_KEY: holder["spec"].pop("nodeName")}
    devices.with_claims({"template": holder}, "channel")
    kube.create(devices.channel_template(), holder, namespace=namespace)
    kube.wait_for_condition("pod", holder["metadata"]["name"], namespace, "PodScheduled")

    group = devices.with_claims(kuberay.worker_group(replicas=2, annotations=STEERED), "channel")
    # `plan` refuses a cluster whose head has no node to run on.
    job = trainer(), idle_cluster("ray", "claims", group, with_head=True)
    planned = [rank["host"] for rank in placements.run_cli("plan", *job, flags=["-n", namespace])["ranks"]]
    kube.apply(trainer(), idle_cluster("ray", "claims", group), namespace=namespace)
    assert nodes_in(bound_slots("ray", namespace, 2)) == planned == ["claims-r2-h0", "claims-r2-h1"]
    assert wait_for_event(namespace, "Steered") == "sent 2 pods to 2 nodes in 1 rack"
    assert events(namespace, "SteeringAgain") == []


def test_gpus_that_come_only_by_claim_are_planned_on(namespace):
    """One node of the tighter rack has too few."""
    gpus = {"gpus-r0-h0": 4, "gpus-r0-h1": 3, "gpus-r1-h0": 4, "gpus-r1-h1": 4, "gpus-r1-h2": 4}
    slices = [devices.devices_on(node, devices.GPU_CLASS, count) for node, count in gpus.items()]
    kube.create_for(namespace, *devices.classes(), *slices)
    group = devices.with_claims(kuberay.worker_group(replicas=2, gpus=0, annotations=STEERED), "gpus")
    template = devices.template("gpus", devices.GPU_CLASS, 4)
    kube.apply(template, trainer(), idle_cluster("ray", "gpus", group), namespace=namespace)
    assert nodes_in(bound_slots("ray", namespace, 2)) == ["gpus-r1-h0", "gpus-r1-h1"]
    assert events(namespace, "SteeringAgain") == []


@pytest.mark.long
def test_a_claim_that_steering_cannot_judge_is_left_to_the_scheduler(namespace):
    """The first rack is the tighter fit, but one of its nodes has no device."""
    nodes = ["unjudged-r0-h0", "unjudged-r1-h0", "unjudged-r1-h1", "unjudged-r1-h2"]
    driver = f"{namespace}.example.com"
    slices = [devices.devices_on(node, driver, 1) for node in nodes]
    kube.create_for(
        namespace, devices.device_class(driver, f"device.driver.startsWith('{namespace}')"), *slices
    )
    group = devices.with_claims(kuberay.worker_group(replicas=2, annotations=STEERED), "nic")
    cluster = idle_cluster("ray", "unjudged", group)
    kube.apply(devices.template("nic", driver), trainer(), cluster, namespace=namespace)
    assert "left to the scheduler: the claim nic" in wait_for_event(namespace, "Steered")
    assert "could not be bound to unjudged-r0-h1" in " ".join(
        kube.wait_until(lambda: events(namespace, "SteeringAgain"), "a retry")
    )
    assert all(node.startswith("unjudged-r1") for node in nodes_in(bound_slots("ray", namespace, 2)))


@pytest.mark.long
def test_the_scheduler_binds_pods_whose_affinity_steering_has_met(namespace):
    """Only the pods' own rules ask for one rack and a node each: all three would fit on the first node."""
    group = with_affinity(kuberay.worker_group(replicas=3, gpus=1, annotations=STEERED), RACK_KEY)
    job = placements.placement("job", "ray", placements.component("rollout", gpu=1, replicas=3))
    cluster = idle_cluster("ray", "affine", with_affinity(group, HOSTNAME_KEY, anti=True))
    kube.apply(job, cluster, namespace=namespace)
    assert nodes_in(bound_slots("ray", namespace, 3)) == [f"affine-r1-h{host}" for host in range(3)]
    assert events(namespace, "SteeringAgain") == []


def test_the_placement_says_why_its_pods_are_gated_and_a_gate_can_be_lifted_by_hand(namespace):
    group = with_affinity(kuberay.worker_group(replicas=2, annotations=STEERED), POOL_KEY, anti=True)
    kube.apply(trainer(), idle_cluster("ray", "short", group, with_head=True), namespace=namespace)
    found = placements.wait_for("job", namespace, "WaitingForWorkers")
    assert f"cannot judge required podAntiAffinity by {POOL_KEY}" in placements.message(found)

    mend = {"op": "remove", "path": "/spec/workerGroupSpecs/0/template/spec/affinity"}
    kube.patch("raycluster", "ray", [mend], namespace)
    kube.kubectl("delete", "pods", "-l", f"{names.KUBERAY_GROUP}=gpu", namespace=namespace)
    message = placements.message(placements.wait_for("job", namespace, "DoesNotFit"))
    assert message.startswith("its pods stay gated: train")

    lift = f'{{"spec":{{"schedulingGates":[{{"name":"{names.STEERING_GATE}","$patch":"delete"}}]}}}}'
    waiting = ["-l", "ray.io/cluster=ray", "--field-selector", "spec.nodeName=", "-o", "name"]
    pods = kube.kubectl("get", "pods", *waiting, namespace=namespace).split()
    kube.kubectl("patch", "-p", lift, *pods, namespace=namespace)
    kube.wait_until(lambda: all(pod["spec"].get("nodeName") for pod in workers(namespace, 2)), "their nodes")
    placements.wait_for("job", namespace, "WaitingForWorkers")


@pytest.mark.long
@pytest.mark.parametrize("pool", ["taken", "lost"])
def test_a_chosen_node_that_goes_before_binding_is_planned_around(namespace, pool):
    group = with_volume(kuberay.worker_group(replicas=2, annotations=STEERED))
    kube.apply(trainer(), idle_cluster("ray", pool, group), namespace=namespace)
    assert wait_for_event(namespace, "Steered") == "sent 2 pods to 2 nodes in 1 rack"
    if pool == "taken":
        kube.create(other_pod("taken-r0-h0", gpus=1), namespace=namespace)
    else:
        kube.delete("node", "lost-r0-h0")
    provide_volume(namespace)
    assert {node[:-3] for node in nodes_in(bound_slots("ray", namespace, 2))} == {f"{pool}-r1"}
    assert any(f"could not be bound to {pool}-r0-h" in text for text in events(namespace, "SteeringAgain"))


def test_other_gates_and_other_pods_are_left_alone(namespace):
    theirs = "kueue.x-k8s.io/admission"
    queued, plain = kuberay.worker_group(hosts=2, annotations=WITHIN_RACK), kuberay.worker_group("plain")
    queued["template"]["spec"]["schedulingGates"] = [{"name": theirs}]
    kube.apply(idle_cluster("ray", "queued", queued, plain), namespace=namespace)
    assert theirs in wait_for_event(namespace, "WaitingForPods")

    for pod in workers(namespace, 3):
        if pod["metadata"]["labels"][names.KUBERAY_GROUP] == "plain":
            assert pod["spec"]["nodeName"]
            assert (pod["spec"].get("affinity"), annotation(pod, names.SLOT_ANNOTATION)) == (None, None)
        else:
            assert gates(pod) == [theirs, names.STEERING_GATE]
            kube.patch(
                "pod",
                pod["metadata"]["name"],
                [{"op": "remove", "path": "/spec/schedulingGates/0"}],
                namespace,
            )
    assert len(set(nodes_in(bound_slots("ray", namespace, 2)))) == 2


@pytest.mark.long
def test_retries_are_bounded(never_bound):
    assert '"data" not found' in wait_for_event(never_bound, "SteeringGaveUp")
    assert len(events(never_bound, "SteeringAgain")) == MAX_RETRIES
    assert gates(workers(never_bound, 1)[0]) == []


@pytest.mark.long
def test_slots_outlive_the_controller_and_the_loss_of_their_table(namespace):
    group = kuberay.worker_group(hosts=2, annotations=WITHIN_RACK)
    kube.apply(idle_cluster("ray", "restart", group), namespace=namespace)
    first = bound_slots("ray", namespace, 2)
    kube.kubectl("delete", "rlplans", "--all", "--wait=false", namespace=namespace)
    (table,) = kube.wait_until(lambda: kube.items("rlplans", namespace), "the slots to be stored again")
    assert table["metadata"]["ownerReferences"][0]["kind"] == "RayCluster"

    controller = "app.kubernetes.io/component=controller"
    kube.kubectl("delete", "pods", "-l", controller, namespace=install.NAMESPACE)
    scale(namespace, 2)
    added = {"gpu-1-0": ("restart-r1-h0", 3), "gpu-1-1": ("restart-r1-h1", 4)}
    assert bound_slots("ray", namespace, 4) == first | added
    install.wait_for_rollout("controller")
