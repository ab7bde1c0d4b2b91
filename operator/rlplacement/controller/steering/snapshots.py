"""Builds steering's snapshot of one cluster from the cache and from the latest poll of Ray."""

import time

from rlplacement.api import names
from rlplacement.api.record import Record
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import Placement
from rlplacement.controller.ray_view import RayView
from rlplacement.controller.targets import target_of
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.snapshot import ClusterSnapshot, PlacementState, RayPoll
from rlplacement.topology.objects import RayCluster
from rlplacement.topology.ray_resources import use_in_ray


def cluster_snapshot(clients: Clients, cluster: RayCluster, table: SlotTable) -> ClusterSnapshot:
    """The caller adds the nodes, Ray's state and what the loop remembers, where it needs them."""
    cache = clients.cache
    return ClusterSnapshot(
        now=time.time(),
        levels=clients.settings.levels,
        nodes={},
        groups={group.shape.group: group for group in cluster.groups or ()},
        placements={each.name: _state_of(each, cluster, cache) for each in placements_on(cluster, cache)},
        pods={pod.uid: pod for pod in cache.pods_of(cluster)},
        table=table,
    )


def placements_on(cluster: RayCluster, cache: Cache) -> list[Placement]:
    everyone = cache.placements.within(cluster.namespace).values()
    return [each for each in everyone if each.deleted is None and target_of(each, cache).cluster == cluster]


def summarise_view(view: RayView, placement_uids: set[str]) -> RayPoll:
    """The groups of these placements are left out, because their stored plans are more up to date."""
    pod_names = {host.ray.id: host.pod_name for host in view.hosts.all}
    uses = use_in_ray((group for group in view.groups if group.owner not in placement_uids), view.actors)
    return RayPoll(
        view.polled_at,
        frozenset(slot for host in view.hosts.all if (slot := host.ray.labels.get(names.SLOT_ID))),
        [(pod, amounts) for node, amounts in uses if (pod := pod_names.get(node))],
    )


def _state_of(placement: Placement, cluster: RayCluster, cache: Cache) -> PlacementState:
    record, spec = cache.record_of(placement), placement.spec
    reservation = (
        record.reservation if isinstance(record, Record) and record.cluster_uid == cluster.uid else None
    )
    up_to_date = reservation is not None and reservation.generation == placement.generation
    return PlacementState(
        spec if isinstance(spec, PlacementSpec) else str(spec),
        reservation,
        up_to_date,
        placement.avoided_nodes,
    )
