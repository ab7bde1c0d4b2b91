"""Builds steering's snapshot of one cluster from the cache and from the latest poll of Ray."""

import time
from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.record import Record
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import Placement
from rlplacement.controller.ray_view import RayView
from rlplacement.controller.targets import only_placement, placements_on, target_of
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.snapshot import ClusterSnapshot, PlacementState, RayPoll
from rlplacement.topology.objects import Pod, RayCluster
from rlplacement.topology.ray_resources import use_in_ray


def cluster_snapshot(clients: Clients, cluster: RayCluster, table: SlotTable) -> ClusterSnapshot:
    """The caller adds the nodes, Ray's state and what the loop remembers, where it needs them."""
    cache, now = clients.cache, time.time()
    only, doomed = only_placement(cluster, cache), cluster.workers_to_delete

    def as_it_will_be(pod: Pod) -> Pod:
        if only and pod.steered_for == names.ONLY_PLACEMENT:
            pod = replace(pod, annotations={**pod.annotations, names.STEER: only})
        # KubeRay is about to delete such a pod.
        return replace(pod, deleted=now) if pod.name in doomed and not pod.terminating else pod

    return ClusterSnapshot(
        now=now,
        name=cluster.name,
        levels=clients.settings.levels,
        nodes={},
        groups={
            each.shape.group: each.for_only_placement(only) if only else each for each in cluster.groups or ()
        },
        placements={each.name: _state_of(each, cluster, cache) for each in placements_on(cluster, cache)},
        pods={pod.uid: as_it_will_be(pod) for pod in cache.pods_of(cluster)},
        table=table,
        cannot_create_workers=cluster.cannot_create_workers,
    )


def summarise_view(view: RayView, placement_uids: set[str]) -> RayPoll:
    """The groups of these placements are left out, because their stored plans are more up to date."""
    pod_names = {host.ray.id: host.pod_name for host in view.hosts.all}
    uses = use_in_ray((group for group in view.groups if group.owner not in placement_uids), view.actors)
    busy = {node for group in view.groups for node in group.nodes} | {actor.node for actor in view.actors}
    busy |= view.nodes_with_tasks or set()
    # What runs on a Ray node whose pod is not known could be on any of them.
    known = view.has_all_actors and view.nodes_with_tasks is not None
    known = known and all(pod_names.get(node, "gone") for node in busy)
    return RayPoll(
        view.polled_at,
        frozenset(slot for host in view.hosts.all if (slot := host.ray.labels.get(names.SLOT_ID))),
        [(pod, amounts) for node, amounts in uses if (pod := pod_names.get(node))],
        frozenset(filter(None, map(pod_names.get, busy))) if known else None,
    )


def _state_of(placement: Placement, cluster: RayCluster, cache: Cache) -> PlacementState:
    record, spec = cache.record_of(placement), placement.spec
    reservation = (
        record.reservation if isinstance(record, Record) and record.cluster_uid == cluster.uid else None
    )
    up_to_date = reservation is not None and reservation.generation == placement.generation
    broken = frozenset(record.broken_since if reservation and isinstance(record, Record) else ())
    return PlacementState(
        spec if isinstance(spec, PlacementSpec) else str(spec),
        reservation,
        up_to_date,
        placement.avoided_nodes,
        broken,
        has_ended=target_of(placement, cache).inactive is not None,
    )
