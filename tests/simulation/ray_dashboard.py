"""Ray's HTTP API, and a stand-in for the aiohttp session through which the controller calls it."""

import contextlib
import itertools
import json
import re
from functools import partial
from types import SimpleNamespace

import aiohttp

from e2e.chaos.proxy import NONSENSE
from tests.simulation.network import Call, Disturbed
from tests.simulation.ray_jobs import FINISHED, Job

_DEFAULT_LIMIT = 100
# `urlsplit` caches 128 results, which would make each call dearer in a benchmark of many clusters.
_URL = re.compile(r"http://(.+):\d+(/.*)")


class Session:
    def __init__(self, caller, network, rays):
        self._caller, self._network, self._rays = caller, network, rays
        self._nonsense, self._keys = itertools.cycle(NONSENSE), {}

    def _ray_at(self, address):
        """Searching only once keeps a benchmark of many clusters from timing this stand-in."""
        ray = self._rays.get(self._keys.get(address))
        if ray is None or ray.address != address:
            self._keys = {each.address: key for key, each in self._rays.items()}
        return self._rays.get(self._keys.get(address))

    @contextlib.asynccontextmanager
    async def request(self, method, url, *, params=None, headers=None, json=None, data=None, **_):
        address, path = _URL.fullmatch(url).groups()
        ray = self._ray_at(address)
        body = json if data is None else data
        deliver = partial(serve, ray, method, path, params or {}, headers or {}, body)
        call = Call(self._caller, "dashboard", method, path, body, deliver, ray and ray.name)
        try:
            status, reply = await self._network.carry(call)
        except Disturbed as problem:
            if problem.mode == "silent":
                raise TimeoutError from None
            if problem.mode == "down":
                raise aiohttp.ClientConnectionError from None
            status, reply = next(self._nonsense) if problem.mode == "nonsense" else (problem.mode, b"")

        async def chunks():
            yield reply

        yield SimpleNamespace(status=status, content=SimpleNamespace(iter_any=chunks))


def serve(ray, method, path, params, headers, body):
    if ray is None or not ray.running:
        raise Disturbed("down")
    if not ray.token and "X-Ray-Authorization" in headers:
        return 401, b""
    if ray.token and headers.get("X-Ray-Authorization") != f"Bearer {ray.token}":
        return 403 if "X-Ray-Authorization" in headers else 401, b""
    status, reply = _route(ray, method, path.strip("/").split("/"), params, body)
    return status, json.dumps(reply).encode()


def _route(ray, method, path, params, body):
    match method, path:
        case "GET", ["api", "version"]:
            return 200, {"ray_version": ray.version, "session_name": ray.session}
        case "GET", ["api", "v0", kind]:
            return 200, {"data": {"result": _listing(ray, kind, params)}}
        case "GET", ["nodes"]:
            raylets = ({"nodeId": node.id, "instanceId": node.pod} for node in ray.nodes.values())
            return 200, {"data": {"summary": [{"raylet": raylet} for raylet in raylets]}}
        case "PUT", ["api", "packages", "gcs", name]:
            ray.put(None, f"gcs://{name}", body)
            return 200, None
        case "GET", ["api", "jobs"]:
            return 200, [{"submission_id": name, "status": job.status} for name, job in ray.jobs.items()]
        case "POST", ["api", "jobs"]:
            if body["submission_id"] in ray.jobs:
                return 500, None
            ray.jobs[body["submission_id"]] = Job(ray, body["entrypoint"])
            return 200, {"submission_id": body["submission_id"]}
        case _, ["api", "jobs", name, *rest] if name in ray.jobs:
            return _route_job(ray, method, name, rest)
        case "GET", ["api", "jobs", name] if record := ray.kv.get(("job", f"_ray_internal_job_info_{name}")):
            return 200, json.loads(record)
    return 404, None


def _route_job(ray, method, name, path):
    job = ray.jobs[name]
    match method, path:
        case "GET", []:
            return 200, {"status": job.status, "message": job.message}
        case "GET", ["logs"]:
            return 200, {"logs": job.logs.getvalue()}
        case "POST", ["stop"]:
            job.kill("STOPPED")
            return 200, {"stopped": True}
        case "DELETE", [] if job.status in FINISHED:
            del ray.jobs[name]
            return 200, {"deleted": True}
    return 500, None


def _listing(ray, kind, params):
    """Ray filters before it cuts a list off only if the test is for equality, and never for groups."""
    things, as_row = {
        "nodes": (ray.nodes, _node_row),
        "placement_groups": (ray.groups, _group_row),
        "actors": (ray.actors, _actor_row),
        "tasks": (ray.tasks, lambda task, _: {"state": task.state, "node_id": task.node}),
    }[kind]

    def passes(thing):
        if "filter_keys" not in params:
            return True
        assert params["filter_keys"] == "state", "no other filter is simulated"
        return (_state(thing) == params["filter_values"]) == (params["filter_predicates"] == "=")

    at_source = kind != "placement_groups" and params.get("filter_predicates") == "="
    fetched = [each for each in things.values() if not at_source or passes(each)][: ray.row_limit]
    passed = list(filter(passes, fetched))
    detail = params.get("detail") in ("1", "true", "True")
    return {
        "total": len(things),
        "num_after_truncation": len(fetched),
        "num_filtered": len(passed),
        "result": [as_row(each, detail) for each in passed[: int(params.get("limit", _DEFAULT_LIMIT))]],
    }


def _state(thing):
    return getattr(thing, "state", None) or ("ALIVE" if thing.alive else "DEAD")


def _node_row(node, _):
    return {
        "node_id": node.id,
        "node_ip": node.address,
        "state": _state(node),
        "is_head_node": node.head,
        "labels": node.labels,
        "resources_total": node.total,
    }


def _group_row(group, detail):
    row = {"placement_group_id": group.id, "name": group.name, "state": group.state}
    if detail:
        row["bundles"] = [
            {"bundle_id": {"bundle_index": index}, "unit_resources": bundle, "node_id": group.nodes[index]}
            for index, bundle in enumerate(group.bundles)
        ]
    return row


def _actor_row(actor, detail):
    row = {"actor_id": actor.id, "name": actor.name, "state": actor.state, "pid": actor.pid}
    row["node_id"] = actor.node or None
    if detail:
        row["placement_group_id"] = actor.group.id if actor.group else None
        suffix = f"_group_{actor.group.id}" if actor.group else ""
        row["required_resources"] = {name + suffix: amount for name, amount in actor.resources.items()}
    return row
