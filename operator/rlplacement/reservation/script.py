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
import re
import time
import uuid
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

RESULT_MARK = "rlplacement-result:"
GROUP_PREFIX = "rlplacement/"
SPARE_PREFIX = "spare."
PLACEHOLDER_PREFIX = "placeholder."
KV_NAMESPACE = "rlplacement"
# Ray's autoscaler counts no driver in a namespace with this prefix, so ours keep no idle cluster running.
_JOB_NAMESPACE = "_ray_internal_rlplacement"
_GROUP_NAME = re.compile(GROUP_PREFIX + r"([^/]+)/[^/]+/[0-9a-f]{10}")
_SPARE_NAME = re.compile(rf"{GROUP_PREFIX}[^/]+/{re.escape(SPARE_PREFIX)}[0-9a-f]+/.*")
_DELETED = b"deleted"
_LOCK = "lock"
# A job that holds the lock gets this long beyond its own deadline before another takes the lock over.
_LOCK_SLACK_SECONDS = 300
_ROUNDING_ERROR = 1e-6
_INBOX_POLL_SECONDS = 0.05
# The controller fetches the whole log for each result, so a standby job ends before its log is long.
_MAX_LOG_BYTES = 2**20


def run(order: dict[str, Any]) -> dict[str, Any]:
    """Carries out an order in a process that is connected to Ray."""
    action = {"survey": _survey, "apply": _apply, "release": _release}[order["action"]]
    # A survey for no placement only feeds a poll, which must not wait for another job to end.
    with contextlib.nullcontext() if order.get("uid") == "" else _locked(order["deadline"]):
        return action(order)


def owner_of(group_name: str) -> str | None:
    """The UID of the placement that made this group. A name that only resembles ours has no owner."""
    match = _GROUP_NAME.fullmatch(group_name)
    return match[1] if match else None


def is_placeholder(group_name: str) -> bool:
    """Whether it is a group that only keeps Ray's autoscaler from an idle host. See `orders.apply_order`."""
    return owner_of(group_name) is not None and group_name.split("/")[2].startswith(PLACEHOLDER_PREFIX)


def main(argument: str) -> None:
    """The job's entrypoint. The argument is a packed order, or the address of an uploaded one."""
    import ray

    ray.init(address="auto", namespace=_JOB_NAMESPACE, log_to_driver=False, logging_level="ERROR")
    order = _take_upload(argument) if argument.startswith("gcs://") else _unpack(argument)
    if order["action"] == "standby":
        _stand_by(order["inbox"], order["idleSeconds"])
    else:
        print(_result_line(order), flush=True)
    # Left to the interpreter's exit, this would first sleep for half a second.
    ray.shutdown()


def _stand_by(inbox: str, idle_seconds: float) -> None:
    """Carries out each order that is uploaded to `inbox`, until it is told to end or has long had none."""
    printed, last_order_at = 0, time.monotonic()
    while printed < _MAX_LOG_BYTES and time.monotonic() - last_order_at < idle_seconds:
        if not _kv()._internal_kv_exists(inbox):
            time.sleep(_INBOX_POLL_SECONDS)
            continue
        order = _take_upload(inbox)
        if order["action"] == "end":
            return
        line = order["id"] + _result_line(order)
        print(line, flush=True)
        printed, last_order_at = printed + len(line), time.monotonic()


def _take_upload(address: str) -> Any:
    package = _kv()._internal_kv_get(address)
    _kv()._internal_kv_del(address)
    return _unpack(zipfile.ZipFile(io.BytesIO(package)).read("order").decode())


def _unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _result_line(order: dict[str, Any]) -> str:
    return RESULT_MARK + base64.b64encode(zlib.compress(json.dumps(run(order)).encode())).decode()


def _survey(order: dict[str, Any]) -> dict[str, Any]:
    return {
        "groups": _groups(),
        "nodes": _nodes(),
        "published": _published(order["name"]),
        "sequence": _sequence(order["uid"]),
    }


