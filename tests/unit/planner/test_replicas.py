"""Surplus replicas, spare hosts, and repairs that mend only a part."""

import random
from dataclasses import replace

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.plan_codec import decode_plan, encode_plan
from rlplacement.api.replicas import count_replicas, replicas_of
from rlplacement.planner import Previous, Refusal, mend, plan, planning, validate
from rlplacement.planner.checker import misplaced_groups
from rlplacement.planner.replicas.spares import choose_spares
from tests.clusters import LEVELS, component, host, inventory, job, racks, without
from tests.planning.tight import tight_case
from tests.unit.planner.reading import RACK, groups_of, part, planned, refused, sketch

TRAIN = component("train", workers=2, gpu=4, topology=RACK)


def engines(replicas, least=None, hosts=1, **fields):
    return component(
        "rollout", replicas=replicas, minReplicas=least, workers=hosts, gpu=4, topology=RACK, **fields
    )


def numbers(made, name="rollout"):
    return list(replicas_of(part(made, name)))


def hosts_by_group(made):
    return {key: [bundle[0] for bundle in bundles] for key, bundles in groups_of(made).items()}


def after_losing(made, cluster, *lost):
    broken = frozenset(key for key, hosts in hosts_by_group(made).items() if set(hosts) & set(lost))
    return without(cluster, *lost), Previous(made, broken, repair=True)


def changed(old, new):
    """The keys of the groups that were removed, rebuilt or added."""
    before, after = groups_of(old), groups_of(new)
    return {key for key in before | after if before.get(key) != after.get(key)}


@pytest.mark.parametrize(("hosts", "placed"), [(4, 2), (5, 3), (9, 7), (10, 8), (12, 8)])
def test_as_much_surplus_is_placed_as_fits(hosts, placed):
    assert numbers(planned(job(TRAIN, engines(8, 2)), racks([4] * hosts))) == list(range(placed))


def test_a_refusal_is_about_the_minimum():
    assert "16 GPUs" in refused(job(TRAIN, engines(8, 2)), racks([4] * 3)).reason


def test_surplus_never_costs_the_trainer_a_preference():
    train = component("train", workers=2, gpu=4, topology={"preferred": "rack"})
    made = planned(job(train, engines(2, 1, hosts=2)), racks([4] * 3, [4] * 3))
    assert (numbers(made), made.broken_preferences) == ([0], ())


def test_the_needed_replicas_do_not_take_a_zone_that_is_too_small_for_the_rest():
    small = [host(f"a{index}", zone="a") for index in range(3)]
    large = [host(f"b{index}", zone="b") for index in range(5)]
    made = planned(job(TRAIN, engines(6, 1), topology={"required": "zone"}), inventory(*small, *large))
    assert numbers(made) == [0, 1, 2]


def test_a_lost_engine_leaves_a_gap_and_returns_under_its_number():
    spec, cluster = job(TRAIN, engines(4, 2), component("env", perHostOf="rollout")), racks([4] * 6)
    first = planned(spec, cluster)
    (lost,) = hosts_by_group(first)["rollout-1"]
    second = planned(spec, *after_losing(first, cluster, lost))
    assert numbers(second) == [0, 2, 3]
    assert changed(first, second) == {"rollout-1", "env-1"}
    assert decode_plan(encode_plan(second)) == second
    rollout = part(second, "rollout").workers
    assert all(rollout[each.peers[0]].host == each.host for each in part(second, "env").workers)
    third = planned(spec, cluster, Previous(second, repair=True))
    assert (numbers(third), hosts_by_group(third)["rollout-1"]) == ([0, 1, 2, 3], [lost])
    assert not changed(second, third) & groups_of(second).keys()


def test_the_trainer_takes_the_host_of_one_engine_in_its_own_rack():
    spec, cluster = job(TRAIN, engines(6, 3)), racks([4] * 4, [4] * 4)
    first = planned(spec, cluster)
    kept, lost = hosts_by_group(first)["train-0"]
    second = planned(spec, *after_losing(first, cluster, lost))
    (engine,) = changed(first, second) - {"train-0"}
    assert hosts_by_group(second)["train-0"] == [kept, *hosts_by_group(first)[engine]]


def test_an_idle_host_is_taken_before_an_engines():
    spec, cluster = job(TRAIN, engines(2, 1)), racks([4] * 5)
    first = planned(spec, cluster)
    second = planned(spec, *after_losing(first, cluster, hosts_by_group(first)["train-0"][0]))
    assert changed(first, second) == {"train-0"}


def test_an_edit_gives_up_surplus_before_it_rebuilds_anything():
    cluster = racks([4] * 6)
    first = planned(job(TRAIN, engines(4, 2)), cluster)
    second = planned(job(TRAIN, engines(4, 2), component("reward", gpu=4)), cluster, Previous(first))
    assert changed(first, second) == {"rollout-3", "reward-0"}


