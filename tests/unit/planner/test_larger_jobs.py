"""Seeded jobs that mix all features, too large for brute force. `plan` raises if the checker objects."""

import random
import time
from dataclasses import replace
from itertools import groupby

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.planner.exact import stages
from rlplacement.planner.problem.units import Units
from tests.clusters import component, grid, host, inventory, job, without
from tests.unit.planner.reading import HOST, RACK, groups_of, hosts_of, planned

pytestmark = pytest.mark.slow

LEVELS = ["zone", "block", "rack", "host"]


def sometimes(draw, chance, **fields):
    return fields if draw.random() < chance else {}


def constraint(draw, levels, apart=False):
    wide, narrow = sorted(draw.choices(levels, k=2), key=LEVELS.index, reverse=apart)
    return draw.choice([{"required": narrow}, {"preferred": narrow}, {"required": wide, "preferred": narrow}])


def cluster_of(draw):
    hosts = [
        host(
            f"b{block}-r{rack}-h{index}",
            draw.choice([8, 8, 8, 4, draw.randrange(8)]),
            zone=f"z{block // 2}",
            block=f"b{block}" if draw.random() < 0.97 else None,
            rack=f"r{rack}" if draw.random() < 0.95 else None,
            cpu=draw.choice([24, 64]),
            node=f"b{block}-r{rack}-n{index // draw.choice([1, 1, 2])}",
            labels={"tier": draw.choice(["new", "new", "old"])},
        )
        for block in range(draw.randint(2, 4))
        for rack in range(draw.randint(2, 4))
        for index in range(draw.randint(3, 6))
    ]
    return inventory(*hosts)


def part_of(draw, name, earlier):
    gpu, inner = draw.choice([1, 1, 1, 2, 0.5, 0.3, 0]), draw.choice([1, 2, 3, 4])
    workers = inner * draw.choice([1, 1, 2, 4])
    segments = [
        {"size": inner, **constraint(draw, LEVELS[2:])},
        {"size": workers, **constraint(draw, LEVELS[1:3])},
    ]
    fields = {"gpu": gpu, "cpu": draw.choice([1, 1, 2]), "workers": workers}
    if earlier and draw.random() < 0.15:
        return component(name, **fields | {"workers": 1}, perHostOf=draw.choice(earlier))
    return component(
        name,
        replicas=draw.randint(1, 5),
        segments=[each for each in segments if draw.random() < 0.4],
        **fields,
        **sometimes(draw, 0.4, topology=constraint(draw, LEVELS[:3])),
        **sometimes(draw, 0.25, spread=constraint(draw, LEVELS[1:], apart=True)),
        **sometimes(draw, 0.1, nodeSelector={"matchLabels": {"tier": "new"}}),
        **sometimes(
            draw,
            0.25 * bool(earlier),
            near={"component": earlier[:1] and earlier[0], **constraint(draw, LEVELS[1:])},
        ),
    )


def job_of(draw):
    names = ["train", "rollout", "env", "buffer"][: draw.randint(2, 4)]
    strategy = draw.choice(["Disaggregate"] * 5 + ["Colocate"] * 4 + ["RayDefault"])
    pool = {
        "name": "main" if strategy == "Colocate" else draw.choice(["train", "rollout"]),
        **draw.choice([{"exclusive": "rack"}, {"exclusive": "host"}, {"gpusPerHost": 4}, {"hosts": 6}]),
    }
    return job(
        *(part_of(draw, name, names[:index]) for index, name in enumerate(names)),
        strategy=strategy,
        layout=draw.choice(["PerReplica", "PerReplica", "PerHost", "Single"]),
        **sometimes(draw, 0.2, envStrategy="DeviceColocate"),
        **sometimes(draw, 0.25, pools=[pool]),
        **sometimes(draw, 0.1, maxWorkersPerHost=12),
        **sometimes(draw, 0.2, topology=draw.choice([{"required": "zone"}, {"maxHostsPer": {"rack": 3}}])),
    )


def planned_cases(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        cluster, spec = cluster_of(draw), job_of(draw)
        try:
            outcome = plan(spec, cluster)
        except InvalidSpec:
            continue
        if not isinstance(outcome, Refusal):
            yield draw, spec, cluster, outcome


@pytest.fixture
def _no_exact_stage(monkeypatch):
    """As on a large cluster."""
    monkeypatch.setattr(stages, "_MOST_UNITS", 0)


@pytest.mark.usefixtures("_no_exact_stage")
@pytest.mark.parametrize("first", [0, 20, 40])
def test_the_greedy_search_plans_and_replans(first):
    cases = list(planned_cases(range(first, first + 20)))
    assert len(cases) >= 10
    for draw, spec, cluster, before in cases:
        assert plan(spec, replace(cluster, hosts=cluster.hosts[::-1])) == before
        assert groups_of(plan(spec, cluster, Previous(before))) == groups_of(before)
        if not before.groups:
            continue
        lost, old = draw.choice(before.hosts).name, groups_of(before)
        broken = frozenset(key for key, bundles in old.items() if any(each[0] == lost for each in bundles))
        after = plan(spec, without(cluster, lost), Previous(before, broken, repair=True))
        if not isinstance(after, Refusal):
            per_host = tuple(each.name for each in spec.components if each.per_host_of)
            healthy = [key for key in old.keys() - broken if not key.startswith(per_host)]
            assert {key: groups_of(after).get(key) for key in healthy} == {key: old[key] for key in healthy}


@pytest.mark.usefixtures("_no_exact_stage")
def test_copying_the_first_replicas_constraints_changes_no_plan(monkeypatch):
    cases = list(planned_cases(range(60, 90)))
    answers, has_copies = [], Units._has_copies
    monkeypatch.setattr(Units, "_has_copies", lambda *own: answers.append(has_copies(*own)) or False)
    for _, spec, cluster, made in cases:
        assert plan(spec, cluster) == made
    assert set(answers) == {True, False}


@pytest.mark.usefixtures("_no_exact_stage")
def test_engines_that_share_a_trainers_gpus_fill_one_rack_after_another():
    """A trainer lies over three engines, and would span more racks if the racks took turns."""
    train = component("train", replicas=2, workers=32, gpu=1)
    spec = job(train, component("rollout", replicas=8, workers=12, gpu=1), strategy="Colocate")
    made = planned(spec, grid(racks=8, hosts=4, gpus=8))
    visits = [rack for rack, _ in groupby(name.rpartition("-")[0] for name in hosts_of(made, "train"))]
    assert len(visits) == len(set(visits))


def test_a_program_with_long_rows_keeps_to_the_budget():
    """Presolving this job's program would take many times the whole budget."""
    shapes = [(8, 8)] * 4 + [(32, 2)] * 3 + [(8, 8), (32, 2)] * 7
    hosts = (
        host(f"r{rack}-h{index}", gpus, block=f"b{rack // 8}", rack=f"r{rack}")
        for rack, (count, gpus) in enumerate(shapes)
        for index in range(count)
    )
    train = component("train", workers=256, gpu=1, segments=[{"size": 8, **HOST}, {"size": 64, **RACK}])
    rollout = component("rollout", replicas=12, workers=16, gpu=1, topology=RACK)
    started = time.process_time()
    made = planned(job(train, rollout), inventory(*hosts))
    assert time.process_time() - started < 5
    assert len({each.domains for each in made.hosts}) == 7
