"""What `Supervisor` and `rlplacement run` share: when workers must leave, and when they may start again."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from rlplacement.api.published import Published
from rlplacement.client import ray_state
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import Snapshot
from rlplacement.client.worker import Worker

DEFAULT_SAVE_SECONDS = 30
STEPS_TIMED = 10


def seconds_to_stop(step_seconds: Iterable[float], save_seconds: float) -> float:
    """Twice the longest step leaves room for one that is slower than those before."""
    return 2 * max(step_seconds, default=0) + save_seconds


class Departures(NamedTuple):
    """The groups and the Ray nodes that their workers must leave now."""

    group_ids: set[str | None]
    node_ids: set[str]

    def include(self, worker: Worker) -> bool:
        return worker.group_id in self.group_ids or worker.node_id in self.node_ids


class PlacementTracker:
    """Holds the latest of what the operator has published."""

    def __init__(self, placement: Placement) -> None:
        # This is the latest plan, which stays while the published value has none.
        self.placement = placement
        self.published: Published | None = placement._snapshot.published
        self._margin = 0.0

    def refresh(self) -> bool:
        """Returns true if `placement` has been replaced."""
        before, self.published = self.published, ray_state.published(self.placement.name)
        if self.published == before or not (self.published and self.published.plan):
            return False
        self.placement = Placement(Snapshot(self.published))
        return True

    def departures(self, margin: float) -> Departures:
        """The groups that are due to move, and the groups and nodes with under `margin` seconds left."""
        moves, draining = self.placement._snapshot.moves, ray_state.draining_nodes()
        # If the margin shrank during a notice, workers that have left would be started again.
        self._margin = max(margin, self._margin) if moves or draining else margin
        soon = time.time() + self._margin
        return Departures(
            {move.workers[0].group_id for move in moves if move.due or move.deadline <= soon},
            {node_id for node_id, deadline in draining.items() if deadline <= soon},
        )

    def in_broken_groups(self, workers: Iterable[Worker]) -> list[Worker]:
        published = self.published
        # Under RayDefault there are no groups, and the operator lists components.
        broken = {published.groups.get(key, key) for key in published.broken} if published else set()
        return [worker for worker in workers if (worker.group_id or worker.component) in broken]

    def may_start(self, workers: Iterable[Worker]) -> bool:
        """A sound group can be used while another is broken, but none while the groups are being changed."""
        published = self.published
        if not (published and published.plan) or (not published.ready and published.reason == "Reserving"):
            return False
        return not self.in_broken_groups(workers)
