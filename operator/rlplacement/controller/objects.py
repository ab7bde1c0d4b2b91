"""Reads the objects that the API server sends into the small values that the cache keeps."""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from rlplacement.api import names
from rlplacement.api.annotation import annotated_owner_uid, placement_annotation
from rlplacement.api.errors import InvalidSpec, UnreadableFormat
from rlplacement.api.history import History, decode_history
from rlplacement.api.memory import bytes_in_memory
from rlplacement.api.parsing import parse_spec
from rlplacement.api.record import Record, decode_record
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.status import condition_of
from rlplacement.planner import validate
from rlplacement.runtime.kube import Json
from rlplacement.steering.slots import SlotTable, decode_table
from rlplacement.topology.kuberay import (
    desired_pods,
    is_managed_by_kueue,
    pod_claims,
    worker_groups,
)
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from rlplacement.topology.notices import NoticeTable, decode_notices
from rlplacement.topology.objects import DEFAULT_DASHBOARD_PORT, Node, Object, Pod, RayCluster, TokenSource
from rlplacement.topology.pods import pod_requests
from rlplacement.topology.ray_start import Container, find_variable, ray_container
from rlplacement.topology.risk import (
    DEFAULT_PATTERNS,
    SignalPatterns,
    add_signals,
    avoided_nodes,
    find_signals,
)

T = TypeVar("T")
Written = Record | SlotTable | None

_OUR_KEYS = ("ray.io/", f"{names.GROUP}/")
_MAX_FAILURE = 300
_STARTING_REASONS = (None, "ContainerCreating", "PodInitializing")


@dataclass(frozen=True, kw_only=True)
class RayJob(Object):
    cluster: str | None
    # KubeRay's jobDeploymentStatus.
    state: str
    # KubeRay's cause, if the job has failed for good.
    failure: str | None = None
    placement_annotation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Placement(Object):
    generation: int
    raw_spec: Json
    levels: tuple[str, ...]
    finalizers: tuple[str, ...] = ()
    status: Json = field(default_factory=dict)
    # See `annotation.annotated_owner_uid` and `scale.ScaledSpec`.
    annotated_owner_uid: str | None = None
    filled_replicas: str | None = None
    avoided_nodes: frozenset[str] = frozenset()

    @cached_property
    def spec(self) -> PlacementSpec | InvalidSpec:
        try:
            spec = parse_spec(self.raw_spec)
            validate(spec, self.levels)
        except InvalidSpec as error:
            return error.with_traceback(None)
        return spec

    @property
    def is_ready(self) -> bool:
        ready = condition_of(self.status, "Ready")
        return (ready.get("status"), ready.get("observedGeneration")) == ("True", self.generation)

    @property
    def cluster_ref(self) -> tuple[str, str]:
        """The kind and name in `clusterRef`, which is read even from a spec that is otherwise invalid."""
        reference = self.raw_spec.get("clusterRef") or {}
        return reference.get("kind") or "RayCluster", reference.get("name") or ""


@dataclass(frozen=True, kw_only=True)
class RLPlan(Object):
    """Holds a placement's record or history, or a cluster's slot table or notices."""

    owner_uid: str | None
    raw_spec: Json
    # What we wrote ourselves needs no decoding.
    written: Written = field(default=None, compare=False)

    @cached_property
    def record(self) -> Record | UnreadableFormat:
        return self.written if isinstance(self.written, Record) else self._decoded(decode_record)

    @cached_property
    def slots(self) -> SlotTable:
        """Raises UnreadableFormat."""
        return self.written if isinstance(self.written, SlotTable) else decode_table(self.raw_spec)

    @cached_property
    def nodes(self) -> set[str]:
        """The nodes that its slots or notices name. If it cannot be read, its cluster's pass reports that."""
        if self.holds_notices and isinstance(self.notices, NoticeTable):
            return {notice.node for notice in self.notices.notices}
        with contextlib.suppress(UnreadableFormat):
            if self.name == names.slot_table_name(self.owner_uid or ""):
                return {slot.node for slot in self.slots.slots.values()}
        return set()

    @cached_property
    def size(self) -> int:
        """The bytes that it takes in memory, which are slow to count for a large plan."""
        return bytes_in_memory((self.raw_spec, self.record))

    @cached_property
    def history(self) -> History | UnreadableFormat:
        return self._decoded(decode_history)

    @property
    def holds_notices(self) -> bool:
        return self.name == names.notice_table_name(self.owner_uid or "")

    @cached_property
    def notices(self) -> NoticeTable | UnreadableFormat:
        return self._decoded(decode_notices)

    def _decoded(self, decode: Callable[[Json], T]) -> T | UnreadableFormat:
        try:
            return decode(self.raw_spec)
        except UnreadableFormat as error:
            return error.with_traceback(None)


def read_node(
    body: Json,
    patterns: SignalPatterns = DEFAULT_PATTERNS,
    gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES,
) -> Node:
    spec, status = body.get("spec") or {}, body.get("status") or {}
    ready = [{"type": "Ready", "status": "True"}] if _is_ready(status) else []
    slim = {
        "metadata": {"name": body["metadata"]["name"], "labels": _interned(body["metadata"].get("labels"))},
        "spec": {key: spec[key] for key in ("unschedulable", "taints", "providerID") if spec.get(key)},
        "status": {"allocatable": _interned(status.get("allocatable")), "conditions": ready},
    }
    signals = find_signals(body, patterns, gpu_resources, time.time())
    return Node(**_identity(body), body=add_signals(slim, signals))


