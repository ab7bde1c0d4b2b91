"""Chooses the hosts that `spec.repair.spareHostsPer` keeps empty."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import natural_order
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND
from rlplacement.topology.inventory import ROUNDING_ERROR, Host, Inventory
from rlplacement.topology.levels import Domains
from rlplacement.topology.ray_resources import resources_of_bundles, total_by_host


class SpareHost(NamedTuple):
    host: PlannedHost
    # What must be kept free on it: all of its GPUs, and what else the host that it could replace has in use.
    resources: dict[str, float]


def without_spares(spec: PlacementSpec, inventory: Inventory, plan: Plan | None) -> Inventory:
    """Leaves out the largest unused hosts of every domain, so that any plan on the rest has its spares.

    A domain keeps one fewer for each host that the plan has lost there, since that is what they are for.
    """
    if not spec.repair.spare_hosts_per:
        return inventory
    selectors = [each.node_selector for each in spec.components]
    unused = [
        host
        for host in _unused_hosts(inventory, plan)
        if any(selector is None or selector.matches(host.labels) for selector in selectors)
    ]
    # A spare is of most use on a node of its own, where it outlives the host that it is to replace.
    hosts_on_node = Counter(host.node for host in inventory.hosts)
    unused.sort(key=lambda host: (-host.gpus, -host.cpu, hosts_on_node[host.node]))
    live = {host.name for host in inventory.hosts}
    lost = [host.domains for host in plan.hosts if host.name not in live] if plan else []
    withheld: list[Host] = []
    for depth, count in _rules(spec, inventory.levels):
        have = Counter(path[:depth] for path in (*lost, *(host.domains for host in withheld)))
        names = {host.name for host in withheld}
        for host in unused:
            if host.name not in names and have[host.domains[:depth]] < count:
                have[host.domains[:depth]] += 1
                withheld.append(host)
    names = {host.name for host in withheld}
    return replace(inventory, hosts=tuple(host for host in inventory.hosts if host.name not in names))


def choose_spares(
    spec: PlacementSpec, plan: Plan, inventory: Inventory, current: Collection[str] = ()
) -> list[SpareHost]:
    """A spare must be able to replace the busiest host of its domain. The `current` ones stay if they can."""
    if not spec.repair.spare_hosts_per:
        return []
    names = (plan.hosts[at].name for at in plan.bundles.column("host").numbers)
    loads = total_by_host(zip(names, resources_of_bundles(plan), strict=True))
    selectors = defaultdict(list)
    for asked, planned in zip(spec.components, plan.components, strict=True):
        for position in set(planned.rows.column("host").numbers) if asked.node_selector else ():
            selectors[plan.hosts[position].name].append(asked.node_selector)
    kinds = {host.name: host.gpu_kind for host in inventory.hosts}
    busy_nodes = {host.node for host in plan.hosts}
    unused = _unused_hosts(inventory, plan)
    unused.sort(key=lambda host: (host.name not in current, host.node in busy_nodes, host.gpus))
    chosen: dict[str, SpareHost] = {}
    for depth, count in _rules(spec, plan.levels):
        have = Counter(each.host.domains[:depth] for each in chosen.values())
        by_load = sorted(plan.hosts, key=lambda host: (loads[host.name]["GPU"], loads[host.name]["CPU"]))
        busiest = {host.domains[:depth]: host.name for host in by_load}
        for host in unused:
            model = busiest.get(domain := host.domains[:depth])
            if model is None or host.name in chosen or have[domain] >= count:
                continue
            needs = {name: round(amount, 4) for name, amount in loads[model].items() if amount}
            has_unlike_gpus = len({kinds.get(model, UNKNOWN_KIND), host.gpu_kind} - {UNKNOWN_KIND}) > 1
            if "GPU" in needs and has_unlike_gpus and host.name not in current:
                continue
            if _has(host, needs) and all(each and each.matches(host.labels) for each in selectors[model]):
                have[domain] += 1
                needs |= {"GPU": float(host.gpus)} if "GPU" in needs else {}
                chosen[host.name] = SpareHost(PlannedHost(host.name, host.node, host.domains), needs)
    return list(chosen.values())


def missing_spares(spec: PlacementSpec, plan: Plan, spares: Iterable[PlannedHost]) -> dict[Domains, int]:
    """How many spares each of the plan's domains lacks, if any. A domain's key has its id last."""
    missing, spares = dict[Domains, int](), list(spares)
    for depth, count in _rules(spec, plan.levels):
        have = Counter(host.domains[:depth] for host in spares)
        used = dict.fromkeys(host.domains[:depth] for host in plan.hosts)
        missing |= {domain: count - have[domain] for domain in used if have[domain] < count}
    return missing


def _rules(spec: PlacementSpec, levels: Sequence[str]) -> list[tuple[int, int]]:
    """Each level's depth and count. The narrowest comes first, as its spares count for wider levels too."""
    asked = spec.repair.spare_hosts_per
    return [(depth, asked[level]) for depth, level in enumerate(levels, 1) if level in asked][::-1]


def _unused_hosts(inventory: Inventory, plan: Plan | None) -> list[Host]:
    """Last names come first, because a plan fills a domain from the front."""
    used = {host.name for host in plan.hosts} if plan else set()
    unused = (h for h in inventory.hosts if h.name not in used and h.takes_new_groups and not h.head)
    return sorted(unused, key=lambda host: natural_order(host.name), reverse=True)


def _has(host: Host, needs: dict[str, float]) -> bool:
    free = {**host.custom, "GPU": host.gpus, "CPU": host.cpu, "memory": host.memory}
    return all(free.get(name, 0) + ROUNDING_ERROR >= amount for name, amount in needs.items())
