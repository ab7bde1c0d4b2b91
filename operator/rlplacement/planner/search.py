"""Finds the best placement: greedily first, and exactly where that falls short of the bounds."""

from dataclasses import dataclass
from functools import cached_property

from rlplacement.planner.attempts import Attempts
from rlplacement.planner.bounds import Bounds
from rlplacement.planner.cost import BROKEN, Placement
from rlplacement.planner.nesting import Nesting
from rlplacement.planner.request import Request
from rlplacement.planner.units import Units


@dataclass(frozen=True)
class Found:
    placement: Placement | None
    # That the placement is the best or, if there is none, that none exists.
    proved: bool
    problem: "Problem"


class Problem:
    def __init__(self, request: Request, *, strict: bool) -> None:
        self.units = Units(request, strict=strict)
        self.nesting = Nesting(self.units)
        self.bounds = Bounds(self.units, self.nesting)

    @cached_property
    def attempts(self) -> Attempts:
        return Attempts(self.units, self.nesting.root, self.nesting.loose, self.bounds)

    def solve(self, known: Placement | None) -> Found:
        if not self.bounds.possible:
            return Found(None, True, self)
        placements = [each for each in (known, self.attempts.best()) if each]
        best = min(placements, key=lambda each: each.key, default=None)
        return Found(best, bool(best and self.bounds.reached_by(best.cost)), self)


def search(request: Request) -> Found:
    # Most jobs can keep every preference, and taking them as required makes a far smaller problem.
    strict = Problem(request, strict=True)
    found = strict.solve(None)
    if not strict.units.hardened:
        return found
    if found.placement and not any(found.placement.cost[: BROKEN + 1]):
        return found
    return Problem(request, strict=False).solve(found.placement)
