"""Lets a plan heal that took the like-numbered domains of two fabrics for one, as a stored plan may have."""

from collections import defaultdict
from dataclasses import replace

from rlplacement.api.plan import Plan
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import PARENT_KEYS


def in_domains_of(plan: Plan, inventory: Inventory) -> Inventory:
    """Gives the domains the ids that they have in the plan, if it joins fabrics. Any other changes nothing.

    By today's ids such a plan breaks its own constraints, so no repair of it could leave its groups in place.
    """
    keys = set(PARENT_KEYS.values())
    on_fabrics = {host.name: host for key in keys for host in inventory.hosts if key in host.labels}
    # For each domain of the plan, by its depth and id, the hosts that are still on their nodes.
    members: dict[tuple[int, str], list[Host]] = defaultdict(list)
    for planned in plan.hosts if on_fabrics and plan.levels == inventory.levels else ():
        if (host := on_fabrics.get(planned.name)) and host.node == planned.node:
            for depth, domain in enumerate(planned.domains):
                if domain and host.domains[depth]:
                    members[depth, domain].append(host)

    def is_split_by_fabric(depth: int, hosts: list[Host]) -> bool:
        places = {(host.domains[depth], tuple(map(host.labels.get, keys))) for host in hosts}
        return 1 < len(places) == len({place[0] for place in places}) == len({place[1] for place in places})

    if not any(is_split_by_fabric(depth, hosts) for (depth, _), hosts in members.items()):
        return inventory
    ids = {
        (depth, host.domains[depth]): domain for (depth, domain), hosts in members.items() for host in hosts
    }
    hosts = (
        replace(host, domains=tuple(ids.get(place, place[1]) for place in enumerate(host.domains)))
        for host in inventory.hosts
    )
    return replace(inventory, hosts=tuple(hosts))
