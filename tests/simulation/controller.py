"""One replica of the real controller, wired to the stand-ins as `controller/app.py` wires it to a cluster.

No other module of the simulation imports the controller's code. Only kopf is left out: `_Watch` fills
the cache in its place.
"""

import asyncio
import contextlib
import json
import pickle
from collections import deque
from functools import partial

from rlplacement.controller import objects
from rlplacement.controller.app import Leader
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.lease import Election
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.reservation.dashboard import read_in_this_process
from rlplacement.runtime.kube import MAX_ANSWER_MIB, AnswerTooLarge, Kube, KubeError
from tests.simulation.api_server import ApiError
from tests.simulation.network import SLOW_SECONDS, Call, Disturbed
from tests.simulation.ray_dashboard import Session
from tests.simulation.selectors import matches

_RAY_PODS = "ray.io/cluster,ray.io/node-type in (head,worker)"


class Controller:
    def __init__(self, sim, identity, lease_namespace):
        self._sim, self.identity = sim, identity
        self.leading = self.killed = False
        self._kube, self._cache = ApiClient(self, sim), Cache()
        self._election = Election(self._kube, lease_namespace, identity)
        self._task = sim.clock.create_task(self._run())
        self._task.add_done_callback(self._report_crash)

    def __repr__(self):
        return self.identity

    @property
    def running(self):
        return not self.killed and not self._task.done()

    def stop(self):
        """As with SIGTERM, it hands the Lease on."""
        self._task.cancel()

    def kill(self):
        """As with SIGKILL, it makes no further call."""
        self.killed, self.leading = True, False
        self._task.cancel()

    async def _lead(self):
        cache, kube, settings = self._cache, self._kube, self._sim.settings
        session = Session(self, self._sim.network, self._sim.kubelets.rays)
        self.leading = True
        try:
            await Leader(Clients(settings, cache, kube, session, _Subprocesses(self._sim))).run()
        finally:
            self.leading = False

    def _watched_kinds(self):
        """Each kind with its store, the function that reads its objects, and its label selector."""
        cache, settings = self._cache, self._sim.settings
        read_cluster = partial(objects.read_cluster, gpu_resources=settings.gpu_resources)
        read_placement = partial(objects.read_placement, levels=settings.level_names)
        read_node = partial(
            objects.read_node, patterns=settings.risk_signals, gpu_resources=settings.gpu_resources
        )
        return (
            ("nodes", cache.nodes, read_node, ""),
            ("pods", cache.pods, objects.read_pod, _RAY_PODS),
            ("rayclusters", cache.clusters, read_cluster, ""),
            ("rayjobs", cache.jobs, objects.read_job, ""),
            ("rlplacements", cache.placements, read_placement, ""),
            ("rlplans", cache.plans, objects.read_rlplan, ""),
        )

    async def _run(self):
        while self._sim.network.mode_for(Call(self, "api", "GET", "/")) not in (None, "slow"):
            await asyncio.sleep(1)
        with contextlib.ExitStack() as watches:
            for watched in self._watched_kinds():
                watches.callback(_Watch(self, self._sim, *watched).close)
            try:
                await self._election.run(self._lead)
            finally:
                await self._election.resign()

    def _report_crash(self, task):
        if not task.cancelled():
            self._sim.clock.fail(task.exception())


class _Subprocesses:
    """Works in this process, on a copy as a child process would, for as long as the test says it takes."""

    def __init__(self, sim):
        self._sim = sim

    async def plan(self, namespace, work, is_outdated):
        request, began = pickle.dumps(work), self._sim.now
        await asyncio.sleep(self._sim.random.uniform(0.01, 0.1))
        about = work.args[0].placement
        slow = namespace, (namespace, getattr(about, "name", about))
        while self._sim.now < began + max(self._sim.planning_seconds.get(key, 0) for key in slow):
            if is_outdated():
                raise WorkOutdated
            await asyncio.sleep(0.1)
        if error := self._sim.planning_errors.get(namespace):
            raise OverLimit(error)
        return pickle.loads(pickle.dumps(pickle.loads(request)()))

    async def in_thread(self, namespace, work, *arguments):
        return await asyncio.to_thread(work, *arguments)

    async def read(self, namespace, parse, chunks):
        return await read_in_this_process(pickle.loads(pickle.dumps(parse)), chunks)


class ApiClient(Kube):
    def __init__(self, caller, sim):
        self._caller, self._sim = caller, sim

    async def _request(self, method, path, body, params, headers):
        deliver = partial(self._sim.api.serve, method, path, body, dict(params), headers)
        try:
            answer = await self._sim.network.carry(Call(self._caller, "api", method, path, body, deliver))
        except ApiError as error:
            raise KubeError(error.status, f"{method} {path}: {error}") from None
        except Disturbed as problem:
            if isinstance(problem.mode, int):
                raise KubeError(problem.mode, f"{method} {path}: denied by policy") from None
            raise KubeError(0, f"{method} {path}: no usable answer") from None
        size = len(json.dumps(answer)) if "items" in answer else 0
        if size > MAX_ANSWER_MIB * 2**20:
            raise AnswerTooLarge(f"the answer to {method} {path}", MAX_ANSWER_MIB)
        return answer, size


class _Watch:
    """Lists one kind, then delivers its events in order, each a little late. Kinds overtake each other."""

    def __init__(self, caller, sim, kind, store, read, selector):
        self._sim, self._kind, self._store, self._read, self._selector = sim, kind, store, read, selector
        self._call, self._events = Call(caller, "api", "WATCH", f"/{kind}"), deque()
        for body in filter(self._is_watched, sim.api.items(kind)):
            store.put(read(body))
        sim.api.watchers.append(self._on_change)

    def close(self):
        self._sim.api.watchers.remove(self._on_change)
        self._events.clear()

    def _is_watched(self, body):
        namespace = body["metadata"].get("namespace")
        return (not namespace or self._sim.settings.serves(namespace)) and matches(body, self._selector)

    def _on_change(self, kind, change, body):
        if kind == self._kind and self._is_watched(body):
            slow = self._sim.network.mode_for(self._call) == "slow"
            delay = self._sim.random.uniform(0, 2 * SLOW_SECONDS if slow else 0.05)
            self._events.append((self._sim.clock.time() + delay, change, body))
            if len(self._events) == 1:
                self._sim.clock.call_later(delay, self._deliver)

    def _deliver(self):
        if not self._events:
            return
        if self._sim.network.mode_for(self._call) not in (None, "slow"):
            self._sim.clock.call_later(self._sim.random.uniform(0.5, 1.5), self._deliver)
            return
        _, change, body = self._events.popleft()
        (self._store.drop if change == "DELETED" else self._store.put)(self._read(body))
        if self._events:
            self._sim.clock.call_at(self._events[0][0], self._deliver)
