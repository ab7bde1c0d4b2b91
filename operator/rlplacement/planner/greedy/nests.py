"""Builds one placement, nest by nest, in time that grows with the job plus the cluster."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from rlplacement.planner.greedy.cover import Cover
from rlplacement.planner.greedy.runs import Runs
from rlplacement.planner.greedy.taste import Taste
from rlplacement.planner.greedy.windows import WINDOW_NESTS, windows
from rlplacement.planner.inputs.domains import Region
from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.problem.counting import nonzero
from rlplacement.planner.problem.nesting import Nest, Shape
from rlplacement.planner.problem.room import UNLIMITED, Room
from rlplacement.planner.problem.units import Units

# A nest that needs several domains is tried in the fewest that could hold this much more than it.
_MARGINS = (1, 1.1, 1.3, 1.7, 2.5)
# The domains to try for a nest whose ranks are already in several.
_HOME_DOMAINS = 3


class Greedy:
    """Parts are placed in ascending `order`, and a shape that is not in it goes first."""

    def __init__(self, units: Units, order: Mapping[Shape, int], effort: int) -> None:
        self._units = units
        self._tree = units.request.tree
        self._order = order
        self.room = Room(units)
        self.taste = Taste(self._tree, self.room)
        # Hosts looked at. Past `effort`, a nest that fails is not tried in further places.
        self.work = 0
        self._effort = effort
        # Units that may not be lifted from their hosts.
        self.fixed: set[int] = set()
        # The last shape that found no place.
        self.stuck: Shape | None = None
        self._anchors = {tie.units[0]: tie for tie in units.near}
        self._replanning = False

    def settle(self, units: Sequence[int], region: Region) -> None:
        """Puts these units back on the hosts that they had, where they still fit."""
        self._replanning = True
        for unit in units:
            host = max(self._units.homes[unit], key=lambda home: (home.group != NOWHERE, home.ranks)).host
            kind, claims = self._units.kinds[unit], self._units.claims[unit]
            if host in region and self.room.capacities(kind, (host,), claims)[0]:
                self.room.put((unit,), host)

    def place_parts(self, nest: Nest, region: Region) -> bool:
        """On failure the room is left half changed, for the caller to undo."""
        fresh: list[tuple[Shape, Sequence[Nest]]] = []
        for shape in sorted(nest.parts, key=lambda shape: self._order.get(shape, -1)):
            parts = nest.parts[shape]
            if self._replanning:
                started = [self._is_started(part) for part in parts]
                if not all(self._mend(part, region) for part, yes in zip(parts, started, strict=True) if yes):
                    return False
                parts = [part for part, yes in zip(parts, started, strict=True) if not yes]
            fresh.append((shape, parts))
        return all(self._place(shape, self._beside_peers(parts, region), region) for shape, parts in fresh)

    def _is_started(self, nest: Nest) -> bool:
        return any(self.room.host_of[unit] != NOWHERE for unit in nest.units)

    def _beside_peers(self, nests: Sequence[Nest], region: Region) -> Sequence[Nest]:
        """Places those that can be near a peer that has its host, and returns the others."""
        if not self._anchors:
            return nests
        others = []
        by_domain: dict[int, deque[Nest]] = {}
        for nest in nests:
            tie = self._anchors.get(nest.units[0])
            if tie and (host := self.room.host_of[tie.units[1]]) != NOWHERE:
                by_domain.setdefault(self._tree.above[tie.preferred][host], deque()).append(nest)
            else:
                others.append(nest)
        for domain, waiting in by_domain.items():
            self._place_some(waiting, self._tree.within(region, domain), UNLIMITED)
            others += waiting
        return others

    def _place(self, shape: Shape, nests: Sequence[Nest], region: Region) -> bool:
        waiting = deque(nests)
        if not waiting:
            return True
        spreads = self._units.rules.spreads
        claims = self._units.claims[nests[0].units[0]]
        spread = next((each.spread for each in claims if not spreads[each.spread].required), None)
        if spread is not None:
            self._place_evenly(waiting, region, spread)
        self._place_some(waiting, region, UNLIMITED)
        if waiting:
            self.stuck = shape
        return not waiting

    def _place_evenly(self, waiting: deque[Nest], region: Region, spread: int) -> None:
        """Raises the replicas allowed in a domain like a water level."""
        keys = self._units.rules.spreads[spread].keys
        present = {keys[host] for host in region}
        domains, crowd = len(present), self.room.least_crowd(spread, present)
        while waiting and domains:
            crowd += max(1, len(waiting) // domains)
            self._place_some(waiting, region, crowd)
            domains = self.room.crowded(spread, present, crowd)

    def _place_some(self, waiting: deque[Nest], region: Region, crowd: int) -> None:
        if not waiting or not region:
            return
        self.work += len(region)
        shape = waiting[0].shape
        if shape.kind is not None:
            Runs(self._units, self.room, self.taste, shape.kind, waiting, crowd).place(region)
            return
        # Nests that fit on the fewest hosts possible go first, wherever that is.
        fewest = -(-shape.amount // max(1, *(self.room.left[host] for host in region)))
        limits = (fewest, UNLIMITED) if fewest > 1 and len(waiting) > 1 else (UNLIMITED,)
        for depth, most_hosts in product(range(self._tree.host_depth, shape.required - 1, -1), limits):
            for hosts in self._roomy_domains(shape, len(waiting), region, depth):
                while waiting and self._try_within(waiting[0], hosts, depth, crowd, most_hosts):
                    waiting.popleft()
                if not waiting:
                    return

    def _roomy_domains(self, shape: Shape, nests: int, region: Region, depth: int) -> Iterator[Region]:
        above, left = self._tree.above[depth], self.room.left
        roomy = [host for host in region if left[above[host]] >= shape.amount]
        domains = {hosts[0]: hosts for hosts in self._tree.split(roomy, depth)}
        for first in self.taste.in_order(domains, depth):
            hosts = domains[first]
            if nests >= WINDOW_NESTS:
                parts = windows(self._tree, hosts, {host: left[host] for host in hosts}, shape.amount, depth)
                yield from parts if len(parts) > 1 else ()
            yield hosts

    def _try_within(self, nest: Nest, hosts: Region, depth: int, crowd: int, most_hosts: int) -> bool:
        claims = self._units.claims[nest.units[0]]
        if crowd != UNLIMITED and claims:
            counts = self.room.capacities(self._units.kinds[nest.units[0]], hosts, claims, crowd)
            hosts = list(nonzero(hosts, counts))
        for region in self._growing_regions(nest.shape, hosts, depth):
            if len(region) > most_hosts:
                break
            mark = self.room.mark()
            if self.place_parts(nest, region):
                return True
            self.room.undo(mark)
        return False

    def _growing_regions(self, shape: Shape, hosts: Region, depth: int) -> Iterator[Region]:
        """The fewest hosts that could hold it, then ever more of the domain's narrowest subdomains."""
        tree = self._tree
        room_on = nonzero(hosts, [self.room.left[host] for host in hosts])
        if not hosts or sum(room_on.values()) < shape.amount:
            return
        tried = 0
        if shape.amount and len(hosts) > 1 and self.work < self._effort:
            cover = Cover(tree, self.taste, room_on, [1] * (tree.host_depth + 1), depth)
            region = sorted(cover.take(shape.amount))
            tried = len(region)
            yield region
            racks = tree.above[tree.host_depth - 1]
            for margin in _MARGINS if racks[hosts[0]] != racks[hosts[-1]] else ():
                chosen = {racks[host] for host in cover.take(min(cover.total, int(shape.amount * margin)))}
                region = [host for host in hosts if racks[host] in chosen]
                if len(region) > tried:
                    tried = len(region)
                    yield region
        if tried < len(hosts):
            yield hosts

    def _mend(self, nest: Nest, region: Region) -> bool:
        """Completes a nest that has some units on their hosts, moving as few of them as it can."""
        if nest.shape.size == 1:
            return True
        placed = [unit for unit in nest.units if self.room.host_of[unit] != NOWHERE]
        for hosts in self._home_regions(nest, placed, region):
            mark = self.room.mark()
            inside = hosts if isinstance(hosts, range) else set(hosts)
            strays = [unit for unit in placed if self.room.host_of[unit] not in inside]
            if self._lift(strays) and self.place_parts(nest, hosts):
                return True
            self.room.undo(mark)
        self.stuck = nest.shape
        return self._lift(placed) and self._place(nest.shape, [nest], region)

    def _home_regions(self, nest: Nest, placed: Sequence[int], region: Region) -> Iterator[Region]:
        tree, required = self._tree, nest.shape.required
        hosts = [self.room.host_of[unit] for unit in placed]
        homes = Counter(tree.above[required][host] for host in hosts)
        for home, _ in homes.most_common(_HOME_DOMAINS):
            inside = [host for host in hosts if host in tree.hosts_in[home]]
            if len(inside) < len(nest.units):
                # What is missing goes as close as it can to what is there.
                for depth in range(tree.host_depth - 1, required, -1):
                    domains = sorted({tree.above[depth][host] for host in inside})
                    yield [host for domain in domains for host in tree.within(region, domain)]
            yield tree.within(region, home)

    def _lift(self, units: Sequence[int]) -> bool:
        if not self.fixed.isdisjoint(units):
            return False
        for unit in units:
            self.room.lift(unit)
        return True
