"""Keeps an actor for each worker, through losses, edits and evacuations.

There is no background thread. Actors start and end, and the user's functions run, only between the steps
of the driver's own loop. That is why an evacuation never interrupts a step.
"""

import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlplacement.api.published import Published
from rlplacement.client import diagnosis, ray_state, waiting
from rlplacement.client.actor_set import ActorSet
from rlplacement.client.component import require_hosts
from rlplacement.client.connection import read_names
from rlplacement.client.diagnosis import Fault
from rlplacement.client.errors import NotReady, PlacementError
from rlplacement.client.gang import Gang, Hook, Recipe, State
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import Snapshot
from rlplacement.client.warm_processes import WarmProcesses
from rlplacement.client.worker import Worker, displaced

logger = logging.getLogger("rlplacement")

_POLL_SECONDS = 0.1
_STEPS_TIMED = 10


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
        save_seconds: float = 30,
        max_restarts: int = 3,
    ) -> None:
        if not isinstance(placement, Placement):
            raise TypeError(f"the first argument is the placement from connect(), not {placement!r}")
        _require_at_least_zero(timeout=timeout, save_seconds=save_seconds, max_restarts=max_restarts)
        self._placement = placement
        self._published: Published | None = placement._snapshot.published
        self._timeout, self._save_seconds, self._max_restarts = timeout, save_seconds, max_restarts
        self._sets: dict[str, ActorSet] = {}
        self._step_seconds: deque[float] = deque(maxlen=_STEPS_TIMED)
        # A gang leaves this many seconds before a deadline.
        self._margin = save_seconds
        self._started_ids: set[str] = set()
        # Since the last finished step, this many steps have failed on each actor that was already ended.
        self._calls_to_ended: Counter[str] = Counter()
        self._awaits_every_start = True
        self._in_step = False

    @property
    def placement(self) -> Placement:
        """The latest plan that the supervisor has read."""
        return self._placement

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
        workers = self._placement[component]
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
        actors.follow(self._placement)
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
        logged = None
        for waited in waiting.attempts(self._timeout, _POLL_SECONDS):
            self._reconcile()
            problem = self._why_no_step()
            if problem is None:
                self._awaits_every_start = False
                return
            if problem.args != logged and waited >= waiting.QUIET_SECONDS:
                logger.warning("%s; waiting", problem)
                logged = problem.args
        assert problem is not None
        raise problem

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
        name, published = self._placement.name, self._published
        if published and not published.ready:
            return NotReady(name, published.reason, "; ".join(filter(None, [published.message, *shortages])))
        return NotReady(name, "WaitingForActors", "; ".join(shortages))

    def _reconcile(self) -> None:
        self._read_placement()
        for gang in self._gangs(State.STARTING, State.RUNNING, State.SAVING):
            gang.advance()
        leaving = self._gangs_that_must_leave()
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

    def _read_placement(self) -> None:
        published = ray_state.published(self._placement.name)
        if published != self._published and published and published.plan:
            self._placement = Placement(Snapshot(published))
            for actors in self._sets.values():
                actors.follow(self._placement)
        self._published = published

    def _gangs_that_must_leave(self) -> dict[Gang, None]:
        """Those in a group that is due to move, and those that could not fit in another step and a save."""
        moves, draining = self._placement._snapshot.moves, ray_state.draining_nodes()
        # Twice the step leaves room for one that is slower than those before.
        margin = 2 * max(self._step_seconds, default=0) + self._save_seconds
        # If the margin shrank during a notice, a gang that has left would be started again.
        self._margin = max(margin, self._margin) if moves or draining else margin
        soon = time.time() + self._margin
        groups = {move.workers[0].group_id for move in moves if move.due or move.deadline <= soon}
        nodes = {node_id for node_id, deadline in draining.items() if deadline <= soon}
        return dict.fromkeys(
            gang
            for gang in (self._gangs(*State) if groups or nodes else ())
            if any(worker.group_id in groups or worker.node_id in nodes for worker in gang.workers)
        )

    def _start_gangs(self, stopped: Sequence[Gang]) -> None:
        candidates = [gang for gang in stopped if gang.wants_to_start and self._operator_allows(gang)]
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

    def _operator_allows(self, gang: Gang) -> bool:
        """A sound group can be used while another is broken, but none while the groups are being changed."""
        published = self._published
        if not (published and published.plan) or (not published.ready and published.reason == "Reserving"):
            return False
        # Under RayDefault there are no groups, and the operator lists components.
        broken = {published.groups.get(key, key) for key in published.broken}
        return not any((worker.group_id or worker.component) in broken for worker in gang.workers)

    def _explain_by_a_loss(self, error: RayError) -> bool:
        """Fails the gang whose loss made the step fail. Returns false if no actor of ours is lost."""
        gang_of = {
            actor._actor_id.hex(): gang for gang in self._gangs(State.RUNNING) for actor in gang.actors
        }
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, RayActorError) and cause.actor_id in self._started_ids:
            actor_id = cause.actor_id
            if actor_id in gang_of:
                gang_of[actor_id].fail(cause)
                return True
        else:
            fault = diagnosis.fault_in(str(error))
            actor_id = diagnosis.raised_by(str(error), self._started_ids) if fault else None
            if actor_id is None or actor_id in gang_of:
                return self._fail_lost_gang(error, fault, gang_of.get(actor_id or ""))
        # A call from an earlier step may fail late, but only a handle that was kept fails step after step.
        self._calls_to_ended[actor_id] += 1
        if self._calls_to_ended[actor_id] > self._max_restarts + 1:
            raise PlacementError(
                "steps keep calling an actor that has ended: take the handles from the ActorSet in each step"
            ) from error
        return True

    def _fail_lost_gang(self, error: RayError, fault: Fault | None, raiser: Gang | None) -> bool:
        """`raiser` is the gang whose actor raised the `fault`. Returns false if no gang is lost."""
        # A process that has lost its GPU must restart whatever the cause, so nobody else is asked.
        if not (raiser and fault is Fault.DEVICE):
            gang_of = {actor: gang for gang in self._gangs(State.RUNNING) for actor in gang.actors}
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
