"""The watched objects, by kind, and who wants to hear when one changes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from rlplacement.controller.objects import Node, Object, Placement, Pod, RayCluster, RayJob, StoredPlan
from rlplacement.controller.verdict import Verdict

T = TypeVar("T", bound=Object)

# Called with the object as it now is, or as it last was.
Listener = Callable[[Object], None]


@dataclass(frozen=True)
class LiveSlots:
    """The `slot-id` labels of a cluster's live Ray nodes."""

    ids: frozenset[str]
    # When the look began, in seconds since the epoch.
    seen_at: float


class Store(Generic[T]):
    """The objects of one kind. Nodes are under the namespace ""."""

    def __init__(self, notify: Listener) -> None:
        self._notify = notify
        self._namespaces: dict[str, dict[str, T]] = {}

    def __iter__(self) -> Iterator[T]:
        return (each for namespace in self._namespaces.values() for each in namespace.values())

    def within(self, namespace: str) -> Mapping[str, T]:
        """By name. The mapping is live: copy it before any `await`."""
        return self._namespaces.get(namespace, {})

    def get(self, namespace: str, name: str) -> T | None:
        return self.within(namespace).get(name)

    def put(self, new: T) -> None:
        """Keeps the later version, since our own writes are put here ahead of their events."""
        old = self.get(new.namespace, new.name)
        if old is not None and old.uid == new.uid and old.version >= new.version:
            return
        self._namespaces.setdefault(new.namespace, {})[new.name] = new
        if new != old:
            self._notify(new)

    def drop(self, gone: Object) -> None:
        old = self.get(gone.namespace, gone.name)
        if old is None or old.uid != gone.uid:
            return
        del self._namespaces[gone.namespace][gone.name]
        if not self._namespaces[gone.namespace]:
            del self._namespaces[gone.namespace]
        self._notify(old)


class Cache:
    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self.nodes = Store[Node](self._notify)
        # Only KubeRay's pods.
        self.pods = Store[Pod](self._notify)
        self.clusters = Store[RayCluster](self._notify)
        self.jobs = Store[RayJob](self._notify)
        self.placements = Store[Placement](self._notify)
        self.plans = Store[StoredPlan](self._notify)
        # The leader's two duties tell each other these. By RayCluster UID; absent while unknown.
        self.live_slots: dict[str, LiveSlots] = {}
        # By namespace and placement name, why its pods are held back.
        self.steering_notes: dict[tuple[str, str], Verdict] = {}

    def set_steering_note(self, namespace: str, name: str, note: Verdict | None) -> None:
        if self.steering_notes.get((namespace, name)) == note:
            return
        if note:
            self.steering_notes[namespace, name] = note
        else:
            del self.steering_notes[namespace, name]
        if placement := self.placements.get(namespace, name):
            self._notify(placement)

    def pods_of(self, cluster: RayCluster) -> list[Pod]:
        """By owner, not by label: anyone can put a cluster's label on a pod."""
        return [pod for pod in self.pods.within(cluster.namespace).values() if pod.owner_uid == cluster.uid]

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _notify(self, changed: Object) -> None:
        for listener in self._listeners:
            listener(changed)
