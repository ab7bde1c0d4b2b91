"""A reimplementation of the BestFit algorithm of Kueue's topology-aware scheduling, from its description.

It counts how many workers each domain holds, in whole segments, and takes the smallest domain that holds
a replica. To fill one, it takes the largest children whole until one could hold the rest, and gives the
rest to the smallest that does. It never looks inside a domain before choosing it, nor ahead.
"""

from collections import defaultdict
from itertools import permutations

from tests.planning.cost import near_domain, packings


def assignments(spec, inventory):
    """What it places for each order of the components; None where it refuses."""
    return [_place(order, inventory) for order in permutations(spec.components)]


def _place(components, inventory):
    free = {host.name: host.gpus for host in inventory.hosts}
    assignment = defaultdict(list)
    for component in components:
        for _ in range(component.replicas):
            hosts = _Replica(component, inventory, free).place()
            if hosts is None:
                return None
            for host in hosts:
                free[host.name] -= int(component.resources.gpu)
            assignment[component.name] += hosts
    return assignment


class _Replica:
    """A domain is the list of its hosts. Depth -1 is the whole cluster."""

    def __init__(self, component, inventory, free):
        self.component, self.inventory, self.free = component, inventory, free
        self.tree = (*inventory.levels, "host")

    def place(self):
        """Prefers one host, then each wider level, up to the required one."""
        required = self.component.topology and self.component.topology.required
        widest = self.tree.index(required) if required else -1
        for depth in range(len(self.tree) - 1, widest - 1, -1):
            domains = self._split(self.inventory.hosts, depth)
            if chosen := self._smallest(domains, depth, self.component.workers):
                return self._fill(chosen, depth, self.component.workers)
        return None

    def _split(self, hosts, depth):
        domains = defaultdict(list)
        for host in hosts:
            domains[depth >= 0 and near_domain(self.inventory.levels, host, self.tree[depth])].append(host)
        return list(domains.values())

    def _holds(self, domain, depth):
        if depth == len(self.tree) - 1:
            count = self.free[domain[0].name] // int(self.component.resources.gpu)
        else:
            count = sum(self._holds(child, depth + 1) for child in self._split(domain, depth + 1))
        for constraint, size in packings(self.component):
            if constraint.required and self.tree.index(constraint.required) == depth:
                count -= count % size
        return count

    def _smallest(self, domains, depth, workers):
        enough = [each for each in domains if self._holds(each, depth) >= workers]
        return min(enough, key=lambda each: self._holds(each, depth), default=None)

    def _fill(self, domain, depth, workers):
        if depth == len(self.tree) - 1:
            return domain * workers
        children = sorted(self._split(domain, depth + 1), key=lambda each: self._holds(each, depth + 1))
        hosts = []
        while not (last := self._smallest(children, depth + 1, workers - len(hosts))):
            largest = children.pop()
            hosts += self._fill(largest, depth + 1, self._holds(largest, depth + 1))
        return hosts + self._fill(last, depth + 1, workers - len(hosts))
