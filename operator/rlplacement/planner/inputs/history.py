"""Matches the previous plan to today's workers and hosts, so that a replan can leave them in place."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlplacement.api.rows import NONE
from rlplacement.api.spec import Component, Layout
from rlplacement.planner.inputs.bulk import Numbers, as_array, distinct
from rlplacement.planner.inputs.bundle_table import BundleTable
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.outcome import Previous

# This stands for a missing host, group or position. It is -1 so that it can index a padded list.
ABSENT = NONE
# The host of each worker, by the name of its fixed component.
WorkerHosts = Mapping[str, Numbers]


class History:
    def __init__(self, previous: Previous, layout: Layout, table: BundleTable, tree: DomainTree) -> None:
        self.plan, self._table = previous.plan, table
        # Today's number of each host of the previous plan.
        self.host_numbers = tree.numbers_of(self.plan.hosts)
        self.components = {each.name: each for each in self.plan.components}
        # These give the previous position, host and group of each worker, or ABSENT, by component name.
        self.positions = {
            name: self._positions(each.spec, previous.replicas.get(name) or range(each.spec.replicas))
            for name, each in table.components.items()
        }
        self.hosts = {
            name: self.host_numbers[self.read(name, "host", at)] for name, at in self.positions.items()
        }
        self.groups = {name: self.read(name, "group", at) for name, at in self.positions.items()}
        # For each group, its ranks if it is healthy and stays as it is unless one of them moves, or else 0.
        self.keepable = self._keepable(previous.broken_groups, layout)

    def read(self, name: str, field: str, positions: Numbers | slice = slice(-1)) -> Numbers:
        """Returns a field of the workers that a component had at these positions, by default of all."""
        old = self.components[name].rows.column(field).numbers if name in self.components else []
        return np.append(np.asarray(old, np.int64), ABSENT)[positions]

    def _positions(self, component: Component, replicas: Sequence[int]) -> Numbers:
        old = self.components.get(component.name)
        size, had = (old.replica_size, old.replica_numbers) if old else (0, ())
        # The old numbers rise. A replica whose number is not among them is new.
        numbers = as_array(replicas)
        at = (before := np.append(np.asarray(had, np.int64), ABSENT))[:-1].searchsorted(numbers)
        firsts = np.where(before[at] == numbers, at * size, ABSENT)[:, None]
        ranks = np.arange(component.workers)
        return np.where((firsts != ABSENT) & (ranks < size), firsts + ranks, ABSENT).ravel()

    def _keepable(self, broken: Sequence[int], layout: Layout) -> Numbers:
        # The first count is that of ABSENT, which goes last in the result.
        ranks, present = np.zeros((2, len(self.plan.groups) + 1), np.int64)
        per_host = {each.spec.name: each.spec.resources for each in self._table.per_host}
        for name, old in self.components.items():
            if per_host.get(name) != old.resources:
                ranks += np.bincount(self.read(name, "group") + 1, minlength=len(ranks))
            if (now := self._table.components.get(name)) and now.spec.resources == old.resources:
                live = self.groups[name][self.hosts[name] != ABSENT]
                present += np.bincount(live + 1, minlength=len(ranks))
        keepable = np.append(np.where(present == ranks, ranks, 0)[1:], 0)
        keepable[[*broken, *self._regrouped(layout)]] = 0
        return keepable

    def _regrouped(self, layout: Layout) -> list[int]:
        """Returns the old groups that today's layout would split, join or add to."""
        if layout == "PerHost":
            return [at for at, each in enumerate(self.plan.groups) if len({b.host for b in each.bundles}) > 1]
        ids = len(self._table.is_gpu)
        now = self._table.replica_groups if layout == "PerReplica" else np.zeros(ids, np.int64)
        pairs = [
            (self.groups[name] + 1) * ids + now[component.first_bundles]
            for name, component in self._table.components.items()
        ]
        olds, news = np.divmod(distinct(np.concatenate(pairs)), ids)
        return list(olds[(np.bincount(olds)[olds] > 1) | (np.bincount(news)[news] > 1)] - 1)

    def moved_ranks(self, hosts: WorkerHosts) -> Numbers:
        """Returns the previous group of each rank that these hosts would move off a live host."""
        return np.concatenate(
            [self.groups[name][(old != hosts[name]) & (old != ABSENT)] for name, old in self.hosts.items()]
        )

    def peers(self, name: str, target: str) -> list[int]:
        """Returns the peer that each worker had, as a position among the target's workers of today."""
        old = self.components.get(name)
        if old is None or old.peer_component != target:
            return []
        today = {before: now for now, before in enumerate(self.positions[target].tolist())}
        peers = [today.get(own[0], ABSENT) if own else ABSENT for own in old.rows.column("peers").cells()]
        return [ABSENT if at == ABSENT else peers[at] for at in self.positions[name].tolist()]
