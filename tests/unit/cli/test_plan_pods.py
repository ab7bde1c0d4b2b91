"""`rlplacement plan` on the pods of a RayCluster: their shapes, and what steering would do with them."""

import pytest

from rlplacement.api import names
from rlplacement.api.record import encode_record
from tests import snapshots
from tests.affinity import with_affinity
from tests.clusters import component
from tests.command_line import (
    container,
    kube_node,
    kube_pod,
    placement,
    ray_cluster,
    ray_job,
    run,
    run_json,
    worker_group,
    write,
)
from tests.unit.cli.small_cluster import NODES, TRAIN, hosts_of


def test_pod_shapes_cut_nodes_into_hosts(files):
    found = run_json(*files(placement(TRAIN), ray_cluster(worker_group(replicas=4, gpus=2)), nodes=NODES[2:]))
    assert len({(rank["host"], rank["podOnNode"]) for rank in found["ranks"]}) == 4
    assert sorted((rank["host"], *rank["gpus"]) for rank in found["ranks"]) == [
        (h, g) for h in "cd" for g in range(4)
    ]


def test_a_worker_must_fit_a_pod_unless_nodes_are_taken_whole(files):
    command = files(placement(component("train", gpu=4)), ray_cluster(worker_group(replicas=4, gpus=2)))
    assert run_json(*command, code=1)["proved"]
    run(*command, "--whole-nodes")


def test_a_plan_takes_no_more_pods_than_there_are(files):
    found = run_json(*files(placement(TRAIN), ray_cluster(worker_group(replicas=1))), code=1)
    assert found["reason"].startswith("the best plan takes 2 pods of gpu, which has 1")
    assert found["proved"]


def test_pods_keep_off_tainted_nodes(files):
    nodes = [kube_node("a", taints=[{"key": "repair", "effect": "NoSchedule"}]), *NODES[1:]]
    assert hosts_of(
        run_json(*files(placement(TRAIN), ray_cluster(worker_group(replicas=2)), nodes=nodes))
    ) == ["c", "d"]


def test_a_multi_host_replica_on_unlabelled_nodes_is_a_rack(files):
    nodes = [kube_node(name, None) for name in "abcd"]
    run(*files(placement(TRAIN), ray_cluster(worker_group(replicas=2, numOfHosts=2)), nodes=nodes))
    run(*files(placement(TRAIN), ray_cluster(worker_group(replicas=4)), nodes=nodes), code=1)


def test_another_cluster_is_a_mistake_unless_it_is_that_of_another_placement(files):
    cluster = ray_cluster(worker_group(gpus=1), name="other")
    run(*files(placement(TRAIN), cluster), code=2)
    run(*files(placement(TRAIN), cluster), "--whole-nodes")
    run(*files(placement(TRAIN), cluster, placement(TRAIN, name="b", clusterRef={"name": "other"})), "job")


def test_a_job_that_selects_a_cluster_is_planned_on_that_clusters_pods(files):
    wanted = placement(TRAIN, clusterRef={"kind": "RayJob", "name": "job"})
    selecting = ray_job() | {"spec": {"clusterSelector": {"ray.io/cluster": "ray"}}}
    assert "those of the RayCluster 'ray'" in run(*files(wanted, selecting), code=2).stderr
    run(*files(wanted, selecting, ray_cluster(worker_group(replicas=1))), code=1)
    run(*files(wanted, selecting, ray_cluster(worker_group(replicas=2))))


@pytest.mark.parametrize("groups", [[], [{"groupName": "bare", "replicas": 3}]], ids=["none", "no resources"])
def test_a_cluster_without_gpu_workers_holds_no_trainer(files, groups):
    assert run_json(*files(placement(TRAIN), ray_cluster(*groups)), code=1)["proved"]


def with_head(cluster, **limits):
    head = {"template": {"spec": {"containers": [container(**limits)]}}}
    return cluster | {"spec": cluster["spec"] | {"headGroupSpec": head}}


@pytest.mark.parametrize("head", [{"gpus": 4}, {"gpus": 1}, {"cpu": 30}])
def test_the_head_pod_takes_room(files, head):
    documents = placement(TRAIN), with_head(ray_cluster(steered_for("job", worker_group(replicas=2))), **head)
    assert run_json(*files(*documents, nodes=NODES[:2]), code=1)["reason"].startswith(
        "with the head pod on b"
    )
    found = run_json(*files(*documents, nodes=NODES[2:]))
    assert (hosts_of(found), found["optimal"]) == (["c", "d"], True)


