from collections import deque

import pytest
import ray

from rlplacement.client.gang import references_in


@pytest.mark.parametrize(
    "pack",
    [
        list,
        iter,
        set,
        deque,
        lambda each: dict(enumerate(each)),
        lambda each: dict(enumerate(each)).values(),
        lambda each: [[one, "saved", None] for one in each],
    ],
)
def test_a_hook_may_return_its_references_in_any_collection(pack):
    references = {ray.ObjectRef.from_random() for _ in range(2)}
    assert set(references_in(pack(references))) == references
