"""The launcher's end of `client.launcher_link`. It runs on the launcher's background event loop."""

import asyncio
import contextlib
import json
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from rlplacement.client.launcher_link import GO_ON, STOP

_TOKEN_TIMEOUT_SECONDS = 30
_BACKLOG = 4096


class Listener:
    """Serves one start of the command. A process that is left from an earlier one has the wrong token."""

    def __init__(self, loop: asyncio.AbstractEventLoop, host: str) -> None:
        self.token = secrets.token_hex(16)
        self._loop = loop
        self._wish = GO_ON
        self._writers: set[asyncio.StreamWriter] = set()
        self._received: deque[tuple[float, object, Any]] = deque()
        starting = asyncio.start_server(self._serve, host, 0, backlog=_BACKLOG)
        self._server = asyncio.run_coroutine_threadsafe(starting, loop).result()
        self.link = f"{host} {self._server.sockets[0].getsockname()[1]} {self.token}"

    def messages(self) -> Iterator[tuple[float, object, Any]]:
        """Takes what has arrived: the time, the sender and the message."""
        return (self._received.popleft() for _ in range(len(self._received)))

    def catch_up(self) -> None:
        """Waits for what a process sent just before it exited, which may still be in the socket."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), self._loop).result()

    def ask_to_stop(self, stop: bool) -> None:
        self._loop.call_soon_threadsafe(self._send_wish, STOP if stop else GO_ON)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def _send_wish(self, wish: bytes) -> None:
        self._wish = wish
        for writer in self._writers:
            writer.write(wish)

    def _close(self) -> None:
        self._server.close()
        for writer in self._writers:
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            token = await asyncio.wait_for(reader.readline(), _TOKEN_TIMEOUT_SECONDS)
            if not secrets.compare_digest(token.strip(), self.token.encode()):
                return
            self._writers.add(writer)
            try:
                writer.write(self._wish)
                async for line in reader:
                    self._received.append((time.time(), writer, json.loads(line)))
            finally:
                self._writers.remove(writer)
                self._received.append((time.time(), writer, ["closed"]))
