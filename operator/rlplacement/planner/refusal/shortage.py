"""Says what a job is short of, in the terms of its spec.

Each finding is arithmetic on one component or on the job's totals, and so proves that there is no plan.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import (
    exclusive_pools,
    gpus_filled,
    gpus_reserved,
    shares_of,
    workers_per_gpu,
)
from rlplacement.planner.inputs.supply import GPU, Resource, Supply
from rlplacement.planner.refusal.wording import listed, number, quantity, the_best


@dataclass(frozen=True)
class Shortage:
    text: str
    # The component that is short, unless it is the job as a whole.
    component: Component | None = None


@dataclass(frozen=True)
class _Packing:
    """Each `workers` consecutive workers need one domain of this level."""

    workers: int
    level: str
    source: str


class Shortages:
    def __init__(self, spec: PlacementSpec, tree: DomainTree) -> None:
        self._spec, self._tree = spec, tree
        supply = Supply(spec, tree)
        pairs = zip(supply.resources, supply.free, strict=True)
        self.free = {resource: free for resource, free in pairs if resource.sort != "pool"}
        self._shares = shares_of(spec)

    def of_totals(self) -> Shortage | None:
        """Quick for a job of any size."""
        for resource, free in self.free.items():
            if (need := self.total(resource)) > sum(free):
                return Shortage(
                    f"the job needs {quantity(resource, need)} ({self._parts(resource)}); "
                    f"its {counted(len(free), 'usable host')} {'has' if len(free) == 1 else 'have'} "
                    f"{number(resource, sum(free))} free"
                )
        return None

    def of_components(self) -> Iterator[Shortage]:
        for component in self._spec.components:
            hosts = self.open_hosts(component)[0]
            findings = chain(self._packings_short(component, hosts), self._spread_short(component, hosts))
            if text := next(findings, None):
                yield Shortage(text, component)

    def find(self) -> Shortage | None:
        totals, own = self.of_totals(), next(self.of_components(), None)
        if totals and own and len(self._spec.components) > 1:
            return Shortage(f"{own.text}. In all, {totals.text}", own.component)
        return own or totals or next(chain(self._pools_short(), self._job_short()), None)

    def open_hosts(self, component: Component) -> tuple[list[int], Counter[str]]:
        """The hosts that a component may use, and the others counted by cause."""
        hosts, left_out = list(self._tree.everywhere), Counter[str]()

        def keep(cause: str, kept: list[int]) -> None:
            if len(kept) < len(hosts):
                left_out[cause] += len(hosts) - len(kept)
                hosts[:] = kept

        if selector := component.node_selector:
            matching = [host for host in hosts if selector.matches(self._tree.hosts[host].labels)]
            keep(f"not matching the nodeSelector of {component.name}", matching)
        needs = [(component.spread.required, f"the spread of {component.name}")] if component.spread else []
        if self._shares[component.name].pool:
            needs += [
                (level, f"the exclusive pool {pool}") for pool, level in exclusive_pools(self._spec).items()
            ]
        for level, asker in needs:
            if level:
                keys = self._tree.apart(self._tree.depth_of(level))
                keep(f"with no {level} label for {asker}", [host for host in hosts if keys[host] is not None])
        return hosts, left_out

    def total(self, resource: Resource) -> int:
        if resource == GPU and self._spec.strategy == "RayDefault":
            gpus = sum(each.replicas * each.workers * each.resources.gpu for each in self._spec.components)
            return math.ceil(round(gpus, 4))
        if resource == GPU:
            followers = (each for each in self._spec.components if each.per_host_of)
            return gpus_reserved(self._shares.values()) + sum(map(gpus_filled, followers))
        return sum(_need(resource, each, each.replicas * each.workers) for each in self._spec.components)

    def _parts(self, resource: Resource) -> str:
        needs = {
            each.name: gpus_filled(each)
            if resource == GPU
            else _need(resource, each, each.replicas * each.workers)
            for each in self._spec.components
        }
        largest = sorted((name for name in needs if needs[name]), key=lambda name: -needs[name])
        parts = [f"{name} {number(resource, needs[name])}" for name in largest[:6]] + ["..."][
            : len(largest) > 6
        ]
        return ", ".join(parts + ["with overlaps counted once"][: sum(needs.values()) > self.total(resource)])

    def _room(self, component: Component, resources: Sequence[Resource], host: int) -> int:
        """In workers."""
        return min(
            self.free[each][host] * workers_per_gpu(component) // max(1, int(component.resources.gpu))
            if each == GPU
            else self.free[each][host] // each.asked_by(component)
            for each in resources
        )

    def _packings_short(self, component: Component, hosts: Sequence[int]) -> Iterator[str]:
        asked = [each for each in self.free if _need(each, component, 1)]
        # One resource is named if it is short by itself.
        for resources in [*([each] for each in asked), *([asked] if len(asked) > 1 else [])]:
            room = {host: self._room(component, resources, host) for host in hosts}
            if text := self._first_short_packing(component, resources, room):
                yield text

    def _first_short_packing(
        self, component: Component, resources: Sequence[Resource], room: dict[int, int]
    ) -> str | None:
        tree, total, hosts = self._tree, component.replicas * component.workers, list(room)
        if not any(room.values()):
            return self._no_host(component, resources, hosts)
        inner = ""
        if any(
            _need(resources[0], component, count) < self.free[resources[0]][h] for h, count in room.items()
        ):
            inner = ", counting only whole workers on a host" if len(resources) == 1 else ""
        for packing in _packings(component, tree):
            above, holds = tree.above[tree.depth_of(packing.level)], Counter[int]()
            for domain, workers in room.items():
                holds[above[tree.hosts_in[domain].start]] += workers
            room = {domain: workers // packing.workers * packing.workers for domain, workers in holds.items()}
            if sum(room.values()) < total:
                wanted, got = total // packing.workers, sum(room.values()) // packing.workers
                need, best = _in_words(component, resources, packing.workers, list(holds.values()), wanted)
                asks = f"{counted(wanted, packing.level)} with {need}{' each' if wanted > 1 else ''}"
                if max(room.values()) > packing.workers:
                    # A domain that holds several makes the number of domains no requirement.
                    asks = f"{need} in one {packing.level}, {wanted} times"
                return (
                    f"{component.name} needs {asks}; {best}{inner}. "
                    f"Of its {packing.source} (required: {packing.level}), {got} of {wanted} fit"
                )
            if any(holds[domain] != workers for domain, workers in room.items()):
                inner = f", counting only whole {packing.source} in a {packing.level}"
        if sum(room.values()) < total:
            need = _in_words(component, resources, total, [], 0)[0]
            have = listed(number(each, sum(self.free[each][host] for host in hosts)) for each in resources)
            return (
                f"{component.name} needs {need} for its {counted(total, 'worker')}; "
                f"the {counted(len(hosts), 'host')} that it may use {'has' if len(hosts) == 1 else 'have'} "
                f"{have} free, with room for {counted(sum(room.values()), 'worker')}"
            )
        return None

    def _no_host(self, component: Component, resources: Sequence[Resource], hosts: Sequence[int]) -> str:
        need = listed(quantity(each, _need(each, component, 1), "free") for each in resources)
        if not hosts:
            best = "there is no host that it may use"
        elif len(resources) > 1:
            best = "no host has all of these"
        else:
            best = the_best(resources[0], [self.free[resources[0]][host] for host in hosts])
        return f"{component.name} needs a host with {need} for each worker; {best}"

    def _spread_short(self, component: Component, hosts: Sequence[int]) -> Iterator[str]:
        if not (component.spread and (level := component.spread.required)):
            return
        tree, asked = self._tree, [each for each in self.free if _need(each, component, 1)]
        keys, holds = tree.apart(tree.depth_of(level)), Counter[int | None]()
        for host in hosts:
            holds[keys[host]] += self._room(component, asked, host)
        narrow = [
            each for each in _packings(component, tree) if tree.depth_of(each.level) >= tree.depth_of(level)
        ]
        least = max((each.workers for each in narrow), default=1)
        if (roomy := sum(workers >= least for workers in holds.values())) < component.replicas:
            need, best = _in_words(component, asked[:1], least, list(holds.values()), component.replicas)
            yield (
                f"{component.name} needs {component.replicas} different {level}s with {need} each "
                f"(spread required: {level}); there {'is' if roomy == 1 else 'are'} {roomy}, and {best}"
            )

    def _pools_short(self) -> Iterator[Shortage]:
        for pool in self._spec.pools:
            names = [name for name, share in self._shares.items() if share.pool == pool.name and share.ranges]
            if not names:
                continue
            free = sorted(self.free[GPU], reverse=True)
            who = f"the pool {pool.name} ({listed(names)})"
            need = gpus_reserved(self._shares[name] for name in names)
            if pool.gpus_per_host:
                gpus = {gpu for name in names for part in self._shares[name].ranges for gpu in part}
                sizes = sorted(Counter(gpu // pool.gpus_per_host for gpu in gpus).values(), reverse=True)
                if len(sizes) > len(free) or any(
                    size > have for size, have in zip(sizes, free, strict=False)
                ):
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
        depth = tree.depth_of(topology.required) if topology.required else 0
        for level, cap in [(None, 0), *topology.max_hosts_per.items()]:
            for resource, free in self.free.items():
                amounts = [self._capped(free, tree.hosts_in[each], level, cap) for each in tree.at(depth)]
                if max(amounts, default=0) < (need := self.total(resource)):
                    where = [f"in one {topology.required} (spec.topology)"] if depth else []
                    where += [f"on at most {counted(cap, 'host')} per {level} (maxHostsPer)"] if level else []
                    offer = (
                        the_best(resource, amounts)
                        if depth
                        else f"that gives {number(resource, sum(amounts))}"
                    )
                    parts = self._parts(resource)
                    yield Shortage(
                        f"the job needs {quantity(resource, need, 'free')} ({parts}) {listed(where)}; {offer}"
                    )

    def _capped(self, free: Sequence[int], hosts: range, level: str | None, cap: int) -> int:
        if level is None:
            return sum(free[hosts.start : hosts.stop])
        domains = self._tree.split(hosts, self._tree.depth_of(level))
        return sum(sum(sorted((free[host] for host in domain), reverse=True)[:cap]) for domain in domains)


def _need(resource: Resource, component: Component, workers: int) -> int:
    if resource != GPU:
        return resource.asked_by(component) * workers
    gpu = component.resources.gpu
    return int(gpu) * workers if gpu >= 1 or not gpu else math.ceil(workers / workers_per_gpu(component))


def _in_words(
    component: Component, resources: Sequence[Resource], workers: int, offers: Sequence[int], wanted: int
) -> tuple[str, str]:
    """What so many workers need, and the best of some offers, which are in workers too."""
    need = listed(quantity(each, _need(each, component, workers), "free") for each in resources)
    enough, *amounts = (_need(resources[0], component, each) for each in (workers, *offers))
    best = the_best(resources[0], amounts, wanted, enough)
    return need, best + (" that the other resources let it use" if len(resources) > 1 else "")


def _packings(component: Component, tree: DomainTree) -> list[_Packing]:
    """From narrow to wide, without those that a larger and narrower one implies."""
    packings = [
        _Packing(each.size, each.required, f"segments of {each.size}")
        for each in component.segments
        if each.required
    ]
    if component.per_host_of:
        packings = [_Packing(component.workers, HOST_LEVEL, "replicas")]
    elif component.topology and component.topology.required:
        packings.append(_Packing(component.workers, component.topology.required, "replicas"))
    kept: list[_Packing] = []
    for packing in sorted(packings, key=lambda each: (-tree.depth_of(each.level), -each.workers)):
        if packing.workers > (kept[-1].workers if kept else 1):
            kept.append(packing)
    return kept
