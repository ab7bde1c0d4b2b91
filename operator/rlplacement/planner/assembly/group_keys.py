"""Decides which placement group each bundle joins, and names it by a key that lasts across replans."""

from collections.abc import Iterator, Sequence
from itertools import count, repeat

from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.inputs.history import ABSENT, WorkerHosts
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
        # By its key, the first bundle id of each group. That id stands for the group.
        self.first_bundles: dict[str, int] = {}

    def groups_of(self, keys: Sequence[str], bundles: Sequence[int]) -> Numbers:
        return as_array(list(map(self.first_bundles.setdefault, keys, bundles)))

    def of_fixed_bundles(self, hosts: WorkerHosts) -> Numbers:
        request, count = self._request, len(self._request.table.is_gpu)
        if request.spec.layout == "PerReplica":
            return self._by_replica()
        keys = [_SINGLE] * count if request.spec.layout == "Single" else self._by_host(hosts)
        return self.groups_of(keys, range(count))

    def _by_replica(self) -> Numbers:
        request, keys, waiting = self._request, dict[int, str](), list[tuple[int, str, int]]()
        for name, component in request.components.items():
            size = component.spec.workers
            firsts = request.table.replica_groups[component.rows(size)[:, 0]].tolist()
            waiting += zip(firsts, repeat(name), request.replicas[name], strict=False)
            old = request.history.groups[name][::size].tolist() if request.history else []
            keys |= {
                first: self._old[at] for first, at in zip(firsts, old, strict=False) if at in self._intact
            }
        for first, name, replica in waiting:
            if first not in keys:
                keys[first] = self._unused_key(name, f"{name}-{replica}")
        self.groups_of(list(keys.values()), list(keys))
        return request.table.replica_groups

    def _by_host(self, hosts: WorkerHosts) -> list[str]:
        host_of, history = [0] * len(self._request.table.is_gpu), self._request.history
        before: dict[int, int] = {}
        for name, component in self._request.components.items():
            groups = history.groups[name].tolist() if history else repeat(ABSENT)
            for ids, host, group in zip(
                component.rows(1).tolist(), hosts[name].tolist(), groups, strict=False
            ):
                for bundle in ids:
                    host_of[bundle] = host
                    before |= {bundle: group} if group != ABSENT else {}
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
