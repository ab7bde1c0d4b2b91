"""Finds the best placement: greedily first, and exactly where that falls short of the bounds."""

from typing import NamedTuple

from rlplacement.planner import exact
from rlplacement.planner.greedy.attempts import Attempts
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.problem.bounds import Bounds, plain_domains, unavoidably_broken
from rlplacement.planner.problem.cost import BROKEN, Placement
from rlplacement.planner.problem.nesting import Nesting
from rlplacement.planner.problem.units import Preferences, Units
from rlplacement.planner.rank_order.mixed_replicas import sort_mixed_replicas


class Found(NamedTuple):
    placement: Placement | None
    # That the placement is the best or, if there is none, that none exists.
    proved: bool
    # For each level, the domains that no placement can go below.
    fewest_domains: list[int]


class _Problem:
    def __init__(self, request: Request, preferences: Preferences) -> None:
        self.units = Units(request, preferences)
        self.nesting = Nesting(self.units)
        self.bounds = Bounds(self.units, self.nesting)

    def best(self, known: Placement | None) -> Found:
        fewest = self.bounds.job_domains[1:]
        if not self.bounds.possible:
            return Found(None, True, fewest)
        placements = [
            each for each in (known, Attempts(self.units, self.nesting, self.bounds).best()) if each
        ]
        best = min(placements, key=lambda each: each.key, default=None)
        proved = bool(best and self.bounds.reached_by(best.cost))
        if not proved:
            best, proved = exact.improve(self.units, self.nesting, self.bounds, best)
        return Found(best and sort_mixed_replicas(self.units, self.nesting, best), proved, fewest)

    def first(self) -> tuple[Placement | None, bool]:
        """Any placement or, if there is none, whether that is proved."""
        if not self.bounds.possible:
            return None, True
        found = Attempts(self.units, self.nesting, self.bounds).first()
        return (found, False) if found else exact.find_any(self.units, self.nesting, self.bounds)


def has_placement(request: Request) -> bool:
    """With little work, so False proves nothing."""
    return _Problem(request, "ignored").first()[0] is not None


def search(request: Request) -> Found:
    found = _search(request)
    if not request.peers_lose_nothing:
        fewest = plain_domains(request)[1:]
        found = Found(found.placement, _is_best_without_peers(request, found.placement, fewest), fewest)
    if found.placement and not _followers_are_fewest(request, found.placement):
        return found._replace(proved=False)
    return found


def _search(request: Request) -> Found:
    # Most jobs can keep every preference, and taking them as required makes a far smaller problem.
    strict = _Problem(request, "required")
    found = strict.best(None)
    if not strict.units.has_preferences:
        return found
    # No placement that breaks one of those preferences could then be as good.
    if found.placement and found.placement.cost[: BROKEN + 1] == (0, 0, unavoidably_broken(request)):
        return found._replace(fewest_domains=plain_domains(request)[1:])
    found = _Problem(request, "preferred").best(found.placement)
    if found.placement or found.proved:
        return found
    return Found(*_Problem(request, "ignored").first(), found.fewest_domains)


def _is_best_without_peers(request: Request, placement: Placement | None, fewest: list[int]) -> bool:
    """If the job could do no better with no `near` at all, no other choice of peers could help it."""
    # This is a second search, so it is spent only on a first plan that looks the best.
    if placement is None or request.history or list(placement.cost[-len(fewest) :]) != fewest:
        return False
    components = tuple(each.model_copy(update={"near": None}) for each in request.spec.components)
    freed = _search(Request(request.spec.model_copy(update={"components": components}), request.tree, None))
    return freed.proved and freed.placement is not None and freed.placement.cost == placement.cost


def _followers_are_fewest(request: Request, placement: Placement) -> bool:
    """The cost leaves `perHostOf` replicas out. If none could be saved, counting them changes nothing."""
    return all(
        len(set(placement.hosts[name])) <= plain_domains(request, name)[-1]
        for name in {follower.target for follower in request.footprint.followers}
    )
