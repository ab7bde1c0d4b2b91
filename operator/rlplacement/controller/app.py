"""Wires the controller together. Every replica watches and serves probes, and the leader runs the loops."""

import asyncio
import contextlib
import gc
import signal
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.history.loop import HistoryController
from rlplacement.controller.lease import Election
from rlplacement.controller.maintenance import MaintenanceController
from rlplacement.controller.metrics import CacheCollector
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.reconciler import Reconciler
from rlplacement.controller.specs import SpecController
from rlplacement.controller.subprocesses import TIME_LIMIT_SECONDS, Subprocesses
from rlplacement.controller.watches import Watches
from rlplacement.reservation.dashboard import open_session
from rlplacement.reservation.jobs import longest_job_seconds
from rlplacement.runtime.kube import Kube
from rlplacement.runtime.settings import Settings


class Leader:
    """Runs the loops. They are made afresh for each term, so nothing that one term remembers outlives it."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self.queues: list[WorkQueue[Any]] = []

    async def run(self) -> None:
        """Runs until it is cancelled."""
        cache, reconciler = self._clients.cache, Reconciler(self._clients)
        specs, maintenance = SpecController(self._clients), MaintenanceController(self._clients)
        histories = HistoryController(self._clients, reconciler.pollers.get)
        queues: list[WorkQueue[Any]] = [
            reconciler.pollers.queue,
            reconciler.queue,
            reconciler.tasks,
            specs.queue,
            maintenance.queue,
            histories.queue,
        ]
        listeners = [reconciler.on_change, specs.on_change, maintenance.on_change, histories.on_change]
        for job in cache.jobs:
            specs.on_change(job)
        for node in cache.nodes:
            maintenance.on_change(node)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(reconciler.close)
            self.queues = queues
            for queue in queues:
                stack.push_async_callback(queue.close)
            for listener in listeners:
                stack.enter_context(cache.listening(listener))
                for each in sorted(
                    [*cache.clusters, *cache.placements, *cache.pods, *cache.plans],
                    key=lambda each: each.created,
                ):
                    listener(each)
            await asyncio.Event().wait()


class Operator:
    def __init__(self, clients: Clients) -> None:
        self._clients, self._leader = clients, Leader(clients)
        self._watches = Watches(clients.cache, clients.kube, clients.settings)

    async def run(self, port: int) -> None:
        clients, settings = self._clients, self._clients.settings
        REGISTRY.register(CacheCollector(clients.cache))
        server = web.AppRunner(self._application(), access_log=None)
        await server.setup()
        await web.TCPSite(server, port=port).start()
        election = Election(
            clients.kube, settings.pod_namespace, f"{settings.pod_name}_{uuid.uuid4().hex[:8]}"
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watches.run())
                await clients.subprocesses.start()
                await self._watches.synced.wait()
                tasks.create_task(election.run(self._leader.run))
        finally:
            await election.resign()
            await server.cleanup()

    def _application(self) -> web.Application:
        async def live(_: web.Request) -> web.Response:
            # A pass surveys, plans and reserves at most. The limit leaves as much again for slow calls.
            job_seconds = longest_job_seconds(self._clients.settings.reserve_timeout_seconds)
            problem = why_not_live(
                self._watches, self._leader.queues, 2 * (2 * job_seconds + TIME_LIMIT_SECONDS)
            )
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


def why_not_live(
    watches: Watches, queues: Iterable[WorkQueue[Any]], longest_pass_seconds: float
) -> str | None:
    if watches.stalled:
        return "the watches deliver no events"
    if any(queue.longest_running_seconds() > longest_pass_seconds for queue in queues):
        return f"a pass has been running for over {longest_pass_seconds:.0f} s"
    return None


def collect_garbage_less_often() -> None:
    """A full collection reads the whole cache, and by default one pass over a large job can bring one on."""
    gc.set_threshold(10_000)


async def serve(settings: Settings, port: int) -> None:
    """Runs until SIGTERM or SIGINT."""
    collect_garbage_less_often()
    # Each namespace uses one thread at a time, and none should have to wait for another's.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max_workers=64))
    async with Kube() as kube, open_session() as session:
        clients = Clients(settings, Cache(), kube, session, Subprocesses(settings.planning_memory_mib))
        running = asyncio.create_task(Operator(clients).run(port))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        await asyncio.wait([running])
        if not running.cancelled():
            running.result()