@pytest.mark.parametrize(("scaled", "left"), [(3, [0, 2, 3]), (2, [0, 2]), (1, [0]), (0, [])])
def test_scaling_down_keeps_the_numbers_of_the_replicas_that_stay(scaled, left):
    spec, cluster = job(TRAIN, engines(4, 2)), racks([4] * 6)
    first = planned(spec, cluster)
    cluster, previous = after_losing(first, cluster, *hosts_by_group(first)["rollout-1"])
    second = planned(spec, cluster, previous)
    smaller = job(TRAIN, engines(4, 2), scale={"component": "rollout", "replicas": scaled})
    third = planned(smaller, cluster, Previous(second, repair=True))
    assert numbers(third) == left
    assert groups_of(third).items() <= groups_of(second).items()


@pytest.mark.parametrize("least", [None, 2])
def test_replicas_that_are_tied_are_dropped_from_the_end_even_if_another_is_broken(least):
    cluster = racks([4] * 3)
    first = planned(job(engines(3), layout="PerHost"), cluster)
    cluster, previous = after_losing(first, cluster, "r0-h0")
    second = planned(job(engines(2, least), layout="PerHost"), cluster, Previous(first, previous.broken))
    assert (numbers(second), sketch(second)) == ([0, 1], {"rollout": "r0-h2 | r0-h1"})


def test_the_one_idle_host_goes_to_the_trainer_and_the_broken_engine_stays_as_it_is():
    selector = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["a", "b"]}]}
    spec = job(engines(2, nodeSelector=selector), TRAIN, component("env", perHostOf="rollout"))
    cluster = racks([4] * 5, labels={"pool": "b"})
    first = planned(spec, cluster)
    lost = hosts_by_group(first)["train-0"][0], hosts_by_group(first)["rollout-0"][0]
    damaged = after_losing(first, cluster, *lost)
    assert isinstance(plan(spec, *damaged), Refusal)
    second = mend(spec, *damaged)
    assert changed(first, second) == {"train-0"}
    assert lost[0] not in hosts_by_group(second)["train-0"]


def test_the_survivors_of_two_engines_make_one():
    spec, cluster = job(engines(2, hosts=2)), racks([4] * 4)
    first = planned(spec, cluster)
    (lost, kept), (also_lost, also_kept) = hosts_by_group(first).values()
    damaged = after_losing(first, cluster, lost, also_lost)
    assert mend(spec, *damaged, take_from_broken=False) is None
    second = mend(spec, *damaged)
    assert hosts_by_group(second) == {"rollout-0": [also_kept, kept]}
    third = planned(spec, cluster, Previous(second, repair=True))
    assert changed(second, third) == {"rollout-1"}


def test_an_engine_never_takes_the_hosts_of_a_broken_trainer():
    spec = job(component("train", workers=4, gpu=4, topology=RACK), engines(1))
    cluster = racks([4] * 5)
    first = planned(spec, cluster)
    lost = *hosts_by_group(first)["train-0"][:2], *hosts_by_group(first)["rollout-0"]
    assert mend(spec, *after_losing(first, cluster, *lost)) is None


@pytest.mark.parametrize("layout", ["PerReplica", "PerHost"])
def test_an_engine_is_mended_though_the_trainer_cannot_be(layout):
    spec, cluster = (
        job(component("train", workers=3, gpu=4, topology=RACK), engines(1), layout=layout),
        racks([4] * 3, [4] * 2),
    )
    first = planned(spec, cluster)
    second = mend(spec, *after_losing(first, cluster, "r0-h0", "r1-h0"))
    assert sketch(second) == {"train": "r0-h0 r0-h1 r0-h2", "rollout": "r1-h1"}


SPARE = {"spareHostsPer": {"rack": 1}}


def spares(spec, made, cluster):
    return sorted(each.host.name for each in choose_spares(spec, made, cluster))


def test_each_rack_in_use_keeps_a_spare_which_surplus_leaves_alone():
    spec, cluster = job(TRAIN, engines(8, 1), repair=SPARE), racks([4] * 4, [4] * 3)
    made = planned(spec, cluster)
    assert (numbers(made), spares(spec, made, cluster)) == ([0, 1, 2], ["r0-h3", "r1-h2"])


def test_a_job_that_needs_every_host_runs_without_spares():
    spec, cluster = job(TRAIN, engines(1), repair=SPARE), racks([4] * 3)
    assert spares(spec, planned(spec, cluster), cluster) == []


def test_a_host_that_is_too_small_to_replace_another_is_no_spare():
    spec, cluster = job(TRAIN, repair=SPARE), racks([4, 4, 2])
    assert spares(spec, planned(spec, cluster), cluster) == []


@pytest.mark.parametrize("key", ["train-0", "rollout-1"])
def test_a_spare_replaces_a_lost_host(key):
    spec, cluster = job(TRAIN, engines(2, 1), repair=SPARE), racks([4] * 5)
    first = planned(spec, cluster)
    second = planned(spec, *after_losing(first, cluster, hosts_by_group(first)[key][0]))
    assert changed(first, second) == {key}
    assert "r0-h4" in hosts_by_group(second)[key]


