"""The reservation script, sent over HTTP as the controller sends it, to the oldest and the newest Ray."""

import asyncio
import secrets
import sys
import uuid
from functools import partial

import pytest

from rlplacement.api.published import Published
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.poller import Poller
from rlplacement.controller.subprocesses import Subprocesses
from rlplacement.planner import plan
from rlplacement.reservation import dashboard as dashboard_module
from rlplacement.reservation.dashboard import Dashboard, open_session, unpack_result
from rlplacement.reservation.jobs import run_job
from rlplacement.reservation.orders import OrderResult, apply_order, pin_plan, release_order, survey_order
from rlplacement.runtime.settings import Settings
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import Pod
from rlplacement.topology.ray_resources import free_inventory
from rlplacement.topology.ray_state import Survey
from tests.clusters import LEVELS, component, job
from tests.ray_versions import OLDEST_RAY, python_with_ray
from tests.raylab import RayLab
from tests.snapshots import cluster

SPEC = job(component("rollout", replicas=2, gpu=2))


@pytest.fixture(scope="module", params=["newest", pytest.param(OLDEST_RAY, marks=pytest.mark.long)])
def lab(request):
    python = sys.executable if request.param == "newest" else python_with_ray(request.param)
    with RayLab(python, fast_failure=True) as started:
        for name in ("a", "b"):
            started.add_node(gpus=2, labels={"host-id": name})
        yield started


class Sender:
    """Sends one placement's orders, all made from its latest plan."""

    def __init__(self, dashboard):
        self.dashboard, self.uid = dashboard, str(uuid.uuid4())
        self.run_job = partial(run_job, dashboard)

    async def run(self, order, result):
        return unpack_result(result.model_validate, await self.run_job(order))

    async def survey(self):
        return await self.run(survey_order("job", self.uid, deadline=120), Survey)

    async def plan(self, spec=SPEC):
        survey = await self.survey()
        workers = {node.labels["host-id"]: node for node in survey.nodes if not node.head}
        self.hosts = [
            LiveHost(node, name, name, {}, (None,) * 3, ("host-id", name)) for name, node in workers.items()
        ]
        made = plan(spec, free_inventory(self.hosts, LEVELS, survey, self.uid))
        self.reservation = pin_plan(made, self.hosts, spec, generation=1, revision=1)

    async def apply(self, sequence, *, message="", deadline=120):
        heading = Published(
            name="job",
            uid=self.uid,
            sequence=sequence,
            ready=True,
            reason="Reserved",
            message=message,
            observed_generation=1,
        )
        keys = {group.key for group in self.reservation.plan.groups}
        order = apply_order(heading, self.reservation, self.hosts, create=keys, deadline=deadline)
        return await self.run(order, OrderResult)

    async def release(self):
        await self.run(release_order([self.uid], deadline=120), OrderResult)

    async def groups(self):
        return (await self.dashboard.groups(detail=True)).rows


@pytest.fixture
async def sender(lab):
    async with open_session() as session:
        made = Sender(Dashboard(session, lab.dashboard_url))
        await made.plan()
        yield made


def poller_of(lab, session):
    address, port = lab.dashboard_url.removeprefix("http://").split(":")
    cache, labels = Cache(), {"ray.io/node-type": "head"}
    cache.pods.put(
        Pod(namespace="ns", name="head", uid="h", labels=labels, owner_uid="cluster-1", address=address)
    )
    return Poller(Clients(Settings(), cache, None, session, Subprocesses(512))), cluster(
        dashboard_port=int(port)
    )