@pytest.mark.parametrize("use_head", [False, True])
def test_a_head_that_fits_on_no_node_stops_the_job(files, use_head):
    cluster = with_head(ray_cluster(worker_group(replicas=2)), cpu=33)
    assert "head" in run_json(*files(placement(TRAIN, useHead=use_head), cluster), code=1)["reason"]


def test_a_head_with_gpus_is_offered_as_the_remedy(files):
    cluster = with_head(ray_cluster(worker_group(replicas=1)), gpus=4, cpu=8)
    assert (
        "set useHead: true" in run_json(*files(placement(TRAIN), cluster, nodes=NODES[:2]), code=1)["reason"]
    )
    run(*files(placement(TRAIN, useHead=True), cluster, nodes=NODES[:2]))


@pytest.mark.parametrize(("use_head", "gpus"), [(False, 4), (True, 8)])
def test_a_head_that_runs_is_counted_once(files, use_head, gpus):
    head = kube_pod("head", "a", gpus=4, labels={"ray.io/cluster": "ray", "ray.io/node-type": "head"})
    wanted = placement(component("train", workers=gpus, gpu=1), useHead=use_head)
    found = run_json(*files(wanted, with_head(ray_cluster(worker_group()), gpus=4), nodes=[*NODES[:2], head]))
    assert hosts_of(found) == (["a", "b"] if use_head else ["b"])


