"""Limits the work of one plan, refusal or steering pass, so that no input costs far more than an easy one.

Work is counted, never timed, so the same input gives the same result on every machine. Each stage counts in
its own terms, scaled so that one unit takes about a microsecond of an ordinary core.
"""

from bisect import bisect_left
from collections.abc import Callable

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.inputs.pools import worker_count

# A hard job may take this many times the work of an easy one of its size, or this much if that is more.
_EASY_PLANS = 3
_LEAST_WORK = 2_000_000


class GaveUp(Exception):
    """The search has spent its budget, or cannot take on this problem. It proves nothing."""


class Budget:
    """What is charged to a budget is also charged to the one that it is a `part` of."""

    def __init__(self, work: int, whole: "Budget | None" = None) -> None:
        self.left, self._whole = work, whole

    @staticmethod
    def for_job(spec: PlacementSpec, hosts: int) -> "Budget":
        return Budget(max(_LEAST_WORK, _EASY_PLANS * easy_plan(spec, hosts)))

    @property
    def is_spent(self) -> bool:
        return self.left <= 0

    def part(self, share: float) -> "Budget":
        return Budget(int(self.left * share), self)

    def charge(self, work: int) -> None:
        self.left -= work
        if self._whole:
            self._whole.charge(work)

    def spend(self, work: int) -> None:
        """Charges for work that is about to be done, or raises GaveUp if too little is left for it."""
        if work > self.left:
            raise GaveUp
        self.charge(work)


def easy_plan(spec: PlacementSpec, hosts: int) -> int:
    """Estimates the work of planning a job of this size that fits at the first attempt."""
    return 1_000 + 8 * sum(map(worker_count, spec.components)) + 12 * hosts


def first_passing(low: int, steps: int, passes: Callable[[int], bool], budget: Budget) -> int:
    """Returns the first step from `low` on that passes, or else `steps`. It is most often close to `low`.

    If the budget runs out, it returns the first that is known to pass.
    """
    high, stride = low, 1
    while low < steps and not passes(high):
        if budget.is_spent:
            return steps
        low, high, stride = high + 1, min(steps - 1, high + stride), stride * 4
    if low >= steps:
        return steps
    return low + bisect_left(range(low, high), True, key=lambda step: not budget.is_spent and passes(step))