def _nodes() -> list[dict[str, Any]]:
    import ray
    from ray._private.state import available_resources_per_node

    available = available_resources_per_node()
    return [
        {
            "id": node["NodeID"],
            "address": node["NodeManagerAddress"],
            "hostname": node["NodeManagerHostname"],
            "labels": node["Labels"],
            "total": _without_bundle_resources(node["Resources"]),
            "available": _without_bundle_resources(available.get(node["NodeID"], {})),
        }
        for node in ray.nodes()
        if node["Alive"]
    ]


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
    # Nothing waits for a placeholder. It stays pending only if its host has died.
    for group in order["placeholders"]:
        if held.pop(group["name"], None) is None:
            _create(group, order["hosts"])
    old_placeholders = [held.pop(name)["id"] for name in list(held) if is_placeholder(name)]
    wanted = {group["name"] for group in order["groups"]}
    new = [group for group in order["groups"] if group["bundles"] is not None]
    old = [group for name, group in held.items() if name not in wanted]
    # Groups that are only added change nothing that drivers use.
    in_use = before.get("groups") if before and ours and before.get("ready") else None
    if _without_spares(old) or any(in_use is None or g["key"] in in_use for g in _without_spares(new)):
        interim = before if before and ours else {**value, "plan": None, "generation": 0, "revision": 0}
        _publish(
            {**interim, "ready": False, "reason": "Reserving", "message": "the groups are being changed"}
        )
    if new or old:
        pending, displaced = _create_all_or_none(new, old, held, order)
        if pending:
            return {"outcome": "rolledBack", "pending": pending, "displaced": displaced}
        held = {group["name"]: group for group in _groups(uid)}
    _remove(old_placeholders)

    groups = _without_spares(order["groups"])
    if value["ready"] and not all(_is_in_place(g, held.get(g["name"]), order["hosts"]) for g in groups):
        return {"outcome": "moved"}
    _publish({**value, "groups": {g["key"]: held[g["name"]]["id"] for g in groups if g["name"] in held}})
    return {"outcome": "done"}


