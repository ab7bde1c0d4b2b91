"""Starts the command, watches it, ends it, and decides whether to start it again."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType

import ray

from rlplacement.api.progress import Progress, State
from rlplacement.client import ray_state, waiting
from rlplacement.client.errors import NotReady, PlacementError
from rlplacement.client.launcher_link import LINK_VARIABLE, PLACEMENT_VARIABLE
from rlplacement.client.placement import Placement
from rlplacement.client.reporting import publish_progress
from rlplacement.client.snapshot import Snapshot
from rlplacement.launcher.cluster import Cluster
from rlplacement.launcher.command import Command, command_environment
from rlplacement.launcher.gcs import Gcs
from rlplacement.launcher.listener import Listener
from rlplacement.launcher.raylet_probes import SILENCE_SECONDS, RayletProbes
from rlplacement.launcher.record import Incident, JobRecord

logger = logging.getLogger("rlplacement")

EXIT_REFUSED = 2
# These three are as in `timeout` and in a shell.
EXIT_STALLED = 124
EXIT_CANNOT_EXECUTE = 126
EXIT_NOT_FOUND = 127

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 1
# When a pod is killed, its workers may die this long before its raylet.
_SETTLE_SECONDS = 0.5
# A job that has saved in order to stop gets this long to exit.
_EXIT_SECONDS = 15
_COMPUTING_CHECK_SECONDS = 60
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class _Exit(Exception):
    def __init__(self, code: int, message: str = "") -> None:
        self.code, self.message = code, message


def run(command: Sequence[str], placement: str | None, stall_seconds: float | None, max_restarts: int) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rlplacement: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Ray prints its news of the cluster there, and standard output belongs to the command.
    sys.stdout = sys.stderr
    # Ray changes the environment as it connects.
    inherited = dict(os.environ)
    try:
        _require_runnable(command)
        try:
            ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise PlacementError(f"`run` must be started inside a Ray cluster: {error}") from None
        inherited.setdefault("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        record = JobRecord(time.time(), stall_seconds)
        _Launcher(command, inherited, record, max_restarts).run(placement)
    except PlacementError as error:
        logger.error("%s", error)
        return EXIT_REFUSED
    except _Exit as end:
        if end.message:
            logger.error("%s", end.message)
        return end.code
    return 0


def _require_runnable(command: Sequence[str]) -> None:
    """A mistyped command is reported now, and not after the wait for the placement."""
    if not shutil.which(command[0]):
        if os.sep in command[0] and os.access(command[0], os.F_OK):
            raise _Exit(EXIT_CANNOT_EXECUTE, f"{command[0]} is not executable")
        raise _Exit(EXIT_NOT_FOUND, f"{command[0]}: command not found")
    if (Path(command[0]).name, *command[1:3]) == ("ray", "job", "submit"):
        raise PlacementError("`run` cannot watch a job that is submitted: submit `rlplacement run` itself")


class _Launcher:
    _cluster: Cluster

    def __init__(
        self, arguments: Sequence[str], inherited: Mapping[str, str], record: JobRecord, max_restarts: int
    ) -> None:
        self._arguments, self._inherited = arguments, inherited
        self._record, self._max_restarts = record, max_restarts
        # Probes and messages are timed on a thread of their own, since a call to Ray can block this one.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._gcs, self._probes = Gcs(), RayletProbes(self._loop)
        self._command: Command | None = None
        self._ending_signal: int | None = None
        self._reported: Progress | None = None
        self._reported_at = self._sampled_at = 0.0

    def run(self, name: str | None) -> None:
        """Returns if the command has succeeded, and otherwise raises `_Exit`."""
        for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            # A signal that is ignored, as under nohup, stays so for the command too.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._forward_signal)
        placement: Placement = waiting.wait_for(lambda: self._find_plan(name), None)
        self._cluster = Cluster(placement, self._gcs, self._probes)
        state: State = "Failed"
        try:
            self._wait_to_start(pause=0)
            while incident := self._run_once():
                failures = self._record.failures
                self._wait_to_start(waiting.backoff_seconds(failures - 1) if incident.spends_a_restart else 0)
                logger.info("starting the command again")
            state = "Finished"
        finally:
            self._record.close_interruption(time.time())
            self._report(state)

    def _forward_signal(self, number: int, _: FrameType | None) -> None:
        if number in _ENDING_SIGNALS:
            self._ending_signal = number
        if self._command:
            # A shell script passes no signal on, so those that end a job go to all of it, as from a terminal.
            self._command.send_signal(number, to_group=number in _ENDING_SIGNALS)

    def _exit_if_signalled(self) -> None:
        if self._ending_signal:
            raise _Exit(128 + self._ending_signal)

    def _find_plan(self, name: str | None) -> Placement | NotReady:
        """The plan need not be Ready, since the launcher may have to help with its repair."""
        self._exit_if_signalled()
        names = [name] if name else ray_state.published_names()
        if len(names) > 1:
            raise PlacementError(f"this Ray cluster has {len(names)} placements: choose one with --placement")
        published = ray_state.published(names[0]) if names else None
        found = Snapshot(published) if published and published.plan else waiting.find_ready(name)
        return Placement(found) if isinstance(found, Snapshot) else found

    def _wait_to_start(self, pause: float) -> None:
        began = time.time()

        def prepare() -> NotReady | None:
            self._exit_if_signalled()
            self._report("Waiting")
            problem = self._cluster.prepare_start(self._record.seconds_to_stop, answered_since=began - 2)
            if not problem and time.time() < began + pause:
                return NotReady(self._cluster.placement.name, "BackOff", f"the next start is after {pause} s")
            return problem

        waiting.wait_for(prepare, None, _POLL_SECONDS)

    def _start(self, listener: Listener) -> Command:
        own = {LINK_VARIABLE: listener.link, PLACEMENT_VARIABLE: self._cluster.placement.name}
        environment = command_environment(self._inherited, own, listener.token)
        self._record.start(time.time())
        try:
            self._command = Command(
                self._arguments, environment, listener, self._gcs, self._probes, self._cluster.node_ids
            )
        except OSError as error:
            raise _Exit(EXIT_CANNOT_EXECUTE, f"{self._arguments[0]}: {error.strerror}") from None
        # A signal may have come while there was no command to pass it to.
        if self._ending_signal:
            self._command.send_signal(self._ending_signal, to_group=True)
        return self._command

    def _run_once(self) -> Incident | None:
        """Returns why the command must be started again, or None if it has succeeded."""
        cluster, record = self._cluster, self._record
        listener = Listener(self._loop, ray.util.get_node_ip_address())
        command = self._start(listener)
        has_succeeded = False
        try:
            incident = self._watch(command, listener)
            if incident is None:
                has_succeeded = True
                return None
            logger.warning("%s; ending the command", incident.description)
            if incident.cause == "Stalled":
                self._report("Stalled")
                command.log_stacks(cluster.host_names)
        finally:
            if has_succeeded:
                command.release()
            else:
                command.end()
            self._command = None
            self._read_messages(listener)
            listener.close()
        record.interrupt(time.time(), incident)
        if reason := record.reason_to_give_up(self._max_restarts):
            code = EXIT_STALLED if incident.cause == "Stalled" else command.wait(0)
            raise _Exit(code or 1, f"giving up: {reason}")
        return incident

    def _watch(self, command: Command, listener: Listener) -> Incident | None:
        cluster, attempt = self._cluster, self._record.attempt
        # The first is why the job was asked to stop. The second is a loss that the framework was to get over,
        # and is to blame for a failure until the job has finished a step after the repair.
        asked: Incident | None = None
        excuse: Incident | None = None
        pause, repaired_at = 0.0, 0.0
        while (code := command.wait(pause)) is None:
            began = time.time()
            self._read_messages(listener)
            self._exit_if_refused()
            cluster.refresh()
            if loss := cluster.loss(command, attempt.restarted_by_framework, has_failed=False):
                return _first_cause(asked, loss)
            if cluster.awaited_repair:
                excuse, repaired_at, attempt.active_at = cluster.awaited_repair, began, time.time()
            elif (attempt.step_at or 0) > repaired_at:
                excuse = None
            asked = self._ask_to_stop(command, listener, asked)
            if asked and self._is_done_with_stop():
                return asked
            if stall := self._stall(command, listener):
                return excuse or stall
            self._report("Stopping" if asked else "Starting" if attempt.step is None else "Training")
            # A large cluster takes long to list, and is looked at less often.
            pause = min(max(_POLL_SECONDS, 10 * (time.time() - began)), 2)
        listener.catch_up()
        self._read_messages(listener)
        self._exit_if_refused()
        if self._ending_signal:
            raise _Exit(code)
        if attempt.is_stopping:
            return asked or Incident("Evacuated", "the job has stopped for a move that was called off")
        # A script that pipes into `tee` exits with 0 even if the program has died of a loss.
        if loss := self._loss_behind_exit(command, has_failed=code != 0):
            return _first_cause(asked, loss)
        if code == 0:
            return None
        return excuse or cluster.awaited_repair or Incident("Crashed", f"the command exited with {code}")

    def _read_messages(self, listener: Listener) -> None:
        for received in listener.messages():
            self._record.receive(*received)

    def _exit_if_refused(self) -> None:
        if (refusal := self._record.attempt.refusal) is not None:
            raise _Exit(EXIT_REFUSED, refusal)

    def _ask_to_stop(self, command: Command, listener: Listener, asked: Incident | None) -> Incident | None:
        """A request is withdrawn with its reason, unless the job has heard it already."""
        attempt = self._record.attempt
        if asked and attempt.is_stopping:
            return asked
        reason = self._cluster.reason_to_stop(
            command, attempt.restarted_by_framework, self._record.seconds_to_stop
        )
        if reason and not asked:
            listener.ask_to_stop(True)
            logger.info("%s; asking the job to save and stop", reason.description)
        elif asked and not reason:
            listener.ask_to_stop(False)
            logger.info("the job need not stop after all")
        return reason and (asked or reason)

    def _is_done_with_stop(self) -> bool:
        """Whether nothing is gained by waiting for the job to exit."""
        attempt = self._record.attempt
        saved_at = None if attempt.is_in("save") else attempt.saved_to_stop_at
        return (
            (attempt.is_in("start") and attempt.step is None)
            or (saved_at is not None and time.time() > saved_at + _EXIT_SECONDS)
            or self._cluster.is_past_deadline()
        )

    def _stall(self, command: Command, listener: Listener) -> Incident | None:
        now = time.time()
        if not (stall := self._record.stall(now)) or self._ending_signal:
            return None
        # A node that has gone silent is the likelier cause, and the probes will soon tell.
        if any(raylet.is_in_doubt for raylet in self._probes.raylets.values()):
            return None
        if stall.unless_computing:
            if now < self._sampled_at + _COMPUTING_CHECK_SECONDS:
                return None
            self._sampled_at = now
            if not self._record.is_idle(is_computing=command.is_computing()):
                return None
        # A step may have ended while the launcher itself was paused, or waited for Ray.
        listener.catch_up()
        self._read_messages(listener)
        if not self._record.stall(now):
            return None
        return Incident("Stalled", f"the job has made no progress for {stall.seconds:.0f} s")

    def _loss_behind_exit(self, command: Command, *, has_failed: bool) -> Incident | None:
        """A job often fails of a loss before Ray knows of that, so each node must answer or be found lost."""
        since = time.time() + _SETTLE_SECONDS
        actors = command.actors_on(self._probes.raylets)
        node_ids = self._cluster.node_ids | {actor.node_id.hex() for actor in actors}
        # A loss that the job was left to run on through is not held against it now that it has finished.
        self_healing = self._record.attempt.restarted_by_framework if self._cluster.awaited_repair else {}
        for _ in waiting.attempts(2 * SILENCE_SECONDS, _POLL_SECONDS):
            all_answer = time.time() > since and not self._cluster.silent_since(since, node_ids)
            self._cluster.refresh()
            if loss := self._cluster.loss(command, self_healing, has_failed=has_failed):
                return loss
            if all_answer:
                break
        # A pod that is being deleted may lose its workers while its raylet still runs.
        reason = self._cluster.reason_to_stop(command, (), self._record.seconds_to_stop)
        return reason if has_failed and reason and reason.cause == "PodLost" else None

    def _report(self, state: State) -> None:
        is_new_state = not self._reported or self._reported.state != state
        if is_new_state or time.monotonic() >= self._reported_at + _REPORT_SECONDS:
            if (progress := self._record.progress(state)) != self._reported:
                publish_progress(self._cluster.placement.name, progress)
            self._reported, self._reported_at = progress, time.monotonic()


def _first_cause(asked: Incident | None, loss: Incident) -> Incident:
    """A move that ran out of time ends as a loss. The loss of some other node is an incident of its own."""
    is_the_move = asked and asked.cause != "PodLost" and set(loss.nodes) <= set(asked.nodes)
    return asked._replace(description=loss.description) if asked and is_the_move else loss
