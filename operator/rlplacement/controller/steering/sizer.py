"""Sizes the worker groups of one RayCluster. It runs in steering's pass, before any gated pod gets a node."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.controller import metrics
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import Placement, read_cluster
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.controller.targets import placements_on, target_of
from rlplacement.runtime.kube import RAY_CLUSTERS, KubeError
from rlplacement.steering.batches import why_not_plan_yet
from rlplacement.steering.pod_shapes import PodDetails
from rlplacement.steering.sizing.demand import Demand, find_demand
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.sizing.resizing import (
    Resize,
    read_asked,
    resize_group,
    resize_patch,
    why_not_readable,
)
from rlplacement.steering.snapshot import ClusterEvent, ClusterSnapshot
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.objects import RayCluster

# No event tells us that somebody's pod has left a node, so a job that wants more room looks this often.
_LOOK_FOR_ROOM_SECONDS = 10
# It looks for at most this share of the time.
_LOOKING_SHARE = 0.1
# If somebody else lowers a group, it is restored only this many times within this period.
_MAX_RESTORES = 2
_RESTORE_PERIOD_SECONDS = 600
_REFUSED_PATCH_PAUSE_SECONDS = 30

_UNDER_KUEUE = SizingReport(
    "ManagedByKueue",
    "Kueue has admitted the cluster at its present size, and would restart the job if that changed; "
    "the placement uses the pods that there are",
)


class PlanningInput(NamedTuple):
    """What is fetched only when pods are to be planned on."""

    # This has the devices counted in.
    snapshot: ClusterSnapshot
    details: PodDetails
    used: list[NodeUse]


def next_look(began: float) -> float:
    """When to look for room again, after a look that began at this time."""
    return time.time() + max(_LOOK_FOR_ROOM_SECONDS, (time.time() - began) / _LOOKING_SHARE)


class _KnownDemand(NamedTuple):
    made_from: object
    demand: Demand
    look_again_at: float


@dataclass
class SizingResult:
    # Whether pods are about to be created or deleted, so that it is too early to choose their nodes.
    changed_pods: bool = False
    needs_actors: bool = False
    check_again: bool = False
    events: list[ClusterEvent] = field(default_factory=list)


class Sizer:
    def __init__(self, clients: Clients, key: ClusterKey) -> None:
        self._clients, self._cache, self._key = clients, clients.cache, key
        # By placement name.
        self._demands: dict[str, _KnownDemand] = {}
        self._refused_patches: dict[str, tuple[float, SizingReport]] = {}
        # By group name, the size that we last wrote, and when we had to write it again.
        self._written: dict[str, int] = {}
        self._restored_at: dict[str, list[float]] = {}

    def close(self) -> None:
        self._cache.sizing_reports.set(self._key, {})

    def report_failure(self, message: str) -> None:
        """A placement waits for a report before it plans, so it must get one even if the pass has failed."""
        cluster = self._cache.cluster(self._key)
        placements = placements_on(cluster, self._cache) if cluster else ()
        reports = {each.name: SizingReport("CannotSize", message, each.generation) for each in placements}
        self._cache.sizing_reports.set(self._key, reports)

    async def resize(
        self,
        cluster: RayCluster,
        snapshot: ClusterSnapshot,
        fetch: Callable[[], Awaitable[PlanningInput | None]],
        is_outdated: Callable[[], bool],
    ) -> SizingResult:
        result, reports = SizingResult(), {}
        sized_by = {group.sized_by for group in snapshot.groups.values()}
        placements = [each for each in placements_on(cluster, self._cache) if each.name in sized_by]
        self._demands = {name: known for name, known in self._demands.items() if name in sized_by}
        for placement in sorted(placements, key=lambda each: (each.created, each.name)):
            if is_outdated():
                raise WorkOutdated
            if target_of(placement, self._cache).inactive or result.changed_pods:
                reports[placement.name] = self._cache.sizing_reports.get(self._key, placement.name)
                continue
            groups = [each for each in snapshot.groups.values() if each.sized_by == placement.name]
            report = self._why_not_size(cluster, placement, groups)
            if report is None:
                demand = await self._demand(snapshot, placement, groups, fetch, is_outdated)
                report = await self._meet(demand, cluster, snapshot, placement, groups, result)
            is_done = report.reason == "Sized" and placement.name not in snapshot.placements_lacking_pods
            result.check_again |= not is_done and report is not _UNDER_KUEUE
            reports[placement.name] = replace(report, generation=placement.generation)
        self._cache.sizing_reports.set(self._key, {name: each for name, each in reports.items() if each})
        if not (result.changed_pods or cluster.managed_by_kueue):
            await self._give_back_pods(cluster, snapshot, result)
        return result

    async def _give_back_pods(
        self, cluster: RayCluster, snapshot: ClusterSnapshot, result: SizingResult
    ) -> None:
        """Shrinks the groups whose placement has been deleted, or whose job has finished."""
        asked = read_asked(cluster)

        def has_ended(placement: str) -> bool:
            if placement in snapshot.placements:
                return snapshot.placements[placement].has_ended
            return placement != names.ONLY_PLACEMENT or not snapshot.placements

        resizes = [
            resize_group(snapshot, cluster, group, Demand(SizingReport("Sized")))
            for name, group in snapshot.groups.items()
            if name in asked and group.sized_by and not group.suspended and has_ended(group.sized_by)
        ]
        result.needs_actors |= any(each.waits_for_idle_pods for each in resizes)
        if due := [
            each
            for each in resizes
            if each.replicas <= each.group.replicas and each.asked != asked[each.group.shape.group]
        ]:
            result.check_again |= bool(await self._write(cluster, due, result))

    def _why_not_size(
        self, cluster: RayCluster, placement: Placement, groups: Sequence[WorkerGroup]
    ) -> SizingReport | None:
        if cluster.managed_by_kueue:
            return _UNDER_KUEUE
        if problem := why_not_readable(cluster):
            return SizingReport("CannotSize", problem)
        for group in groups:
            if group.suspended or group.steered_for != placement.name:
                problem = "is suspended" if group.suspended else "is steered for another placement"
                return SizingReport("CannotSize", f"worker group {group.shape.group} {problem}")
        until, report = self._refused_patches.get(placement.name, (0, None))
        return report if time.time() < until else None

    async def _demand(
        self,
        snapshot: ClusterSnapshot,
        placement: Placement,
        groups: Sequence[WorkerGroup],
        fetch: Callable[[], Awaitable[PlanningInput | None]],
        is_outdated: Callable[[], bool],
    ) -> Demand | None:
        """This is None while it cannot be known, as the spec is invalid or pods are coming and going."""
        name = placement.name
        if why_not_plan_yet(snapshot, name) or any(
            snapshot.vacant_slots(each.shape.group) for each in groups
        ):
            return None
        if name not in snapshot.placements_lacking_pods:
            return Demand(SizingReport("Sized"))
        leaving = {pod.uid for pod in snapshot.pods_to_evacuate(name)}
        pods = {uid: (pod.gated, pod.terminating, uid in leaving) for uid, pod in snapshot.pods.items()}
        made_from, known = (
            (snapshot.placements, snapshot.groups, snapshot.table, pods),
            self._demands.get(name),
        )
        if known and known.made_from == made_from and snapshot.now < known.look_again_at:
            return known.demand
        if (fetched := await fetch()) is None:
            raise WorkOutdated
        work = partial(
            find_demand,
            fetched.snapshot,
            name,
            fetched.details,
            fetched.used,
            self._clients.settings.gpu_resources,
        )
        try:
            demand = await self._clients.subprocesses.plan(self._key.namespace, work, is_outdated)
        except OverLimit as error:
            demand = Demand(SizingReport("CannotSize", f"planning was stopped, as {error}; will try again"))
        # Until the placement has all that it wants, others' pods and actors may still take the room.
        self._demands[name] = _KnownDemand(made_from, demand, next_look(snapshot.now))
        return demand

    async def _meet(
        self,
        demand: Demand | None,
        cluster: RayCluster,
        snapshot: ClusterSnapshot,
        placement: Placement,
        groups: Sequence[WorkerGroup],
        result: SizingResult,
    ) -> SizingReport:
        # While an edit is refused, the plan in force may still need new pods.
        has_plan = demand and (
            demand.new or not (demand.report.refused or demand.report.reason == "CannotSize")
        )
        resizes = [resize_group(snapshot, cluster, group, demand if has_plan else None) for group in groups]
        result.needs_actors |= any(each.waits_for_idle_pods for each in resizes)
        asked = read_asked(cluster)
        due = [
            each
            for each in resizes
            if each.changes_pods
            or each.min_replicas != each.group.min_replicas
            or each.asked != asked.get(each.group.shape.group)
        ]
        restored = [each.group.shape.group for each in due if self._undoes_another_write(cluster, each)]
        if contested := [name for name in restored if len(self._recent_restores(name)) >= _MAX_RESTORES]:
            field_name = "minReplicas" if cluster.autoscaling else "replicas"
            problem = (
                f"somebody else keeps lowering {field_name} of {some(contested)}, so it is left alone for now"
            )
            return SizingReport(
                "ChangedByOthers", f"{problem}; a GitOps tool must be told to ignore that field"
            )
        if due and (refusal := await self._write(cluster, due, result)):
            self._refused_patches[placement.name] = time.time() + _REFUSED_PATCH_PAUSE_SECONDS, refusal
            return refusal
        for name in restored:
            self._restored_at[name] = [*self._recent_restores(name), time.time()]
        if cluster.cannot_create_workers and not (demand and demand.report.refused):
            advice = "the RayCluster's condition ReplicaFailure says why"
            return SizingReport("CannotSize", f"KubeRay cannot create a worker pod; {advice}")
        if demand is None:
            valid = isinstance(snapshot.placements[placement.name].spec, PlacementSpec)
            return (
                SizingReport("Sizing", "pods are being created or deleted, or a lost one has no node yet")
                if valid
                else SizingReport("CannotSize", "the spec is not valid")
            )
        sizes = ", ".join(f"{each.group.shape.group} has replicas: {each.replicas}" for each in resizes)
        return demand.report if demand.report.message else replace(demand.report, message=sizes)

    def _undoes_another_write(self, cluster: RayCluster, resize: Resize) -> bool:
        group = resize.group
        found, wanted = (
            (group.min_replicas, resize.min_replicas)
            if cluster.autoscaling
            else (group.replicas, resize.replicas)
        )
        return found < min(wanted, self._written.get(group.shape.group, 0))

    def _recent_restores(self, group: str) -> list[float]:
        return [at for at in self._restored_at.get(group, ()) if at > time.time() - _RESTORE_PERIOD_SECONDS]

    async def _write(
        self, cluster: RayCluster, resizes: Sequence[Resize], result: SizingResult
    ) -> SizingReport | None:
        """Returns a report if the patch is refused for good, such as by an admission policy."""
        kube, path = self._clients.kube, RAY_CLUSTERS.path(cluster.namespace, cluster.name)
        read = partial(read_cluster, gpu_resources=self._clients.settings.gpu_resources)
        try:
            # KubeRay writes the status all the time, so the cached version would rarely be the latest.
            body = await kube.get(path)
            if body is None or read(body) != cluster:
                raise KubeError(409, f"RayCluster {cluster.name} has changed")
            answer = await kube.patch(
                path, resize_patch(body, cluster, resizes, self._cache.pods_of(cluster))
            )
        except KubeError as error:
            if error.retryable:
                raise
            return SizingReport("CannotSize", f"the RayCluster could not be changed: {error}")
        self._cache.clusters.put(read(answer))
        result.changed_pods = True
        for resize in resizes:
            name = resize.group.shape.group
            self._written[name] = resize.asked.min_replicas
            if resize.changes_pods:
                metrics.RESIZES.inc()
                message = f"{name} goes from {resize.group.replicas} to {resize.replicas} replicas"
                result.events.append(
                    ClusterEvent(
                        "Resized",
                        message + (f", without {some(resize.to_delete)}" if resize.to_delete else ""),
                    )
                )
        return None
