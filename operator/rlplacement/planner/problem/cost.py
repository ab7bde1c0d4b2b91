"""Computes the cost of an assignment. Costs compare as tuples, so the first difference decides."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rlplacement.api.spec import Component
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.history import WorkerHosts
from rlplacement.planner.inputs.request import PlanRequest

# These are the positions in a cost. From SPANS on, it has one term for each level with the domains that
# replicas span, then one for each level with the domains that the job spans.
REBUILT, MOVED, BROKEN, UNEVEN, SPANS = range(5)


class Assignment(NamedTuple):
    """What a search finds: a host for each worker, with no bundles or groups yet."""

    cost: tuple[int, ...]
    # For each level, what is free in the domains used. It only decides between equal costs.
    slack: tuple[int, ...]
    hosts: WorkerHosts
    broken_preferences: tuple[str, ...]

    @property
    def key(self) -> tuple[int, ...]:
        return self.cost + self.slack

    def host_counts(self) -> dict[str, int]:
        return {name: len(set(hosts)) for name, hosts in self.hosts.items()}


class _Preference(NamedTuple):
    level: str
    times_broken: int
    text: str


def evaluate(request: PlanRequest, hosts: WorkerHosts) -> Assignment:
    tree = request.tree
    rebuilt = moved = uneven = 0
    if history := request.history:
        groups = history.moved_ranks(hosts)
        rebuilt, moved = sum(history.keepable.get(group, 0) for group in set(groups)), len(groups)
    broken: list[_Preference] = []
    spans = [0] * tree.host_depth
    for name, component in request.components.items():
        own, workers = hosts[name], component.spec.workers
        replicas = [set(own[start : start + workers]) for start in range(0, len(own), workers)]
        ends = list(zip(map(min, replicas), map(max, replicas), replicas, strict=True))
        for level, of in enumerate(tree.domain_of[1:-1]):
            # The hosts of a domain are consecutive, so a replica whose ends are in one is wholly in it.
            spans[level] += sum(
                [1 if of[low] == of[high] else len({of[h] for h in r}) for low, high, r in ends]
            )
        spans[-1] += sum(map(len, replicas)) if request.counts_replica_hosts else 0
        broken += _broken_preferences(request, component.spec, hosts)
        if component.spec.spread and (apart := component.spec.spread.preferred):
            keys = tree.spread_keys(tree.depth_of(apart))
            counts = Counter(key for replica in replicas for key in {keys[host] for host in replica}).values()
            extra = sum(counts) - len(counts)
            broken.append(
                _Preference(
                    apart, extra, f"{name}: {extra} of {len(replicas)} replicas join another in a {apart}"
                )
            )
            uneven += sum(count * (count - 1) // 2 for count in counts)
    domains = tree.domains_of(set().union(*hosts.values()))
    if request.preferred and (count := len(domains[request.preferred - 1])) > 1:
        widest = tree.levels[request.preferred - 1]
        broken.append(_Preference(widest, 1, f"the job prefers one {widest} and spans {count}"))
    return Assignment(
        cost=(rebuilt, moved, sum(each.times_broken for each in broken), uneven, *spans, *map(len, domains)),
        slack=tuple(sum(map(request.free.main_by_domain.__getitem__, each)) for each in domains),
        hosts=hosts,
        # Where no host has the level's label, nothing shows that a preference is broken.
        broken_preferences=tuple(
            each.text for each in broken if each.times_broken and tree.is_labelled(tree.depth_of(each.level))
        ),
    )


def _broken_preferences(
    request: PlanRequest, component: Component, hosts: WorkerHosts
) -> Iterator[_Preference]:
    """Yields how often each preferred segment, replica or `near` constraint is broken, with a sentence."""
    tree, name, own = request.tree, component.name, hosts[component.name]
    for size, what, levels in rank_constraints(component):
        if levels.preferred:
            domains = list(map(tree.domain_of[tree.depth_of(levels.preferred)].__getitem__, own))
            count = sum([len(set(domains[at : at + size])) > 1 for at in range(0, len(own), size)])
            text = f"{name}: {count} of {len(own) // size} {what} span more than one {levels.preferred}"
            yield _Preference(levels.preferred, count, text)
    if (near := component.near) and near.preferred:
        domain_of, theirs = tree.domain_of[tree.depth_of(near.preferred)], hosts[near.component]
        pairs = zip(own, request.peers[name], strict=True)
        count = sum([domain_of[host] != domain_of[theirs[peer]] for host, peer in pairs])
        problem = f"share no {near.preferred} with their {near.component} peer"
        yield _Preference(near.preferred, count, f"{name}: {count} of {len(own)} workers {problem}")
