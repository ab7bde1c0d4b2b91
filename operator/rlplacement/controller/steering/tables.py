"""Stores each cluster's slot table, in an RLPlan that the RayCluster owns."""

from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import RayCluster, StoredPlan, read_stored_plan
from rlplacement.controller.plan_store import write_plan
from rlplacement.runtime.kube import RAY_CLUSTERS, Kube
from rlplacement.steering.slots import SlotTable, decode_table, encode_table


def table_name(cluster_uid: str) -> str:
    return f"slots-{cluster_uid}"


class Tables:
    def __init__(self, cache: Cache, kube: Kube) -> None:
        self._cache, self._kube = cache, kube
        # By cluster UID, so that each version is decoded once.
        self._decoded: dict[str, tuple[StoredPlan, SlotTable]] = {}

    def stored(self, cluster: RayCluster) -> StoredPlan | None:
        return self._cache.plans.get(cluster.namespace, table_name(cluster.uid))

    def read(self, cluster: RayCluster) -> SlotTable:
        """Raises UnreadableFormat."""
        stored = self.stored(cluster)
        if stored is None:
            return SlotTable()
        if cluster.uid not in self._decoded or self._decoded[cluster.uid][0] is not stored:
            self._decoded[cluster.uid] = stored, decode_table(stored.raw_spec)
        return self._decoded[cluster.uid][1]

    def forget(self, cluster_uid: str) -> None:
        self._decoded.pop(cluster_uid, None)

    async def write(self, cluster: RayCluster, table: SlotTable, over: StoredPlan | None) -> None:
        """Fails with 409 unless `over` is still what is stored."""
        name = table_name(cluster.uid)
        kind = {"apiVersion": RAY_CLUSTERS.api_version, "kind": "RayCluster"}
        answer = await write_plan(
            self._kube, self._cache, name, encode_table(table), owner=cluster, kind=kind, over=over
        )
        # The next cluster must count this one's choices, however late the event comes.
        self._cache.plans.put(read_stored_plan(answer))
