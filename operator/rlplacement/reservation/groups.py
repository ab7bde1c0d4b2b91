"""How a plan's groups are named in Ray.

A name holds the placement's UID, the group's key and a hash of its content, so that any job can tell
whose a group is and whether it is still wanted. Stored plans rely on the hash staying as it is.
"""

import hashlib
import json
from collections.abc import Sequence

from rlplacement.api.plan import Group
from rlplacement.api.record import Pin, Reservation, Spare
from rlplacement.reservation.script import GROUP_PREFIX, PLACEHOLDER_PREFIX, SPARE_PREFIX
from rlplacement.topology.ray_resources import bundle_resources


def group_name(uid: str, group: Group, pins: Sequence[Pin]) -> str:
    return _name(uid, group.key, [(pins[each.host], bundle_resources(each)) for each in group.bundles])


def spare_key(spare: Spare) -> str:
    """No group of a plan has such a key, as theirs end in a dash and a number."""
    return f"{SPARE_PREFIX}{_hash(spare.pin)}"


def spare_name(uid: str, spare: Spare) -> str:
    return _name(uid, spare_key(spare), [(spare.pin, spare.resources)])


def placeholder_name(uid: str, ray_node_id: str) -> str:
    return _name(uid, f"{PLACEHOLDER_PREFIX}{_hash(ray_node_id)}", ray_node_id)


def group_names(uid: str, reservation: Reservation) -> dict[str, str]:
    """The name in Ray of each of the plan's groups, by the group's key."""
    return {
        group.key: reservation.inherited_names.get(group.key) or group_name(uid, group, reservation.pins)
        for group in reservation.plan.groups
    }


def _name(uid: str, key: str, content: object) -> str:
    return f"{GROUP_PREFIX}{uid}/{key}/{_hash(content)}"


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]
