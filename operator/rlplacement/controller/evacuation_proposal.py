"""Plans the next step of an evacuation: it moves the groups that are ready, or finds room for the others."""

from collections.abc import Collection, Set
from dataclasses import replace

from rlplacement.api.plan import Plan
from rlplacement.api.replicas import count_replicas
from rlplacement.api.spelling import some
from rlplacement.controller.health import Health
from rlplacement.controller.observed import ObservedPlacement
from rlplacement.controller.pinning import NoProposal, Proposal, proposal_for
from rlplacement.controller.status import ReadyCondition
from rlplacement.planner import Previous, Refusal, mend, plan
from rlplacement.planner.like_gpus import mixes_gpus_anew
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.ray_resources import bundle_resources, total_by_host


def propose_evacuation(
    observed: ObservedPlacement, health: Health, inventory: Inventory
) -> Proposal | NoProposal:
    moves, old = observed.moves, health.reservation
    due = moves.evacuations
    ready = {key for key, each in due.items() if each.phase == "Ready"}
    planned = {key for key, each in due.items() if not each.slots}
    if keys := planned & ready & moves.at_risk.keys():
        proposal = _move(observed, health, inventory, keys)
        if proposal and proposal.ended_groups(health) <= ready:
            return proposal
        if planned <= ready:
            # The room is gone, so the driver had better start its actors again.
            due, planned = {key: each for key, each in due.items() if each.slots}, set()
    if lacking := moves.at_risk.keys() - due.keys():
        proposal = _move(observed, health, inventory, lacking | (planned & moves.at_risk.keys()))
        if proposal and not _awaits_better_room(observed, health, proposal, lacking):
            due = moves.make_due(proposal.ended_groups(health), observed.now) | due
    # Replacing a pod takes longest, so it is the last resort.
    if not observed.awaits_workers and all(each.slots for each in due.values()):
        due = moves.make_due(moves.replaceable, observed.now, replace_pods=True) | due
    lacking = moves.at_risk.keys() - due.keys()
    message = (
        f"there is no room yet to move {some(sorted(lacking))}"
        if lacking and not observed.awaits_workers
        else ""
    )
    return NoProposal(ReadyCondition("DoesNotFit", message), old, (*moves.edits.values(), *due.values()))


def _move(
    observed: ObservedPlacement, health: Health, inventory: Inventory, keys: Collection[str]
) -> Proposal | None:
    """Moves as many of these groups as it can. That is a repair in which their hosts count as lost."""
    old, at_risk = health.reservation, {host.name: host for host in observed.view.hosts.all if host.risk}
    staying = (bundle for group in old.plan.groups if group.key not in keys for bundle in group.bundles)
    held = total_by_host((old.plan.hosts[bundle.host].name, bundle_resources(bundle)) for bundle in staying)
    hosts = tuple(
        at_risk[host.name].with_resources(held[host.name]) if host.name in at_risk else host
        for host in inventory.hosts
        if host.name not in at_risk or host.name in held
    )
    inventory, previous = replace(inventory, hosts=hosts), Previous(old.plan, frozenset(keys), repair=True)
    outcome: Plan | Refusal | None = plan(old.spec, inventory, previous, explain=False)
    if isinstance(outcome, Refusal):
        outcome = mend(old.spec, inventory, previous, take_from_broken=False)
    if outcome is None:
        return None
    unpinned = replace(old, revision=max(observed.record.revision, old.revision) + 1, plan=outcome)
    proposal = proposal_for(observed, unpinned, inventory, health, frozenset())
    # A group that could not be moved is still healthy where it is.
    return (
        replace(proposal, fallback=old, still_broken=frozenset())
        if proposal.changed_groups(old).intersection(keys)
        else None
    )


def _awaits_better_room(
    observed: ObservedPlacement, health: Health, proposal: Proposal, lacking: Set[str]
) -> bool:
    """Pods that are on their way are better than giving up replicas, and any new pod than mixing GPUs."""
    new = proposal.reservation
    if mixes_gpus_anew(health.reservation.plan, new.plan):
        may_replace = (
            observed.steering.replaceable_slots is None or lacking <= observed.moves.replaceable.keys()
        )
        return observed.awaits_workers or may_replace
    pairs = zip(health.replicas, count_replicas(new.spec, new.plan), strict=True)
    return observed.awaits_workers and any(after.placed < before.placed for before, after in pairs)
