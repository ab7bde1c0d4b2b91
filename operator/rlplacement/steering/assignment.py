"""Decides, in one go, which pods a placement needs, on which nodes they run, and which ranks they get.

It plans on the pods that run, on those that are gated, and on those that its sized groups could add.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlplacement.api.plan import Plan
from rlplacement.api.plan_codec import encode_plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.steering.batches import Batch
from rlplacement.steering.decision import Decision, DecisionBuilder
from rlplacement.steering.demand import lacks_pods_despite_edit, may_add_pods, version_of
from rlplacement.steering.observed import Observed, PodInSlot, pods_of
from rlplacement.steering.pod_planning import PlanOnPods, plan_on_pods
from rlplacement.steering.pod_shapes import PodDetails, read_shapes
from rlplacement.steering.reports import WaitingPods
from rlplacement.steering.sizing.new_pods import NewPods
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.slot_offers import offer_slots
from rlplacement.steering.slots import Assignment
from rlplacement.steering.with_plan import move_idle_pods, send_unused_pods, start_over
from rlplacement.topology.capacity import NodeUse


def assign(
    observed: Observed,
    placement: str,
    members: Sequence[PodInSlot],
    details: PodDetails,
    used: Sequence[NodeUse],
) -> Decision:
    """`members` are the placement's gated pods, and `used` is all that others hold or have been promised."""
    observed = replace(observed, table=observed.table.without_assignment(placement))
    planner = _Planner(observed, placement, members, details, used)
    if problem := planner.new_pods.why_not_steerable:
        waiting = WaitingPods("CannotSteer", problem, pods_of(members))
        return Decision(observed.table, (waiting,), sizing=SizingReport("CannotSize", problem))

    found = planner.best_plan()
    if not found.builder.supports_scheduling_rules(members):
        (waiting,) = found.builder.waiting
        return Decision(observed.table, (waiting,), sizing=SizingReport("CannotSize", waiting.message))
    sizing = planner.new_pods.report(found)
    if must_stay := found.is_refused and bool(observed.pods_to_evacuate(placement)):
        # With no room to move to, the job stays on the nodes that are at risk, and goes on wanting pods.
        cannot_move = SizingReport("DoesNotFit", f"the job cannot leave the nodes at risk: {sizing.message}")
        found = planner.best_plan(evacuate=False)
        sizing = planner.new_pods.report(found)
        sizing = cannot_move if sizing.reason == "Sized" else sizing

    if (
        members
        and not found.planned.nodes
        and move_idle_pods(found.builder, placement, members, found.planned)
    ):
        return replace(found.builder.build(), sizing=sizing)
    if isinstance(refusal := found.planned.outcome, Refusal):
        return replace(_refuse(planner, found.builder, refusal).build(), sizing=sizing)
    is_complete = found.planned.is_complete and not must_stay
    was_sent = _store(found, placement, observed, is_complete=is_complete)
    # Sizing first takes back the pods that a complete plan does not use. The rest are sent after that.
    if was_sent and not (is_complete and observed.placements[placement].is_sized):
        send_unused_pods(found.builder, placement, _left_out(members, found.builder), found.planned)
    return replace(found.builder.build(), sizing=sizing)


def _refuse(planner: "_Planner", builder: DecisionBuilder, refusal: Refusal) -> DecisionBuilder:
    """While an edit is refused, the plan in force still gets the pods that it lacks."""
    observed, placement = planner.observed, planner.placement
    if start_over(builder, placement, planner.members):
        return builder
    in_force = planner.best_plan(without_edit=True) if lacks_pods_despite_edit(observed, placement) else None
    if in_force and not in_force.is_refused:
        builder = in_force.builder
        _store(in_force, placement, observed, is_complete=False)
    reserved = {name: each.reservation for name, each in observed.placements.items() if name != placement}
    holders = held_by_others({name: each.summary.gpus for name, each in reserved.items() if each})
    message = "; ".join(filter(None, [refusal.reason, holders]))
    builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(_left_out(planner.members, builder))))
    return builder


