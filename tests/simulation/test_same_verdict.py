"""The command line, steering and the controller agree on whether a job fits a cluster.

Each seed makes a small cluster, a steered RayCluster and a job of about its size. If `rlplacement plan`
finds a plan, steering must release the pods and the placement must become Ready on them. If it finds
none, steering must say DoesNotFit and not release the job's pods.
"""

import json
from collections import Counter
from functools import cache
from random import Random
from typing import NamedTuple

import pytest

from tests import command_line
from tests.simulation.api_server import merged
from tests.simulation.manifests import (
    GPU,
    component,
    node,
    other_pod,
    placement,
    pod_spec,
    ray_cluster,
    system_node,
    workers,
)
from tests.simulation.seeds import seeds
from tests.simulation.test_at_risk import MARKS

SEEDS = range(300)
TAINT = {"key": "example.com/reserved", "effect": "NoSchedule"}
FAST = {"example.com/fast": "yes"}
PORT = {"containerPort": 8080, "hostPort": 8080}


class Case(NamedTuple):
    # Which nodes have a rack label: "all", "some" or "none".
    labelled: str
    nodes: list
    other_pods: list
    cluster: dict
    job: dict


def random_case(seed):
    random = Random(seed)
    labelled = random.choice(["all", "all", "some", "none"])
    nodes = [
        random_node(random, f"r{rack}-h{index}", f"r{rack}" if has_label else None)
        for rack in range(random.randint(2, 4))
        for has_label in [labelled == "all" or (labelled == "some" and rack != 1 and random.random() < 0.8)]
        for index in range(random.randint(2, 5))
    ]
    other_pods = [
        other_pod(
            f"other-{name}", name, pod_spec(random.choice([0, 1, 2]), ports=random.choice([[], [PORT]]))
        )
        for name in (each["metadata"]["name"] for each in nodes)
        if random.random() < 0.2
    ]
    groups = [random_group(random, name) for name in ("train", "rollout")[: random.randint(1, 2)]]
    components = [random_component(random, group) for group in groups]
    return Case(labelled, nodes, other_pods, ray_cluster(*groups), placement(*components))


def random_node(random, name, rack):
    labels = FAST if random.random() < 0.7 else {}
    body = node(name, random.choice([4, 4, 4, 8]), zone=None, block=None, rack=rack, labels=labels)
    marks = [{}, {"spec": {"taints": [TAINT]}}, *MARKS.values()]
    return merged(body, random.choices(marks, [12, 1, *[1 / len(MARKS)] * len(MARKS)])[0])


def random_group(random, name):
    rules = {"nodeSelector": FAST, "tolerations": [{"key": TAINT["key"]}], "ports": [PORT]}
    rules = {key: value for key, value in rules.items() if random.random() < 0.2}
    hosts = random.randint(1, 3)
    return workers(
        name,
        random.randint(1, 4 if hosts == 1 else 2),
        hosts=hosts,
        steer="job",
        within="rack" if random.random() < 0.2 else None,
        spec=pod_spec(random.choice([2, 4, 4]), **rules),
    )


def random_component(random, group):
    """It fills the group's pods, or leaves some spare, or now and then wants one more."""
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"][GPU])
    pods = max(1, group["replicas"] * group["numOfHosts"] + random.choices([0, -1, -2, 1], [8, 2, 1, 1])[0])
    size = random.choice([each for each in range(1, pods + 1) if pods % each == 0])
    in_replicas = {"replicas": pods // size, "workers": size * gpus}
    shape = random.choice(
        [
            in_replicas,
            in_replicas | {"topology": {"preferred": "rack"}},
            in_replicas | {"topology": {"required": "rack"}},
            in_replicas | {"topology": {"required": "rack"}, "spread": {"required": "rack"}},
            {"workers": pods * gpus, "topology": {"required": "rack"}},
            {"workers": pods * gpus, "segments": [{"size": size * gpus, "required": "rack"}]},
        ]
    )
    selector = {"nodeSelector": {"matchLabels": FAST}} if random.random() < 0.1 else {}
    return component(group["groupName"], gpu=1, **shape, **selector)


@pytest.fixture(scope="module")
def plan_command(tmp_path_factory):
    """Gives the JSON that `rlplacement plan` prints for a seed."""

    @cache
    def run(seed):
        case, folder = random_case(seed), tmp_path_factory.mktemp("case")
        state = command_line.kube_list(system_node(), *case.nodes, *case.other_pods)
        files = [
            "-f",
            command_line.write(folder / "job.json", command_line.kube_list(case.job, case.cluster)),
        ]
        files += ["--nodes", command_line.write(folder / "nodes.json", state)]
        result = command_line.run("plan", *files, "-o", "json", code=None)
        assert result.exit_code in (0, 1), result.output
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("seed", seeds(len(SEEDS), by_default=40))
def test_the_command_line_steering_and_the_controller_agree(simulate, plan_command, seed):
    case, offline = random_case(seed), plan_command(seed)
    sim = simulate(case.nodes, seed=seed).apply(*case.other_pods, case.cluster, case.job)
    cluster = sim.cluster()
    sim.run_until(lambda: sim.reason() in ("Reserved", "DoesNotFit"))
    said = f"plan: {offline.get('reason', 'fits')}\nplacement: {sim.condition()['message']}"
    if offline["fits"]:
        assert not cluster.gated(), f"plan finds a fit, but steering releases nothing\n{said}"
        assert sim.is_ready(), f"plan finds a fit, but the controller refuses the released pods\n{said}"
        assert cluster.deleted_slots() == [], "the scheduler refused a node that steering chose"
    else:
        assert not cluster.sent_to(), f"plan finds no fit, but steering releases pods\n{said}"
        assert cluster.why_gated()[0] == "DoesNotFit"


@pytest.mark.long
def test_both_verdicts_are_common_however_the_nodes_are_labelled(plan_command):
    counts = Counter((random_case(seed).labelled, plan_command(seed)["fits"]) for seed in SEEDS)
    assert len(counts) == 6
    assert min(counts.values()) >= len(SEEDS) // 20, counts
