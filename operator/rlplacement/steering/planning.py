"""Chooses nodes for a placement's pods on which the placement can be planned.

The planner goes first, on every host that a pod could become. It knows neither how many pods of each
shape there are nor `replica-within`, so its plan may be of no use. Then the largest pods are packed
closely, and it is asked again with those as given.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.steering.draft import Draft
from rlplacement.steering.hosts import host_of, standing_hosts
from rlplacement.steering.room import Room
from rlplacement.steering.rules import Rules, Tie, replica_ties, replicas_of
from rlplacement.steering.scene import Scene, Seat
from rlplacement.steering.search import find_nodes
from rlplacement.topology.candidates import Candidates, candidate_hosts
from rlplacement.topology.inventory import Host, Inventory

_MOST_PACKINGS = 12
# With more shapes than this, all pods are packed at once.
_MOST_STEPS = 4

# By slot id.
Nodes = dict[str, str]


def plan_nodes(draft: Draft, placement: str, seats: Sequence[Seat]) -> Nodes | Refusal:
    """Takes the room of the nodes that it returns."""
    kinds: dict[int, list[Seat]] = defaultdict(list)
    for seat in sorted(seats, key=lambda seat: seat.slot):
        kinds[id(draft.shape(seat.pod))].append(seat)
    largest_first = sorted(kinds.values(), key=lambda own: (-draft.shape(own[0].pod).ray.gpus, -len(own)))
    own = {seat.slot.id for seat in seats}
    return _Planning(draft, placement, seats).choose(
        largest_first,
        {slot: node for slot, node in draft.fixed.items() if slot not in own},
        standing_hosts(draft, placement, but={seat.pod.uid for seat in seats}),
    )


class _Planning:
    """`kinds` are the pods still to place, by shape; `fixed` and `hosts` are the slots and pods placed."""

    def __init__(self, draft: Draft, placement: str, seats: Sequence[Seat]) -> None:
        state = draft.scene.placements[placement]
        assert isinstance(state.spec, PlacementSpec)
        self._draft, self._room, self._spec = draft, draft.room, state.spec
        self._previous = Previous(state.reservation.plan) if state.reservation else None
        self._ties = replica_ties(draft.scene, seats)
        self._packings_left = _MOST_PACKINGS

    def choose(self, kinds: Sequence[list[Seat]], fixed: Nodes, hosts: Sequence[Host]) -> Nodes | Refusal:
        if not kinds:
            found = self._plan(hosts, Inventory(self._draft.scene.level_names, ()))
            return found if isinstance(found, Refusal) else {}
        outcome = self._plan_first(kinds, fixed, hosts)
        if not isinstance(outcome, Refusal) or outcome.proved:
            return outcome
        step = 1 if len(kinds) <= _MOST_STEPS else len(kinds)
        seats = [seat for kind in kinds[:step] for seat in kind]
        for nodes in self._packings(seats, fixed, hosts[-1].node if hosts else None):
            packed = [host_of(self._draft, pod, nodes[slot.id]) for slot, pod in seats]
            rest = self.choose(kinds[step:], fixed | nodes, [*hosts, *packed])
            if not isinstance(rest, Refusal):
                return nodes | rest
        return outcome

    def _plan_first(
        self, kinds: Sequence[list[Seat]], fixed: Nodes, hosts: Sequence[Host]
    ) -> Nodes | Refusal:
        room, usable = self._room, self._room.usable()
        shapes = [replace(self._draft.shape(own[0].pod), count=len(own)) for own in kinds]
        offered = candidate_hosts(
            shapes,
            [room.nodes[node] for node in usable],
            {node: room.free(node, shapes) for node in usable},
            room.levels,
        )
        found, candidates, shortages = offered.plan_within_counts(lambda more: self._plan(hosts, more))
        lacking = [
            f"the nodes have room for {offer} of the {kind.count} pods of {kind.name}"
            for kind, offer in offered.lacking()
        ]
        if isinstance(found, Refusal):
            reason = "; ".join([*shortages, found.reason.rstrip("."), *lacking])
            return Refusal(reason, found.proved and candidates.complete)
        seats_of = {id(shape): own for shape, own in zip(shapes, kinds, strict=True)}
        if nodes := self._sent_to(found, candidates, seats_of, fixed):
            return nodes
        asked = f", as {names.REPLICA_WITHIN} asks" if self._ties else ""
        problem = "; ".join(lacking) or f"there is no room for all of the pods around the plan{asked}"
        left_out = self._draft.left_out(self._draft.shape(kinds[0][0].pod))
        return Refusal(
            f"{problem}, and they are released together{left_out}", bool(lacking) and offered.complete
        )

    def _sent_to(
        self, found: Plan, candidates: Candidates, seats_of: Mapping[int, list[Seat]], fixed: Nodes
    ) -> Nodes | None:
        """Gives the plan's hosts to pods, and finds nodes near them for the pods that are left over."""
        chosen: dict[int, list[str]] = defaultdict(list)
        for host in sorted(found.hosts, key=lambda host: self._room.position(host.node)):
            if host.name in candidates.kind_of:
                chosen[candidates.kind_of[host.name]].append(host.node)
        dealt: Nodes = {}
        for kind, nodes in chosen.items():
            alike = [seat for shape in candidates.kinds[kind].shapes for seat in seats_of[id(shape)]]
            dealt |= _deal(self._draft.scene, self._room, alike, nodes)
        if len(dealt) < sum(map(len, chosen.values())) or not self._keeps_ties(dealt, fixed | dealt):
            return None
        seats = [seat for own in seats_of.values() for seat in own]
        planned = [seat for seat in seats if seat.slot.id in dealt]
        self._take(planned, dealt, 1)
        mates = {seat.slot.replica_id: dealt[seat.slot.id] for seat in planned}
        near = found.hosts[-1].node if found.hosts else None
        spares = [
            self._draft.want(seat, mates.get(seat.slot.replica_id, near))
            for seat in seats
            if seat.slot.id not in dealt
        ]
        rest = find_nodes(spares, fixed | dealt, Rules(self._ties), self._room)
        if rest is None:
            self._take(planned, dealt, -1)
            return None
        return dealt | rest

    def _keeps_ties(self, dealt: Nodes, nodes: Nodes) -> bool:
        return all(
            len({self._room.domain(nodes[slot], tie.depth) for slot in tie.slots if slot in nodes}) <= 1
            for tie in self._ties
            if any(slot in dealt for slot in tie.slots)
        )

    def _packings(self, seats: Sequence[Seat], fixed: Nodes, near: str | None) -> Iterator[Nodes]:
        """The closest first. Each has its room until the next is asked for."""
        draft, depths = self._draft, range(self._room.node_depth)
        own = frozenset(seat.slot.id for seat in seats)
        replicas = [slots for slots, _ in replicas_of(draft.scene, seats) if len(slots) > 1 and slots <= own]
        closely = [
            *([Tie(depth, own)] for depth in reversed(depths)),
            [Tie(depth, slots) for depth in depths[-1:] for slots in replicas],
            [],
        ]
        # Close to the cluster's other pods, and then wherever it is tightest.
        nearby = [draft.want(seat, seat.slot.node or near) for seat in seats]
        tried = []
        for ties, wants in product(closely, [nearby, [draft.want(seat, None) for seat in seats]]):
            if not self._packings_left:
                return
            if nodes := find_nodes(wants, fixed, Rules([*self._ties, *ties]), self._room):
                if nodes not in tried:
                    tried.append(nodes)
                    self._packings_left -= 1
                    yield nodes
                self._take(seats, nodes, -1)

    def _plan(self, hosts: Sequence[Host], more: Inventory) -> Plan | Refusal:
        return plan(self._spec, replace(more, hosts=(*hosts, *more.hosts)), self._previous)

    def _take(self, seats: Iterable[Seat], nodes: Nodes, times: int) -> None:
        for slot, pod in seats:
            self._room.take(nodes[slot.id], self._draft.shape(pod).requests, times)


