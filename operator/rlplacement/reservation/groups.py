"""How a plan's groups are named and sized in Ray.

A name holds the placement's UID, the group's key and a hash of its content, so that any job can tell
whose a group is and whether it is still wanted. Stored plans rely on the hash staying as it is.
"""

import hashlib
import json
from collections.abc import Sequence

from rlplacement.api.plan import Bundle, Group
from rlplacement.api.record import Pin, Reservation
from rlplacement.reservation.script import GROUP_PREFIX


def bundle_resources(bundle: Bundle) -> dict[str, float]:
    amounts = {"GPU": len(bundle.gpus), "CPU": bundle.cpu, "memory": bundle.memory, **dict(bundle.custom)}
    return {name: round(float(amount), 4) for name, amount in amounts.items() if amount}


def group_name(uid: str, group: Group, pins: Sequence[Pin]) -> str:
    content = json.dumps(
        [(pins[each.host], bundle_resources(each)) for each in group.bundles], sort_keys=True
    )
    return f"{GROUP_PREFIX}{uid}/{group.key}/{hashlib.sha256(content.encode()).hexdigest()[:10]}"


def group_names(uid: str, reservation: Reservation) -> dict[str, str]:
    """By group key."""
    return {
        group.key: reservation.inherited_names.get(group.key) or group_name(uid, group, reservation.pins)
        for group in reservation.plan.groups
    }


def owner_of(name: str) -> str | None:
    """The UID of the placement that made this group, if one did."""
    return name.split("/")[1] if name.startswith(GROUP_PREFIX) else None
