"""States the whole problem as an integer program, with one objective for each term of the cost."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from rlplacement.planner.exact.batches import CountedBatch, NodeBatch, PieceBatch
from rlplacement.planner.exact.program import Program, Terms, times
from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.bounds import Problem, fewest
from rlplacement.planner.problem.constraint_tree import Nodes, NodeShape
from rlplacement.planner.problem.cost import BROKEN, MOVED, REBUILT, SPANS, UNEVEN
from rlplacement.planner.problem.units import ReplicaId
from rlplacement.planner.rank_order import in_rank_order

# A PieceBatch solves faster while the square of a node's length is at most this many times the nodes.
_PIECES_PAY = 160
# Slack is counted in at most this many steps to a host, which keeps the objective well scaled.
_SLACK_STEPS = 64


class Formulation:
    """The first `zero_terms` terms of the cost are known to be 0, which pins units to their old hosts."""

    def __init__(self, program: Program, problem: Problem, zero_terms: int) -> None:
        self._program, self._problem, self._zero_terms = program, problem, zero_terms
        self._request, self._tree, self._units = problem.request, problem.tree, problem.units
        self.objectives: list[Terms] = [[] for _ in range(SPANS + 2 * self._tree.host_depth)]
        replicas = sum(each.spec.replicas for each in self._request.components.values())
        for level in range(self._tree.host_depth):
            self.objectives[SPANS + level] += program.constant(replicas)
        self._crossing = problem.constraints.crossings.tolist()
        self._replica_sizes = Counter(each for own in self._units.replica_ids for each in own)
        self._batches = self._visit(problem.constraints.top)
        batch_of = {unit: batch for batch in self._batches for node in batch.nodes for unit in node}
        for units, preferred, is_replica in problem.constraints.crossing:
            batches = list(dict.fromkeys(batch_of[unit] for unit in units))
            self._add_same_domain(batches, 0, (preferred,) if preferred else (), int(is_replica))
        self._used = self._add_job()
        self._add_capacities()
        self._add_spreads()
        self._add_exclusions()
        self._add_host_limits()
        self._add_moves()
        if not self._request.counts_replica_hosts:
            self.objectives[SPANS + self._tree.host_depth - 1] = []

    def unit_hosts(self, values: Sequence[int]) -> Numbers:
        hosts = np.full(self._units.count, ABSENT)
        for batch in self._batches:
            for node, counts in zip(batch.nodes, batch.counts(values), strict=True):
                ascending = as_array(sorted(Counter(counts).elements()))
                hosts[node] = in_rank_order(self._tree, ascending, batch.shape.segments)
        return hosts

    def slack(self) -> Terms:
        """Returns the expression for what is free in the domains used. A wider level weighs more."""
        tree, free = self._tree, self._request.free.arrays[0].tolist()
        step = max(1, math.gcd(*free), max(free) // _SLACK_STEPS)
        return [
            (self._used[domain], int(self._request.free.main_by_domain[domain]) // step * 4**narrowness)
            for narrowness, depth in enumerate(range(tree.host_depth, 0, -1))
            for domain in tree.domains_at(depth)
            if domain in self._used
        ]

    def _visit(self, children: Nodes) -> list[NodeBatch]:
        """Adds the batches and the same-domain constraints of these nodes, and returns those batches."""
        batches: list[NodeBatch] = []
        for shape, nodes in children.items():
            identical: dict[object, list[list[int]]] = {}
            for node in nodes.tolist():
                identities = {self._identity(unit, shape) for unit in node if shape.unit_type}
                if len(identities) == 1:
                    identical.setdefault(identities.pop(), []).append(node)
                else:
                    inside = self._visit(shape.split(as_array(node)))
                    self._add_same_domain(inside, shape.required, shape.preferred, shape.replicas)
                    batches += inside
            for same in identical.values():
                batches += self._batches_of(shape, same)
        return batches

    def _identity(self, unit: int, shape: NodeShape) -> object:
        """Returns what tells this unit from others of its type. Replicas that are whole nodes can swap."""
        own = self._units.replica_ids[unit]
        replicas = tuple(each.spread if self._replica_sizes[each] == shape.size else each for each in own)
        return self._crossing[unit], self._units.old_hosts[unit], replicas

    def _batches_of(self, shape: NodeShape, nodes: Sequence[list[int]]) -> list[NodeBatch]:
        program, tree, unit = self._program, self._tree, nodes[0][0]
        unit_type, old_hosts = self._units.types[unit], self._units.old_hosts[unit]
        on_host = self._problem.capacity[unit_type].tolist()
        pins = {
            old.host for old in old_hosts if self._zero_terms > (MOVED if old.group == ABSENT else REBUILT)
        }
        if pins:
            capacity = {host: on_host[host] for host in pins if len(pins) == 1}
        else:
            capacity = dict(enumerate(on_host))
        if shape.size == 1:
            return [CountedBatch(program, tree, shape, nodes, capacity)]
        if self._suits_pieces(shape, nodes):
            in_pieces = PieceBatch(program, tree, shape, nodes, capacity)
            self.objectives[BROKEN] += in_pieces.broken
            for depth in range(1, tree.host_depth + 1):
                pieces = [term for domain in in_pieces.domains(depth) for term in in_pieces.present(domain)]
                self.objectives[SPANS + depth - 1] += times(
                    pieces + program.constant(-len(nodes)), shape.replicas
                )
            return [in_pieces]
        batches: list[NodeBatch] = [CountedBatch(program, tree, shape, [node], capacity) for node in nodes]
        for batch in batches:
            self.objectives[BROKEN] += batch.broken
            self._add_same_domain([batch], shape.required, shape.preferred, shape.replicas)
        return batches

    def _suits_pieces(self, shape: NodeShape, nodes: Sequence[list[int]]) -> bool:
        length = shape.size // shape.multiples(self._tree)[-1]
        # Pieces are counted by domain, so two pieces of one replica must not be able to count as one.
        for replica_id in self._units.replica_ids[nodes[0][0]]:
            spread = self._units.rules.spreads[replica_id.spread]
            if len(set(spread.keys)) != len(self._tree.domains_at(spread.depth)):
                return False
        return len(nodes) > 1 and length**2 <= _PIECES_PAY * len(nodes)

    def _used_flag(self, batches: Iterable[NodeBatch], domains: Iterable[int]) -> int:
        """Adds a variable that is 1 if any of these batches is in any of these domains."""
        sums = [each for domain in domains for batch in batches for each in batch.indicators(domain)]
        flag = self._program.variable(1)
        for terms, most in sums:
            self._program.at_most([*terms, (flag, -most)], 0)
        return flag

    def _used_flags(self, batches: Sequence[NodeBatch], narrowest: int) -> dict[int, int]:
        """Adds a flag for each domain down to this depth, with a lower bound on how many are set."""
        program, tree = self._program, self._tree
        flags: dict[int, int] = {}
        children: dict[int, list[int]] = {}
        for depth in range(narrowest, 0, -1):
            domains = sorted({domain for batch in batches for domain in batch.domains(depth)})
            for domain in domains:
                below = children.get(domain, [])
                flags[domain] = below[0] if len(below) == 1 else self._used_flag(batches, [domain])
                for child in below if len(below) > 1 else ():
                    program.at_most([(child, 1), (flags[domain], -1)], 0)
                parent = tree.domain_around(depth - 1, domain)
                children.setdefault(parent, []).append(flags[domain])
            for batch in batches:
                least = fewest([batch.capacity[each] for each in batch.domains(depth)], batch.total)
                program.at_least([(flags[domain], 1) for domain in domains], min(least, len(domains) + 1))
        return flags

    def _add_same_domain(
        self, batches: Sequence[NodeBatch], required: int, preferred: Sequence[int], replicas: int
    ) -> None:
        flags = self._used_flags(batches, self._tree.host_depth if replicas else required)
        self._keep_together(batches, flags, required, preferred)
        for depth in range(1, self._tree.host_depth + 1) if replicas else ():
            beyond_one = self._layer(flags, depth) + self._program.constant(-1)
            self.objectives[SPANS + depth - 1] += times(beyond_one, replicas)

    def _layer(self, flags: dict[int, int], depth: int) -> Terms:
        layer = self._tree.domains_at(depth)
        return [(flag, 1) for domain, flag in flags.items() if domain in layer]

    def _keep_together(
        self, batches: Sequence[NodeBatch], flags: dict[int, int], required: int, preferred: Sequence[int]
    ) -> None:
        program = self._program
        if required:
            program.at_most(self._layer(flags, required), 1)
            for domain in flags.keys() & self._tree.domains_at(required):
                self._all_in(batches, domain, flags[domain])
        for depth in preferred:
            self.objectives[BROKEN] += program.constant(1)
            for domain in batches[0].domains(depth):
                if all(domain in batch.amount and batch.capacity[domain] == batch.total for batch in batches):
                    whole = program.variable(1)
                    self._all_in(batches, domain, whole)
                    self.objectives[BROKEN].append((whole, -1))

    def _all_in(self, batches: Sequence[NodeBatch], domain: int, flag: int) -> None:
        for batch in batches:
            self._program.at_least([*batch.amount.get(domain, ()), (flag, -batch.total)], 0)

    def _add_job(self) -> dict[int, int]:
        request, host_depth = self._request, self._tree.host_depth
        used = self._used_flags(self._batches, host_depth)
        self._keep_together(
            self._batches, used, request.required, [request.preferred] if request.preferred else []
        )
        for depth in range(1, host_depth + 1):
            self.objectives[SPANS + host_depth + depth - 1] += self._layer(used, depth)
        return used

    def _hosts_of(self, batches: Iterable[NodeBatch]) -> list[int]:
        return sorted({host for batch in batches for host in batch.domains(self._tree.host_depth)})

    def _add_capacities(self) -> None:
        loads: dict[int, list[tuple[Terms, Sequence[int]]]] = {}
        for batch in self._batches:
            for host in self._hosts_of([batch]):
                loads.setdefault(host, []).append((batch.amount[host], batch.unit_type.demand))
        for index, demand in enumerate(self._units.rules.per_host_demands):
            targets = [batch for batch in self._batches if index in batch.unit_type.per_host]
            for host in self._hosts_of(targets):
                loads[host].append(([(self._used_flag(targets, [host]), 1)], demand))
        for resource, free in enumerate(each.tolist() for each in self._request.free.arrays):
            for host, load in loads.items():
                terms = [term for count, demand in load for term in times(count, demand[resource]) if term[1]]
                step = math.gcd(*(coefficient for _, coefficient in terms))
                if self._program.most_of(terms) > free[host] or (terms and resource == 0):
                    scaled = [(variable, coefficient // step) for variable, coefficient in terms]
                    self._program.at_most([*scaled, (self._used[host], -(free[host] // step))], 0)

    def _add_spreads(self) -> None:
        program = self._program
        for index, spread in enumerate(self._units.rules.spreads):
            for present in self._replicas_by_key(index).values():
                if spread.required:
                    program.at_most(present, 1)
                    continue
                most = min(program.most_of(present), spread.replicas)
                # The replica that joins n others costs n, so the cheap places fill first.
                extras = [program.variable(1) for _ in range(1, most)]
                program.at_most(present + [(each, -1) for each in extras], 1)
                self.objectives[BROKEN] += [(each, 1) for each in extras]
                self.objectives[UNEVEN] += [(each, others) for others, each in enumerate(extras, 1)]

    def _replicas_by_key(self, index: int) -> dict[int, Terms]:
        """Returns the expression for the number of a spread's replicas in each of its domains."""
        spread, tree = self._units.rules.spreads[index], self._tree
        present: dict[int, Terms] = {}
        named: dict[ReplicaId, list[NodeBatch]] = {}
        for batch in self._batches:
            for replica_id in self._units.replica_ids[batch.nodes[0][0]]:
                if replica_id.spread != index:
                    continue
                if self._replica_sizes[replica_id] != batch.shape.size or batch.total == batch.shape.size > 1:
                    named.setdefault(replica_id, []).append(batch)
                    continue
                for domain in batch.domains(spread.depth):
                    count = batch.present(domain) if isinstance(batch, PieceBatch) else batch.amount[domain]
                    present.setdefault(spread.keys[tree.hosts_in(domain).start], []).extend(count)
        for batches in named.values():
            for key, domains in self._by_key(batches, spread.depth).items():
                present.setdefault(key, []).append((self._used_flag(batches, domains), 1))
        return present

    def _by_key(self, batches: Sequence[NodeBatch], depth: int) -> dict[int, list[int]]:
        keys, by_key = self._tree.spread_keys(depth).data, dict[int, list[int]]()
        for domain in sorted({domain for batch in batches for domain in batch.domains(depth)}):
            by_key.setdefault(keys[self._tree.hosts_in(domain).start], []).append(domain)
        return by_key

    def _add_exclusions(self) -> None:
        for index, exclusion in enumerate(self._units.rules.exclusions):
            inside = [batch for batch in self._batches if (index, True) in batch.unit_type.exclusions]
            outside = [batch for batch in self._batches if (index, False) in batch.unit_type.exclusions]
            for domains in self._by_key([*inside, *outside], exclusion.depth).values():
                self._program.at_most([(self._used_flag(side, domains), 1) for side in (inside, outside)], 1)

    def _add_host_limits(self) -> None:
        for index, limit in enumerate(self._units.rules.host_limits):
            batches = [batch for batch in self._batches if index in batch.unit_type.host_limits]
            for domain, hosts in groupby(
                self._hosts_of(batches), self._tree.domain_of[limit.depth].__getitem__
            ):
                flags = [
                    self._used_flag(batches, [host]) if limit.pool else self._used[host] for host in hosts
                ]
                is_used = self._used.get(domain, self._program.one)
                self._program.at_most([*((flag, 1) for flag in flags), (is_used, -limit.hosts)], 0)

    def _add_moves(self) -> None:
        program, history = self._program, self._request.history
        rebuilt: dict[int, int] = {}
        for batch in self._batches:
            for old in self._units.old_hosts[batch.nodes[0][0]]:
                away = program.constant(batch.total) + times(batch.amount.get(old.host, ()), -1)
                self.objectives[MOVED] += times(away, old.ranks)
                if history and old.group != ABSENT:
                    if old.group not in rebuilt:
                        rebuilt[old.group] = program.variable(1)
                        self.objectives[REBUILT].append(
                            (rebuilt[old.group], int(history.keepable[old.group]))
                        )
                    program.at_most([*away, (rebuilt[old.group], -batch.total)], 0)
