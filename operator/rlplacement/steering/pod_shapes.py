"""Works out what each of a cluster's pods asks of a node, with its claims and its affinity to other pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlplacement.planner.pods.constraints import SameDomain
from rlplacement.steering.batches import GatedPods
from rlplacement.steering.gate_patch import spec_before_steering
from rlplacement.steering.snapshot import ClusterSnapshot
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.kuberay import PodShape, WorkerGroup, shape_of_pod
from rlplacement.topology.objects import Pod
from rlplacement.topology.pod_affinity import FixedPod, LabelledPod, resolve_affinity
from rlplacement.topology.pods import ANTI_AFFINITY


@dataclass(frozen=True)
class PodDetails:
    """What is fetched only when nodes are to be chosen, because the cache does not keep it."""

    # The cluster's pods by UID.
    bodies: Mapping[str, dict[str, Any]]
    devices: DeviceCounter
    # The namespace's bound pods by UID. They are listed only if a pod has an affinity to other pods.
    neighbours: Mapping[str, FixedPod]
    # The worker groups by name. A batch scheduler's queue may be named only on their RayCluster.
    groups: Mapping[str, WorkerGroup] = field(default_factory=dict)
    # By UID, the shapes of pods that have no body, because sizing has only made them up.
    made_up: Mapping[str, PodShape] = field(default_factory=dict)

    def shape_of(self, pod: Pod, gpu_resources: Sequence[str]) -> PodShape:
        if pod.uid in self.made_up:
            return self.made_up[pod.uid]
        spec = spec_before_steering(self.bodies[pod.uid]) if pod.uid in self.bodies else {}
        shape = self.devices.shape_with_devices(shape_of_pod(spec, pod.labels, gpu_resources))
        of_group = self.groups[pod.group].shape.batch_scheduler if pod.group in self.groups else None
        return replace(shape, batch_scheduler=of_group) if of_group else shape


@dataclass(frozen=True)
class PodShapes:
    # By pod UID.
    shapes: Mapping[str, PodShape]
    # The slots that their pods' affinity keeps in one domain.
    affinity_sets: Sequence[SameDomain]
    # In this snapshot, the pods that have nodes also take up the room that their anti-affinity needs.
    snapshot: ClusterSnapshot


def read_shapes(gated: GatedPods, details: PodDetails, gpu_resources: Sequence[str]) -> PodShapes:
    snapshot, bodies = gated.snapshot, details.bodies
    shapes = {}
    for uid, pod in snapshot.pods.items():
        shapes[uid] = details.shape_of(pod, gpu_resources)
        if (placement := snapshot.placements.get(pod.steered_for or "")) and placement.avoided_nodes:
            rules = replace(shapes[uid].rules, avoided_nodes=placement.avoided_nodes)
            shapes[uid] = replace(shapes[uid], rules=rules)

    slot_ids = {uid: slot.id for uid, slot in snapshot.table.by_pod.items()}
    slot_ids |= {pod.uid: slot.id for batch in gated.batches for slot, pod in batch.assignments}
    steered = {
        uid: LabelledPod(bodies[uid]["metadata"]["labels"] if uid in bodies else pod.labels, shapes[uid])
        for uid, pod in snapshot.pods.items()
        if uid in slot_ids and not pod.terminating
    }
    # A slot's old pod will be gone before the new one is bound, so it decides nothing.
    fixed = [pod for uid, pod in details.neighbours.items() if uid not in slot_ids]
    resolved = resolve_affinity(steered, fixed, snapshot.nodes.values(), snapshot.levels)

    pods = dict(snapshot.pods)
    for uid, shape in resolved.shapes.items():
        if apart := {name: n for name, n in shape.requests.items() if name.startswith(ANTI_AFFINITY)}:
            pods[uid] = replace(pods[uid], requests={**pods[uid].requests, **apart})
    return PodShapes(
        shapes | resolved.shapes,
        # Marking them as the whole job's keeps healthy replicas from being moved for their sake.
        [
            SameDomain(depth, frozenset(map(slot_ids.__getitem__, uids)), True)
            for depth, uids in resolved.together
        ],
        replace(snapshot, pods=pods),
    )
