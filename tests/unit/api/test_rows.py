"""A plan's workers and bundles are kept as columns, and must read like the tuples that they stand for."""

import pickle
from dataclasses import replace

from rlplacement.api.plan import Bundle, PlannedWorker
from rlplacement.api.plan_codec import decode_plan, encode_plan
from rlplacement.planner import plan
from tests.clusters import component, job, racks

SPEC = job(component("rollout", replicas=2, workers=2, gpu=1, cpu=2))
WORKERS = tuple(PlannedWorker(at // 2, at % 2, at // 2, (at % 2,), at // 2, at % 2) for at in range(4))


def test_workers_and_bundles_read_compare_and_hash_like_tuples():
    made = plan(SPEC, racks([2, 2]))
    workers, bundles = made.components[0].workers, made.groups[1].bundles
    assert (workers, workers[-1], workers[1:3], hash(workers)) == (
        WORKERS,
        WORKERS[3],
        WORKERS[1:3],
        hash(WORKERS),
    )
    assert bundles == (Bundle(1, (0,), 2, 0), Bundle(1, (1,), 2, 0)) != made.groups[0].bundles


def test_a_plan_of_plain_tuples_is_the_same_plan():
    made = plan(SPEC, racks([2, 2]))
    plain = replace(
        made,
        groups=tuple(group._replace(bundles=tuple(group.bundles)) for group in made.groups),
        components=(replace(made.components[0], workers=WORKERS),),
    )
    assert (plain, encode_plan(plain)) == (made, encode_plan(made))


def test_a_plan_with_some_of_the_groups_has_only_their_bundles():
    made = plan(SPEC, racks([2, 2]))
    for groups in (made.groups[:1], made.groups[1:], made.groups[::-1]):
        assert replace(made, groups=groups).bundles == tuple(each for own in groups for each in own.bundles)


def test_planning_and_storing_make_no_object_for_a_rank(monkeypatch):
    monkeypatch.delattr("rlplacement.api.rows.Rows._rows")
    text = encode_plan(pickle.loads(pickle.dumps(plan(SPEC, racks([2, 2])))))
    assert encode_plan(decode_plan(text)) == text