@pytest.mark.parametrize(
    ("parts", "fields", "error"),
    [
        ([engines(2, 3)], {}, r"components\[0\].minReplicas: 3 is more than replicas"),
        ([engines(2, 0)], {}, "minReplicas: must be at least 1, as the job would otherwise have no worker"),
        ([TRAIN, engines(2, 1)], {"strategy": "Colocate"}, "shares GPUs with another component"),
        ([TRAIN, engines(2, 1)], {"layout": "PerHost"}, "the layout is PerHost"),
        ([component("env", replicas=8, minReplicas=4, gpu=0.25)], {}, "share GPUs with each other"),
        ([engines(2, 1), component("env", near={"component": "rollout", **RACK})], {}, "required to be near"),
        ([TRAIN], {"scale": {"component": "trian"}}, "spec.scale.component: .* did you mean 'train'"),
        (
            [TRAIN],
            {"scale": {"component": "train", "replicas": 0}},
            "spec.scale.replicas: must be at least 1",
        ),
        ([TRAIN], {"scale": {"component": "train", "replicas": 200_000}}, "more than the limit"),
        ([TRAIN], {"repair": {"spareHostsPer": {"host": 1}}}, "spareHostsPer.host: there is no level"),
        ([TRAIN], {"repair": {"evacuate": True, "replan": False}}, "spec.repair.evacuate: moves groups"),
    ],
)
def test_a_contradiction_names_its_field(parts, fields, error):
    with pytest.raises(InvalidSpec, match=error):
        validate(job(*parts, **fields), LEVELS)


@pytest.mark.parametrize("seed", range(40))
def test_losses_and_returns_never_rebuild_what_is_healthy_and_needed(seed):
    rng = random.Random(seed)
    least, size = rng.choice([None, 1, 2]), rng.choice([1, 2])
    spec = job(
        TRAIN,
        engines(3, least, hosts=size),
        component("env", replicas=2, near={"component": "rollout", "preferred": "rack"}),
    )
    cluster = racks([4] * 4, [4] * 4, [4] * rng.choice([1, 2]))
    made = planned(spec, cluster)
    for _ in range(6):
        lost = rng.sample([each.name for each in cluster.hosts], rng.randrange(4))
        left, previous = after_losing(made, cluster, *lost)
        outcome = plan(spec, left, previous, explain=False)
        new = (mend(spec, left, previous) or made) if isinstance(outcome, Refusal) else outcome
        disturbed = (changed(made, new) & groups_of(made).keys()) - previous.broken
        (_, rollout, _) = count_replicas(spec, made, previous.broken)
        assert all(key.startswith("rollout") for key in disturbed)
        assert len(disturbed) <= max(0, rollout.placed - rollout.needed)
        assert not misplaced_groups(spec, {each.name: each for each in left.hosts}, new)
        devices = [
            (bundle.host, gpu) for group in new.groups for bundle in group.bundles for gpu in bundle.gpus
        ]
        assert len(devices) == len(set(devices))
        assert [f"rollout-{number}" for number in numbers(new)] == sorted(
            key for key in groups_of(new) if "rollout" in key
        )
        made = new


@pytest.mark.parametrize("seed", range(6))
def test_racks_that_are_replaced_by_identical_ones_cost_no_engine(seed):
    spec, cluster, _ = tight_case(seed, "sizes", 150, 1.0)
    made = planned(spec, cluster)
    halved = (each.model_copy(update={"min_replicas": each.replicas // 2}) for each in spec.components[1:])
    spec = spec.model_copy(update={"components": (spec.components[0], *halved)})
    replaced = random.Random(seed).sample(sorted({each.domains for each in made.hosts}), 4)
    old = [each for each in cluster.hosts if each.domains in replaced]
    left, previous = after_losing(made, cluster, *(each.name for each in old))
    new = (replace(each, name=f"new-{each.name}", node=f"new-{each.name}") for each in old)
    repaired = planned(spec, inventory(*left.hosts, *new), previous)
    assert [len(each.workers) for each in repaired.components] == [
        len(each.workers) for each in made.components
    ]
    assert changed(made, repaired) <= previous.broken


def test_a_trainer_takes_a_rack_from_the_engines_in_one_search(monkeypatch):
    spec, cluster = (
        job(component("train", workers=4, gpu=4, topology=RACK), engines(60, 8)),
        racks(*[[4] * 4] * 16),
    )
    made = planned(spec, cluster)
    searches, search = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda *case, **how: searches.append(1) or search(*case, **how))
    repaired = planned(spec, *after_losing(made, cluster, *hosts_by_group(made)["train-0"]))
    assert (len(numbers(repaired)), len(searches), repaired.optimal) == (56, 1, False)
