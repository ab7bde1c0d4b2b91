import random
from collections import Counter
from itertools import accumulate

import pytest
import yaml

from rlplacement.api.parsing import parse_spec
from rlplacement.planner import plan
from rlplacement.planner.outcome import Refusal
from tests.clusters import grid, without
from tests.paths import ROOT
from tests.planning.cost import assignment_of, runs

FOLDER = ROOT / "examples" / "jobs"
# The nodes of each recipe, their GPUs, and the GPUs that it reserves.
RECIPES = {
    "nemo-rl-deepseek-v3": (32, 4, 128),
    "nemo-rl-deepseek-v3-async": (64, 4, 256),
    "nemo-rl-nemotron-3-ultra": (256, 4, 1024),
    "verl-deepseek-v3": (12, 8, 96),
    "slime-qwen3-235b": (16, 8, 128),
    "openrlhf-hybrid-ppo": (1, 8, 8),
    "rlinf-maniskill": (1, 8, 8),
    "rlightning-tracking": (4, 8, 24),
}


def example(name):
    return parse_spec(yaml.safe_load((FOLDER / f"{name}.yaml").read_text())["spec"])


def planned(name, cluster):
    outcome = plan(example(name), cluster)
    assert not isinstance(outcome, Refusal), outcome
    return outcome


def domains(hosts, depth):
    return {host.domains[depth] for host in hosts}


def test_every_example_is_tested_here():
    assert {path.stem for path in FOLDER.glob("*.yaml")} == {
        *RECIPES,
        "rack-per-segment",
        "spread-over-zones",
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_own_nodes_and_no_fewer(name):
    nodes, size, gpus = RECIPES[name]
    per_rack = min(nodes, 16 if size == 4 else 4)
    cluster = grid(racks=nodes // per_rack, hosts=per_rack, gpus=size)
    made = planned(name, cluster)
    assert len(made.hosts) == nodes
    assert sum(len(bundle.gpus) for group in made.groups for bundle in group.bundles) == gpus
    assert made.broken_preferences == ()
    assert plan(example(name), without(cluster, cluster.hosts[0].name)).proved


@pytest.mark.parametrize("missing", [0, 0.02, 0.05, 0.1])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_uses_the_fewest_nvl72_racks(name, missing):
    spec, (nodes, _, gpus) = example(name), RECIPES[name]
    # That recipe puts 6 GPUs on a node, so it gets the same racks with larger nodes.
    size, needed = (8, nodes) if name == "rlightning-tracking" else (4, gpus // 4)
    cap = spec.topology.max_hosts_per.get("rack", 18) if spec.topology else 18
    for seed in range(3 if missing else 1):
        whole = grid(racks=needed // 16 + 3, hosts=18, gpus=size)
        lost = random.Random(seed).sample(whole.hosts, int(missing * len(whole.hosts)))
        cluster = without(whole, *(host.name for host in lost))
        # No plan can do with fewer racks than the fullest ones that have enough nodes between them.
        sizes = sorted(Counter(host.domains for host in cluster.hosts).values(), reverse=True)
        fewest = 1 + sum(total < needed for total in accumulate(min(each, cap) for each in sizes))
        assert len(domains(planned(name, cluster).hosts, 2)) == fewest, (seed, sizes)


def test_rlightning_has_the_same_workers_on_each_node():
    assignment = assignment_of(planned("rlightning-tracking", grid(racks=2, hosts=4, gpus=8)))
    counts = {name: list(Counter(hosts).values()) for name, hosts in assignment.items()}
    assert counts == {"train": [2] * 4, "eval": [2] * 4, "env": [2] * 4, "buffer": [1] * 4}


def test_rlinf_lays_env_and_rollout_under_the_halves_of_the_actor():
    made = planned("rlinf-maniskill", grid(gpus=8))
    actor, env, rollout = ([worker.gpus for worker in each.workers] for each in made.components)
    assert actor == env + rollout


def test_one_zone_with_one_rack_for_each_segment():
    # Zone z0 has one rack that is too small for a segment, so it holds only three.
    cluster = without(grid(zones=2, racks=4, hosts=17), "z0-b0-r0-h0", "z0-b0-r0-h1")
    train = assignment_of(planned("rack-per-segment", cluster))["train"]
    assert domains(train, 0) == {"z1"}
    assert [len(domains(segment, 2)) for segment in runs(train, 64)] == [1] * 4
    assert all(len(set(segment)) == 1 for segment in runs(train, 4))


def test_replicas_are_packed_and_spread_over_zones():
    replicas = runs(
        assignment_of(planned("spread-over-zones", grid(zones=3, racks=2, hosts=18)))["rollout"], 16
    )
    assert [(len(domains(each, 2)), len(set(each))) for each in replicas] == [(1, 4)] * 3
    assert sorted(zone for each in replicas for zone in domains(each, 0)) == ["z0", "z1", "z2"]
    assert plan(example("spread-over-zones"), grid(zones=2, racks=2, hosts=18)).proved
