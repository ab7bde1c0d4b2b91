"""Packing by patterns, with the other searches turned off, against exact answers."""

import pytest

from rlplacement.planner import plan, search
from rlplacement.planner.greedy.attempts import Attempts
from rlplacement.planner.refusal.remedies import Remedies
from tests.planning.cases import fragmented, mixed
from tests.planning.oracle import optimum
from tests.planning.verdicts import (
    IMPOSSIBLE,
    REFUSED,
    brute_force_verdict,
    consistent_tiny_cases,
    tally,
    verdict,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _only_patterns(monkeypatch):
    monkeypatch.setattr(Attempts, "_run", lambda *_, **__: None)
    monkeypatch.setattr(search, "solve_exactly", lambda _problem, best, _budget: (best, False))
    monkeypatch.setattr(Remedies, "find", lambda *_, **__: [])


def test_no_proof_or_bound_is_untrue_whatever_the_features():
    cases = {seed: case for seed, *case in consistent_tiny_cases([*range(250), 757, 791])}
    counts, _ = tally(lambda seed: brute_force_verdict(*cases[seed]), cases)
    assert counts[IMPOSSIBLE] > 20
    assert counts[REFUSED] < len(cases) / 20


@pytest.mark.long
@pytest.mark.parametrize("case_of", [fragmented, mixed])
def test_partly_used_hosts_are_packed(case_of):
    def judge(seed):
        spec, cluster = case_of(seed)
        return verdict(spec, plan(spec, cluster), optimum(spec, cluster))

    counts, short = tally(judge, range(1_000, 1_025))
    assert counts[REFUSED] == 0, short
