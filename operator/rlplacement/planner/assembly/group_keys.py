"""Decides which group each bundle joins, by a key that lasts across replans."""

from collections.abc import Iterator, Sequence
from itertools import count

from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.problem.cost import Hosts

_SINGLE = "all"
_PER_HOST = "host"


class GroupKeys:
    """Hosts are numbered as in the request's tree."""

    def __init__(self, request: Request, hosts: Hosts) -> None:
        self._request, self._hosts = request, hosts
        history = request.history
        self._old = [group.key for group in history.previous.plan.groups] if history else []
        self._intact = history.keepable.keys() - history.disturbed(hosts)[0] if history else set()
        self._taken = {self._old[group] for group in self._intact}
        self._of_host: dict[int, str] = {}
        self._serials: dict[str, Iterator[int]] = {}

    def of_spots(self, host_of: Sequence[int]) -> list[str]:
        layout = self._request.spec.layout
        if layout == "Single":
            return [_SINGLE] * len(host_of)
        return self._per_replica() if layout == "PerReplica" else self._per_host(host_of)

    def _old_groups(self) -> Iterator[tuple[int, int]]:
        """(spot, previous group) for each spot of each worker that had one."""
        if history := self._request.history:
            for name, member in self._request.members.items():
                for spots, group in zip(member.runs(1), history.groups[name], strict=True):
                    if group != NOWHERE:
                        yield from ((spot, group) for spot in spots)

    def _per_replica(self) -> list[str]:
        leader = self._request.footprint.replica_groups()
        keys = {leader[spot]: self._old[group] for spot, group in self._old_groups() if group in self._intact}
        for name, member in self._request.members.items():
            for replica, spot in enumerate(member.spots[:: member.component.workers * member.width]):
                if leader[spot] not in keys:
                    keys[leader[spot]] = self._claim(name, f"{name}-{replica}")
        return [keys[spot] for spot in leader]

    def _per_host(self, host_of: Sequence[int]) -> list[str]:
        before = dict(self._old_groups())
        kept = {spot: self._old[group] for spot, group in before.items() if group in self._intact}
        # A group that is rebuilt hands its key on to the host where its first rank goes.
        for spot, group in before.items():
            key = self._old[group]
            if spot not in kept and host_of[spot] not in self._of_host and key.startswith(f"{_PER_HOST}-"):
                self._of_host[host_of[spot]] = self._claim(_PER_HOST, key)
        return [kept.get(spot) or self._on_host(host) for spot, host in enumerate(host_of)]

    def _on_host(self, host: int) -> str:
        if host not in self._of_host:
            self._of_host[host] = self._claim(_PER_HOST, None)
        return self._of_host[host]

    def of_followers(self, name: str, hosts: Sequence[int], before: dict[int, int]) -> list[str]:
        """For each replica of a `perHostOf` component. `before` is its previous group on each host."""
        layout = self._request.spec.layout
        if layout == "Single":
            return [_SINGLE] * len(hosts)
        old = {host: before[host] for host in hosts if host in before}
        if layout == "PerHost":
            kept = {host: self._old[group] for host, group in old.items() if group in self._intact}
            return [kept.get(host) or self._on_host(host) for host in hosts]
        own = {host: self._old[group] for host, group in old.items()}
        kept = {host: self._claim(name, key) for host, key in own.items() if key.rpartition("-")[0] == name}
        return [kept.get(host) or self._claim(name, f"{name}-{at}") for at, host in enumerate(hosts)]

    def _claim(self, stem: str, wish: str | None) -> str:
        key = wish
        while key is None or key in self._taken:
            key = f"{stem}-{next(self._serials.setdefault(stem, count()))}"
        self._taken.add(key)
        return key
