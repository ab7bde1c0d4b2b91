"""Says what a job is short of, in the terms of its spec.

Each finding is plain arithmetic on one component or on the job's totals, so it proves that no plan exists.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import gt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs import pools
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.domains import UNLABELLED, DomainTree
from rlplacement.planner.inputs.pools import gpus_filled, gpus_reserved, worker_count
from rlplacement.planner.inputs.resources import GPU, Resource, free_in, resources_of, total_need
from rlplacement.planner.refusal.wording import listed, number, quantity, the_best


class Shortage(NamedTuple):
    text: str
    # The component that is short, unless it is the job as a whole.
    component: Component | None = None


class _SameDomainRule(NamedTuple):
    """Each `workers` consecutive workers need one domain of this level. Messages call them `source`."""

    workers: int
    level: str
    source: str


class Shortages:
    def __init__(self, spec: PlacementSpec, tree: DomainTree) -> None:
        self._spec, self._tree = spec, tree
        self.free = {each: free_in(tree, each, spec) for each in resources_of(spec) if each.kind != "pool"}
        self._usages = pools.pool_usages(spec)

    def _of_totals(self) -> Shortage | None:
        for resource, free in self.free.items():
            if (need := total_need(self._spec, resource)) > free.sum():
                return Shortage(
                    f"the job needs {quantity(resource, need)} ({self._breakdown(resource)}); "
                    f"its {counted(len(free), 'usable host')} {'has' if len(free) == 1 else 'have'} "
                    f"{number(resource, free.sum())} free"
                )
        return None

    def of_components(self) -> Iterator[Shortage]:
        for component in self._spec.components:
            hosts = self.eligible_hosts(component)[0]
            findings = chain(self._capacity_short(component, hosts), self._spread_short(component, hosts))
            if text := next(findings, None):
                yield Shortage(text, component)

    def find(self) -> Shortage | None:
        totals, own = self._of_totals(), next(self.of_components(), None)
        if totals and own and len(self._spec.components) > 1:
            return Shortage(f"{own.text}. In all, {totals.text}", own.component)
        return own or totals or next(chain(self._pools_short(), self._job_short()), None)

    def eligible_hosts(self, component: Component) -> tuple[Numbers, Counter[str]]:
        """Returns the hosts that a component may use, and the number left out for each cause."""
        tree, is_eligible, left_out = self._tree, np.ones(len(self._tree.hosts), bool), Counter[str]()

        def keep(cause: str, passes: NDArray[np.bool_]) -> None:
            left_out[cause] += int((is_eligible & ~passes).sum())
            is_eligible[~passes] = False

        if selector := component.node_selector:
            keep(
                f"not matching the nodeSelector of {component.name}", np.array(tree.matching(selector), bool)
            )
        needs = [(component.spread.required, f"the spread of {component.name}")] if component.spread else []
        if self._usages[component.name].pool:
            exclusive = pools.exclusive_pools(self._spec)
            needs += [(level, f"the exclusive pool {pool}") for pool, level in exclusive.items()]
        for level, asker in needs:
            if level:
                keep(
                    f"with no {level} label for {asker}", tree.spread_keys(tree.depth_of(level)) != UNLABELLED
                )
        return np.flatnonzero(is_eligible), left_out

    def _breakdown(self, resource: Resource) -> str:
        needs = {
            each.name: gpus_filled(each) if resource == GPU else _need(resource, each, worker_count(each))
            for each in self._spec.components
        }
        largest = sorted((name for name in needs if needs[name]), key=lambda name: -needs[name])
        parts = [f"{name} {number(resource, needs[name])}" for name in largest[:6]]
        parts += ["..."] if len(largest) > 6 else []
        parts += (
            ["with overlaps counted once"] if sum(needs.values()) > total_need(self._spec, resource) else []
        )
        return ", ".join(parts)

    def _worker_capacities(
        self, component: Component, resources: Sequence[Resource], hosts: Numbers
    ) -> Numbers:
        """Returns how many workers each host has these resources for. Other than these `hosts` have none."""
        columns = [
            self.free[each] * pools.workers_per_gpu(component) // pools.gpus_per_worker(component)
            if each == GPU
            else self.free[each] // each.asked_by(component)
            for each in resources
        ]
        return np.min(columns, axis=0) * np.bincount(hosts, minlength=len(self._tree.hosts))  # type: ignore[no-any-return]

    def _capacity_short(self, component: Component, hosts: Numbers) -> Iterator[str]:
        asked = [each for each in self.free if _need(each, component, 1)]
        # One resource is named if it is short by itself.
        for resources in [*([each] for each in asked), *([asked] if len(asked) > 1 else [])]:
            yield from filter(None, [self._first_unmet_rule(component, resources, hosts)])

    def _first_unmet_rule(
        self, component: Component, resources: Sequence[Resource], hosts: Numbers
    ) -> str | None:
        tree, total, depth = self._tree, worker_count(component), self._tree.host_depth
        if not (capacity := self._worker_capacities(component, resources, hosts)).any():
            return self._no_host(component, resources, hosts)
        first, inner = resources[0], ""
        if len(resources) == 1 and (self.free[first][hosts] % _need(first, component, 1)).any():
            inner = ", counting only whole workers on a host"
        for rule in _same_domain_rules(component, tree):
            sums = tree.sums_at(tree.depth_of(rule.level), capacity, depth)
            capacity, depth = sums // rule.workers * rule.workers, tree.depth_of(rule.level)
            if capacity.sum() < total:
                wanted, got = total // rule.workers, capacity.sum() // rule.workers
                own = sums[np.unique(tree.domain_array[depth][hosts]) - tree.domains_at(depth).start].tolist()
                need, best = _in_words(component, resources, rule.workers, own, wanted)
                asks = f"{counted(wanted, rule.level)} with {need}{' each' if wanted > 1 else ''}"
                if capacity.max() > rule.workers:
                    # If one domain can hold several, the number of domains is not what is short.
                    asks = f"{need} in one {rule.level}, {wanted} times"
                return (
                    f"{component.name} needs {asks}; {best}{inner}. "
                    f"Of its {rule.source} (required: {rule.level}), {got} of {wanted} fit"
                )
            if (sums != capacity).any():
                inner = f", counting only whole {rule.source} in a {rule.level}"
        if capacity.sum() < total:
            need = _in_words(component, resources, total, [], 0)[0]
            have = listed(number(each, self.free[each][hosts].sum()) for each in resources)
            return (
                f"{component.name} needs {need} for its {counted(total, 'worker')}; "
                f"the {counted(len(hosts), 'host')} that it may use {'has' if len(hosts) == 1 else 'have'} "
                f"{have} free, with room for {counted(capacity.sum(), 'worker')}"
            )
        return None

    def _no_host(self, component: Component, resources: Sequence[Resource], hosts: Numbers) -> str:
        need = listed(quantity(each, _need(each, component, 1), "free") for each in resources)
        if not len(hosts):
            best = "there is no host that it may use"
        elif len(resources) > 1:
            best = "no host has all of these"
        else:
            best = the_best(resources[0], self.free[resources[0]][hosts])
        return f"{component.name} needs a host with {need} for each worker; {best}"

    def _spread_short(self, component: Component, hosts: Numbers) -> Iterator[str]:
        if not (component.spread and (level := component.spread.required)):
            return
        tree, asked = self._tree, [each for each in self.free if _need(each, component, 1)]
        keys, sums = tree.spread_keys(tree.depth_of(level)).data, Counter[int]()
        capacities = self._worker_capacities(component, asked, hosts).tolist()
        for host in hosts.tolist():
            sums[keys[host]] += capacities[host]
        rules = _same_domain_rules(component, tree)
        least = max((r.workers for r in rules if tree.depth_of(r.level) >= tree.depth_of(level)), default=1)
        if (enough := sum(workers >= least for workers in sums.values())) < component.replicas:
            need, best = _in_words(component, asked[:1], least, list(sums.values()), component.replicas)
            yield (
                f"{component.name} needs {component.replicas} different {level}s with {need} each "
                f"(spread required: {level}); there {'is' if enough == 1 else 'are'} {enough}, and {best}"
            )

    def _pools_short(self) -> Iterator[Shortage]:
        for pool in self._spec.pools:
            names = [name for name, usage in self._usages.items() if usage.pool == pool.name and usage.ranges]
            if not names:
                continue
            free = sorted(self.free[GPU].tolist(), reverse=True)
            who = f"the pool {pool.name} ({listed(names)})"
            need = gpus_reserved(self._usages[name] for name in names)
            if pool.gpus_per_host:
                gpus = {gpu for name in names for part in self._usages[name].ranges for gpu in part}
                sizes = sorted(Counter(gpu // pool.gpus_per_host for gpu in gpus).values(), reverse=True)
                if len(sizes) > len(free) or any(map(gt, sizes, free)):
                    each = quantity(GPU, sizes[0], "free" if sizes[0] == sizes[-1] else "or fewer free")
                    best = the_best(GPU, free, len(sizes))
                    yield Shortage(
                        f"{who} needs {counted(len(sizes), 'host')} with {each} each (gpusPerHost); {best}"
                    )
            if pool.hosts and sum(free[: pool.hosts]) < need:
                best = the_best(GPU, free, pool.hosts - 1)
                yield Shortage(
                    f"{who} needs {quantity(GPU, need)} on {counted(pool.hosts, 'host')} (hosts); {best}"
                )

    def _job_short(self) -> Iterator[Shortage]:
        topology, tree = self._spec.topology, self._tree
        if topology is None:
            return
        depth = tree.depth_of(topology.required)
        for level, cap in [(None, len(tree.hosts)), *topology.max_hosts_per.items()]:
            for resource, free in self.free.items():
                amounts = tree.sums_at(depth, tree.only_largest(max(depth, tree.depth_of(level)), free, cap))
                if amounts.max(initial=0) < (need := total_need(self._spec, resource)):
                    where = [f"in one {topology.required} (spec.topology)"] if depth else []
                    where += [f"on at most {counted(cap, 'host')} per {level} (maxHostsPer)"] if level else []
                    offer = (
                        the_best(resource, amounts)
                        if depth
                        else f"that gives {number(resource, amounts.sum())}"
                    )
                    parts = self._breakdown(resource)
                    yield Shortage(
                        f"the job needs {quantity(resource, need, 'free')} ({parts}) {listed(where)}; {offer}"
                    )


def _need(resource: Resource, component: Component, workers: int) -> int:
    return pools.gpus_for(component, workers) if resource == GPU else resource.asked_by(component) * workers


def _in_words(
    component: Component, resources: Sequence[Resource], workers: int, offers: Sequence[int], wanted: int
) -> tuple[str, str]:
    """Describes what this many workers need, and the best of the `offers`, which are counted in workers."""
    need = listed(quantity(each, _need(each, component, workers), "free") for each in resources)
    enough, *amounts = (_need(resources[0], component, each) for each in (workers, *offers))
    best = the_best(resources[0], amounts, wanted, enough)
    return need, best + (" that the other resources let it use" if len(resources) > 1 else "")


def _same_domain_rules(component: Component, tree: DomainTree) -> list[_SameDomainRule]:
    """Lists the required rules from narrow to wide, without those that a larger and narrower one implies."""
    rules = [_SameDomainRule(n, c.required, what) for n, what, c in rank_constraints(component) if c.required]
    if component.per_host_of:
        rules = [_SameDomainRule(component.workers, HOST_LEVEL, "replicas")]
    kept: list[_SameDomainRule] = []
    for rule in sorted(rules, key=lambda each: (-tree.depth_of(each.level), -each.workers)):
        if rule.workers > (kept[-1].workers if kept else 1):
            kept.append(rule)
    return kept
