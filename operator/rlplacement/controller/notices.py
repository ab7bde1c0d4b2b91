"""Stores since when a RayCluster's nodes have been at risk. It does not need Ray."""

import logging
import math
import time

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.clients import Clients
from rlplacement.controller.targets import placements_on
from rlplacement.controller.writer import RAY_CLUSTER, write_plan
from rlplacement.topology.notice_lifecycle import ClusterOnNodes, next_notices
from rlplacement.topology.notices import NoticeTable, encode_notices
from rlplacement.topology.objects import RayCluster

log = logging.getLogger(__name__)

# This long after the longest notice is up, an evictor that tries only now and then has still got through.
_ABANDONED_AFTER_SECONDS = 3600


async def update_notices(clients: Clients, cluster: RayCluster) -> float:
    """Returns the seconds after which time alone will have changed them."""
    cache, settings, name = clients.cache, clients.settings, names.notice_table_name(cluster.uid)
    stored = cache.notices_of(cluster)
    old = stored.notices if stored else NoticeTable()
    if isinstance(old, UnreadableFormat):
        log.warning("%s; or delete RLPlan %s", old, name, extra={"namespace": cluster.namespace})
        return math.inf
    avoided = {each.name: cache.nodes_avoided_by(each) for each in placements_on(cluster, cache)}
    # If no placement uses the cluster, there is nobody to tell.
    if cluster.deleted is not None or not (avoided or stored):
        return math.inf
    seen = ClusterOnNodes(
        now=time.time(),
        nodes=cache.nodes.within(""),
        pods=cache.pods_of(cluster),
        avoided_nodes=avoided,
        gpu_resources=settings.gpu_resources,
        eviction_seconds=settings.max_notice_seconds + _ABANDONED_AFTER_SECONDS,
    )
    if (new := next_notices(old, seen, settings.missing_gpu_seconds)) != old:
        await write_plan(clients.kube, cache, name, encode_notices(new), cluster, RAY_CLUSTER, stored)
    ends = [since + settings.missing_gpu_seconds for since in new.gpus_missing_since.values()]
    ends += [each.since + seen.eviction_seconds for each in new.notices if each.pod]
    return min(ends, default=math.inf) - seen.now
