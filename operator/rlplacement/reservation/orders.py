"""Builds the orders that `script.py` carries out."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from rlplacement.api import names
from rlplacement.api.parsing import dump_spec
from rlplacement.api.plan import Plan
from rlplacement.api.published import Published, PublishedNode, encode_nodes
from rlplacement.api.record import Reservation, by_group, hosts_by_group
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.reservation.groups import group_names, placeholder_name, spare_key, spare_name
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.ray_resources import resources_of_bundles

Order = dict[str, Any]


class OrderResult(BaseModel, frozen=True):
    """How an order to apply or to release ended.

    overtaken    A later order has run, or the placement is deleted.
    taken        Another placement is published under this name.
    rolledBack   Some new groups stayed pending, so all of the new ones were removed.
    moved        A group is not where the order expects it, so nothing was published as Ready.
    """

    outcome: Literal["done", "overtaken", "taken", "rolledBack", "moved"]
    sequence: int | None = None
    # After a rollback, these are the keys of the groups that stayed pending, and of the old groups that
    # had already been removed to make room for them.
    pending: tuple[str, ...] = ()
    displaced: tuple[str, ...] = ()

    def describe_rollback(self) -> str:
        text = f"rolled back, as Ray left these groups pending: {some(self.pending)}"
        lost = f"; the old groups {some(self.displaced)} had made room, and are put back without their actors"
        return text + lost if self.displaced else text


def pin_plan(
    plan: Plan, hosts: Iterable[LiveHost], spec: PlacementSpec, *, generation: int, revision: int
) -> Reservation:
    pins = {host.name: host.pin for host in hosts}
    return Reservation(revision, generation, spec, plan, tuple(pins[host.name] for host in plan.hosts))


def survey_order(name: str, uid: str, *, deadline: float) -> Order:
    return {"action": "survey", "name": name, "uid": uid, "deadline": deadline}


def release_order(uids: Iterable[str], *, deadline: float) -> Order:
    """Frees these placements for good: no later order of theirs is carried out."""
    return {"action": "release", "uids": sorted(uids), "deadline": deadline}


def standby_order(inbox: str, *, idle_seconds: float) -> Order:
    """Has the job wait for further orders, which are uploaded to the address `inbox`."""
    return {"action": "standby", "inbox": inbox, "idleSeconds": idle_seconds}


def end_order() -> Order:
    """Ends a standby job between two orders."""
    return {"action": "end"}


def apply_order(
    heading: Published,
    reservation: Reservation | None,
    hosts: Sequence[LiveHost],
    *,
    create: Collection[str] = (),
    deadline: float,
    take_over: bool = True,
    keep_running: Iterable[LiveHost] = (),
) -> Order:
    """Makes the placement's groups those of the reservation, then publishes it with the rest of `heading`.

    The groups whose keys are in `create` are made, all or none, unless they are there already. Others
    of the reservation are left as they are, and the rest of the placement's are removed. Without
    `take_over`, the order is refused if another placement is published under the name.

    Each host in `keep_running` gets a placeholder: a group that takes nothing of use, so that Ray's
    autoscaler does not count the host as idle.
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
        "placeholders": [],
    }
    if reservation is None:
        return order
    plan, name_of = reservation.plan, group_names(heading.uid, reservation)
    node_ids = {host.name: host.ray.id for host in hosts}
    order["published"] |= {
        "generation": reservation.generation,
        "revision": reservation.revision,
        "spec": dump_spec(reservation.spec),
        "plan": reservation.encoded_plan,
        "nodes": encode_nodes(published_nodes(hosts)),
        "spares": [spare.host.name for spare in reservation.spares],
    }
    order["hosts"] = [
        {"id": node_ids.get(host.name), "pin": pin}
        for host, pin in zip(plan.hosts, reservation.pins, strict=True)
    ]
    resources = by_group(plan, resources_of_bundles(plan))
    order["groups"] = [
        {"key": key, "name": name_of[key], "hosts": own, "bundles": resources[key] if key in create else None}
        for key, own in hosts_by_group(plan).items()
    ]
    for spare in reservation.spares:
        key = spare_key(spare)
        order["groups"].append(
            {
                "key": key,
                "name": spare_name(heading.uid, spare),
                "hosts": [len(order["hosts"])],
                "bundles": [dict(spare.resources)] if key in create else None,
            }
        )
        order["hosts"].append({"id": node_ids.get(spare.host.name), "pin": spare.pin})
    for host in keep_running:
        order["placeholders"].append(
            {
                "name": placeholder_name(heading.uid, host.ray.id),
                "hosts": [len(order["hosts"])],
                # Every Ray node has 1 of this resource, and tasks ask for it only to choose a node.
                "bundles": [{f"node:{host.ray.address}": 0.001}],
            }
        )
        order["hosts"].append({"id": host.ray.id, "pin": (names.RAY_NODE_ID, host.ray.id)})
    return order


def published_nodes(hosts: Iterable[LiveHost]) -> list[PublishedNode]:
    """The head comes first. The rest follow by their `node-rank` labels, or else along the topology."""

    def order(host: LiveHost) -> tuple[object, ...]:
        label = host.ray.labels.get(names.NODE_RANK, "")
        rank = int(label) if label.isascii() and label.isdigit() else math.inf
        return not host.ray.head, rank, [domain or "" for domain in host.domains], host.name

    return [
        PublishedNode(
            h.name, h.ray.id, h.ray.address, h.domains, int(h.ray.total.get("GPU", 0)), h.ray.head, h.pin
        )
        for h in sorted(hosts, key=order)
    ]
