"""`rlplacement export`. The real Kueue and KAI judge its output in `e2e/queues`."""

import copy
import random

import pytest
import yaml

from rlplacement.api import names
from tests.affinity import with_affinity
from tests.command_line import (
    RACK_KEY,
    kube_list,
    kube_node,
    kube_pod,
    placement,
    ray_cluster,
    run,
    run_json,
    worker_group,
    write,
)

BLOCK_KEY = "rlplacement.io/block"
KUEUE = ("--for", "kueue", "--queue", "research")
KAI = ("--for", "kai", "--queue", "research", "--topology", "fabric")
POD_SET = "kueue.x-k8s.io/podset-"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def component(name, *, gpu=4, **fields):
    return {"name": name, "resources": {"gpu": gpu}, **fields}


def in_rack(size):
    return [{"size": size, "required": "rack"}]


TRAIN = component("train", workers=8, segments=in_rack(4))
ROLLOUT = component("rollout", replicas=3, workers=2, topology={"required": "rack"})


@pytest.fixture
def export(tmp_path):
    """Returns the rewritten cluster and what went to standard error."""

    def call(job, cluster, flags=KUEUE, *, nodes="2x4x8x4", code=0):
        if not isinstance(nodes, str):
            nodes = write(tmp_path / "nodes.json", kube_list(*nodes))
        path = write(tmp_path / "job.yaml", job, cluster)
        result = run("export", "-f", path, "--nodes", nodes, *flags, code=code)
        written = list(yaml.safe_load_all(result.stdout))
        assert written[:1] in ([], [job])
        return written[1] if written else None, result.stderr

    return call


def groups_of(cluster):
    spec = cluster["spec"].get("rayClusterSpec", cluster["spec"])
    return {
        group["groupName"]: (group["replicas"], group["template"].get("metadata", {}).get("annotations", {}))
        for group in spec["workerGroupSpecs"]
    }


def pod_set(**annotations):
    return {POD_SET + key.replace("_", "-"): value for key, value in annotations.items()}


def test_kueue_gets_one_group_for_each_size_of_slice_with_the_largest_first(export):
    cluster, _ = export(placement(ROLLOUT, TRAIN), ray_cluster(worker_group(replicas=15)))
    assert cluster["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "research"}
    assert list(groups_of(cluster).items()) == [
        ("gpu-0", (8, pod_set(slice_required_topology=RACK_KEY, slice_size="4"))),
        (
            "gpu-1",
            (6, pod_set(preferred_topology=RACK_KEY, slice_required_topology=RACK_KEY, slice_size="2")),
        ),
        ("gpu-2", (1, pod_set(preferred_topology=RACK_KEY))),
    ]


def test_kai_gets_one_group_for_each_set_and_schedules_the_head_too(export):
    cluster, _ = export(placement(ROLLOUT, TRAIN), ray_cluster(worker_group(replicas=14)), KAI)
    asks = {"kai.scheduler/topology": "fabric", "kai.scheduler/topology-required-placement": RACK_KEY}
    assert list(groups_of(cluster).values()) == [(count, asks) for count in (4, 4, 2, 2, 2)]
    assert cluster["metadata"]["labels"] == {"kai.scheduler/queue": "research"}
    workers = cluster["spec"]["workerGroupSpecs"]
    assert all(group["minReplicas"] == group["maxReplicas"] == group["replicas"] for group in workers)
    templates = [group["template"] for group in (cluster["spec"]["headGroupSpec"], *workers)]
    assert {each["spec"]["schedulerName"] for each in templates} == {"kai-scheduler"}


def test_slices_count_pods_and_not_ranks(export):
    train = component("train", gpu=1, workers=32, segments=[*in_rack(16), {"size": 4, "required": "host"}])
    cluster, _ = export(placement(train), ray_cluster(worker_group(replicas=8)))
    ((count, annotations),) = groups_of(cluster).values()
    assert (count, annotations[POD_SET + "slice-size"]) == (8, "4")


def test_racks_inside_a_block_are_slices_of_a_group_for_each_replica(export):
    job = placement(TRAIN | {"replicas": 2, "topology": {"required": "block"}})
    cluster, _ = export(job, ray_cluster(worker_group(replicas=16)))
    asks = pod_set(required_topology=BLOCK_KEY, slice_required_topology=RACK_KEY, slice_size="4")
    assert list(groups_of(cluster).values()) == [(8, asks), (8, asks)]

    cluster, said = export(job, ray_cluster(worker_group(replicas=16)), KAI, code=1)
    assert "8 pods of train in one block: they hold smaller sets" in said
    assert [count for count, _ in groups_of(cluster).values()] == [4, 4, 4, 4]


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (placement(ROLLOUT | {"spread": {"required": "rack"}}), "the spread of rollout over each rack"),
        (placement(TRAIN, topology={"maxHostsPer": {"rack": 6}}), "maxHostsPer of 6 for each rack"),
        (
            placement(TRAIN, ROLLOUT, pools=[{"name": "train", "exclusive": "rack"}]),
            "that the pool train has each rack to itself",
        ),
        (
            placement(TRAIN, ROLLOUT, topology={"required": "block"}),
            "14 pods of rollout, train in one block: they are not all in smaller sets of one size",
        ),
    ],
)
def test_what_kueue_cannot_express_is_named_and_the_rest_is_written(export, job, named):
    cluster, said = export(job, ray_cluster(worker_group(replicas=14)), code=1)
    assert "Kueue can't express all that job requires" in said
    assert named in said
    assert any(POD_SET + "slice-size" in annotations for _, annotations in groups_of(cluster).values())


