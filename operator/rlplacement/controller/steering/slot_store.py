"""Stores each cluster's slot table, in an RLPlan that the RayCluster owns."""

from rlplacement.api import names
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import RLPlan
from rlplacement.controller.writer import write_plan
from rlplacement.runtime.kube import RAY_CLUSTERS
from rlplacement.steering.slots import SlotTable, decode_table, encode_table
from rlplacement.topology.objects import RayCluster


class SlotStore:
    def __init__(self, clients: Clients) -> None:
        self._cache, self._kube = clients.cache, clients.kube
        # By cluster UID, the latest table, with the version of the RLPlan that it stands for.
        self._tables: dict[str, tuple[RLPlan | None, SlotTable]] = {}

    def stored(self, cluster: RayCluster) -> RLPlan | None:
        return self._cache.plans.get(cluster.namespace, names.slot_table_name(cluster.uid))

    def read(self, cluster: RayCluster) -> SlotTable:
        """Raises UnreadableFormat. A table that is being written counts as stored already."""
        stored, (version, table) = self.stored(cluster), self._tables.get(cluster.uid, (None, SlotTable()))
        if version is not stored:
            table = decode_table(stored.raw_spec) if stored else SlotTable()
            self._tables[cluster.uid] = stored, table
        return table

    def forget(self, cluster_uid: str) -> None:
        self._tables.pop(cluster_uid, None)

    async def write(self, cluster: RayCluster, table: SlotTable, over: RLPlan | None) -> None:
        """Fails with 409 unless `over` is still what is stored. Other clusters see the table at once."""
        self._tables[cluster.uid] = self.stored(cluster), table
        name, kind = names.slot_table_name(cluster.uid), (RAY_CLUSTERS.api_version, "RayCluster")
        try:
            await write_plan(self._kube, self._cache, name, encode_table(table), cluster, kind, over)
        finally:
            self.forget(cluster.uid)