def read_pod(body: Json) -> Pod:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status") or {}
    labels = _interned(metadata.get("labels"), _OUR_KEYS)
    return Pod(
        **_identity(body),
        labels=labels,
        annotations=_interned(metadata.get("annotations"), _OUR_KEYS),
        owner_uid=_controller_uid(body),
        node=spec.get("nodeName"),
        address=status.get("podIP"),
        phase=status.get("phase", "Pending"),
        ready=_is_ready(status),
        starting=_is_starting(status),
        gates=tuple(gate["name"] for gate in spec.get("schedulingGates") or ()),
        requests=pod_requests(spec),
        claims=pod_claims(spec),
        tolerations=tuple(spec.get("tolerations") or ()),
        token=_token_source(ray_container(spec)) if labels.get(names.KUBERAY_NODE_TYPE) == "head" else None,
    )


def read_cluster(body: Json, gpu_resources: Sequence[str]) -> RayCluster:
    spec = body.get("spec") or {}
    try:
        groups = worker_groups(body, gpu_resources)
    except ValueError:
        groups = None
    failure = condition_of(body.get("status") or {}, "ReplicaFailure")
    return RayCluster(
        **_identity(body),
        placement_annotation=placement_annotation(body["metadata"]),
        # Ray's autoscaler sets the second field once the cluster has had no driver for a while.
        suspended=bool(spec.get("suspend") or spec.get("idleSuspend")),
        autoscaling=bool(spec.get("enableInTreeAutoscaling")),
        desired_workers=sum(map(desired_pods, spec.get("workerGroupSpecs") or ())),
        dashboard_port=_dashboard_port(spec.get("headGroupSpec") or {}),
        groups=groups,
        managed_by_kueue=is_managed_by_kueue(body),
        cannot_create_workers=failure.get("reason") == "FailedCreateWorkerPod",
        sized=(body["metadata"].get("annotations") or {}).get(names.SIZED_ANNOTATION, ""),
    )


def read_job(body: Json) -> RayJob:
    status = body.get("status") or {}
    return RayJob(
        **_identity(body),
        cluster=status.get("rayClusterName") or None,
        state=status.get("jobDeploymentStatus", ""),
        failure=_job_failure(status),
        placement_annotation=placement_annotation(body["metadata"]),
    )


def read_placement(body: Json, levels: tuple[str, ...]) -> Placement:
    return Placement(
        **_identity(body),
        generation=body["metadata"]["generation"],
        raw_spec=body.get("spec") or {},
        levels=levels,
        finalizers=tuple(body["metadata"].get("finalizers") or ()),
        status=body.get("status") or {},
        annotated_owner_uid=annotated_owner_uid(body["metadata"]),
        filled_replicas=(body["metadata"].get("annotations") or {}).get(names.FILLED_REPLICAS_ANNOTATION),
        avoided_nodes=avoided_nodes(body["metadata"]),
    )


def read_rlplan(body: Json, written: Written = None) -> RLPlan:
    return RLPlan(
        **_identity(body), owner_uid=_controller_uid(body), raw_spec=body.get("spec") or {}, written=written
    )


def _job_failure(status: Json) -> str | None:
    if status.get("jobDeploymentStatus") not in ("Failed", "ValidationFailed"):
        return None
    # The lines after the first are the end of the job's log, which not every reader of a status may see.
    message = (status.get("message") or "").strip().partition("\n")[0][:_MAX_FAILURE]
    return ": ".join(filter(None, [status.get("reason"), message])) or "KubeRay gives no cause"


def _identity(body: Json) -> dict[str, Any]:
    metadata = body["metadata"]
    deleted = metadata.get("deletionTimestamp")
    return {
        "namespace": sys.intern(metadata.get("namespace", "")),
        "name": metadata["name"],
        "uid": metadata["uid"],
        "version": int(metadata["resourceVersion"]),
        "created": datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
        "deleted": datetime.fromisoformat(deleted).timestamp() if deleted else None,
    }


def _controller_uid(body: Json) -> str | None:
    owners = body["metadata"].get("ownerReferences") or ()
    return next((sys.intern(owner["uid"]) for owner in owners if owner.get("controller")), None)


def _interned(pairs: Mapping[str, str] | None, prefixes: tuple[str, ...] = ("",)) -> dict[str, str]:
    return {
        sys.intern(key): sys.intern(value) for key, value in (pairs or {}).items() if key.startswith(prefixes)
    }


def _is_ready(status: Json) -> bool:
    return any(
        each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions") or ()
    )


def _is_starting(status: Json) -> bool:
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    return not _is_ready(status) and all(
        not each.get("restartCount")
        and (each["state"].get("waiting") or {}).get("reason") in _STARTING_REASONS
        for each in containers
    )


def _token_source(container: Container) -> TokenSource | None:
    if not (variable := find_variable(container, "RAY_AUTH_TOKEN")):
        return None
    reference = (variable.get("valueFrom") or {}).get("secretKeyRef") or {}
    return TokenSource(reference.get("name", ""), reference.get("key", ""), variable.get("value", ""))


def _dashboard_port(head: Json) -> int:
    containers = ((head.get("template") or {}).get("spec") or {}).get("containers") or [{}]
    named = [
        port["containerPort"] for port in containers[0].get("ports") or () if port.get("name") == "dashboard"
    ]
    flag = str((head.get("rayStartParams") or {}).get("dashboard-port", "")).strip("'\" ")
    candidates = [int(flag)] if flag.isascii() and flag.isdigit() and len(flag) <= 5 else []
    return next((port for port in (*candidates, *named) if 0 < port < 65536), DEFAULT_DASHBOARD_PORT)
