"""Describes a job that does not fit though no one sum is short: its parts compete for the same domains."""

from collections.abc import Iterator

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.refusal.wording import listed, number, quantity, the_best


def contention(spec: PlacementSpec, tree: DomainTree, shortages: Shortages) -> str:
    names = listed([each.name for each in spec.components], most=6)
    needs = listed(
        f"{quantity(resource, shortages.total(resource))} of the {number(resource, sum(free))} free"
        for resource, free in shortages.free.items()
        if resource.sort != "workers"
    )
    rules = list(_requirements(spec))
    under = f"with {listed(rules, most=8)}" if rules else "in whole workers on each host"
    levels = [each.required for one in spec.components for each in (*one.segments, one.topology) if each]
    levels += [pool.exclusive for pool in spec.pools]
    level = min(filter(None, levels), key=tree.depth_of, default=HOST_LEVEL)
    resource, free = next(iter(shortages.free.items()))
    offers = [sum(free[host] for host in tree.hosts_in[each]) for each in tree.at(tree.depth_of(level))]
    return (
        f"{names} {'need' if len(spec.components) > 1 else 'needs'} {needs}, {under}; "
        f"of the {level}s, {the_best(resource, offers, 4)} free"
    )


def _requirements(spec: PlacementSpec) -> Iterator[str]:
    for each in spec.components:
        yield from (
            f"each {s.size} ranks of {each.name} in one {s.required}" for s in each.segments if s.required
        )
        if each.topology and each.topology.required:
            yield f"each replica of {each.name} in one {each.topology.required}"
        if each.spread and each.spread.required:
            yield f"the replicas of {each.name} spread over different {each.spread.required}s"
        if each.near and each.near.required:
            yield f"{each.name} near {each.near.component} in one {each.near.required}"
        if each.per_host_of:
            yield f"{each.name} on each host of {each.per_host_of}"
        if each.node_selector:
            yield f"the nodeSelector of {each.name}"
    for pool in spec.pools:
        if pool.exclusive:
            yield f"the pool {pool.name} exclusive in its {pool.exclusive}s"
        if pool.hosts or pool.gpus_per_host:
            yield f"the shape of the pool {pool.name}"
    if spec.topology and spec.topology.required:
        yield f"the job in one {spec.topology.required}"
    for level, hosts in (spec.topology.max_hosts_per if spec.topology else {}).items():
        yield f"at most {counted(hosts, 'host')} per {level} (maxHostsPer)"
    if spec.max_workers_per_host:
        yield f"at most {counted(spec.max_workers_per_host, 'worker')} on a host (maxWorkersPerHost)"