async def test_orders_are_serial_adopted_once_and_refused_when_overtaken(lab, sender, tmp_path, monkeypatch):
    # Too large for an entrypoint, and no part of it may reach a shell.
    touch = f"touch {tmp_path}/ran"
    text = f"'\"; {touch}; $({touch}) `{touch}`\n{secrets.token_hex(150_000)}"
    both = await asyncio.gather(sender.apply(2, message=text), sender.apply(2, message=text))
    assert [each.outcome for each in both] == ["done", "done"]
    assert await sender.apply(1) == OrderResult(outcome="overtaken", sequence=2)

    survey = await sender.survey()
    assert [group.state for group in survey.groups] == ["CREATED"] * 2
    assert set(survey.published["groups"].values()) == {group.id for group in survey.groups}
    assert (survey.published["ready"], survey.published["message"]) == (True, text)
    assert list(tmp_path.iterdir()) == []

    # With Ray's list cut off, a poll still finds every group.
    with monkeypatch.context() as patch:
        patch.setattr(dashboard_module, "MAX_ROWS", 3)
        lab.run("import ray; [ray.util.placement_group([{'x': 1}], lifetime='detached') for _ in range(9)]")
        poller, seen = poller_of(lab, sender.dashboard.session)
        view = await poller.poll(seen)
        assert (view.complete, len(view.groups)) == (False, 11)

    await sender.release()
    assert await sender.apply(3) == OrderResult(outcome="overtaken", sequence=None)
    assert [group.name for group in await sender.groups()] == [""] * 9
    while poller.cleaner.has_work:
        await asyncio.sleep(1)
        await poller.cleaner.clean(sender.dashboard)
    assert [each for each in lab.get("/api/jobs/") if each["submission_id"]] == []


async def test_a_standby_job_carries_out_the_orders_until_it_is_no_longer_wanted(lab, sender):
    def our_jobs():
        return {
            each["submission_id"]: each["status"] for each in lab.get("/api/jobs/") if each["submission_id"]
        }

    poller, seen = poller_of(lab, sender.dashboard.session)
    earlier = our_jobs()
    poller.wants_quick_moves = True
    await poller.poll(seen)
    # Until the standby job runs, each order has a job of its own.
    while "RUNNING" not in {status for name, status in our_jobs().items() if name not in earlier}:
        await asyncio.sleep(0.2)
    sender.run_job = poller._run_job
    await sender.plan()
    assert (await sender.apply(2, message=secrets.token_hex(150_000))).outcome == "done"
    assert await sender.apply(1) == OrderResult(outcome="overtaken", sequence=2)
    (standby,) = our_jobs().keys() - earlier.keys()
    assert (standby.startswith("rlplacement-standby-"), our_jobs()[standby]) == (True, "RUNNING")

    poller.wants_quick_moves = False
    while standby in our_jobs():
        assert poller.has_jobs_in_ray
        await asyncio.sleep(1)
        await poller.poll(seen)
    # The groups outlive the job that made them.
    assert [group.state for group in await sender.groups() if group.owner == sender.uid] == ["CREATED"] * 2
    await sender.release()


@pytest.mark.long
async def test_an_edit_removes_an_old_group_only_when_that_makes_room_for_the_new_ones(lab, sender):
    async def ours():
        return {group.id for group in await sender.groups() if group.owner == sender.uid}

    await sender.plan(job(component("train", gpu=1)))
    await sender.apply(1)
    old = await ours()
    await sender.plan()
    lab.run("""
        import ray
        ray.init(namespace="theirs")
        assert ray.util.placement_group([{"GPU": 2}], name="theirs", lifetime="detached").wait(120)
    """)
    result = await sender.apply(2, deadline=5)
    assert (result.outcome, result.displaced, await ours()) == ("rolledBack", (), old)

    lab.run("""
        import ray
        ray.init(namespace="theirs")
        ray.util.remove_placement_group(ray.util.get_placement_group("theirs"))
    """)
    assert (await sender.apply(3)).outcome == "done"
    assert (len(new := await ours()), new & old) == (2, set())
    await sender.release()


@pytest.mark.long
async def test_groups_that_stay_pending_are_all_rolled_back_even_after_a_dead_job_held_the_lock(lab, sender):
    lab.run("""
        import os, ray
        from rlplacement.reservation import script
        ray.init()
        assert ray.util.placement_group([{"GPU": 1}], name="theirs", lifetime="detached").wait(120)
        with script._locked(3600):
            os._exit(0)
    """)
    result = await sender.apply(1, deadline=3)
    assert (result.outcome, len(result.pending)) == ("rolledBack", 1)
    survey = await sender.survey()
    assert [group.name for group in survey.groups if group.name] == ["theirs"]
    assert (survey.published["ready"], survey.published["plan"]) == (False, None)


async def test_dead_nodes_and_actors_do_not_make_a_list_look_cut_off(lab):
    lab.kill(lab.add_node())
    async with open_session() as session:
        dashboard = Dashboard(session, lab.dashboard_url)
        nodes, actors = await dashboard.nodes(), await dashboard.actors()
    assert (len(nodes.rows), nodes.complete, actors.complete) == (3, True, True)
