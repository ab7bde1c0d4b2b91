"""Chooses the replicas that are given up, whole, to make room for more important ones."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from itertools import accumulate, count, islice

import numpy as np

from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.replicas import in_repair_order
from rlplacement.api.rows import NONE
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import natural_order
from rlplacement.planner.budget import Budget, first_passing
from rlplacement.planner.inputs.bulk import distinct
from rlplacement.planner.inputs.held import tree_beside
from rlplacement.planner.inputs.pools import overlapping, pool_usages
from rlplacement.planner.inputs.replica_counts import tied_replicas
from rlplacement.planner.inputs.request import usable_tree
from rlplacement.planner.outcome import Previous, Refusal, Replica, groups_of_replicas
from rlplacement.planner.refusal.counting import Counting
from rlplacement.planner.refusal.edits import changed
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.levels import Domains


class ReplicaStates:
    """Sorts the replicas of the previous plan, and those that it lacks, by what is to become of them."""

    def __init__(self, spec: PlacementSpec, inventory: Inventory, previous: Previous | None) -> None:
        self._previous = previous
        self.healthy: list[Replica] = []
        # These must be placed for the job to be Ready: broken ones first, and the least damaged of those.
        self.to_mend: list[Replica] = []
        self.broken_surplus: list[Replica] = []
        self.new_surplus: list[Replica] = []
        self._healthy_surplus: dict[str, int] = {}
        self._old = {each.name: each for each in previous.plan.components} if previous else {}
        live = cache(lambda: {host.name for host in inventory.hosts})
        for component in in_repair_order(spec):
            name = component.name
            wanted, needed = spec.wanted_replicas(component), spec.needed_replicas(component)
            numbers = self._old[name].replica_numbers if name in self._old else ()
            lost = dict.fromkeys(self._broken_numbers(name), 0)
            # The damage only puts broken replicas in order.
            for number in lost if len(lost) > 1 else ():
                lost[number] = sum(host.name not in live() for host in self.hosts_of((name, number)))
            # Only a driver that has asked for surplus replicas is prepared for gaps in their numbers.
            may_have_gaps = component.min_replicas is not None and name not in tied_replicas(spec)
            kept = [number for number in numbers if number < wanted or may_have_gaps]
            kept.sort(key=lambda number: lost.get(number, -1))
            taken, healthy = set(kept), min(wanted, len(kept - lost.keys()))
            unused = islice((number for number in count() if number not in taken), max(0, wanted - len(kept)))
            replicas = [(name, number) for number in (*kept[:wanted], *unused)]
            self.healthy += replicas[:healthy]
            self.to_mend += replicas[healthy:needed]
            self.broken_surplus += replicas[max(healthy, needed) : len(kept)]
            self.new_surplus += replicas[max(len(kept), needed) :]
            self._healthy_surplus[name] = max(0, healthy - needed)

    def _broken_numbers(self, name: str) -> list[int]:
        if not (previous := self._previous) or not previous.broken or name not in self._old:
            return []
        replicas, groups = (np.asarray(self._old[name].rows.column(f).numbers) for f in ("replica", "group"))
        return list(distinct(replicas[np.isin(groups, previous.broken_groups)]).tolist())

    @property
    def needed(self) -> set[Replica]:
        return {*self.healthy, *self.to_mend}.difference(self.surplus_to_give_up)

    def hosts_of(self, replica: Replica) -> set[PlannedHost]:
        """Those that it has in the previous plan."""
        if self._previous is None or (old := self._old.get(replica[0])) is None:
            return set()
        replicas, hosts = (old.rows.column(field).numbers for field in ("replica", "host"))
        own = hosts[bisect_left(replicas, replica[1]) : bisect_right(replicas, replica[1])]
        return {self._previous.plan.hosts[at] for at in set(own) - {NONE}}

    @cached_property
    def surplus_to_give_up(self) -> list[Replica]:
        """As many healthy replicas as the job can do without, starting with those next to the broken ones."""
        if not any(self._healthy_surplus.values()):
            return []
        damaged = {host.domains for replica in self.to_mend for host in self.hosts_of(replica)}
        around_damage = {path[:depth] for path in damaged for depth in range(len(path) + 1)}

        @cache
        def place(path: Domains) -> tuple[int, list[str]]:
            closeness = sum(path[:depth] in around_damage for depth in range(len(path) + 1))
            # Neighbours go together, so that a whole segment can move to where they were.
            return closeness, list(map(natural_order, path))

        def order(replica: Replica) -> tuple[object, ...]:
            # A replica that was planned under RayDefault has no host.
            return place(min(hosts).domains if (hosts := self.hosts_of(replica)) else ()), replica[1]

        left, found = dict(self._healthy_surplus), []
        for replica in sorted((each for each in self.healthy if left[each[0]]), key=order, reverse=True):
            if left[replica[0]]:
                left[replica[0]] -= 1
                found.append(replica)
        return found

    def give_up_fewest(
        self,
        candidates: Sequence[Replica],
        plan_without: Callable[[Collection[Replica]], Plan | Refusal],
        may_fit_without: Callable[[Collection[Replica]], bool],
    ) -> Plan | Refusal:
        """Gives up candidates from the front until there is a plan, then keeps those that it leaves be.

        Counting tells how many must go at least, and that many are most often enough.
        """

        @cache
        def without_first(number: int) -> Plan | Refusal:
            return plan_without(candidates[:number])

        def fits(number: int) -> bool:
            return isinstance(without_first(number), Plan)

        steps, no_limit = len(candidates) + 1, Budget(1)
        fewest = first_passing(0, steps, lambda number: may_fit_without(candidates[:number]), no_limit)
        if fewest == steps:
            return Refusal("", proved=True)
        if not fits(fewest) and not fits(len(candidates)):
            return without_first(len(candidates))
        fewest = first_passing(fewest, steps, fits, no_limit)
        plan = without_first(fewest)
        assert isinstance(plan, Plan)
        taken = self._hosts_with_new_groups(plan) if fewest else set()
        in_the_way = [
            each for each in candidates[:fewest] if any(host.name in taken for host in self.hosts_of(each))
        ]
        if 0 < len(in_the_way) < fewest and isinstance(better := plan_without(in_the_way), Plan):
            return better
        return plan

    def _hosts_with_new_groups(self, plan: Plan) -> set[str]:
        old = self._previous
        staying = {key for key, _ in old.plan.groups} - old.broken if old and old.repair else set()

        def places(of: Plan) -> set[tuple[str, str]]:
            hosts, ends = of.bundles.column("host").numbers, accumulate(len(own) for _, own in of.groups)
            groups = (each for each in zip(of.groups, ends, strict=True) if each[0].key not in staying)
            return {
                (key, of.hosts[at].name)
                for (key, own), end in groups
                for at in set(hosts[end - len(own) : end])
            }

        return {host for _, host in places(plan) - (places(old.plan) if old else set())}


class RoomCount:
    """Rules out sets of replicas by what a plan's groups leave free, far more quickly than a search."""

    def __init__(self, spec: PlacementSpec, inventory: Inventory, plan: Plan | None) -> None:
        self._spec, self._plan, self._tree = spec, plan, usable_tree(spec, inventory)
        shared = overlapping(pool_usages(spec))
        self._counted = [c for c in spec.components if not c.per_host_of and c.name not in shared]
        self._groups = groups_of_replicas(plan) if plan else {}
        self._keys = [group.key for group in plan.groups] if plan else []

    def may_fit(self, replicas: Collection[Replica], broken: Collection[str] = ()) -> bool:
        """Those of the replicas that have groups, none of them `broken`, stay where they are."""
        lost = {at for at, key in enumerate(self._keys) if key in broken}
        staying = {each: own for each in replicas if (own := self._groups.get(each)) and lost.isdisjoint(own)}
        missing = Counter(name for name, _ in set(replicas).difference(staying))
        components = [
            changed(c, replicas=missing[c.name], gpu_range=None) for c in self._counted if missing[c.name]
        ]
        if not components or self._spec.strategy == "RayDefault":
            return True
        groups = set[int]().union(*staying.values())
        tree = tree_beside(groups, self._plan, self._spec, self._tree) if self._plan else self._tree
        return not Counting(tree, Budget(0)).too_few(
            changed(self._spec, components=tuple(components), pools=())
        )
