"""The command line against the real API server, KubeRay and operator, run as a kubectl plugin."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from e2e import kube, kuberay
from e2e.cluster import layout
from rlplacement.cli.files.documents import parse_documents
from tests.clusters import component
from tests.command_line import placement, run, write

TRAIN = component("train", workers=4, gpu=1, topology={"required": "host"})


def plugin(*arguments, code=0):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["kubectl", "rlplacement", *map(str, arguments), "--kubeconfig", str(layout.KUBECONFIG)]
    done = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def plugin_json(*arguments, code=0):
    return json.loads(plugin(*arguments, "-o", "json", code=code))


@pytest.fixture(scope="module")
def worker(operator, module_namespace):
    """The one worker pod of a RayCluster `ray`, on which the placement `job` is Ready."""
    kube.apply(
        kuberay.ray_cluster("ray", kuberay.worker_group()), placement(TRAIN), namespace=module_namespace
    )
    kube.wait_for_condition("rlplacement", "job", module_namespace, timeout=600)
    return kuberay.pods("ray", module_namespace, "worker")[0]


def test_status_draws_the_stored_plan(worker, module_namespace):
    found = plugin_json("status", "job", "-n", module_namespace)
    places = [(rank["host"], rank["gpus"], rank["broken"]) for rank in found["ranks"]]
    assert places == [(worker["spec"]["nodeName"], [gpu], False) for gpu in range(4)]
    text = plugin("status", "job", "-n", module_namespace)
    assert re.search(r"^Ready since \S+ \(Reserved\)", text, re.M)
    assert f"rack {layout.RACK_OF[worker['spec']['nodeName']]}" in text
    assert "TTTT  train 0-3" in text


def test_status_says_what_a_placement_waits_for(operator, module_namespace):
    kube.apply(placement(TRAIN, name="early", clusterRef={"name": "absent"}), namespace=module_namespace)
    kube.wait_for_condition(
        "rlplacement", "early", module_namespace, status="False", reason="WaitingForCluster"
    )
    assert re.search(
        r"Not Ready since \S+ \(WaitingForCluster\)", plugin("status", "early", "-n", module_namespace)
    )


def test_plan_counts_other_clusters_pods_and_not_its_own(worker, module_namespace, tmp_path):
    everything = placement(component("train", workers=len(layout.GPU_NODES), gpu=4))
    command = "plan", "-f", write(tmp_path / "job.yaml", everything)
    ranks = plugin_json(*command, "-n", module_namespace)["ranks"]
    assert sorted(rank["host"] for rank in ranks) == sorted(layout.GPU_NODES)
    assert plugin_json(*command, "-n", "default", code=1)["proved"]


def test_plan_takes_what_kubectl_prints(worker, module_namespace, tmp_path):
    (tmp_path / "job.yaml").write_text(
        kube.kubectl("get", "rlp/job", "raycluster/ray", "-o", "yaml", namespace=module_namespace)
    )
    plans = [plugin_json("plan", "-f", tmp_path / "job.yaml")]
    for output in ("json", "yaml"):
        (tmp_path / "nodes").write_text(kube.kubectl("get", "nodes,pods", "-A", "-o", output))
        plans.append(plugin_json("plan", "-f", tmp_path / "job.yaml", "--nodes", tmp_path / "nodes"))
    assert plans[0] == plans[1] == plans[2]
    assert {rank["workerGroup"] for rank in plans[0]["ranks"]} == {"gpu"}


def test_topology():
    rack = plugin_json("topology")["levels"][-1]
    assert (rack["nodeLabels"], rack["unlabelledNodes"]) == (
        {layout.RACK_KEY: len(layout.GPU_NODES)},
        [layout.SYSTEM_NODE],
    )
    assert [domain["gpus"] for domain in rack["domains"]] == [8, 8, 8]


def test_doctor(worker, module_namespace):
    def results(namespace, code):
        return {
            each["check"]: each["result"]
            for each in plugin_json("doctor", "-n", namespace, code=code)["checks"]
        }

    checks = ["controller", "webhook", "kuberay", "feature-gate", "ray", "node-labels", "pod-labels"]
    checks += ["annotations", "replica-racks", "secrets", "version"]
    assert results(module_namespace, 0).items() >= dict.fromkeys(checks, "ok").items()
    assert results("kube-system", 1)["webhook"] == "failed"


def test_yaml_is_read_as_kubectl_reads_it():
    text = """
        apiVersion: example.com/v1
        kind: Sample
        metadata: {name: sample}
        spec:
          truths: [y, N, yes, oN, Off, "true", ~, Null]
          numbers: [010, 08, 0o17, -0x1f, 0b11, 1_000, 1e3, 1., .5, +3, !!int "4"]
          texts: [1:30, 2024-01-02, =, <<, 1e, 0x, 1e400, _1, ._5, !!str 4, !other 3]
          keys: {1: a, on: b, 1.50: c, 0x10: d}
          first: &first {a: 1, b: 2}
          second: &second {a: 7, c: 3}
          merges: [{a: 5, <<: *first}, {<<: *first, a: 5}, {<<: [*first, *second]}, {<<: *first, <<: *second}]
    """
    theirs = json.loads(kube.kubectl("label", "--local", "-f", "-", "a=b", "-o", "json", stdin=text))
    assert json.dumps(parse_documents(text, "sample")[0]["spec"]["truths"]) == json.dumps(
        theirs["spec"]["truths"]
    )
    assert parse_documents(text, "sample")[0]["spec"] == theirs["spec"]


@pytest.mark.parametrize(
    ("fields", "accepted"),
    [
        ("workers: 2.0, replicas: 1e1", True),
        ("workers: 0x2, segments: null, replicas: ~", True),
        ('resources: {gpu: "1", cpu: 500m, memory: 64G}', True),
        ("resources: {gpu: 0.25, memory: 1e9}", True),
        ("nodeSelector: {matchLabels: {since: 2024-01-02}}", True),
        ("nodeSelector: {matchLabels: {fast: y}}", False),
        ('workers: "2"', False),
        ("resources: {memory: 64GB}", False),
        ("topology: {required: rakc}", False),
        ("wokers: 2", False),
    ],
)
def test_the_api_server_takes_the_same_files(webhook, module_namespace, fields, accepted):
    text = yaml.safe_dump(placement("PART", name="trial")).replace("PART", f"{{name: train, {fields}}}")
    run("plan", "-f", "-", "--nodes", "4x8", stdin=text, code=0 if accepted else 2)
    try:
        kube.kubectl("create", "--dry-run=server", "-f", "-", namespace=module_namespace, stdin=text)
    except kube.CommandFailed as refusal:
        assert not accepted, refusal  # noqa: PT017
    else:
        assert accepted
