"""Turns the cache into the scene of one cluster."""

import time

from rlplacement.api import names
from rlplacement.api.record import Record
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import Placement, Pod, RayCluster
from rlplacement.controller.targets import target_of
from rlplacement.runtime.settings import Settings
from rlplacement.steering.release import slot_of
from rlplacement.steering.scene import LiveRay, PlacementState, RayPod, Scene, WorkerGroup
from rlplacement.steering.slots import SlotTable, whole_number
from rlplacement.topology.pods import ENDED_PHASES


def scene_of(cluster: RayCluster, table: SlotTable, cache: Cache, settings: Settings) -> Scene:
    """Without the nodes, and without what only the duty remembers."""
    live = cache.live_slots.get(cluster.uid)
    return Scene(
        now=time.time(),
        levels=settings.levels,
        nodes={},
        groups={
            shape.group: WorkerGroup(shape.count, shape.hosts_per_replica, requests=shape.requests)
            for shape in (group.shape for group in cluster.groups or ())
        },
        pods={pod.uid: ray_pod(pod) for pod in cache.pods_of(cluster)},
        table=table,
        placements={
            placement.name: _state_of(placement, cluster, cache)
            for placement in cache.placements.within(cluster.namespace).values()
            if placement.deleted is None and target_of(placement, cache).cluster == cluster
        },
        ray=LiveRay(live.ids, live.seen_at) if live else None,
    )


def ray_pod(pod: Pod) -> RayPod:
    steer, within = pod.requested(names.STEER), pod.requested(names.REPLICA_WITHIN)
    return RayPod(
        name=pod.name,
        uid=pod.uid,
        group=pod.labels.get(names.KUBERAY_GROUP, ""),
        head=pod.head,
        created=pod.created,
        steer=steer,
        within=within,
        replica_name=pod.labels.get(names.KUBERAY_REPLICA_NAME),
        replica_index=whole_number(pod.labels.get(names.KUBERAY_REPLICA_INDEX)),
        host_index=whole_number(pod.labels.get(names.KUBERAY_HOST_INDEX)),
        gates=pod.gates,
        node=pod.node,
        deleted=pod.deleted is not None,
        ended=pod.phase in ENDED_PHASES,
        slot=slot_of(pod.annotations) if steer or within else None,
        labelled=f"{names.SLOT_ID}=" in pod.annotations.get(names.RAY_LABELS_ANNOTATION, ""),
    )


def _state_of(placement: Placement, cluster: RayCluster, cache: Cache) -> PlacementState:
    stored = cache.plans.get(placement.namespace, placement.name)
    record = stored.record if stored and stored.owner_uid == placement.uid else None
    reservation = (
        record.reservation if isinstance(record, Record) and record.cluster_uid == cluster.uid else None
    )
    spec = placement.spec
    return PlacementState(
        spec if isinstance(spec, PlacementSpec) else str(spec),
        reservation,
        current=reservation is not None and reservation.generation == placement.generation,
    )
