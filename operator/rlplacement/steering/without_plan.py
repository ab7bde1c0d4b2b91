"""Sends pods that need no new plan: replacements, spares, and replicas that only ask to stay together."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import product, starmap

from rlplacement.api.spelling import some
from rlplacement.planner.checker import misplaced_groups
from rlplacement.planner.pods.node_search import find_nodes
from rlplacement.steering.batches import Batch
from rlplacement.steering.constraints import host_keys
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.like_gpus import gpu_kinds_to_try
from rlplacement.steering.observed import Observed, PodInSlot, pods_of
from rlplacement.steering.pod_moves import with_whole_replicas
from rlplacement.steering.reports import ClusterEvent, WaitingPods
from rlplacement.steering.slot_lifecycle import MAX_RETRIES
from rlplacement.steering.slots import Slot
from rlplacement.topology.inventory import build_host
from rlplacement.topology.objects import Pod

_MAX_SLOTS_LISTED = 6
_MAX_DOMAINS_LISTED = 3
# A repair that needs no new pod is awaited for at most this long.
_REPAIR_SECONDS = 30


def send_back_to_old_nodes(builder: DecisionBuilder, batches: Sequence[Batch]) -> list[Batch]:
    """Sends in one go the replacements whose old nodes still suit them, and returns the other batches.

    Each search is checked against the whole plan, which would be slow for all the pods of a large job.
    """
    observed, capacity = builder.observed, builder.capacity

    def can_return(slot: Slot, pod: Pod) -> bool:
        if not observed.has_bundles(slot) or not capacity.room_for(builder.shapes[pod.uid]).get(slot.node):
            return False
        return all(each.matches(capacity.labels(slot.node)) for each in builder.latest_selectors[slot.id])

    with builder.with_room_freed(each for batch in batches for each in batch.members):
        returning = [batch for batch in batches if all(starmap(can_return, batch.members))]
    own = [each for batch in returning for each in batch.members]
    with builder.with_room_freed(own):
        nodes = (_find_nodes(builder, own) if len(returning) > 1 else None) or {}
        if nodes and all(nodes[slot.id] == slot.node for slot, _ in own):
            builder.send(own, nodes)
            sent = set(map(id, returning))
            return [batch for batch in batches if id(batch) not in sent]
        for slot, pod in own if nodes else ():
            capacity.give_back(nodes[slot.id], builder.shapes[pod.uid].requests)
    return list(batches)


def send_as_assigned(builder: DecisionBuilder, placement: str, members: Sequence[PodInSlot]) -> None:
    """If a pod does not fit on the node that was chosen before it existed, the placement is planned again."""
    with builder.with_room_freed(members):
        for slot, pod in members:
            shape = builder.shapes[pod.uid]
            if shape.why_not_steerable or not builder.capacity.room_for(shape).get(slot.node):
                builder.table = builder.table.without_assignment(placement)
                return
            builder.capacity.take(slot.node, shape.requests)
        builder.send(members, {slot.id: slot.node for slot, _ in members})


def send_without_plan(builder: DecisionBuilder, batch: Batch) -> None:
    own = batch.members
    with builder.with_room_freed(own):
        running, nodes = find_nodes_with_moves(builder, batch)
        if nodes and running and _may_be_repaired_at_once(builder, batch):
            message = "spares or surplus replicas may make it needless to move running pods"
            builder.waiting.append(WaitingPods("WaitingForPods", message, pods_of(own)))
        elif nodes and running:
            _move(builder, batch, running, nodes)
        elif nodes:
            builder.send(own, nodes)
        else:
            message = _explain_refusal(builder, batch, _why_not_move_running_pods(builder, batch))
            builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(own)))


def find_nodes_with_moves(
    builder: DecisionBuilder, batch: Batch
) -> tuple[list[PodInSlot], dict[str, str] | None]:
    """If the batch does not fit around the running pods, this tries moving as few of those as it can.

    It returns the running pods that it has chosen nodes for too, and all of the nodes by slot id.
    """
    if nodes := _find_nodes(builder, batch.members):
        return [], nodes
    for running in (
        () if _why_not_move_running_pods(builder, batch) else _running_pods_to_move(builder, batch)
    ):
        with builder.with_room_freed(running):
            if nodes := _find_nodes(builder, [*batch.members, *running]):
                return running, nodes
    return [], None


def _find_nodes(builder: DecisionBuilder, members: Sequence[PodInSlot]) -> dict[str, str] | None:
    observed, placed = builder.observed, builder.placed_except(members)
    pods = [builder.pending_pod(each, _preferred_node(observed, each)) for each in members]
    has_bundles = any(observed.has_bundles(each.slot) for each in members)
    attempts = builder.constraints if has_bundles else builder.constraints[-1:]
    selectors = builder.latest_selectors
    if any(selectors[pod.id] != attempts[0].selectors.get(pod.id, []) for pod in pods):
        attempts = [*(each.with_selectors(selectors) for each in attempts), *attempts]
    for kinds, constraints in product(gpu_kinds_to_try(builder, members), attempts):
        pods = [pod._replace(gpu_kinds=kinds.get(pod.id, pod.gpu_kinds)) for pod in pods]
        if nodes := find_nodes(pods, placed, constraints, builder.capacity):
            if not has_bundles or _misplaced(builder, {**placed, **nodes}) <= _misplaced(builder, placed):
                return nodes
            for pod in pods:
                builder.capacity.give_back(nodes[pod.id], pod.shape.requests)
    return None


def _preferred_node(observed: Observed, member: PodInSlot) -> str | None:
    """A replacement stays as close to its old node as it can, and a spare pod stays close to the job."""
    slot, pod = member
    if not observed.has_bundles(slot) and not pod.steered_for:
        return None
    placement = observed.placements.get(pod.steered_for or "")
    planned = placement.reservation.plan.hosts if placement and placement.reservation else ()
    choices = (slot.node, *(host.node for host in planned[-1:]))
    return next((node for node in choices if node in observed.nodes), None)


def _misplaced(builder: DecisionBuilder, nodes: Mapping[str, str]) -> set[tuple[int, str]]:
    """The groups that the controller would find misplaced on these nodes, by the checker that it uses."""
    observed, found = builder.observed, set()
    for number, reservation in enumerate(observed.reservations):
        if reservation.plan.levels != observed.level_names:
            continue
        hosts = {}
        for key, planned in zip(host_keys(observed, reservation), reservation.plan.hosts, strict=True):
            if node := nodes.get(key):
                # A rack that no label names is a KubeRay replica, which keeps its name on any node.
                pairs = zip(builder.capacity.domains[node], planned.domains, strict=True)
                hosts[planned.name] = build_host(planned.name, node, tuple(a or b for a, b in pairs), {}, {})
        found |= {(number, key) for key in misplaced_groups(reservation.spec, hosts, reservation.plan)}
    return found


def _may_be_repaired_at_once(builder: DecisionBuilder, batch: Batch) -> bool:
    """A job with room at hand tries that first. Its groups are stored as broken only if that has failed."""
    observed = builder.observed
    related = (name for name, own in builder.planned_slots.items() if not own.isdisjoint(batch.related_slots))
    return all(observed.now < pod.created + _REPAIR_SECONDS for _, pod in batch.members) and any(
        (held := state.reservation) and (held.spares or held.spec.allows_surplus) and not state.broken
        for state in map(observed.placements.__getitem__, related)
    )


def _why_not_move_running_pods(builder: DecisionBuilder, batch: Batch) -> str | None:
    observed = builder.observed
    for name, slots in builder.planned_slots.items():
        if not (observed.placements[name].repair.replan or slots.isdisjoint(batch.related_slots)):
            return f"no running pod is moved, as spec.repair.replan of {name} is false"
    if any(observed.table.retries.get(slot.replica_id, 0) >= MAX_RETRIES for slot, _ in batch.members):
        return f"no running pod is moved again after {MAX_RETRIES} retries"
    return None


def _bystanders(builder: DecisionBuilder, batch: Batch) -> dict[str, str]:
    """By slot id, a placement that has groups there and none in the batch. Its pods never move for this."""
    own = {each.slot.id for each in batch.members}
    others = ((name, slots) for name, slots in builder.planned_slots.items() if own.isdisjoint(slots))
    return {slot: name for name, slots in others for slot in slots}


def _running_pods_to_move(builder: DecisionBuilder, batch: Batch) -> Iterator[list[PodInSlot]]:
    """Yields ever larger sets of running pods: first the segment's, and at last the replica's."""
    # Healthy replicas are never moved just to keep the whole job together.
    observed, required = builder.observed, builder.required_of_parts
    own = {each.slot.id for each in batch.members}
    tried, bystanders = set[str](), _bystanders(builder, batch)
    for depth in reversed(range(-1, len(observed.levels) + 1)):
        related = {other for slot in own for other in required.sharing_domain_with(slot, depth) or ()}
        related = (related if depth >= 0 else set(batch.related_slots)) - own
        known = filter(None, map(observed.table.slots.get, related))
        running = sorted(slot for slot in known if observed.occupant(slot))
        slots = [slot for slot in with_whole_replicas(observed, running) if slot.pod in observed.pods]
        if (ids := {slot.id for slot in slots}) != tried and ids.isdisjoint(bystanders):
            tried = ids
            yield [PodInSlot(slot, observed.pods[slot.pod]) for slot in slots]


def _move(
    builder: DecisionBuilder, batch: Batch, running: Sequence[PodInSlot], nodes: Mapping[str, str]
) -> None:
    """Only the deletions happen now. The slots keep their new nodes until KubeRay has made the pods."""
    elsewhere = (slot for slot, pod in running if nodes[slot.id] != builder.node_of(pod))
    moved, own = with_whole_replicas(builder.observed, elsewhere), [each.slot for each in batch.members]
    builder.promise([slot for slot in own if slot.id in builder.table.slots], nodes)
    message = f"no node for {_name_slots(own)} keeps the constraints, so {_name_slots(moved)} must move too"
    builder.move(moved, nodes, ClusterEvent("MovingPods", message), batch.members)
    builder.table = builder.table.with_retry({slot.replica_id for slot in own})


def _explain_refusal(builder: DecisionBuilder, batch: Batch, obstacle: str | None) -> str:
    capacity, required, (slot, pod) = builder.capacity, builder.constraints[-1], batch.members[0]
    shape, levels = builder.shapes[pod.uid], list(builder.observed.depths)
    left_out = capacity.describe_nodes_without_room(shape)
    if level := pod.replica_within:
        depth, room = levels.index(level), capacity.room_for(shape)
        size = len(required.sharing_domain_with(slot.id, depth) or ())
        offers = nlargest(_MAX_DOMAINS_LISTED, capacity.room_in_domains(shape, depth).values())
        if max(offers, default=0) < size:
            best = ", ".join(map(str, offers)) or "none"
            unlabelled = sum(node in room for node in capacity.unlabelled_nodes(depth))
            return (
                f"a replica of {pod.group} needs one {level} with room for {size} pods; "
                f"the best have room for {best}"
                + (f"; {unlabelled} nodes have no {level} label" if unlabelled else "")
                + left_out
            )
    shared = [name for depth, name in enumerate(levels) if required.sharing_domain_with(slot.id, depth)]
    message = f"there is no room for {_name_slots([each.slot for each in batch.members])}"
    if shared or builder.observed.has_bundles(slot):
        message += " that keeps the required constraints" + (f", down to one {shared[-1]}" if shared else "")
    if len({kind.maker for kind in builder.gpu_kinds} - {""}) > 1:
        message += ", with each replica on the GPUs of one maker"
    if obstacle:
        message += f"; {obstacle}"
    elif others := {name for key, name in _bystanders(builder, batch).items() if key in batch.related_slots}:
        message += f"; no pod is moved that also holds a group of {some(sorted(others))}"
    elif len(batch.related_slots) > len(batch.members):
        message += ", even if the rest of its segment or replica moves too"
    return message + left_out


def _name_slots(slots: Sequence[Slot]) -> str:
    return f"slot{'s' * (len(slots) > 1)} {some([slot.id for slot in sorted(slots)], _MAX_SLOTS_LISTED)}"
