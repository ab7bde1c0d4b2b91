"""Runs inside the Ray cluster: surveys it, and makes a placement's groups match an order.

The controller sends this file as a job, so it imports only Ray and the standard library, and runs on
every supported Ray and on Python 3.9. A job can outlive the controller that sent it, or start late:
each order runs under a cluster-wide lock, and one that has been overtaken is refused.

`orders.py` builds the orders. On plain Ray, the driver calls `run` itself.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

RESULT_MARK = "rlplacement-result:"
GROUP_PREFIX = "rlplacement/"
KV_NAMESPACE = "rlplacement"
_DELETED = b"deleted"
_LOCK = "lock"
# Beyond its own deadline, a holder is given this long before its lock is taken over.
_LOCK_SLACK_SECONDS = 300


def run(order: dict[str, Any]) -> dict[str, Any]:
    """Carries out an order in a process that is connected to Ray."""
    action = {"survey": _survey, "apply": _apply, "release": _release}[order["action"]]
    with _locked(order["deadline"]):
        return action(order)


def main(argument: str) -> None:
    """The job's entrypoint. The argument is a packed order, or the address of an uploaded one."""
    import ray

    ray.init(address="auto", namespace=KV_NAMESPACE, log_to_driver=False, logging_level="ERROR")
    if argument.startswith("gcs://"):
        package = _kv()._internal_kv_get(argument)
        _kv()._internal_kv_del(argument)
        argument = zipfile.ZipFile(io.BytesIO(package)).read("order").decode()
    result = run(json.loads(zlib.decompress(base64.b64decode(argument))))
    print(RESULT_MARK + base64.b64encode(zlib.compress(json.dumps(result).encode())).decode(), flush=True)
    # Left to the interpreter's exit, this would first sleep for half a second.
    ray.shutdown()


def _survey(order: dict[str, Any]) -> dict[str, Any]:
    import ray
    from ray._private.state import available_resources_per_node

    groups = _groups()
    available = available_resources_per_node()
    nodes = [
        {
            "id": node["NodeID"],
            "address": node["NodeManagerAddress"],
            "hostname": node["NodeManagerHostname"],
            "labels": node["Labels"],
            "total": _plain(node["Resources"]),
            "available": _plain(available.get(node["NodeID"], {})),
        }
        for node in ray.nodes()
        if node["Alive"]
    ]
    return {
        "outcome": "done",
        "nodes": nodes,
        "groups": groups,
        "published": _published(order["name"]),
        "sequence": _sequence(order["uid"]),
    }


def _apply(order: dict[str, Any]) -> dict[str, Any]:
    uid, value = order["uid"], order["published"]
    last, before = _sequence(uid), _published(order["name"])
    if last is None or order["sequence"] < last:
        return {"outcome": "overtaken", "sequence": last}
    ours = before is not None and before["uid"] == uid
    if before and not ours and not order["takeOver"] and before["reason"] != "Released":
        return {"outcome": "taken"}
    _put(f"sequence/{uid}", str(order["sequence"]))

    held = {group["name"]: group for group in _groups(uid)}
    wanted = {group["name"] for group in order["groups"]}
    fresh = [group for group in order["groups"] if group["bundles"] is not None]
    surplus = [group for name, group in held.items() if name not in wanted]
    if fresh or surplus:
        interim = before if before and ours else {**value, "plan": None, "generation": 0, "revision": 0}
        _publish(
            {**interim, "ready": False, "reason": "Reserving", "message": "the groups are being changed"}
        )
        # Created first, so that ours are already in the queue when the old ones free their GPUs.
        ids = [held[g["name"]]["id"] if g["name"] in held else _create(g, order["hosts"]) for g in fresh]
        _remove([group["id"] for group in surplus])
        pending = _await_groups(ids, order)
        if pending:
            _remove(ids)
            return {
                "outcome": "rolledBack",
                "pending": [g["key"] for i, g in enumerate(fresh) if ids[i] in pending],
            }
        held = {group["name"]: group for group in _groups(uid)}

    if value["ready"] and not all(_in_place(g, held.get(g["name"]), order["hosts"]) for g in order["groups"]):
        return {"outcome": "moved"}
    _publish(
        {**value, "groups": {g["key"]: held[g["name"]]["id"] for g in order["groups"] if g["name"] in held}}
    )
    return {"outcome": "done"}


def _release(order: dict[str, Any]) -> dict[str, Any]:
    """Frees all that deleted placements hold, and shuts out their late jobs."""
    for uid in order["uids"]:
        _kv()._internal_kv_put(f"sequence/{uid}", _DELETED, namespace=KV_NAMESPACE)
    for key in _kv()._internal_kv_list("placement/", namespace=KV_NAMESPACE):
        value = _published(key.decode()[len("placement/") :])
        if value and value["uid"] in order["uids"]:
            emptied: dict[str, Any] = {"plan": None, "spec": None, "nodes": None, "groups": {}, "broken": []}
            _publish({**value, **emptied, "ready": False, "reason": "Released", "message": "it was deleted"})
    prefixes = tuple(f"{GROUP_PREFIX}{uid}/" for uid in order["uids"])
    _remove([group["id"] for group in _groups() if group["name"].startswith(prefixes)])
    return {"outcome": "done"}


