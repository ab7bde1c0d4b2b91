"""Gives a RayCluster's sized worker groups the replicas that the stored plans and assignments use."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.controller import metrics
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import read_cluster
from rlplacement.runtime.kube import RAY_CLUSTERS, KubeError
from rlplacement.steering.demand import knows_pods_of, lacks_pods
from rlplacement.steering.observed import Observed
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.sizing.report import DISABLED, SizingReport
from rlplacement.steering.sizing.resizing import (
    Resize,
    read_asked,
    resize_group,
    resize_patch,
    why_not_readable,
)
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.objects import RayCluster

# If somebody else lowers a group, it is restored only this many times within this period.
_MAX_RESTORES = 2
_RESTORE_PERIOD_SECONDS = 600
_REFUSED_PATCH_PAUSE_SECONDS = 30

_UNDER_KUEUE = SizingReport(
    "ManagedByKueue",
    "Kueue has admitted the cluster at its present size, and would restart the job if that changed; "
    "the placement uses the pods that there are",
)


class Resized(NamedTuple):
    # Whether KubeRay is about to create or delete pods, so that it is too early to choose their nodes.
    changed: bool
    # Whether there are pods that could go if Ray showed them to be idle.
    waits_for_idle_pods: bool
    events: list[ClusterEvent]


class Sizer:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        # Until when no patch is tried again, and why.
        self._refused: tuple[float, SizingReport | None] = 0, None
        # By group name, the size that we last wrote, and when we had to write it again.
        self._written: dict[str, int] = {}
        self._restored_at: dict[str, list[float]] = {}
        self._contested: set[str] = set()

    @property
    def is_held_up(self) -> bool:
        """Whether a resize waits only for time to pass."""
        return bool(self._contested) or time.time() < self._refused[0]

    def why_not_size(self, cluster: RayCluster, groups: Iterable[WorkerGroup]) -> SizingReport | None:
        if not self._clients.settings.sizing:
            return DISABLED
        if cluster.managed_by_kueue:
            return _UNDER_KUEUE
        if problem := why_not_readable(cluster):
            return SizingReport("CannotSize", problem)
        for group in groups:
            if group.suspended or group.steered_for != group.sized_by:
                problem = "is suspended" if group.suspended else "is steered for another placement"
                return SizingReport("CannotSize", f"worker group {group.shape.group} {problem}")
        return self._refused[1] if time.time() < self._refused[0] else None

    async def resize(self, cluster: RayCluster, observed: Observed) -> Resized:
        asked, resizes = read_asked(cluster), []
        for name, group in observed.groups.items():
            placement = observed.placements.get(group.sized_by or "")
            if placement and placement.is_sized:
                may_shrink = knows_pods_of(observed, group.sized_by or "")
                resizes.append(resize_group(observed, cluster, group, may_shrink=may_shrink))
            elif name in asked and _has_ended(observed, group) and not self.why_not_size(cluster, [group]):
                resize = resize_group(observed, cluster, group, may_shrink=True)
                resizes += [resize] if resize.replicas <= group.replicas else []
        due = [
            each
            for each in resizes
            if each.changes_pods
            or each.min_replicas != each.group.min_replicas
            or each.asked != asked.get(each.name)
        ]
        restored = {each.name for each in due if self._undoes_another_write(cluster, each)}
        self._contested = {name for name in restored if len(self._recent_restores(name)) >= _MAX_RESTORES}
        due = [each for each in due if each.name not in self._contested]
        if not (due and await self._write(cluster, due)):
            return Resized(False, any(each.waits_for_idle_pods for each in resizes), [])
        for name in restored - self._contested:
            self._restored_at[name] = [*self._recent_restores(name), time.time()]
        self._written |= {each.name: each.asked.min_replicas for each in due}
        events = [ClusterEvent("Resized", str(each)) for each in due if each.changes_pods]
        metrics.RESIZES.inc(len(events))
        return Resized(True, False, events)

    def report(
        self, cluster: RayCluster, observed: Observed, placement: str, planned: SizingReport | None
    ) -> SizingReport:
        """`planned` is what the placement's assignment came to, and None while none can be made."""
        groups = observed.groups_sized_by(placement)
        if obstacle := self.why_not_size(cluster, groups.values()):
            return obstacle
        if contested := sorted(self._contested & groups.keys()):
            field = "minReplicas" if cluster.autoscaling else "replicas"
            problem = (
                f"somebody else keeps lowering {field} of {some(contested)}, so it is left alone for now"
            )
            return SizingReport(
                "ChangedByOthers", f"{problem}; a GitOps tool must be told to ignore that field"
            )
        if cluster.cannot_create_workers:
            advice = "the RayCluster's condition ReplicaFailure says why"
            return SizingReport("CannotSize", f"KubeRay cannot create a worker pod; {advice}")
        if not isinstance(observed.placements[placement].spec, PlacementSpec):
            return SizingReport("CannotSize", "the spec is not valid")
        if not lacks_pods(observed, placement) and knows_pods_of(observed, placement):
            planned = SizingReport("Sized")
        if planned is None:
            return SizingReport("Sizing", "pods are being created or deleted, or a lost one has no node yet")
        sizes = ", ".join(f"{name} has replicas: {group.replicas}" for name, group in groups.items())
        return planned if planned.message else replace(planned, message=sizes)

    def _undoes_another_write(self, cluster: RayCluster, resize: Resize) -> bool:
        group, written = resize.group, self._written.get(resize.name, 0)
        if cluster.autoscaling:
            return group.min_replicas < min(resize.min_replicas, written)
        return group.replicas < min(resize.replicas, written)

    def _recent_restores(self, group: str) -> list[float]:
        return [at for at in self._restored_at.get(group, ()) if at > time.time() - _RESTORE_PERIOD_SECONDS]

    async def _write(self, cluster: RayCluster, resizes: Sequence[Resize]) -> bool:
        """Returns False if the patch is refused for good, such as by an admission policy."""
        kube, cache = self._clients.kube, self._clients.cache
        path = RAY_CLUSTERS.path(cluster.namespace, cluster.name)
        read = partial(read_cluster, gpu_resources=self._clients.settings.gpu_resources)
        try:
            # KubeRay writes the status all the time, so the cached version would rarely be the latest.
            body = await kube.get(path)
            if body is None or read(body) != cluster:
                raise KubeError(409, f"RayCluster {cluster.name} has changed")
            answer = await kube.patch(path, resize_patch(body, cluster, resizes, cache.pods_of(cluster)))
        except KubeError as error:
            if error.retryable:
                raise
            report = SizingReport("CannotSize", f"the RayCluster could not be changed: {error}")
            self._refused = time.time() + _REFUSED_PATCH_PAUSE_SECONDS, report
            return False
        cache.clusters.put(read(answer))
        return True


def _has_ended(observed: Observed, group: WorkerGroup) -> bool:
    """Whether the group's placement has been deleted, or its job has finished."""
    if placement := observed.placements.get(group.sized_by or ""):
        return placement.has_ended
    return bool(group.sized_by) and (group.sized_by != names.ONLY_PLACEMENT or not observed.placements)
