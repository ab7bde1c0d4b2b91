"""Plans the next reservation on the free resources that a Ray job has listed, or refuses. It is pure."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec, UnreadableFormat
from rlplacement.api.parsing import parse_spec
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.plan_codec import decode_plan
from rlplacement.api.published import Published, decode_nodes, read_published
from rlplacement.api.record import Move, Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.controller.decide import Replan
from rlplacement.controller.evacuation_proposal import propose_evacuation
from rlplacement.controller.health import Health, assess_health
from rlplacement.controller.moves import groups_without_actors
from rlplacement.controller.observed import ObservedPlacement, Purpose
from rlplacement.controller.pinning import (
    NoProposal,
    Proposal,
    proposal_for,
    unchanged_groups,
    with_group_names,
)
from rlplacement.controller.status import ReadyCondition
from rlplacement.planner import Previous, Refusal, mend, plan
from rlplacement.planner.checker import violations
from rlplacement.planner.inputs.replica_counts import at_wanted_size, keeps_healthy_groups
from rlplacement.planner.like_gpus import mixes_gpus_anew
from rlplacement.planner.pods.autoscaling import min_replicas_advice
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.reservation.dashboard import RayError, unpack_result
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.levels import label_value
from rlplacement.topology.ray_resources import (
    SIZED_BY_ANOTHER,
    ResourceUse,
    bundle_resources,
    free_inventory,
    has_unexplained_use,
)
from rlplacement.topology.ray_state import Survey


def propose_on_survey(
    observed: ObservedPlacement, step: Replan, packed_survey: str
) -> tuple[Proposal | NoProposal, int, bool]:
    """Also returns the sequence number of the placement's last order, and `has_unexplained_use`."""
    survey = unpack_result(Survey.model_validate, packed_survey)
    if survey.sequence is None:
        raise RayError("Ray has this placement's UID on record as deleted")
    observed = replace(observed, ray=replace(observed.view, groups=survey.groups))
    outcome = propose(observed, step.purpose, survey, may_heal=bool(step.grace_ends_at))
    is_unexplained = isinstance(outcome, NoProposal) and has_unexplained_use(survey, observed.view.actors)
    return outcome, survey.sequence, is_unexplained


def propose(
    observed: ObservedPlacement, purpose: Purpose, survey: Survey, *, may_heal: bool = False
) -> Proposal | NoProposal:
    """A node that has just failed is used only if the job would otherwise lack more.

    With `may_heal`, the grace period of the broken groups has not ended.
    """
    attempt = partial(_propose, observed, purpose, survey, may_heal=may_heal)
    anywhere = attempt(frozenset())
    if not (isinstance(anywhere, Proposal) and observed.just_failed & anywhere.nodes_of_new_groups):
        return anywhere
    elsewhere = attempt(observed.just_failed)
    return elsewhere if isinstance(elsewhere, Proposal) and elsewhere.lacks <= anywhere.lacks else anywhere


