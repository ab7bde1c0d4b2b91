"""Computes the cost of an assignment. Costs compare as tuples, so the first difference decides."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlplacement.api.spec import Component
from rlplacement.planner.inputs.bulk import Numbers, distinct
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

    def used_hosts(self) -> Numbers:
        return _used(self.hosts)

    def host_counts(self) -> dict[str, int]:
        return {name: len(distinct(hosts)) for name, hosts in self.hosts.items()}


class _Preference(NamedTuple):
    level: str
    times_broken: int
    text: str


def _used(hosts: WorkerHosts) -> Numbers:
    return np.flatnonzero(np.bincount(np.concatenate(list(hosts.values()))))


def evaluate(request: PlanRequest, hosts: WorkerHosts) -> Assignment:
    tree = request.tree
    rebuilt = moved = uneven = 0
    if history := request.history:
        groups = history.moved_ranks(hosts)
        rebuilt, moved = int(history.keepable[distinct(groups)].sum()), len(groups)
    broken: list[_Preference] = []
    spans = np.zeros(tree.host_depth, np.int64)
    for name, component in request.components.items():
        # The hosts of a domain are consecutive, so in each of these rows its workers are too.
        replicas = np.sort(hosts[name].reshape(-1, component.spec.workers))
        levels = (of[replicas] for of in tree.domain_array[1:])
        spans += [len(replicas) + np.count_nonzero(each[:, 1:] != each[:, :-1]) for each in levels]
        broken += _broken_preferences(request, component.spec, hosts)
        if component.spec.spread and (apart := component.spec.spread.preferred):
            keys = np.sort(tree.spread_keys(tree.depth_of(apart))[replicas])
            counts = np.unique(keys[np.diff(keys, prepend=-2) != 0], return_counts=True)[1]
            extra = int(counts.sum()) - len(counts)
            text = f"{name}: {extra} of {len(replicas)} replicas join another in a {apart}"
            broken.append(_Preference(apart, extra, text))
            uneven += int(counts @ (counts - 1)) // 2
    spans[-1] *= request.counts_replica_hosts
    used = _used(hosts)
    domains = [*(distinct(of[used]) for of in tree.domain_array[1:-1]), used]
    if request.preferred and (count := len(domains[request.preferred - 1])) > 1:
        widest = tree.levels[request.preferred - 1]
        broken.append(_Preference(widest, 1, f"the job prefers one {widest} and spans {count}"))
    times_broken = sum(each.times_broken for each in broken)
    return Assignment(
        cost=(rebuilt, moved, times_broken, uneven, *spans.tolist(), *map(len, domains)),
        slack=tuple(int(request.free.main_by_domain[each].sum()) for each in domains),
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
            domains = tree.domain_array[tree.depth_of(levels.preferred)][own].reshape(-1, size)
            count = int((domains != domains[:, :1]).any(axis=1).sum())
            text = f"{name}: {count} of {len(own) // size} {what} span more than one {levels.preferred}"
            yield _Preference(levels.preferred, count, text)
    if (near := component.near) and near.preferred:
        domain_of, theirs = tree.domain_array[tree.depth_of(near.preferred)], hosts[near.component]
        count = int((domain_of[own] != domain_of[theirs[request.peers[name]]]).sum())
        problem = f"share no {near.preferred} with their {near.component} peer"
        yield _Preference(near.preferred, count, f"{name}: {count} of {len(own)} workers {problem}")