@pytest.mark.parametrize("cluster", [[], [ray_cluster(worker_group(replicas=2))]], ids=["nodes", "pods"])
def test_a_refusal_says_who_holds_the_gpus(files, cluster):
    served = kube_pod("serve-1", "b", namespace="web", gpus=1)
    served["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "serve"}]
    pods = [
        *(kube_pod(f"w{n}", "a", namespace="lab", gpus=2, labels={"ray.io/cluster": "theirs"}) for n in "12"),
        served,
        kube_pod("done", "b", gpus=3, phase="Succeeded"),
        kube_pod("no-gpu", "b", cpu=1),
    ]
    reason = run_json(*files(placement(TRAIN), *cluster, nodes=[*NODES[:2], *pods]), code=1)["reason"]
    assert reason.endswith(
        "In use: RayCluster lab/theirs holds 4 GPUs and StatefulSet web/serve holds 1 GPU."
    )


def steered_for(name, group):
    return group | {"template": group["template"] | {"metadata": {"annotations": {names.STEER: name}}}}


def test_pods_that_are_steered_for_another_placement_are_left_out(files):
    groups = steered_for("job", worker_group("a")), steered_for("other", worker_group("b"))
    assert (
        "another placement: the pods of b"
        in run(*files(placement(TRAIN), ray_cluster(*groups)), code=1).stderr
    )


def test_a_spare_pod_without_room_stops_only_a_steered_job(files):
    group = worker_group(replicas=len(NODES) + 1)
    assert "room for 5 of the 6 pods" in run(*files(placement(TRAIN), ray_cluster(group))).stderr
    run(*files(placement(TRAIN), ray_cluster(steered_for("job", group))), code=1)


@pytest.mark.parametrize(
    ("gpus", "fields", "code"),
    [
        (4, {"maxReplicas": 2}, 0),
        (4, {}, 0),
        (4, {"maxReplicas": 1}, 1),
        (4, {"maxReplicas": 0}, 1),
        (1, {}, 1),
    ],
)
def test_a_cluster_that_scales_from_zero_is_judged_by_the_pods_that_it_could_have(files, gpus, fields, code):
    train = component("train", workers=8, gpu=1, segments=[{"size": 4, "required": "host"}])
    group = steered_for("job", worker_group(replicas=0, gpus=gpus, **fields))
    notes = run(*files(placement(train), ray_cluster(group)), code=code).stderr
    assert "the job can start only once minReplicas is raised" in notes


@pytest.mark.parametrize("replicas", [0, 2])
def test_pods_that_steering_would_refuse_are_refused(files, replicas):
    group = with_affinity(worker_group(replicas=replicas), "x", anti=True)
    notes = run(*files(placement(TRAIN), ray_cluster(group))).stderr
    assert "not judged for the pods of gpu: required podAntiAffinity" in notes
    refusal = run_json(*files(placement(TRAIN), ray_cluster(steered_for("job", group))), code=1)
    assert refusal["reason"].startswith(
        "steering cannot judge required podAntiAffinity by x in the pods of gpu"
    )


def test_a_mistyped_level_in_replica_within_is_refused(files):
    group = worker_group(replicas=2)
    group["template"]["metadata"] = {"annotations": {names.REPLICA_WITHIN: "rak"}}
    refusal = run_json(*files(placement(TRAIN), ray_cluster(group)), code=1)
    assert refusal["reason"].endswith("of group gpu names no level: 'rak'; did you mean 'rack'?")


def test_steered_pods_with_claims_are_planned_and_the_claims_are_named(files):
    group = steered_for("job", worker_group(replicas=2, pod={"resourceClaims": [{"name": "channel"}]}))
    notes = run(*files(placement(TRAIN), ray_cluster(group))).stderr
    assert "not judged for the pods of gpu: the claim channel (the nodes' file has no ResourceSlice)" in notes


def test_an_affinity_to_a_pod_that_does_not_run_yet_is_noted(files):
    group = with_affinity(worker_group(replicas=2), "rlplacement.io/rack", {"ray.io/node-type": "head"})
    assert (
        "podAffinity to pods that do not run yet" in run(*files(placement(TRAIN), ray_cluster(group))).stderr
    )


@pytest.mark.parametrize(("shape", "code"), [("2x3x4", 0), ("2x2x4", 1)])
def test_made_up_racks_are_the_cliques_of_an_affinity(files, shape, code):
    group = steered_for("job", with_affinity(worker_group(replicas=3), "nvidia.com/gpu.clique"))
    run(*files(placement(TRAIN), ray_cluster(group), nodes=None), "--nodes", shape, code=code)


def test_pods_that_wait_for_a_placement_of_another_name_are_noted(files):
    notes = run(*files(placement(TRAIN), ray_cluster(steered_for("jbo", worker_group(replicas=2))))).stderr
    assert "the pods of gpu stay gated until RLPlacement 'jbo' exists" in notes


@pytest.mark.parametrize(("gpus", "code"), [(2, 0), (3, 1)])
def test_what_another_placement_holds_on_the_clusters_pods_is_counted(files, answers, gpus, code):
    held = snapshots.reserved(snapshots.placement(component("rollout", gpu=2)), snapshots.hosts("a"))
    own = {"ray.io/cluster": "ray", "ray.io/node-type": "worker", "ray.io/group": "gpu"}
    answers["get nodes"] = [kube_node("a")]
    answers["get pods"] = [kube_pod("worker", "a", gpus=4, labels=own)]
    answers["get rlplacements"] = [{"metadata": {"name": "other"}, "status": {"cluster": "ray"}}]
    answers["get rlplans"] = [{"metadata": {"name": "other"}, "spec": encode_record(held)}]
    command = files(placement(component("train", gpu=gpus)), ray_cluster(worker_group()), nodes=None)
    assert "the groups of other stay on 1 worker pod" in run(*command, code=code).stderr


@pytest.mark.parametrize(
    ("flags", "refused_for"),
    [
        (["--batch-scheduler=kai-scheduler"], "KAI (KubeRay's --batch-scheduler=kai-scheduler)"),
        (["--batch-scheduler", "volcano"], "Volcano (KubeRay's --batch-scheduler volcano)"),
        (["--enable-batch-scheduler"], "Volcano (KubeRay's --enable-batch-scheduler)"),
        (["--enable-batch-scheduler=false", "--batch-scheduler="], None),
        (["--batch-scheduler=yunikorn"], None),
    ],
)
def test_a_live_kuberays_batch_scheduler_is_seen(files, answers, flags, refused_for):
    kuberay = {"spec": {"template": {"spec": {"containers": [{"args": flags}]}}}}
    answers.update(
        {"get nodes": NODES, "get pods": [], "--selector=app.kubernetes.io/name=kuberay-operator": [kuberay]}
    )
    group = worker_group(replicas=2)
    run(*files(placement(TRAIN), ray_cluster(group), nodes=None))
    steered = files(placement(TRAIN), ray_cluster(steered_for("job", group)), nodes=None)
    found = run_json(*steered, code=int(bool(refused_for)))
    assert found["fits"] or f"as they go to {refused_for};" in found["reason"]


@pytest.mark.parametrize(("pods", "spares"), [(2, 0), (3, 1)])
def test_a_spare_is_shown_only_if_there_is_a_pod_for_it(files, pods, spares):
    wanted = placement(TRAIN, repair={"spareHostsPer": {"rack": 1}})
    nodes = [kube_node(name, "r0") for name in "abcd"]
    found = run_json(*files(wanted, ray_cluster(worker_group(replicas=pods)), nodes=nodes))
    assert (len(found.get("spareHosts", ())), "shortfall" in found) == (spares, not spares)


def test_made_up_nodes_have_spares_for_a_job_with_a_selector(tmp_path):
    train = TRAIN | {"nodeSelector": {"matchLabels": {"tier": "fast"}}}
    path = write(tmp_path / "job.yaml", placement(train, repair={"spareHostsPer": {"rack": 1}}))
    assert len(run_json("plan", "-f", path, "--nodes", "1x3x4")["spareHosts"]) == 1
