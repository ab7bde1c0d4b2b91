"""What a poll costs a dashboard that is slow to list groups."""

from dataclasses import replace

import pytest

from rlplacement.controller import poller as module
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.subprocesses import Subprocesses
from rlplacement.reservation.dashboard import Listing
from rlplacement.runtime.settings import Settings
from rlplacement.topology.objects import Pod
from rlplacement.topology.ray_state import RayGroup, RayNode
from tests.snapshots import cluster

OURS = RayGroup(id="1", name="rlplacement/uid/train-0/hash", owner="uid", state="CREATED", nodes=("b",))
THEIRS = RayGroup(id="2", name="theirs", state="PENDING")


class Dashboard:
    def __init__(self):
        self.node_ids, self.held, self.listings = ["a", "b"], [OURS, THEIRS], 0

    async def identity(self):
        return "2.61.0", "session"

    async def nodes(self, last=None):
        rows = tuple(RayNode(id=each, address=each, labels={}, total={}) for each in self.node_ids)
        return Listing(rows, complete=True)

    async def groups(self, last=None, *, detail):
        self.listings += not detail
        return Listing(tuple(self.held), complete=True)

    async def read_result(self, *_):
        return None

    async def pod_names(self):
        return dict.fromkeys(self.node_ids, "")


@pytest.fixture
def ray(monkeypatch):
    """`await ray.look()` gives the states of the groups."""
    dashboard, cache, seen = Dashboard(), Cache(), cluster()

    async def connect(*_):
        return dashboard

    monkeypatch.setattr(module, "connect", connect)
    # However quick a listing is, it now earns the longest pause.
    monkeypatch.setattr(module, "LISTING_SHARE", 1e-12)
    labels = {"ray.io/node-type": "head"}
    cache.pods.put(
        Pod(
            namespace=seen.namespace, name="h", uid="h", labels=labels, owner_uid=seen.uid, address="10.0.0.1"
        )
    )
    dashboard.poller = module.Poller(Clients(Settings(), cache, None, None, Subprocesses(64)))
    dashboard.poller.cleaner.expect_jobs = lambda: None

    async def look():
        return [group.state for group in (await dashboard.poller.poll(seen)).groups]

    dashboard.look = look
    return dashboard


async def test_at_rest_the_groups_are_listed_once_until_the_pause_is_over(ray, monkeypatch):
    assert [await ray.look() for _ in range(3)] == [["CREATED", "PENDING"]] * 3
    assert ray.listings == 1

    ray.held = []
    later = module.time.monotonic() + 61
    monkeypatch.setattr(module.time, "monotonic", lambda: later)
    assert await ray.look() == []


async def test_a_lost_node_and_the_healing_that_follows_are_seen_at_once(ray):
    await ray.look()
    ray.node_ids, ray.held = ["a", "c"], [replace(OURS, state="RESCHEDULING")]
    assert await ray.look() == ["RESCHEDULING"]
    ray.held = [OURS]
    assert await ray.look() == ["CREATED"]


async def test_what_a_job_did_is_seen_at_once(ray, monkeypatch):
    async def release(*_):
        ray.held = []

    monkeypatch.setattr(module, "run_job", release)
    await ray.look()
    await ray.poller.carry_out({"action": "release"})
    ray.poller.refreshes += 1
    assert await ray.look() == []
