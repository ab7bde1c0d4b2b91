"""Plans a placement on its running pods and on gated ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlplacement.api.record import Reservation, groups_on
from rlplacement.api.replicas import count_replicas
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal
from rlplacement.planner.inputs.replica_counts import keeps_healthy_groups
from rlplacement.planner.pods.planning import PodPlan, plan_pods
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.demand import groups_to_rebuild
from rlplacement.steering.observed import (
    PlacementState,
    PodInSlot,
)
from rlplacement.topology.hosts import PlacedPod, running_hosts
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import replica_rack


class PlanOnPods(NamedTuple):
    # The plan's nodes have been taken from its `capacity`.
    builder: DecisionBuilder
    # The gated pods that the planner was offered, and the hosts of the running pods by pod name.
    members: Sequence[PodInSlot]
    running: Mapping[str, Host]
    planned: PodPlan

    @property
    def is_refused(self) -> bool:
        return isinstance(self.planned.outcome, Refusal)

    @property
    def chosen(self) -> list[PodInSlot]:
        return [each for each in self.members if each.slot.id in self.planned.nodes]


def plan_on_pods(
    builder: DecisionBuilder,
    placement: str,
    members: Sequence[PodInSlot],
    *,
    previous: Previous | None = None,
    evacuate: bool = True,
    without_edit: bool = False,
    explain: bool = True,
) -> PlanOnPods:
    """Plans the latest spec on these pods and the running ones, by default around the plan in force.

    With `evacuate`, the running pods that the placement wants to leave are not among them.
    """
    observed, state = builder.observed, builder.observed.placements[placement]
    state = state.without_edit() if without_edit else state
    assert isinstance(state.spec, PlacementSpec)
    sized = {name for name, group in observed.groups.items() if group.sized_by}
    leaving = {pod.name for pod in observed.pods_to_evacuate(placement)} if evacuate else ()
    hosts = {
        pod: host for pod, host in _usable_hosts(builder, placement, members).items() if pod not in leaving
    }
    running = list(hosts.values())

    def plan(spec: PlacementSpec, *, explain: bool) -> PodPlan:
        pods = [
            builder.pending_pod(each, each.slot.node)._replace(
                optional=spec.can_start_smaller or each.pod.group in sized
            )
            for each in sorted(members, key=lambda each: each.slot)
        ]
        return plan_pods(
            spec,
            pods,
            builder.capacity,
            running=running,
            placed=builder.placed_except(members),
            same_domain=builder.asked_by_pods(members),
            previous=previous or _plan_in_force(state, running, groups_to_rebuild(observed, placement)),
            explain=explain,
        )

    whole = plan(state.spec, explain=explain)
    if isinstance(whole.outcome, Refusal) and state.reservation and state.up_to_date:
        # If a repair has given up replicas that are needed, they return one by one, as surplus ones would.
        lowered = _needing_no_more(state.reservation)
        if lowered and (part := plan(lowered, explain=False)).nodes:
            whole = part
    return PlanOnPods(builder, members, hosts, whole)


def _needing_no_more(reservation: Reservation) -> PlacementSpec | None:
    """The spec with its minimums lowered to what the plan has, or None if the plan meets them."""
    spec = reservation.spec
    counts = count_replicas(spec, reservation.plan)
    placed = {each.component: each.placed for each in counts if each.placed < each.needed}
    components = tuple(
        each.model_copy(update={"replicas": spec.wanted_replicas(each), "min_replicas": placed[each.name]})
        if each.name in placed
        else each
        for each in spec.components
    )
    return spec.model_copy(update={"components": components}) if placed else None


def _plan_in_force(state: PlacementState, running: Sequence[Host], to_rebuild: set[str]) -> Previous | None:
    if state.reservation is None or not isinstance(state.spec, PlacementSpec):
        return None
    plan, live = state.reservation.plan, {host.name for host in running}
    lost = {position for position, host in enumerate(plan.hosts) if host.name not in live}
    broken = frozenset(groups_on(plan, lost) | to_rebuild)
    spares = frozenset(each.host.name for each in state.reservation.spares)
    return Previous(plan, broken, keeps_healthy_groups(state.reservation.spec, state.spec), spares=spares)


def _usable_hosts(builder: DecisionBuilder, placement: str, planned: Sequence[PodInSlot]) -> dict[str, Host]:
    """What the placement may use of the cluster's pods that have nodes, other than those being planned."""
    observed, being_planned = builder.observed, {pod.uid for _, pod in planned}
    slots = builder.table.by_pod | {pod.uid: slot for slot, pod in builder.sent}
    # A placement that has yet to reserve will want all of the pods that were steered for it.
    shared = {None, placement, *(name for name, each in observed.placements.items() if each.up_to_date)}
    pods = []
    for pod in sorted(observed.pods.values(), key=lambda pod: (pod.head, pod.name)):
        slot = slots.get(pod.uid)
        node = pod.node or (slot.node if slot else "")
        available = (pod.head or pod.steered_for in shared) and pod.uid not in observed.silent_pods
        if available and node in observed.nodes and not pod.terminating and pod.uid not in being_planned:
            slot_id, rack = slot.id if slot else None, replica_rack(pod.labels)
            is_taken = pod.sized_by not in (None, placement)
            pods.append(PlacedPod(pod.name, node, builder.shapes[pod.uid], slot_id, rack, is_taken))
    own = observed.placements[placement].reservation
    others = [each for each in observed.reservations if each is not own]
    return running_hosts(
        pods, builder.capacity, own, others, observed.ray.foreign_use if observed.ray else ()
    )
