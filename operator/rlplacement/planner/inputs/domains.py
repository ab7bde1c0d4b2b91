"""Arranges the usable hosts as a tree of domains, in an order that does not depend on how they were listed.

A level is named by its depth in the tree: depth 0 is the whole cluster, and the last depth is the hosts.
Hosts and domains share one numbering, in which hosts come first and those of one domain are consecutive.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, count, groupby, islice
from operator import attrgetter

import numpy as np

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import PlannedHost
from rlplacement.api.selector import Selector
from rlplacement.api.spelling import natural_order
from rlplacement.planner.inputs.bulk import Numbers, as_array, count_earlier, is_first
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKind
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import Domains

# The spread key of a host that has no label for the level.
UNLABELLED = -1
# Below this, numpy takes longer to start than Python does to finish.
_MANY_NAMES = 32


class DomainTree:
    """A rack's hosts are in the order of their names, but for the `planned` ones, which stay in front."""

    def __init__(
        self, levels: Sequence[str], hosts: Iterable[Host], planned: Sequence[PlannedHost] = ()
    ) -> None:
        self.levels, self.host_depth = (*levels, HOST_LEVEL), len(levels) + 1
        others = {host.name: host for host in hosts} if planned else {}
        found = [others.pop(host.name, None) for host in planned]
        # A host that is still where the plan has it keeps its entry there.
        kept = [
            old
            if host and host.node == old.node and host.domains == old.domains
            else host and PlannedHost(host.name, host.node, host.domains)
            for host, old in zip(found, planned, strict=True)
        ]
        # A plan's hosts share one tuple for each rack, so theirs are far quicker to compare.
        runs = _by_path(filter(None, found), filter(None, kept))
        runs += _by_path_and_name(list(others.values() if planned else hosts))
        ranks = _label_ranks([path for path, _ in runs], len(levels))
        order, sizes = np.lexsort(ranks[::-1]), as_array([len(own) for _, own in runs])
        # This keeps the last question and answer of `numbers_of`.
        self._planned = planned, (numbers := np.full(len(planned) + 1, -1))
        if len(at := np.flatnonzero(np.fromiter(found, bool))):
            numbers[at] = order.argsort().repeat(sizes).argsort(kind="stable").argsort()[: len(at)]
        # For each host, its position among `_entries`. A host that has none gets the last, which is None.
        self._entries, self._entry_of = [*kept, None], np.full(sizes.sum(), -1)
        self._entry_of[numbers[at]] = at
        runs = [runs[at] for at in order.tolist()]
        self.hosts = list(chain(*(own for _, own in runs)))
        # The hosts with equal labels share one tuple here, which a plan's readers compare quickly.
        self.paths: list[Domains] = list(chain(*([path] * len(own) for path, own in runs)))
        self.all_hosts, self.domain_count = range(len(self.hosts)), len(self.hosts)
        # For each depth, the first host of each domain.
        self._first_hosts = _first_hosts(ranks[:, order], sizes[order])
        # `domain_array[depth, host]` is the domain of a host. `domain_of` has the same, to read one by one.
        self.domain_array = np.tile(self._first_hosts[-1], (self.host_depth + 1, 1))
        self._hosts_in: list[range] = []
        for row, firsts in zip(self.domain_array[:-1], self._first_hosts, strict=False):
            row[:] = np.bincount(firsts, minlength=len(row)).cumsum() + (self.domain_count - 1)
            self._hosts_in += map(range, firsts.tolist(), [*firsts[1:].tolist(), len(row)])
            self.domain_count += len(firsts)
        self.domain_of: list[Sequence[int]] = [row.data for row in self.domain_array]
        # `resources.free_in` keeps here what each host has free, for all the searches on this tree.
        self.free: dict[object, Numbers] = {}
        self._spread_keys: dict[int, Numbers] = {}

    def hosts_in(self, domain: int) -> range:
        hosts = len(self.hosts)
        return range(domain, domain + 1) if domain < hosts else self._hosts_in[domain - hosts]

    def domain_around(self, depth: int, domain: int) -> int:
        return self.domain_of[depth][self.hosts_in(domain).start]

    def numbers_of(self, hosts: Sequence[PlannedHost]) -> Numbers:
        """Looks up a plan's hosts by name. A lost one gets -1, and so does the position -1 in the result."""
        if hosts is not self._planned[0]:
            numbers = {host.name: at for at, host in enumerate(self.hosts)}
            self._planned = hosts, as_array([*(numbers.get(host.name, -1) for host in hosts), -1])
        return self._planned[1]

    def planned_hosts(self, numbers: Numbers) -> tuple[PlannedHost, ...]:
        """Lists these hosts as a plan does. A repair writes only those that are new to it."""
        hosts, paths, entries, new = self.hosts, self.paths, self._entries, tuple.__new__
        pairs = zip(numbers.tolist(), self._entry_of[numbers].tolist(), strict=True)
        # This takes a third of the time that calling the class does.
        return tuple(
            [entries[old] or new(PlannedHost, (hosts[n].name, hosts[n].node, paths[n])) for n, old in pairs]
        )

    @cached_property
    def gpu_kinds(self) -> list[GpuKind]:
        kinds = groupby([host.gpu_kind for host in self.hosts if host.gpus])
        return sorted({kind for kind, _ in kinds} - {UNKNOWN_KIND})

    def depth_of(self, level: str | None) -> int:
        """With no level this is 0, the whole cluster, so a constraint at depth 0 asks for nothing."""
        return self.levels.index(level) + 1 if level else 0

    def is_labelled(self, depth: int) -> bool:
        """Whether any host has a label for the level at this depth."""
        return depth == self.host_depth or any(path[depth - 1] for path in self.paths)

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

    def within(self, hosts: Numbers, domain: int) -> Numbers:
        inside = self.hosts_in(domain)
        return hosts[hosts.searchsorted(inside.start) : hosts.searchsorted(inside.stop)]

    def matching(self, selector: Selector) -> list[bool]:
        """Tests each host. A selector can be long, so hosts that agree on its labels share one test."""
        keys = {*selector.match_labels, *(each.key for each in selector.match_expressions)}
        values = [tuple(map(host.labels.get, keys)) for host in self.hosts]
        distinct = dict(zip(values, self.hosts, strict=True))
        results = {each: selector.matches(host.labels) for each, host in distinct.items()}
        return [results[each] for each in values]

    def spread_keys(self, depth: int) -> Numbers:
        """Returns a key for each host. Hosts are apart if their keys differ, and neither is UNLABELLED."""
        if depth not in self._spread_keys:
            if depth == self.host_depth:
                # Two hosts on one Kubernetes node fail together, so they are not apart.
                first: dict[str, int] = {}
                keys = as_array([first.setdefault(host.node, at) for at, host in enumerate(self.hosts)])
            else:
                keys = np.where(
                    [bool(path[depth - 1]) for path in self.paths], self.domain_array[depth], UNLABELLED
                )
            self._spread_keys[depth] = keys
        return self._spread_keys[depth]


