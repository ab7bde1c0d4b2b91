"""Stores each cluster's slot table, in an RLPlan that the RayCluster owns."""

from rlplacement.api import names
from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import RayCluster, StoredPlan, read_stored_plan
from rlplacement.runtime.kube import PLANS, RAY_CLUSTERS, Json, Kube, KubeError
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
        owner = {"apiVersion": RAY_CLUSTERS.api_version, "kind": "RayCluster", "name": cluster.name}
        body: Json = {
            "apiVersion": names.API_VERSION,
            "kind": names.PLAN_KIND,
            "metadata": {
                "name": name,
                "ownerReferences": [{**owner, "uid": cluster.uid, "controller": True}],
            },
            "spec": encode_table(table),
        }
        if over is None:
            answer = await self._kube.create(PLANS.path(cluster.namespace), body)
        else:
            body["metadata"]["resourceVersion"] = str(over.version)
            try:
                answer = await self._kube.replace(PLANS.path(cluster.namespace, name), body)
            except KubeError as error:
                if error.status == 404:
                    self._cache.plans.drop(over)
                raise
        # The next cluster must count this one's choices, however late the event comes.
        self._cache.plans.put(read_stored_plan(answer))
