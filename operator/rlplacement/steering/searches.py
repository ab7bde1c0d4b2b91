"""Lists the searches for nodes that a cluster needs, and runs one. Its result is stored before it is used."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from rlplacement.steering.assignment import assign
from rlplacement.steering.batches import Batch, batches_without_plan, classify_gated_pods
from rlplacement.steering.decision import Decision, DecisionBuilder
from rlplacement.steering.demand import may_add_pods, version_of
from rlplacement.steering.node_requests import may_have_autoscaler, update_request
from rlplacement.steering.observed import Observed
from rlplacement.steering.pod_shapes import PodDetails, read_shapes
from rlplacement.steering.relocation import find_relocations, may_leave, pods_to_relocate
from rlplacement.steering.reports import WaitingPods
from rlplacement.steering.sizing.on_new_nodes import pods_on_new_nodes
from rlplacement.steering.slot_lifecycle import promised_room
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.with_plan import send_for_pending_edits
from rlplacement.steering.without_plan import send_as_assigned, send_back_to_old_nodes, send_without_plan
from rlplacement.topology.capacity import NodeCapacity, NodeUse

# This is among the inputs of a plan for as long as the placement has no assignment.
UNASSIGNED = "unassigned"


class Search(NamedTuple):
    """One search for nodes, which is of one of these kinds.

    replace    finds nodes for pods that need no new plan, such as the replacements of lost ones
    fill       checks that new pods fit on the nodes that an assignment has chosen for them
    relocate   finds other nodes for a placement's pods that are at risk
    plan       makes a placement's assignment
    """

    kind: Literal["replace", "fill", "relocate", "plan"]
    placement: str
    batches: tuple[Batch, ...]
    # If none of these is new since the last such search, only time can have changed its outcome.
    inputs: frozenset[Hashable]


class NeededSearches(NamedTuple):
    # This has the table that the searches refer to.
    observed: Observed
    # The most urgent comes first, as each may take room that the later ones would have used.
    searches: list[Search]
    # The gated pods that it is too early to search for.
    waiting: tuple[WaitingPods, ...]


def needed_searches(observed: Observed) -> NeededSearches:
    gated = classify_gated_pods(observed)
    observed, found = gated.observed, []
    if replacing := tuple(batch for batch in gated.batches if not batch.plan_for):
        versions = (version_of(observed, name) for name in observed.placements)
        found.append(Search("replace", "", replacing, frozenset([*_pods_in(replacing), *versions])))
    for name in observed.placements:
        if at_risk := tuple(batches_without_plan(observed, pods_to_relocate(observed, name))):
            ready = (slot.id for slot in observed.table.slots.values() if may_leave(observed, name, slot))
            inputs = [*_pods_in(at_risk), *ready, version_of(observed, name)]
            found.append(Search("relocate", name, at_risk, frozenset(inputs)))
    for batch in sorted(gated.batches, key=lambda batch: not batch.is_assigned):
        if name := batch.plan_for or "":
            state = observed.placements[name]
            inputs = [*_pods_in([batch]), *(pod.uid for pod in observed.pods_to_evacuate(name))]
            inputs += [version_of(observed, name), (state.uid, state.generation), state.avoided_nodes]
            inputs += [may_add_pods(observed, name)]
            inputs += [] if name in observed.table.assignments else [UNASSIGNED]
            found.append(Search("fill" if batch.is_assigned else "plan", name, (batch,), frozenset(inputs)))
    return NeededSearches(observed, found, gated.waiting)


def _pods_in(batches: Iterable[Batch]) -> list[Hashable]:
    return [pod.uid for batch in batches for _, pod in batch.members]


def run_search(search: Search, observed: Observed, details: PodDetails, used: Sequence[NodeUse]) -> Decision:
    """`used` is all that other pods hold or have been promised."""
    decision = _run_sparing_failed_nodes(search, observed, details, used)
    if search.kind in ("plan", "replace") and may_have_autoscaler(observed):
        return _ask_for_nodes(search, replace(observed, table=decision.table), details, decision)
    return decision


def _ask_for_nodes(search: Search, observed: Observed, details: PodDetails, decision: Decision) -> Decision:
    refused = [pod for each in decision.waiting if each.reason == "DoesNotFit" for pod in each.pods]
    sized = dict.fromkeys(observed.groups_sized_by(search.placement), 0)
    lacks_room = decision.sizing is not None and decision.sizing.reason == "DoesNotFit"
    if search.kind == "plan" and (refused or lacks_room):
        # A deleted pod is about to leave its node to its replacement.
        needed = None if observed.given_up_slots else pods_on_new_nodes(observed, search.placement, details)
        if needed is None:
            refused = []
        elif lacks_room and may_add_pods(observed, search.placement):
            leaving = Counter(pod.group for pod in observed.pods_to_evacuate(search.placement))
            assigned = Counter(slot.group for slot in observed.unfilled_slots(search.placement))
            for name in sized:
                with_nodes = observed.pod_counts[name] - len(observed.pods_without_slots(name))
                sized[name] = needed[name] + leaving[name] - with_nodes - assigned[name]
    searched = (pod for batch in search.batches for _, pod in batch.members)
    request = update_request(observed, searched, refused, sized)
    decision = replace(decision, table=replace(decision.table, node_request=request))
    if request is None or not (request.is_open or request.given_up_because):
        return decision
    given_up = f"no more nodes are asked for, as {request.given_up_because}"
    return decision.noting("a node autoscaler is being asked for more nodes" if request.is_open else given_up)


def _run_sparing_failed_nodes(
    search: Search, observed: Observed, details: PodDetails, used: Sequence[NodeUse]
) -> Decision:
    """A node that just failed is chosen last."""
    anywhere = _run(search, replace(observed, just_failed=frozenset()), details, used)
    chosen = anywhere.table.nodes_chosen_since(observed.table)
    chosen.update(*(each.values() for each in anywhere.relocations))
    if search.kind == "fill" or chosen.isdisjoint(observed.just_failed):
        return anywhere

    def lacks(decision: Decision) -> tuple[int, int]:
        assignment = decision.table.assignments.get(search.placement)
        found = sum(map(len, decision.relocations)) + (len(assignment.hosts) if assignment else 0)
        return sum(len(each.pods) for each in decision.waiting), -found

    return min(_run(search, observed, details, used), anywhere, key=lacks)


def _run(search: Search, observed: Observed, details: PodDetails, used: Sequence[NodeUse]) -> Decision:
    members = search.batches[0].members
    if search.kind == "plan":
        return assign(observed, search.placement, members, details, used)
    builder = DecisionBuilder(search.batches, read_shapes(observed, search.batches, details), used)
    if search.kind == "relocate":
        return find_relocations(builder, search.placement, search.batches)
    if search.kind == "fill":
        send_as_assigned(builder, search.placement, members)
        return builder.build()
    judged = [batch for batch in search.batches if builder.supports_scheduling_rules(batch.members)]
    for batch in send_back_to_old_nodes(builder, send_for_pending_edits(builder, judged)):
        send_without_plan(builder, batch)
    return builder.build()


def lost_its_room(
    observed: Observed, chosen: SlotTable, used_then: Iterable[NodeUse], used_now: Iterable[NodeUse]
) -> bool:
    """Whether others have taken so much of a newly chosen node meanwhile that the pods no longer fit."""
    nodes = [
        observed.nodes[name] for name in chosen.nodes_chosen_since(observed.table) & observed.nodes.keys()
    ]
    own = [*observed.use_of_bound_pods(), *promised_room(replace(observed, table=chosen)).values()]
    then, now = (NodeCapacity(nodes, (), [*own, *used]).overdrawn() for used in (used_then, used_now))
    return any(amount > then.get(key, 0) for key, amount in now.items())
