"""Keeps a replica on GPUs of one kind when some of its pods get other nodes, as a plan would."""

from collections.abc import Sequence, Set

from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.observed import Observed, PodInSlot
from rlplacement.topology.gpu_kinds import GpuKinds
from rlplacement.topology.kuberay import PodShape


def gpu_kinds_to_try(builder: DecisionBuilder, members: Sequence[PodInSlot]) -> list[dict[str, GpuKinds]]:
    """Lists the kinds of GPU that the slots may have, by slot id, from the best choice to the last resort."""
    if not builder.observed.reservations or len(builder.gpu_kinds) < 2:
        return [{}]
    replicas, moving = builder.slots_sharing_replicas, {slot.id for slot, _ in members}
    shapes = {replicas[slot.id]: builder.shapes[pod.uid] for slot, pod in members if slot.id in replicas}
    leaving = _nodes_being_left(builder.observed)
    choices = {own: _choices(builder, own, shape, moving, leaving) for own, shape in shapes.items()}
    return [
        {slot: kinds[min(at, len(kinds) - 1)] for own, kinds in choices.items() for slot in own & moving}
        for at in range(max(map(len, choices.values()), default=1))
    ]


def _nodes_being_left(observed: Observed) -> set[str | None]:
    lost = (observed.pods[uid] for uid in observed.on_unready_nodes | observed.silent_pods)
    at_risk = (pod for name in observed.placements for pod in observed.pods_to_evacuate(name))
    return {pod.node for pod in (*lost, *at_risk)}


def _choices(
    builder: DecisionBuilder,
    replica: frozenset[str],
    shape: PodShape,
    moving: Set[str],
    leaving: Set[str | None],
) -> list[GpuKinds]:
    """A slot takes the kind of those that stay in its replica, or else one that has room for all of them.

    The last resort is to mix the kinds of one maker. No process group can join two makers.
    """
    everything, kind_of = builder.gpu_kinds, builder.capacity.gpu_kinds
    room = builder.capacity.room_for(shape)
    old = {key: slot.node for key in replica if (slot := builder.table.slots.get(key))}
    # A slot that has no pod just now stays too, if its next pod can return to the node.
    nodes = {key: node for key, node in old.items() if node in room} | {
        key: builder.placed[key] for key in replica if key in builder.placed
    }
    staying = {node for key, node in nodes.items() if key not in moving} - leaving
    if kept := everything.intersection(map(kind_of.get, staying)):
        alike = [kept]
    else:
        had, pods = set(map(kind_of.get, old.values())), builder.capacity.room_by_gpu_kind(shape)
        order = sorted(everything, key=lambda k: (pods[k] < len(replica), k not in had, k.is_sliced, k))
        alike = [frozenset([kind]) for kind in order]
    makers = [{kind.maker for kind in kinds} for kinds in alike]
    of_makers = (
        frozenset(k for k in everything if k.maker in own or "" in (k.maker, *own)) for own in makers
    )
    return list(dict.fromkeys([*alike, *of_makers]))
