"""What a repair or an edit did to the workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlplacement.client.worker import Worker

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


def compare(before: "Placement", after: "Placement") -> Change:
    old = _by_rank(before.workers)
    new = _by_rank(after.workers)
    kept = [(old[key], worker) for key, worker in new.items() if key in old]
    return Change(
        placement=after,
        added=tuple(worker for key, worker in new.items() if key not in old),
        removed=tuple(worker for key, worker in old.items() if key not in new),
        rebuilt=tuple(now for was, now in kept if _target(was) != _target(now)),
        healed=tuple(now for was, now in kept if _target(was) == _target(now) and was.node_id != now.node_id),
    )


def _by_rank(workers: Iterable[Worker]) -> dict[tuple[str, int, int], Worker]:
    return {(worker.component, worker.replica, worker.rank): worker for worker in workers}


def _target(worker: Worker) -> object:
    """Returns what Ray schedules the worker's actor by. If it changes, Ray can't restart the actor."""
    if worker.group_id:
        return worker.group_id, worker.bundle_index
    return worker.node and worker.node.label_selector
