"""Decides which placement group each bundle joins, and names it by a key that lasts across replans."""

from collections.abc import Iterator, Sequence
from itertools import count

from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.inputs.request import PlanRequest

_SINGLE = "all"
_PER_HOST = "host"


class GroupKeys:
    """`intact` has the old groups that stay as they are. Hosts are numbered as in the request's tree."""

    def __init__(self, request: PlanRequest, intact: set[int]) -> None:
        self._request, self._intact = request, intact
        self._old = [group.key for group in request.history.plan.groups] if request.history else []
        self._taken = {self._old[group] for group in intact}
        self._of_host: dict[int, str] = {}
        self._serials: dict[str, Iterator[int]] = {}

    def of_bundles(self, host_of: Sequence[int], hosts: Sequence[int]) -> list[str]:
        """`host_of` gives each bundle's position in `hosts`."""
        layout = self._request.spec.layout
        if layout == "Single":
            return [_SINGLE] * len(host_of)
        return self._by_replica() if layout == "PerReplica" else self._by_host([hosts[at] for at in host_of])

    def _old_groups(self) -> Iterator[tuple[int, int]]:
        """Yields (bundle id, previous group) for each bundle of each worker that had a group."""
        if history := self._request.history:
            for name, component in self._request.components.items():
                for ids, group in zip(component.chunks(1), history.groups[name], strict=True):
                    yield from ((bundle, group) for bundle in ids if group != ABSENT)

    def _by_replica(self) -> list[str]:
        first = self._request.table.replica_groups()
        keys = {first[at]: self._old[group] for at, group in self._old_groups() if group in self._intact}
        for name, component in self._request.components.items():
            for replica, bundle in enumerate(component.first_bundles[:: component.spec.workers]):
                if first[bundle] not in keys:
                    keys[first[bundle]] = self._unused_key(name, f"{name}-{replica}")
        return [keys[bundle] for bundle in first]

    def _by_host(self, host_of: Sequence[int]) -> list[str]:
        before = dict(self._old_groups())
        kept = {bundle: self._old[group] for bundle, group in before.items() if group in self._intact}
        # A group that is rebuilt hands its key on to the host where its first rank goes.
        for bundle, group in before.items():
            if bundle not in kept and self._old[group].startswith(f"{_PER_HOST}-"):
                self._host_key(host_of[bundle], self._old[group])
        return [kept.get(bundle) or self._host_key(host) for bundle, host in enumerate(host_of)]

    def _host_key(self, host: int, wanted: str | None = None) -> str:
        if host not in self._of_host:
            self._of_host[host] = self._unused_key(_PER_HOST, wanted)
        return self._of_host[host]

    def of_per_host_replicas(self, name: str, hosts: Sequence[int], before: dict[int, int]) -> list[str]:
        """Returns a key for a `perHostOf` replica on each host. `before` has its previous group there."""
        layout = self._request.spec.layout
        if layout == "Single":
            return [_SINGLE] * len(hosts)
        old = {host: self._old[before[host]] for host in hosts if host in before}
        if layout == "PerHost":
            return [old[host] if before.get(host) in self._intact else self._host_key(host) for host in hosts]
        kept = {at: self._unused_key(name, key) for at, key in old.items() if key.rpartition("-")[0] == name}
        return [kept.get(host) or self._unused_key(name, f"{name}-{at}") for at, host in enumerate(hosts)]

    def _unused_key(self, prefix: str, wanted: str | None) -> str:
        key = wanted
        while key is None or key in self._taken:
            key = f"{prefix}-{next(self._serials.setdefault(prefix, count()))}"
        self._taken.add(key)
        return key
