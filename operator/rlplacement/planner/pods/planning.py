"""Chooses nodes for pending pods so that a placement can be planned on them.

With one shape and enough pods, a plan on every pod that could run is the whole problem, and its hosts go to
the real pods. Where shapes compete for GPUs, or the pods' numbers or `replica-within` stand in the way,
`packing` also finds nodes for exactly the pods that there are, and the better plan is taken.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.replicas import replicas_of
from rlplacement.api.rows import NONE
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.summary import closest_domain, domains_spanned
from rlplacement.planner.budget import Budget, easy_plan, first_passing
from rlplacement.planner.inputs.replica_counts import at_wanted_size
from rlplacement.planner.inputs.resources import GPU, total_need
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.pods.constraints import PendingPod, PodConstraints, SameDomain
from rlplacement.planner.pods.filling import PodsToPlace
from rlplacement.planner.pods.node_search import find_nodes
from rlplacement.planner.pods.packing import fewest_domains, packings
from rlplacement.planner.refusal.explanation import explained
from rlplacement.planner.replicas.numbering import with_only
from rlplacement.planner.replicas.room import ReplicaStates
from rlplacement.planner.replicas.shortfall import Shortfall, shortfall
from rlplacement.planner.replicas.spares import SpareHost, choose_spares
from rlplacement.planner.replicas.surplus import needed_part, plan
from rlplacement.topology.candidates import Candidates, candidate_hosts
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.hosts import PlacedPod, host_of_pod
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.kuberay import PodShape

# The name of each pod's node, by the pod's id.
NodeOfPod = dict[str, str]


@dataclass(frozen=True)
class PodPlan:
    outcome: Plan | Refusal
    # All the hosts that the planner could choose from.
    inventory: Inventory
    nodes: NodeOfPod = field(default_factory=dict)
    # One sentence for each worker group that has more pods than the nodes have room for.
    shortages: tuple[str, ...] = ()
    # The names of the hosts that the plan or its spares use, and what it lacks of all that is wanted.
    used: frozenset[str] = frozenset()
    shortfall: Shortfall | None = None
    # This gives a refusal its reason. Remedies are costly, so they wait until no packing has helped.
    explain: Callable[[], Refusal] | None = None
    # Whether the planner has seen every way to put the pods on nodes, or has proved that none would do.
    is_final: bool = False
    spares: Sequence[SpareHost] = ()

    @property
    def is_complete(self) -> bool:
        return isinstance(self.outcome, Plan) and not self.shortfall

    def is_better_than(self, other: "PodPlan") -> bool:
        """Whether it has more of what is wanted. Of two refusals, the later one is taken."""
        if other.shortfall is None or self.shortfall is None:
            return isinstance(other.outcome, Refusal)
        return self.shortfall.size < other.shortfall.size


def plan_pods(
    spec: PlacementSpec,
    pods: Sequence[PendingPod],
    capacity: NodeCapacity,
    *,
    running: Sequence[Host] = (),
    placed: Mapping[str, str] | None = None,
    same_domain: Sequence[SameDomain] = (),
    previous: Previous | None = None,
    explain: bool = True,
) -> PodPlan:
    """Takes the chosen nodes' resources from `capacity`, unless the outcome is a refusal.

    `running` are hosts that the plan may use as they are. `same_domain` is what `replica-within` and pod
    affinity ask, and `placed` has the nodes of any other pods that it refers to. With `explain` off, a
    refusal may have no reason.
    """
    by_shape: dict[int, list[PendingPod]] = defaultdict(list)
    for pod in pods:
        by_shape[id(pod.shape)].append(pod)
    largest_first = sorted(by_shape.values(), key=lambda alike: (-alike[0].shape.ray.gpus, -len(alike)))
    to_place = PodsToPlace(largest_first, capacity, running, dict(placed or {}), same_domain)
    found = _PodPlanner(spec, to_place, previous).plan()
    _take(capacity, pods, found.nodes)
    outcome = found.explain() if explain and found.explain else found.outcome
    shapes = [alike[0].shape for alike in largest_first]
    # What is not judged may keep a pod off its node, and an unjudged claim may also bring it GPUs.
    if isinstance(outcome, Plan) and any(each.unjudged_claims or each.unjudged_rules for each in shapes):
        outcome = replace(outcome, optimal=False)
    for shape in shapes:
        if isinstance(outcome, Refusal) and shape.unjudged_claims and shape.ray.detects_gpus:
            unknown = f"{shape.group} sets no num-gpus, so no GPU of {shape.unjudged_claims[0]} is counted"
            outcome = Refusal(f"{unknown}; {outcome.reason}", proved=False)
    return replace(found, outcome=outcome, explain=None)


class _PodPlanner:
    """In its methods, `pending` has the pods still to place by shape. Each leaves the capacity as it was."""

    def __init__(self, spec: PlacementSpec, pods: PodsToPlace, previous: Previous | None) -> None:
        self._spec, self._pods, self._previous = spec, pods, previous
        self._capacity, self._same_domain = pods.capacity, pods.same_domain
        self._within_depth = {pod: each.depth for each in sorted(pods.same_domain) for pod in each.pods}
        # Each way has one budget for all of its plans, so that a hard job costs only two hard plans.
        self._budget = Budget.for_job(at_wanted_size(spec), len(pods.capacity.nodes))
        self._packing_budget = Budget.for_job(
            at_wanted_size(spec), len(pods.pending) + len(pods.capacity.nodes)
        )

    def plan(self) -> PodPlan:
        pods = self._pods
        best = self._plan_on_candidates(pods.by_shape, pods.placed, pods.running, self._budget)
        if best.is_final or not pods.pending or self._spec.strategy == "RayDefault":
            return best
        is_refused = isinstance(best.outcome, Refusal)
        # A replan that is complete cannot be bettered, and packing would cost it three more plans.
        is_settled = self._previous and best.is_complete
        if not is_settled and (packed := self._packed(seeks_surplus=is_refused or not self._previous)):
            best = packed if is_refused else min(best, packed, key=self._cost)
        # A plan's own claims hold only for the hosts that it was offered.
        if isinstance(plan := best.outcome, Plan):
            plan = replace(plan, optimal=False, fewest_domains=fewest_domains(plan, pods))
        return replace(best, outcome=plan)

    def _packed(self, *, seeks_surplus: bool) -> PodPlan | None:
        """Packs the pods for all replicas, or else for those that are needed, and seeks more if asked to."""
        running = Inventory(self._capacity.level_names, tuple(self._pods.running))
        states = ReplicaStates(self._spec, running, self._previous)
        # The plans on packed pods, by the number of surplus replicas that the pods were packed for.
        found: dict[int, list[PodPlan]] = {}
        more = [*states.surplus_to_give_up[::-1], *states.broken_surplus, *states.new_surplus]

        def fails(size: int) -> bool:
            if size not in found:
                spec, previous = with_only(self._spec, [*states.needed, *more[:size]], self._previous)
                assert spec is not None, "validation rules out a job that needs no replica"
                budget, found[size] = self._packing_budget.part(0.6 if more else 1), []
                for nodes in packings(spec, previous, self._pods, budget):
                    if isinstance((planned := self._plan_around(nodes, budget)).outcome, Plan):
                        found[size].append(planned)
                        if planned.is_complete or size < len(more) or not seeks_surplus:
                            break
            return not found[size]

        if fails(len(more)):
            first_passing(0, len(more) if seeks_surplus else 1, fails, self._packing_budget)
        return min(chain.from_iterable(found.values()), key=self._cost, default=None)

    def _cost(self, planned: PodPlan) -> tuple[object, ...]:
        """What is lacking counts first. In a replan, a plan that is as complete as the first is no better."""
        plan = planned.outcome
        assert isinstance(plan, Plan)
        lacking = planned.shortfall.size if planned.shortfall is not None else ()
        if self._previous:
            return (lacking,)
        replicas = [
            {plan.hosts[worker.host or 0] for worker in workers}
            for asked, each in zip(self._spec.components, plan.components, strict=True)
            for workers in replicas_of(each).values()
            if not asked.per_host_of
        ]
        spans = [
            sum(len({closest_domain(host.name, host.domains, depth) for host in own}) for own in replicas)
            for depth in range(len(plan.levels) + 1)
        ]
        return lacking, len(plan.broken_preferences), *spans, *domains_spanned(plan).values()

    def _plan_around(self, nodes: NodeOfPod, budget: Budget) -> PodPlan:
        """Plans with these pods on these nodes, as the controller will. Others may take surplus or spares."""
        pods, placed = [pod for pod in self._pods.pending if pod.id in nodes], {**self._pods.placed, **nodes}
        others = [
            own for alike in self._pods.by_shape if (own := [pod for pod in alike if pod.id not in nodes])
        ]
        numbers, hosts = Counter(host.node for host in self._pods.running), []
        for pod in pods:
            # These are named as candidates are.
            name = f"{(node := nodes[pod.id])}/{numbers[node]}"
            hosts.append(
                host_of_pod(PlacedPod(name, node, pod.shape, None, pod.replica_rack), self._capacity)
            )
            numbers[node] += 1
        with _taken(self._capacity, pods if others else (), nodes):
            rest = self._plan_on_candidates(others, placed, [*self._pods.running, *hosts], budget)
            if isinstance(rest.outcome, Refusal) and any(pod.optional for alike in others for pod in alike):
                # The plan may have preferred places to which the optional pods cannot go.
                others = [own for alike in others if (own := [pod for pod in alike if not pod.optional])]
                rest = self._plan_on_candidates(others, placed, [*self._pods.running, *hosts], budget)
        pairs = zip(pods, hosts, strict=True)
        needed = {pod.replica for pod, host in pairs if host.name in rest.used or not pod.optional}
        return replace(
            rest, nodes={pod.id: nodes[pod.id] for pod in pods if pod.replica in needed} | rest.nodes
        )

    def _plan_on_candidates(
        self,
        pending: Sequence[list[PendingPod]],
        placed: Mapping[str, str],
        hosts: Sequence[Host],
        budget: Budget,
    ) -> PodPlan:
        capacity, shapes = self._capacity, [self._shape_of(alike) for alike in pending]
        offered = candidates = candidate_hosts(shapes, capacity, hosts)
        inventory = Inventory(capacity.level_names, (*hosts, *offered.hosts))
        shortages = tuple(
            f"the nodes have room for {room} of the {shape.count} pods of {shape.group}"
            for shape, room in offered.lacking_room()
        )
        too_few_pods = []
        while True:
            on_offer = replace(inventory, hosts=(*hosts, *candidates.hosts))
            budget.charge(easy_plan(at_wanted_size(self._spec), 4 * len(on_offer.hosts)) // 2)
            outcome = plan(self._spec, on_offer, self._previous, explain=False, budget=budget.part(0.6))
            spares, used = list[SpareHost](), dict[str, int]()
            if isinstance(outcome, Plan):
                current = self._previous.spares if self._previous else ()
                spares = choose_spares(self._spec, outcome, on_offer, current)
                used = _hosts_by_importance(self._spec, outcome, spares)
            if not (overdrawn := candidates.overdrawn_by(used)):
                break
            too_few_pods += [
                f"the best plan takes {need} pods of {shape.group}, which has {shape.count}"
                for shape, need in overdrawn
            ]
            candidates = candidates.narrowed_to(used)

        if isinstance(outcome, Refusal):
            gpus = sum(host.gpus for host in hosts) + sum(each.count * each.ray.gpus for each in shapes)
            needed, previous = needed_part(self._spec, on_offer, self._previous)
            proved = (outcome.proved and candidates.complete) or total_need(needed, GPU) > gpus

            def explain(refusal: Refusal = outcome) -> Refusal:
                left_out = capacity.nodes_without_room(*offered.shapes) if offered.shapes else {}
                why = explained(
                    refusal, needed, replace(on_offer, left_out=left_out), previous, budget
                ).reason
                return Refusal("; ".join([*too_few_pods, why.rstrip("."), *shortages]), proved)

            return PodPlan(Refusal("", proved), inventory, explain=explain, is_final=proved)
        alike_pods = {
            merged.group: [
                pod
                for shape, pods in zip(shapes, pending, strict=True)
                if shape.is_like(merged)
                for pod in pods
            ]
            for merged in offered.shapes
        }
        nodes = self._assign(outcome, used, candidates, alike_pods, placed)
        if nodes is not None:
            outcome = replace(outcome, optimal=outcome.optimal and candidates.complete)
            lacking = shortfall(self._spec, outcome, (each.host for each in spares))
            planned = PodPlan(outcome, inventory, nodes, shortages, frozenset(used), lacking)
            return replace(planned, is_final=candidates.complete, spares=spares)
        rules = {
            "their pod affinity" if each.whole_job else names.REPLICA_WITHIN for each in self._same_domain
        }
        asked = f", as {' and '.join(sorted(rules))} asks" if rules else ""
        problem = "; ".join(shortages) or f"there is no room for all of the pods around the plan{asked}"
        reason = f"{problem}, and they start together{capacity.describe_nodes_without_room(shapes[0])}"
        all_needed = not any(pod.optional for alike in pending for pod in alike)
        proved = bool(shortages) and offered.complete and all_needed
        return PodPlan(Refusal(reason, proved), inventory, is_final=proved)

    def _shape_of(self, pods: Sequence[PendingPod]) -> PodShape:
        """Returns the pods' shape and count. A replica's size counts only where it stands in for a rack."""
        capacity, shape = self._capacity, pods[0].shape
        racks = Counter(pod.replica_rack for pod in pods if pod.replica_rack)
        matters = racks and any(map(capacity.lacks_rack, capacity.room_for(shape)))
        return replace(shape, count=len(pods), hosts_per_replica=max(racks.values()) if matters else 1)

    def _assign(
        self,
        found: Plan,
        used: Collection[str],
        candidates: Candidates,
        pods: Mapping[str, list[PendingPod]],
        placed: Mapping[str, str],
    ) -> NodeOfPod | None:
        """Gives the hosts that are `used` to pods, and finds nodes near them for the other pods."""
        nodes: NodeOfPod = {}
        for group, alike in pods.items():
            hosts = [host for host in candidates.hosts if host.name in used and host.worker_group == group]
            shared_out = self._share_out(alike, hosts, candidates.replica_racks)
            if len(shared_out) < len(hosts):
                return None
            nodes |= shared_out
        if not self._keeps_same_domain(nodes, placed := {**placed, **nodes}):
            return None
        everyone = [pod for alike in pods.values() for pod in alike]
        planned = [pod for pod in everyone if pod.id in nodes]
        node_of_replica = {pod.replica: nodes[pod.id] for pod in planned}
        last_node = found.hosts[-1].node if found.hosts else None
        spares = [
            pod._replace(near=node_of_replica.get(pod.replica, last_node))
            for pod in everyone
            if pod.id not in nodes and (not pod.optional or pod.replica in node_of_replica)
        ]
        with _taken(self._capacity, planned if spares else (), nodes):
            spare_nodes = find_nodes(spares, placed, PodConstraints(self._same_domain), self._capacity)
            _take(self._capacity, spares, spare_nodes or {}, -1)
        return None if spare_nodes is None else nodes | spare_nodes

    def _share_out(
        self, pods: Sequence[PendingPod], hosts: Sequence[Host], replica_racks: Mapping[str, str]
    ) -> NodeOfPod:
        """Shares hosts out among pods that are alike. Hosts are left over if no pod may go there.

        KubeRay deletes a whole replica for one lost pod, so each replica is kept as close as it can be.
        """
        # Replicas are taken from the end: the largest first, and among equals the first.
        replicas = sorted(_by_replica(pods), key=len, reverse=True)[::-1]
        nodes: NodeOfPod = {}
        stand_in_racks: dict[str | None, list[str]] = defaultdict(list)
        for host in hosts:
            stand_in_racks[replica_racks.get(host.name)].append(host.node)
        left = stand_in_racks.pop(None, [])
        # The plan counts on each of these racks being one replica.
        for rack in list(stand_in_racks.values())[: len(replicas)]:
            nodes |= {pod.id: node for pod, node in zip(replicas.pop(), rack, strict=False)}
        # Whole replicas go into each domain, narrowest first. What remains goes to parts of replicas.
        # A single pod is whole anywhere, and looking up domains would cost a pass over all nodes.
        narrowest = self._capacity.node_depth if any(len(each) > 1 for each in replicas) else -1
        for depth in range(narrowest, -2, -1):
            domains, left = self._capacity.split_by_domain(left, depth) if depth >= 0 else [left], []
            for domain in domains:
                while domain and replicas:
                    last_chance = self._within_depth.get(replicas[-1][0].id, -1) >= depth
                    if len(domain) < len(replicas[-1]) and not last_chance:
                        break
                    replica = replicas.pop()
                    nodes |= {pod.id: node for pod, node in zip(replica, domain, strict=False)}
                    del domain[: len(replica)]
                left += domain
        return nodes

    def _keeps_same_domain(self, new: NodeOfPod, everyone: Mapping[str, str]) -> bool:
        return all(
            len({self._capacity.domain(everyone[pod], each.depth) for pod in each.pods if pod in everyone})
            <= 1
            for each in self._same_domain
            if any(pod in new for pod in each.pods)
        )


def _take(capacity: NodeCapacity, pods: Iterable[PendingPod], nodes: NodeOfPod, times: int = 1) -> None:
    for pod in (pod for pod in pods if pod.id in nodes):
        capacity.take(nodes[pod.id], pod.shape.requests, times)


@contextmanager
def _taken(capacity: NodeCapacity, pods: Sequence[PendingPod], nodes: NodeOfPod) -> Iterator[None]:
    _take(capacity, pods, nodes)
    yield
    _take(capacity, pods, nodes, -1)


def _hosts_by_importance(spec: PlacementSpec, found: Plan, spares: Sequence[SpareHost]) -> dict[str, int]:
    """Ranks the hosts in use, for when there are too few pods for all of them.

    Needed replicas with GPUs have rank 0, those without have 1, spares have 2, and surplus replicas follow.
    """
    ranks, surplus_ranks = dict[str, int](), count(3)
    for asked, planned in zip(spec.components, found.components, strict=True):
        hosts, size = planned.rows.column("host").numbers, planned.replica_size
        for position in range(len(hosts) // size):
            is_needed = position < spec.needed_replicas(asked) and not asked.per_host_of
            rank = int(not asked.resources.gpu) if is_needed else next(surplus_ranks)
            for host in set(hosts[position * size : (position + 1) * size]) - {NONE}:
                name = found.hosts[host].name
                ranks[name] = min(rank, ranks.get(name, rank))
    return ranks | {each.host.name: 2 for each in spares}


def _by_replica(pods: Iterable[PendingPod]) -> list[list[PendingPod]]:
    replicas: dict[str, list[PendingPod]] = defaultdict(list)
    for pod in pods:
        replicas[pod.replica].append(pod)
    return list(replicas.values())
