"""Strategies, ranges, bundles and groups."""

import pytest

from rlplacement.planner import Previous, Refusal, plan
from tests.clusters import GIB, component, grid, host, inventory, job, racks, without
from tests.unit.planner.reading import (
    HOST,
    RACK,
    devices_of,
    groups_of,
    hosts_of,
    part,
    planned,
    refused,
    sketch,
)

ROLES = (
    component("actor", workers=8, gpu=1),
    component("critic", workers=4, gpu=1),
    component("env", replicas=2, gpu=1),
    component("rollout", replicas=2, workers=2, gpu=1),
    component("judge", gpu=1),
)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "train 0-7, train 8-11, rollout 0-1, rollout 2-5, rollout 6"),
        ({"envStrategy": "DeviceColocate"}, "train 0-7, train 8-11, rollout 0-1, rollout 0-3, rollout 4"),
        ({"strategy": "Colocate"}, "main 0-7, main 0-3, main 0-1, main 2-5, main 6"),
        (
            {"strategy": "Colocate", "envStrategy": "DeviceColocate"},
            "main 0-7, main 0-3, main 0-1, main 0-3, main 4",
        ),
    ],
)
def test_a_strategy_writes_the_pools_and_ranges(fields, expected):
    made = planned(job(*ROLES, **fields), racks([8, 8, 8]))
    assert ", ".join(f"{each.pool} {each.gpu_range}" for each in made.components) == expected


def test_overlapping_workers_share_a_bundle_and_add_up():
    spec = job(
        component("train", workers=2, gpu=1, cpu=4, memory="1Gi"),
        component("rollout", replicas=2, gpu=0.5, cpu=1),
        strategy="Colocate",
    )
    assert groups_of(planned(spec, racks([2]))) == {
        "train-0": [("r0-h0", (0,), 6, GIB, ()), ("r0-h0", (1,), 4, GIB, ())]
    }


def test_a_multi_gpu_worker_has_one_bundle_unless_it_overlaps():
    spec = job(component("train", workers=2, gpu=2, cpu=3), component("rollout", gpu=1), strategy="Colocate")
    made = planned(spec, racks([4]))
    assert [bundle[1:3] for bundle in groups_of(made)["train-0"]] == [((0,), 3), ((1,), 0), ((2, 3), 3)]
    assert [(worker.gpus, worker.bundle_index) for worker in part(made, "train").workers] == [
        ((0, 1), 0),
        ((2, 3), 2),
    ]


def test_the_constraints_of_both_hold_where_ranges_overlap():
    # Runs of 2 and of 3 on one host each chain all six GPUs together.
    spec = job(
        component("train", workers=6, gpu=1, segments=[{"size": 2, **HOST}]),
        component("rollout", replicas=2, workers=3, gpu=1, topology=HOST),
        strategy="Colocate",
    )
    assert refused(spec, racks([4, 4])).proved
    assert sketch(planned(spec, racks([4, 6])))["train"] == "r0-h1*6"


def test_a_colocated_trainer_never_returns_to_a_host():
    spec = job(
        component("train", workers=16, gpu=1),
        component("rollout", replicas=2, workers=8, gpu=1),
        strategy="Colocate",
    )
    runs = sketch(planned(spec, racks([6, 6, 4])))["train"].split()
    assert sorted(runs) == ["r0-h0*6", "r0-h1*6", "r0-h2*4"]


def test_ranges_are_filled_in_the_order_written_and_gaps_are_not_reserved():
    spec = job(
        component("eval", workers=4, gpu=1, pool="p", gpuRange="8-9,0-1"),
        component("env", workers=2, gpu=1, pool="p", gpuRange="1,15"),
        strategy="Manual",
        pools=[{"name": "p", "hosts": 2, "gpusPerHost": 8}],
    )
    made = planned(spec, racks([2, 3]))
    assert devices_of(made, "eval") == [("r0-h1", 0), ("r0-h1", 1), ("r0-h0", 0), ("r0-h0", 1)]
    assert devices_of(made, "env") == [("r0-h0", 1), ("r0-h1", 2)]


