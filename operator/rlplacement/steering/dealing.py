"""Shares the nodes that a plan has chosen out among pods that are alike."""

from collections import defaultdict
from collections.abc import Sequence

from rlplacement.steering.room import Room
from rlplacement.steering.scene import Scene, Seat


def deal(scene: Scene, room: Room, seats: Sequence[Seat], nodes: Sequence[str]) -> dict[str, str]:
    """By slot id. KubeRay deletes a whole replica for one lost pod, so each is kept as close as can be.

    Nodes are left over where `replica-within` leaves no pod for them.
    """
    replicas: dict[str, list[Seat]] = defaultdict(list)
    for seat in seats:
        replicas[seat.slot.replica_id].append(seat)
    # Taken from the end: the largest first, and among equals the lowest number.
    queue = sorted(replicas.values(), key=len, reverse=True)[::-1]
    dealt: dict[str, str] = {}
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
