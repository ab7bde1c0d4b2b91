"""Actors that start and end together: a torch process group, or else a single actor.

Nothing here waits. Starting and saving are generators that yield the references which they need next, so
that the driver can train on while an engine loads its model.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import ray
from ray.exceptions import RayError

from rlplacement.client import child_processes, probes, ray_state, waiting
from rlplacement.client.component import with_runtime_env
from rlplacement.client.errors import StalePlacement
from rlplacement.client.process_group import process_group_variables, with_local_rank_hook
from rlplacement.client.warm_processes import Process, WarmProcesses, describe, set_variables
from rlplacement.client.worker import Worker, scheduling_target

logger = logging.getLogger("rlplacement")

# A gang that has run for this long has got over its last GPU error.
_STABLE_SECONDS = 600

# It gets a gang's actors in rank order, and may return object references to be waited for.
Hook = Callable[[list[Any]], object]


@dataclass(frozen=True)
class Recipe:
    """How the user starts, saves and restores the actors of one component."""

    start: Callable[[Worker], Any]
    torch_distributed: bool
    save: Hook | None
    restore: Hook | None
    # This is set if the user has asked for `preload`.
    warm: WarmProcesses | None


class State(Enum):
    STOPPED = auto()
    STARTING = auto()
    RUNNING = auto()
    SAVING = auto()
    SAVED = auto()


class Gang:
    def __init__(self, workers: Sequence[Worker], recipe: Recipe) -> None:
        self.workers = workers
        self.actors: list[Any] = []
        # These are known only with warm processes, and stay after the actors have ended.
        self.processes: list[Process] = []
        self.state = State.STOPPED
        # These count and describe the failures since the gang last took part in a finished step.
        self.failures = 0
        self.last_error: Exception | None = None
        # The time of the latest start, and the steps that have finished since.
        self._started_at, self._steps = 0.0, 0
        # The GPU errors in a row, and the steps that had finished before the last.
        self._gpu_errors = self._steps_before_gpu_error = 0
        self._recipe = recipe
        self._retry_at = 0.0
        self._stages: Iterator[list[Any]] = iter(())
        self._awaited: list[Any] = []

    def __str__(self) -> str:
        first = self.workers[0]
        return str(first) if len(self.workers) == 1 else f"{first.component} replica {first.replica}"

    @property
    def wants_to_start(self) -> bool:
        return self.state is State.STOPPED and time.monotonic() >= self._retry_at

    def follow(self, workers: Sequence[Worker]) -> bool:
        """Takes its workers from a newer plan. Returns false if that plan has put them elsewhere."""
        if list(map(scheduling_target, workers)) != list(map(scheduling_target, self.workers)):
            return False
        if any(
            now.node and now.node_id != was.node_id for was, now in zip(self.workers, workers, strict=True)
        ):
            return False
        # A host that the operator does not list may only be unknown to it. If it is dead, Ray will say so.
        if all(now.node or not was.node for was, now in zip(self.workers, workers, strict=True)):
            self.workers = workers
        return True

    def start(self) -> None:
        logger.info("starting %s", self)
        self.state, self._stages = State.STARTING, self._start_in_stages()
        self.advance()

    def save(self) -> None:
        logger.warning("saving and ending %s, which is about to move", self)
        self.state, self._stages = State.SAVING, self._save_in_stages()
        self.advance()

    def advance(self) -> None:
        """Notices a dead actor, and takes a start or a save as far as it goes without waiting."""
        if self.state is State.RUNNING and not all(map(ray_state.is_alive, self.actors)):
            self.fail(ray.exceptions.RayActorError(error_msg="an actor has died"))
        try:
            while self.state in (State.STARTING, State.SAVING) and self._has_all_results():
                self._awaited = next(self._stages, [])
        except (RayError, StalePlacement) as error:
            if self.state is State.SAVING:
                # The group moves whatever we do, and raising would end the rest of the job too.
                logger.error("%s could not be saved: %s", self, error)
                self.state = State.SAVED
            else:
                self.fail(error)
        except BaseException:
            # The error has ended the generator, so this start or save could never finish.
            self.end()
            raise

    def fail(self, error: Exception) -> None:
        logger.warning("%s has failed, and will be started again: %s", self, error)
        self.end()
        self._retry_at = time.monotonic() + waiting.backoff_seconds(self.failures)
        self.failures += 1
        self.last_error = error

    def fail_with_gpu_error(self, error: Exception) -> None:
        """Counts the error as one of a row even if steps have finished since the last.

        A restart goes back to a checkpoint, so the steps before a faulty one finish every time. The error
        has recurred if it comes soon after the restart, or after as many steps as before.
        """
        is_soon = time.monotonic() - self._started_at < _STABLE_SECONDS
        if not (is_soon or self._steps == self._steps_before_gpu_error):
            self._gpu_errors = 0
        self.failures = max(self.failures, self._gpu_errors)
        self._gpu_errors, self._steps_before_gpu_error = self._gpu_errors + 1, self._steps
        self.fail(error)

    def count_finished_step(self) -> None:
        self.failures = 0
        self._steps += 1

    def end(self) -> None:
        # The survivors of a process group may be stuck in a collective, where only a kill reaches them.
        for actor in self.actors:
            ray.kill(actor)
        self.state, self.actors, self._awaited = State.STOPPED, [], []

    def _has_all_results(self) -> bool:
        """Raises the first error among the results, since the other ranks may then never answer."""
        if self._awaited:
            done, self._awaited = ray.wait(self._awaited, num_returns=len(self._awaited), timeout=0)
            ray.get(done)
        return not self._awaited

    def _start_in_stages(self) -> Iterator[list[Any]]:
        # Calls to a dead node fail before Ray lists it as dead. So after a failure every node must answer
        # a probe, or the gang would start on the same hosts, only to be started again elsewhere.
        nodes = [worker.node_id for worker in self.workers if worker.node_id] if self.failures else []
        warm, master = self._recipe.warm, str(self.workers[0].node_id)
        needs_port = self._recipe.torch_distributed and not warm
        ports = probes.start_free_ports(dict.fromkeys([*nodes, master] if needs_port else nodes, 1))
        if ports:
            yield list(ports.values())
        if warm:
            yield from self._start_in_warm_processes(warm)
        else:
            variables = process_group_variables(self.workers, ray.get(ports[master])[0]) if needs_port else {}
            actors = [self._start_actor(each, variables.get(each, {})) for each in self.workers]
            yield [actor.__ray_ready__.remote() for actor in actors]
        yield self._call(self._recipe.restore)
        self.state, self._started_at, self._steps = State.RUNNING, time.monotonic(), 0
        if warm:
            warm.recount()

    def _start_in_warm_processes(self, warm: WarmProcesses) -> Iterator[list[Any]]:
        """A warm process is older than its rank and address, so it gets those once its actor has started."""
        processes = [describe(self._start_actor(warm.with_imports(each), {})) for each in self.workers]
        yield processes
        self.processes = ray.get(processes)
        warm.record_use(self.processes)
        if self._recipe.torch_distributed:
            yield [ports := probes.start_free_port_in(self.actors[0])]
            variables = process_group_variables(self.workers, ray.get(ports)[0])
            yield list(map(set_variables, self.actors, variables.values()))

    def _start_actor(self, worker: Worker, variables: Mapping[str, str]) -> Any:
        if variables:
            worker = with_runtime_env(worker, {"env_vars": variables})
        if self._recipe.torch_distributed:
            worker = with_local_rank_hook(worker)
        with child_processes.ended_with_their_actors():
            # If Ray restarted an actor itself, that actor would have an old address and no restored state.
            self.actors.append(self._recipe.start(replace(worker, _options={"max_restarts": 0})))
        return self.actors[-1]

    def _save_in_stages(self) -> Iterator[list[Any]]:
        yield self._call(self._recipe.save)
        self.state = State.SAVED

    def _call(self, hook: Hook | None) -> list[Any]:
        return list(set(references_in(hook(list(self.actors))))) if hook else []


def references_in(result: object) -> Iterator[Any]:
    """Finds the object references in what a hook returns. A save that is not waited for would be killed."""
    if isinstance(result, ray.ObjectRef):
        yield result
    elif isinstance(result, Mapping):
        yield from references_in(result.values())
    elif isinstance(result, list | tuple | deque | Set | ValuesView | Iterator):
        for each in result:
            yield from references_in(each)
