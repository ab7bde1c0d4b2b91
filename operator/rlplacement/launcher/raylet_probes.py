"""Finds a dead node in a quarter of the time that Ray and Kubernetes take.

A probe opens a connection to the node's raylet and begins HTTP/2, which the raylet's gRPC threads answer.
That needs no worker process and nothing from the raylet's main loop, so a loaded node answers. A frozen one
does not, though its kernel accepts the connection. Probes overlap, so a slow answer counts too.
"""

import asyncio
import contextlib
import errno
import time
from collections.abc import Mapping
from dataclasses import dataclass

SILENCE_SECONDS = 15

_PERIOD_SECONDS = 1
_PROBES_PER_SECOND = 500
_REFUSALS = 2
# The preface of an HTTP/2 client, and an empty SETTINGS frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# These errors tell of the launcher's own limits, and nothing of the node.
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


@dataclass
class Raylet:
    host: str
    port: int
    # When the latest probe that it answered was sent. It is 0 if it has answered none.
    answered_at: float = 0
    # This is counted in rounds of probes, so that a pause of the launcher is never taken for silence.
    silent_seconds: float = 0
    refusals: int = 0

    @property
    def has_exited(self) -> bool:
        return bool(self.answered_at) and self.refusals >= _REFUSALS

    @property
    def is_lost(self) -> bool:
        """A node that has never answered may only be out of the launcher's reach, and is left to Ray."""
        return self.has_exited or (bool(self.answered_at) and self.silent_seconds > SILENCE_SECONDS)

    @property
    def is_in_doubt(self) -> bool:
        """It has missed a probe or two, and will soon be found either lost or well."""
        return bool(self.answered_at) and self.silent_seconds > 2 * _PERIOD_SECONDS and not self.is_lost

    @property
    def is_answering(self) -> bool:
        return bool(self.answered_at) and not self.refusals and self.silent_seconds < SILENCE_SECONDS / 3


class RayletProbes:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # This is keyed by Ray node id. It is replaced and never changed, since two threads read it.
        self.raylets: Mapping[str, Raylet] = {}
        self._task = asyncio.run_coroutine_threadsafe(self._probe_forever(), loop)

    def watch(self, addresses: Mapping[str, tuple[str, int]]) -> None:
        self.raylets = {node: self.raylets.get(node) or Raylet(*each) for node, each in addresses.items()}

    async def _probe_forever(self) -> None:
        probes = set()
        while True:
            raylets = self.raylets.values()
            period = max(_PERIOD_SECONDS, len(raylets) / _PROBES_PER_SECOND) if raylets else 0.05
            for raylet in raylets:
                raylet.silent_seconds += period
                probes.add(probe := asyncio.create_task(_probe(raylet)))
                probe.add_done_callback(probes.discard)
            await asyncio.sleep(period)


async def _probe(raylet: Raylet) -> None:
    sent_at = time.time()
    try:
        await asyncio.wait_for(_greet(raylet), SILENCE_SECONDS)
    except asyncio.TimeoutError:
        pass
    except ConnectionRefusedError:
        raylet.refusals += 1
    except OSError as error:
        if error.errno in _LOCAL_ERRORS:
            raylet.silent_seconds = 0
    else:
        raylet.answered_at, raylet.silent_seconds, raylet.refusals = max(raylet.answered_at, sent_at), 0, 0


async def _greet(raylet: Raylet) -> None:
    reader, writer = await asyncio.open_connection(raylet.host, raylet.port)
    # With TLS, the raylet answers by closing the connection.
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(_GREETING)
        await reader.read(1)
