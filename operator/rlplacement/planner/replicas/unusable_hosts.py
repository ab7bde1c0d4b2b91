"""Keeps new groups off the hosts that take none, such as cordoned ones, where old groups may stay."""

from collections.abc import Mapping
from dataclasses import replace

from rlplacement.planner.inputs.held import held_on
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host, Inventory, RayAmounts


def inventories_to_try(inventory: Inventory, previous: Previous | None) -> list[Inventory]:
    """A replica that has been given up leaves no room on such a host.

    A broken group leaves its room there only if it fits elsewhere, as that is better than staying broken.
    """
    if previous is None or not (unusable := {h.name for h in inventory.hosts if not h.takes_new_groups}):
        return [inventory]
    plan, staying = previous.plan, previous.groups_in_use()
    healthy = staying.difference(previous.broken_groups)
    strict, lenient = (held_on(unusable, plan, groups) for groups in (healthy, staying))
    return [
        _with_room_for(held, inventory) for held in ([lenient] if strict == lenient else [strict, lenient])
    ]


def _with_room_for(held: Mapping[str, RayAmounts], inventory: Inventory) -> Inventory:
    hosts = [
        host if host.takes_new_groups else _with_at_most(host, held[host.name])
        for host in inventory.hosts
        if host.takes_new_groups or host.name in held
    ]
    return replace(inventory, hosts=tuple(hosts))


def _with_at_most(host: Host, amounts: RayAmounts) -> Host:
    return replace(
        host,
        gpus=min(host.gpus, round(amounts["GPU"])),
        cpu=min(host.cpu, round(amounts["CPU"], 4)),
        memory=min(host.memory, int(amounts["memory"])),
        custom={name: min(amount, round(amounts[name], 4)) for name, amount in host.custom.items()},
    )
