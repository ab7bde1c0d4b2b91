"""Keeps new groups off the hosts that take none, such as cordoned ones, where old groups may stay."""

from collections.abc import Iterable
from dataclasses import replace

from rlplacement.api.plan import Group, Plan
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host, Inventory, RayAmounts
from rlplacement.topology.ray_resources import bundle_resources, total_by_host


def inventories_to_try(inventory: Inventory, previous: Previous | None) -> list[Inventory]:
    """A replica that has been given up leaves no room on such a host.

    A broken group leaves its room there only if it fits elsewhere, as that is better than staying broken.
    """
    if previous is None or not [host for host in inventory.hosts if not host.takes_new_groups]:
        return [inventory]
    plan = previous.plan
    staying = [plan.groups[at] for at in sorted(previous.groups_in_use())]
    healthy = [group for group in staying if group.key not in previous.broken]
    strict, lenient = (_with_room_for(groups, plan, inventory) for groups in (healthy, staying))
    return [lenient] if strict == lenient else [strict, lenient]


def _with_room_for(groups: Iterable[Group], plan: Plan, inventory: Inventory) -> Inventory:
    bundles = (bundle for group in groups for bundle in group.bundles)
    held = total_by_host((plan.hosts[bundle.host].name, bundle_resources(bundle)) for bundle in bundles)
    hosts = (
        host if host.takes_new_groups else _with_at_most(host, held[host.name])
        for host in inventory.hosts
        if host.takes_new_groups or host.name in held
    )
    return replace(inventory, hosts=tuple(hosts))


def _with_at_most(host: Host, amounts: RayAmounts) -> Host:
    return replace(
        host,
        gpus=min(host.gpus, round(amounts["GPU"])),
        cpu=min(host.cpu, round(amounts["CPU"], 4)),
        memory=min(host.memory, int(amounts["memory"])),
        custom={name: min(amount, round(amounts[name], 4)) for name, amount in host.custom.items()},
    )
