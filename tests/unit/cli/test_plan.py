import json
import os
import subprocess
import sys

import pytest
import yaml

from rlplacement import planner
from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import dump_spec, parse_spec
from rlplacement.api.plan import Plan
from rlplacement.api.record import encode_record
from rlplacement.api.spelling import natural_order
from rlplacement.cli import messages
from rlplacement.cli.plan import as_manual
from tests import snapshots
from tests.affinity import with_affinity
from tests.clusters import component
from tests.command_line import (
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
from tests.paths import ROOT
from tests.planning.tiny import tiny

EXAMPLES = sorted(ROOT.glob("examples/jobs/*.yaml"))
TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
# r0: a b    r1: c d    r2: e
NODES = [kube_node(name, f"r{index // 2}") for index, name in enumerate("abcde")]


@pytest.fixture
def files(tmp_path):
    def files(*documents, nodes=NODES):
        job = write(tmp_path / "job.yaml", *documents)
        return [
            "plan",
            "-f",
            job,
            *(["--nodes", write(tmp_path / "nodes.json", kube_list(*nodes))] if nodes else []),
        ]

    return files


def hosts_of(found):
    return sorted({rank["host"] for rank in found["ranks"]})


def test_a_plan_as_json_and_yaml(files):
    command = files(placement(TRAIN, component("env", cpu=1)), nodes=NODES[2:])
    found = run_json(*command)
    assert (found["fits"], found["optimal"]) == (True, True)
    assert found["ranks"][:8] == [
        {"component": "train", "replica": 0, "rank": rank, "host": "cd"[rank // 4], "gpus": [rank % 4]}
        for rank in range(8)
    ]
    assert found["ranks"][8]["gpus"] == []
    assert yaml.safe_load(run(*command, "-o", "yaml").stdout) == found


def test_a_refusal_in_each_format(files):
    command = files(placement(TRAIN | {"workers": 12}))
    found = run_json(*command, code=1)
    assert (found["fits"], found["proved"]) == (False, True)
    assert found["reason"] in run(*command, code=1).stdout
    for output in ("svg", "manual"):
        result = run(*command, "-o", output, code=1)
        assert (result.stdout, found["reason"] in result.stderr) == ("", True)


def test_nodes_that_are_not_ready_or_cordoned_are_no_hosts(files):
    nodes = [NODES[0] | {"spec": {"unschedulable": True}}, NODES[1], NODES[2] | {"status": {}}, *NODES[3:]]
    reason = run_json(*files(placement(TRAIN), nodes=nodes), code=1)["reason"]
    assert "cordoned" in reason
    assert "not Ready" in reason


def test_ray_chooses_under_raydefault(files):
    command = files(placement(component("train", gpu=1), strategy="RayDefault"))
    assert run_json(*command)["ranks"] == [
        {"component": "train", "replica": 0, "rank": 0, "host": None, "gpus": []}
    ]
    assert "scheduled by Ray" in run(*command).stdout
    assert "no pools" in run(*command, "-o", "manual", code=2).stderr


def test_one_of_several_placements_is_chosen_by_name(files):
    command = files(placement(TRAIN, name="first"), placement(component("env"), name="second"))
    assert "first, second" in run(*command, code=2).stderr
    assert "did you mean 'second'?" in run(*command, "secnd", code=2).stderr
    assert len(run_json(*command, "second")["ranks"]) == 1


def test_levels_replace_the_defaults_and_a_repeated_name_adds_keys(files):
    nodes = [kube_node("a", "r0", labels={"old": "x"}), kube_node("b", "r1", labels={"new": "x"})]
    command = files(placement(TRAIN), nodes=nodes)
    run(*command, "--level", "rack=old", code=1)
    assert run_json(*command, "--level", "rack=old", "--level", "rack=new")["domains"] == {
        "rack": 1,
        "host": 2,
    }
    assert "did you mean 'old'?" in run(*command, "--level", "rack=olld", code=1).stderr


@pytest.mark.parametrize("level", ["rack", "rack=", "Rack=key", "host=key"])
def test_a_bad_level_flag(files, level):
    assert "--level" in run(*files(placement(TRAIN)), "--level", level, code=2).stderr


@pytest.mark.parametrize(
    ("shape", "domains", "gpus"),
    [("4x18x4", [1, 1, 4], 288), ("3x8", [1, 1, 1], 24), ("2x3x4x5x1", [2, 6, 24], 120)],
)
def test_shorthand(shape, domains, gpus):
    found = run_json("topology", "--nodes", shape)
    assert ([len(level["domains"]) for level in found["levels"]], found["gpus"]) == (domains, gpus)


def test_shorthand_takes_resources_and_matches_any_selector(files):
    part = component("env", cpu=500, custom={"sim": 1}, nodeSelector={"matchLabels": {"a": "b"}})
    command = files(placement(part), nodes=None)
    run(*command, "--nodes", "1x1x4", code=1)
    assert "nodeSelector" in run(*command, "--nodes", "1x1x4,cpu=500,sim=1").stderr


@pytest.mark.parametrize(
    "shape", ["0x4", "4x", "1x1x1x1x1x1", "9999x9999x4", "2x4,cpu", "2x4,cpu=-1", "absent.json"]
)
def test_a_bad_shorthand(shape):
    assert f"--nodes {shape}" in run("topology", "--nodes", shape, code=2).stderr


def test_what_other_pods_use_is_counted_but_not_the_jobs_own(files):
    own = {"ray.io/cluster": "ray", "ray.io/node-type": "worker"}
    pods = [kube_pod("other", "a", gpus=1), kube_pod("own", "c", gpus=4, labels=own)]
    assert hosts_of(run_json(*files(placement(TRAIN), nodes=NODES + pods))) == ["c", "d"]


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


def test_another_clusters_shapes_are_not_used(files):
    run(*files(placement(TRAIN), ray_cluster(worker_group(gpus=1), name="other")))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_manual_spec_plans_the_same(example, tmp_path):
    nodes = ["--nodes", "4x1x16x18x8"]
    saved = tmp_path / "manual.yaml"
    saved.write_text(run("plan", "-f", example, *nodes, "-o", "manual").stdout)
    assert yaml.safe_load(saved.read_text())["spec"]["strategy"] == "Manual"
    assert run_json("plan", "-f", saved, *nodes)["ranks"] == run_json("plan", "-f", example, *nodes)["ranks"]


@pytest.mark.parametrize("strategy", ["Disaggregate", "Colocate"])
def test_a_manual_spec_keeps_overlaps_amendments_and_cpu_components(files, strategy):
    parts = [
        component("train", workers=4, gpu=1, memory="1Gi"),
        component("rollout", replicas=2, gpu=2),
        component("env", replicas=3, gpu=0.25),
        component("judge", cpu=1, near={"component": "rollout", "preferred": "host"}),
        component("buffer", perHostOf="train"),
    ]
    pools = [{"name": "train" if strategy == "Disaggregate" else "main", "gpusPerHost": 2}]
    command = files(placement(*parts, strategy=strategy, envStrategy="DeviceColocate", pools=pools))
    expected, saved = run_json(*command), run(*command, "-o", "manual").stdout
    assert "memory: 1Gi" in saved
    assert run_json(*files(yaml.safe_load(saved))) == expected


def test_a_manual_spec_plans_the_same_for_seeded_jobs():
    compared = 0
    for seed in range(60):
        spec, cluster = tiny(seed)
        try:
            plan = planner.plan(spec, cluster)
        except InvalidSpec:
            continue
        if spec.strategy in ("Disaggregate", "Colocate") and isinstance(plan, Plan):
            again = planner.plan(parse_spec(dump_spec(as_manual(spec, plan))), cluster)
            assert (again.hosts, again.components) == (plan.hosts, plan.components), seed
            compared += 1
    assert compared > 10


def test_a_crash_is_not_taken_for_a_refusal(files, monkeypatch):
    monkeypatch.setattr(planner, "plan", lambda *_: 1 / 0)
    result = run(*files(placement(TRAIN)), code=3, env={"RLPLACEMENT_DEBUG": None})
    assert "ZeroDivisionError" in result.stderr


def test_long_work_shows_progress_on_standard_error(monkeypatch, capsys):
    monkeypatch.setattr(messages, "_LOG_SECONDS", 0.01)
    with messages.progress("Planning"):
        while not (shown := capsys.readouterr()).err:
            assert shown.out == ""
    assert shown.out == ""
    assert shown.err.startswith("Planning (")


def test_a_closed_pipe_ends_it_quietly(files):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "rlplacement.cli", *files(placement(TRAIN)), "-o", "json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_live_cluster_is_planned_with_the_installations_levels(files, answers):
    levels = {"name": "RLPLACEMENT_LEVELS", "value": json.dumps([{"name": "rack", "nodeLabels": ["own"]}])}
    controller = {
        "metadata": {"labels": {"app.kubernetes.io/component": "controller"}},
        "spec": {"template": {"spec": {"containers": [{"env": [levels]}]}}},
    }
    answers["get nodes"] = [kube_node(name, name, labels={"own": "x"}) for name in "abc"]
    answers["get deployments"] = [controller]
    answers["get pods"] = [kube_pod("other", "a", gpus=1)]
    assert hosts_of(run_json(*files(placement(TRAIN), nodes=None))) == ["b", "c"]


def test_what_may_not_be_read_is_said(files, answers):
    answers.update({"get nodes": NODES, "get deployments": "forbidden", "get pods": "forbidden"})
    notes = run(*files(placement(TRAIN), nodes=None)).stderr
    assert "default levels" in notes
    assert "other pods use is not counted" in notes


def test_without_kubectl_it_points_to_the_shorthand(files, tmp_path):
    error = run(*files(placement(TRAIN), nodes=None), code=2, env={"PATH": str(tmp_path)}).stderr
    assert "kubectl, which did not start" in error
    assert "4x18x4" in error


def test_the_quickstart_is_proved_optimal_though_its_envs_do_not_divide_over_their_peers():
    assert run_json("plan", "-f", ROOT / "examples/quickstart/placement.yaml", "--nodes", "3x2x4")["optimal"]


def test_a_refusal_asks_for_no_more_domains_than_are_needed(tmp_path):
    train = component("train", workers=32, gpu=1, segments=[{"size": 4, "required": "host"}])
    refusal = run_json("plan", "-f", write(tmp_path / "job.yaml", placement(train)), "--nodes", "3x8", code=1)
    assert refusal["reason"].startswith(
        "train needs 4 free GPUs in one host, 8 times; the best have 8, 8 and 8"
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


def test_ranks_follow_host_and_rack_names_as_people_count(files):
    nodes = [kube_node(f"node-{number}", f"rack-{number // 2 + 5}") for number in (8, 9, 10, 11, 12)]
    train = component("train", workers=5, gpu=4)
    assert [rank["host"] for rank in run_json(*files(placement(train), nodes=nodes))["ranks"]] == [
        node["metadata"]["name"] for node in nodes
    ]
    assert sorted(["n10", "n9", "n09", "m100", "n9-1", "n"], key=natural_order) == [
        "m100",
        "n",
        "n9",
        "n9-1",
        "n09",
        "n10",
    ]


@pytest.mark.parametrize(
    ("zones", "broken"), [((None, None), []), (("a", "b"), ["the job prefers one zone and spans 2"])]
)
def test_a_zone_preference_is_broken_only_where_nodes_have_zones(files, zones, broken):
    nodes = [
        kube_node(f"n{number}", None, labels={"topology.kubernetes.io/zone": zone} if zone else {})
        for number, zone in enumerate(zones)
    ]
    assert (
        run_json(*files(placement(component("train", workers=2, gpu=4)), nodes=nodes))["brokenPreferences"]
        == broken
    )


@pytest.mark.parametrize("with_cluster", [False, True])
@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("google.com/tpu", "TPU"),
        ("aws.amazon.com/neuroncore", "neuron_cores"),
        ("huawei.com/Ascend910B", "NPU"),
    ],
)
def test_other_accelerators_are_custom_resources_and_a_refusal_says_so(files, limit, name, with_cluster):
    nodes = [kube_node(each, gpus=0, **{limit: "4"}) for each in "ab"]
    group = worker_group(replicas=2, gpus=0)
    group["template"]["spec"]["containers"][0]["resources"]["limits"][limit] = 4
    cluster = [ray_cluster(group)] if with_cluster else []
    refusal = run_json(*files(placement(TRAIN), *cluster, nodes=nodes), code=1)
    assert f"which `gpu` does not count: ask for it as `custom: {{{name}: N}}`" in refusal["reason"]
    for workers, code in ((8, 0), (9, 1)):
        run(
            *files(placement(component("train", workers=workers, custom={name: 1})), *cluster, nodes=nodes),
            code=code,
        )
