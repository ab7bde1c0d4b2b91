"""What a repair or an edit did to the workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlplacement.client.risks import Move, Risk
from rlplacement.client.worker import Worker, scheduling_target

if TYPE_CHECKING:
    from rlplacement.client.placement import Placement


@dataclass(frozen=True)
class Change:
    """The difference between two views of a placement. Workers that are not listed are untouched."""

    # The newer placement. The workers below belong to it, except those in `removed`.
    placement: "Placement"
    added: tuple[Worker, ...]
    removed: tuple[Worker, ...]
    # These are in a new group. Ray does not restart their actors: kill those and start new ones.
    rebuilt: tuple[Worker, ...]
    # These are in the same group on a new Ray node, where Ray restarts actors that have `max_restarts`.
    healed: tuple[Worker, ...]
    # These two are all that held when the newer placement was read, and not only what is new.
    at_risk: tuple[Risk, ...] = ()
    moves: tuple[Move, ...] = ()


def compare(before: "Placement", after: "Placement") -> Change:
    old = _by_rank(before.workers)
    new = _by_rank(after.workers)
    kept = [(old[key], worker) for key, worker in new.items() if key in old]
    same_target = [(was, now) for was, now in kept if scheduling_target(was) == scheduling_target(now)]
    return Change(
        placement=after,
        added=tuple(worker for key, worker in new.items() if key not in old),
        removed=tuple(worker for key, worker in old.items() if key not in new),
        rebuilt=tuple(now for was, now in kept if scheduling_target(was) != scheduling_target(now)),
        healed=tuple(now for was, now in same_target if was.node_id != now.node_id),
        at_risk=after._snapshot.at_risk,
        moves=after._snapshot.moves,
    )


def _by_rank(workers: Iterable[Worker]) -> dict[tuple[str, int, int], Worker]:
    return {(worker.component, worker.replica, worker.rank): worker for worker in workers}
