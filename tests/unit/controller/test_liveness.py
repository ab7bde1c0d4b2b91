"""The queue, the relists that check the cache, and the probe that depends on both."""

import asyncio
from dataclasses import replace

from rlplacement.controller import app, watches
from rlplacement.controller.cache import Cache
from rlplacement.controller.queue import WorkQueue
from rlplacement.runtime.kube import NODES, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.topology.objects import Node

NODE = Node(namespace="", name="n1", uid="u1", version=5, body={})


class ApiWithDeadWatches:
    """Lists nodes; no event ever comes."""

    def __init__(self, *nodes):
        self.nodes = nodes

    async def items(self, path, *_, **__):
        for node in self.nodes if path == NODES.path() else ():
            yield {"metadata": {"name": node.name, "uid": node.uid, "resourceVersion": str(node.version)}}


async def test_a_key_runs_once_for_a_burst_and_again_after_a_failure():
    calls, done = [], asyncio.Event()

    async def look(key):
        calls.append(key)
        if len(calls) == 1:
            raise KubeError(0, "down")
        done.set()

    queue = WorkQueue(look)
    for _ in range(100):
        queue.add("a")
    await done.wait()
    await queue.close()
    assert calls == ["a", "a"]


async def test_closing_ends_the_work_even_just_as_a_key_is_woken():
    for turns in range(4):
        looked = asyncio.Event()

        async def look(_, looked=looked):
            looked.set()
            return 3600

        queue = WorkQueue(look, debounce=0)
        queue.add("a")
        await looked.wait()
        await asyncio.sleep(0.01)
        queue.add("a")
        for _ in range(turns):
            await asyncio.sleep(0)
        closing = asyncio.create_task(queue.close())
        assert (await asyncio.wait([closing], timeout=60))[0] == {closing}


def test_the_cache_keeps_the_later_version_and_tells_only_of_real_changes():
    cache, heard = Cache(), []
    with cache.listening(heard.append):
        for node in (NODE, replace(NODE, version=6), replace(NODE, version=4, body={"stale": True})):
            cache.nodes.put(node)
        cache.nodes.drop(replace(NODE, uid="an earlier one"))
    assert (heard, cache.nodes.get("", "n1").version) == ([NODE], 6)


async def test_a_relist_drops_what_was_deleted_while_no_one_watched():
    cache = Cache()
    cache.nodes.put(NODE)
    await watches.Watches(cache, ApiWithDeadWatches(), Settings()).relist()
    assert list(cache.nodes) == []


async def test_work_starts_only_with_a_full_cache_and_dead_watches_fail_the_probe(monkeypatch):
    monkeypatch.setattr(watches, "_STALLED_SECONDS", 0)
    cache, api = Cache(), ApiWithDeadWatches(NODE)
    watching = watches.Watches(cache, api, Settings())
    await watching.relist()
    assert not watching.synced.is_set()
    cache.nodes.put(NODE)
    await watching.relist()
    assert watching.synced.is_set()
    assert app.why_not_live(watching, [], 1) is None
    api.nodes = [replace(NODE, version=6)]
    for _ in range(2):
        await watching.relist()
    assert app.why_not_live(watching, [], 1) == "the watches deliver no events"


async def test_a_pass_that_never_ends_fails_the_probe():
    watching, started = watches.Watches(Cache(), ApiWithDeadWatches(), Settings()), asyncio.Event()

    async def look(_):
        started.set()
        await asyncio.Event().wait()

    queue = WorkQueue(look)
    queue.add("a")
    await started.wait()
    assert app.why_not_live(watching, [queue], 3600) is None
    assert "a pass has been running" in app.why_not_live(watching, [queue], 0)
    await queue.close()
