"""The probes against local servers that stand for raylets, with a twentieth of the real times."""

import asyncio
import time

import pytest

from rlplacement.launcher import raylet_probes

SILENCE = 0.75


class Server:
    delay = 0

    async def answer(self, reader, writer):
        await reader.read(1)
        await asyncio.sleep(self.delay)
        writer.close()


@pytest.fixture
async def probed(monkeypatch):
    monkeypatch.setattr(raylet_probes, "SILENCE_SECONDS", SILENCE)
    monkeypatch.setattr(raylet_probes, "_PERIOD_SECONDS", SILENCE / 15)
    server = Server()
    server.socket = await asyncio.start_server(server.answer, "127.0.0.1", 0)
    probes = raylet_probes.RayletProbes(asyncio.get_running_loop())
    probes.watch({"node": server.socket.sockets[0].getsockname()})
    while not probes.raylets["node"].is_answering:
        await asyncio.sleep(0.01)
    yield server, probes.raylets["node"]
    probes._task.cancel()
    server.socket.close()


async def is_lost_within(raylet, seconds):
    for _ in range(int(seconds / 0.01)):
        await asyncio.sleep(0.01)
        if raylet.is_lost:
            return True
    return False


async def test_slow_answers_count(probed):
    server, raylet = probed
    server.delay = SILENCE / 3
    assert not await is_lost_within(raylet, 2 * SILENCE)


async def test_a_raylet_that_accepts_and_never_answers_is_lost(probed):
    server, raylet = probed
    server.delay = 60
    assert await is_lost_within(raylet, 3 * SILENCE)
    assert not raylet.has_exited


async def test_a_raylet_that_refuses_is_lost_sooner(probed):
    server, raylet = probed
    server.socket.close()
    assert await is_lost_within(raylet, SILENCE / 2)
    assert raylet.has_exited


async def test_a_pause_of_the_launcher_is_no_silence(probed):
    _, raylet = probed
    time.sleep(2 * SILENCE)  # noqa: ASYNC251
    assert not await is_lost_within(raylet, SILENCE / 3)


def test_a_raylet_that_has_never_answered_is_left_to_ray():
    assert not raylet_probes.Raylet("host", 1, silent_seconds=1000, refusals=1000).is_lost
