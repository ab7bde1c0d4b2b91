"""The loop that stores since when each RayCluster's nodes have been at risk. It does not need Ray."""

import logging
import time

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.targets import clusters_affected_by, placements_on
from rlplacement.controller.writer import write_plan
from rlplacement.runtime.kube import RAY_CLUSTERS
from rlplacement.topology.notice_lifecycle import ClusterOnNodes, next_notices
from rlplacement.topology.notices import NoticeTable, encode_notices
from rlplacement.topology.objects import Node, Object, Pod

log = logging.getLogger(__name__)

# This long after the longest notice is up, an evictor that tries only now and then has still got through.
_ABANDONED_AFTER_SECONDS = 3600


class NoticeController:
    def __init__(self, clients: Clients) -> None:
        self._clients, self._cache = clients, clients.cache
        # The clusters that have something stored, which any change to a node may end.
        self._with_notices: set[ClusterKey] = set()
        self.queue = WorkQueue[ClusterKey](self._reconcile_cluster)

    def on_change(self, changed: Object) -> None:
        for key in self._clusters_affected_by(changed):
            self.queue.add(key)

    def _clusters_affected_by(self, changed: Object) -> set[ClusterKey]:
        if isinstance(changed, Node):
            on_node = (pod for pod in self._cache.pods if pod.node == changed.name)
            return self._with_notices | set(map(ClusterKey.of_pod, on_node))
        if isinstance(changed, Pod):
            return {ClusterKey.of_pod(changed)} if changed.node else set()
        return clusters_affected_by(changed, self._cache)

    async def _reconcile_cluster(self, key: ClusterKey) -> float | None:
        cache, cluster = self._cache, self._cache.cluster(key)
        self._with_notices.discard(key)
        if cluster is None or cluster.deleted is not None:
            return None
        name = names.notice_table_name(cluster.uid)
        stored = cache.plans.get(cluster.namespace, name)
        old = stored.notices if stored else NoticeTable()
        if isinstance(old, UnreadableFormat):
            log.warning("%s; or delete RLPlan %s", old, name, extra={"namespace": cluster.namespace})
            return None
        avoided = {each.name: each.avoided_nodes for each in placements_on(cluster, cache)}
        if not avoided and not stored:
            # No placement uses the cluster, so there is nobody to tell.
            return None
        seen = ClusterOnNodes(
            now=time.time(),
            nodes=cache.nodes.within(""),
            pods=cache.pods_of(cluster),
            avoided_nodes=avoided,
            gpu_resources=self._clients.settings.gpu_resources,
            eviction_seconds=self._clients.settings.max_notice_seconds + _ABANDONED_AFTER_SECONDS,
        )
        blip_seconds = self._clients.settings.missing_gpu_seconds
        new = next_notices(old, seen, blip_seconds)
        if new != NoticeTable():
            self._with_notices.add(key)
        if new != old:
            kind = (RAY_CLUSTERS.api_version, "RayCluster")
            await write_plan(self._clients.kube, cache, name, encode_notices(new), cluster, kind, stored)
        ends = [since + blip_seconds for since in new.gpus_missing_since.values()]
        ends += [each.since + seen.eviction_seconds for each in new.notices if each.pod]
        return min(ends) - seen.now if ends else None
