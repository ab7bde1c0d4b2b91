"""The simulation's kubelets and Ray heads, run in real time against a real API server.

One machine cannot run thousands of kubelets or Ray nodes. So pods on nodes with no kubelet are marked as
running here, and each head gets a loopback address at which the simulated dashboard answers over HTTP.
"""

import asyncio
import contextlib
import json
from collections import defaultdict
from functools import partial
from random import Random

from aiohttp import web

from e2e.cluster.layout import FAKE_KEY
from rlplacement.runtime.kube import NODES, PLACEMENTS, PODS, KubeError
from rlplacement.topology.objects import DEFAULT_DASHBOARD_PORT
from tests.simulation.api_server import key_of, merged
from tests.simulation.clock import Clock
from tests.simulation.kubelets import Kubelets
from tests.simulation.ray_dashboard import serve

_KINDS = {"nodes": NODES, "pods": PODS, "rlplacements": PLACEMENTS}
_WRITES_AT_ONCE = 8


class _RealClock:
    debounced = Clock.debounced

    def __init__(self, tasks):
        loop, self._tasks = asyncio.get_running_loop(), tasks
        self.time, self.call_later, self.call_at = loop.time, loop.call_later, loop.call_at

    def fail(self, error):
        async def end_the_benchmark():
            raise error

        self._tasks.create_task(end_the_benchmark())


class WatchedObjects:
    """Stands in for the simulation's `ApiServer`. Writes show here at once, and are sent later."""

    def __init__(self, kube):
        self._kube, self._objects, self._writes = kube, defaultdict(dict), asyncio.Queue()
        self.watchers = []

    def get(self, kind, namespace, name):
        return self._objects[kind].get((namespace, name))

    def items(self, kind):
        return list(self._objects[kind].values())

    def patch(self, kind, namespace, name, patch, subresource=""):
        path = f"{_KINDS[kind].path(namespace, name)}/{subresource}".rstrip("/")
        self._writes.put_nowait(partial(self._kube.patch, path, patch))
        self._objects[kind][namespace, name] = patched = merged(self.get(kind, namespace, name), patch)
        return patched

    def delete(self, kind, namespace, name, options=None):
        path = _KINDS[kind].path(namespace, name)
        self._writes.put_nowait(partial(self._kube.request, "DELETE", path, body=options))

    async def keep_writing(self):
        while True:
            write = await self._writes.get()
            try:
                await write()
            except KubeError as error:
                if error.retryable:
                    self._writes.put_nowait(write)
                elif error.status != 404:
                    raise

    async def keep_watching(self, kind, namespace=None, params=None):
        path = _KINDS[kind].path(namespace)
        version = (await self._kube.request("GET", path, params={"limit": "1"}))["metadata"][
            "resourceVersion"
        ]
        self._objects[kind] |= {key_of(each): each async for each in self._kube.items(path, params)}
        while True:
            async for event in self._kube.watch(path, version, params):
                body, version = event["object"], event["object"]["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    self._objects[kind].pop(key_of(body), None)
                elif event["type"] != "BOOKMARK":
                    self._objects[kind][key_of(body)] = body
                for watcher in self.watchers:
                    watcher(kind, event["type"], body)


async def _answer(ray, request):
    body = await request.read()
    body = json.loads(body) if body and request.method != "PUT" else body
    status, reply = serve(ray, request.method, request.path, request.query, request.headers, body)
    return web.Response(status=status, body=reply)


@contextlib.asynccontextmanager
async def stand_ins(kube, namespace):
    """Yields the namespace's objects, and the kubelets of the fake nodes."""
    objects, servers = WatchedObjects(kube), []

    async def listen(ray):
        servers.append(runner := web.ServerRunner(web.Server(partial(_answer, ray), access_log=None)))
        await runner.setup()
        await web.TCPSite(runner, ray.address, DEFAULT_DASHBOARD_PORT).start()

    async with asyncio.TaskGroup() as tasks:
        kubelets = Kubelets(_RealClock(tasks), Random(0), objects, network="127.1")
        kubelets.on_ray_started.append(lambda ray: tasks.create_task(listen(ray)))
        endless = [
            objects.keep_watching("nodes", params={"labelSelector": FAKE_KEY}),
            objects.keep_watching("pods", namespace),
            objects.keep_watching("rlplacements", namespace),
            *(objects.keep_writing() for _ in range(_WRITES_AT_ONCE)),
        ]
        running = list(map(tasks.create_task, endless))
        try:
            yield objects, kubelets
        finally:
            for task in running:
                task.cancel()
            for runner in servers:
                await runner.cleanup()
