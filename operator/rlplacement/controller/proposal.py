"""Plans the next reservation on the free resources that a Ray job has listed, or refuses. It is pure."""

import json
from collections import Counter
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec, UnreadableFormat
from rlplacement.api.parsing import parse_spec
from rlplacement.api.plan import Group, Plan
from rlplacement.api.plan_codec import decode_plan
from rlplacement.api.published import Published, decode_nodes, read_published
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.health import Health, assess_health, with_domain_labels
from rlplacement.controller.snapshot import PlacementSnapshot, Purpose
from rlplacement.controller.status import ReadyCondition
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.planner.pods.autoscaling import min_replicas_advice
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.reservation.groups import group_names
from rlplacement.reservation.orders import pin_plan
from rlplacement.topology.ray_resources import bundle_resources, free_inventory
from rlplacement.topology.ray_state import Survey


@dataclass(frozen=True)
class Proposal:
    reservation: Reservation
    # The keys of the groups to create, all or none.
    create: frozenset[str]
    # This plan is in force again if those groups are rolled back.
    fallback: Reservation | None


@dataclass(frozen=True)
class NoProposal:
    # This is None if the stored plan only has to be corrected before the next attempt.
    refusal: ReadyCondition | None
    # The plan that stays in force. One that drivers have never seen does not.
    in_force: Reservation | None


def propose(snapshot: PlacementSnapshot, purpose: Purpose, survey: Survey) -> Proposal | NoProposal:
    ray, placement, levels = snapshot.view, snapshot.placement, snapshot.view.hosts.levels
    published = _published_by(placement.uid, survey)
    held = snapshot.health.reservation if snapshot.health else None
    if published and (held is None or published.revision > held.revision):
        # The RLPlan was deleted or restored from a backup.
        held = _recover_from_ray(published, survey) or held
    health = held and assess_health(placement.uid, held, survey.groups, ray.hosts.all, levels)
    # If an edit was stored but its job never finished, the plan that drivers still use must be the one to
    # fall back on. Otherwise a second failure would remove its healthy groups.
    unfinished = (
        health and health.missing and published and published.generation < health.reservation.generation
    )
    if unfinished and published and (in_force := _recover_from_ray(published, survey)):
        return NoProposal(None, in_force)
    if health and purpose == "repair":
        spec, generation = health.reservation.spec, health.reservation.generation
    else:
        assert isinstance(placement.spec, PlacementSpec)
        spec, generation = placement.spec, placement.generation

    previous, fallback = None, None
    if health:
        same_spec = health.reservation.generation == generation
        if same_spec and not health.broken:
            return Proposal(health.reservation, frozenset(), health.reservation)
        # Until a plan is published it is half made, so all of its groups may go, and must if any does.
        old = health.reservation.plan
        broken = frozenset(health.broken if published else (group.key for group in old.groups))
        previous = Previous(old, broken, repair=bool(published) and same_spec)
        fallback = health.reservation if published or health.holds_nothing else None

    inventory = free_inventory(
        ray.hosts.all, snapshot.settings.level_names, survey, placement.uid, ray.actors
    )
    try:
        outcome = plan(spec, inventory, previous)
    except InvalidSpec as error:
        return NoProposal(ReadyCondition("InvalidSpec", str(error)), fallback)
    if isinstance(outcome, Refusal):
        advice = min_replicas_advice(spec, inventory, previous, snapshot.cluster)
        return NoProposal(
            ReadyCondition("DoesNotFit", _explain(outcome, snapshot, purpose, survey, advice)), fallback
        )

    revision = max(snapshot.record.revision, held.revision if held else 0) + 1
    reservation = pin_plan(outcome, ray.hosts.all, spec, generation=generation, revision=revision)
    kept = _names_of_unchanged_groups(health, outcome, placement.uid) if health else {}
    reservation = with_domain_labels(
        _with_group_names(reservation, kept, placement.uid), ray.hosts.all, levels
    )
    # These two are cached, so working them out here spares the leader that.
    _ = reservation.encoded_plan, reservation.summary
    existing = kept.keys() - previous.broken if previous else set()
    return Proposal(reservation, frozenset(group.key for group in outcome.groups) - existing, fallback)


def _explain(
    refusal: Refusal, snapshot: PlacementSnapshot, purpose: Purpose, survey: Survey, advice: str | None
) -> str:
    """A missing worker comes first, because the rest of the refusal may only follow from that."""
    up, desired = snapshot.view.hosts.workers, snapshot.cluster.desired_workers
    start = (
        f"only {up} of the cluster's {desired} workers are up; until the rest are, " if up < desired else ""
    )
    start += "the broken groups cannot be replanned: " if purpose == "repair" else ""
    gpus = Counter[str]()
    for group in survey.groups:
        if group.owner != snapshot.placement.uid and (
            name := snapshot.placement_names.get(group.owner or "")
        ):
            gpus[name] += round(sum(bundle.get("GPU", 0) for bundle in group.bundles))
    return "; ".join(filter(None, [start + refusal.reason.rstrip("."), held_by_others(gpus), advice]))


def _names_of_unchanged_groups(health: Health, new: Plan, uid: str) -> dict[str, str]:
    """By key, the names in Ray of the healthy groups that the new plan leaves exactly as they are."""

    def content(group: Group, of: Plan) -> list[tuple[str, dict[str, float]]]:
        return [(of.hosts[bundle.host].name, bundle_resources(bundle)) for bundle in group.bundles]

    old, old_names = health.reservation.plan, group_names(uid, health.reservation)
    healthy = {group.key: content(group, old) for group in old.groups if group.key not in health.broken}
    return {
        group.key: old_names[group.key]
        for group in new.groups
        if healthy.get(group.key) == content(group, new)
    }


def _with_group_names(reservation: Reservation, actual: dict[str, str], uid: str) -> Reservation:
    """Records the names that differ from those which the reservation's pins would give."""
    derived = group_names(uid, reservation)
    return replace(
        reservation, inherited_names={key: name for key, name in actual.items() if name != derived[key]}
    )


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
        spec = parse_spec(published.full_spec or published.spec)
    except (ValueError, TypeError, LookupError):
        return None
    host_pins = tuple(pins.get(host.name, (names.RAY_NODE_ID, "")) for host in old.hosts)
    by_id = {group.id: group.name for group in survey.groups}
    actual = {
        group.key: by_id[found] for group in old.groups if (found := published.groups.get(group.key)) in by_id
    }
    reservation = Reservation(published.revision, published.generation, spec, old, host_pins)
    return _with_group_names(reservation, actual, published.uid)
