"""The cost of an assignment, in the order that defines the best plan. Plain, not fast.

An assignment maps each component's name to the `Host` of each of its workers.
"""

from collections import Counter
from typing import NamedTuple


class Cost(NamedTuple):
    broken_preferences: int
    # Pairs of replicas that share a domain, though they would rather be spread.
    crowding: int
    # Both are widest level first, down to hosts.
    replica_domains: tuple[int, ...]
    job_domains: tuple[int, ...]


def near_domain(levels, host, level):
    """Equal for two hosts that are known to be close at this level."""
    depth = (*levels, "host").index(level)
    while depth < len(levels) and host.domains[depth] is None:
        depth += 1
    return host.domains[: depth + 1] if depth < len(levels) else host.name


def far_domain(levels, host, level):
    """Different for two hosts that are known to be apart at this level; None if that can't be known."""
    if level == "host":
        return host.node
    depth = levels.index(level)
    return host.domains[depth] and host.domains[: depth + 1]


def spanned(levels, hosts, level):
    return len({near_domain(levels, host, level) for host in hosts})


def runs(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def packings(component):
    """Each constraint that keeps a run of the component's ranks together, with the run's size."""
    whole = [(component.topology, component.workers)] if component.topology else []
    return whole + [(segment, segment.size) for segment in component.segments]


def job_preference(spec, levels):
    if spec.topology is not None:
        return spec.topology.preferred
    spreads = [each.spread for each in spec.components if each.spread]
    named = any("zone" in (spread.required, spread.preferred) for spread in spreads)
    return "zone" if "zone" in levels and not named else None


def replicas_by_domain(levels, component, hosts, level):
    replicas = runs(hosts, component.workers)
    return Counter(
        domain for each in replicas for domain in {far_domain(levels, host, level) for host in each}
    )


def far_from_peers(levels, hosts, targets, peers, level):
    """The number of workers that do not share a domain with all of their peers."""
    rows = zip(hosts, peers, strict=True)
    return sum(spanned(levels, [host, *(targets[peer] for peer in own)], level) > 1 for host, own in rows)


def cost(spec, levels, assignment, peers, count_per_host=False):
    """`count_per_host` also sums the domains of `perHostOf` replicas, which the planner leaves out."""
    everyone = [host for hosts in assignment.values() for host in hosts]
    wish = job_preference(spec, levels)
    broken = int(bool(wish) and spanned(levels, everyone, wish) > 1)
    crowding = 0
    replicas = []
    for component in spec.components:
        hosts = assignment[component.name]
        if count_per_host or not component.per_host_of:
            replicas += runs(hosts, component.workers)
        for constraint, size in packings(component):
            if constraint.preferred:
                broken += sum(spanned(levels, run, constraint.preferred) > 1 for run in runs(hosts, size))
        if component.spread and component.spread.preferred:
            counts = replicas_by_domain(levels, component, hosts, component.spread.preferred).values()
            broken += sum(count - 1 for count in counts)
            crowding += sum(count * (count - 1) // 2 for count in counts)
        if component.near and component.near.preferred:
            targets = assignment[component.near.component]
            broken += far_from_peers(levels, hosts, targets, peers[component.name], component.near.preferred)
    tree = (*levels, "host")
    return Cost(
        broken,
        crowding,
        tuple(sum(spanned(levels, replica, level) for replica in replicas) for level in tree),
        tuple(spanned(levels, everyone, level) for level in tree),
    )


def assignment_of(plan):
    return {each.name: [plan.hosts[worker.host] for worker in each.workers] for each in plan.components}


def cost_of_plan(spec, plan, count_per_host=False):
    peers = {each.name: [worker.peers for worker in each.workers] for each in plan.components}
    return cost(spec, plan.levels, assignment_of(plan), peers, count_per_host)
