"""Arranges the usable hosts as a tree of domains, in an order that does not depend on how they were listed.

A level is named by its depth in the tree: depth 0 is the whole cluster, and the last depth is the hosts.
Hosts and domains share one numbering, in which hosts come first and those of one domain are consecutive.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, groupby, repeat
from operator import attrgetter

import numpy as np

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import PlannedHost
from rlplacement.api.selector import Selector
from rlplacement.planner.inputs.bulk import Numbers, as_array, count_earlier, select
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKind
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import Domains

# Host numbers in ascending order.
HostIds = Sequence[int]
# An amount for each host number.
Counts = dict[int, int]

_LEADING_ZEROS = re.compile(rb"0(?<![0-9]0)0*(?=[0-9])")


class DomainTree:
    def __init__(self, levels: Sequence[str], hosts: Iterable[Host]) -> None:
        self.levels = (*levels, HOST_LEVEL)
        self.host_depth = len(self.levels)
        by_path: dict[Domains, list[Host]] = {}
        for path, same in groupby(hosts, attrgetter("domains")):
            by_path.setdefault(path, []).extend(same)
        names = list(set(chain.from_iterable(by_path)))
        name_order = dict(zip(names, _natural_keys([name or "" for name in names]), strict=True))
        self._paths = paths = sorted(by_path, key=lambda path: list(map(name_order.__getitem__, path)))
        listed = [host for path in paths for host in by_path[path]]
        keys, order = _natural_keys([host.name for host in listed]), list[int]()
        for path in paths:
            order += sorted(range(len(order), len(order) + len(by_path[path])), key=keys.__getitem__)
        self.hosts = select(listed, order)
        self.all_hosts = range(len(self.hosts))
        # `hosts_in[domain]` is the hosts of a domain, and `domain_of[depth][host]` the domain of a host.
        self.hosts_in = list(map(range, self.all_hosts, range(1, len(order) + 1)))
        sizes = [(path, len(by_path[path])) for path in paths]
        self.domain_of: list[Sequence[int]] = []
        # These have the same as `domain_of`, for many hosts at once, and the first host of each domain.
        self.domain_array, self._first_hosts = list[Numbers](), list[Numbers]()
        for depth in range(self.host_depth):
            self._add_domains(sizes, depth)
        self.domain_of.append(self.all_hosts)
        self.domain_array.append(as_array(self.all_hosts))
        self._first_hosts.append(self.domain_array[-1])
        # The whole cluster has the parent -1, and a host has no children.
        self.parent_of = [-1] * len(self.hosts_in)
        self.children = [range(0)] * len(self.hosts_in)
        for depth in range(self.host_depth):
            for domain in self.domains_at(depth):
                inside, below = self.hosts_in[domain], self.domain_of[depth + 1]
                own = self.children[domain] = range(below[inside[0]], below[inside[-1]] + 1)
                self.parent_of[own.start : own.stop] = [domain] * len(own)
        # `resources.free_in` keeps here what each host has free, for all the searches on this tree.
        self.free: dict[object, Numbers] = {}
        self._spread_keys: dict[int, list[int | None]] = {}

    def _add_domains(self, paths: Sequence[tuple[Domains, int]], depth: int) -> None:
        sizes: list[int] = []
        for known, same in groupby(paths, key=lambda each: known_path(each[0], depth)):
            count = sum(size for _, size in same)
            sizes += [1] * count if known is None else [count]
        domains, ends = range(len(self.hosts_in), len(self.hosts_in) + len(sizes)), [0, *accumulate(sizes)]
        self.hosts_in += map(range, ends, ends[1:])
        self.domain_of.append(list(chain.from_iterable(map(repeat, domains, sizes))))
        self.domain_array.append(as_array(domains).repeat(sizes))
        self._first_hosts.append(as_array(ends[:-1]))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(map(attrgetter("name"), self.hosts), self.all_hosts, strict=True))

    def numbers_of(self, hosts: Iterable[PlannedHost]) -> Numbers:
        """Looks up a plan's hosts by name. A lost one gets -1, and so does the position -1 in the result."""
        return as_array([*map(self._numbers.get, map(attrgetter("name"), hosts), repeat(-1)), -1])

    @cached_property
    def gpu_kinds(self) -> list[GpuKind]:
        return sorted({host.gpu_kind for host in self.hosts if host.gpus} - {UNKNOWN_KIND})

    def depth_of(self, level: str | None) -> int:
        """With no level this is 0, the whole cluster, so a constraint at depth 0 asks for nothing."""
        return self.levels.index(level) + 1 if level else 0

    def is_labelled(self, depth: int) -> bool:
        """Whether any host has a label for the level at this depth."""
        return depth == self.host_depth or any(path[depth - 1] for path in self._paths)

    def domains_at(self, depth: int) -> range:
        column = self.domain_of[depth]
        return range(column[0], column[-1] + 1) if column else range(0)

    def sums_at(self, depth: int, amounts: Numbers, of_depth: int = -1) -> Numbers:
        """Sums an amount for each host, or for each domain at `of_depth`, over each domain at this depth."""
        below = self.domain_array[of_depth][self._first_hosts[depth]]
        return np.add.reduceat(amounts, below - below[:1]) if len(amounts) else amounts

    def only_largest(self, depth: int, amounts: Numbers, hosts: int) -> Numbers:
        """Keeps the amounts of this many hosts in each domain at this depth, and gives the others 0."""
        order, kept = np.argsort(-amounts, kind="stable"), amounts.copy()
        kept[order[count_earlier(self.domain_array[depth][order]) >= hosts]] = 0
        return kept

    def domains_of(self, hosts: Collection[int]) -> list[Collection[int]]:
        """Returns the domains of these different hosts at each level, from the widest down to the hosts."""
        layers = [hosts]
        for _ in range(self.host_depth - 1):
            layers.append({self.parent_of[each] for each in layers[-1]})
        return layers[::-1]

    def split(self, hosts: HostIds, depth: int) -> list[HostIds]:
        """Groups these hosts by their domain at this depth."""
        return [list(same) for _, same in groupby(hosts, key=self.domain_of[depth].__getitem__)]

    def within(self, hosts: HostIds, domain: int) -> HostIds:
        inside = self.hosts_in[domain]
        return hosts[bisect_left(hosts, inside.start) : bisect_left(hosts, inside.stop)]

    def matching(self, selector: Selector) -> list[bool]:
        """Tests each host. A selector can be long, so hosts that agree on its labels share one test."""
        keys = {*selector.match_labels, *(each.key for each in selector.match_expressions)}
        values = [tuple(map(host.labels.get, keys)) for host in self.hosts]
        distinct = dict(zip(values, self.hosts, strict=True))
        results = {each: selector.matches(host.labels) for each, host in distinct.items()}
        return [results[each] for each in values]

    def spread_keys(self, depth: int) -> list[int | None]:
        """Returns a key for each host, or None if it has no label. Hosts are apart if their keys differ."""
        if depth not in self._spread_keys:
            if depth == self.host_depth:
                # Two hosts on one Kubernetes node fail together, so they are not apart.
                first: dict[str, int] = {}
                self._spread_keys[depth] = [first.setdefault(h.node, at) for at, h in enumerate(self.hosts)]
            else:
                pairs = zip(self.hosts, self.domain_of[depth], strict=True)
                self._spread_keys[depth] = [at if host.domains[depth - 1] else None for host, at in pairs]
        return self._spread_keys[depth]

    def roll_up(
        self, counts: Mapping[int, int], multiples: Sequence[int], top: int = 0
    ) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Sums the counts of these hosts, which are all in one domain at depth `top`, over their domains.

        Each sum is rounded down to the multiple for its depth before it is passed up. It also returns the
        children of each domain whose sums are not zero.
        """
        size = multiples[-1]
        sums = dict(counts) if size == 1 else {at: n // size * size for at, n in counts.items() if n >= size}
        children: dict[int, list[int]] = {}
        layer = sorted(sums)
        for depth in range(self.host_depth - 1, top - 1, -1):
            parents = []
            for parent, same in groupby(layer, self.parent_of.__getitem__):
                own = children[parent] = list(same)
                sums[parent] = sum(map(sums.__getitem__, own)) // multiples[depth] * multiples[depth]
                parents += [parent] if sums[parent] else []
            layer = parents
        return sums, children


def _natural_keys(names: Sequence[str]) -> list[bytes]:
    """These sort as those of `natural_order` do, and are made for all names at once."""
    joined = "\0".join([name.replace("\0", " ") for name in names]).encode(errors="replace")
    text = np.frombuffer(_LEADING_ZEROS.sub(b"", joined), np.uint8)
    starts, stops = np.flatnonzero(np.diff(text - 48 < 10, prepend=False, append=False)).reshape(-1, 2).T
    lengths = np.column_stack([np.full(len(starts), ord("0")), np.minimum(stops - starts, 255)])
    keys = np.insert(text, np.repeat(starts, 2), lengths.ravel()).tobytes().split(b"\0")
    return list(map(b"\0".join, zip(keys, joined.split(b"\0"), strict=True)))[: len(names)]


def nonzero(hosts: HostIds, counts: Sequence[int]) -> Counts:
    return {host: count for host, count in zip(hosts, counts, strict=True) if count}


def known_path(path: Domains, depth: int) -> Domains | None:
    """A host with no label at this depth takes its next narrower domain in place of the missing one."""
    if depth == 0:
        return ()
    for end in range(depth, len(path) + 1):
        if path[end - 1]:
            return path[:end]
    return None