def _propose(
    observed: ObservedPlacement,
    purpose: Purpose,
    survey: Survey,
    left_out: frozenset[str],
    *,
    may_heal: bool,
) -> Proposal | NoProposal:
    ray, placement, levels = observed.view, observed.placement, observed.settings.levels
    published = _published_by(placement.uid, survey)
    held = observed.health.reservation if observed.health else None
    if published and (held is None or published.revision > held.revision):
        # The RLPlan was deleted or restored from a backup.
        held = _recover_from_ray(published, survey) or held
    health = assess_health(placement.uid, held, survey.groups, ray.hosts.all, levels) if held else None
    # If an edit was stored but its job never finished, the next attempt and the next edit must start from the
    # plan that drivers still use. Otherwise they would remove its healthy groups.
    starts_anew = health and (health.missing or purpose == "spec")
    if starts_anew and held and published and (in_force := _before_unfinished_edit(held, published, survey)):
        return NoProposal(None, in_force)
    if health and purpose != "spec":
        spec, generation = health.reservation.spec, health.reservation.generation
    else:
        assert isinstance(placement.spec, PlacementSpec)
        spec, generation = placement.spec, placement.generation

    hosts = (
        replace(host, unusable_because=SIZED_BY_ANOTHER)
        if host.sized_by not in (None, placement.name)
        else replace(host, unusable_because="just failed")
        if host.node in left_out
        else host
        for host in ray.hosts.all
    )
    missing = _missing_bundles(health, {host.name for host in ray.hosts.all if host.is_up}) if health else ()
    inventory = free_inventory(
        hosts, observed.settings.level_names, survey, placement.uid, ray.actors, missing
    )
    if health and purpose == "evacuation":
        # If a group has broken meanwhile, its repair comes first.
        return (
            NoProposal(None, health.reservation)
            if health.broken
            else propose_evacuation(observed, health, inventory)
        )

    previous, fallback = None, None
    if health:
        same_spec = health.reservation.generation == generation
        if same_spec and not health.broken and not health.shortfall:
            return Proposal(health.reservation, frozenset(), health.reservation)
        # Until a plan is published it is half made, so all of its groups may go, and must if any does.
        old = health.reservation.plan
        broken = frozenset(health.broken if published else (group.key for group in old.groups))
        keep_healthy = same_spec or keeps_healthy_groups(health.reservation.spec, spec)
        previous = Previous(old, broken, repair=bool(published) and keep_healthy)
        fallback = health.reservation if published or health.holds_nothing else None

    try:
        outcome = _assigned_plan(observed, spec, inventory, previous) or plan(spec, inventory, previous)
    except InvalidSpec as error:
        return NoProposal(ReadyCondition("InvalidSpec", str(error)), fallback)
    if isinstance(outcome, Refusal) and purpose == "repair" and previous and previous.repair:
        outcome = mend(spec, inventory, previous, take_from_broken=not may_heal) or outcome
    if isinstance(outcome, Refusal):
        advice = min_replicas_advice(spec, inventory, previous, observed.cluster)
        return NoProposal(
            ReadyCondition("DoesNotFit", _explain(outcome, observed, purpose, survey, advice)), fallback
        )
    if may_heal and previous and mixes_gpus_anew(previous.plan, outcome):
        # A replica would run at the pace of its slowest GPU for good, to save a moment's wait.
        return NoProposal(ReadyCondition("DoesNotFit", "the room at hand has unlike GPUs"), fallback)

    revision = max(observed.record.revision, held.revision if held else 0) + 1
    broken = previous.broken if previous else frozenset()
    proposal = proposal_for(
        observed, Reservation(revision, generation, spec, outcome, ()), inventory, health, broken
    )
    if health and published and purpose == "spec" and (wait := _why_edit_waits(observed, health, proposal)):
        return wait
    same_spec = health is not None and health.reservation.generation == generation
    if health and same_spec and not broken and not proposal.changed_groups(health.reservation):
        if purpose == "surplus" and not proposal.create:
            return NoProposal(ReadyCondition("DoesNotFit", str(health.shortfall)), fallback)
        # No worker is on a spare, so for drivers this is no new plan.
        proposal = replace(
            proposal, reservation=replace(health.reservation, spares=proposal.reservation.spares)
        )
    return replace(proposal, fallback=fallback)


def _missing_bundles(health: Health, live_hosts: Collection[str]) -> list[ResourceUse]:
    plan = health.reservation.plan
    bundles = (bundle for key, own in plan.groups if key in health.missing for bundle in own)
    return [(name, bundle_resources(b)) for b in bundles if (name := plan.hosts[b.host].name) in live_hosts]


def _before_unfinished_edit(stored: Reservation, published: Published, survey: Survey) -> Reservation | None:
    """The reservation that drivers still use, if `stored` is of an edit that they were never told of."""
    # An edit that needs no new plan keeps the revision, and so has nothing to leave unfinished.
    is_later = published.generation < stored.generation and published.revision < stored.revision
    if not (is_later and (in_force := _recover_from_ray(published, survey))):
        return None
    # The published value has only the names of the spares, which are too little to recover them from.
    in_use = {host.name for host in in_force.plan.hosts}
    return replace(in_force, spares=tuple(each for each in stored.spares if each.host.name not in in_use))


