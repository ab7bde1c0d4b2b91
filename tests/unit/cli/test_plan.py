import json
import os
import subprocess
import sys

import pytest
import yaml

from rlplacement import planner
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import dump_spec, parse_spec
from rlplacement.api.plan import Plan
from rlplacement.api.spelling import natural_order
from rlplacement.cli import messages
from rlplacement.cli.plan import as_manual
from tests.clusters import component
from tests.command_line import (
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
from tests.unit.cli.small_cluster import NODES, TRAIN, hosts_of

EXAMPLES = sorted(ROOT.glob("examples/jobs/*.yaml"))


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


def test_ranks_follow_host_and_rack_names_as_people_count(files):
    nodes = [kube_node(f"node-{number}", f"rack-{number // 2 + 5}") for number in (8, 9, 10, 11, 12)]
    train = component("train", workers=5, gpu=4)
    assert [rank["host"] for rank in run_json(*files(placement(train), nodes=nodes))["ranks"]] == [
        node["metadata"]["name"] for node in nodes
    ]
    assert sorted(["n10", "n9", "n09", "m100", "n9-1", "n"], key=natural_order) == [
        "m100",
        "n",
        "n09",
        "n9",
        "n9-1",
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
