"""The exact optimum by CP-SAT, for Disaggregate jobs of whole GPUs on a few dozen hosts.

It knows segments, `topology`, spread, selectors, the caps, CPU and memory.

A *share* is what one replica has in one domain. Replicas of a component are interchangeable, so the
model counts shares by size and never names a replica: a flow in each domain joins its children's
shares into its own, and the root's shares are whole replicas. Ranks can always be numbered so that a
share of n workers holds n // size whole segments, because segment sizes divide each other.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import lcm

from ortools.sat.python import cp_model

from tests.planning.cost import Cost, far_domain, job_preference, near_domain, packings


class Undecided(Exception):
    """The solver ran out of work before it had a proof."""


@dataclass(eq=False)
class _Domain:
    # -1 for the root.
    depth: int
    hosts: list
    children: list = field(default_factory=list)


def optimum(spec, inventory, work=60.0, restrict=None):
    """The least cost, or None if no plan exists. `work` is in CP-SAT's deterministic seconds, per step.

    `restrict` may add rules. It gets the model and, by host name, the variable that says if it is used.
    """
    if spec.strategy != "Disaggregate" or spec.pools or spec.env_strategy != "Default":
        raise NotImplementedError("the oracle knows no pools")
    if any(each.near or each.per_host_of or each.resources.gpu % 1 for each in spec.components):
        raise NotImplementedError("the oracle knows no peers and no fractions")
    oracle = _Oracle(spec, inventory)
    if restrict:
        restrict(oracle.model, {each.hosts[0].name: oracle.used[each] for each in oracle.domains[-1]})
    return oracle.solve(work)


class _Oracle:
    def __init__(self, spec, inventory):
        self.spec, self.levels = spec, inventory.levels
        self.tree = (*inventory.levels, "host")
        self.model = cp_model.CpModel()
        self.domains = [[] for _ in self.tree]
        self.root = self._grow([host for host in inventory.hosts if spec.use_head or not host.head], -1)
        self.used = {each: self.model.new_bool_var("") for level in self.domains for each in level}
        self.broken, self.crowding = [], []
        self.replica_domains = [[] for _ in self.tree]
        # For each domain, the workers there of each component.
        self.load = defaultdict(list)
        for component in spec.components:
            self._add_component(component)
        self._add_capacities()
        self._add_job()

    def solve(self, work):
        job_domains = [[self.used[each] for each in level] for level in self.domains]
        values = []
        for terms in [self.broken, self.crowding, *self.replica_domains, *job_domains]:
            solver = cp_model.CpSolver()
            solver.parameters.num_workers = 1
            solver.parameters.linearization_level = 2
            solver.parameters.max_deterministic_time = work
            if values and not terms:
                values.append(0)
                continue
            self.model.minimize(sum(terms))
            status = solver.solve(self.model)
            if status == cp_model.INFEASIBLE and not values:
                return None
            if status != cp_model.OPTIMAL:
                raise Undecided(solver.status_name(status))
            values.append(round(solver.objective_value))
            self.model.add(sum(terms) == values[-1])
            self.model.clear_hints()
            for index, value in enumerate(solver.response_proto.solution):
                self.model.add_hint(self.model.get_int_var_from_proto_index(index), value)
        depth = len(self.tree)
        return Cost(values[0], values[1], tuple(values[2 : 2 + depth]), tuple(values[2 + depth :]))

    def _grow(self, hosts, depth):
        domain = _Domain(depth, hosts)
        if depth + 1 < len(self.tree):
            parts = defaultdict(list)
            for host in hosts:
                parts[near_domain(self.levels, host, self.tree[depth + 1])].append(host)
            domain.children = [self._grow(part, depth + 1) for part in parts.values()]
            self.domains[depth + 1] += domain.children
        return domain

    def _add_component(self, component):
        shares = {}
        room = self._add_shares(component, self.root, shares)
        self.model.add(shares[self.root].get(component.workers, 0) == component.replicas)
        self.model.add(room >= component.replicas * component.workers)
        for depth, domains in enumerate(self.domains):
            self.replica_domains[depth] += [count for each in domains for count in shares[each].values()]
        for constraint, size in packings(component):
            if constraint.preferred:
                domains = self.domains[self.tree.index(constraint.preferred)]
                whole = sum(held // size * count for each in domains for held, count in shares[each].items())
                self.broken.append(component.replicas * component.workers // size - whole)
        if component.spread:
            self._add_spread(component, shares)

    def _add_shares(self, component, domain, shares):
        """Fills in the number of shares of each size, and returns the most workers that the domain holds."""
        step = self._step(component, domain.depth)
        if domain.depth == len(self.levels):
            room = self._room(component, domain.hosts[0]) // step * step
        else:
            room = sum(self._add_shares(component, child, shares) for child in domain.children) // step * step
        own = shares[domain] = {
            size: self.model.new_int_var(0, min(component.replicas, room // size), "")
            for size in range(step, min(room, component.workers) + 1, step)
        }
        workers = sum(size * count for size, count in own.items())
        self.model.add(sum(own.values()) <= component.replicas)
        if domain is not self.root:
            self.load[domain].append((component, workers))
            self.model.add(workers <= min(room, component.replicas * component.workers) * self.used[domain])
            self.model.add(sum(own.values()) <= component.replicas * self.used[domain])
        if domain.children:
            self._join(component, own, [shares[child] for child in domain.children])
        return room

    def _join(self, component, own, children):
        offered = defaultdict(int)
        for child in children:
            for size, count in child.items():
                offered[size] += count
        if component.replicas == 1:
            self.model.add(
                sum(size * n for size, n in offered.items()) == sum(size * n for size, n in own.items())
            )
            for child in children:
                self.model.add(sum(child.values()) <= sum(own.values()))
            return
        # A path from 0 takes one child's share at each step, largest first, and ends at its own size.
        balance = defaultdict(int)
        reached = {0}
        for size in sorted(offered, reverse=True):
            arcs = []
            for start in range(max(own, default=0) - size + 1):
                if start in reached:
                    arcs.append(self.model.new_int_var(0, component.replicas, ""))
                    balance[start] -= arcs[-1]
                    balance[start + size] += arcs[-1]
                    reached.add(start + size)
            self.model.add(sum(arcs) == offered[size])
        for size in sorted({*balance, *own} - {0}):
            self.model.add(balance[size] == own.get(size, 0))

    def _step(self, component, depth):
        """What the size of each share at this depth is a multiple of."""
        if depth < 0:
            return component.workers
        required = [(each.required, size) for each, size in packings(component) if each.required]
        return lcm(*(size for level, size in required if self.tree.index(level) >= depth))

    def _room(self, component, host):
        if component.node_selector and not component.node_selector.matches(host.labels):
            return 0
        apart = component.spread and component.spread.required
        if apart and far_domain(self.levels, host, apart) is None:
            return 0
        asked = zip(_needs(component), self._free(host), strict=True)
        return min(free // need for need, free in asked if need)

    def _free(self, host):
        everyone = sum(each.replicas * each.workers for each in self.spec.components)
        return host.gpus, round(host.cpu * 10_000), host.memory, self.spec.max_workers_per_host or everyone

    def _add_spread(self, component, shares):
        for level in {component.spread.required, component.spread.preferred} - {None}:
            domains = self.domains[self.tree.index(level)]
            names = [far_domain(self.levels, each.hosts[0], level) for each in domains]
            if len(set(names)) < len(names) and (level == "host" or level != component.spread.required):
                raise NotImplementedError("the oracle spreads over labelled hosts with a node each")
            for domain in domains:
                replicas = sum(shares[domain].values())
                if level == component.spread.required:
                    self.model.add(replicas <= 1)
                    continue
                self.broken.append(self.model.new_int_var(0, component.replicas, ""))
                self.model.add(self.broken[-1] >= replicas - 1)
                self.crowding.append(self.model.new_int_var(0, component.replicas**2, ""))
                for at in range(1, component.replicas):
                    self.model.add(self.crowding[-1] >= at * (at - 1) // 2 + at * (replicas - at))

    def _add_capacities(self):
        for domain, used in self.used.items():
            free = [sum(column) for column in zip(*map(self._free, domain.hosts), strict=True)]
            for resource, amount in enumerate(free):
                needs = [_needs(component)[resource] * workers for component, workers in self.load[domain]]
                self.model.add(sum(needs) <= amount * used)
            for child in domain.children:
                self.model.add_implication(self.used[child], used)

    def _add_job(self):
        def in_use(level):
            return sum(self.used[each] for each in self.domains[self.tree.index(level)])

        topology = self.spec.topology
        if topology and topology.required:
            self.model.add(in_use(topology.required) <= 1)
        for level, most in topology.max_hosts_per.items() if topology else ():
            for domain in self.domains[self.tree.index(level)]:
                hosts = [self.used[each] for each in self.domains[-1] if each.hosts[0] in domain.hosts]
                self.model.add(sum(hosts) <= most * self.used[domain])
        if wish := job_preference(self.spec, self.levels):
            self.broken.append(self.model.new_bool_var(""))
            self.model.add(in_use(wish) <= 1).only_enforce_if(~self.broken[-1])


def _needs(component):
    asked = component.resources
    return int(asked.gpu), round(asked.cpu * 10_000), asked.memory, 1
