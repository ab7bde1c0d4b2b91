"""Builders of what the controller sees: live hosts, Ray's groups, and snapshots."""

from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.record import Record
from rlplacement.controller.health import assess_health
from rlplacement.controller.objects import Placement
from rlplacement.controller.observed import ObservedPlacement
from rlplacement.controller.proposal import propose
from rlplacement.controller.ray_view import Hosts, RayView
from rlplacement.controller.targets import Target
from rlplacement.reservation.groups import group_names
from rlplacement.runtime.settings import Settings
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import RayCluster
from rlplacement.topology.ray_resources import bundle_resources
from rlplacement.topology.ray_state import RayGroup, RayNode, Survey
from tests.clusters import LEVELS, component

NOW = 10_000.0
UID = "uid-1"
TRAIN = component("train", workers=2, gpu=4, topology={"required": "rack"})
ROLLOUT = component("rollout", gpu=4)


def live(name, *, rack=None, ray_id=None, pin=None, unusable=None):
    """`a1` is a host of rack `a`, with 4 GPUs, pinned by its host-id."""
    pin = pin or (names.HOST_ID, name)
    ray = RayNode(
        id=ray_id or f"id-{name}", address="10.0.0.1", labels=dict([pin]), total={"GPU": 4, "CPU": 8}
    )
    return LiveHost(ray, name, name, {}, ("z", None, rack or name[0]), pin, unusable)


def hosts(text="a1 a2 b1 b2 c1"):
    return tuple(live(name) for name in text.split())


def placement(*components, generation=1, spec=None, **fields):
    raw = {"clusterRef": {"name": "ray"}, "components": list(components or (TRAIN, ROLLOUT)), **(spec or {})}
    fields = {"finalizers": (names.FINALIZER,), **fields}
    return Placement(
        namespace="ns", name="job", uid=UID, generation=generation, raw_spec=raw, levels=LEVELS, **fields
    )


def cluster(**fields):
    return RayCluster(**{"namespace": "ns", "name": "ray", "uid": "cluster-1", **fields})


def groups_of(reservation, live_hosts):
    """The groups as Ray shows them while these hosts are alive."""
    ids, plan = {host.pin: host.ray.id for host in live_hosts}, reservation.plan
    found = []
    for group, name in zip(plan.groups, group_names(UID, reservation).values(), strict=True):
        nodes = tuple(ids.get(reservation.pins[bundle.host], "") for bundle in group.bundles)
        bundles = tuple(map(bundle_resources, group.bundles))
        state = "CREATED" if all(nodes) else "RESCHEDULING"
        found.append(RayGroup(id=name, name=name, owner=UID, state=state, bundles=bundles, nodes=nodes))
    return tuple(found)


def snapshot(wanted=None, *, on=None, record=None, groups=None, **fields):
    on, record = hosts() if on is None else on, record or Record("cluster-1")
    held = record.reservation
    groups = tuple(groups) if groups is not None else groups_of(held, on) if held else ()
    ray = RayView("session-1", Hosts(on), groups, workers_changed_at=NOW)
    health = held and assess_health(UID, held, groups, on, DEFAULT_LEVELS)
    built = ObservedPlacement(
        now=NOW,
        settings=Settings(),
        placement=wanted or placement(),
        target=Target(cluster()),
        record=record,
        ray=ray,
        health=health,
    )
    return replace(built, **fields)


def survey_of(seen, published=None):
    nodes = []
    for host in seen.ray.hosts.all:
        pairs = (pair for group in seen.ray.groups for pair in zip(group.nodes, group.bundles, strict=True))
        bundles = [bundle for node, bundle in pairs if node == host.ray.id]
        free = {name: total - sum(b.get(name, 0) for b in bundles) for name, total in host.ray.total.items()}
        nodes.append(replace(host.ray, available=free))
    return Survey(nodes=nodes, groups=seen.ray.groups, published=published, sequence=0)


def reserved(wanted=None, on=None):
    """The record of a first plan."""
    seen = snapshot(wanted, on=on)
    return Record("cluster-1", propose(seen, "spec", survey_of(seen)).reservation, revision=1, sequence=1)


def hosts_of(reservation, key):
    (group,) = (group for group in reservation.plan.groups if group.key == key)
    return [reservation.plan.hosts[bundle.host].name for bundle in group.bundles]


def without(live_hosts, *gone):
    return tuple(host for host in live_hosts if host.name not in gone)
