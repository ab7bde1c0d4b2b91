"""A replica stays on whole GPUs of one kind."""

import random
from dataclasses import replace

import pytest

from rlplacement.planner import Previous, Refusal, mend, plan
from rlplacement.planner.replicas.spares import choose_spares
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKind
from tests.clusters import component, host, inventory, job, without
from tests.planning.brute_force import assignments, is_valid, valid_peers
from tests.planning.cost import assignment_of, runs
from tests.planning.ranges import pool_gpus
from tests.planning.verdicts import consistent_tiny_cases
from tests.unit.planner.reading import RACK, groups_of, hosts_of, planned, refused

PRODUCT = "nvidia.com/gpu.product"
KINDS = {
    "h": {"labels": {PRODUCT: "H100"}},
    "a": {"labels": {PRODUCT: "A100"}},
    "m": {"resource": "amd.com/gpu"},
    "s": {"labels": {PRODUCT: "H100", "nvidia.com/gpu.replicas": "4"}, "gpus": 16},
}
TRAIN = component("train", workers=8, gpu=1)


def cluster_of(*racks):
    """Each letter is a host with 4 GPUs of that kind, named by its position and letter."""
    places = [(f"r{rack}", letter) for rack, letters in enumerate(racks) for letter in letters]
    return inventory(
        *(host(f"{at}{letter}", rack=rack, **KINDS[letter]) for at, (rack, letter) in enumerate(places))
    )


def kinds_by_replica(made, name, workers):
    letters = [each[-1] for each in hosts_of(made, name)]
    return sorted("".join(sorted(set(letters[at : at + workers]))) for at in range(0, len(letters), workers))


def planned_without_kinds(spec, cluster):
    hosts = tuple(replace(each, gpu_kind=UNKNOWN_KIND) for each in cluster.hosts)
    return planned(spec, replace(cluster, hosts=hosts))


@pytest.mark.parametrize("other", "ams")
def test_a_trainer_passes_over_unlike_gpus(other):
    made = planned(job(TRAIN), cluster_of(f"h{other}h"))
    assert (sorted(set(hosts_of(made, "train"))), made.broken_preferences) == (["0h", "2h"], ())


def test_like_gpus_count_for_more_than_a_rack_and_the_plan_claims_no_proof():
    made = planned(job(TRAIN), cluster_of("ha", "h"))
    assert (kinds_by_replica(made, "train", 8), made.optimal) == (["h"], False)


def test_replicas_take_different_kinds_to_fill_the_cluster():
    rollout = component("rollout", replicas=6, workers=8, gpu=1, topology=RACK)
    made = planned(job(rollout), cluster_of("hamham", "ahahhh"))
    assert kinds_by_replica(made, "rollout", 8) == [*"aahhhm"]


@pytest.mark.parametrize("letters", ["hahah", "ahaha"])
def test_each_component_gets_the_kind_that_leaves_the_other_enough(letters):
    made = planned(job(TRAIN, component("rollout", workers=12, gpu=1)), cluster_of(letters))
    assert kinds_by_replica(made, "rollout", 12) == [letters[0]]
    assert kinds_by_replica(made, "train", 8) == [letters[1]]


def test_components_that_share_gpus_move_together():
    spec = job(TRAIN, component("rollout", replicas=2, workers=4, gpu=1), strategy="Colocate")
    assert kinds_by_replica(planned(spec, cluster_of("hah")), "rollout", 4) == ["h", "h"]


def test_a_worker_that_asks_for_a_fraction_may_have_a_slice():
    made = planned(job(component("env", workers=32, gpu=0.5)), cluster_of("hshhh"))
    assert (set(hosts_of(made, "env")), made.broken_preferences) == ({"1s"}, ())


def test_models_are_mixed_only_as_a_last_resort_which_the_plan_reports():
    made = planned(job(TRAIN), cluster_of("hma"))
    assert kinds_by_replica(made, "train", 8) == ["ah"]
    assert made.broken_preferences == (
        "train: 1 of 1 replicas are not on whole GPUs of one kind, but on A100 and H100",
    )


