"""The watched objects, by kind, and who wants to hear when one changes."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.history import History
from rlplacement.api.incidents import FailedNodes, failed_nodes
from rlplacement.api.record import Record, Reservation
from rlplacement.controller.objects import Placement, RayJob, RLPlan
from rlplacement.runtime.kube import Json
from rlplacement.topology.notices import NoticeTable, with_notices
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

T = TypeVar("T", bound=Object)

# A listener is called with the object as it now is or, once it is deleted, as it last was.
Listener = Callable[[Object], None]


class ClusterKey(NamedTuple):
    """Names a RayCluster in a work queue. An empty UID stands for whatever has no cluster."""

    namespace: str
    uid: str

    @classmethod
    def of(cls, cluster: RayCluster) -> "ClusterKey":
        return cls(cluster.namespace, cluster.uid)

    @classmethod
    def owning(cls, owned: Pod | RLPlan) -> "ClusterKey":
        return cls(owned.namespace, owned.owner_uid or "")


class Store(Generic[T]):
    """The objects of one kind. Nodes are under the namespace ""."""

    def __init__(self, notify: Listener, keys_of: Callable[[T], Iterable[Hashable]] = lambda _: ()) -> None:
        """`keys_of` gives the keys by which `find` returns an object."""
        self._notify, self._keys_of = notify, keys_of
        self._namespaces: dict[str, dict[str, T]] = {}
        # Without this, each cluster's pass would read the objects of all others.
        self._index: dict[Hashable, dict[tuple[str, str], T]] = {}

    def __iter__(self) -> Iterator[T]:
        return (each for namespace in self._namespaces.values() for each in namespace.values())

    def within(self, namespace: str) -> Mapping[str, T]:
        """The objects by name. The mapping keeps changing, so copy it before any `await`."""
        return self._namespaces.get(namespace, {})

    def get(self, namespace: str, name: str) -> T | None:
        return self.within(namespace).get(name)

    def find(self, key: Hashable) -> list[T]:
        return list(self._index.get(key, {}).values())

    def put(self, new: T) -> None:
        """Keeps the later version, since our own writes are put here ahead of their events."""
        old = self.get(new.namespace, new.name)
        if old is None or old.uid != new.uid or old.version < new.version:
            self.amend(new)

    def amend(self, new: T) -> None:
        """Replaces an object whatever its version, as when more has become known about it."""
        old = self.get(new.namespace, new.name)
        self._namespaces.setdefault(new.namespace, {})[new.name] = new
        self._reindex(new, set(self._keys_of(new)), before=old)
        if new != old:
            self._notify(new)

    def drop(self, gone: Object) -> None:
        old = self.get(gone.namespace, gone.name)
        if old is None or old.uid != gone.uid:
            return
        del self._namespaces[gone.namespace][gone.name]
        if not self._namespaces[gone.namespace]:
            del self._namespaces[gone.namespace]
        self._reindex(old, set(), before=old)
        self._notify(old)

    def _reindex(self, of: T, keys: set[Hashable], *, before: T | None) -> None:
        for key in keys:
            self._index.setdefault(key, {})[of.namespace, of.name] = of
        for key in set(self._keys_of(before) if before else ()) - keys:
            del self._index[key][of.namespace, of.name]
            if not self._index[key]:
                del self._index[key]


class Cache:
    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self.nodes = Store[Node](self._notify)
        # Only KubeRay's pods are watched.
        self.pods = Store[Pod](self._notify, lambda pod: [ClusterKey.owning(pod), pod.node])
        self.clusters = Store[RayCluster](self._notify, lambda cluster: [ClusterKey.of(cluster)])
        self.jobs = Store[RayJob](self._notify, lambda job: [(job.namespace, job.cluster)])
        self.placements = Store[Placement](
            self._notify,
            lambda p: [(p.namespace, *p.cluster_ref), (p.namespace, "RayCluster", p.status.get("cluster"))],
        )
        self.plans = Store[RLPlan](self._notify, lambda plan: [ClusterKey.owning(plan), *plan.nodes])
        # All clusters share this until a node changes. It is then replaced, and never changed in place.
        self._node_bodies: dict[str, Json] | None = None
        # By cluster UID. Only pods change all the time, so any other change empties this.
        self._amended_nodes: dict[str, dict[str, Node]] = {}

    def cluster(self, key: ClusterKey) -> RayCluster | None:
        return next(iter(self.clusters.find(key)), None)

    def pods_of(self, cluster: RayCluster | ClusterKey) -> list[Pod]:
        """Pods are matched by their owner, because anyone can put a cluster's label on a pod."""
        return self.pods.find((cluster.namespace, cluster.uid))

    def pods_on(self, node: str) -> list[Pod]:
        return self.pods.find(node)

    def clusters_on(self, node: str) -> set[ClusterKey]:
        """Those that have a pod on the node, or a slot or a notice, either of which can outlast the pod."""
        return {*map(ClusterKey.owning, self.pods.find(node)), *map(ClusterKey.owning, self.plans.find(node))}

    def placements_about(self, subject: RayCluster | RayJob) -> list[Placement]:
        """Those that name it in their spec or their status, or that name a RayJob which runs on it."""
        references = [("RayJob", subject.name)]
        if isinstance(subject, RayCluster):
            jobs = self.jobs.find((subject.namespace, subject.name))
            references = [("RayCluster", subject.name), *(("RayJob", job.name) for job in jobs)]
        found = (each for key in references for each in self.placements.find((subject.namespace, *key)))
        return list({each.name: each for each in found}.values())

    def record_of(self, placement: Placement) -> Record | UnreadableFormat:
        """An RLPlan of this name that the placement does not own says nothing about it."""
        stored = self.plans.get(placement.namespace, placement.name)
        return stored.record if stored and stored.owner_uid == placement.uid else Record()

    def slots_of(self, cluster: RayCluster | ClusterKey) -> RLPlan | None:
        return self.plans.get(cluster.namespace, names.slot_table_name(cluster.uid))

    def notices_of(self, cluster: RayCluster | ClusterKey) -> RLPlan | None:
        return self.plans.get(cluster.namespace, names.notice_table_name(cluster.uid))

    def stored_history(self, placement: Placement) -> RLPlan | None:
        return self.plans.get(placement.namespace, names.history_name(placement.uid))

    def history_of(self, placement: Placement) -> History | None:
        stored = self.stored_history(placement)
        return stored.history if stored and isinstance(stored.history, History) else None

    def failed_nodes_of(self, placement: Placement) -> FailedNodes:
        history = self.history_of(placement)
        return failed_nodes(history, time.time()) if history else FailedNodes({}, {})

    def nodes_avoided_by(self, placement: Placement) -> frozenset[str]:
        """Those that its annotation names, and those that keep failing under it."""
        return placement.avoided_nodes.union(self.failed_nodes_of(placement).avoided)

    def plans_left_to(self, cluster: RayCluster | ClusterKey) -> list[RLPlan]:
        """The plans of placements that were deleted while the cluster's Ray could not be reached."""
        owned = self.plans.find((cluster.namespace, cluster.uid))
        return [each for each in owned if not each.name.endswith(cluster.uid)]

    def nodes_seen_by(self, cluster: RayCluster) -> Mapping[str, Json]:
        """The bodies of all nodes, by name."""
        if self._node_bodies is None:
            self._node_bodies = {node.name: node.body for node in self.nodes}
        own = {name: node.body for name, node in self.nodes_amended_for(cluster).items()}
        return self._node_bodies | own if own else self._node_bodies

    def nodes_amended_for(self, cluster: RayCluster) -> dict[str, Node]:
        """The nodes that look different to this cluster. Those that are at risk have its notices.

        Nodes in the cluster's plans keep any topology label that has vanished. GPU Feature Discovery takes
        its labels away while it restarts. The next key of the level would then put the node in another rack,
        and healthy groups would be rebuilt.
        """
        if cluster.uid in self._amended_nodes:
            return self._amended_nodes[cluster.uid]
        known, nodes = self.nodes.within(""), dict[str, Node]()
        for reservation in self._reservations_on(cluster):
            for name, labels in reservation.node_labels.items():
                if (node := known.get(name)) and not labels.items() <= node.labels.items():
                    nodes[name] = nodes.get(name, node).with_default_labels(labels)
        stored = self.notices_of(cluster)
        if stored and isinstance(stored.notices, NoticeTable):
            for notice in stored.notices.notices:
                if node := nodes.get(notice.node) or known.get(notice.node):
                    nodes[node.name] = replace(node, body=with_notices(node.body, [notice]))
        self._amended_nodes[cluster.uid] = nodes
        return nodes

    def _reservations_on(self, cluster: RayCluster) -> Iterator[Reservation]:
        for record in map(self.record_of, self.placements_about(cluster)):
            if isinstance(record, Record) and record.reservation and record.cluster_uid == cluster.uid:
                yield record.reservation

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _notify(self, changed: Object) -> None:
        if isinstance(changed, Node):
            self._node_bodies = None
        if not isinstance(changed, Pod):
            self._amended_nodes = {}
        for listener in self._listeners:
            listener(changed)
