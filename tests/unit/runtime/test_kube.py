"""A stand-in API server that answers nonsense. The real one is in e2e."""

import kubernetes.client
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rlplacement.runtime.kube import Kube, KubeError


@pytest.mark.parametrize(
    ("status", "body", "reported"),
    [(200, b"{}", 0), (200, b"[]", 0), (200, b"<p>", 0), (500, b"\xff", 500), (404, b"not found", 404)],
)
async def test_every_bad_answer_is_a_kube_error(status, body, reported):
    async def answer(_):
        return web.Response(status=status, body=body)

    application = web.Application()
    application.router.add_post("/x", answer)
    async with Server(application) as server:
        credentials = kubernetes.client.Configuration(host=f"http://{server.host}:{server.port}")
        async with Kube(credentials) as kube:
            with pytest.raises(KubeError) as raised:
                await kube.create("/x", {})
    assert raised.value.status == reported
