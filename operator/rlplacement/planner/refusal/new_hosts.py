"""Generates the ways to add hosts to a cluster, for `remedies` to try, and describes one of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, repeat

from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import in_steps
from rlplacement.planner.inputs.resources import Resource
from rlplacement.planner.refusal.counting import NewHosts
from rlplacement.planner.refusal.wording import quantity
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import Domains

_MOST_IN_ONE_RACK = 64


def places_to_add(hosts: Sequence[Host], template: Host, cap: int | None) -> Iterator[Iterator[Domains]]:
    """Yields ways to add hosts: to racks with gaps and then to new racks, or all to one rack.

    `cap` is the job's `maxHostsPer` for racks, beyond which a host would be of no use.
    """
    size = template.gpus or 1
    racks = Counter[Domains]()
    for host in hosts:
        racks[host.domains] += host.gpus if template.gpus else 1
    [(largest, full), *_] = ranked = racks.most_common()
    full = min(full, cap * size) if cap else full
    gaps = (path for path, have in ranked for _ in range(-((have - full) // size)))
    labelled = bool(largest and largest[-1])
    new = ((*largest[:-1], f"new {n}") if labelled else largest for n in count())
    yield chain(gaps, (path for path in new for _ in range(max(1, full // size))))
    for path, _ in ranked[:3] if labelled and not cap else ():
        yield repeat(path, _MOST_IN_ONE_RACK)


def with_hosts(inventory: Inventory, new: NewHosts) -> Inventory:
    added = (
        replace(new.template, name=f"new {n}", node=f"new {n}", domains=at) for n, at in enumerate(new.paths)
    )
    return replace(inventory, hosts=(*inventory.hosts, *added))


def describe(new: NewHosts, tree: DomainTree) -> str:
    template, paths, first = new.template, set(new.paths), new.paths[0]
    cpus = quantity(Resource("cpu"), in_steps(template.cpu), "free")
    each = counted(template.gpus, "free GPU") if template.gpus else cpus
    text = f"add {counted(len(new.paths), 'host')} with {each}{' each' if len(new.paths) > 1 else ''}"
    if not first or not first[-1]:
        return text
    level = tree.levels[-2]
    known = paths & {host.domains for host in tree.hosts}
    where = f"to {level} {first[-1]}" if len(known) == 1 else f"to {len(known)} {level}s"
    places = [where] if known else []
    places += [f"in {counted(len(paths - known), f'new {level}')}"] if paths - known else []
    return f"{text} {' and '.join(places)}"
