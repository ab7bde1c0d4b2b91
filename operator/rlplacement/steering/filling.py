"""Sends pods that need no new plan: replacements, spares, and replicas that only ask to stay together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker import misplaced_groups
from rlplacement.steering.draft import Draft
from rlplacement.steering.rules import host_keys
from rlplacement.steering.scene import Hold, Notice, Scene, Seat, pods_of
from rlplacement.steering.search import Want, find_nodes
from rlplacement.steering.slots import Slot
from rlplacement.steering.triage import Fill
from rlplacement.steering.upkeep import MAX_RETRIES, leaving
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import domains_of

_MOST_LISTED = 6
_BEST_LISTED = 3


def fill(draft: Draft, task: Fill) -> None:
    if not draft.can_judge(task.seats):
        return
    with draft.vacating(task.seats):
        if nodes := _nodes_for(draft, task.seats):
            draft.send(task.seats, nodes)
            return
        obstacle = _why_not_move(draft.scene, task)
        for others in () if obstacle else _moves(draft, task):
            with draft.vacating(others):
                if nodes := _nodes_for(draft, [*task.seats, *others]):
                    _move(draft, task, others, nodes)
                    return
        message = _refusal(draft, task, obstacle)
    draft.holds.append(Hold("DoesNotFit", message, pods_of(task.seats)))


def _nodes_for(draft: Draft, seats: Sequence[Seat]) -> dict[str, str] | None:
    wants = [draft.want(seat, _near(draft, seat)) for seat in seats]
    wanted = {want.slot for want in wants}
    fixed = {slot: node for slot, node in draft.fixed.items() if slot not in wanted}
    pinned = any(draft.scene.pinned(seat.slot) for seat in seats)
    for rules in draft.rules if pinned else draft.rules[-1:]:
        if nodes := find_nodes(wants, fixed, rules, draft.room):
            if not pinned or _blamed(draft.scene, fixed | nodes) <= _blamed(draft.scene, fixed):
                return nodes
            _give_back(draft, wants, nodes)
    return None


def _near(draft: Draft, seat: Seat) -> str | None:
    """A slot of a plan stays as close to its old place as it can, and a spare close to the job."""
    scene, slot = draft.scene, seat.slot
    placement = scene.placements.get(seat.pod.steer or "")
    planned = placement.reservation.plan.hosts if placement and placement.reservation else ()
    if not scene.pinned(slot) and not seat.pod.steer:
        return None
    return next(
        (node for node in (slot.node, *(host.node for host in planned[-1:])) if node in scene.nodes), None
    )


def _give_back(draft: Draft, wants: Sequence[Want], nodes: Mapping[str, str]) -> None:
    for want in wants:
        draft.room.give_back(nodes[want.slot], want.shape.requests)


def _blamed(scene: Scene, nodes: Mapping[str, str]) -> set[tuple[int, str]]:
    """The groups that the controller would find misplaced, by the checker that it will use."""
    blamed = set()
    for number, reservation in enumerate(scene.reservations):
        if reservation.plan.levels != scene.level_names:
            continue
        hosts = {}
        for key, planned in zip(host_keys(scene, reservation), reservation.plan.hosts, strict=True):
            if node := nodes.get(key):
                known = domains_of(scene.nodes[node]["metadata"].get("labels") or {}, scene.levels)
                # A rack that no label names is a KubeRay replica, which stays what it is.
                domains = tuple(new or old for new, old in zip(known, planned.domains, strict=True))
                hosts[planned.name] = Host(planned.name, node, domains, 0, 0, 0)
        blamed |= {(number, key) for key in misplaced_groups(reservation.spec, hosts, reservation.plan)}
    return blamed


def _why_not_move(scene: Scene, task: Fill) -> str | None:
    for name, placement in sorted(scene.placements.items()):
        if placement.reservation and task.slots.intersection(host_keys(scene, placement.reservation)):
            spec = placement.spec if isinstance(placement.spec, PlacementSpec) else placement.reservation.spec
            if not spec.repair.replan:
                return f"no running pod is moved, as spec.repair.replan of {name} is false"
    if any(scene.table.retries.get(seat.slot.replica_id, 0) >= MAX_RETRIES for seat in task.seats):
        return f"no running pod is moved again after {MAX_RETRIES} retries"
    return None


def _moves(draft: Draft, task: Fill) -> Iterator[list[Seat]]:
    """Ever larger sets of running pods to move along: first the segment's, at last the replica's."""
    scene, rules = draft.scene, draft.rules[-1]
    parts = replace(rules, ties=[tie for tie in rules.ties if not tie.whole_job])
    own = {seat.slot.id for seat in task.seats}
    tried: set[str] = set()
    for depth in reversed(range(-1, len(scene.levels) + 1)):
        tied = task.slots if depth < 0 else {s for slot in own for s in parts.tied(slot, depth) or ()}
        running = [
            slot
            for slot in scene.table.slots.values()
            if slot.id in tied and slot.id not in own and scene.occupant(slot)
        ]
        # KubeRay would replace the rest of their replicas anyway.
        slots = [slot._replace(leaving=False) for slot in leaving(scene, running) if slot.pod in scene.pods]
        if (ids := {slot.id for slot in slots}) != tried:
            tried = ids
            yield [Seat(slot, scene.pods[slot.pod]) for slot in slots]


def _move(draft: Draft, task: Fill, others: Sequence[Seat], nodes: Mapping[str, str]) -> None:
    """Only the deletions happen now. The new nodes are held until KubeRay has made all of the pods."""
    moved = leaving(draft.scene, [slot for slot, pod in others if nodes[slot.id] != draft.node_of(pod)])
    vacant = [seat.slot for seat in task.seats if seat.slot.id in draft.table.slots]
    draft.withdraw(
        [slot._replace(node=nodes.get(slot.id, slot.node)) for slot in (*moved, *vacant)],
        {seat.slot.replica_id for seat in task.seats},
    )
    own = _listed([seat.slot for seat in task.seats])
    message = f"no node for {own} keeps the constraints, so {_listed(moved)} must move too"
    draft.notices.append(Notice("MovingPods", message))
    draft.holds.append(Hold("WaitingForPods", message, pods_of(task.seats)))


def _refusal(draft: Draft, task: Fill, obstacle: str | None) -> str:
    room, (slot, pod) = draft.room, task.seats[0]
    shape = draft.shape(pod)
    levels = list(draft.scene.depths)
    subject = _listed([seat.slot for seat in task.seats])
    if pod.within:
        depth, capacity = levels.index(pod.within), room.capacity(shape)
        size = len(draft.rules[-1].tied(slot.id, depth) or ())
        domains = room.split(capacity, depth)
        offers = sorted((sum(capacity[node] for node in nodes) for nodes in domains), reverse=True)
        if max(offers, default=0) < size:
            best = ", ".join(map(str, offers[:_BEST_LISTED])) or "none"
            unlabelled = sum((*room.domains[node], node)[depth] is None for node in capacity)
            return (
                f"a replica of {pod.group} needs one {pod.within} with room for {size} pods; "
                f"the best have room for {best}"
                + (f"; {unlabelled} nodes have no {pod.within} label" if unlabelled else "")
                + draft.left_out(shape)
            )
    depths = [depth for depth in range(len(levels)) if draft.rules[-1].tied(slot.id, depth)]
    rule = f" that keeps the required constraints, down to one {levels[depths[-1]]}" if depths else ""
    if not depths and draft.scene.pinned(slot):
        rule = " that keeps the required constraints"
    elsewhere = (
        ", even if the rest of its segment or replica moves too" if len(task.slots) > len(task.seats) else ""
    )
    ending = f"; {obstacle}" if obstacle else elsewhere
    return f"there is no room for {subject}{rule}{ending}{draft.left_out(shape)}"


def _listed(slots: Sequence[Slot]) -> str:
    ids = [slot.id for slot in sorted(slots)]
    more = f" and {len(ids) - _MOST_LISTED} more" if len(ids) > _MOST_LISTED else ""
    return f"slot{'s' * (len(ids) > 1)} {', '.join(ids[:_MOST_LISTED])}{more}"
