"""The usable hosts as a tree of domains, in an order that does not depend on how they were listed.

Depth 0 is the whole cluster and the last depth is the hosts. Domains are numbers: hosts come first, and
the hosts of any one domain are consecutive.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby

from rlplacement.api.names import HOST_LEVEL
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import Domains

# Some hosts, by number, in ascending order.
Region = Sequence[int]


class DomainTree:
    def __init__(self, levels: Sequence[str], hosts: Iterable[Host]) -> None:
        self.levels = (*levels, HOST_LEVEL)
        self.host_depth = len(self.levels)
        by_path: dict[Domains, list[Host]] = {}
        for host in hosts:
            by_path.setdefault(host.domains, []).append(host)
        paths = sorted(by_path, key=lambda path: [part or "" for part in path])
        self.hosts = [host for path in paths for host in sorted(by_path[path], key=lambda host: host.name)]
        self.everywhere = range(len(self.hosts))
        # By domain.
        self.hosts_in = [range(host, host + 1) for host in self.everywhere]
        # For each depth, the domain of each host.
        self.above: list[Sequence[int]] = [
            self._number([(path, len(by_path[path])) for path in paths], depth)
            for depth in range(self.host_depth)
        ]
        self.above.append(self.everywhere)
        self._apart: dict[int, list[int | None]] = {}

    def _number(self, paths: Sequence[tuple[Domains, int]], depth: int) -> list[int]:
        column: list[int] = []
        for known, same in groupby(paths, key=lambda each: _known_path(each[0], depth)):
            count = sum(size for _, size in same)
            for size in [1] * count if known is None else [count]:
                self.hosts_in.append(range(len(column), len(column) + size))
                column += [len(self.hosts_in) - 1] * size
        return column

    def depth_of(self, level: str) -> int:
        return self.levels.index(level) + 1

    def at(self, depth: int) -> range:
        """The domains at this depth."""
        column = self.above[depth]
        return range(column[0], column[-1] + 1) if column else range(0)

    def split(self, region: Region, depth: int) -> list[Region]:
        """The region's hosts, by their domain at this depth."""
        return [list(hosts) for _, hosts in groupby(region, key=self.above[depth].__getitem__)]

    def within(self, region: Region, domain: int) -> Region:
        hosts = self.hosts_in[domain]
        if isinstance(region, range):
            return range(max(region.start, hosts.start), min(region.stop, hosts.stop))
        return region[bisect_left(region, hosts.start) : bisect_left(region, hosts.stop)]

    def apart(self, depth: int) -> list[int | None]:
        """For each host, what must differ for two hosts to be known apart; None if it has no label."""
        if depth not in self._apart:
            if depth == self.host_depth:
                first: dict[str, int] = {}
                self._apart[depth] = [first.setdefault(each.node, at) for at, each in enumerate(self.hosts)]
            else:
                self._apart[depth] = [
                    domain if host.domains[depth - 1] else None
                    for host, domain in zip(self.hosts, self.above[depth], strict=True)
                ]
        return self._apart[depth]


def _known_path(path: Domains, depth: int) -> Domains | None:
    """A host with no label at a level is alone there with its next narrower domain."""
    if depth == 0:
        return ()
    return next((path[:end] for end in range(depth, len(path) + 1) if path[end - 1]), None)
