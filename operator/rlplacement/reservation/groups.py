"""How a plan's groups are named in Ray.

A name holds the placement's UID, the group's key and a hash of its content, so that any job can tell
whose a group is and whether it is still wanted. Stored plans rely on the hash staying as it is.
"""

import hashlib
import json
from functools import cache
from typing import Any

from rlplacement.api.plan import Bundle
from rlplacement.api.record import Reservation, Spare, by_group
from rlplacement.reservation.script import GROUP_PREFIX, PLACEHOLDER_PREFIX, SPARE_PREFIX
from rlplacement.topology.ray_resources import bundle_resources

_json = json.JSONEncoder(sort_keys=True).encode


def spare_key(spare: Spare) -> str:
    """No group of a plan has such a key, as theirs end in a dash and a number."""
    return f"{SPARE_PREFIX}{_hash(_json(spare.pin))}"


def spare_name(uid: str, spare: Spare) -> str:
    return _name(uid, spare_key(spare), [(spare.pin, spare.resources)])


def placeholder_name(uid: str, ray_node_id: str) -> str:
    return _name(uid, f"{PLACEHOLDER_PREFIX}{_hash(_json(ray_node_id))}", ray_node_id)


def group_names(uid: str, reservation: Reservation) -> dict[str, str]:
    """The name in Ray of each of the plan's groups, by the group's key."""

    plan, pins = reservation.plan, [f"[{_json(label)}, {_json(value)}]" for label, value in reservation.pins]

    @cache
    def resources(gpus: tuple[int, ...], *amounts: Any) -> str:
        return _json(bundle_resources(Bundle(0, gpus, *amounts)))

    # This is the JSON of each bundle's pin and resources, put together from parts that many bundles share.
    hosts, *contents = (each.cells() for each in plan.bundles.columns)
    bundles = map("[{}, {}]".format, map(pins.__getitem__, hosts), map(resources, *contents))
    return {
        key: reservation.inherited_names.get(key) or f"{GROUP_PREFIX}{uid}/{key}/{_hash(f'[{text}]')}"
        for key, own in by_group(plan, bundles).items()
        for text in [", ".join(own)]
    }


def _name(uid: str, key: str, content: object) -> str:
    return f"{GROUP_PREFIX}{uid}/{key}/{_hash(_json(content))}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
