"""Wires the controller together: watches on every replica, work on the leader, probes and metrics."""

import asyncio
import signal
import uuid
from collections.abc import Iterable
from typing import Any, Protocol

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from rlplacement.controller.cache import Cache
from rlplacement.controller.lease import Election
from rlplacement.controller.metrics import CacheCollector
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.reconciler import Reconciler
from rlplacement.controller.steering import Steering
from rlplacement.controller.watches import Watches
from rlplacement.reservation.dashboard import open_session
from rlplacement.reservation.jobs import longest_job_seconds
from rlplacement.runtime.kube import Kube
from rlplacement.runtime.settings import Settings


class Duty(Protocol):
    """Work that only the leader does. It is made afresh for each term, and cancelled at its end."""

    queue: WorkQueue[Any]

    async def run(self) -> None: ...


class Controller:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube, self._settings = kube, settings
        self._cache = Cache()
        self._watches = Watches(self._cache, kube, settings)
        self._duties: list[Duty] = []

    async def run(self, port: int) -> None:
        settings = self._settings
        REGISTRY.register(CacheCollector(self._cache))
        server = web.AppRunner(self._application(), access_log=None)
        await server.setup()
        await web.TCPSite(server, port=port).start()
        election = Election(self._kube, settings.pod_namespace, f"{settings.pod_name}_{uuid.uuid4().hex[:8]}")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watches.run())
                await self._watches.synced.wait()
                tasks.create_task(election.run(self._lead))
        finally:
            await election.resign()
            await server.cleanup()

    async def _lead(self) -> None:
        try:
            async with open_session() as session, asyncio.TaskGroup() as tasks:
                self._duties = [Reconciler(self._cache, self._kube, session, self._settings)]
                if self._settings.steering:
                    self._duties.append(Steering(self._cache, self._kube, self._settings))
                for duty in self._duties:
                    tasks.create_task(duty.run())
        finally:
            self._duties = []

    def _application(self) -> web.Application:
        async def live(_: web.Request) -> web.Response:
            # A pass runs at most four jobs: to list groups, to sweep, to survey and to reserve.
            limit = 4 * longest_job_seconds(self._settings.reserve_timeout_seconds)
            problem = stuck_because(self._watches, [duty.queue for duty in self._duties], limit)
            return web.Response(status=503 if problem else 200, text=problem or "ok")

        async def ready(_: web.Request) -> web.Response:
            # A standby is ready too, and so is one that waits for KubeRay: `helm --wait` must not hang.
            able = self._watches.synced.is_set() or self._watches.awaiting_kuberay
            return web.Response(status=200 if able else 503)

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        application = web.Application()
        application.add_routes(
            [web.get("/healthz", live), web.get("/readyz", ready), web.get("/metrics", metrics)]
        )
        return application


def stuck_because(
    watches: Watches, queues: Iterable[WorkQueue[Any]], longest_pass_seconds: float
) -> str | None:
    if watches.stalled:
        return "the watches deliver no events"
    if any(queue.longest_look_seconds() > longest_pass_seconds for queue in queues):
        return f"a pass has been running for over {longest_pass_seconds:.0f} s"
    return None


async def serve(settings: Settings, port: int) -> None:
    """Until SIGTERM or SIGINT."""
    async with Kube() as kube:
        running = asyncio.create_task(Controller(kube, settings).run(port))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        await asyncio.wait([running])
        if not running.cancelled():
            running.result()
