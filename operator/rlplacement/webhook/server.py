"""The two HTTP applications: admission over TLS, and probes and metrics in plain text.

This is aiohttp and not kopf's admission server, which denies a pod when a handler raises.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from rlplacement.runtime.kube import Json
from rlplacement.webhook import metrics
from rlplacement.webhook.admission import Hooks
from rlplacement.webhook.verdict import Verdict, review

# A review holds two objects, each as large as the API server allows.
_MAX_REQUEST_BYTES = 8 * 2**20
_LARGE_REQUEST_BYTES = 64 * 2**10
# No API server waits longer for a webhook.
_LONGEST_CALL_SECONDS = 30

log = logging.getLogger(__name__)


def admission_app(hooks: Hooks, stopping: asyncio.Event) -> web.Application:
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES, middlewares=[_one_large_request_at_a_time()])
    app.router.add_post("/mutate-pods", _handler("pods", hooks.pods, stopping))
    app.router.add_post("/mutate-bindings", _handler("bindings", hooks.bindings, stopping))
    app.router.add_post("/mutate-clusters", _handler("clusters", hooks.clusters, stopping))
    app.router.add_post("/validate-annotations", _handler("annotations", hooks.annotations, stopping))
    app.router.add_post("/validate-evictions", _handler("evictions", hooks.evictions, stopping))
    app.router.add_post("/validate-placements", _handler("placements", hooks.placements, stopping))
    return app


def _one_large_request_at_a_time() -> Middleware:
    """A parsed body can take 25 times its size in memory, so large ones wait before they are read."""
    lock = asyncio.Lock()

    @web.middleware
    async def limit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.content_length is not None and request.content_length <= _LARGE_REQUEST_BYTES:
            return await handler(request)
        async with asyncio.timeout(_LONGEST_CALL_SECONDS), lock:
            return await handler(request)

    return limit


def _handler(hook: str, decide: Callable[[Json], Awaitable[Verdict]], stopping: asyncio.Event) -> Handler:
    duration = metrics.DURATION.labels(hook)

    async def handle(call: web.Request) -> web.Response:
        started = time.perf_counter()
        request = _parse_request(await call.read())
        try:
            verdict = await decide(request)
        except Exception:
            # Denying one pod of a replica would make KubeRay delete and recreate it without end.
            log.exception("allowed a request unchanged after an error", extra=_log_fields(hook, request))
            verdict = Verdict("error")
        for warning in verdict.warnings:
            log.warning(warning, extra=_log_fields(hook, request))
        log.debug(verdict.outcome, extra=_log_fields(hook, request))
        response = web.json_response(review(request, verdict))
        if stopping.is_set():
            # Closing the connection sends the API server's next call to a replica that is not stopping.
            response.force_close()
        metrics.REQUESTS.labels(hook, verdict.outcome).inc()
        duration.observe(time.perf_counter() - started)
        return response

    return handle


def _parse_request(body: bytes) -> Json:
    try:
        request: Json = json.loads(body)["request"]
        if isinstance(request["uid"], str):
            return request
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise web.HTTPBadRequest(text="expected an AdmissionReview")


def _log_fields(hook: str, request: Json) -> dict[str, object]:
    item = request.get("object")
    metadata = item.get("metadata") if isinstance(item, dict) else None
    # A new pod has only a generateName. It has not been validated yet, so it can be of any length.
    name = request.get("name") or (metadata.get("generateName") if isinstance(metadata, dict) else None)
    return {"hook": hook, "namespace": request.get("namespace"), "object": name and str(name)[:253]}


def health_app(ready: Callable[[], bool]) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        # Any answer shows that the event loop runs. If a background task dies, the process exits.
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="not ready")

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", scrape)])
    return app
