import json
import tracemalloc

import pytest

from rlplacement.api.memory import bytes_in_memory
from rlplacement.controller.quota import MAX_ANSWERS_MIB, KeptAnswers
from rlplacement.reservation.dashboard import RayError
from rlplacement.topology.ray_state import RayGroup

CAP = MAX_ANSWERS_MIB * 2**20


@pytest.mark.parametrize(
    "fields",
    [{}, {"name": "x" * 5000}, {"bundles": [{}] * 50}, {"bundles": [{f"r{n}": n + 0.5 for n in range(50)}]}],
    ids=["short", "long name", "empty bundles", "many resources"],
)
def test_the_measure_is_close_to_what_python_allocates(fields):
    text = json.dumps([{"id": f"id-{n}", "name": "group", "state": "CREATED"} | fields for n in range(500)])
    tracemalloc.start()
    try:
        groups = tuple(RayGroup(**row) for row in json.loads(text))
        allocated = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert bytes_in_memory(groups) == pytest.approx(allocated, rel=0.25)


@pytest.fixture
def clusters():
    pair = [KeptAnswers(lambda: sum(each.total for each in pair)) for _ in range(2)]
    return pair


def test_a_full_namespace_takes_answers_that_are_small_or_no_larger_than_before(clusters):
    first, second = clusters
    first.add("nodes", CAP)
    second.add("nodes", 1000)
    first.add("nodes", CAP)
    with pytest.raises(RayError, match="256 MiB"):
        second.add("groups", 2**20)
    assert (first.total, second.total) == (CAP, 1000)


def test_a_smaller_answer_frees_no_room_until_its_poll_has_succeeded(clusters):
    first, second = clusters
    first.add("nodes", CAP)
    first.add("nodes", 0)
    with pytest.raises(RayError):
        second.add("nodes", CAP)
    first.forget_earlier()
    second.add("nodes", CAP)
