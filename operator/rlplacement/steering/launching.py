"""Plans a placement on the nodes that its gated pods could go to, and sends all of them or none."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.steering.arranging import arrange
from rlplacement.steering.draft import Draft
from rlplacement.steering.rules import Bond, Rules, host_keys
from rlplacement.steering.scene import Hold, Notice, RayPod, Seat
from rlplacement.steering.triage import Launch, pods_of, replica_bonds, replicas_of
from rlplacement.steering.upkeep import MAX_RETRIES, leaving
from rlplacement.topology.candidates import Candidates, candidate_hosts
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.pods import amounts_of

# Until a placement is reserved, and for this long after their release, its pods may all be sent anew.
_YOUNG_SECONDS = 900

Nodes = dict[str, str]


def launch(draft: Draft, task: Launch) -> None:
    if not draft.can_judge(task.seats):
        return
    outcome = _Launcher(draft, task.placement, task.seats).choose()
    if not isinstance(outcome, Refusal):
        draft.send(task.seats, outcome)
    elif not _start_over(draft, task):
        draft.holds.append(Hold("DoesNotFit", outcome.reason, pods_of(task.seats)))


def _start_over(draft: Draft, task: Launch) -> bool:
    """Deletes the pods that were released, if the job does not fit around them but would without them."""
    scene, scope = draft.scene, f"placement/{task.placement}"
    released = [
        Seat(slot, pod)
        for slot in scene.table.slots.values()
        if (pod := scene.occupant(slot)) and pod.steer == task.placement
    ]
    retries = scene.table.retries.get(scope, 0)
    young = retries or all(scene.now < seat.slot.since + _YOUNG_SECONDS for seat in released)
    replacing = any(seat.slot.node for seat in task.seats)
    if not (released and young and replacing) or scene.reservations or retries >= MAX_RETRIES:
        return False
    with draft.vacating(released):
        if isinstance(_Launcher(draft, task.placement, [*task.seats, *released]).choose(), Refusal):
            return False
    draft.withdraw(leaving(scene, [seat.slot for seat in released]), [scope])
    message = f"{task.placement} no longer fits around the pods that were released, so all are sent anew"
    draft.notices.append(Notice("SteeringAgain", f"{message}; retry {retries + 1} of {MAX_RETRIES}"))
    draft.holds.append(Hold("WaitingForPods", message, pods_of(task.seats)))
    return True


class _Launcher:
    def __init__(self, draft: Draft, placement: str, seats: Sequence[Seat]) -> None:
        self._draft, self._room, self._placement = draft, draft.room, placement
        self._seats = sorted(seats, key=lambda seat: seat.slot)
        self._job = draft.scene.jobs[placement]
        assert isinstance(self._job.spec, PlacementSpec)
        self._spec = self._job.spec
        own = {seat.slot.id for seat in seats}
        self._fixed = {slot: node for slot, node in draft.fixed.items() if slot not in own}
        self._bonds = replica_bonds(draft.scene, seats)
        self._standing = self._standing_hosts()

    def choose(self) -> Nodes | Refusal:
        """The node of each slot. Their room is taken."""
        outcome = self._plan_first()
        if isinstance(outcome, Refusal):
            # The planner does not know how many pods there are, nor about `replica-within`.
            return self._pods_first() or outcome
        return outcome

    def _plan_first(self) -> Nodes | Refusal:
        kinds: dict[int, list[Seat]] = defaultdict(list)
        for seat in self._seats:
            kinds[id(self._draft.shape(seat.pod))].append(seat)
        shapes = [(replace(self._draft.shape(own[0].pod), count=len(own)), own) for own in kinds.values()]
        seats_of = {id(shape): own for shape, own in shapes}
        usable = self._room.usable()
        offered = candidates = candidate_hosts(
            [shape for shape, _ in shapes],
            [self._room.nodes[node] for node in usable],
            {node: self._room.free(node, (shape for shape, _ in shapes)) for node in usable},
            self._room.levels,
        )
        problems = []
        while isinstance(result := self._plan(candidates.inventory), Plan):
            used = {host.name for host in result.hosts} & candidates.kind_of.keys()
            if not (overdrawn := candidates.overdrawn(used)):
                break
            problems += [
                f"the best plan takes {need} pods of {kind.name}, which has {kind.count}"
                for kind, need in overdrawn
            ]
            candidates = candidates.narrowed(used)
        lacking = [
            f"the nodes have room for {room} of the {kind.count} pods of {kind.name}"
            for kind, room in offered.lacking()
        ]
        if isinstance(result, Refusal):
            return Refusal("; ".join([*problems, result.reason.rstrip("."), *lacking]), proved=False)
        if nodes := self._sent_to(result, candidates, seats_of):
            return nodes
        if not lacking:
            asked = f", as {names.REPLICA_WITHIN} asks" if self._bonds else ""
            lacking = [f"there is no room for all of the pods around the plan{asked}"]
        left_out = self._draft.left_out(self._draft.shape(self._seats[0].pod))
        return Refusal(f"{'; '.join(lacking)}, and they are released together{left_out}", proved=False)

    def _sent_to(
        self, found: Plan, candidates: Candidates, seats_of: Mapping[int, list[Seat]]
    ) -> Nodes | None:
        """Gives the plan's hosts to pods, and finds nodes near them for the pods that are left over."""
        chosen: dict[int, list[str]] = defaultdict(list)
        for host in sorted(found.hosts, key=lambda host: self._room.position(host.node)):
            if host.name in candidates.kind_of:
                chosen[candidates.kind_of[host.name]].append(host.node)
        dealt: Nodes = {}
        for kind, nodes in chosen.items():
            seats = [seat for shape in candidates.kinds[kind].shapes for seat in seats_of[id(shape)]]
            dealt |= self._deal(seats, nodes)
        if len(dealt) < sum(map(len, chosen.values())) or not self._keeps_bonds(dealt):
            return None
        planned = [seat for seat in self._seats if seat.slot.id in dealt]
        self._take(planned, dealt, 1)
        mates = {seat.slot.replica_id: dealt[seat.slot.id] for seat in planned}
        near = found.hosts[-1].node if found.hosts else None
        spares = [
            self._draft.want(seat, mates.get(seat.slot.replica_id, near))
            for seat in self._seats
            if seat.slot.id not in dealt
        ]
        rest = arrange(spares, self._fixed | dealt, Rules(self._bonds), self._room)
        if rest is None:
            self._take(planned, dealt, -1)
            return None
        return dealt | rest

    def _deal(self, seats: Sequence[Seat], nodes: Sequence[str]) -> Nodes:
        """KubeRay deletes a whole replica for one lost pod, so each is kept as close as can be."""
        replicas: dict[str, list[Seat]] = defaultdict(list)
        for seat in seats:
            replicas[seat.slot.replica_id].append(seat)
        queue = sorted(replicas.values(), key=len, reverse=True)[::-1]
        dealt: Nodes = {}
        left = list(nodes)
        # Whole replicas within each domain, narrowest first; then what remains, to replicas in part.
        for depth in reversed(range(-1, self._room.node_depth + 1)):
            domains, left = self._room.split(left, depth) if depth >= 0 else [left], []
            for domain in domains:
                while domain and queue:
                    confined = self._within(queue[-1][0].pod) >= depth
                    if len(domain) < len(queue[-1]) and not confined:
                        break
                    replica = queue.pop()
                    dealt |= {seat.slot.id: node for seat, node in zip(replica, domain, strict=False)}
                    del domain[: len(replica)]
                left += domain
        return dealt

    def _within(self, pod: RayPod) -> int:
        levels = (*self._draft.scene.level_names, names.HOST_LEVEL)
        return levels.index(pod.within) if pod.within else -1

    def _keeps_bonds(self, dealt: Nodes) -> bool:
        nodes = self._fixed | dealt
        return all(
            len({self._room.domain(nodes[slot], bond.depth) for slot in bond.slots if slot in nodes}) <= 1
            for bond in self._bonds
            if not bond.slots.isdisjoint(dealt)
        )

    def _pods_first(self) -> Nodes | None:
        """Packs the pods as closely as they go, and sees whether the job fits on them."""
        draft, own = self._draft, frozenset(seat.slot.id for seat in self._seats)
        near = self._standing[-1].node if self._standing else None
        wants = [draft.want(seat, seat.slot.node or near) for seat in self._seats]
        replicas = [slots for slots, _ in replicas_of(draft.scene, self._seats) if len(slots) > 1]
        narrowest = max(0, self._room.node_depth - 1)
        packings = [
            *([Bond(depth, own)] for depth in reversed(range(self._room.node_depth))),
            [Bond(narrowest, slots) for slots in replicas],
            [],
        ]
        tried = []
        for bonds in packings:
            if (nodes := arrange(wants, self._fixed, Rules([*self._bonds, *bonds]), self._room)) is None:
                continue
            if nodes not in tried:
                tried.append(nodes)
                hosts = tuple(self._host(pod.name, pod, nodes[slot.id]) for slot, pod in self._seats)
                if isinstance(self._plan(Inventory(draft.scene.level_names, hosts)), Plan):
                    return nodes
            self._take(self._seats, nodes, -1)
        return None

    def _plan(self, offered: Inventory) -> Plan | Refusal:
        reservation = self._job.reservation
        previous = Previous(reservation.plan) if reservation else None
        return plan(self._spec, replace(offered, hosts=(*self._standing, *offered.hosts)), previous)

    def _take(self, seats: Iterable[Seat], nodes: Nodes, times: int) -> None:
        for slot, pod in seats:
            self._room.take(nodes[slot.id], self._draft.shape(pod).requests, times)

    def _standing_hosts(self) -> list[Host]:
        """The cluster's pods that have a node, under the names by which the plan in force knows them."""
        draft, scene, reservation = self._draft, self._draft.scene, self._job.reservation
        planned = [host.name for host in reservation.plan.hosts] if reservation else []
        keys = host_keys(scene, reservation) if reservation else []
        by_slot = dict(zip(keys, planned, strict=True))
        unclaimed = {name for key, name in by_slot.items() if key not in scene.table.slots}
        sent = {pod.uid: slot for slot, pod in draft.sent}
        own = {seat.pod.uid for seat in self._seats}
        hosts = []
        for pod in sorted(scene.pods.values(), key=lambda pod: (pod.head, pod.name)):
            slot = sent.get(pod.uid) or draft.table.by_pod.get(pod.uid)
            node = pod.node or (slot.node if slot else "")
            anothers = pod.steer not in (None, self._placement) and not pod.head
            if pod.going or pod.uid in own or anothers or node not in scene.nodes:
                continue
            name = by_slot.get(slot.id) if slot else None
            name = name or next((each for each in (pod.name, node) if each in unclaimed), f"pod/{pod.name}")
            unclaimed.discard(name)
            hosts.append(self._host(name, pod, node))
        return hosts

    def _host(self, name: str, pod: RayPod, node: str) -> Host:
        ray = self._draft.shape(pod).ray
        whole = amounts_of(self._room.nodes[node]["status"].get("allocatable"))
        return Host(
            name=name,
            node=node,
            domains=self._room.domains[node],
            gpus=ray.gpus,
            cpu=float(whole.get("cpu", 0)) if ray.cpu is None else ray.cpu,
            memory=int(whole.get("memory", 0)) if ray.memory is None else ray.memory,
            custom=ray.custom,
            labels=self._room.labels(node),
            head=pod.head,
        )
