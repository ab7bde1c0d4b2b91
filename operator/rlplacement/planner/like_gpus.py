"""Keeps each replica on whole GPUs of one kind, since a process group runs at the pace of its slowest GPU.

The search knows nothing of kinds, and most often its plan needs no change. Otherwise the replicas of one
component after another are each held to a kind that has room for them, and the search runs again.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, product, repeat
from operator import attrgetter
from typing import NamedTuple

from rlplacement.api.plan import Plan
from rlplacement.api.spec import Component
from rlplacement.planner.budget import Budget, easy_plan
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.history import ABSENT, WorkerHosts
from rlplacement.planner.inputs.request import PlanRequest, ReplicaKinds
from rlplacement.planner.problem.cost import REBUILT, Assignment
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.refusal.wording import listed
from rlplacement.planner.search import SearchResult, search
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKinds

_NOT_ALIKE = "are not on whole GPUs of one kind"


class Misfit(NamedTuple):
    """A replica on GPUs of several kinds, or on slices though it asks for whole GPUs."""

    component: str
    replica: int
    kinds: GpuKinds

    @property
    def makers(self) -> list[str]:
        return sorted({kind.maker for kind in self.kinds} - {""})


class _Trial(NamedTuple):
    # Only a healthy group that stays counts for more than like GPUs.
    key: tuple[int, ...]
    assignment: Assignment
    misfits: list[Misfit]
    held: ReplicaKinds


def search_on_like_gpus(request: PlanRequest, budget: Budget) -> SearchResult:
    """Like `search`. If a replica stays on unlike GPUs, that is among the broken preferences."""
    found = search(request, budget)
    if found.assignment is None or len(request.tree.gpu_kinds) < 2:
        return found
    # The first search may have spent all that it had, and this matters more than what it sought.
    own = Budget(Budget.for_job(request.spec, len(request.tree.hosts)).left, budget)
    best = _best_from(request, _trial(request, found.assignment, {}), own)
    broken = (*best.assignment.broken_preferences, *_in_words(request, best.assignment))
    proved = found.proved and not best.misfits and best.assignment.cost == found.assignment.cost
    return SearchResult(best.assignment._replace(broken_preferences=broken), proved, found.fewest_domains)


def across_makers(request: PlanRequest, assignment: Assignment) -> str | None:
    """Names a replica on the GPUs of two makers, which no process group can join, unless it ran so before."""
    if len({kind.maker for kind in request.tree.gpu_kinds}) < 2:
        return None
    before = _misfits(request, request.history.hosts) if request.history else []
    exempt = {each.component for each in before if len(each.makers) > 1}
    for each in _misfits(request, assignment.hosts):
        if len(each.makers) > 1 and each.component not in exempt:
            free = Counter[str]()
            for host in request.tree.hosts:
                free[host.gpu_kind.maker] += host.gpus
            offers = listed(f"{free[maker]:,} free of {maker}" for maker in each.makers)
            return f"a replica of {each.component} needs GPUs of one maker, and fits only across {offers}"
    return None


def mixes_gpus_anew(old: Plan, new: Plan) -> bool:
    """Whether the new plan has a component on unlike GPUs that the old one had not."""
    before, after = (
        {t.partition(":")[0] for t in p.broken_preferences if _NOT_ALIKE in t} for p in (old, new)
    )
    return not after <= before


def _kinds_of_replicas(request: PlanRequest, name: str, hosts: Numbers) -> list[GpuKinds]:
    size, all_hosts = request.components[name].spec.workers, request.tree.hosts
    replicas = (set(own) - {ABSENT} for own in hosts.reshape(-1, size).tolist())
    return [frozenset(all_hosts[host].gpu_kind for host in replica) - {UNKNOWN_KIND} for replica in replicas]


def _misfits(request: PlanRequest, hosts: WorkerHosts) -> list[Misfit]:
    return [
        Misfit(name, replica, kinds)
        for name, component in request.components.items()
        if (gpus := component.spec.resources.gpu)
        for replica, kinds in enumerate(_kinds_of_replicas(request, name, hosts[name]))
        if len(kinds) > 1 or (gpus >= 1 and any(kind.is_sliced for kind in kinds))
    ]


def _stays(request: PlanRequest, hosts: WorkerHosts, name: str, replica: int) -> bool:
    """A replica whose groups are healthy and keep their hosts is left as it is, whatever its GPUs."""
    if (history := request.history) is None:
        return False
    size = request.components[name].spec.workers
    own = slice(replica * size, (replica + 1) * size)
    is_healthy = history.keepable[history.groups[name][own]].all()
    return bool(is_healthy and (history.hosts[name][own] == hosts[name][own]).all())


def _trial(request: PlanRequest, assignment: Assignment, held: ReplicaKinds) -> _Trial:
    hosts = assignment.hosts
    misfits = [each for each in _misfits(request, hosts) if not _stays(request, hosts, *each[:2])]
    across = sum(len(each.makers) > 1 for each in misfits)
    sliced = sum(any(kind.is_sliced for kind in each.kinds) for each in misfits)
    key = assignment.cost[REBUILT], across, sliced, len(misfits), *assignment.key
    return _Trial(key, assignment, misfits, held)


def _best_from(request: PlanRequest, start: _Trial, budget: Budget) -> _Trial:
    """Tries each way to hold one more component, and goes on from the best results first."""
    waiting = [request.components[name].spec for name, _, _ in start.misfits if name not in start.held]
    if not waiting:
        return start
    component, trials = max(waiting, key=lambda each: each.workers * each.resources.gpu), []
    for way in _ways_to_hold(request, component, start):
        if not budget.is_spent:
            budget.charge(easy_plan(request.spec, len(request.tree.hosts)) // 8)
            held = {**start.held, component.name: way}
            if found := search(request.held_to(held), budget.part(0.3)).assignment:
                trials.append(_trial(request, found, held))
    # If this component cannot be helped, another may still be.
    unhelped, best = start._replace(held={**start.held, component.name: ()}), start
    for trial in [*sorted(trials, key=attrgetter("key")), unhelped]:
        best = min(best, _best_from(request, trial, budget), key=attrgetter("key"))
        if not best.misfits or budget.is_spent:
            break
    return best


def _ways_to_hold(request: PlanRequest, component: Component, start: _Trial) -> list[Sequence[GpuKinds]]:
    """Each way gives the misfits whole GPUs of one kind, as far as there is room. Others keep their kinds."""
    name, everything = component.name, request.tree.gpu_kinds
    misfits = [each.replica for each in start.misfits if each.component == name]
    kept = _kinds_of_replicas(request, name, start.assignment.hosts[name])
    for replica in misfits:
        kept[replica] = frozenset()
    whole = [frozenset([kind]) for kind in everything if not kind.is_sliced]
    room = {kind: _room(request, kind, {**start.held, name: kept}, name, len(misfits)) for kind in whole}
    order = sorted(filter(room.__getitem__, whole), key=room.__getitem__, reverse=True)
    # Misfits for which no kind has room may still keep to one maker, and off slices.
    last_resorts = [
        frozenset(kind for kind in everything if kind.maker in (maker, "") and kind.is_sliced in sliced)
        for sliced in ([False], [False, True])
        for maker in sorted({kind.maker for kind in everything})
    ]
    ways = []
    for last_resort, first in product([*filter(None, last_resorts), GpuKinds()], order or [GpuKinds()]):
        kinds = sorted(order, key=lambda kind: kind != first)
        places = chain((kind for kind in kinds for _ in range(room[kind])), repeat(last_resort))
        chosen = dict(zip(misfits, places, strict=False))
        ways.append(tuple(chosen.get(replica, own) for replica, own in enumerate(kept)))
    # Replicas that share GPUs must also share a kind.
    return list(dict.fromkeys([*ways, *((kind,) * len(kept) for kind in order)]))


def _room(request: PlanRequest, kinds: GpuKinds, held: ReplicaKinds, name: str, most: int) -> int:
    """Counts how many more replicas of a component fit on these kinds, beside those that are held to them."""
    tree = DomainTree(request.tree.levels[:-1], (h for h in request.tree.hosts if h.gpu_kind.is_among(kinds)))
    # GPUs that are shared would be counted twice.
    shares = request.components[name].overlaps
    beside = [each for each in held if each == name or not (shares and request.components[each].overlaps)]

    def is_too_many(more: int) -> bool:
        counts = {each: held[each].count(kinds) + more * (each == name) for each in beside}
        components = tuple(
            request.components[each].spec.model_copy(update={"replicas": count, "gpu_range": None})
            for each, count in counts.items()
            if count
        )
        part = {"components": components, "strategy": "Manual", "pools": ()}
        return Shortages(request.spec.model_copy(update=part), tree).find() is not None

    return bisect_left(range(1, most + 1), True, key=is_too_many)


def _in_words(request: PlanRequest, assignment: Assignment) -> Iterator[str]:
    for name, same in groupby(_misfits(request, assignment.hosts), attrgetter("component")):
        misfits = list(same)
        kinds = listed(sorted({str(kind) for each in misfits for kind in each.kinds}), most=4)
        share = f"{len(misfits)} of {request.components[name].spec.replicas} replicas"
        yield f"{name}: {share} {_NOT_ALIKE}, but on {kinds}"
