"""Matches the previous plan to today's workers and hosts, so that a replan can leave them in place."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rlplacement.api.spec import Component, Layout
from rlplacement.planner.inputs.bundle_table import BundleTable
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.outcome import Previous

# This stands for a missing host, group or position. It is -1 so that it can index a padded list.
ABSENT = -1
# The host of each worker, by the name of its fixed component.
WorkerHosts = Mapping[str, Sequence[int]]


class History:
    def __init__(self, previous: Previous, layout: Layout, table: BundleTable, tree: DomainTree) -> None:
        self.plan, self._table = previous.plan, table
        numbers = {host.name: number for number, host in enumerate(tree.hosts)}
        # Today's number of each host of the previous plan.
        self.host_numbers = [numbers.get(host.name, ABSENT) for host in self.plan.hosts]
        self.components = {each.name: each for each in self.plan.components}
        # These give the previous position, host and group of each worker, or ABSENT, by component name.
        self.positions = {name: self._positions(each.spec) for name, each in table.components.items()}
        self.hosts: dict[str, list[int]] = {}
        self.groups: dict[str, list[int]] = {}
        for name, positions in self.positions.items():
            old = self.components[name].workers if name in self.components else ()
            hosts = [ABSENT if each.host is None else self.host_numbers[each.host] for each in old] + [ABSENT]
            groups = [ABSENT if each.group is None else each.group for each in old] + [ABSENT]
            self.hosts[name] = [hosts[position] for position in positions]
            self.groups[name] = [groups[position] for position in positions]
        # The number of ranks in each healthy group that stays as it is if none of them moves.
        self.keepable = self._keepable(previous.broken, self._regrouped(layout))

    def _positions(self, component: Component) -> list[int]:
        old = self.components.get(component.name)
        last = old.workers[-1] if old and old.workers else None
        replicas, workers = (last.replica + 1, last.rank + 1) if last else (0, 0)
        return [
            replica * workers + rank if replica < replicas and rank < workers else ABSENT
            for replica in range(component.replicas)
            for rank in range(component.workers)
        ]

    def _keepable(self, broken: frozenset[str], regrouped: set[int]) -> dict[int, int]:
        per_host = {each.spec.name: each.spec.resources for each in self._table.per_host}
        ranks = Counter(
            worker.group
            for each in self.plan.components
            if per_host.get(each.name) != each.resources
            for worker in each.workers
            if worker.group is not None
        )
        present = Counter(
            group
            for name, component in self._table.components.items()
            if name in self.components and self.components[name].resources == component.spec.resources
            for group, host in zip(self.groups[name], self.hosts[name], strict=True)
            if host != ABSENT
        )
        return {
            group: count
            for group, count in ranks.items()
            if present[group] == count
            and group not in regrouped
            and self.plan.groups[group].key not in broken
        }

    def _regrouped(self, layout: Layout) -> set[int]:
        """Returns the old groups that today's layout would split, join or add to."""
        if layout == "PerHost":
            return {at for at, each in enumerate(self.plan.groups) if len({b.host for b in each.bundles}) > 1}
        now = self._table.replica_groups() if layout == "PerReplica" else [0] * len(self._table.is_gpu)
        pairs = {
            (group, now[bundle])
            for name, component in self._table.components.items()
            for group, bundle in zip(self.groups[name], component.first_bundles, strict=True)
        }
        olds, news = Counter(old for old, _ in pairs), Counter(new for _, new in pairs)
        return {old for old, new in pairs if olds[old] > 1 or news[new] > 1}

    def moved_ranks(self, hosts: WorkerHosts) -> list[int]:
        """Returns the previous group of each rank that these hosts would move off a live host."""
        return [
            group
            for name, old_hosts in self.hosts.items()
            for old, new, group in zip(old_hosts, hosts[name], self.groups[name], strict=True)
            if old not in (new, ABSENT)
        ]

    def kept_gpus(self, intact: set[int]) -> dict[int, int]:
        """Returns the GPU number of each bundle id in these groups, which stay as they are."""
        gpus: dict[int, int] = {}
        for name, component in self._table.components.items():
            for own, group, at in zip(
                component.chunks(1), self.groups[name], self.positions[name], strict=True
            ):
                if group in intact:
                    gpus.update(zip(own, self.components[name].workers[at].gpus, strict=False))
        return gpus

    def kept_per_host_gpus(self, hosts: WorkerHosts) -> dict[tuple[str, int], tuple[int, ...]]:
        """Returns the GPU numbers of each `perHostOf` replica that stays, by component name and host."""
        gpus: dict[tuple[str, int], list[int]] = {}
        for now, _, target in self._table.per_host:
            old, staying = self.components.get(now.name), set(hosts[target])
            if (
                old
                and old.workers
                and old.resources == now.resources
                and old.workers[-1].rank + 1 == now.workers
            ):
                for worker in old.workers:
                    if worker.host is not None and (host := self.host_numbers[worker.host]) in staying:
                        gpus.setdefault((now.name, host), []).extend(worker.gpus)
        return {key: tuple(dict.fromkeys(numbers)) for key, numbers in gpus.items()}

    def peers(self, name: str, target: str) -> list[int]:
        """Returns the peer that each worker had, as a position among the target's workers of today."""
        old = self.components.get(name)
        if old is None or old.peer_component != target:
            return []
        today = {before: now for now, before in enumerate(self.positions[target])}
        peers = [today.get(each.peers[0], ABSENT) if each.peers else ABSENT for each in old.workers]
        return [ABSENT if at == ABSENT else peers[at] for at in self.positions[name]]
