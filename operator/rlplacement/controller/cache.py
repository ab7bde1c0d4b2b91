"""The watched objects, by kind, and who wants to hear when one changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.record import Record, Reservation
from rlplacement.controller.objects import Placement, RayJob, RLPlan
from rlplacement.controller.status import ReadyCondition
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.topology.notices import NoticeTable, with_notices
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

T = TypeVar("T", bound=Object)
Report = TypeVar("Report")

# A listener is called with the object as it now is or, once it is deleted, as it last was.
Listener = Callable[[Object], None]


class ClusterKey(NamedTuple):
    """Names a RayCluster in a work queue. An empty UID stands for whatever has no cluster."""

    namespace: str
    uid: str

    @classmethod
    def of_pod(cls, pod: Pod) -> "ClusterKey":
        return cls(pod.namespace, pod.owner_uid or "")


class Store(Generic[T]):
    """The objects of one kind. Nodes are under the namespace ""."""

    def __init__(self, notify: Listener, keys_of: Callable[[T], Iterable[Hashable]] = lambda _: ()) -> None:
        """`keys_of` gives the keys by which `find` returns an object."""
        self._notify, self._keys_of = notify, keys_of
        self._namespaces: dict[str, dict[str, T]] = {}
        # By namespace and key, the objects' names. Without it, each cluster's pass would read all others'.
        self._index: dict[tuple[str, Hashable], dict[str, None]] = {}

    def __iter__(self) -> Iterator[T]:
        return (each for namespace in self._namespaces.values() for each in namespace.values())

    def within(self, namespace: str) -> Mapping[str, T]:
        """The objects by name. The mapping keeps changing, so copy it before any `await`."""
        return self._namespaces.get(namespace, {})

    def get(self, namespace: str, name: str) -> T | None:
        return self.within(namespace).get(name)

    def find(self, namespace: str, key: Hashable) -> list[T]:
        objects = self.within(namespace)
        return [objects[name] for name in self._index.get((namespace, key), ())]

    def put(self, new: T) -> None:
        """Keeps the later version, since our own writes are put here ahead of their events."""
        old = self.get(new.namespace, new.name)
        if old is None or old.uid != new.uid or old.version < new.version:
            self.amend(new)

    def amend(self, new: T) -> None:
        """Replaces an object whatever its version, as when more has become known about it."""
        old = self.get(new.namespace, new.name)
        self._namespaces.setdefault(new.namespace, {})[new.name] = new
        self._reindex(new, set(self._keys_of(old) if old else ()), set(self._keys_of(new)))
        if new != old:
            self._notify(new)

    def drop(self, gone: Object) -> None:
        old = self.get(gone.namespace, gone.name)
        if old is None or old.uid != gone.uid:
            return
        del self._namespaces[gone.namespace][gone.name]
        if not self._namespaces[gone.namespace]:
            del self._namespaces[gone.namespace]
        self._reindex(old, set(self._keys_of(old)), set())
        self._notify(old)

    def _reindex(self, of: Object, old_keys: set[Hashable], new_keys: set[Hashable]) -> None:
        for key in new_keys - old_keys:
            self._index.setdefault((of.namespace, key), {})[of.name] = None
        for key in old_keys - new_keys:
            del self._index[of.namespace, key][of.name]
            if not self._index[of.namespace, key]:
                del self._index[of.namespace, key]


class Reports(Generic[Report]):
    """What one loop has to tell another about the placements of each cluster."""

    def __init__(self, notify: Callable[[str, str], None]) -> None:
        self._notify = notify
        self._clusters: dict[ClusterKey, Mapping[str, Report]] = {}

    def get(self, cluster: ClusterKey, placement: str) -> Report | None:
        return self._clusters.get(cluster, {}).get(placement)

    def set(self, cluster: ClusterKey, by_placement: Mapping[str, Report]) -> None:
        old = self._clusters.pop(cluster, {})
        if by_placement:
            self._clusters[cluster] = by_placement
        for name in sorted({*old, *by_placement}):
            if old.get(name) != by_placement.get(name):
                self._notify(cluster.namespace, name)


class Cache:
    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self.nodes = Store[Node](self._notify)
        # Only KubeRay's pods are watched.
        self.pods = Store[Pod](self._notify, lambda pod: [pod.owner_uid or ""])
        self.clusters = Store[RayCluster](self._notify, lambda cluster: [cluster.uid])
        self.jobs = Store[RayJob](self._notify, lambda job: [job.cluster])
        self.placements = Store[Placement](
            self._notify, lambda each: [each.cluster_ref, ("RayCluster", each.status.get("cluster"))]
        )
        self.plans = Store[RLPlan](self._notify, lambda plan: [plan.owner_uid])
        # Steering writes these for the placements' loop to report.
        self.why_pods_are_gated = Reports[ReadyCondition](self._notify_placement)
        self.sizing_reports = Reports[SizingReport](self._notify_placement)
        # In an evacuation, steering names the slots whose pods it could replace elsewhere. The placements'
        # loop answers with those that drivers have left. Both use the values of the `slot-id` label.
        self.replaceable_slots = Reports[frozenset[str]](self._notify_placement)
        self.vacated_slots = Reports[frozenset[str]](self._notify_placement)

    def cluster(self, key: ClusterKey) -> RayCluster | None:
        return next(iter(self.clusters.find(*key)), None)

    def pods_of(self, cluster: RayCluster | ClusterKey) -> list[Pod]:
        """Pods are matched by their owner, because anyone can put a cluster's label on a pod."""
        return self.pods.find(cluster.namespace, cluster.uid)

    def placements_about(self, subject: RayCluster | RayJob) -> list[Placement]:
        """Those that name it in their spec or their status, or that name a RayJob which runs on it."""
        references = [("RayJob", subject.name)]
        if isinstance(subject, RayCluster):
            jobs = self.jobs.find(subject.namespace, subject.name)
            references = [("RayCluster", subject.name), *(("RayJob", job.name) for job in jobs)]
        found = (each for key in references for each in self.placements.find(subject.namespace, key))
        return list({each.name: each for each in found}.values())

    def record_of(self, placement: Placement) -> Record | UnreadableFormat:
        """An RLPlan of this name that the placement does not own says nothing about it."""
        stored = self.plans.get(placement.namespace, placement.name)
        return stored.record if stored and stored.owner_uid == placement.uid else Record()

    def stored_history(self, placement: Placement) -> RLPlan | None:
        return self.plans.get(placement.namespace, names.history_name(placement.uid))

    def plans_left_to(self, cluster: RayCluster) -> list[RLPlan]:
        """The plans of placements that were deleted while the cluster's Ray could not be reached."""
        owned = self.plans.find(cluster.namespace, cluster.uid)
        return [each for each in owned if not each.name.endswith(cluster.uid)]

    def nodes_seen_by(self, cluster: RayCluster) -> dict[str, Node]:
        """All nodes by name, with the cluster's notices about those that are at risk.

        Nodes in the cluster's plans keep any topology label that has vanished. GPU Feature Discovery takes
        its labels away while it restarts. The next key of the level would then put the node in another rack,
        and healthy groups would be rebuilt.
        """
        nodes = dict(self.nodes.within(""))
        for reservation in self._reservations_on(cluster):
            for name, labels in reservation.node_labels.items():
                if name in nodes:
                    nodes[name] = nodes[name].with_default_labels(labels)
        stored = self.plans.get(cluster.namespace, names.notice_table_name(cluster.uid))
        if stored and isinstance(stored.notices, NoticeTable):
            for notice in stored.notices.notices:
                if node := nodes.get(notice.node):
                    nodes[node.name] = replace(node, body=with_notices(node.body, [notice]))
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

    def _notify_placement(self, namespace: str, name: str) -> None:
        if placement := self.placements.get(namespace, name):
            self._notify(placement)

    def _notify(self, changed: Object) -> None:
        for listener in self._listeners:
            listener(changed)
