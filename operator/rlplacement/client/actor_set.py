"""The actors of one component, kept in step with its workers."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlplacement.client.gang import Gang, Recipe, State
from rlplacement.client.placement import Placement
from rlplacement.client.worker import Worker

logger = logging.getLogger("rlplacement")

# A job can train on with fewer of these, so by default a step waits for only one replica.
_ELASTIC_ROLES = ("Rollout", "Env")


class ActorSet(Mapping[Worker, Any]):
    """The running actors of a component by worker, in replica, then rank order.

    It changes only between steps. A worker of any revision of the placement finds its rank's actor.
    """

    def __init__(self, name: str, recipe: Recipe, min_replicas: int | None) -> None:
        self.name = name
        self._recipe = recipe
        self._min_replicas = min_replicas
        self._needed = 0
        self._spare_node_ids: Sequence[str] = ()
        # These are keyed by the replica and the first rank.
        self._gangs: dict[tuple[int, int], Gang] = {}
        self._running: dict[tuple[str, int, int], tuple[Worker, Any]] = {}

    def __getitem__(self, worker: Worker) -> Any:
        if not isinstance(worker, Worker) or _identity(worker) not in self._running:
            raise KeyError(f"{self.name} has no running actor for {worker}")
        return self._running[_identity(worker)][1]

    def __iter__(self) -> Iterator[Worker]:
        return (worker for worker, _ in self._running.values())

    def __len__(self) -> int:
        return len(self._running)

    def __repr__(self) -> str:
        return f"<ActorSet {self.name}: {len(self)} running>"

    @property
    def replicas(self) -> dict[int, list[Any]]:
        """The actors of each replica that runs whole, in rank order, by the replica's number."""
        partial = {replica for (replica, _), gang in self._gangs.items() if gang.state is not State.RUNNING}
        actors: dict[int, list[Any]] = defaultdict(list)
        for (replica, _), gang in self._gangs.items():
            if replica not in partial:
                actors[replica] += gang.actors
        return dict(actors)

    @property
    def gangs(self) -> list[Gang]:
        return list(self._gangs.values())

    @property
    def shortage(self) -> str | None:
        """Says how many replicas run, if they are too few for a step."""
        running = len(self.replicas)
        return (
            f"{self.name} has {running} of {self._needed} replicas running"
            if running < self._needed
            else None
        )

    def follow(self, placement: Placement) -> None:
        """Matches the gangs to a newer plan, and ends those that it has removed or moved."""
        wanted: dict[tuple[int, int], Sequence[Worker]] = {}
        # An edit may have removed the component.
        for replica in placement[self.name].replicas if self.name in placement else ():
            together = [replica.workers] if self._recipe.torch_distributed else [[each] for each in replica]
            wanted |= {(replica.number, workers[0].rank): workers for workers in together}
        kept = {key: gang for key, gang in self._gangs.items() if key in wanted and gang.follow(wanted[key])}
        for key, gang in self._gangs.items():
            if key not in kept and gang.actors:
                logger.info("ending %s, which revision %d has moved or removed", gang, placement.revision)
                gang.end()
        self._gangs = {key: kept.get(key) or Gang(workers, self._recipe) for key, workers in wanted.items()}
        self._needed = self._replicas_needed(placement)
        self._spare_node_ids = placement._snapshot.spare_node_ids
        if self._recipe.warm:
            self._recipe.warm.recount()

    def replenish_warm_processes(self) -> None:
        if self._recipe.warm:
            running = (gang for gang in self._gangs.values() if gang.state is State.RUNNING)
            processes = (process for gang in running for process in gang.processes)
            self._recipe.warm.replenish(processes, self._spare_node_ids)

    def list_running_actors(self) -> None:
        """Updates the mapping that the driver sees."""
        self._running = {
            _identity(worker): (worker, actor)
            for gang in self._gangs.values()
            if gang.state is State.RUNNING
            for worker, actor in zip(gang.workers, gang.actors, strict=True)
        }

    def _replicas_needed(self, placement: Placement) -> int:
        if self._min_replicas is not None:
            return self._min_replicas
        if self.name not in placement:
            return 0
        spec, component = placement.spec, placement[self.name]
        declared = next(each for each in spec.components if each.name == self.name)
        # The plan is counted, since with `perHostOf` the spec does not say how many replicas there are.
        needed = len(component.replicas) if declared.per_host_of else spec.needed_replicas(declared)
        return min(needed, 1) if component.role in _ELASTIC_ROLES else needed


def _identity(worker: Worker) -> tuple[str, int, int]:
    return worker.component, worker.replica, worker.rank
