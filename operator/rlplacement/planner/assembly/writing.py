"""Writes an assignment out as a plan, and adds the `perHostOf` replicas that the search left out."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, repeat
from operator import attrgetter

from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.ranges import format_ranges
from rlplacement.api.spec import Component
from rlplacement.planner.assembly.bundles import Bundles
from rlplacement.planner.assembly.group_keys import GroupKeys
from rlplacement.planner.inputs.bulk import from_rows, select
from rlplacement.planner.inputs.bundle_table import FixedComponent, PerHostComponent
from rlplacement.planner.inputs.pools import PoolUsage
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
        gpu_range=format_ranges(chain.from_iterable(usage.ranges)) or None,
        resources=component.resources,
        peer_component=peer_of(component),
        workers=tuple(workers),
    )


class PlanWriter:
    def __init__(self, request: PlanRequest, assignment: Assignment) -> None:
        self._request, self._assignment = request, assignment
        hosts, history = assignment.hosts, request.history
        self._used = sorted(set().union(*hosts.values()))
        self._numbers = {host: number for number, host in enumerate(self._used)}
        intact = history.keepable.keys() - history.moved_ranks(hosts) if history else set()
        self._bundles, self._keys = Bundles(request, hosts, self._numbers, intact), GroupKeys(request, intact)
        # For each key, the group's position in the plan and its bundles.
        self._groups: dict[str, tuple[int, list[Bundle]]] = {}

    def write(self, *, optimal: bool, fewest_domains: Sequence[int]) -> Plan:
        request, tree = self._request, self._request.tree
        # For each bundle id, the position of its group and its index in the group.
        groups: list[int] = []
        indices: list[int] = []
        for key, same in groupby(self._keys.of_bundles(self._bundles.host_of, self._used)):
            own = self._bundles.by_id[len(groups) : len(groups) + len(list(same))]
            group, first = self._add_to_group(key, filter(None, own))
            groups += [group] * len(own)
            # A bundle that was merged into another takes no index.
            indices += accumulate(map(bool, own[:-1]), initial=first)
        done = {name: self._fixed(each, groups, indices) for name, each in request.components.items()}
        waiting = list(request.table.per_host)
        while waiting:
            ready = next(each for each in waiting if each.spec.per_host_of in done)
            waiting.remove(ready)
            done[ready.spec.name] = self._per_host(ready, done[ready.spec.per_host_of or ""])
        hosts = [tree.hosts[host] for host in self._used]
        return Plan(
            levels=tree.levels[:-1],
            hosts=from_rows(PlannedHost, map(attrgetter(*PlannedHost._fields), hosts)),
            groups=tuple([Group(key, tuple(bundles)) for key, (_, bundles) in self._groups.items()]),
            components=tuple(done[each.name] for each in request.spec.components),
            optimal=optimal,
            fewest_domains=dict(zip(tree.levels, fewest_domains, strict=True)),
            broken_preferences=self._assignment.broken_preferences,
        )

    def _add_to_group(self, key: str, added: Iterable[Bundle]) -> tuple[int, int]:
        """Returns the position of the group, and the index there of the first of these bundles."""
        position, bundles = self._groups.setdefault(key, (len(self._groups), []))
        first = len(bundles)
        bundles += added
        return position, first

    def _fixed(self, component: FixedComponent, groups: list[int], indices: list[int]) -> PlannedComponent:
        spec, size, bundles = component.spec, component.spec.workers, component.first_bundles
        rows = zip(
            chain.from_iterable(map(repeat, range(spec.replicas), repeat(size))),
            chain.from_iterable(repeat(range(size))),
            select(self._bundles.host_of, bundles),
            self._bundles.worker_gpus(component),
            select(groups, bundles),
            select(indices, bundles),
            zip(self._request.peers[spec.name]) if spec.near else repeat(()),
            strict=False,
        )
        return planned_component(spec, component.usage, from_rows(PlannedWorker, rows))

    def _per_host(self, component: PerHostComponent, target: PlannedComponent) -> PlannedComponent:
        name, history = component.spec.name, self._request.history
        on_host: dict[int | None, list[int]] = {}
        for position, worker in enumerate(target.workers):
            on_host.setdefault(worker.host, []).append(position)
        old = {}
        if history and name in history.components:
            old = {
                history.host_numbers[w.host]: w
                for w in history.components[name].workers
                if w.host is not None
            }
        hosts = _in_replica_order(list(dict.fromkeys(self._assignment.hosts[component.target])), old)
        old_groups = {host: worker.group for host, worker in old.items() if worker.group is not None}
        keys, workers = self._keys.of_per_host_replicas(name, hosts, old_groups), []
        for replica, (host, key) in enumerate(zip(hosts, keys, strict=True)):
            bundles, of_worker = self._bundles.add_per_host_replica(component.spec, host)
            (group, first), number = self._add_to_group(key, bundles), self._numbers[host]
            peers = tuple(on_host[number])
            for rank, at in enumerate(of_worker):
                workers.append(
                    PlannedWorker(replica, rank, number, bundles[at].gpus, group, first + at, peers)
                )
        return planned_component(component.spec, PoolUsage(component.pool), workers)


def _in_replica_order(hosts: Sequence[int], old: Mapping[int, PlannedWorker]) -> list[int]:
    """Orders the hosts so that the replica on each keeps its old number where it can."""
    kept = {old[host].replica: host for host in hosts if host in old and old[host].replica < len(hosts)}
    staying = set(kept.values())
    others = (host for host in hosts if host not in staying)
    return [kept[replica] if replica in kept else next(others) for replica in range(len(hosts))]
