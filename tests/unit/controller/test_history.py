from types import SimpleNamespace

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.history import decode_history, encode_history
from rlplacement.api.names import check_placement_name, history_name
from rlplacement.controller.cache import Cache
from rlplacement.controller.history.loop import HistoryController
from rlplacement.controller.objects import RLPlan
from tests.snapshots import placement
from tests.unit.api.test_frozen_formats import HISTORY


@pytest.mark.parametrize(("is_running", "seconds_to_stop"), [(True, 40), (False, None)])
def test_a_new_leader_has_the_stored_history_and_the_progress_of_a_job_that_runs(is_running, seconds_to_stop):
    cache, job = Cache(), placement()
    histories = HistoryController(SimpleNamespace(cache=cache), lambda _: None)
    assert (histories.history_of(job), histories.progress_of(job)) == (None, None)
    history = decode_history(HISTORY).model_copy(update={"is_counting": is_running})
    identity = {"namespace": job.namespace, "name": history_name(job.uid), "uid": "h"}
    cache.plans.put(RLPlan(**identity, owner_uid=job.uid, raw_spec=encode_history(history)))
    assert histories.history_of(job) == history
    assert getattr(histories.progress_of(job), "seconds_to_stop", None) == seconds_to_stop


def test_no_placement_may_take_the_name_of_a_history():
    with pytest.raises(InvalidSpec, match="kept for a placement's history"):
        check_placement_name(history_name("0f8fad5b-d9cb-469f-a165-70867728950e"))
