"""The whole problem as an integer program, with one objective for each term of the cost."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rlplacement.planner.exact.cells import Cell, Counted, Pieced
from rlplacement.planner.exact.program import Program, Terms, times
from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.problem.bounds import Bounds, fewest
from rlplacement.planner.problem.cost import BROKEN, MOVED, REBUILT, SPANS, UNEVEN
from rlplacement.planner.problem.counting import nonzero, required_multiples
from rlplacement.planner.problem.nesting import Nest, Nesting, Shape
from rlplacement.planner.problem.rules import Kind
from rlplacement.planner.problem.units import Claim, Units
from rlplacement.planner.rank_order.runs import in_rank_order

# Pieces pay while the square of a run's length is at most this many times the number of runs.
_PIECES_PAY = 160
# Slack is counted in at most this many steps to a host, which keeps the objective well scaled.
_SLACK_STEPS = 64


class Formulation:
    """The first `settled` terms of the cost are known to be 0, which pins units to the hosts they had."""

    def __init__(
        self, program: Program, units: Units, nesting: Nesting, bounds: Bounds, settled: int
    ) -> None:
        self._program, self._units, self._bounds, self._settled = program, units, bounds, settled
        self._request = request = units.request
        self._tree = tree = request.tree
        self.objectives: list[Terms] = [[] for _ in range(SPANS + 2 * tree.host_depth)]
        replicas = sum(member.component.replicas for member in request.members.values())
        for level in range(tree.host_depth):
            self.objectives[SPANS + level] += program.constant(replicas)
        self._loose = nesting.loose_ties_by_unit()
        self._replica_sizes = Counter(claim for claims in units.claims for claim in claims)
        self._cells = self._visit(nesting.root)
        cell_of = {unit: cell for cell in self._cells for nest in cell.nests for unit in nest.units}
        for tie in nesting.loose:
            cells = list(dict.fromkeys(cell_of[unit] for unit in tie.units))
            self._tie(cells, 0, (tie.preferred,) if tie.preferred else (), int(tie.replica))
        self._used = self._job()
        self._capacities()
        self._spreads()
        self._exclusions()
        self._quotas()
        self._moves()

    def hosts(self, values: Sequence[int]) -> list[int]:
        """Of each unit."""
        hosts = [NOWHERE] * self._units.count
        for cell in self._cells:
            for nest, counts in zip(cell.nests, cell.counts(values), strict=True):
                order = in_rank_order(self._tree, counts, cell.shape.segments)
                for unit, host in zip(nest.units, order, strict=True):
                    hosts[unit] = host
        return hosts

    def slack(self) -> Terms:
        """What is free in the domains used. Each level weighs more than the next narrower one."""
        tree, free = self._tree, self._request.supply.free[0]
        step = max(1, math.gcd(*free), max(free) // _SLACK_STEPS)
        return [
            (self._used[domain], sum(free[host] for host in tree.hosts_in[domain]) // step * 4**narrowness)
            for narrowness, depth in enumerate(range(tree.host_depth, 0, -1))
            for domain in tree.at(depth)
            if domain in self._used
        ]

    def _visit(self, nest: Nest) -> list[Cell]:
        cells: list[Cell] = []
        for shape, parts in nest.parts.items():
            alike: dict[object, list[Nest]] = {}
            for part in parts:
                marks = {self._mark(unit, shape) for unit in part.units} if shape.kind else set()
                if len(marks) == 1:
                    alike.setdefault(marks.pop(), []).append(part)
                else:
                    inside = self._visit(part)
                    self._tie(inside, shape.required, shape.preferred, shape.replicas)
                    cells += inside
            for same in alike.values():
                cells += self._cells_of(self._units.kinds[same[0].units[0]], same)
        return cells

    def _mark(self, unit: int, shape: Shape) -> object:
        """What tells this unit from others of its kind. A replica that is a whole run needs no name."""
        claims = tuple(
            claim.spread if self._replica_sizes[claim] == shape.size else claim
            for claim in self._units.claims[unit]
        )
        return self._loose[unit], self._units.homes[unit], claims

    def _cells_of(self, kind: Kind, nests: Sequence[Nest]) -> list[Cell]:
        program, tree, shape = self._program, self._tree, nests[0].shape
        alone = self._bounds.alone[kind]
        pins = {
            home.host
            for home in self._units.homes[nests[0].units[0]]
            if self._settled > (MOVED if home.group == NOWHERE else REBUILT)
        }
        if pins:
            room = {host: alone[host] for host in pins if len(pins) == 1}
        else:
            room = nonzero(tree.everywhere, alone)
        if shape.size == 1:
            return [Counted(program, tree, kind, nests, room)]
        if self._suits_pieces(nests):
            pieced = Pieced(program, tree, kind, nests, room)
            self.objectives[BROKEN] += pieced.broken
            for depth in range(1, tree.host_depth + 1):
                pieces = [term for domain in pieced.domains(depth) for term in pieced.present(domain)]
                self._count_spans(depth, pieces + program.constant(-len(nests)), shape.replicas)
            return [pieced]
        cells: list[Cell] = [Counted(program, tree, kind, [nest], room) for nest in nests]
        for cell in cells:
            self.objectives[BROKEN] += cell.broken
            self._tie([cell], shape.required, shape.preferred, shape.replicas)
        return cells

    def _suits_pieces(self, nests: Sequence[Nest]) -> bool:
        shape, tree = nests[0].shape, self._tree
        length = shape.size // required_multiples(shape.segments, tree.host_depth)[-1]
        # Pieces are counted by domain, so two pieces of one replica must not be able to count as one.
        for claim in self._units.claims[nests[0].units[0]]:
            spread = self._units.rules.spreads[claim.spread]
            if len(set(spread.keys)) != len(tree.at(spread.depth)):
                return False
        return len(nests) > 1 and length**2 <= _PIECES_PAY * len(nests)

    def _count_spans(self, depth: int, beyond_one: Terms, replicas: int) -> None:
        self.objectives[SPANS + depth - 1] += times(beyond_one, replicas)

    def _flag(self, cells: Iterable[Cell], domains: Iterable[int]) -> int:
        """A variable that is 1 if any of these cells is in any of these domains."""
        sums = [each for domain in domains for cell in cells for each in cell.indicators(domain)]
        flag = self._program.variable(1)
        for terms, most in sums:
            self._program.at_most([*terms, (flag, -most)], 0)
        return flag

    def _presence(self, cells: Sequence[Cell], narrowest: int) -> dict[int, int]:
        """A flag for each domain, from the whole cluster down to this depth."""
        program, tree = self._program, self._tree
        flags: dict[int, int] = {}
        children: dict[int, list[int]] = {}
        for depth in range(narrowest, 0, -1):
            domains = sorted({domain for cell in cells for domain in cell.domains(depth)})
            for domain in domains:
                below = children.get(domain, [])
                flags[domain] = below[0] if len(below) == 1 else self._flag(cells, [domain])
                for child in below if len(below) > 1 else ():
                    program.at_most([(child, 1), (flags[domain], -1)], 0)
                children.setdefault(tree.above[depth - 1][tree.hosts_in[domain].start], []).append(
                    flags[domain]
                )
            for cell in cells:
                least = fewest(
                    sorted((cell.holds[each] for each in cell.domains(depth)), reverse=True), cell.total
                )
                program.at_least([(flags[domain], 1) for domain in domains], min(least, len(domains) + 1))
        return flags

    def _tie(self, cells: Sequence[Cell], required: int, preferred: Sequence[int], replicas: int) -> None:
        flags = self._presence(cells, self._tree.host_depth if replicas else required)
        self._keep_together(cells, flags, required, preferred)
        for depth in range(1, self._tree.host_depth + 1) if replicas else ():
            self._count_spans(depth, self._layer(flags, depth) + self._program.constant(-1), replicas)

    def _layer(self, flags: dict[int, int], depth: int) -> Terms:
        layer = self._tree.at(depth)
        return [(flag, 1) for domain, flag in flags.items() if domain in layer]

    def _keep_together(
        self, cells: Sequence[Cell], flags: dict[int, int], required: int, preferred: Sequence[int]
    ) -> None:
        program = self._program
        if required:
            program.at_most(self._layer(flags, required), 1)
            for domain in flags.keys() & self._tree.at(required):
                self._all_in(cells, domain, flags[domain])
        for depth in preferred:
            self.objectives[BROKEN] += program.constant(1)
            for domain in cells[0].domains(depth):
                if all(domain in cell.amount and cell.holds[domain] == cell.total for cell in cells):
                    whole = program.variable(1)
                    self._all_in(cells, domain, whole)
                    self.objectives[BROKEN].append((whole, -1))

    def _all_in(self, cells: Sequence[Cell], domain: int, flag: int) -> None:
        for cell in cells:
            self._program.at_least([*cell.amount.get(domain, ()), (flag, -cell.total)], 0)

    def _job(self) -> dict[int, int]:
        request, host_depth = self._request, self._tree.host_depth
        used = self._presence(self._cells, host_depth)
        preferred = request.depth(request.topology.preferred)
        self._keep_together(
            self._cells, used, request.depth(request.topology.required), (preferred,) if preferred else ()
        )
        for depth in range(1, host_depth + 1):
            self.objectives[SPANS + host_depth + depth - 1] += self._layer(used, depth)
        return used

    def _hosts_of(self, cells: Iterable[Cell]) -> list[int]:
        return sorted({host for cell in cells for host in cell.domains(self._tree.host_depth)})

    def _capacities(self) -> None:
        loads: dict[int, list[tuple[Terms, Sequence[int]]]] = {}
        for cell in self._cells:
            for host in self._hosts_of([cell]):
                loads.setdefault(host, []).append((cell.amount[host], cell.kind.demand))
        for index, demand in enumerate(self._units.rules.follower_demands):
            followed = [cell for cell in self._cells if index in cell.kind.followers]
            for host in self._hosts_of(followed):
                loads[host].append(([(self._flag(followed, [host]), 1)], demand))
        for resource, free in enumerate(self._request.supply.free):
            for host, load in loads.items():
                terms = [term for count, demand in load for term in times(count, demand[resource]) if term[1]]
                step = math.gcd(*(coefficient for _, coefficient in terms))
                if self._program.most_of(terms) > free[host] or (terms and resource == 0):
                    scaled = [(variable, coefficient // step) for variable, coefficient in terms]
                    self._program.at_most([*scaled, (self._used[host], -(free[host] // step))], 0)

    def _spreads(self) -> None:
        program = self._program
        for index, spread in enumerate(self._units.rules.spreads):
            for present in self._replicas_by_key(index).values():
                if spread.required:
                    program.at_most(present, 1)
                    continue
                most = min(program.most_of(present), self._request.members[spread.member].component.replicas)
                # The replica that joins n others costs n, so the cheap places fill first.
                joiners = [program.variable(1) for _ in range(1, most)]
                program.at_most(present + [(each, -1) for each in joiners], 1)
                self.objectives[BROKEN] += [(each, 1) for each in joiners]
                self.objectives[UNEVEN] += [(each, others) for others, each in enumerate(joiners, 1)]

    def _replicas_by_key(self, index: int) -> dict[int | None, Terms]:
        spread, tree = self._units.rules.spreads[index], self._tree
        present: dict[int | None, Terms] = {}
        named: dict[Claim, list[Cell]] = {}
        for cell in self._cells:
            for claim in self._units.claims[cell.nests[0].units[0]]:
                if claim.spread != index:
                    continue
                if self._replica_sizes[claim] != cell.shape.size or cell.total == cell.shape.size > 1:
                    named.setdefault(claim, []).append(cell)
                    continue
                for domain in cell.domains(spread.depth):
                    count = cell.present(domain) if isinstance(cell, Pieced) else cell.amount[domain]
                    present.setdefault(spread.keys[tree.hosts_in[domain].start], []).extend(count)
        for cells in named.values():
            for key, domains in self._by_key(cells, spread.depth, spread.keys).items():
                present.setdefault(key, []).append((self._flag(cells, domains), 1))
        return present

    def _by_key(
        self, cells: Sequence[Cell], depth: int, keys: Sequence[int | None]
    ) -> dict[int | None, list[int]]:
        by_key: dict[int | None, list[int]] = {}
        for domain in sorted({domain for cell in cells for domain in cell.domains(depth)}):
            by_key.setdefault(keys[self._tree.hosts_in[domain].start], []).append(domain)
        return by_key

    def _exclusions(self) -> None:
        for index, exclusion in enumerate(self._units.rules.exclusions):
            sides = [
                [cell for cell in self._cells if (index, side) in cell.kind.sides] for side in (True, False)
            ]
            for domains in self._by_key(sides[0], exclusion.depth, exclusion.keys).values():
                self._program.at_most([(self._flag(cells, domains), 1) for cells in sides], 1)

    def _quotas(self) -> None:
        for index, quota in enumerate(self._units.rules.quotas):
            cells = [cell for cell in self._cells if index in cell.kind.quotas]
            for hosts in self._tree.split(self._hosts_of(cells), quota.depth):
                flags = [self._flag(cells, [host]) if quota.pool else self._used[host] for host in hosts]
                domain = self._used.get(self._tree.above[quota.depth][hosts[0]], self._program.one)
                self._program.at_most([*((flag, 1) for flag in flags), (domain, -quota.hosts)], 0)

    def _moves(self) -> None:
        program, history = self._program, self._request.history
        rebuilt: dict[int, int] = {}
        for cell in self._cells:
            for home in self._units.homes[cell.nests[0].units[0]]:
                away = program.constant(cell.total) + times(cell.amount.get(home.host, ()), -1)
                self.objectives[MOVED] += times(away, home.ranks)
                if history and home.group != NOWHERE:
                    if home.group not in rebuilt:
                        rebuilt[home.group] = program.variable(1)
                        self.objectives[REBUILT].append((rebuilt[home.group], history.keepable[home.group]))
                    program.at_most([*away, (rebuilt[home.group], -cell.total)], 0)
