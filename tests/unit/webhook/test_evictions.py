"""The answer as the API server gets it. `tests/simulation/test_drains.py` has when it is given."""

from rlplacement.webhook.verdict import Verdict, review


def test_a_held_eviction_gets_the_status_on_which_drains_try_again():
    response = review({"uid": "u"}, Verdict("held", try_again_because="not yet"))["response"]
    status = {"code": 429, "reason": "TooManyRequests", "message": "not yet"}
    assert response == {"uid": "u", "allowed": False, "status": status}
