"""Runs the real reservation script as a Ray job, against a stand-in for the `ray` package.

Each job is a greenlet. It hands control back to the event loop whenever it sleeps or changes something,
so jobs interleave with each other and with faults, in an order that the seed decides.
"""

import contextlib
import io
import math
import sys
import time
import traceback
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from rlplacement.reservation import script

START_SECONDS = (2, 3)
FINISHED = ("SUCCEEDED", "FAILED", "STOPPED")
_WRITE_SECONDS = 0.005


class _Killed(BaseException):
    """Unwinds a job's greenlet. Its `finally` blocks find Ray out of reach, as after a SIGKILL."""


class Job:
    def __init__(self, ray, entrypoint):
        self.ray, self.id = ray, ray.new_id(8)
        self.status, self.message, self.logs = "PENDING", "", io.StringIO()
        # The packed order, or the address of an uploaded one.
        self.argument = entrypoint.rsplit(maxsplit=1)[1]
        self._greenlet, self._modules = greenlet(self._main), _modules(self)
        ray.clock.call_later(ray.random.uniform(*START_SECONDS), self._start)

    def kill(self, status="FAILED"):
        if self.status not in FINISHED:
            started = self.status == "RUNNING"
            self.status, self.message = status, "The job's process was killed."
            if started and getcurrent() is not self._greenlet:
                self._resume()

    def sleep(self, seconds):
        self.check_alive()
        self.ray.clock.call_later(seconds, self._resume)
        self._greenlet.parent.switch()
        self.check_alive()

    def check_alive(self):
        if self.status != "RUNNING":
            raise _Killed

    def _start(self):
        if self.status == "PENDING" and self.ray.hold_jobs:
            # Held jobs look again at the same moments, so that they start together.
            clock = self.ray.clock
            clock.call_at(math.floor(clock.time()) + 1 + self.ray.random.uniform(0, 0.02), self._start)
        elif self.status == "PENDING":
            self.status = "RUNNING"
            self._resume()

    def _main(self):
        with contextlib.suppress(_Killed):
            try:
                script.main(self.argument)
                self.status = "SUCCEEDED"
            except TimeoutError:
                self.status, self.message = "FAILED", traceback.format_exc()
            except Exception as error:
                # Only the wait for the lock may fail. Anything else is a bug in the script or in this file.
                self.status, self.message = "FAILED", traceback.format_exc()
                self.ray.clock.fail(error)

    def _resume(self):
        if self._greenlet.dead:
            return
        real_modules = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        real_sleep, time.sleep = time.sleep, self.sleep
        sys.modules.update(self._modules)
        try:
            with contextlib.redirect_stdout(self.logs):
                self._greenlet.parent = getcurrent()
                self._greenlet.switch()
        finally:
            time.sleep = real_sleep
            for name in self._modules:
                del sys.modules[name]
            sys.modules.update(real_modules)


class _RayApi:
    """The functions of Ray that the script calls, under Ray's own names."""

    def __init__(self, job):
        self._job, self._ray = job, job.ray

    def nodes(self):
        return [
            {
                "NodeID": node.id,
                "Alive": node.alive,
                "NodeManagerAddress": node.address,
                "NodeManagerHostname": node.pod,
                "Labels": dict(node.labels),
                "Resources": dict(node.total) if node.alive else {},
            }
            for node in self._ray.nodes.values()
        ]

    def available_resources_per_node(self):
        return {node: dict(+free) for node, free in self._ray.available().items()}

    def jobs(self):
        return [{"JobID": job.id, "IsDead": job.status != "RUNNING"} for job in self._ray.jobs.values()]

    def placement_group(self, bundles, strategy="PACK", name="", lifetime=None, bundle_label_selector=None):
        assert (strategy, lifetime) == ("PACK", "detached"), "no other kind of group is simulated"
        self._job.sleep(_WRITE_SECONDS)
        return _handle(
            bytes.fromhex(self._ray.create_group(bundles, name=name, selectors=bundle_label_selector).id)
        )

    def remove_placement_group(self, handle):
        self._job.sleep(_WRITE_SECONDS)
        self._ray.remove_group(self._ray.groups[handle.id.hex()])

    def placement_group_table(self, handle=None):
        if handle:
            return _table_row(self._ray.groups[handle.id.hex()])
        return {group.id: _table_row(group) for group in self._ray.groups.values()}

    def _internal_kv_get(self, key, *, namespace=None):
        return self._ray.kv.get((namespace, _text(key)))

    def _internal_kv_exists(self, key, *, namespace=None):
        return (namespace, _text(key)) in self._ray.kv

    def _internal_kv_list(self, prefix, *, namespace=None):
        return [
            key.encode()
            for space, key in self._ray.kv
            if space == namespace and key.startswith(_text(prefix))
        ]

    def _internal_kv_put(self, key, value, overwrite=True, *, namespace=None):
        self._job.sleep(_WRITE_SECONDS)
        existed = (namespace, _text(key)) in self._ray.kv
        if overwrite or not existed:
            self._ray.put(namespace, _text(key), value.encode() if isinstance(value, str) else value)
        return existed

    def _internal_kv_del(self, key, *, namespace=None):
        self._job.sleep(_WRITE_SECONDS)
        return int(self._ray.kv.pop((namespace, _text(key)), None) is not None)


def _modules(job):
    api = _RayApi(job)
    ray = SimpleNamespace(
        init=lambda **_: None,
        shutdown=lambda: None,
        nodes=api.nodes,
        get_runtime_context=lambda: SimpleNamespace(get_job_id=lambda: job.id),
        PlacementGroupID=bytes,
    )
    return {
        "ray": ray,
        "ray.util": api,
        "ray.util.placement_group": SimpleNamespace(PlacementGroup=_handle),
        "ray._private.state": api,
        "ray.experimental": SimpleNamespace(internal_kv=api),
    }


def _handle(group_id):
    return SimpleNamespace(id=group_id)


def _table_row(group):
    return {
        "placement_group_id": group.id,
        "name": group.name,
        "state": group.state,
        "bundles": dict(enumerate(map(dict, group.bundles))),
        "bundles_to_node_id": dict(enumerate(group.nodes)),
    }


def _text(key):
    return key.decode() if isinstance(key, bytes) else key
