"""An HTTP proxy that misbehaves on request: `python -m e2e.chaos.proxy ADDRESS PORT UPSTREAM [CA_FILE]`.

One stands before the API server, and one, as a sidecar, before Ray's dashboard.

    POST /_fault {"mode": "down" | "slow" | "nonsense" | "well"}
    POST /_fault {"mode": "deaf"}              watches stay open and deliver nothing; all else works
    POST /_fault {"mode": "wedged"}            so do all of kopf's other requests
    POST /_fault {"hold": 2, "after": true}    the third write from now is not answered
    POST /_fault {"deliver": true}             a write that was held back goes upstream after all
    GET  /_fault                               {"held": ..., "writes": ...}
"""

import asyncio
import itertools
import ssl
import sys

import aiohttp
from aiohttp import web

NONSENSE = (
    (200, b"<html>It works!</html>"),
    (200, b"{}"),
    (200, b"[]"),
    (500, b"\xff\xfe"),
    (200, b'{"data": {"result": {"result": [{"name": 1}]}}, "ray_version": "2.61.0", "items": 7}'),
    (200, b'{"metadata": {"name": "half'),
    (302, b""),
)
FORWARDED = ("Accept", "Authorization", "Content-Type", "X-Ray-Authorization")
SLOW_SECONDS = 1.5


class Proxy:
    def __init__(self, upstream, context):
        self.upstream, self.context = upstream, context
        self.mode, self.nonsense = "well", itertools.cycle(NONSENSE)
        self.writes, self.hold_at, self.hold_after, self.held = 0, None, False, None
        self.streams = set()

    async def control(self, request):
        order = await request.json() if request.method == "POST" else {}
        if "mode" in order:
            # A stream that has dropped events must not go on as if it had not.
            cut = order["mode"] in ("down", "nonsense") or self.mode in ("deaf", "wedged")
            self.mode, self.hold_at, self.held = order["mode"], None, None
            for transport in self.streams if cut else ():
                transport.abort()
        if "hold" in order:
            self.hold_at, self.hold_after = self.writes + order["hold"] + 1, order["after"]
        if order.get("deliver"):
            async with self.send(*self.held) as reply:
                reply.raise_for_status()
        return web.json_response({"held": self.held is not None, "writes": self.writes})

    async def handle(self, request):
        if self.mode == "down":
            return hang_up(request)
        if self.mode == "nonsense":
            status, body = next(self.nonsense)
            return web.Response(status=status, body=body, headers={"Location": "/_fault"})
        while self.mode == "wedged" and self.silences(request):
            await asyncio.sleep(1)
        if self.mode == "slow":
            await asyncio.sleep(SLOW_SECONDS)
        headers = {name: request.headers[name] for name in FORWARDED if name in request.headers}
        call = (request.method, request.rel_url, headers, await request.read())
        if request.method not in ("GET", "DELETE") and not any(
            kind in request.path for kind in ("/leases", "/events")
        ):
            self.writes += 1
            if self.writes == self.hold_at:
                return await self.hold(request, call)
        try:
            return await self.forward(request, call)
        except (aiohttp.ClientError, ConnectionError):
            return hang_up(request)

    async def hold(self, request, call):
        if self.hold_after:
            async with self.send(*call) as reply:
                await reply.read()
        self.held = call
        while self.held is call:
            await asyncio.sleep(0.1)
        return hang_up(request)

    async def forward(self, request, call):
        async with self.send(*call) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            self.streams.add(transport := request.transport)
            try:
                async for chunk in reply.content.iter_any():
                    if not self.silences(request):
                        await response.write(chunk)
            finally:
                self.streams.discard(transport)
            return response

    def silences(self, request):
        if self.mode == "wedged":
            return request.headers.get("User-Agent", "").startswith("kopf")
        return self.mode == "deaf" and "watch" in request.query

    def send(self, method, url, headers, body):
        return self.session.request(
            method, f"{self.upstream}{url}", headers=headers, data=body or None, ssl=self.context
        )

    async def open(self, _):
        timeout = aiohttp.ClientTimeout(total=None)
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(timeout=timeout, connector=connector) as self.session:
            yield


def hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response(status=503)


def main(address, port, upstream, ca_file=None):
    proxy = Proxy(upstream, ssl.create_default_context(cafile=ca_file))
    application = web.Application(client_max_size=2**26)
    application.cleanup_ctx.append(proxy.open)
    application.router.add_route("*", "/_fault", proxy.control)
    application.router.add_route("*", "/{path:.*}", proxy.handle)
    web.run_app(
        application, host=address, port=int(port), print=None, access_log=None, handler_cancellation=True
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
