"""Reads Ray's own tables. Nothing here schedules work or changes anything."""

import contextlib
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import ray
from ray.core.generated.gcs_pb2 import ActorTableData, PlacementGroupTableData
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.published import KV_NAMESPACE, Published, published_key, read_published
from rlplacement.client.errors import PlacementError


class GroupState(NamedTuple):
    # Ray's state: PENDING, CREATED, RESCHEDULING or REMOVED.
    state: str
    # By bundle index; None where the bundle is on no node.
    node_ids: tuple[str | None, ...]


class Actor(NamedTuple):
    """A live actor, of whatever job."""

    id: str
    name: str
    class_name: str
    node_id: str
    pid: int


def require_ray() -> None:
    if not ray.is_initialized():
        raise PlacementError("this process is not connected to Ray: call ray.init() first")


def published(name: str) -> Published | None:
    raw = internal_kv._internal_kv_get(published_key(name), namespace=KV_NAMESPACE)
    try:
        return read_published(raw) if raw else None
    except UnreadableFormat as error:
        raise PlacementError(f"placement {name!r}: {error}") from None


def published_names() -> list[str]:
    """Returns the names of the published placements that have not been released, in whatever format."""
    prefix = published_key("")
    names = []
    for key in internal_kv._internal_kv_list(prefix, namespace=KV_NAMESPACE):
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            if json.loads(internal_kv._internal_kv_get(key, namespace=KV_NAMESPACE))["reason"] != "Released":
                names.append(key.decode().removeprefix(prefix))
    return sorted(names)


# Handles are cached, because a handle fetches all of its bundles on first use.
@lru_cache(maxsize=2**16)
def group_handle(group_id: str) -> Any:
    """Unlike a look-up by name, this works from any namespace."""
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))


def group_states(group_ids: Iterable[str]) -> dict[str, GroupState]:
    return {group_id: _group_state(group_id) for group_id in group_ids}


def _group_state(group_id: str) -> GroupState:
    handle = group_handle(group_id)
    state, nodes = _read_group(handle) or ("REMOVED", {})
    if state == "REMOVED":
        return GroupState(state, ())
    return GroupState(state, tuple(nodes[index] or None for index in range(len(nodes))))


def _read_group(handle: Any) -> tuple[str, dict[int, str]] | None:
    """Ray's public call spends most of its time on dictionaries of each bundle's resources."""
    tables: Any = ray._private.state.state
    # Older Rays and drivers under Ray Client have no shorter way.
    if not (hasattr(tables, "_connect_and_get_accessor") and tables.gcs_options):
        table = ray.util.placement_group_table(handle)
        return (table["state"], table["bundles_to_node_id"]) if table else None
    if not (raw := tables._connect_and_get_accessor().get_placement_group_info(handle.id)):
        return None
    group = PlacementGroupTableData.FromString(raw)
    nodes = {bundle.bundle_id.bundle_index: bundle.node_id.hex() for bundle in group.bundles}
    return group.PlacementGroupState.Name(group.state), nodes


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def draining_nodes() -> dict[str, float]:
    """The nodes that are shutting down, each with its deadline in seconds since the epoch, or 0 for none."""
    deadlines = ray._private.state.state.get_draining_nodes()
    return {node_id: milliseconds / 1000 for node_id, milliseconds in deadlines.items()}


def is_alive(actor: Any) -> bool:
    """Reads what Ray has told this process of an actor that it has called before. It sends no request."""
    return actor._get_local_state() in (None, ActorTableData.ALIVE)


def live_actors() -> list[Actor]:
    # The public listing needs the dashboard, and is cut off in a large cluster.
    rows = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [
        Actor(row["ActorID"], row["Name"], row["ActorClassName"], row["Address"]["NodeID"], row["Pid"])
        for row in rows
    ]


def ray_version() -> tuple[int, ...]:
    return tuple(int(part) for part in ray.__version__.split(".")[:2])