def _without_spares(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drivers start nothing in the groups that hold spare hosts, so those may change at any time."""
    return [group for group in groups if not _SPARE_NAME.fullmatch(group["name"])]


def _release(order: dict[str, Any]) -> dict[str, Any]:
    """Frees all that deleted placements hold, and shuts out their late jobs."""
    for uid in order["uids"]:
        _kv()._internal_kv_put(f"sequence/{uid}", _DELETED, namespace=KV_NAMESPACE)
    for key in _kv()._internal_kv_list("placement/", namespace=KV_NAMESPACE):
        value = _published(key.decode(errors="replace")[len("placement/") :])
        if value and value["uid"] in order["uids"]:
            emptied: dict[str, Any] = dict.fromkeys(("plan", "spec", "full_spec", "nodes"))
            emptied.update(groups={}, broken=[], at_risk=[], moves={}, spares=[])
            _publish({**value, **emptied, "ready": False, "reason": "Released", "message": "it was deleted"})
    _remove([group["id"] for group in _groups() if group["owner"] in order["uids"]])
    return {"outcome": "done"}


def _is_in_place(wanted: dict[str, Any], found: dict[str, Any] | None, hosts: list[Any]) -> bool:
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


def _create_all_or_none(
    new: list[dict[str, Any]], old: list[dict[str, Any]], held: dict[str, Any], order: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Replaces the old groups by the new ones, and keeps each old one for as long as it can.

    Returns the keys of the new groups that stayed pending, and of the old ones that had to go early.
    """
    from ray.util import placement_group_table

    hosts, began, pause = order["hosts"], time.monotonic(), 0.02
    needed_nodes = {hosts[host]["id"] for group in new for host in group["hosts"]}
    in_the_way = _groups_in_the_way(new, old, hosts, stalled=False)
    # The new groups are created first, so that they are already in Ray's queue when room comes free.
    ids = {g["key"]: held[g["name"]]["id"] if g["name"] in held else _create(g, hosts) for g in new}
    pending, displaced = dict(ids), {}
    while True:
        _remove([group["id"] for group in in_the_way])
        displaced.update({group["id"]: group["name"].split("/")[2] for group in in_the_way})
        old, in_the_way = [group for group in old if group["id"] not in displaced], []
        pending = {
            k: v for k, v in pending.items() if placement_group_table(_handle(v))["state"] != "CREATED"
        }
        waited = time.monotonic() - began
        node_died = pause >= 1 and not needed_nodes <= {node["id"] for node in _nodes()}
        if not pending or waited > order["deadline"] or node_died:
            break
        # Ray's count of free resources lags, so just after a removal it would make us remove too much.
        stalled = waited > order["deadline"] / 2
        if pause >= 1 and (stalled or not displaced):
            in_the_way = _groups_in_the_way(
                [g for g in new if g["key"] in pending], old, hosts, stalled=stalled
            )
        time.sleep(pause)
        pause = min(pause * 1.5, 1)
    _remove(list(ids.values()) if pending else [group["id"] for group in old])
    return list(pending), list(displaced.values())


def _groups_in_the_way(
    new: list[dict[str, Any]], old: list[dict[str, Any]], hosts: list[Any], *, stalled: bool
) -> list[dict[str, Any]]:
    """The old groups whose resources the new ones need, or none if removing them would not be enough.

    Amounts can add up and still not fit, as when GPUs are partly used. So once the new groups have
    `stalled`, every old group that holds a resource of theirs on one of their nodes is in the way.
    """
    if not (new and old):
        return []
    nodes, groups = {node["id"]: node for node in _nodes()}, _groups()
    new_names, old_ids = {group["name"] for group in new}, {group["id"] for group in old}
    lacking = _amounts([{**group, "nodes": [hosts[host]["id"] for host in group["hosts"]]} for group in new])
    reserved, have_already = _amounts(groups), _amounts([g for g in groups if g["name"] in new_names])
    for key in lacking:
        node, name = nodes.get(key[0], {"available": {}, "total": {}}), key[1]
        free = min(node["available"].get(name, 0), node["total"].get(name, 0) - reserved[key])
        lacking[key] -= free + have_already[key]
    found = []
    # Broken groups go first, because they run nothing of use.
    for group in sorted((g for g in groups if g["id"] in old_ids), key=lambda g: g["state"] == "CREATED"):
        useful = {key: amount for key, amount in _amounts([group]).items() if key in lacking}
        if any(stalled or lacking[key] > _ROUNDING_ERROR for key in useful):
            found.append(group)
            lacking.update({key: lacking[key] - amount for key, amount in useful.items()})
    return found if all(amount <= _ROUNDING_ERROR for amount in lacking.values()) else []


def _amounts(groups: list[dict[str, Any]]) -> dict[tuple[str, str], float]:
    """Sums the groups' bundles by node and resource."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for group in groups:
        for index, node in enumerate(group["nodes"]):
            for name, amount in group["bundles"][index].items():
                totals[node, name] += amount
    return totals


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

    return [
        {
            "id": group_id,
            "name": group["name"],
            "owner": owner_of(group["name"]),
            "state": group["state"],
            "bundles": [group["bundles"][index] for index in sorted(group["bundles"])],
            "nodes": [group["bundles_to_node_id"][index] for index in sorted(group["bundles"])],
        }
        for group_id, group in placement_group_table().items()
        if group["state"] != "REMOVED" and uid in (None, owner_of(group["name"]))
    ]


def _without_bundle_resources(resources: dict[str, float]) -> dict[str, float]:
    """Ray tracks bundles as resources whose names end in the group's id."""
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
    """Returns whether the key was new."""
    return not _kv()._internal_kv_put(key, value.encode(), overwrite=overwrite, namespace=KV_NAMESPACE)


def _sequence(uid: str) -> int | None:
    """The sequence number of the placement's last order, or None once the placement is deleted."""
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
        keys.append(f"{_LOCK}-after/{_read_holder(holder)[0] or len(keys)}")
    if first is not None and _get(_LOCK) != first:
        # Another successor has come and gone meanwhile.
        _kv()._internal_kv_del(keys[-1], namespace=KV_NAMESPACE)
        return []
    return keys


def _read_holder(holder: bytes) -> tuple[str, str, float]:
    """The holder's own id, its Ray job and its expiry. Whatever else was put under the key has expired."""
    try:
        holder_id, job_id, expiry = json.loads(holder)
        return holder_id, job_id, float(expiry)
    except (ValueError, TypeError):
        return "", "", 0


def _is_alive(holder: bytes) -> bool:
    from ray._private.state import jobs

    _, job_id, expiry = _read_holder(holder)
    return time.time() < expiry and any(job["JobID"] == job_id and not job["IsDead"] for job in jobs())
