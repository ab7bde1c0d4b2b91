"""Nodes, pods and RayClusters, cut down to the fields that we read so that thousands of them stay small.

Two values are equal when nothing that matters to us has changed, whatever their resource versions.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlplacement.api import names
from rlplacement.topology.kuberay import PodClaim, WorkerGroup
from rlplacement.topology.pods import ENDED_PHASES, Amounts

DEFAULT_DASHBOARD_PORT = 8265


@dataclass(frozen=True, kw_only=True)
class Object:
    namespace: str
    name: str
    uid: str
    version: int = field(default=0, compare=False)
    # Both are in seconds since the epoch.
    created: float = 0
    deleted: float | None = None


@dataclass(frozen=True, kw_only=True)
class Node(Object):
    # This has the layout of the original, so that it can be read like a node from a file.
    body: dict[str, Any]

    @property
    def labels(self) -> Mapping[str, str]:
        return self.body["metadata"]["labels"]  # type: ignore[no-any-return]

    def with_default_labels(self, defaults: Mapping[str, str]) -> "Node":
        """Adds those of the labels for which the node has no value."""
        missing = {key: value for key, value in defaults.items() if not self.labels.get(key)}
        if not missing:
            return self
        metadata = self.body["metadata"] | {"labels": {**self.labels, **missing}}
        return replace(self, body=self.body | {"metadata": metadata})


@dataclass(frozen=True)
class TokenSource:
    """Where the head pod itself gets RAY_AUTH_TOKEN from."""

    secret: str = ""
    key: str = ""
    literal: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class Pod(Object):
    """A head or worker pod of KubeRay's. The properties that each pass reads of every pod are cached."""

    # Only KubeRay's keys and ours are kept.
    labels: Mapping[str, str]
    annotations: Mapping[str, str] = field(default_factory=dict)
    owner_uid: str | None = None
    node: str | None = None
    address: str | None = None
    phase: str = "Running"
    ready: bool = True
    # Whether the pod is on its way to being ready, with no sign of trouble.
    starting: bool = False
    gates: tuple[str, ...] = ()
    requests: Amounts = field(default_factory=dict)
    claims: tuple[PodClaim, ...] = ()
    tolerations: tuple[Mapping[str, Any], ...] = ()
    token: TokenSource | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        return {"annotations": self.annotations, "labels": self.labels}

    @cached_property
    def head(self) -> bool:
        return self.labels.get(names.KUBERAY_NODE_TYPE) == "head"

    @cached_property
    def group(self) -> str:
        return self.labels.get(names.KUBERAY_GROUP, "")

    @cached_property
    def replica_name(self) -> str | None:
        """KubeRay deletes all pods with this name when one is lost. It needs RayMultiHostIndexing."""
        return self.labels.get(names.KUBERAY_REPLICA_NAME)

    @property
    def replica_key(self) -> str:
        """This is equal for the pods that KubeRay deletes together, and for no others."""
        return self.replica_name or self.uid

    @cached_property
    def steered_for(self) -> str | None:
        """The name of the placement that the pod asks to be steered for."""
        return names.steered_for(self.metadata)

    @property
    def sized_by(self) -> str | None:
        """The name of the placement that the pod was made for. No other may use it."""
        named = names.requested(self.metadata, names.SIZED_BY)
        return None if named == names.ONLY_PLACEMENT else named

    @property
    def replica_within(self) -> str | None:
        """The level at which the pod asks to share a domain with the rest of its replica."""
        return names.requested(self.metadata, names.REPLICA_WITHIN)

    @cached_property
    def gated(self) -> bool:
        return names.STEERING_GATE in self.gates

    @cached_property
    def asks_for_node(self) -> bool:
        """Whether the pod was let through its gate only so that a node autoscaler adds a node."""
        return self.annotations.get(names.NODE_ANNOTATION) == names.NEW_NODE

    @cached_property
    def ended(self) -> bool:
        return self.phase in ENDED_PHASES

    @cached_property
    def terminating(self) -> bool:
        """Whether the pod is being deleted, or has ended and will be."""
        return self.deleted is not None or self.ended


@dataclass(frozen=True, kw_only=True)
class RayCluster(Object):
    placement_annotation: str | None = None
    suspended: bool = False
    autoscaling: bool = False
    desired_workers: int = 0
    dashboard_port: int = DEFAULT_DASHBOARD_PORT
    # This is None if the resources of a group cannot be read.
    groups: tuple[WorkerGroup, ...] | None = ()
    managed_by_kueue: bool = False
    # Whether the API server refuses KubeRay's next worker pod, as it does once a ResourceQuota is used up.
    cannot_create_workers: bool = False
    # The value of the annotation in which sizing keeps its notes.
    sized: str = ""

    @property
    def workers_to_delete(self) -> set[str]:
        return {name for group in self.groups or () for name in group.workers_to_delete}

    @property
    def stopped_because(self) -> str | None:
        if self.deleted is not None:
            return "is being deleted"
        return "is suspended" if self.suspended else None
