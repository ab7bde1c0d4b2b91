"""Runs a function for each key that is woken: never twice at once, and again when it asks or fails."""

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
    """`look` returns the seconds until it wants to run again, or None to wait until it is woken."""

    def __init__(self, look: Callable[[Key], Awaitable[float | None]], *, debounce: float = 0.05) -> None:
        self._look, self._debounce = look, debounce
        self._woken: dict[Key, asyncio.Event] = {}
        self._busy_since: dict[Key, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def wake(self, key: Key) -> None:
        if key not in self._woken:
            self._woken[key] = asyncio.Event()
            task = asyncio.create_task(self._serve(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._woken[key].set()

    def longest_look_seconds(self) -> float:
        return time.monotonic() - min(self._busy_since.values(), default=time.monotonic())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, key: Key) -> None:
        woken, failures = self._woken[key], 0
        while True:
            await asyncio.sleep(self._debounce)
            woken.clear()
            try:
                delay = await self._timed_look(key)
            except Exception as error:
                _log_failure(key, error)
                failures += 1
                await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), _MAX_BACKOFF_SECONDS))
                continue
            failures = 0
            if delay is None and not woken.is_set():
                del self._woken[key]
                return
            with contextlib.suppress(TimeoutError):
                # Not `wait_for`, which on Python 3.11 loses a cancellation that comes with a wake-up.
                async with asyncio.timeout(delay):
                    await woken.wait()

    async def _timed_look(self, key: Key) -> float | None:
        self._busy_since[key] = time.monotonic()
        try:
            return await self._look(key)
        finally:
            del self._busy_since[key]


def _log_failure(key: object, error: Exception) -> None:
    if isinstance(error, KubeError) and error.status == 409:
        log.debug("an object changed under us: %s", error, extra={"key": key})
        return
    metrics.ERRORS.inc()
    # Only a bug needs its traceback.
    log.error("will try again: %s", error, extra={"key": key}, exc_info=not isinstance(error, KubeError))
