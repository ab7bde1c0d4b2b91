"""Keeps an actor for each worker, through losses, edits and evacuations.

There is no background thread. Actors start and end, and the user's functions run, only between the steps
of the driver's own loop. That is why an evacuation never interrupts a step.
"""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlplacement.client import diagnosis, ray_state, waiting
from rlplacement.client.actor_set import ActorSet
from rlplacement.client.component import require_hosts
from rlplacement.client.connection import read_names
from rlplacement.client.diagnosis import Fault
from rlplacement.client.errors import NotReady, PlacementError
from rlplacement.client.gang import Gang, Hook, Recipe, State
from rlplacement.client.placement import Placement
from rlplacement.client.tracker import DEFAULT_SAVE_SECONDS, STEPS_TIMED, PlacementTracker, seconds_to_stop
from rlplacement.client.warm_processes import WarmProcesses
from rlplacement.client.worker import Worker, displaced

_POLL_SECONDS = 0.1


class Supervisor:
    """Starts and ends actors as the placement changes. The end of a `with` block ends them all.

    A step waits up to `timeout` seconds for its actors. `save_seconds` is how long `save` may need.
    Actors that keep failing on the same hosts are restarted `max_restarts` times before a step gives up.
    """

    def __init__(
        self,
        placement: Placement,
        *,
        timeout: float | None = None,
        save_seconds: float = DEFAULT_SAVE_SECONDS,
        max_restarts: int = 3,
    ) -> None:
        if not isinstance(placement, Placement):
            raise TypeError(f"the first argument is the placement from connect(), not {placement!r}")
        _require_at_least_zero(timeout=timeout, save_seconds=save_seconds, max_restarts=max_restarts)
        self._tracker = PlacementTracker(placement)
        self._timeout, self._save_seconds, self._max_restarts = timeout, save_seconds, max_restarts
        self._sets: dict[str, ActorSet] = {}
        self._step_seconds: deque[float] = deque(maxlen=STEPS_TIMED)
        self._started_ids: set[str] = set()
        # Since the last finished step, this many steps have failed on each actor that was already ended.
        self._calls_to_ended: Counter[str] = Counter()
        self._awaits_every_start = True
        self._in_step = False

    @property
    def placement(self) -> Placement:
        """The latest plan that the supervisor has read."""
        return self._tracker.placement

    def keep(
        self,
        component: str,
        start: Callable[[Worker], Any],
        *,
        torch_distributed: bool = False,
        save: Hook | None = None,
        restore: Hook | None = None,
        min_replicas: int | None = None,
        preload: Iterable[str] | None = None,
    ) -> ActorSet:
        """From the next step on, keeps the actor that `start(worker)` returns for each of the workers.

        With `torch_distributed`, each replica is a process group, which starts and ends as a whole.
        `restore` is called after each start, and `save` before an evacuation. They get the actors that
        start and end together, and may return object references to be waited for.

        With `preload`, a process that has imported those modules waits for each actor's next start, on its
        host and on every spare. The process group's variables are then set only after the constructor.
        """
        workers = self.placement[component]
        if component in self._sets:
            raise ValueError(f"{component} is already kept")
        _require_at_least_zero(min_replicas=min_replicas)
        warm = None if preload is None else WarmProcesses(read_names("preload", preload))
        if torch_distributed:
            require_hosts(workers)

        def start_and_record(worker: Worker) -> Any:
            if not isinstance(actor := start(worker), ActorHandle):
                raise TypeError(f"start must return the handle of an actor for {worker}, not {actor!r}")
            self._started_ids.add(actor._actor_id.hex())
            return actor

        recipe = Recipe(start_and_record, torch_distributed, save, restore, warm)
        actors = ActorSet(component, recipe, min_replicas)
        actors.follow(self.placement)
        self._sets[component] = actors
        self._awaits_every_start = True
        return actors

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Runs the block once every component has enough actors. If an actor is lost, the block ends early.

        An actor whose GPU or process group has raised an error counts as lost. Any other error is raised.
        """
        if self._in_step:
            raise PlacementError("a step cannot begin inside another")
        self._wait_for_actors()
        began, self._in_step = time.monotonic(), True
        try:
            yield
        except RayError as error:
            if not self._explain_by_a_loss(error):
                raise
        else:
            self._step_seconds.append(time.monotonic() - began)
            self._calls_to_ended.clear()
            for gang in self._gangs(State.RUNNING):
                gang.count_finished_step()
            # This waits for a finished step, so that it never takes the CPUs from a start.
            for actors in self._sets.values():
                actors.replenish_warm_processes()
        finally:
            self._in_step = False

    def close(self) -> None:
        """Ends every actor, without saving. The placement's groups stay."""
        for actors in self._sets.values():
            for gang in actors.gangs:
                gang.end()
            actors.list_running_actors()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gangs(self, *states: State) -> list[Gang]:
        return [gang for actors in self._sets.values() for gang in actors.gangs if gang.state in states]

    def _wait_for_actors(self) -> None:
        ray_state.require_ray()
        waiting.wait_for(self._prepare_step, self._timeout, _POLL_SECONDS)
        self._awaits_every_start = False

    def _prepare_step(self) -> NotReady | None:
        self._reconcile()
        return self._why_no_step()

    def _why_no_step(self) -> NotReady | None:
        """Raises if a component is short of replicas because its actors keep failing."""
        shortages = []
        for actors in self._sets.values():
            if shortage := actors.shortage:
                shortages.append(shortage)
                for gang in actors.gangs:
                    if gang.state is State.STOPPED and gang.failures > self._max_restarts:
                        message = f"{gang} has failed {gang.failures} times in a row: {gang.last_error}"
                        raise PlacementError(message) from gang.last_error
        first_tries = self._awaits_every_start and [g for g in self._gangs(State.STARTING) if not g.failures]
        if first_tries and not shortages:
            shortages.append("the first actors are starting")
        if not shortages:
            return None
        name, published = self.placement.name, self._tracker.published
        if published and not published.ready:
            return NotReady(name, published.reason, "; ".join(filter(None, [published.message, *shortages])))
        return NotReady(name, "WaitingForActors", "; ".join(shortages))

    def _reconcile(self) -> None:
        if self._tracker.refresh():
            for actors in self._sets.values():
                actors.follow(self.placement)
        for gang in self._gangs(State.STARTING, State.RUNNING, State.SAVING):
            gang.advance()
        departures = self._tracker.departures(seconds_to_stop(self._step_seconds, self._save_seconds))
        gangs = self._gangs(*State) if departures.group_ids or departures.node_ids else []
        leaving = dict.fromkeys(gang for gang in gangs if any(map(departures.include, gang.workers)))
        for gang in leaving:
            if gang.state is State.RUNNING:
                gang.save()
            elif gang.state is State.STARTING:
                gang.end()
        # One gang's save may call the actors of another, such as a trainer's buffer.
        if not self._gangs(State.SAVING):
            for gang in self._gangs(State.SAVED):
                gang.end()
        self._start_gangs([gang for gang in self._gangs(State.STOPPED) if gang not in leaving])
        for actors in self._sets.values():
            actors.list_running_actors()

    def _start_gangs(self, stopped: Sequence[Gang]) -> None:
        candidates = [
            gang for gang in stopped if gang.wants_to_start and self._tracker.may_start(gang.workers)
        ]
        starting = self._gangs(State.STARTING)
        workers = [worker for gang in (*candidates, *starting) for worker in gang.workers]
        missing = displaced(workers) if workers else {}
        for gang in starting:
            # An actor that waits for a lost bundle reports no error, and would start with an old address.
            if any(worker in missing for worker in gang.workers):
                gang.end()
        for gang in candidates:
            if not any(worker in missing for worker in gang.workers):
                gang.start()

    def _explain_by_a_loss(self, error: RayError) -> bool:
        """Fails the gang whose loss made the step fail. Returns false if no actor of ours is lost."""
        gang_of = {actor: gang for gang in self._gangs(State.RUNNING) for actor in gang.actors}
        running = {actor._actor_id.hex(): actor for actor in gang_of}
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, RayActorError) and cause.actor_id in self._started_ids:
            actor_id = cause.actor_id
            if actor_id in running:
                gang_of[running[actor_id]].fail(cause)
                return True
        else:
            fault = diagnosis.fault_in(str(error))
            actor_id = diagnosis.raised_by(str(error), self._started_ids) if fault else None
            if actor_id is None or actor_id in running:
                return _fail_lost_gang(
                    gang_of, error, fault, gang_of[running[actor_id]] if actor_id else None
                )
        # A call from an earlier step may fail late, but only a handle that was kept fails step after step.
        self._calls_to_ended[actor_id] += 1
        if self._calls_to_ended[actor_id] > self._max_restarts + 1:
            raise PlacementError(
                "steps keep calling an actor that has ended: take the handles from the ActorSet in each step"
            ) from error
        return True


def _fail_lost_gang(
    gang_of: dict[Any, Gang], error: RayError, fault: Fault | None, raiser: Gang | None
) -> bool:
    """`raiser` is the gang whose actor raised the `fault`. Returns false if no gang is lost."""
    # A process that has lost its GPU must restart whatever the cause, so nobody else is asked.
    if not (raiser and fault is Fault.DEVICE):
        death, busy = diagnosis.call_roll(list(gang_of))
        if death:
            gang_of[death[0]].fail(death[1])
            return True
        has_stuck_peers = raiser and len(raiser.actors) > 1 and raiser in map(gang_of.get, busy)
        if not raiser or (fault is Fault.GPU_MEMORY and not has_stuck_peers):
            return False
    raiser.fail_with_gpu_error(error)
    return True


def _require_at_least_zero(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be at least 0, not {value}")
