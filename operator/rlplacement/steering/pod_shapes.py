"""Works out what each of a cluster's pods asks of a node, with its claims and its affinity to other pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlplacement.planner.pods.constraints import SameDomain
from rlplacement.steering.batches import Batch
from rlplacement.steering.gate_patch import spec_before_steering
from rlplacement.steering.observed import Observed
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.kuberay import PodShape, shape_of_pod
from rlplacement.topology.objects import Pod
from rlplacement.topology.pod_affinity import FixedPod, LabelledPod, resolve_affinity
from rlplacement.topology.pods import ANTI_AFFINITY


@dataclass(frozen=True)
class PodDetails:
    """What is fetched only when nodes are to be chosen, because the cache does not keep it."""

    # By pod UID, from `shapes_of`. The labels are fetched only if a pod has an affinity to other pods.
    shapes: Mapping[str, PodShape]
    devices: DeviceCounter
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # The namespace's bound pods by UID, which are listed only in that case too.
    neighbours: Mapping[str, FixedPod] = field(default_factory=dict)


def shapes_of(
    bodies: Mapping[str, Mapping[str, Any]], known: Mapping[str, PodShape], gpu_resources: Sequence[str]
) -> dict[str, PodShape]:
    """Adds to the `known` shapes. Equal ones are one object, so that thousands of pods cost little."""
    distinct = {repr(shape): shape for shape in {id(each): each for each in known.values()}.values()}
    return dict(known) | {
        uid: distinct.setdefault(repr(shape), shape)
        for uid, body in bodies.items()
        for shape in [shape_of_pod(spec_before_steering(body), body["metadata"]["labels"], gpu_resources)]
    }


@dataclass(frozen=True)
class PodShapes:
    # By pod UID.
    shapes: Mapping[str, PodShape]
    # The slots that their pods' affinity keeps in one domain.
    affinity_sets: Sequence[SameDomain]
    # Here the pods that have nodes also take up the room that their anti-affinity needs.
    observed: Observed


def shape_to_plan(observed: Observed, pod: Pod, details: PodDetails) -> PodShape:
    shape = details.devices.shape_with_devices(details.shapes[pod.uid])
    # A batch scheduler's queue may be named only on the RayCluster.
    if (group := observed.groups.get(pod.group)) and group.shape.batch_scheduler:
        shape = replace(shape, batch_scheduler=group.shape.batch_scheduler)
    if (placement := observed.placements.get(pod.steered_for or "")) and placement.avoided_nodes:
        shape = replace(shape, rules=replace(shape.rules, avoided_nodes=placement.avoided_nodes))
    return shape


def read_shapes(observed: Observed, batches: Sequence[Batch], details: PodDetails) -> PodShapes:
    kinds = {
        uid: (id(details.shapes[uid]), pod.steered_for)
        for uid, pod in observed.pods.items()
        if uid in details.shapes
    }
    examples = {kind: observed.pods[uid] for uid, kind in kinds.items()}
    by_kind = {kind: shape_to_plan(observed, pod, details) for kind, pod in examples.items()}
    shapes = {uid: by_kind[kind] for uid, kind in kinds.items()}

    slot_ids = {uid: slot.id for uid, slot in observed.table.by_pod.items()}
    slot_ids |= {pod.uid: slot.id for batch in batches for slot, pod in batch.members}
    steered = {
        uid: LabelledPod(details.labels.get(uid, pod.labels), shapes[uid])
        for uid, pod in observed.pods.items()
        if uid in slot_ids and not pod.terminating
    }
    # A slot's old pod will be gone before the new one is bound, so it decides nothing.
    fixed = [pod for uid, pod in details.neighbours.items() if uid not in slot_ids]
    resolved = resolve_affinity(steered, fixed, observed.nodes.values(), observed.levels)

    pods = {}
    for uid, shape in resolved.shapes.items():
        if apart := {name: n for name, n in shape.requests.items() if name.startswith(ANTI_AFFINITY)}:
            pods[uid] = replace(observed.pods[uid], requests={**observed.pods[uid].requests, **apart})
    return PodShapes(
        shapes | resolved.shapes,
        # Marking them as the whole job's keeps healthy replicas from being moved for their sake.
        [
            SameDomain(depth, frozenset(map(slot_ids.__getitem__, uids)), True)
            for depth, uids in resolved.together
        ],
        replace(observed, pods={**observed.pods, **pods}) if pods else observed,
    )
