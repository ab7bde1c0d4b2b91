"""Writes an assignment out as a plan, and adds the `perHostOf` replicas that the search left out."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlplacement.api.plan import Plan, PlannedComponent, PlannedWorker, split_into_groups
from rlplacement.api.ranges import format_parts
from rlplacement.api.rows import Column, Rows
from rlplacement.api.spec import Component
from rlplacement.planner.assembly.bundles import Bundles, PlacedComponent, column
from rlplacement.planner.assembly.group_keys import GroupKeys
from rlplacement.planner.inputs.bulk import as_array, count_earlier
from rlplacement.planner.inputs.bundle_table import FixedComponent, PerHostComponent
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.inputs.pools import PoolUsage, gpus_per_worker, positions_in_range
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.problem.cost import Assignment
from rlplacement.planner.validation import peer_of


def planned_component(
    component: Component, usage: PoolUsage, workers: Sequence[PlannedWorker]
) -> PlannedComponent:
    return PlannedComponent(
        name=component.name,
        role=component.effective_role,
        pool=usage.pool,
        gpu_range=format_parts(usage.ranges) or None,
        resources=component.resources,
        peer_component=peer_of(component),
        workers=workers,
    )


class PlanWriter:
    def __init__(self, request: PlanRequest, assignment: Assignment) -> None:
        self._request, self._assignment, history = request, assignment, request.history
        # For each group of the previous plan, whether all of its workers stay as they are.
        self.is_intact = history.keepable > 0 if history else np.zeros(0, bool)
        self.is_intact[history.moved_ranks(assignment.hosts) if history else []] = False
        self._keys = GroupKeys(request, set(np.flatnonzero(self.is_intact).tolist()))
        # The group of each bundle id. Those of `perHostOf` replicas are added after the others.
        self._group_of = self._keys.of_fixed_bundles(assignment.hosts)
        self._placed = {name: self._fixed(each) for name, each in request.components.items()}
        waiting = list(request.table.per_host)
        while waiting:
            waiting.remove(ready := next(each for each in waiting if each.spec.per_host_of in self._placed))
            self._placed[ready.spec.name] = self._per_host(ready, self._placed[ready.spec.per_host_of or ""])

    def write(self, *, optimal: bool, fewest_domains: Sequence[int]) -> Plan:
        tree, first_bundles = self._request.tree, self._keys.first_bundles
        bundles = Bundles(list(self._placed.values()), self._request.history)
        # These give the position in the plan of each host, and of each bundle id's group.
        hosts = np.cumsum(is_used := np.bincount(bundles.host_of) > 0) - 1
        groups = (np.cumsum(np.bincount(self._group_of) > 0) - 1)[self._group_of]
        ids, indices, done = np.flatnonzero(bundles.exists), np.zeros_like(groups), {}
        indices[ids] = count_earlier(groups[ids])
        for (name, each), gpus in zip(self._placed.items(), bundles.worker_gpus, strict=True):
            ranks = np.tile(np.arange(each.spec.workers), len(each.replicas))
            where = map(column, (as_array(each.replicas).repeat(each.spec.workers), ranks, hosts[each.hosts]))
            own = (column(of[each.bundles[:, 0]]) for of in (groups, indices))
            workers = Rows(PlannedWorker, [*where, gpus, *own, each.peers])
            done[name] = planned_component(each.spec, each.usage, workers)
        in_order = bundles.rows(ids[np.argsort(groups[ids], kind="stable")], hosts)
        keys = sorted(first_bundles, key=first_bundles.__getitem__)
        return Plan(
            levels=tree.levels[:-1],
            hosts=tree.planned_hosts(np.flatnonzero(is_used)),
            groups=split_into_groups(in_order, keys, np.bincount(groups[ids]).tolist()),
            components=tuple(done[each.name] for each in self._request.spec.components),
            optimal=optimal,
            fewest_domains=dict(zip(tree.levels, fewest_domains, strict=True)),
            broken_preferences=self._assignment.broken_preferences,
        )

    def _fixed(self, component: FixedComponent) -> PlacedComponent:
        request, name = self._request, component.spec.name
        hosts = self._assignment.hosts[name]
        kept = np.full_like(hosts, ABSENT)
        if history := request.history:
            kept = np.where(self.is_intact[history.groups[name]], history.positions[name], ABSENT)
        peers = Column.of(zip(request.peers[name])) if component.spec.near else column(0 * hosts, [()])
        return PlacedComponent(
            component.spec, component.usage, request.replicas[name], hosts, component.rows(1), peers, kept
        )

    def _per_host(self, component: PerHostComponent, target: PlacedComponent) -> PlacedComponent:
        spec, history, size = component.spec, self._request.history, component.spec.workers
        on_host: dict[int, list[int]] = {}
        for position, host in enumerate(target.hosts.tolist()):
            on_host.setdefault(host, []).append(position)
        # By host, the position and the first worker of the previous plan's replica there.
        old, starts = dict[int, PlannedWorker](), dict[int, int]()
        if history and (before := history.components.get(spec.name)):
            old_hosts = history.host_numbers[history.read(spec.name, "host")].tolist()
            starts = {old_hosts[at]: at for at in range(0, len(old_hosts), before.replica_size)}
            old = {host: before.workers[at] for host, at in starts.items()}
            starts = starts if (before.resources, before.replica_size) == (spec.resources, size) else {}
        hosts = _in_replica_order(list(dict.fromkeys(self._assignment.hosts[component.target].tolist())), old)
        kept = [starts[host] + rank if host in starts else ABSENT for host in hosts for rank in range(size)]

        own = as_array(positions_in_range(spec) if spec.resources.gpu else range(size))[:, None]
        own = own + np.arange(gpus_per_worker(spec))
        firsts = len(self._group_of) + np.arange(len(hosts)) * (own.max() + 1)
        old_groups = {host: worker.group for host, worker in old.items() if worker.group is not None}
        groups = self._keys.groups_of(
            self._keys.of_per_host_replicas(spec.name, hosts, old_groups), firsts.tolist()
        )
        self._group_of = np.append(self._group_of, np.repeat(groups, own.max() + 1))
        return PlacedComponent(
            spec,
            PoolUsage(component.pool),
            range(len(hosts)),
            np.repeat(hosts, size),
            (firsts[:, None, None] + own).reshape(len(kept), -1),
            column(np.arange(len(kept)) // size, [tuple(on_host[host]) for host in hosts]),
            as_array(kept),
        )


def _in_replica_order(hosts: Sequence[int], old: Mapping[int, PlannedWorker]) -> list[int]:
    """Orders the hosts so that the replica on each keeps its old number where it can."""
    kept = {old[host].replica: host for host in hosts if host in old and old[host].replica < len(hosts)}
    staying = set(kept.values())
    others = (host for host in hosts if host not in staying)
    return [kept[replica] if replica in kept else next(others) for replica in range(len(hosts))]
