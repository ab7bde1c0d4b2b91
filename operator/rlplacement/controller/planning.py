"""From a survey to the next reservation, or to the reason why there is none. Pure."""

import json
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec, UnreadableFormat
from rlplacement.api.parsing import parse_spec
from rlplacement.api.plan import Group, Plan
from rlplacement.api.plan_codec import decode_plan
from rlplacement.api.published import Published, decode_nodes, read_published
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.autoscaling import min_replicas_advice
from rlplacement.controller.health import Health, assess
from rlplacement.controller.snapshot import Purpose, Snapshot
from rlplacement.controller.verdict import Verdict
from rlplacement.controller.view import RayView
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.reservation.groups import bundle_resources, group_names
from rlplacement.reservation.hosts import free_inventory
from rlplacement.reservation.orders import pinned
from rlplacement.reservation.survey import Survey


@dataclass(frozen=True)
class Proposal:
    reservation: Reservation
    # The groups to make, all or none.
    create: frozenset[str]
    # What is in force again if they are rolled back.
    fallback: Reservation | None


@dataclass(frozen=True)
class Refused:
    verdict: Verdict
    # What stays in force. The groups of a plan that drivers never saw do not.
    fallback: Reservation | None


def propose(snapshot: Snapshot, purpose: Purpose, survey: Survey) -> Proposal | Refused:
    ray, placement, levels = snapshot.ray, snapshot.placement, snapshot.settings.level_names
    assert isinstance(ray, RayView)
    published = _own_publication(survey, placement.uid)
    held = _latest(snapshot.health.reservation if snapshot.health else None, published, survey, placement.uid)
    health = held and assess(placement.uid, held, survey.groups, ray.hosts.all, levels)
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
        # Until a plan is published it is half made: all of its groups may go, and must if any does.
        served = published is not None and published.plan is not None
        old = health.reservation.plan
        broken = frozenset(health.broken if served else (group.key for group in old.groups))
        previous = Previous(old, broken, repair=served and same_spec)
        fallback = health.reservation if served or health.holds_nothing else None

    inventory = free_inventory(ray.hosts.all, levels, survey, placement.uid, ray.actors)
    try:
        outcome = plan(spec, inventory, previous)
    except InvalidSpec as error:
        return Refused(Verdict("InvalidSpec", str(error)), fallback)
    if isinstance(outcome, Refusal):
        assert snapshot.target.cluster is not None
        advice = min_replicas_advice(spec, inventory, previous, snapshot.target.cluster)
        return Refused(
            Verdict("DoesNotFit", _refusal_text(outcome, snapshot, ray, purpose, advice)), fallback
        )

    revision = max(snapshot.record.revision, held.revision if held else 0) + 1
    reservation = pinned(outcome, ray.hosts.all, spec, generation=generation, revision=revision)
    kept = _kept_names(health, outcome, placement.uid) if health else {}
    reservation = _named(reservation, kept, placement.uid)
    settled = kept.keys() - previous.broken if previous else set()
    return Proposal(reservation, frozenset(group.key for group in outcome.groups) - settled, fallback)


def _refusal_text(
    refusal: Refusal, snapshot: Snapshot, ray: RayView, purpose: Purpose, advice: str | None
) -> str:
    assert snapshot.target.cluster is not None
    desired = snapshot.target.cluster.desired_workers
    parts = [
        ("the broken groups cannot be replanned: " if purpose == "repair" else "")
        + refusal.reason.rstrip(".")
    ]
    if ray.hosts.workers < desired:
        parts.append(f"only {ray.hosts.workers} of the cluster's {desired} workers are up")
    return "; ".join([*parts, *([advice] if advice else [])])


def _kept_names(health: Health, new: Plan, uid: str) -> dict[str, str]:
    """The names of the healthy groups that the new plan leaves exactly as they are."""
    old = health.reservation.plan
    contents = {group.key: _content(group, old) for group in old.groups if group.key not in health.broken}
    old_names = group_names(uid, health.reservation)
    return {
        group.key: old_names[group.key]
        for group in new.groups
        if contents.get(group.key) == _content(group, new)
    }


def _content(group: Group, owner: Plan) -> list[tuple[str, dict[str, float]]]:
    return [(owner.hosts[bundle.host].name, bundle_resources(bundle)) for bundle in group.bundles]


def _named(reservation: Reservation, actual: dict[str, str], uid: str) -> Reservation:
    derived = group_names(uid, reservation)
    return replace(
        reservation, inherited_names={key: name for key, name in actual.items() if name != derived[key]}
    )


def _own_publication(survey: Survey, uid: str) -> Published | None:
    try:
        published = read_published(json.dumps(survey.published).encode())
    except UnreadableFormat:
        return None
    return published if published.uid == uid else None


def _latest(
    stored: Reservation | None, published: Published | None, survey: Survey, uid: str
) -> Reservation | None:
    """The stored reservation, unless it was deleted or restored from a backup and Ray has a later one."""
    if not (published and published.plan and published.nodes) or (
        stored and stored.revision >= published.revision
    ):
        return stored
    try:
        old = decode_plan(published.plan)
        pins = {node.name: node.pin for node in decode_nodes(published.nodes)}
        spec = parse_spec(published.spec)
    except (ValueError, TypeError, LookupError):
        return stored
    host_pins = tuple(pins.get(host.name, (names.RAY_NODE_ID, "")) for host in old.hosts)
    by_id = {group.id: group.name for group in survey.groups}
    actual = {
        group.key: by_id[found] for group in old.groups if (found := published.groups.get(group.key)) in by_id
    }
    return _named(Reservation(published.revision, published.generation, spec, old, host_pins), actual, uid)
