"""A stand-in dashboard that misbehaves. The real one is in tests/ray."""

import contextlib
import tracemalloc
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rlplacement.api.packing import pack
from rlplacement.controller.subprocesses import Subprocesses
from rlplacement.reservation import dashboard
from rlplacement.reservation.dashboard import Dashboard, RayError, open_session
from rlplacement.reservation.orders import OrderResult
from rlplacement.topology.ray_state import Survey


@contextlib.asynccontextmanager
async def answering(**reply):
    paths = []

    async def handle(request):
        paths.append(request.path)
        return web.json_response(**reply) if "data" in reply else web.Response(**reply)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle)
    async with Server(application) as server, open_session() as session:
        yield Dashboard(session, str(server.make_url("")).rstrip("/"), "s3cret"), paths


def listing(**counts):
    row = {"placement_group_id": "1", "name": "g", "state": "CREATED"}
    return {
        "data": {
            "result": {"total": 1, "num_after_truncation": 1, "num_filtered": 1, "result": [row], **counts}
        }
    }


@pytest.mark.parametrize(
    ("counts", "complete"),
    [
        ({}, True),
        ({"total": 9, "num_after_truncation": 9}, True),
        ({"total": 9}, False),
        ({"num_filtered": 2}, False),
        ({"partial_failure_warning": "a source failed"}, False),
    ],
)
async def test_a_list_that_was_cut_off_says_so(counts, complete):
    async with answering(data=listing(**counts)) as (ray, _):
        assert (await ray.groups(detail=False)).complete == complete


@pytest.mark.parametrize(
    "body", [b"", b"<p>private</p>", b'["private"]', b'{"data": "private"}', b"[" * 99_999]
)
async def test_nonsense_is_an_error_that_repeats_none_of_it(body):
    async with answering(body=body) as (ray, _):
        for call in (ray.identity, ray.nodes, ray.actors, ray.pod_names):
            with pytest.raises(RayError, match=r"^the dashboard's answer to \S+ makes no sense$"):
                await call()


async def test_no_redirect_is_followed():
    async with answering(status=307, headers={"Location": "/elsewhere"}) as (ray, paths):
        with pytest.raises(RayError, match="HTTP 307"):
            await ray.identity()
    assert paths == ["/api/version"]


async def test_replies_are_capped_and_the_token_is_never_shown(monkeypatch):
    monkeypatch.setattr(dashboard, "_MAX_REPLY_BYTES", 1_000_000)
    async with answering(body=b" " * 1_000_001) as (ray, _):
        with pytest.raises(RayError, match="too large"):
            await ray.identity()
        assert "s3cret" not in repr(ray)


async def test_a_small_reply_that_unpacks_to_a_huge_one_is_not_read_in_this_process():
    packed, subprocesses = pack([[]] * 900_000), Subprocesses(memory_mib=512)
    await subprocesses.start()
    async with answering(data={}) as (ray, _):
        ray = replace(ray, read_large_reply=partial(subprocesses.read, "a"))
        tracemalloc.start()
        with pytest.raises(RayError, match="makes no sense"):
            await ray.read_result(packed, Survey.model_validate)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # Reading it takes over 50 MiB.
    assert (len(packed) < 4000, peak < 10 * 2**20) == (True, True)


def counting_large_replies(ray):
    started = []

    async def read_large_reply(parse, chunks):
        started.append(parse)
        return await dashboard.read_in_this_process(parse, chunks)

    return replace(ray, read_large_reply=read_large_reply), started


@pytest.mark.parametrize(("groups", "processes"), [(10, 0), (50_000, 1)])
async def test_only_a_result_that_is_large_once_unpacked_costs_a_process(groups, processes):
    ray, started = counting_large_replies(Dashboard(None, ""))
    result = OrderResult(outcome="rolledBack", pending=["train-0"] * groups)
    assert await ray.read_result(pack(result.model_dump()), OrderResult.model_validate) == result
    assert len(started) == processes


async def test_a_large_list_costs_a_process_only_when_it_has_changed():
    rows = [{"placement_group_id": str(n), "name": "g", "state": "CREATED"} for n in range(5000)]
    async with answering(data=listing(result=rows)) as (ray, _):
        ray, started = counting_large_replies(ray)
        first = await ray.groups(detail=False)
        assert (await ray.groups(first, detail=False) is first, len(started)) == (True, 1)
        rows[-1]["state"] = "PENDING"
        assert ((await ray.groups(first, detail=False)).rows[-1].state, len(started)) == ("PENDING", 2)
