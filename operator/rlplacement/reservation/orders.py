"""Builds the orders that `script.run` carries out."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rlplacement.api.parsing import dump_spec
from rlplacement.api.plan import Plan
from rlplacement.api.published import Published, encode_nodes
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.reservation.groups import bundle_resources, group_names
from rlplacement.reservation.hosts import LiveHost, published_nodes

Order = dict[str, Any]


def pinned(
    plan: Plan, hosts: Iterable[LiveHost], spec: PlacementSpec, *, generation: int, revision: int
) -> Reservation:
    pins = {host.name: host.pin for host in hosts}
    return Reservation(revision, generation, spec, plan, tuple(pins[host.name] for host in plan.hosts))


def survey_order(name: str, uid: str, *, deadline: float) -> Order:
    return {"action": "survey", "name": name, "uid": uid, "deadline": deadline}


def release_order(uids: Iterable[str], *, deadline: float) -> Order:
    """Frees these placements for good: no later order of theirs is carried out."""
    return {"action": "release", "uids": sorted(uids), "deadline": deadline}


def apply_order(
    heading: Published,
    reservation: Reservation | None,
    hosts: Sequence[LiveHost],
    *,
    create: Collection[str] = (),
    deadline: float,
    take_over: bool = True,
) -> Order:
    """Makes the placement's groups those of the reservation, then publishes it under the heading.

    The groups whose keys are in `create` are made, all or none, unless they are there already. Others
    of the reservation are left as they are, and the rest of the placement's are removed. Without
    `take_over`, the order is refused if another placement is published under the name.
    """
    order: Order = {
        "action": "apply",
        "name": heading.name,
        "uid": heading.uid,
        "sequence": heading.sequence,
        "deadline": deadline,
        "takeOver": take_over,
        "published": heading.model_dump(mode="json"),
        "hosts": [],
        "groups": [],
    }
    if reservation is None:
        return order
    plan, names = reservation.plan, group_names(heading.uid, reservation)
    node_ids = {host.name: host.ray.id for host in hosts}
    order["published"] |= {
        "generation": reservation.generation,
        "revision": reservation.revision,
        "spec": dump_spec(reservation.spec),
        "plan": reservation.encoded_plan,
        "nodes": encode_nodes(published_nodes(hosts)),
    }
    order["hosts"] = [
        {"id": node_ids.get(host.name), "pin": pin}
        for host, pin in zip(plan.hosts, reservation.pins, strict=True)
    ]
    order["groups"] = [
        {
            "key": group.key,
            "name": names[group.key],
            "hosts": [bundle.host for bundle in group.bundles],
            "bundles": [bundle_resources(bundle) for bundle in group.bundles]
            if group.key in create
            else None,
        }
        for group in plan.groups
    ]
    return order