def test_unlike_pods_in_one_rack_and_pod_affinity_are_named(export):
    env = {"name": "env", "resources": {"cpu": 16}, "near": {"component": "train", "required": "rack"}}
    gpu = with_affinity(worker_group(), "kubernetes.io/hostname", {"app": "other"}, anti=True)
    cluster = ray_cluster(gpu, worker_group("cpu", gpus=0, cpu=16))
    _, said = export(placement(component("train"), env), cluster, code=1)
    assert "2 pods of env, train in one rack: they differ in their worker group" in said
    assert "the pod affinity in gpu" in said


def test_a_level_with_one_domain_needs_no_asking(export):
    job = placement(TRAIN, ROLLOUT, topology={"required": "zone"})
    _, said = export(job, ray_cluster(worker_group(replicas=14)))
    assert "not asked for, as these nodes are all in one zone" in said


def test_a_node_selector_goes_into_every_term_of_its_own_group_only(export):
    pools = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]} for name in "ab"]
    group = worker_group(
        replicas=2, pod={"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": pools}}}}
    )
    selector = {
        "matchLabels": {"fast": "yes"},
        "matchExpressions": [{"key": "old", "operator": "DoesNotExist"}],
    }
    job = placement(component("rollout"), component("train", nodeSelector=selector))
    cluster, _ = export(job, ray_cluster(group))
    train, rollout = (
        each["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
        for each in cluster["spec"]["workerGroupSpecs"]
    )
    added = [{"key": "fast", "operator": "In", "values": ["yes"]}, *selector["matchExpressions"]]
    assert train == [{"matchExpressions": [*term["matchExpressions"], *added]} for term in pools]
    assert rollout == pools


def test_a_steered_ray_job_is_handed_over_with_a_note_for_each_change(export):
    group = worker_group(replicas=1, numOfHosts=4, maxReplicas=5)
    group["template"]["metadata"] = {"annotations": {names.STEER: "job", "team": "rl"}}
    idle = worker_group("idle", gpus=0, replicas=0, maxReplicas=0)
    spec = ray_cluster(group, idle)["spec"] | {"enableInTreeAutoscaling": True}
    ray_job = {
        "kind": "RayJob",
        "metadata": {"name": "ray", "uid": "1", "resourceVersion": "7"},
        "spec": {"rayClusterSpec": spec},
        "status": {"jobStatus": "RUNNING"},
    }
    written, said = export(placement(TRAIN, clusterRef={"name": "ray", "kind": "RayJob"}), ray_job)
    asks = pod_set(preferred_topology=RACK_KEY, slice_required_topology=RACK_KEY, slice_size="4")
    assert groups_of(written) == {"gpu": (8, {"team": "rl", **asks}), "idle": (0, {})}
    assert "numOfHosts" not in written["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]
    assert "enableInTreeAutoscaling" not in written["spec"]["rayClusterSpec"]
    assert (written["spec"]["shutdownAfterJobFinishes"], "status" in written) == (True, False)
    assert written["metadata"].keys() == {"name", "labels"}
    for change in ("gpu grows from 4 to 8 pods", f"{names.STEER} is removed", "autoscaler is turned off"):
        assert change in said


def test_its_own_output_is_left_as_it_is(export):
    job = placement(TRAIN, ROLLOUT)
    once, _ = export(job, ray_cluster(worker_group(replicas=15)))
    twice, _ = export(job, copy.deepcopy(once))
    assert sorted(map(str, groups_of(twice).values())) == sorted(map(str, groups_of(once).values()))


def test_what_runs_on_the_nodes_now_does_not_count_and_their_own_key_is_used(export):
    key = "nvidia.com/gpu.clique"
    nodes = [kube_node(f"n{index}", None, labels={key: f"r{index // 4}"}) for index in range(8)]
    busy = [kube_pod(f"p{index}", f"n{index}", gpus=4) for index in range(8)]
    cluster, said = export(placement(TRAIN), ray_cluster(worker_group(replicas=8)), nodes=[*nodes, *busy])
    assert groups_of(cluster)["gpu"][1][POD_SET + "slice-required-topology"] == key
    assert f"Topology must include {key}" in said


def test_a_job_that_could_never_fit_gets_no_manifest(export):
    cluster, said = export(placement(TRAIN), ray_cluster(worker_group(replicas=8)), nodes="8x3x4", code=1)
    assert cluster is None
    assert "job (on empty nodes) does not fit" in said


@pytest.mark.parametrize(
    ("job", "cluster", "flags", "error"),
    [
        (placement(TRAIN), ray_cluster(worker_group()), ("--for", "kai"), "--for kai needs --topology"),
        (placement(TRAIN), ray_cluster(worker_group()), (*KUEUE, "--topology", "t"), "only for KAI"),
        (placement(TRAIN), ray_cluster(worker_group()), (*KUEUE, "--queue", "A B"), "--queue 'A B'"),
        (placement(TRAIN), ray_cluster(name="other"), KUEUE, "the files hold no RayCluster 'ray'"),
        (placement(TRAIN), ray_cluster(), KUEUE, "has no worker group"),
        (placement(TRAIN), ray_cluster(worker_group(), worker_group()), KUEUE, "2 worker groups are named"),
        (placement(component("a"), strategy="RayDefault"), ray_cluster(), KUEUE, "RayDefault has no"),
    ],
)
def test_bad_input_is_named(export, job, cluster, flags, error):
    written, said = export(job, cluster, flags, code=2)
    assert (written, error in said) == (None, True), said


def random_job(rng):
    components = []
    for name in rng.sample(["train", "rollout", "critic"], rng.randint(1, 3)):
        gpu, size = rng.choice([1, 2, 4]), rng.randint(1, 3)
        per_rack = size * 4 // gpu
        fields = rng.choice(
            [
                {"workers": per_rack * rng.randint(1, 2), "segments": in_rack(per_rack)},
                {"workers": per_rack, "replicas": rng.randint(1, 2), "topology": {"required": "rack"}},
                {"workers": per_rack * 2, "segments": in_rack(per_rack), "topology": {"required": "block"}},
                {"workers": 3, "replicas": 2, "topology": {"required": "rack"}},
                {"workers": per_rack, "nodeSelector": {"matchLabels": {"even": "True"}}},
            ]
        )
        components.append(component(name, gpu=gpu, **fields))
    return placement(*components, strategy=rng.choice(["Disaggregate", "Colocate"]))


def deliver(cluster, nodes, rng):
    """Nodes for the pods, as far apart as their annotations allow."""
    free, chosen = list(nodes), []

    def any_domain(among, key, pods):
        values = [node["metadata"]["labels"].get(key) for node in among]
        value = rng.choice([each for each in values if values.count(each) >= pods])
        return [node for node, own in zip(among, values, strict=True) if own == value]

    for group, (count, asks) in zip(
        cluster["spec"]["workerGroupSpecs"], groups_of(cluster).values(), strict=True
    ):
        whole = asks.get(POD_SET + "required-topology") or asks.get(
            "kai.scheduler/topology-required-placement"
        )
        size = int(asks.get(POD_SET + "slice-size", 1))
        selects = "affinity" in group["template"]["spec"]
        allowed = [node for node in free if not selects or node["metadata"]["labels"]["even"] == "True"]
        allowed = any_domain(allowed, whole, count)
        for _ in range(count // size):
            for node in rng.sample(
                any_domain(allowed, asks.get(POD_SET + "slice-required-topology"), size), size
            ):
                chosen.append(node)
                allowed.remove(node)
                free.remove(node)
    return chosen


@pytest.mark.parametrize("flags", [KUEUE, KAI], ids=["kueue", "kai"])
def test_the_placement_fits_on_any_pods_that_meet_the_annotations(export, tmp_path, flags):
    nodes = [
        kube_node(
            f"n{index}", f"r{index // 8}", labels={BLOCK_KEY: f"b{index // 32}", "even": str(index % 2 == 0)}
        )
        for index in range(128)
    ]

    def fits(job, delivered):
        files = write(tmp_path / "job.yaml", job), write(tmp_path / "got.json", kube_list(*delivered))
        return run_json("plan", "-f", files[0], "--nodes", files[1], code=None)["fits"]

    expressed = unfit_by_chance = 0
    for seed in range(30):
        rng = random.Random(seed)
        job = random_job(rng)
        cluster, said = export(job, ray_cluster(worker_group(replicas=0)), flags, nodes=nodes, code=None)
        if "can't express" not in said:
            delivered = deliver(cluster, nodes, rng)
            assert fits(job, delivered), seed
            expressed += 1
            unfit_by_chance += not fits(job, rng.sample(nodes, len(delivered)))
    assert expressed >= 15
    assert unfit_by_chance > expressed / 2
