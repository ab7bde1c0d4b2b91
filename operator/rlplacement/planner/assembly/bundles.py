"""Cuts a placement into bundles, and numbers the GPUs of each host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count, filterfalse, islice

from rlplacement.api.plan import Bundle
from rlplacement.api.spec import Component, Resources
from rlplacement.planner.inputs.footprint import Footprint, Member
from rlplacement.planner.inputs.history import KeptGpus
from rlplacement.planner.inputs.pools import STEPS, gpus_filled, in_steps, positions_in_range
from rlplacement.planner.problem.cost import Hosts

_Amounts = tuple[float, int, tuple[tuple[str, float], ...]]
_NOTHING: _Amounts = (0.0, 0, ())


class Bundles:
    """`numbers` gives each host's position in the plan."""

    def __init__(
        self, footprint: Footprint, hosts: Hosts, numbers: Mapping[int, int], kept: KeptGpus
    ) -> None:
        self._footprint, self._numbers = footprint, numbers
        spots = len(footprint.is_gpu)
        self.host_of = [0] * spots
        for name, member in footprint.members.items():
            own = [numbers[host] for host in hosts[name]]
            for offset in range(member.width):
                for spot, host in zip(member.spots[offset :: member.width], own, strict=True):
                    self.host_of[spot] = host
        self._kept = kept
        taken: dict[int, set[int]] = {}
        for spot, gpu in kept.spots.items():
            taken.setdefault(self.host_of[spot], set()).add(gpu)
        for (_, host), gpus in kept.followers.items():
            taken.setdefault(numbers[host], set()).update(gpus)
        # For each host, the GPU numbers still to hand out.
        self._unused = [
            filterfalse(taken[host].__contains__, count()) if host in taken else count()
            for host in range(len(numbers))
        ]
        self._gpus: list[tuple[int, ...]] = [
            ((kept.spots[spot] if spot in kept.spots else next(self._unused[host])),) if is_gpu else ()
            for spot, (host, is_gpu) in enumerate(zip(self.host_of, footprint.is_gpu, strict=True))
        ]
        # By spot; None for the later GPUs of a bundle of several.
        self.at: list[Bundle | None] = [
            Bundle(host, gpus, *amounts)
            for host, gpus, amounts in zip(self.host_of, self._gpus, self._amounts(), strict=True)
        ]
        self._join_wide_workers()

    def _amounts(self) -> list[_Amounts]:
        members = self._footprint.members
        amounts = [_NOTHING] * len(self._footprint.is_gpu)
        users: dict[int, tuple[tuple[str, int], ...]] = {}
        for name, member in members.items():
            if member.overlaps or 0 < member.component.resources.gpu < 1:
                for spot, workers in Counter(member.first_spots).items():
                    users[spot] = (*users.get(spot, ()), (name, workers))
            else:
                alone = _total([(member.component.resources, 1)])
                for spot in member.first_spots:
                    amounts[spot] = alone
        total = cache(lambda pairs: _total([(members[name].component.resources, n) for name, n in pairs]))
        for spot, pairs in users.items():
            amounts[spot] = total(pairs)
        return amounts

    def _join_wide_workers(self) -> None:
        wide = [member for member in self._footprint.members.values() if member.width > 1]
        shared = self._footprint.shared_spots() if wide else set()
        for member in wide:
            for spots, gpus in zip(member.runs(1), self.gpus_of(member), strict=True):
                if (first := self.at[spots[0]]) and shared.isdisjoint(spots):
                    for spot in spots:
                        self.at[spot] = None
                    self.at[spots[0]] = Bundle(first.host, gpus, *first[2:])

    def gpus_of(self, member: Member) -> Sequence[tuple[int, ...]]:
        """For each worker."""
        if member.width == 1:
            return [self._gpus[spot] for spot in member.spots]
        return [tuple([self._gpus[spot][0] for spot in spots]) for spots in member.runs(1)]

    def add_follower(self, component: Component, host: int) -> tuple[list[Bundle], list[int]]:
        """The bundles of one replica of a `perHostOf` component, and the bundle of each of its workers."""
        number, width = self._numbers[host], max(1, int(component.resources.gpu))
        gpus = self._kept.followers.get((component.name, host))
        gpus = gpus or tuple(islice(self._unused[number], gpus_filled(component)))
        starts = positions_in_range(component) if component.resources.gpu else range(component.workers)
        bundles = [
            Bundle(
                number,
                gpus[start : start + width],
                *_total([(component.resources, workers)]),
            )
            for start, workers in Counter(starts).items()
        ]
        return bundles, [start // width for start in starts]


def _total(workers: Iterable[tuple[Resources, int]]) -> _Amounts:
    cpu = memory = 0
    custom: Counter[str] = Counter()
    for resources, times in workers:
        cpu += in_steps(resources.cpu) * times
        memory += resources.memory * times
        custom.update({name: in_steps(amount) * times for name, amount in resources.custom.items()})
    return (
        cpu / STEPS,
        memory,
        tuple((name, steps / STEPS) for name, steps in sorted(custom.items()) if steps),
    )
