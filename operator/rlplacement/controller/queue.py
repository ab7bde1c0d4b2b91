"""The work queue behind each of the leader's loops."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from rlplacement.controller import metrics
from rlplacement.runtime.kube import KubeError

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)

_MAX_BACKOFF_SECONDS = 15


class WorkQueue(Generic[Key]):
    """Calls `reconcile` for each key that is added: never twice at once for one key, and again if it fails.

    `reconcile` returns the seconds after which it wants to run again, or None to wait until its key is
    added. Each key has a task of its own, so a slow key holds up no other.
    """

    def __init__(
        self, reconcile: Callable[[Key], Awaitable[float | None]], *, debounce: float = 0.05
    ) -> None:
        self._reconcile, self._debounce = reconcile, debounce
        self._added: dict[Key, asyncio.Event] = {}
        self._running_since: dict[Key, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def add(self, key: Key) -> None:
        if self._closed:
            return
        if key not in self._added:
            self._added[key] = asyncio.Event()
            task = asyncio.create_task(self._serve(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._added[key].set()

    def longest_running_seconds(self) -> float:
        return time.monotonic() - min(self._running_since.values(), default=time.monotonic())

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, key: Key) -> None:
        added, failures = self._added[key], 0
        while True:
            await asyncio.sleep(self._debounce)
            added.clear()
            try:
                delay = await self._timed_reconcile(key)
            except Exception as error:
                log_failure(key, error)
                failures += 1
                await asyncio.sleep(backoff_seconds(failures, 0.2, _MAX_BACKOFF_SECONDS))
                continue
            failures = 0
            if delay is None and not added.is_set():
                del self._added[key]
                return
            with contextlib.suppress(TimeoutError):
                # On Python 3.11, `wait_for` would lose a cancellation that comes just as the key is added.
                async with asyncio.timeout(delay):
                    await added.wait()

    async def _timed_reconcile(self, key: Key) -> float | None:
        self._running_since[key] = time.monotonic()
        try:
            return await self._reconcile(key)
        finally:
            del self._running_since[key]


class Tasks(WorkQueue[Key]):
    """Runs slow work beside the passes of a loop, one piece at a time under each name."""

    def __init__(self) -> None:
        super().__init__(self._run, debounce=0)
        self._work: dict[Key, tuple[Callable[[], Awaitable[None]], Callable[[], None]]] = {}

    def __contains__(self, name: Key) -> bool:
        return name in self._work

    def start(self, name: Key, work: Callable[[], Awaitable[None]], *, then: Callable[[], None]) -> None:
        """Does nothing if the name is taken. `then` is called once the work has ended, even in failure."""
        if name not in self._work:
            self._work[name] = work, then
            self.add(name)

    async def _run(self, name: Key) -> None:
        if name in self._work:
            try:
                await self._work[name][0]()
            finally:
                self._work.pop(name)[1]()


def backoff_seconds(failures: int, first: float, longest: float) -> float:
    """The pause after this many failures in a row, which doubles with each."""
    return float(min(first * 2 ** min(failures - 1, 20), longest))


def log_failure(key: object, error: Exception) -> None:
    if isinstance(error, KubeError) and error.status == 409:
        log.debug("an object changed under us: %s", error, extra={"key": key})
        return
    metrics.ERRORS.inc()
    # Only a bug needs its traceback.
    log.error("will try again: %s", error, extra={"key": key}, exc_info=not isinstance(error, KubeError))
