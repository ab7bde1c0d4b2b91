"""Lets clusters that compete for the same nodes choose one after the other.

Given the same free nodes, they all choose the best ones. Only one would win each round, and the rest would
plan again, which takes quadratic time.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

# After this long the next turn begins all the same, so that a slow plan holds up nobody.
_LONGEST_TURN_SECONDS = 2


class Turns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._namespace_locks = WeakValueDictionary[str, asyncio.Lock]()

    @contextlib.asynccontextmanager
    async def take(self, namespace: str) -> AsyncIterator[None]:
        """Only one cluster of each namespace stands in line, so that one with many starves no other."""
        async with self._namespace_locks.setdefault(namespace, asyncio.Lock()):
            await self._lock.acquire()
        has_turn = True

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._lock.release()

        timer = asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, end_turn)
        try:
            yield
        finally:
            timer.cancel()
            end_turn()
