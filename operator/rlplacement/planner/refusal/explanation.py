"""Explains a refusal: what is short, which hosts were left out, and what change would make the job fit."""

from collections import Counter
from collections.abc import Iterator

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.held import tree_beside
from rlplacement.planner.inputs.request import usable_tree
from rlplacement.planner.inputs.resources import total_need
from rlplacement.planner.outcome import Previous, Refusal, groups_of_replicas
from rlplacement.planner.refusal.counting import Counting
from rlplacement.planner.refusal.edits import changed
from rlplacement.planner.refusal.remedies import Remedies
from rlplacement.planner.refusal.shortage import Shortage, Shortages
from rlplacement.planner.refusal.wording import listed, number, quantity, the_best
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.nodes import RAY_ACCELERATORS


def explained(
    refusal: Refusal,
    spec: PlacementSpec,
    inventory: Inventory,
    previous: Previous | None,
    budget: Budget,
    *,
    generated: bool = False,
) -> Refusal:
    """Completes a brief refusal. `generated` says that RayDefault wrote the spec's constraints."""
    if refusal.reason and not refusal.is_brief:
        return refusal
    tree, proved = usable_tree(spec, inventory), refusal.proved
    shortages = Shortages(spec, tree)
    shortage = shortages.find()
    if shortage is not None:
        proved, text = True, shortage.text
    elif refusal.reason:
        text = refusal.reason
    elif previous and previous.repair:
        shortage = _short_of_repair(spec, tree, previous)
        broken = previous.broken & {previous.plan.groups[at].key for at in previous.groups_in_use()}
        groups = listed(sorted(broken), most=4) if broken else "the plan"
        why = shortage.text if shortage else _competing_requirements(spec, tree, shortages)
        text = f"{groups} cannot be rebuilt while the healthy groups stay in place: {why}"
    else:
        verdict = "there is no way to fit it all" if proved else "the search found no way to fit it all"
        text = f"{_competing_requirements(spec, tree, shortages)}, and {verdict}"
        if short := Counting(tree, budget).too_few(spec):
            lots, level = quantity(short.resource, short.size), tree.levels[short.depth - 1]
            text += f": in whole lots of {lots}, it needs {short.needed} and the {level}s hold {short.held}"
    blamed = shortage.component if shortage else None
    left_out = Counter(inventory.left_out)
    left_out["Ray head (useHead is off)"] += len(inventory.hosts) - len(tree.hosts)
    for component in [blamed] if blamed else spec.components:
        left_out |= shortages.eligible_hosts(component)[1]
    sentences = [text, *_other_accelerators(spec, tree)]
    if causes := sorted((+left_out).items()):
        sentences.append(f"Hosts left out: {'; '.join(f'{count} {cause}' for cause, count in causes)}")
    if remedies := Remedies(spec, inventory, tree, previous, blamed, budget).find(generated=generated):
        sentences.append(f"Smallest change that would fit: {'; or '.join(remedies)}")
    else:
        sentences.append("No single change that was tried would make it fit")
    return Refusal(". ".join(sentences) + ".", proved)


def _other_accelerators(spec: PlacementSpec, tree: DomainTree) -> Iterator[str]:
    if any(each.resources.gpu for each in spec.components) and not any(host.gpus for host in tree.hosts):
        for name in RAY_ACCELERATORS:
            if any(host.custom.get(name) for host in tree.hosts):
                advice = f"ask for it as `custom: {{{name}: N}}`"
                yield f"The hosts have {name}, which `gpu` does not count: {advice}"


def _short_of_repair(spec: PlacementSpec, tree: DomainTree, previous: Previous) -> Shortage | None:
    """Finds what the wholly broken replicas are short of, on what the healthy groups leave free."""
    plan = previous.plan
    healthy = previous.groups_in_use().difference(previous.broken_groups)
    staying = Counter(
        name for (name, _), own in groups_of_replicas(plan).items() if not healthy.isdisjoint(own)
    )
    components = [
        changed(each, replicas=missing, gpu_range=None)
        for each in spec.components
        if not each.per_host_of and (missing := each.replicas - staying[each.name]) > 0
    ]
    rest = tree_beside(healthy, plan, spec, tree)
    return next(Shortages(changed(spec, components=tuple(components)), rest).of_components(), None)


def _competing_requirements(spec: PlacementSpec, tree: DomainTree, shortages: Shortages) -> str:
    """Describes a job that does not fit though no one sum is short, as its parts need the same domains."""
    names = listed([each.name for each in spec.components], most=6)
    needs = listed(
        f"{quantity(resource, total_need(spec, resource))} of the {number(resource, free.sum())} free"
        for resource, free in shortages.free.items()
        if resource.kind != "workers"
    )
    rules = list(_requirements(spec))
    under = f"with {listed(rules, most=8)}" if rules else "in whole workers on each host"
    levels = [each.required for one in spec.components for each in (*one.segments, one.topology) if each]
    levels += [pool.exclusive for pool in spec.pools]
    level = min(filter(None, levels), key=tree.depth_of, default=HOST_LEVEL)
    resource, free = next(iter(shortages.free.items()))
    offers = tree.sums_at(tree.depth_of(level), free)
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