def _why_edit_waits(observed: ObservedPlacement, health: Health, proposal: Proposal) -> NoProposal | None:
    old, new = health.reservation, proposal.reservation
    policy, edits = new.spec.repair, observed.moves.edits
    if not policy.replan and (healing := proposal.create & health.broken.keys() - health.missing):
        message = f"the edit would rebuild {some(sorted(healing))}, and spec.repair.replan is false"
        return NoProposal(ReadyCondition("Repairing", message), old)
    if not policy.evacuate:
        return None
    ended = proposal.ended_groups(health)
    had_notice = (key for key, each in edits.items() if observed.now >= each.deadline)
    if not ended.difference(had_notice, groups_without_actors(observed.placement.uid, health, observed.view)):
        return None
    deadline = observed.now + observed.moves.notice_seconds
    if ended <= edits.keys():
        deadline = edits[min(ended)].deadline
    due = (Move("Edited", key, deadline, generation=new.generation) for key in sorted(ended))
    return NoProposal(None, old, (*due, *observed.moves.evacuations.values()))


def _assigned_plan(
    observed: ObservedPlacement, spec: PlacementSpec, inventory: Inventory, previous: Previous | None
) -> Plan | None:
    """The plan that the pods were chosen for, unless Ray's nodes have turned out to differ from it."""
    assignment = observed.steering.assignment
    if (
        not (assignment and assignment.plan)
        or spec != observed.placement.spec
        or (previous and previous.broken)
    ):
        return None
    assigned, live = decode_plan(assignment.plan), observed.view.hosts.all
    by_pod = {host.pod_name: host for host in live}
    by_slot = {host.ray.labels.get(names.SLOT_ID): host for host in live}
    found = [by_slot.get(label_value(each.name)) or by_pod.get(each.name) for each in assigned.hosts]
    hosts = tuple(PlannedHost(each.name, each.node, each.domains) for each in found if each)
    assigned = replace(assigned, hosts=hosts)
    if len(hosts) < len(found) or violations(at_wanted_size(spec), inventory, assigned, previous):
        return None
    if previous and previous.repair:
        in_both = {each.key for each in previous.plan.groups} & {each.key for each in assigned.groups}
        return assigned if in_both.issubset(unchanged_groups(previous.plan, assigned)) else None
    return assigned


def _explain(
    refusal: Refusal, observed: ObservedPlacement, purpose: Purpose, survey: Survey, advice: str | None
) -> str:
    """A missing worker comes first, because the rest of the refusal may only follow from that."""
    if purpose == "spec" and (gated := observed.steering.why_gated):
        return gated.message
    up, desired = observed.view.hosts.workers, observed.cluster.desired_workers
    start = (
        f"only {up} of the cluster's {desired} workers are up; until the rest are, " if up < desired else ""
    )
    start += "the broken groups cannot be replanned: " if purpose == "repair" else ""
    gpus = Counter[str]()
    for group in survey.groups:
        if group.owner != observed.placement.uid and (
            name := observed.placement_names.get(group.owner or "")
        ):
            gpus[name] += round(sum(bundle.get("GPU", 0) for bundle in group.bundles))
    return "; ".join(filter(None, [start + refusal.reason.rstrip("."), held_by_others(gpus), advice]))


def _published_by(uid: str, survey: Survey) -> Published | None:
    """What drivers have been told, if it has a plan of this placement's."""
    try:
        published = read_published(json.dumps(survey.published).encode())
    except UnreadableFormat:
        return None
    return published if published.uid == uid and published.plan is not None else None


def _recover_from_ray(published: Published, survey: Survey) -> Reservation | None:
    try:
        old = decode_plan(published.plan or "")
        pins = {node.name: node.pin for node in decode_nodes(published.nodes or "")}
        spec = parse_spec(published.spec)
    except (ValueError, TypeError, LookupError):
        return None
    host_pins = tuple(pins.get(host.name, (names.RAY_NODE_ID, "")) for host in old.hosts)
    by_id = {group.id: group.name for group in survey.groups}
    actual = {
        group.key: by_id[found] for group in old.groups if (found := published.groups.get(group.key)) in by_id
    }
    reservation = Reservation(published.revision, published.generation, spec, old, host_pins)
    return with_group_names(reservation, actual, published.uid)
