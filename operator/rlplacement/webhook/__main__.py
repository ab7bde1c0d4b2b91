"""Runs the webhook: `python -m rlplacement.webhook`."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from pathlib import Path

from aiohttp import web

from rlplacement.runtime import logs
from rlplacement.runtime.kube import Kube
from rlplacement.runtime.settings import Settings
from rlplacement.webhook.admission import Hooks
from rlplacement.webhook.lookup import Lookup
from rlplacement.webhook.renewal import Renewal
from rlplacement.webhook.server import admission_app, health_app
from rlplacement.webhook.tls import ServingCertificate, follow_files

ADMISSION_PORT = 9443
HEALTH_PORT = 8080
# Calls still arrive until every API server has seen this pod leave the Service.
_DRAIN_SECONDS = 5

log = logging.getLogger("rlplacement.webhook")


def main() -> None:
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        sys.exit(str(error))
    logs.configure(settings.log_level)
    # Otherwise each full garbage collection would scan the imported modules, and pause every call in flight.
    gc.freeze()
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    serving = ServingCertificate()
    async with Kube() as kube:
        keep_certificate = _certificate_source(kube, serving, settings)
        lookup = Lookup(kube, settings)
        async with (
            _listening(health_app(lambda: serving.ready and not stopping.is_set()), HEALTH_PORT),
            _listening(admission_app(Hooks(settings, lookup), stopping), ADMISSION_PORT, serving.context),
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(lookup.run()), group.create_task(keep_certificate())]
            log.info("started", extra={"levels": settings.level_names, "steering": settings.steering})
            await stopping.wait()
            log.info("stopping")
            await asyncio.sleep(_DRAIN_SECONDS)
            for task in tasks:
                task.cancel()


def _certificate_source(
    kube: Kube, serving: ServingCertificate, settings: Settings
) -> Callable[[], Coroutine[None, None, None]]:
    if directory := os.environ.get("RLPLACEMENT_WEBHOOK_CERTIFICATE_DIR"):
        return partial(follow_files, Path(directory), serving)
    return Renewal(
        kube,
        serving,
        namespace=settings.pod_namespace,
        service=_required("RLPLACEMENT_WEBHOOK_SERVICE"),
        secret=_required("RLPLACEMENT_WEBHOOK_SECRET"),
        configuration=_required("RLPLACEMENT_WEBHOOK_CONFIGURATION"),
    ).run


def _required(variable: str) -> str:
    return os.environ.get(variable) or sys.exit(f"set {variable}, or RLPLACEMENT_WEBHOOK_CERTIFICATE_DIR")


@contextlib.asynccontextmanager
async def _listening(
    app: web.Application, port: int, context: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=10)
    await runner.setup()
    try:
        # The API server opens a connection for each call in flight.
        await web.TCPSite(runner, port=port, ssl_context=context, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    main()
