"""Pods that have a node, as the hosts that the planner will find once they run."""

from collections.abc import Collection

from rlplacement.steering.draft import Draft
from rlplacement.steering.rules import host_keys
from rlplacement.steering.scene import RayPod
from rlplacement.topology.inventory import Host
from rlplacement.topology.pods import amounts_of


def standing_hosts(draft: Draft, placement: str, *, but: Collection[str]) -> list[Host]:
    """Under the names by which the plan in force knows them. `but` has the UIDs of pods to leave out."""
    scene = draft.scene
    reservation = scene.placements[placement].reservation
    planned = [host.name for host in reservation.plan.hosts] if reservation else []
    by_key = dict(zip(host_keys(scene, reservation) if reservation else [], planned, strict=True))
    unclaimed = {name for key, name in by_key.items() if key not in scene.table.slots}
    slots = draft.table.by_pod | {pod.uid: slot for slot, pod in draft.sent}
    hosts = []
    for pod in sorted(scene.pods.values(), key=lambda pod: (pod.head, pod.name)):
        slot = slots.get(pod.uid)
        node = pod.node or (slot.node if slot else "")
        anothers = pod.steer not in (None, placement) and not pod.head
        if pod.going or pod.uid in but or anothers or node not in scene.nodes:
            continue
        name = (by_key.get(slot.id) if slot else None) or next(
            (each for each in (pod.name, node) if each in unclaimed), None
        )
        unclaimed.discard(name or "")
        hosts.append(host_of(draft, pod, node, name))
    return hosts


def host_of(draft: Draft, pod: RayPod, node: str, name: str | None = None) -> Host:
    ray, room = draft.shape(pod).ray, draft.room
    whole = amounts_of(room.nodes[node]["status"].get("allocatable"))
    return Host(
        name=name or f"{node}/{pod.name}",
        node=node,
        domains=room.domains[node],
        gpus=ray.gpus,
        cpu=float(whole.get("cpu", 0)) if ray.cpu is None else ray.cpu,
        memory=int(whole.get("memory", 0)) if ray.memory is None else ray.memory,
        custom=ray.custom,
        labels=room.labels(node),
        head=pod.head,
    )
