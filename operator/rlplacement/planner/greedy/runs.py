"""Places runs that are alike: each in the fewest domains on offer, the cheapest first."""

import heapq
from collections import deque
from collections.abc import Sequence
from itertools import compress, groupby

from rlplacement.planner.greedy.cover import Cover
from rlplacement.planner.greedy.taste import Score, Taste
from rlplacement.planner.greedy.windows import WINDOW_NESTS, windows
from rlplacement.planner.inputs.domains import Region
from rlplacement.planner.problem.counting import Counts, multiples, nonzero
from rlplacement.planner.problem.nesting import Nest
from rlplacement.planner.problem.room import Room
from rlplacement.planner.problem.rules import Kind
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order.runs import in_rank_order


class Runs:
    """Takes nests off `waiting` as it places them. `crowd` is that of `Room.capacities`."""

    def __init__(
        self, units: Units, room: Room, taste: Taste, kind: Kind, waiting: deque[Nest], crowd: int
    ) -> None:
        self._units, self._room, self._taste = units, room, taste
        self._tree = units.request.tree
        self._kind, self._waiting, self._crowd = kind, waiting, crowd
        self._shape = waiting[0].shape

    def place(self, region: Region) -> None:
        shape, host_depth = self._shape, self._tree.host_depth
        self._place_on_hosts(region)
        if shape.size == 1:
            return
        required = [(step.size, step.required) for step in shape.segments]
        preferred = [(step.size, depth) for step in shape.segments for depth in step.preferred]
        # From every preferred segment kept, down to none, giving up the largest first.
        ladder = [
            multiples(required + preferred[:kept], host_depth) for kept in range(len(preferred), -1, -1)
        ]
        for depth in range(host_depth - 1, shape.required - 1, -1):
            self._place_at(depth, region, ladder[:1])
        if preferred:
            self._place_at(shape.required, region, ladder)

    def _capacities(self, region: Region) -> list[int]:
        claims = self._units.claims[self._waiting[0].units[0]]
        return self._room.capacities(self._kind, region, claims, self._crowd)

    def _place_on_hosts(self, region: Region) -> None:
        size, waiting = self._shape.size, self._waiting
        fits = nonzero(region, [count // size for count in self._capacities(region)])
        spread = bool(self._units.claims[waiting[0].units[0]])
        for host in self._taste.in_order(fits, self._tree.host_depth):
            if spread:
                while waiting and self._capacities((host,))[0] >= size:
                    self._room.put(waiting.popleft().units, host)
            else:
                nests = [waiting.popleft() for _ in range(min(fits[host], len(waiting)))]
                self._room.put([unit for nest in nests for unit in nest.units], host)
            if not waiting:
                return

    def _place_at(self, depth: int, region: Region, ladder: Sequence[Sequence[int]]) -> None:
        """Places runs that each stay in one domain at this depth."""
        while self._waiting:
            # Quotas are left to the closer look: here they would keep hosts with no eye to their domains.
            counts = self._room.by_resources(self._kind, region)
            room_on = nonzero(region, counts)
            domains = [
                hosts
                for hosts in self._tree.split(list(compress(region, counts)), depth)
                if sum([room_on[host] for host in hosts]) >= self._shape.size
            ]
            before = len(self._waiting)
            parts = domains
            if before >= WINDOW_NESTS:
                size = self._shape.size
                parts = [
                    part for hosts in domains for part in windows(self._tree, hosts, room_on, size, depth)
                ]
            self._fill(parts, depth, ladder)
            if len(parts) == len(domains):
                return
            if len(self._waiting) == before:
                self._fill(domains, depth, ladder)
                return

    def _fill(self, regions: Sequence[Region], depth: int, ladder: Sequence[Sequence[int]]) -> None:
        # An offer is stale once another run has been placed; it is then made again when it comes up.
        offers: list[tuple[Score, int, int, Counts]] = []

        def offer(index: int) -> None:
            if counts := self._draw(regions[index], depth, ladder):
                heapq.heappush(offers, (self._taste.score(counts), index, len(self._waiting), counts))

        for index in range(len(regions) if self._waiting else 0):
            offer(index)
        while offers and self._waiting:
            _, index, made_at, counts = heapq.heappop(offers)
            if made_at == len(self._waiting):
                self._put(self._waiting.popleft(), counts)
            if self._waiting:
                offer(index)

    def _draw(self, region: Region, depth: int, ladder: Sequence[Sequence[int]]) -> Counts | None:
        """Hosts for one run, with as much of it as possible under each rung of the ladder in turn."""
        room_on = nonzero(region, self._capacities(region))
        drawn: Counts = {}
        need = self._shape.size
        for sizes in ladder:
            cover = Cover(self._tree, self._taste, room_on, sizes, depth)
            if amount := min(need, cover.total):
                for host, count in cover.take(amount).items():
                    drawn[host] = drawn.get(host, 0) + count
                    room_on[host] -= count
                need -= amount
            if not need:
                return drawn
            room_on = {host: count for host, count in room_on.items() if count}
        return None

    def _put(self, nest: Nest, counts: Counts) -> None:
        done = 0
        for host, same in groupby(in_rank_order(self._tree, counts, self._shape.segments)):
            count = len(list(same))
            self._room.put(nest.units[done : done + count], host)
            done += count