def _deal(scene: Scene, room: Room, seats: Sequence[Seat], nodes: Sequence[str]) -> Nodes:
    """Shares the nodes that a plan has chosen out among pods that are alike.

    KubeRay deletes a whole replica for one lost pod, so each is kept as close as can be.
    Nodes are left over where `replica-within` leaves no pod for them.
    """
    replicas: dict[str, list[Seat]] = defaultdict(list)
    for seat in seats:
        replicas[seat.slot.replica_id].append(seat)
    # Taken from the end: the largest first, and among equals the lowest number.
    queue = sorted(replicas.values(), key=len, reverse=True)[::-1]
    dealt: Nodes = {}
    left = list(nodes)
    # Whole replicas within each domain, narrowest first; then what remains, to replicas in part.
    for depth in reversed(range(-1, room.node_depth + 1)):
        domains, left = room.split(left, depth) if depth >= 0 else [left], []
        for domain in domains:
            while domain and queue:
                last_chance = scene.depths.get(queue[-1][0].pod.within or "", -1) >= depth
                if len(domain) < len(queue[-1]) and not last_chance:
                    break
                replica = queue.pop()
                dealt |= {seat.slot.id: node for seat, node in zip(replica, domain, strict=False)}
                del domain[: len(replica)]
            left += domain
    return dealt
