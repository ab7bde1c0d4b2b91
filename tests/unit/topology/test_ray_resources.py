from dataclasses import replace

import pytest

from rlplacement.topology.ray_resources import free_inventory, has_unexplained_use
from rlplacement.topology.ray_state import RayActor, RayGroup, Survey
from tests.clusters import LEVELS
from tests.snapshots import UID, live

HOST = live("a1")


def survey(available, **gpus_by_group):
    groups = [
        RayGroup(
            id=name,
            name=name,
            owner=UID if name == "ours" else None,
            state="CREATED",
            bundles=[{"GPU": gpus}],
            nodes=[HOST.ray.id],
        )
        for name, gpus in gpus_by_group.items()
    ]
    node = replace(HOST.ray, available={"GPU": available, "CPU": 8})
    return Survey(nodes=[node], groups=groups, published=None, sequence=0)


def actors(*gpus):
    return [RayActor(id=str(n), node=HOST.ray.id, resources={"GPU": each}) for n, each in enumerate(gpus)]


@pytest.mark.parametrize(
    ("seen", "others", "free"),
    [
        (survey(1, ours=2, theirs=1), [], 3),
        # Ray's count has not caught up with a new group yet.
        (survey(4, ours=2), [], 4),
        (survey(4, theirs=3), [], 1),
        # 2.2 GPUs are free in sum, but three are partly used.
        (survey(2.2), actors(0.6, 0.6, 0.6), 1),
        # A task holds the fourth.
        (survey(1.2), actors(0.6, 0.6, 0.6), 0),
        (survey(3), actors(0.5, 0.5), 3),
    ],
)
def test_free_gpus_are_the_whole_ones_that_are_unused_or_ours(seen, others, free):
    assert free_inventory([HOST], LEVELS, seen, UID, others).hosts[0].gpus == free


def test_use_that_no_group_or_actor_explains_may_end_unseen():
    assert not has_unexplained_use(survey(1, theirs=2), actors(1))
    assert has_unexplained_use(survey(1, theirs=2), [])
