"""What a placement publishes inside Ray, where drivers read it with no Kubernetes credentials.

It is one JSON value in Ray's internal key-value store. Drivers may be older than the operator, so
fields are only ever added, and readers ignore those that they don't know.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack

FORMAT = 1
KV_NAMESPACE = "rlplacement"
# A driver reserved such a placement itself. It has no Kubernetes object, so the controller leaves it alone.
LOCAL_UID_PREFIX = "local-"


def published_key(name: str) -> str:
    return f"placement/{name}"


class PublishedNode(NamedTuple):
    """A live Ray node."""

    # The host's name, as in the plan.
    name: str
    ray_node_id: str
    address: str
    domains: tuple[str | None, ...]
    # All of its GPUs, in use or not.
    gpus: int
    head: bool
    # The Ray label, with its value, that selects only this node, and if possible its replacement too.
    pin: tuple[str, str]


def encode_nodes(nodes: Iterable[PublishedNode]) -> str:
    return pack(list(nodes))


def decode_nodes(text: str) -> tuple[PublishedNode, ...]:
    rows = unpack(text)
    try:
        return tuple(
            PublishedNode(name, ray_node_id, address, tuple(domains), gpus, head, (pin[0], pin[1]))
            for name, ray_node_id, address, domains, gpus, head, pin, *_ in rows
        )
    except (ValueError, LookupError, TypeError) as error:
        raise UnreadableFormat(f"the published nodes cannot be read: {error}") from None


class HostAtRisk(BaseModel, frozen=True):
    """A host of the plan, or the head, whose node may go soon."""

    host: str
    node: str
    cause: str


class Move(BaseModel, frozen=True):
    """The notice that an evacuation will move a group, as soon as the group has no live actors."""

    # The group is moved at this time, in seconds since the epoch, even if its actors still run.
    deadline: float
    # Whether all is prepared, so that a driver gains nothing by working on. Until then, it may.
    due: bool


class Published(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    name: str
    uid: str
    # Rises with every change to this value; the script refuses a lower one.
    sequence: int
    # The plan below is reserved and checked. It stays true while a later edit is refused.
    ready: bool
    # The reason and message of the `Ready` condition, which refer to `observed_generation`.
    reason: str
    message: str = ""
    observed_generation: int
    # The generation that the plan was made for, and the plan's revision; 0 with no plan.
    generation: int = 0
    revision: int = 0
    # The spec that the plan was made for, as plain data.
    spec: dict[str, Any] | None = None
    # From `encode_plan`.
    plan: str | None = None
    # From `encode_nodes`: every live node in node-rank order, the head first.
    nodes: str | None = None
    # Placement group ids in hex, by group key. The script fills them in.
    groups: dict[str, str] = {}
    # The keys of groups that have lost a host.
    broken: tuple[str, ...] = ()
    at_risk: tuple[HostAtRisk, ...] = ()
    # By group key. These come and go with no new revision.
    moves: dict[str, Move] = {}
    # The names of the spare hosts, which also change with no new revision.
    spares: tuple[str, ...] = ()


def read_published(raw: bytes) -> Published:
    try:
        data = json.loads(raw)
        if data["format"] == FORMAT:
            # A stored value may have the whole spec under `full_spec`, and only a part of it under `spec`.
            return Published.model_validate(data | {"spec": data.get("full_spec") or data.get("spec")})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableFormat(f"the published placement cannot be read: {error}") from None
    raise UnreadableFormat(f"the placement is published in format {data['format']}; upgrade rlplacement")
