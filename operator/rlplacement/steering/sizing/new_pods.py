"""Makes up the pods that a placement's sized groups could add, which are then planned on like gated ones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Refusal
from rlplacement.planner.pods.estimate import pods_to_offer
from rlplacement.steering.observed import Observed
from rlplacement.steering.pod_planning import PlanOnPods
from rlplacement.steering.pod_shapes import PodDetails, shape_to_plan
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.kuberay import PodShape, WorkerGroup, pod_labels, unknown_level
from rlplacement.topology.objects import Pod


class NewPods:
    def __init__(self, observed: Observed, placement: str, details: PodDetails) -> None:
        self._observed, self._placement, self._details = observed, placement, details
        self._groups = observed.groups_sized_by(placement)
        # A real pod shows what admission adds to the template, such as a sidecar. One that was never gated
        # is no model, as its spec names its node.
        steered = (p for p in observed.pods.values() if p.gated or names.NODE_ANNOTATION in p.annotations)
        real = (pod for pod in steered if pod.uid in details.shapes)
        self._newest = {pod.group: pod for pod in sorted(real, key=lambda pod: (pod.created, pod.name))}
        self._shapes = {name: self._shape_of_next_pod(name) for name in self._groups}

    def _shape_of_next_pod(self, group: str) -> PodShape:
        if pod := self._newest.get(group):
            return shape_to_plan(self._observed, pod, self._details)
        return replace(self._groups[group].shape, count=1, hosts_per_replica=1)

    @property
    def why_not_steerable(self) -> str | None:
        problems = (
            shape.why_not_steerable
            or unknown_level(name, self._groups[name].replica_within, self._observed.depths)
            for name, shape in self._shapes.items()
        )
        return next(filter(None, problems), None)

    def offers(self, spec: PlacementSpec, used: Sequence[NodeUse], *, evacuate: bool) -> list[dict[str, int]]:
        """Each has a number of replicas to add to each group: no more than it may have, or than would fit."""
        observed = self._observed
        capacity = NodeCapacity(
            observed.nodes.values(), observed.levels, [*used, *observed.use_of_bound_pods()]
        )
        leaving = Counter(pod.group for pod in observed.pods_to_evacuate(self._placement) if evacuate)
        offers, (*first, most) = [], pods_to_offer(spec, self._shapes, capacity)
        if spec.repair.spare_hosts_per and observed.placements[self._placement].reservation:
            # A spare needs a pod of one shape in one domain, whose room the other shapes may be offered.
            first += [dict.fromkeys(most, 0) | {name: count} for name, count in most.items()]
        for pods in (*first, most):
            offer = {}
            for name, group in self._groups.items():
                size, room = (
                    group.shape.hosts_per_replica,
                    sum(capacity.room_for(self._shapes[name]).values()),
                )
                # With one pod at least, a refusal can say what keeps it off the nodes.
                fitting = max(1, (room - len(observed.pods_without_slots(name))) // size)
                existing = group.replicas - observed.pods_to_come(name) // size
                ending = observed.count_replaced_early(name)
                useful = -(-(pods[name] + leaving[name] + ending) // size) - existing
                offer[name] = max(0, min(useful, fitting, group.max_replicas - existing))
            if offer not in offers:
                offers.append(offer)
        return offers

    def make_up(self, offer: Mapping[str, int]) -> tuple[Observed, PodDetails]:
        """Returns the cluster as it would be if KubeRay had added these replicas."""
        observed, pods, shapes = self._observed, dict(self._observed.pods), dict(self._details.shapes)
        # KubeRay gives no replica such a high index.
        first = 2 * len(pods)
        for name, replicas in offer.items():
            group, newest = self._groups[name], self._newest.get(name)
            # The devices of a template have been counted in already, so its claims must not be again.
            shape = shapes[newest.uid] if newest else replace(self._shapes[name], claims=())
            for replica in range(first, first + replicas):
                for host in range(group.shape.hosts_per_replica):
                    uid = f"{name}/{replica}/{host}"
                    shapes[uid], pods[uid] = (
                        shape,
                        Pod(
                            namespace="",
                            name=uid,
                            uid=uid,
                            labels=pod_labels(group, observed.name, replica, host),
                            annotations={
                                names.STEER: self._placement,
                                names.REPLICA_WITHIN: group.replica_within or "",
                            },
                            gates=(names.STEERING_GATE,),
                            requests=self._shapes[name].requests,
                        ),
                    )
        return replace(observed, pods=pods), replace(self._details, shapes=shapes)

    def report(self, found: PlanOnPods) -> SizingReport:
        planned, added = found.planned, Counter(each.pod.group for each in found.chosen)

        def reaches_max(name: str, group: WorkerGroup) -> bool:
            running = group.shape.count - len(self._observed.pods_without_slots(name))
            return running + added[name] >= group.max_replicas * group.shape.hosts_per_replica

        def limits(groups: Mapping[str, WorkerGroup]) -> str:
            return ", ".join(f"{name} has maxReplicas {group.max_replicas}" for name, group in groups.items())

        if isinstance(planned.outcome, Refusal):
            limited = {name: group for name, group in self._groups.items() if group.has_max_replicas}
            message = "; ".join(filter(None, [planned.outcome.reason.rstrip("."), limits(limited)]))
            return SizingReport("DoesNotFit", message, refused=True)
        if not planned.shortfall:
            return SizingReport("Sized")
        if full := {name: group for name, group in self._groups.items() if reaches_max(name, group)}:
            return SizingReport("AtMaxReplicas", f"{limits(full)}, so {planned.shortfall}")
        return SizingReport("DoesNotFit", f"the nodes have no room for more pods, so {planned.shortfall}")
