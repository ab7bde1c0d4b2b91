from dataclasses import replace

from rlplacement.planner.checker import misplaced_groups
from tests.clusters import component, host, inventory, job
from tests.planning.drawing import draw

#  rack p [a, b]   rack q [c, d]
CLUSTER = inventory(host("a", rack="p"), host("b", rack="p"), host("c", rack="q"), host("d", rack="q"))
RACK = {"required": "rack"}


def judge(spec, lost="", **moves):
    """Replica 0 is on a and b, and replica 1 on c and d. `moves` gives hosts their new places."""
    plan = draw(spec, CLUSTER, **{each.name: "a b c d" for each in spec.components})
    now = {each.name: each for each in CLUSTER.hosts if each.name not in lost}
    return misplaced_groups(
        spec, now | {name: host("replacement", **place) for name, place in moves.items()}, plan
    )


def rollout(name="rollout", **fields):
    return component(name, replicas=2, workers=2, gpu=1, **fields)


def test_a_replacement_in_the_same_rack_is_fine_whatever_it_has_free():
    assert judge(job(rollout(topology=RACK, spread=RACK)), a={"rack": "p", "gpus": 0}) == {}


def test_a_replacement_in_another_rack_splits_its_replica():
    assert judge(job(rollout(topology=RACK)), a={"rack": "q"}) == {
        "rollout-0": "ranks 0-1 of rollout replica 0 must be in one rack, and span 2"
    }


def test_a_replica_may_move_whole():
    assert judge(job(rollout(topology=RACK, spread=RACK)), a={"rack": "s"}, b={"rack": "s"}) == {}


def test_preferences_do_not_count():
    assert judge(job(rollout(topology={"preferred": "rack"})), a={"rack": "q"}) == {}


def test_a_lost_host_constrains_nothing():
    spec = job(rollout(topology=RACK, spread=RACK), topology={"required": "zone"})
    assert judge(spec, lost="b", a={"rack": "s"}) == {}
    assert judge(spec, lost="cd", a={"rack": "q"}, b={"rack": "q"}) == {}
    assert judge(spec, lost="abcd") == {}


def test_replacements_with_no_label_are_neither_close_nor_far():
    unknown = {"a": {"rack": None}, "b": {"rack": None}}
    assert list(judge(job(rollout(topology=RACK)), **unknown)) == ["rollout-0"]
    assert list(judge(job(rollout(spread=RACK)), **unknown)) == ["rollout-0"]


def test_the_replica_that_moved_in_breaks_the_spread():
    assert list(judge(job(rollout(spread=RACK)), d={"rack": "p"})) == ["rollout-1"]
    assert list(judge(job(rollout(spread={"required": "host"})), d={"rack": "q", "node": "a"})) == [
        "rollout-1"
    ]


def test_only_a_move_at_the_constraints_own_level_is_blamed():
    spec = job(rollout(), topology={"required": "zone"})
    assert list(judge(spec, a={"rack": "s"}, c={"zone": "far"})) == ["rollout-1"]


def test_the_host_that_moved_in_breaks_the_cap():
    assert list(judge(job(rollout(), topology={"maxHostsPer": {"rack": 2}}), c={"rack": "p"})) == [
        "rollout-1"
    ]


def test_the_group_that_moved_breaks_near_and_exclusive():
    components = component("train", gpu=1), component("env", near={"component": "train", "required": "block"})
    spec = job(*components, pools=[{"name": "train", "exclusive": "rack"}])
    plan = draw(spec, CLUSTER, train="a", env="c")
    now = {each.name: each for each in CLUSTER.hosts}
    assert list(misplaced_groups(spec, now | {"a": host("a", block="far")}, plan)) == ["train-0"]
    assert list(misplaced_groups(spec, now | {"c": replace(now["b"], name="c")}, plan)) == ["env-0"]


def test_all_are_blamed_if_none_has_moved():
    assert list(judge(job(rollout(), topology=RACK))) == ["rollout-0", "rollout-1"]


def test_a_selector_is_held_against_a_new_node_and_never_against_the_planned_one():
    fast = {"matchLabels": {"network": "fast"}}
    spec = job(component("train", gpu=1, nodeSelector=fast), component("env"))
    plan = draw(spec, CLUSTER, train="a", env="a")

    def judge_on(now):
        return misplaced_groups(spec, {"a": now}, plan)

    assert judge_on(host("a", node="new", labels={"network": "fast"})) == {}
    for labels in ({"network": "slow"}, {}):
        assert judge_on(host("a", node="new", labels=labels)) == {
            "train-0": "node new does not match the nodeSelector of train"
        }
        assert judge_on(host("a", labels=labels)) == {}
    assert judge_on(replace(host("a", node="new"), labels={})) == {}