def _in_place(wanted: dict[str, Any], found: dict[str, Any] | None, hosts: list[Any]) -> bool:
    expected = [hosts[host]["id"] for host in wanted["hosts"]]
    return found is not None and found["state"] == "CREATED" and found["nodes"] == expected


def _create(group: dict[str, Any], hosts: list[Any]) -> str:
    from ray.util import placement_group

    handle = placement_group(
        group["bundles"],
        strategy="PACK",
        name=group["name"],
        lifetime="detached",
        bundle_label_selector=[dict([hosts[host]["pin"]]) for host in group["hosts"]],
    )
    return str(handle.id.hex())


def _await_groups(ids: list[str], order: dict[str, Any]) -> set[str]:
    """The groups still pending at the deadline, or as soon as one of their nodes has died."""
    import ray
    from ray.util import placement_group_table

    needed = {
        order["hosts"][h]["id"] for g in order["groups"] if g["bundles"] is not None for h in g["hosts"]
    }
    end = time.monotonic() + order["deadline"]
    pending, pause = list(ids), 0.02
    while True:
        pending = [each for each in pending if placement_group_table(_handle(each)).get("state") != "CREATED"]
        if not pending or time.monotonic() > end:
            return set(pending)
        if pause >= 1 and not needed <= {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
            return set(pending)
        time.sleep(pause)
        pause = min(pause * 1.5, 1)


def _remove(ids: list[str]) -> None:
    from ray.util import remove_placement_group

    for each in ids:
        remove_placement_group(_handle(each))


def _handle(group_id: str) -> Any:
    import ray
    from ray.util.placement_group import PlacementGroup

    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))


def _groups(uid: str | None = None) -> list[dict[str, Any]]:
    from ray.util import placement_group_table

    prefix = f"{GROUP_PREFIX}{uid}/" if uid else ""
    return [
        {
            "id": group_id,
            "name": group["name"],
            "state": group["state"],
            "bundles": [group["bundles"][index] for index in sorted(group["bundles"])],
            "nodes": [group["bundles_to_node_id"][index] for index in sorted(group["bundles"])],
        }
        for group_id, group in placement_group_table().items()
        if group["state"] != "REMOVED" and group["name"].startswith(prefix)
    ]


def _plain(resources: dict[str, float]) -> dict[str, float]:
    """Without the resources by which Ray tracks bundles, which end in a group's id."""
    return {
        name: amount
        for name, amount in resources.items()
        if not ("_group_" in name and len(name.rsplit("_", 1)[1]) == 36)
    }


def _kv() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


def _get(key: str) -> bytes | None:
    value: bytes | None = _kv()._internal_kv_get(key, namespace=KV_NAMESPACE)
    return value


def _put(key: str, value: str, *, overwrite: bool = True) -> bool:
    """Whether the key was new."""
    return not _kv()._internal_kv_put(key, value.encode(), overwrite=overwrite, namespace=KV_NAMESPACE)


def _sequence(uid: str) -> int | None:
    """That of the placement's last order; None once the placement is deleted."""
    value = _get(f"sequence/{uid}")
    return None if value == _DELETED else int(value or 0)


def _published(name: str) -> dict[str, Any] | None:
    try:
        value = json.loads(_get(f"placement/{name}") or b"")
    except ValueError:
        return None
    return value if isinstance(value, dict) and {"name", "uid", "reason"} <= value.keys() else None


def _publish(value: dict[str, Any]) -> None:
    _put(f"placement/{value['name']}", json.dumps(value))


@contextlib.contextmanager
def _locked(deadline: float) -> Iterator[None]:
    import ray

    job = ray.get_runtime_context().get_job_id()
    end = time.monotonic() + deadline + 30
    while True:
        me = json.dumps([uuid.uuid4().hex, job, time.time() + deadline + _LOCK_SLACK_SECONDS])
        keys = _try_lock(me)
        if keys:
            break
        if time.monotonic() > end:
            raise TimeoutError("another rlplacement job holds the cluster's lock")
        time.sleep(0.25)
    try:
        yield
    finally:
        for key in keys:
            _kv()._internal_kv_del(key, namespace=KV_NAMESPACE)


def _try_lock(me: str) -> list[str]:
    """The keys that make up the lock, if it is now ours.

    The store has no compare-and-swap, only put-if-absent. So a dead holder's key is left alone, and
    those who want to follow it race for a key that is named after it.
    """
    keys, first = [_LOCK], None
    while not _put(keys[-1], me, overwrite=False):
        holder = _get(keys[-1])
        if holder is None or _is_alive(holder):
            return []
        first = first or holder
        keys.append(f"{_LOCK}-after/{json.loads(holder)[0]}")
    if first is not None and _get(_LOCK) != first:
        # Another successor has come and gone meanwhile.
        _kv()._internal_kv_del(keys[-1], namespace=KV_NAMESPACE)
        return []
    return keys


def _is_alive(holder: bytes) -> bool:
    from ray._private.state import jobs

    _, job_id, expiry = json.loads(holder)
    return time.time() < expiry and any(job["JobID"] == job_id and not job["IsDead"] for job in jobs())
