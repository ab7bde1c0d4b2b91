"""How a plan's groups are named in Ray.

A name holds the placement's UID, the group's key and a hash of its content, so that any job can tell
whose a group is and whether it is still wanted. Stored plans rely on the hash staying as it is.
"""

import hashlib
import json
from collections.abc import Sequence

from rlplacement.api.plan import Group
from rlplacement.api.record import Pin, Reservation
from rlplacement.reservation.script import GROUP_PREFIX
from rlplacement.topology.ray_resources import bundle_resources


def group_name(uid: str, group: Group, pins: Sequence[Pin]) -> str:
    content = json.dumps(
        [(pins[each.host], bundle_resources(each)) for each in group.bundles], sort_keys=True
    )
    return f"{GROUP_PREFIX}{uid}/{group.key}/{hashlib.sha256(content.encode()).hexdigest()[:10]}"


def group_names(uid: str, reservation: Reservation) -> dict[str, str]:
    """The name in Ray of each of the plan's groups, by the group's key."""
    return {
        group.key: reservation.inherited_names.get(group.key) or group_name(uid, group, reservation.pins)
        for group in reservation.plan.groups
    }