def test_makers_are_never_mixed():
    refusal = refused(job(TRAIN), cluster_of("hm"))
    assert refusal.reason.startswith("a replica of train needs GPUs of one maker")


@pytest.mark.parametrize("letters", ["hhm", "hhmm", "mhh"])
@pytest.mark.parametrize("fields", [{}, {"repair": {"spareHostsPer": {"rack": 1}}}])
def test_a_remedy_counts_only_on_the_gpus_of_one_maker(letters, fields):
    reason = refused(job(component("train", workers=16, gpu=1), **fields), cluster_of(letters)).reason
    assert reason.endswith(
        "add 2 hosts with 4 free GPUs (H100) each in 1 new rack; or lower the workers of train from 16 to 8."
    )


def test_a_repair_replaces_a_host_by_a_like_one():
    made = planned(job(TRAIN), cluster_of("hh"))
    cluster = without(cluster_of("hha", "h"), "1h")
    repaired = planned(job(TRAIN), cluster, Previous(made, frozenset({"train-0"}), repair=True))
    assert sorted(set(hosts_of(repaired, "train"))) == ["0h", "3h"]


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("other", "ams")
def test_a_healthy_group_on_unlike_gpus_stays(other, repair):
    spec = job(component("train", workers=20 if other == "s" else 8, gpu=1))
    older = planned_without_kinds(spec, cluster_of(f"h{other}"))
    again = planned(spec, cluster_of(f"h{other}hhhhh"), Previous(older, repair=repair))
    assert groups_of(again) == groups_of(older)


def test_a_spare_is_of_the_kind_that_it_would_replace():
    spec, cluster = job(TRAIN, repair={"spareHostsPer": {"rack": 1}}), cluster_of("hhha")
    assert [each.host.name for each in choose_spares(spec, planned(spec, cluster), cluster)] == ["2h"]


def test_a_lost_host_of_a_group_that_waits_is_of_no_other_kind():
    spec, cluster = job(TRAIN | {"topology": RACK}, component("rollout", gpu=4)), cluster_of("hhh")
    made = planned(spec, cluster)
    left = without(cluster_of("hhh", "h"), hosts_of(made, "train")[0], *hosts_of(made, "rollout"))
    mended = mend(spec, left, Previous(made, frozenset({"train-0", "rollout-0"}), repair=True))
    assert (hosts_of(mended, "rollout"), mended.broken_preferences) == (["3h"], ())


@pytest.mark.slow
def test_on_tiny_clusters_no_replica_is_on_unlike_gpus_unless_brute_force_finds_no_other_way():
    def is_on_like_gpus(spec, assignment, kinds):
        on_gpus = (each for each in spec.components if each.resources.gpu)
        replicas = (run for each in on_gpus for run in runs(assignment[each.name], each.workers))
        return all(len({kinds[each.name] for each in replica}) == 1 for replica in replicas)

    unavoidable = 0
    for seed, spec, cluster in consistent_tiny_cases(range(200, 500)):
        draw = random.Random(seed)
        kinds = {each.name: GpuKind("NVIDIA", draw.choice("ab")) for each in cluster.hosts}
        cluster = inventory(*(replace(each, gpu_kind=kinds[each.name]) for each in cluster.hosts))
        outcome = plan(spec, cluster, explain=False)
        if not isinstance(outcome, Refusal) and not is_on_like_gpus(spec, assignment_of(outcome), kinds):
            like = (each for each in assignments(spec, cluster) if is_on_like_gpus(spec, each, kinds))
            valid = (each for each in like if is_valid(spec, cluster.levels, each, pool_gpus(spec)))
            assert not any(valid_peers(spec, cluster.levels, each) for each in valid), seed
            unavoidable += 1
    assert unavoidable > 5
