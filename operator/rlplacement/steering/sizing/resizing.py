"""Turns the stored plans and assignments into sizes of worker groups, and into the patch that writes them.

Sizing only takes back replicas that it has asked for itself. Whatever a person or Ray's autoscaler adds on
top stays, so that nobody's write is ever undone twice.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rlplacement.api import names
from rlplacement.api.spelling import some
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.observed import Observed
from rlplacement.steering.slot_lifecycle import PROMISE_SECONDS
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.objects import Pod, RayCluster

FORMAT = 1


class Asked(BaseModel, frozen=True):
    """What sizing last asked of one group."""

    replicas: NonNegativeInt
    # The owner's own `minReplicas`. Under the autoscaler, sizing has to overwrite that field.
    floor: NonNegativeInt
    # What was written to `minReplicas`, for as long as that is less than `replicas`.
    covered: NonNegativeInt | None = None

    @property
    def min_replicas(self) -> int:
        return self.replicas if self.covered is None else self.covered


class _Version(BaseModel):
    format: int = FORMAT


class _Annotation(_Version):
    groups: dict[str, Asked] = {}


class Resize(NamedTuple):
    group: WorkerGroup
    replicas: int
    min_replicas: int
    # The names of the pods that go.
    to_delete: tuple[str, ...]
    asked: Asked
    # Whether there are replicas that could go if Ray showed them to be idle.
    waits_for_idle_pods: bool

    @property
    def changes_pods(self) -> bool:
        return bool(self.to_delete) or self.replicas != self.group.replicas

    @property
    def name(self) -> str:
        return self.group.shape.group

    def __str__(self) -> str:
        change = f"{self.name} goes from {self.group.replicas} to {self.replicas} replicas"
        return f"{change}, without {some(self.to_delete)}" if self.to_delete else change


def read_asked(cluster: RayCluster) -> dict[str, Asked]:
    return _read_annotation(cluster.sized).groups


def why_not_readable(cluster: RayCluster) -> str | None:
    if (version := _read_annotation(cluster.sized).format) == FORMAT:
        return None
    return f"{names.SIZED_ANNOTATION} is in format {version}; upgrade rlplacement, or remove that annotation"


def has_added_pods(cluster: RayCluster) -> bool:
    asked = read_asked(cluster)
    own = (asked.get(group.shape.group) for group in cluster.groups or () if group.sized_by)
    return any(each and each.replicas > each.floor for each in own)


def replicas_to_keep(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[int, int]:
    """By position in the new RayCluster, the `replicas` of each sized group that this write would lower.

    `kubectl apply` resets the field even if the manifest is unchanged, and KubeRay would delete any pods.
    Whoever wants certain pods gone, as Ray's autoscaler does, names them.
    """
    asked = _read_annotation(
        (old["metadata"].get("annotations") or {}).get(names.SIZED_ANNOTATION, "")
    ).groups
    earlier = {each["groupName"]: each for each in old["spec"].get("workerGroupSpecs") or ()}
    found = {}
    for position, group in enumerate(new["spec"].get("workerGroupSpecs") or ()):
        name = group["groupName"]
        if (
            name in asked
            and name in earlier
            and names.requested(group["template"].get("metadata") or {}, names.SIZED_BY)
        ):
            kept = min(
                asked[name].replicas, earlier[name].get("replicas", 0), group.get("maxReplicas", math.inf)
            )
            if group.get("replicas", 0) < kept and _named_pods(group) <= _named_pods(earlier[name]):
                found[position] = kept
    return found


def _named_pods(group: Mapping[str, Any]) -> set[str]:
    return set((group.get("scaleStrategy") or {}).get("workersToDelete") or ())


def _read_annotation(text: str) -> _Annotation:
    """If it is damaged, the groups are taken as they are found."""
    try:
        version = _Version.model_validate_json(text).format
        return _Annotation.model_validate_json(text) if version == FORMAT else _Annotation(format=version)
    except ValidationError:
        return _Annotation()


def resize_group(observed: Observed, cluster: RayCluster, group: WorkerGroup, *, may_shrink: bool) -> Resize:
    """Without `may_shrink`, it is not known yet which pods the placement's next plan will use."""
    name, size, have = group.shape.group, group.shape.hosts_per_replica, group.replicas
    last = read_asked(cluster).get(name)
    floor, ours = group.min_replicas, min(have, last.replicas) if last else have
    if cluster.autoscaling and last and last.min_replicas == group.min_replicas:
        floor = last.floor
    elif cluster.autoscaling:
        ours = group.min_replicas

    gated, vacant = observed.pods_without_slots(name), observed.vacant_slots(name)
    to_start = len(vacant) + sum(slot.group == name for slot in observed.unfilled_slots(group.sized_by or ""))
    if (request := observed.table.node_request) and not vacant:
        to_start += request.sized.get(name, 0)
    unplanned = unplanned_replicas(observed, name)
    in_use = observed.pod_counts[name] - len(gated) - sum(map(len, unplanned))
    needed = max(floor, math.ceil((in_use + to_start) / size))
    # A running pod that no plan uses is in the wrong place, so it cannot stand in for a new one.
    misplaced = sum(map(len, unplanned)) - min(to_start, _count_just_escaped(observed, unplanned))
    total = in_use + to_start + (misplaced + observed.count_replaced_early(name) if to_start else 0)
    added = max(0, min(math.ceil(total / size), group.max_replicas) - have)

    removable: list[Sequence[Pod]] = []
    # KubeRay replaces a pod that was replaced early a second time, which must not wait for a node too.
    may_remove = max(0, ours + added - needed) if (size == 1 if vacant else may_shrink) else 0
    placement = observed.placements.get(group.sized_by or "")
    # An edit or a repair that is still to be planned on Ray's nodes may choose any of the running pods.
    settled = placement is None or placement.has_ended or (placement.up_to_date and not placement.broken)
    settled = settled and not vacant
    if may_remove:
        # KubeRay deletes any pods when it has too many, and it counts terminating ones. It may be creating a
        # missing pod this moment, so that pod is awaited and then named, unless it is being refused.
        missing = group.shape.count - observed.pod_counts[name] - len(observed.terminating_pods(name))
        never_created = [()] * (missing // size) if observed.cannot_create_workers else []
        removable += [*_gated_replicas(gated, size), *never_created][math.ceil(to_start / size) :]
        removable += [pods for pods in unplanned if settled and len(pods) == size and is_idle(observed, pods)]
    removed = removable[:may_remove]
    asked = min(group.max_replicas, max(needed if may_shrink else floor, ours + added - len(removed)))
    min_replicas = group.min_replicas
    if cluster.autoscaling:
        # Ray's autoscaler adds the pods that `minReplicas` lacks on top of `replicas`, even those that
        # KubeRay is about to create. So that field is raised only over pods that exist.
        existing = observed.pod_counts[name] // size
        min_replicas = min(asked, max(group.min_replicas, existing - len(removed)))
    covered = min_replicas if cluster.autoscaling and min_replicas < asked else None
    return Resize(
        group=group,
        replicas=have + added - len(removed),
        min_replicas=min_replicas,
        to_delete=tuple(pod.name for pods in removed for pod in pods),
        asked=Asked(replicas=asked, floor=floor, covered=covered),
        waits_for_idle_pods=bool(unplanned) and settled and len(removed) < may_remove,
    )


def _count_just_escaped(observed: Observed, replicas: Sequence[Sequence[Pod]]) -> int:
    """Pods that are created while the webhook is down have no gate, and so fill no slot.

    More pods would escape too, without end. So these count for a while, in which a plan may use them.
    """
    slotless = (pod for pods in replicas for pod in pods if pod.uid not in observed.table.by_pod)
    return sum(observed.now < pod.created + PROMISE_SECONDS for pod in slotless)


def resize_patch(
    body: Mapping[str, Any], cluster: RayCluster, resizes: Sequence[Resize], pods: Sequence[Pod]
) -> list[dict[str, Any]]:
    """A JSON patch of the RayCluster, which fails if anybody else has changed it since `body` was read."""
    patch = [_set("/metadata/resourceVersion", body["metadata"]["resourceVersion"])]
    groups = {each["groupName"]: (index, each) for index, each in enumerate(body["spec"]["workerGroupSpecs"])}
    existing = {pod.name for pod in pods}
    for resize in resizes:
        index, written = groups[resize.group.shape.group]
        path = f"/spec/workerGroupSpecs/{index}"
        if resize.min_replicas != resize.group.min_replicas:
            patch.append(_set(f"{path}/minReplicas", resize.min_replicas))
        if resize.changes_pods or resize.min_replicas < resize.group.min_replicas:
            patch.append(_set(f"{path}/replicas", resize.replicas))
        if resize.changes_pods:
            # KubeRay counts a terminating pod again once its name is gone, and would delete another for it.
            earlier = [name for name in resize.group.workers_to_delete if name in existing]
            strategy = (written.get("scaleStrategy") or {}) | {
                "workersToDelete": [*earlier, *resize.to_delete]
            }
            patch.append(_set(f"{path}/scaleStrategy", strategy))
    asked = read_asked(cluster) | {each.group.shape.group: each.asked for each in resizes}
    notes = _Annotation(groups={name: each for name, each in asked.items() if name in groups})
    annotations = (body["metadata"].get("annotations") or {}) | {
        names.SIZED_ANNOTATION: notes.model_dump_json(exclude_none=True)
    }
    return [*patch, _set("/metadata/annotations", annotations)]


def _gated_replicas(pods: Sequence[Pod], size: int) -> list[Sequence[Pod]]:
    """Whole replicas, oldest first. Without RayMultiHostIndexing, any pods of a group make one."""
    ordered = sorted(pods, key=lambda pod: (pod.replica_name or "", pod.created, pod.name))
    replicas = (ordered[first : first + size] for first in range(0, len(ordered) - size + 1, size))
    return [each for each in replicas if len({pod.replica_name for pod in each}) == 1]


def _set(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}
