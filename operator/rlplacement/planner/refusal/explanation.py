"""Explains a no: what is short, which hosts were left out, and what would fit."""

from collections import Counter
from dataclasses import replace

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.request import usable_tree
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.refusal.contention import contention
from rlplacement.planner.refusal.edits import changed
from rlplacement.planner.refusal.remedies import Remedies
from rlplacement.planner.refusal.shortage import Shortage, Shortages
from rlplacement.planner.refusal.wording import listed
from rlplacement.topology.inventory import Inventory


def refuse(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, *, proved: bool, implied: bool
) -> Refusal:
    """`implied` says that RayDefault wrote the spec's topology constraints, not the user."""
    tree = usable_tree(spec, inventory)
    shortages = Shortages(spec, tree)
    shortage = shortages.find()
    if shortage is not None:
        proved, text = True, shortage.text
    elif previous and previous.repair:
        shortage = _short_of_repair(spec, tree, previous)
        groups = listed(sorted(previous.broken), most=4) if previous.broken else "the plan"
        why = shortage.text if shortage else contention(spec, tree, shortages)
        text = f"{groups} cannot be rebuilt while the healthy groups stay in place: {why}"
    else:
        verdict = "there is no way to fit it all" if proved else "the search found no way to fit it all"
        text = f"{contention(spec, tree, shortages)}, and {verdict}"
    blamed = shortage.component if shortage else None
    left_out = Counter(inventory.left_out)
    left_out["Ray head (useHead is off)"] += len(inventory.hosts) - len(tree.hosts)
    for component in [blamed] if blamed else spec.components:
        left_out |= shortages.open_hosts(component)[1]
    sentences = [text]
    if causes := sorted((+left_out).items()):
        sentences.append(f"Hosts left out: {'; '.join(f'{count} {cause}' for cause, count in causes)}")
    if remedies := Remedies(spec, inventory, previous, blamed).find(implied=implied):
        sentences.append(f"Smallest change that would fit: {'; or '.join(remedies)}")
    else:
        sentences.append("No single change that was tried would make it fit")
    return Refusal(". ".join(sentences) + ".", proved)


def _short_of_repair(spec: PlacementSpec, tree: DomainTree, previous: Previous) -> Shortage | None:
    """What the wholly broken replicas are short of, on what the healthy groups leave."""
    plan = previous.plan
    hosts = {host.name: host for host in tree.hosts}
    healthy = {index for index, group in enumerate(plan.groups) if group.key not in previous.broken}
    for bundle in (bundle for index in sorted(healthy) for bundle in plan.groups[index].bundles):
        if host := hosts.get(plan.hosts[bundle.host].name):
            custom = {name: amount - dict(bundle.custom).get(name, 0) for name, amount in host.custom.items()}
            gpus, cpu, memory = (
                host.gpus - len(bundle.gpus),
                host.cpu - bundle.cpu,
                host.memory - bundle.memory,
            )
            hosts[host.name] = replace(host, gpus=gpus, cpu=cpu, memory=memory, custom=custom)
    staying = {each.name: {w.replica for w in each.workers if w.group in healthy} for each in plan.components}
    components = [
        changed(each, replicas=missing, gpu_range=None)
        for each in spec.components
        if not each.per_host_of and (missing := each.replicas - len(staying.get(each.name, ()))) > 0
    ]
    if not components:
        return None
    rest = DomainTree(tree.levels[:-1], hosts.values())
    return next(Shortages(changed(spec, components=tuple(components)), rest).of_components(), None)