@dataclass
class _Planner:
    observed: Observed
    placement: str
    members: Sequence[PodInSlot]
    details: PodDetails
    used: Sequence[NodeUse]

    def __post_init__(self) -> None:
        self.new_pods = NewPods(self.observed, self.placement, self.details)

    def best_plan(self, *, evacuate: bool = True, without_edit: bool = False) -> PlanOnPods:
        state = self.observed.placements[self.placement]
        spec = (state.without_edit() if without_edit else state).spec
        assert isinstance(spec, PlacementSpec)

        def plan(offer: Mapping[str, int] | None, previous: Previous | None, *, explain: bool) -> PlanOnPods:
            builder, members = self._builder_for(offer or {})
            return plan_on_pods(
                builder,
                self.placement,
                () if offer is None else members,
                previous=previous,
                evacuate=evacuate,
                without_edit=without_edit,
                explain=explain and not without_edit,
            )

        if not may_add_pods(self.observed, self.placement):
            return plan({}, None, explain=True)
        # The planner does not know that a running pod is cheaper than a new one, so those go first.
        best = plan(None, None, explain=False) if self._running_pods_could_help(spec) else None
        if best and best.planned.is_complete:
            return best
        kept = None
        if best and isinstance(best.planned.outcome, Plan):
            spares = frozenset(each.host.name for each in best.planned.spares)
            kept = Previous(best.planned.outcome, repair=True, spares=spares)
        offers = self.new_pods.offers(spec, self.used, evacuate=evacuate)
        for offer in offers:
            explain = offer is offers[-1] and (best is None or best.is_refused)
            found = plan(offer, kept, explain=explain)
            best = found if best is None or found.planned.is_better_than(best.planned) else best
            if best.planned.is_complete:
                break
        assert best is not None
        return best

    def _running_pods_could_help(self, spec: PlacementSpec) -> bool:
        """They cannot if the plan in force holds all of their GPUs, and the spec wants more of its own."""
        reservation = self.observed.placements[self.placement].reservation
        held, shapes = reservation.summary.gpus if reservation else 0, self.details.shapes
        running = (uid for uid, pod in self.observed.pods.items() if not pod.gated and uid in shapes)
        wanted = sum(gpus_for(each, spec.wanted_replicas(each) * each.workers) for each in spec.components)
        shares_gpus = held > 0 and (spec.strategy, spec.env_strategy) != ("Disaggregate", "Default")
        return shares_gpus or wanted <= held or sum(shapes[uid].ray.gpus for uid in running) != held

    def _builder_for(self, offer: Mapping[str, int]) -> tuple[DecisionBuilder, Sequence[PodInSlot]]:
        """Also returns the gated pods to plan on, with as many made-up replicas as the offer has."""
        (observed, details), members = self.new_pods.make_up(offer), self.members
        if made_up := observed.pods.keys() - self.observed.pods.keys():
            # All of the gated pods are offered slots again, so that no two get the same.
            ours = made_up | {each.pod.uid for each in members}
            gated = [pod for name in offer for pod in observed.pods_without_slots(name)]
            members = [
                *(each for each in members if each.pod.group not in offer),
                *(each for each in offer_slots(observed, gated)[0] if each.pod.uid in ours),
            ]
        batches = (Batch(tuple(members), plan_for=self.placement),)
        return DecisionBuilder(batches, read_shapes(observed, batches, details), self.used), members


def _left_out(members: Sequence[PodInSlot], builder: DecisionBuilder) -> list[PodInSlot]:
    sent = {each.pod.uid for each in builder.sent}
    return [each for each in members if each.pod.uid not in sent]


def _store(found: PlanOnPods, placement: str, observed: Observed, *, is_complete: bool) -> bool:
    """Returns whether the pods were sent. They start together, so none is while others do not exist."""
    builder, planned, chosen = found.builder, found.planned, found.chosen
    if all_exist := all(each.pod.uid in observed.pods for each in chosen):
        builder.send(chosen, planned.nodes)
    else:
        builder.promise((each.slot for each in chosen), planned.nodes)
    slots = {
        pod.name: slot.id for uid, slot in observed.table.by_pod.items() if (pod := observed.pods.get(uid))
    }
    running = {h.name: slots.get(pod, pod) for pod, h in found.running.items() if h.name in planned.used}
    # Groups leave a node at risk one by one, as their drivers let them, so each step is planned by itself.
    has_ranks = is_complete and not observed.pods_to_evacuate(placement)
    hosts = tuple(sorted([*running.values(), *planned.nodes]))
    plan = encode_plan(_on_slots(found, running)) if has_ranks else ""
    assignments = {placement: Assignment(version_of(observed, placement), hosts, is_complete, plan)}
    builder.table = replace(builder.table, assignments={**builder.table.assignments, **assignments})
    return all_exist


def _on_slots(found: PlanOnPods, running: Mapping[str, str]) -> Plan:
    """Names each host of the plan after its slot. New pods of one group on one node are interchangeable."""
    plan, on_node = found.planned.outcome, defaultdict(list)
    assert isinstance(plan, Plan)
    for each in found.chosen:
        on_node[found.planned.nodes[each.slot.id]].append(each.slot)
    groups = {host.name: host.worker_group for host in found.planned.inventory.hosts}
    hosts = []
    for host in plan.hosts:
        if (name := running.get(host.name)) is None:
            slots = on_node[host.node]
            slots.remove(slot := next((s for s in slots if s.group == groups.get(host.name)), slots[0]))
            name = slot.id
        hosts.append(host._replace(name=name))
    return replace(plan, hosts=tuple(hosts))
