"""Chooses the replicas that are given up, whole, to make room for more important ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import count, islice

from rlplacement.api.plan import Plan
from rlplacement.api.replicas import broken_replicas, in_repair_order, replicas_of
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import natural_order
from rlplacement.planner.budget import Budget, first_passing
from rlplacement.planner.inputs.pools import overlapping, pool_usages
from rlplacement.planner.inputs.replica_counts import tied_replicas
from rlplacement.planner.inputs.request import usable_tree
from rlplacement.planner.inputs.resources import GPU, free_in, with_free_gpus
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.refusal.counting import Counting
from rlplacement.planner.refusal.edits import changed
from rlplacement.planner.replicas.numbering import Replica
from rlplacement.topology.inventory import Inventory


class ReplicaStates:
    """Sorts the replicas of the previous plan, and those that it lacks, by what is to become of them."""

    def __init__(self, spec: PlacementSpec, inventory: Inventory, previous: Previous | None) -> None:
        self._previous = previous
        # The names of the hosts of each replica of the previous plan.
        self.hosts: dict[Replica, set[str]] = {}
        self.healthy: list[Replica] = []
        # These must be placed for the job to be Ready: broken ones first, and the least damaged of those.
        self.to_mend: list[Replica] = []
        self.broken_surplus: list[Replica] = []
        self.new_surplus: list[Replica] = []
        self._healthy_surplus: dict[str, int] = {}
        old = {each.name: each for each in previous.plan.components} if previous else {}
        live = {host.name for host in inventory.hosts} if previous else set()
        for component in in_repair_order(spec):
            name, wanted, needed = (
                component.name,
                spec.wanted_replicas(component),
                spec.needed_replicas(component),
            )
            numbers, broken = {}, set()
            if previous and name in old:
                numbers = replicas_of(old[name])
                broken = broken_replicas(previous.plan, old[name], previous.broken)
                for number, workers in numbers.items():
                    positions = {worker.host for worker in workers if worker.host is not None}
                    self.hosts[name, number] = {previous.plan.hosts[position].name for position in positions}
            # Only a driver that has asked for surplus replicas is prepared for gaps in their numbers.
            may_have_gaps = component.min_replicas is not None and name not in tied_replicas(spec)
            kept = [number for number in numbers if number < wanted or may_have_gaps]
            kept.sort(key=lambda number: (number in broken, len(self.hosts[name, number] - live), number))
            taken, healthy = set(kept), min(wanted, len(set(kept) - broken))
            unused = islice((number for number in count() if number not in taken), max(0, wanted - len(kept)))
            replicas = [(name, number) for number in (*kept[:wanted], *unused)]
            self.healthy += replicas[:healthy]
            self.to_mend += replicas[healthy:needed]
            self.broken_surplus += replicas[max(healthy, needed) : len(kept)]
            self.new_surplus += replicas[max(len(kept), needed) :]
            self._healthy_surplus[name] = max(0, healthy - needed)

    @property
    def surplus_to_give_up(self) -> list[Replica]:
        """As many healthy replicas as the job can do without, starting with those next to the broken ones."""
        if self._previous is None or not any(self._healthy_surplus.values()):
            return []
        domains = {host.name: host.domains for host in self._previous.plan.hosts}
        damaged = {domains[host] for replica in self.to_mend for host in self.hosts.get(replica, ())}
        around_damage = {path[:depth] for path in damaged for depth in range(len(path) + 1)}

        def order(replica: Replica) -> tuple[int, list[str], int]:
            path = domains[min(self.hosts[replica])]
            closeness = sum(path[:depth] in around_damage for depth in range(len(path) + 1))
            # Neighbours go together, so that a whole segment can move to where they were.
            return closeness, list(map(natural_order, path)), replica[1]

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
        in_the_way = [each for each in candidates[:fewest] if self.hosts[each] & taken]
        if 0 < len(in_the_way) < fewest and isinstance(better := plan_without(in_the_way), Plan):
            return better
        return plan

    def _hosts_with_new_groups(self, plan: Plan) -> set[str]:
        def places(of: Plan) -> set[tuple[str, str]]:
            return {
                (group.key, of.hosts[bundle.host].name) for group in of.groups for bundle in group.bundles
            }

        return {host for _, host in places(plan) - (places(self._previous.plan) if self._previous else set())}


class GpuCount:
    """Rules out sets of replicas by the GPUs that a plan's groups leave, far more quickly than a search."""

    def __init__(self, spec: PlacementSpec, inventory: Inventory, plan: Plan | None) -> None:
        self._spec, self._tree = spec, usable_tree(spec, inventory)
        shared = overlapping(pool_usages(spec))
        self._counted = [c for c in spec.components if not c.per_host_of and c.name not in shared]
        # The keys of each replica's groups, and by key a group's GPUs on each host that is left.
        self._keys: dict[Replica, set[str]] = defaultdict(set)
        self._held: dict[str, Counter[int]] = defaultdict(Counter)
        if plan is None or not plan.groups:
            return
        for each in plan.components:
            for replica, group in {(worker.replica, worker.group or 0) for worker in each.workers}:
                self._keys[each.name, replica].add(plan.groups[group].key)
        numbers = {host.name: at for at, host in enumerate(self._tree.hosts)}
        for key, bundles in plan.groups:
            for bundle in bundles:
                if (host := numbers.get(plan.hosts[bundle.host].name)) is not None:
                    self._held[key][host] += len(bundle.gpus)

    def may_fit(self, replicas: Collection[Replica], broken: Collection[str] = ()) -> bool:
        """Those of the replicas that have groups, none of them `broken`, stay where they are."""
        staying = {each for each in replicas if self._keys.get(each) and self._keys[each].isdisjoint(broken)}
        missing = Counter(name for name, _ in set(replicas) - staying)
        components = [
            changed(c, replicas=missing[c.name], gpu_range=None) for c in self._counted if missing[c.name]
        ]
        if not components or self._spec.strategy == "RayDefault":
            return True
        free = list(free_in(self._tree, GPU, self._spec))
        for key in {key for each in staying for key in self._keys[each]}:
            for host, gpus in self._held[key].items():
                free[host] = max(0, free[host] - gpus)
        rest = changed(self._spec, components=tuple(components), pools=())
        return not Counting(with_free_gpus(self._tree, free), Budget(0)).too_few(rest)