def test_an_entry_amends_a_generated_pool():
    spec = job(component("train", workers=4, gpu=1), pools=[{"name": "train", "gpusPerHost": 2}])
    assert sketch(planned(spec, racks([8, 8]))) == {"train": "r0-h0*2 r0-h1*2"}


def test_hosts_alone_caps_the_hosts_of_a_pool():
    spec = job(component("train", workers=8, gpu=1), pools=[{"name": "train", "hosts": 2}])
    assert sketch(planned(spec, racks([2, 2, 2, 2], [4], [4]))) == {"train": "r1-h0*4 r2-h0*4"}


def test_an_exclusive_pool_has_its_racks_to_itself():
    parts = component("train", workers=4, gpu=1), component("rollout", workers=2, gpu=1)
    spec = job(*parts, pools=[{"name": "train", "exclusive": "rack"}])
    assert sketch(planned(spec, racks([4, 4], [2]))) == {"train": "r0-h0*4", "rollout": "r1-h0*2"}


@pytest.mark.parametrize("exclusive", ["train", "rollout"])
def test_a_pool_that_is_exclusive_by_host_keeps_others_off_the_pods_beside_its_own(exclusive):
    """The trainer cannot use the small pod on its node, which would save the engine a rack."""
    train = component("train", workers=4, gpu=1, topology=HOST)
    spec = job(
        train, component("rollout", workers=2, gpu=1), pools=[{"name": exclusive, "exclusive": "host"}]
    )
    cluster = inventory(host("large", 4, node="n"), host("beside", 2, node="n"), host("far", 2, rack="r1"))
    assert sketch(planned(spec, cluster)) == {"train": "large*4", "rollout": "far*2"}
    assert refused(spec, without(cluster, "far")).proved


def test_fractional_replicas_that_must_be_apart_each_start_a_gpu():
    made = planned(job(component("rollout", replicas=2, gpu=0.25, spread=RACK)), racks([1], [1]))
    assert devices_of(made, "rollout") == [("r0-h0", 0), ("r1-h0", 0)]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("PerReplica", {"train-0": 4, "rollout-0": 1, "rollout-1": 1, "buffer-0": 1}),
        ("PerHost", {"host-0": 5, "host-1": 2}),
        ("Single", {"all": 7}),
    ],
)
def test_layouts(layout, expected):
    spec = job(
        component("train", workers=4, gpu=1),
        component("rollout", replicas=2, gpu=1),
        component("buffer", perHostOf="train"),
        layout=layout,
    )
    assert {key: len(bundles) for key, bundles in groups_of(planned(spec, racks([4, 2]))).items()} == expected


def test_ray_default_gives_only_buffers_a_host():
    spec = job(
        component("train", workers=8, gpu=1, topology=HOST),
        component("buffer", replicas=2),
        component("store", role="Buffer", perHostOf="train"),
        strategy="RayDefault",
    )
    made = planned(spec, racks([4, 4]))
    assert made.groups == ()
    assert {worker.host for worker in part(made, "train").workers} == {None}
    assert hosts_of(made, "buffer") == hosts_of(made, "store") == ["r0-h0", "r0-h1"]