def _by_path(hosts: Iterable[Host], places: Iterable[Host | PlannedHost]) -> list[tuple[Domains, list[Host]]]:
    """Cuts the hosts into runs with equal domains, which it reads from `places`."""
    rest, runs = iter(hosts), groupby(places, attrgetter("domains"))
    return [(path, list(islice(rest, len(list(same))))) for path, same in runs]


def _by_path_and_name(hosts: list[Host]) -> Iterable[tuple[Domains, list[Host]]]:
    by_path: dict[Domains, list[Host]] = {}
    for path, same in _by_path(hosts, hosts):
        by_path.setdefault(path, []).extend(same)
    # `sort` asks for the key of each host once and in order, so the keys can be made in one go.
    keys = iter(_natural_keys([host.name for own in by_path.values() for host in own]))
    for own in by_path.values():
        own.sort(key=partial(next, keys))
    return by_path.items()


def _label_ranks(paths: Sequence[Domains], levels: int) -> Numbers:
    """Has a row for each depth above the hosts, with numbers that sort as the labels do. No label is 0."""
    labels = list(chain.from_iterable(paths))
    names = list(set(filter(None, labels)))
    names.sort(key=partial(next, iter(_natural_keys(names))))
    ranks: dict[str | None, int] = dict(zip(names, count(1)))
    rows = as_array([ranks.get(label, 0) for label in labels]).reshape(len(paths), levels).T
    return np.concatenate([np.ones((1, len(paths)), np.int64), rows])


def _first_hosts(ranks: Numbers, sizes: Numbers) -> list[Numbers]:
    """`sizes` counts the hosts of each column. Those with no label take their next narrower domains."""
    is_new, starts = np.ones(sizes.sum(), bool), sizes.cumsum() - sizes
    firsts = [is_new.nonzero()[0]]
    for own, differs in zip(ranks[::-1], np.logical_or.accumulate(is_first(ranks))[::-1], strict=True):
        is_new &= (own == 0).repeat(sizes)
        is_new[starts[differs & (own > 0)]] = True
        firsts.append(is_new.nonzero()[0])
    return firsts[::-1]


def _natural_keys(names: Sequence[str]) -> Sequence[str]:
    """These sort as those of `natural_order` do, and are made for all names at once."""
    if len(names) < _MANY_NAMES or (joined := "\0".join(names)).count("\0") >= len(names):
        return list(map(natural_order, names))
    text = np.frombuffer(f"\0{joined}\0".encode(errors="replace"), np.uint8)
    starts, stops = is_first(text - 48 < 10).nonzero()[0][1:].reshape(-1, 2).T.copy()
    is_kept, padded = np.ones(len(text), bool), (text[starts] == 48).nonzero()[0]
    while len(padded := padded[(text[starts[padded]] == 48) & (stops[padded] - starts[padded] > 1)]):
        is_kept[starts[padded]] = False
        starts[padded] += 1
    # Each character becomes a wider one, so that the first digit of a number can also hold its length.
    wide = text.astype("<u2") << 7
    wide[starts] = (48 << 7) + 10 * np.minimum(stops - starts, 127) + (text[starts] - 48)
    keys = wide[is_kept][1:-1].tobytes().decode("utf-16-le").split("\0")
    # Names that differ only in leading zeros have the same key so far.
    return keys if is_kept.all() or len(set(keys)) == len(keys) else list(map(natural_order, names))
