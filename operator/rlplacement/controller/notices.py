"""Stores since when a RayCluster's nodes have been at risk. It does not need Ray."""

import logging
import math
import time

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.clients import Clients
from rlplacement.controller.targets import placements_on
from rlplacement.controller.writer import write_plan
from rlplacement.topology.notice_lifecycle import ClusterOnNodes, next_notices
from rlplacement.topology.notices import NoticeTable, encode_notices
from rlplacement.topology.objects import RayCluster

log = logging.getLogger(__name__)

# This long after the longest notice is up, an evictor that tries only now and then has still got through.
_ABANDONED_AFTER_SECONDS = 3600


async def update_notices(clients: Clients, cluster: RayCluster, unchecked: set[str]) -> float:
    """Returns the seconds after which time alone will have changed them.

    `unchecked` has the nodes that have changed, or whose pods have. Those that prove safe are taken out.
    """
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
    in_table = {*(each.node for each in old.notices), *old.gpus_missing_since}
    nodes = unchecked.union(in_table, *avoided.values())
    seen = ClusterOnNodes(
        now=time.time(),
        nodes=cache.nodes.within(""),
        pods=[pod for node in nodes for pod in cache.pods_on(node) if pod.owner_uid == cluster.uid],
        avoided_nodes=avoided,
        gpu_resources=settings.gpu_resources,
        eviction_seconds=settings.max_notice_seconds + _ABANDONED_AFTER_SECONDS,
    )
    if (new := next_notices(old, seen, settings.missing_gpu_seconds)) != old:
        await write_plan(clients, name, encode_notices(new), cluster, stored)
    else:
        unchecked &= in_table
    ends = [since + settings.missing_gpu_seconds for since in new.gpus_missing_since.values()]
    ends += [each.since + seen.eviction_seconds for each in new.notices if each.pod]
    return min(ends, default=math.inf) - seen.now