# The inputs that broke RLightning's own planner, with the GPUs that each reserves.
AWKWARD = {
    "a CPU-only head and mixed GPU counts": (
        inventory(host("head", 0, head=True), host("a", 8), host("b", 2), host("c", 4)),
        job(component("train", workers=10, gpu=1), component("eval", replicas=4, gpu=1)),
        14,
    ),
    "gaps in manual ranges": (
        grid(hosts=2, gpus=8),
        job(
            component("eval", replicas=8, gpu=1, pool="p", gpuRange="0-3, 8-11"),
            component("env", replicas=4, gpu=1, pool="p", gpuRange="6-7, 14-15"),
            strategy="Manual",
            pools=[{"name": "p", "hosts": 2, "gpusPerHost": 8}],
        ),
        12,
    ),
    "CPU-only env workers": (grid(), job(component("eval", gpu=1), component("env", replicas=32, cpu=1)), 1),
    "one 0.25-GPU worker": (grid(gpus=1), job(component("env", gpu=0.25)), 1),
    "three 0.5-GPU workers": (grid(gpus=2), job(component("env", replicas=3, gpu=0.5)), 2),
    "2-GPU train workers": (racks([3, 3, 3]), job(component("train", workers=3, gpu=2)), 6),
    "Colocate of 16 train, 8 eval and 8 env": (
        grid(hosts=2, gpus=8),
        job(
            component("train", workers=16, gpu=1),
            component("eval", replicas=8, gpu=1),
            component("env", replicas=8, gpu=1),
            strategy="Colocate",
        ),
        16,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_inputs(name):
    cluster, spec, gpus = AWKWARD[name]
    made = planned(spec, cluster)
    assert sum(len(bundle.gpus) for group in made.groups for bundle in group.bundles) == gpus
    assert made.optimal


SHARED_TRAINER = component("train", workers=16, gpu=1, segments=[{"size": 4, "required": "host"}])


@pytest.mark.parametrize("strictness", ["required", "preferred"])
@pytest.mark.parametrize(
    ("name", "fields", "gpu_range"),
    [
        ("scorer", {"replicas": 2, "gpu": 1}, "0,8"),
        ("scorer", {"replicas": 3, "workers": 2, "gpu": 1}, "0-1,4-5,10-11"),
        ("reward", {"replicas": 4, "gpu": 2}, "0-1,4-5,8-9,12-13"),
    ],
)
def test_spread_replicas_are_spaced_out_over_the_gpus_that_they_share(strictness, name, fields, gpu_range):
    spec = job(SHARED_TRAINER, component(name, spread={strictness: "host"}, **fields), strategy="Colocate")
    made = planned(spec, racks([4] * 4))
    assert part(made, name).gpu_range == gpu_range
    assert len(set(hosts_of(made, name))) == fields["replicas"]
    assert made.broken_preferences == ()


def test_other_components_fill_the_gaps_between_spread_replicas():
    rollout = component("rollout", replicas=6, workers=2, gpu=1, topology={"required": "host"})
    scorer = component("scorer", replicas=2, gpu=1, spread={"required": "host"})
    made = planned(job(SHARED_TRAINER, rollout, scorer, strategy="Colocate"), racks([4] * 4))
    assert [each.gpu_range for each in made.components] == ["0-15", "2-7,10-15", "0,8"]


def test_spread_envs_are_spaced_out_over_the_engines():
    rollout = component("rollout", replicas=2, workers=4, gpu=1, topology={"required": "host"})
    env = component("env", replicas=2, gpu=0.5, spread={"required": "host"})
    made = planned(job(rollout, env, envStrategy="DeviceColocate"), racks([4, 4]))
    assert hosts_of(made, "env") == ["r0-h0", "r0-h1"]


def test_nothing_is_proved_while_other_shared_gpus_might_do():
    """The scorers fit on GPUs 0, 12 and 18, which the strategy does not try."""
    train = component("train", workers=24, gpu=1, segments=[{"size": 12, "required": "rack"}])
    scorer = component("scorer", replicas=3, gpu=1, spread={"required": "host"})
    cluster = racks([12], [6, 6])
    written = [train | {"pool": "main", "gpuRange": "0-23"}, scorer | {"pool": "main", "gpuRange": "0,12,18"}]
    planned(job(*written, strategy="Manual"), cluster)
    outcome = plan(job(train, scorer, strategy="Colocate"), cluster)
    assert not (outcome.proved if isinstance(outcome, Refusal) else outcome.optimal)


@pytest.mark.parametrize("repair", [False, True])
def test_a_plan_with_spread_replicas_end_to_end_stays(repair):
    train, cluster = component("train", workers=8, gpu=1), racks([4, 4])
    scorer = component("scorer", replicas=2, gpu=1, spread={"required": "host"})
    written = [train | {"pool": "main", "gpuRange": "0-7"}, scorer | {"pool": "main", "gpuRange": "0-1"}]
    older = planned(job(*written, strategy="Manual"), cluster)
    again = planned(job(train, scorer, strategy="Colocate"), cluster, Previous(older, repair=repair))
    assert (again.groups, again.components) == (older.groups, older.components)
