"""A stand-in API server that answers nonsense, or too much. The real one is in e2e."""

import contextlib

import kubernetes.client
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rlplacement.runtime.kube import MAX_ANSWER_MIB, AnswerTooLarge, Kube, KubeError


@contextlib.asynccontextmanager
async def served_by(answer):
    application = web.Application()
    application.router.add_route("*", "/x", answer)
    async with Server(application) as server:
        credentials = kubernetes.client.Configuration(host=f"http://{server.host}:{server.port}")
        async with Kube(credentials) as kube:
            yield kube


@pytest.mark.parametrize(
    ("status", "body", "reported"),
    [(200, b"{}", 0), (200, b"[]", 0), (200, b"<p>", 0), (500, b"\xff", 500), (404, b"not found", 404)],
)
async def test_every_bad_answer_is_a_kube_error(status, body, reported):
    async def answer(_):
        return web.Response(status=status, body=body)

    async with served_by(answer) as kube:
        with pytest.raises(KubeError) as raised:
            await kube.create("/x", {})
    assert raised.value.status == reported


def pages_of(sizes, limits):
    """Serves objects of these sizes in bytes, and notes each limit that is asked for."""

    async def answer(request):
        limits.append(int(request.query["limit"]))
        first = int(request.query.get("continue", 0))
        end = min(first + limits[-1], len(sizes))
        items = [{"number": number, "text": "x" * sizes[number]} for number in range(first, end)]
        return web.json_response({"metadata": {"continue": str(end) * (end < len(sizes))}, "items": items})

    return answer


async def test_large_objects_make_pages_shorter_for_a_while_and_none_is_lost():
    sizes, limits = [10] * 300 + [2**20] * 40 + [10] * 1000, []
    async with served_by(pages_of(sizes, limits)) as kube:
        assert [item["number"] async for item in kube.items("/x")] == list(range(len(sizes)))
    assert (min(limits), limits[-1]) == (15, 250)


@pytest.mark.parametrize(
    ("sizes", "options"), [([10, MAX_ANSWER_MIB * 2**20], {}), ([2**12] * 600, {"max_mib": 2})]
)
async def test_a_list_that_is_cut_off_is_an_error_and_not_a_short_list(sizes, options):
    async with served_by(pages_of(sizes, [])) as kube:
        with pytest.raises(AnswerTooLarge):
            [item async for item in kube.items("/x", **options)]


async def test_an_endless_answer_is_not_read_on():
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(b" " * 2**20)
        return response

    async with served_by(answer) as kube:
        with pytest.raises(AnswerTooLarge, match="over the limit of 16 MiB"):
            await kube.get("/x")
