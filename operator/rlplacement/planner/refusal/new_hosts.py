"""Generates the ways to add hosts to a cluster, for `remedies` to try, and describes one of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain, count, groupby, repeat
from operator import attrgetter

from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.domains import UNLABELLED, DomainTree
from rlplacement.planner.inputs.pools import STEPS, gpus_for, in_steps
from rlplacement.planner.inputs.resources import GPU, Resource, total_need
from rlplacement.planner.refusal.counting import NewHosts
from rlplacement.planner.refusal.wording import quantity
from rlplacement.topology.gpu_kinds import GpuKind
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import Domains

_MOST_IN_ONE_RACK = 64


class Additions:
    """Ways to add copies of the largest of these `hosts`, which the job's `neediest` component may use."""

    def __init__(
        self, spec: PlacementSpec, tree: DomainTree, hosts: Sequence[Host], neediest: Component
    ) -> None:
        self._spec, self._tree = spec, tree
        kinds, self._racks = Counter[GpuKind](), Counter[Domains]()
        # Most hosts are like the one before them, so only the first of each run is looked at.
        runs = groupby(hosts, attrgetter("domains", "gpus", "gpu_kind", "cpu", "memory"))
        firsts = [(next(same), 1 + len(list(same))) for _, same in runs]
        for host, times in firsts:
            kinds[host.gpu_kind] += times * bool(host.gpus and neediest.resources.gpu)
        has_gpus = any(kinds.values())
        self.template = max(
            (h for h, _ in firsts), key=lambda h: (h.gpus * has_gpus, kinds[h.gpu_kind], h.cpu, h.memory)
        )
        self._size = self.template.gpus or 1
        for host, times in firsts:
            self._racks[host.domains] += times * (host.gpus if self.template.gpus else 1)
        [(self._largest, full)] = self._racks.most_common(1)
        # A host beyond the job's `maxHostsPer` for racks would be of no use.
        caps = spec.topology.max_hosts_per if spec.topology else {}
        self._cap = next((caps.get(level) for level in tree.levels[-2:-1]), None)
        self._full = min(full, self._cap * self._size) if self._cap else full
        self._is_labelled = bool(self._largest and self._largest[-1])
        self._cpu_hosts = self._cpu_hosts_of_a_rack()

    def places(self) -> Iterator[Iterator[Domains]]:
        """Yields ways to add hosts: to racks with gaps and then to new racks, or all to one rack."""
        ranked, size, full = self._racks.most_common(), self._size, self._full
        gaps = (path for path, have in ranked for _ in range(-((have - full) // size)))
        racks = ((*self._largest[:-1], f"new {n}") if self._is_labelled else self._largest for n in count())
        apart, new = (
            (path for path in own for _ in range(max(1, full // size)))
            for own in (self._racks_for_spreads(), racks)
        )
        yield chain(apart, () if self._cpu_hosts else gaps, new)
        for path, _ in ranked[:3] if self._is_labelled and not self._cap else ():
            yield repeat(path, _MOST_IN_ONE_RACK)

    def hosts_in(self, paths: Sequence[Domains]) -> list[NewHosts]:
        """Returns a copy of the template in each of these places, and any hosts that go with new racks."""
        added = [NewHosts(self.template, Counter(paths))]
        if self._cpu_hosts and (racks := [path for path in added[0].paths if path not in self._racks]):
            added.append(NewHosts(self._cpu_hosts[0], Counter(racks * len(self._cpu_hosts))))
        return added

    def _racks_for_spreads(self) -> Iterator[Domains]:
        """If a spread over blocks has too few of them, yields racks for one replica in each new block."""
        tree = self._tree
        for each in self._spec.components if self._is_labelled else ():
            depth = tree.depth_of(each.spread.required if each.spread else None)
            if not 0 < depth < tree.host_depth - 1:
                continue
            rules = [size for size, _, at in rank_constraints(each) if tree.depth_of(at.required) > depth]
            piece = max(rules, default=1)
            racks = math.ceil(each.workers // piece / max(1, self._full // max(1, gpus_for(each, piece))))
            for n in range(each.replicas - len(set(tree.spread_keys(depth).data) - {UNLABELLED})):
                wider = (*self._largest[: depth - 1], *[f"new {n}"] * (len(self._largest) - depth))
                yield from ((*wider, f"new {each.name} {rack}") for rack in range(racks))

    def _cpu_hosts_of_a_rack(self) -> list[Host]:
        """If GPU hosts have too few CPUs for the job, a new rack also gets hosts that have only CPUs."""
        template, cpu = self.template, Resource("cpu")
        others = [host for host in self._tree.hosts if host.cpu and not host.gpus]
        if not (others and self._is_labelled and template.gpus and (gpus := total_need(self._spec, GPU))):
            return []
        model = max(others, key=lambda host: (host.cpu, host.memory))
        short = total_need(self._spec, cpu) / STEPS / gpus - template.cpu / template.gpus
        return [model] * math.ceil(short * self._full / model.cpu)


def with_hosts(inventory: Inventory, new: Sequence[NewHosts]) -> Inventory:
    hosts = list(inventory.hosts)
    for template, paths in new:
        # This takes a third of the time that `replace` does.
        rest = [getattr(template, each.name) for each in fields(Host)[3:]]
        for number, path in enumerate(paths.elements(), len(hosts) - len(inventory.hosts)):
            hosts.append(Host(f"new {number}", f"new {number}", path, *rest))
    return replace(inventory, hosts=tuple(hosts))


def describe(new: Sequence[NewHosts], tree: DomainTree) -> str:
    paths, first = set(new[0].paths), next(iter(new[0].paths))
    text = f"add {' and '.join(_in_words(each, tree) for each in new)}"
    if not first or not first[-1]:
        return text
    level, present = tree.levels[-2], set(tree.paths)
    known = paths & present
    where = f"to {level} {min(known)[-1]}" if len(known) == 1 else f"to {len(known)} {level}s"
    places = [where] if known else []
    places += [f"in {counted(len(paths - known), f'new {level}')}"] if paths - known else []
    text = f"{text} {' and '.join(places)}"
    for depth, wider in enumerate(tree.levels[:-2], 1):
        if domains := {path[:depth] for path in paths} - {path[:depth] for path in present}:
            return f"{text}, using {counted(len(domains), f'new {wider}')}"
    return text


def _in_words(new: NewHosts, tree: DomainTree) -> str:
    cpus = quantity(Resource("cpu"), in_steps(new.template.cpu), "free")
    each = counted(new.template.gpus, "free GPU") if new.template.gpus else cpus
    each += f" ({new.template.gpu_kind})" if new.template.gpus and len(tree.gpu_kinds) > 1 else ""
    return f"{counted(new.paths.total(), 'host')} with {each}{' each' if new.paths.total() > 1 else ''}"
