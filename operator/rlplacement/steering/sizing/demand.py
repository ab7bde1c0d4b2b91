"""Plans a placement on its running pods and on pods that could be added, to see which of them it needs.

The pods that could be added are made up, and then treated exactly as gated ones. So steering finds the same
room for them once KubeRay has created them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal
from rlplacement.planner.pods.estimate import pods_to_offer
from rlplacement.planner.pods.planning import PodPlan
from rlplacement.steering.batches import Batch, GatedPods
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.pod_planning import plan_on_pods, usable_hosts
from rlplacement.steering.pod_shapes import PodDetails, read_shapes
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.slot_assignment import assign_slots
from rlplacement.steering.snapshot import ClusterSnapshot
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.kuberay import PodShape, WorkerGroup, pod_labels, unknown_level
from rlplacement.topology.objects import Pod


@dataclass(frozen=True)
class Demand:
    """What a placement needs beyond the pods of its stored plan."""

    report: SizingReport
    # The names of running pods.
    running: frozenset[str] = frozenset()
    # By group, the pods that it needs and that have no node yet, whether or not they exist.
    new: Mapping[str, int] = field(default_factory=dict)


def find_demand(
    snapshot: ClusterSnapshot,
    placement: str,
    details: PodDetails,
    used: Sequence[NodeUse],
    gpu_resources: Sequence[str],
) -> Demand:
    """`used` is all that other pods hold or have been promised."""
    groups = {name: group for name, group in snapshot.groups.items() if group.sized_by == placement}
    shapes = {
        name: _shape_of_next_pod(snapshot, group, details, gpu_resources) for name, group in groups.items()
    }
    for name, shape in shapes.items():
        if problem := shape.why_not_steerable or unknown_level(
            name, groups[name].replica_within, snapshot.depths
        ):
            return Demand(SizingReport("CannotSize", problem))
    finder = _DemandFinder(snapshot, placement, groups, shapes, details, used, gpu_resources)
    demand = finder.find()
    if demand.report.refused and snapshot.pods_to_evacuate(placement):
        # With no room to move to, the job stays on the nodes that are at risk.
        staying = replace(finder, evacuate=False).find()
        cannot_move = SizingReport(
            "DoesNotFit", f"the job cannot leave the nodes at risk: {demand.report.message}"
        )
        demand = replace(staying, report=cannot_move) if staying.report.reason == "Sized" else staying
    if demand.report.refused and snapshot.lacks_pods_despite_edit(placement):
        return replace(replace(finder, without_edit=True).find(), report=demand.report)
    return demand


def _shape_of_next_pod(
    snapshot: ClusterSnapshot, group: WorkerGroup, details: PodDetails, gpu_resources: Sequence[str]
) -> PodShape:
    """A real pod shows what admission adds to the template, such as a sidecar."""
    pods = (
        pod for pod in snapshot.pods.values() if pod.group == group.shape.group and pod.uid in details.bodies
    )
    if newest := max(pods, key=lambda pod: (pod.created, pod.name), default=None):
        return details.shape_of(newest, gpu_resources)
    return replace(group.shape, count=1, hosts_per_replica=1)


@dataclass
class _DemandFinder:
    snapshot: ClusterSnapshot
    placement: str
    groups: Mapping[str, WorkerGroup]
    shapes: Mapping[str, PodShape]
    details: PodDetails
    used: Sequence[NodeUse]
    gpu_resources: Sequence[str]
    evacuate: bool = True
    without_edit: bool = False

    def find(self) -> Demand:
        # The planner does not know that a running pod is cheaper than a new one, so those go first.
        best, demand = self._plan(None, None)
        kept = Previous(best.outcome, repair=True) if isinstance(best.outcome, Plan) else None
        offers = [] if best.is_complete else self._offers()
        for offer in offers:
            planned, its_demand = self._plan(
                offer, kept, explain=offer is offers[-1] and not isinstance(best.outcome, Plan)
            )
            if planned.is_better_than(best):
                best, demand = planned, its_demand
            if best.is_complete:
                break
        return replace(demand, report=self._report(best, demand))

    def _offers(self) -> list[dict[str, int]]:
        """Each has a number of replicas to add to each group: no more than it may have, or than would fit."""
        snapshot, state = self.snapshot, self.snapshot.placements[self.placement]
        spec = (state.without_edit() if self.without_edit else state).spec
        assert isinstance(spec, PlacementSpec)
        capacity = NodeCapacity(
            snapshot.nodes.values(), snapshot.levels, [*self.used, *snapshot.use_of_bound_pods()]
        )
        leaving = Counter(pod.group for pod in snapshot.pods_to_evacuate(self.placement) if self.evacuate)
        offers = []
        for pods in pods_to_offer(spec, self.shapes, capacity):
            offer = {}
            for name, group in self.groups.items():
                size, room = group.shape.hosts_per_replica, sum(capacity.room_for(self.shapes[name]).values())
                # With one pod at least, a refusal can say what keeps it off the nodes.
                fitting = max(1, (room - len(snapshot.pods_without_slots(name))) // size)
                existing = group.replicas - snapshot.pods_to_come(name) // size
                useful = -(-(pods[name] + leaving[name]) // size) - existing
                offer[name] = max(0, min(useful, fitting, group.max_replicas - existing))
            if offer not in offers:
                offers.append(offer)
        return offers

    def _plan(
        self, added: Mapping[str, int] | None, previous: Previous | None, *, explain: bool = False
    ) -> tuple[PodPlan, Demand]:
        """With `added` None, not even the gated pods are offered."""
        made_up = {
            pod.uid: pod for name, replicas in (added or {}).items() for pod in self._make_up(name, replicas)
        }
        snapshot = replace(self.snapshot, pods={**self.snapshot.pods, **made_up})
        steered = (name for name, group in snapshot.groups.items() if group.steered_for == self.placement)
        gated = (
            [] if added is None else [pod for name in steered for pod in snapshot.pods_without_slots(name)]
        )
        assignments, _ = assign_slots(snapshot, gated)
        batches = (Batch(tuple(assignments), plan_for=self.placement),)
        details = replace(self.details, made_up={uid: self.shapes[pod.group] for uid, pod in made_up.items()})
        builder = DecisionBuilder(
            batches, read_shapes(GatedPods(snapshot, batches), details, self.gpu_resources), self.used
        )
        running = usable_hosts(builder, self.placement, assignments)
        planned = plan_on_pods(
            builder,
            self.placement,
            assignments,
            previous=previous,
            evacuate=self.evacuate,
            without_edit=self.without_edit,
            explain=explain,
        )
        return planned, Demand(
            SizingReport("Sized"),
            running=frozenset(pod for pod, host in running.items() if host.name in planned.used),
            new=Counter(pod.group for slot, pod in assignments if slot.id in planned.nodes),
        )

    def _make_up(self, name: str, replicas: int) -> list[Pod]:
        group = self.groups[name]
        asked = {names.STEER: self.placement, names.REPLICA_WITHIN: group.replica_within or ""}
        # KubeRay gives no replica such a high index.
        first = 2 * len(self.snapshot.pods)
        return [
            Pod(
                namespace="",
                name=f"{name}/{replica}/{host}",
                uid=f"{name}/{replica}/{host}",
                labels=pod_labels(group, self.snapshot.name, replica, host),
                annotations=asked,
                gates=(names.STEERING_GATE,),
                requests=self.shapes[name].requests,
            )
            for replica in range(first, first + replicas)
            for host in range(group.shape.hosts_per_replica)
        ]

    def _report(self, planned: PodPlan, demand: Demand) -> SizingReport:
        def reaches_max(name: str, group: WorkerGroup) -> bool:
            running = group.shape.count - len(self.snapshot.pods_without_slots(name))
            return running + demand.new.get(name, 0) >= group.max_replicas * group.shape.hosts_per_replica

        def limits(groups: Mapping[str, WorkerGroup]) -> str:
            return ", ".join(f"{name} has maxReplicas {group.max_replicas}" for name, group in groups.items())

        if isinstance(planned.outcome, Refusal):
            limited = {name: group for name, group in self.groups.items() if group.has_max_replicas}
            message = "; ".join(filter(None, [planned.outcome.reason.rstrip("."), limits(limited)]))
            return SizingReport("DoesNotFit", message, refused=True)
        if not planned.shortfall:
            return SizingReport("Sized")
        if full := {name: group for name, group in self.groups.items() if reaches_max(name, group)}:
            return SizingReport("AtMaxReplicas", f"{limits(full)}, so {planned.shortfall}")
        return SizingReport("DoesNotFit", f"the nodes have no room for more pods, so {planned.shortfall}")
