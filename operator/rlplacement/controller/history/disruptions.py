"""Finds the losses and moves between two samples of a placement. It is pure.

It goes by what happens to the groups in Ray, so a move that is withdrawn or rolled back leaves no trace.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlplacement.api.history import Disruption, History
from rlplacement.api.progress import MAX_NODES, Cause
from rlplacement.controller.history.sample import HeldGroup, Holdings, Sample

_HOST_LOSSES = ("NodeLost", "PodLost")
_CLUSTER_LOSSES = ("HeadLost", "Crashed")
# A move leaves the record before Ray shows its result, so it is remembered for this long.
_MOVE_MEMORY_SECONDS = 30
# Kubernetes gives up on a silent node after 50 s. If it has not by this time, only the pod was lost.
_SILENT_NODE_SECONDS = 90
# A kubelet that works reports a pod's end well within this time, so a longer silence was the node's.
_LONGEST_KUBELET_SILENCE_SECONDS = 10
# The pods of a RayCluster that is deleted or suspended can be seen to go just before the cluster is.
_SHUTDOWN_SECONDS = 10


class _Move(NamedTuple):
    cause: Cause
    nodes: tuple[str, ...]
    seen_at: float


@dataclass(frozen=True)
class Memory:
    """What the next sample is compared with. A new leader starts without it, and sees only what lasts."""

    # The last sample for which Ray answered, and whether it also did for the very last one.
    sample: Sample | None = None
    was_answering: bool = False
    # By group id.
    moves: Mapping[str, _Move] = field(default_factory=dict)
    # By name, the node of each pod that was silent in that sample, and when it was first seen so.
    silent_pods: Mapping[str, tuple[str, float]] = field(default_factory=dict)


def remember(memory: Memory, sample: Sample, history: History | None) -> Memory:
    if sample.phase != "Running":
        return Memory()
    if sample.holdings is None:
        return Memory(memory.sample, False, memory.moves)
    silent = {
        name: memory.silent_pods.get(name, (pod.node, sample.time))
        for each in (history.disruptions if history else ())
        for name in each.silent_pods
        if (pod := sample.pod_named(name)) and pod.node
    }
    return Memory(sample, True, _moves(memory, sample, sample.holdings.groups), silent)


def next_disruptions(history: History, memory: Memory, sample: Sample) -> tuple[Disruption, ...]:
    found, now = list(history.disruptions), sample.time
    if sample.phase in ("Stopped", "Failed"):
        if sample.phase == "Stopped" and history.head:
            found = [each for each in found if now - each.start > _SHUTDOWN_SECONDS or each.end is not None]
        return tuple(_ended(each, now) for each in found)
    # A head that answers again was only slow.
    found = [each for each in found if not (each.head and each.head == sample.head)]
    for new in _new_disruptions(history, memory, sample):
        found = _with(found, new, 0 if history.has_finished else history.gpus)
    if sample.holdings and sample.holdings.is_whole:
        found = [_ended(each, now) for each in found]
    return tuple(_with_current_cause(each, memory, sample) for each in found)


def _new_disruptions(history: History, memory: Memory, sample: Sample) -> Iterator[Disruption]:
    before, holdings = memory.sample, sample.holdings
    lasting = [each.cause for each in history.disruptions if each.end is None and not each.only_spares]
    if not history.head:
        return
    if sample.phase == "Retrying" or sample.is_head_down or sample.head not in ("", history.head):
        # A RayJob is also retried when its program fails, and then the head answers to the last.
        has_crashed = sample.phase == "Retrying" and memory.was_answering
        if not any(each in _CLUSTER_LOSSES for each in lasting):
            node = before.head_node if before else None
            yield Disruption(
                start=before.time if before else sample.time,
                cause="Crashed" if has_crashed else "HeadLost",
                gpus=history.gpus,
                nodes=(node,) if node and not has_crashed else (),
                head=history.head,
            )
    elif holdings is None or any(each in _CLUSTER_LOSSES for each in lasting):
        return
    elif before and before.holdings:
        if before.holdings is not holdings:
            yield from _changes(memory, before, before.holdings, sample, holdings, lasting)
    elif holdings.missing_nodes and not lasting:
        yield Disruption(
            start=sample.time, cause="PodLost", gpus=holdings.missing_gpus, nodes=holdings.missing_nodes
        )


def _changes(
    memory: Memory, before: Sample, old: Holdings, sample: Sample, new: Holdings, lasting: Sequence[Cause]
) -> Iterator[Disruption]:
    moves = _moves(memory, sample, old.groups)
    changes = (
        _what_happened(group, moves.get(group_id), before.polled_at, sample, new)
        for group_id, group in old.groups.items()
        if group_id not in new.groups or _ray_nodes(new.groups[group_id]) != _ray_nodes(group)
    )
    found = [each for each in changes if each]
    causes = [*lasting, *(each.cause for each in found if not each.only_spares)]
    is_edit = any(each.cause == "Edited" for each in moves.values())
    is_repair = any(each in _HOST_LOSSES for each in causes) and not is_edit
    for each in found:
        # A repair may rebuild groups that had lost nothing, such as a surplus replica.
        yield each.model_copy(update={"cause": "PodLost"}) if is_repair and each.cause == "Edited" else each


def _what_happened(
    group: HeldGroup, move: _Move | None, start: float, sample: Sample, holdings: Holdings
) -> Disruption | None:
    """The group is no longer where it was."""
    lost = [old for old in group.hosts if not (new := holdings.hosts.get(old.ray.id)) or not new.is_up]
    if move and not any(sample.is_node_down(host.node) for host in lost):
        return Disruption(start=start, cause=move.cause, gpus=group.gpus, nodes=move.nodes)
    if lost:
        pods = (sample.pod_named(host.pod_name or "") for host in lost)
        return Disruption(
            start=start,
            cause="PodLost",
            gpus=0 if group.is_spare else group.gpus,
            nodes=tuple(host.node for host in lost),
            silent_pods=tuple(pod.name for pod in pods if pod and not pod.terminating),
            only_spares=group.is_spare,
        )
    if group.is_spare:
        return None
    # An edit gives no notice unless the placement evacuates.
    return Disruption(start=start, cause="Edited", gpus=group.gpus)


def _moves(memory: Memory, sample: Sample, groups: Mapping[str, HeldGroup]) -> dict[str, _Move]:
    """A move's nodes are noted when it becomes due, as what put them at risk may be gone once it is made."""
    is_edited = memory.sample is not None and memory.sample.generation != sample.generation
    if not (sample.moves or memory.moves or is_edited):
        return {}
    hosts = [host for group in groups.values() if group.key in sample.moves for host in group.hosts]
    at_risk = _first_few(host.node for host in hosts if host.risk or host.node in sample.avoided_nodes)
    deleted = _first_few(host.node for host in hosts if host.pod_ends_at)
    planned_keys = sample.holdings.planned_keys if sample.holdings else frozenset()
    moves, now = {}, sample.time
    for group_id, group in groups.items():
        known, cause = memory.moves.get(group_id), sample.moves.get(group.key)
        if known and now - known.seen_at < _MOVE_MEMORY_SECONDS:
            moves[group_id] = known._replace(seen_at=now) if cause else known
        elif cause == "Evacuated" and deleted and not at_risk:
            # A pod that somebody deletes is evacuated too, if there is time.
            moves[group_id] = _Move("PodLost", deleted, now)
        elif cause:
            moves[group_id] = _Move(cause, at_risk if cause == "Evacuated" else (), now)
        elif is_edited and not group.is_spare and group.key not in planned_keys:
            # Sizing deletes such a group's pods next, which is no loss.
            moves[group_id] = _Move("Edited", (), now)
    return moves


def _with(disruptions: list[Disruption], new: Disruption, most_gpus: int) -> list[Disruption]:
    """Adds the new one to one of its kind that lasts, if there is one."""

    def kind(each: Disruption) -> tuple[str, bool]:
        return "PodLost" if each.cause in _HOST_LOSSES else each.cause, each.only_spares

    same = (each for each in disruptions if each.end is None and kind(each) == kind(new))
    old = next(same, new.model_copy(update={"gpus": 0}))
    joined = {
        # The tenant chooses what Ray says of a group's size.
        "gpus": min(most_gpus, old.gpus + max(0, new.gpus)),
        "nodes": _first_few([*old.nodes, *new.nodes]),
        "silent_pods": _first_few([*old.silent_pods, *new.silent_pods]),
    }
    return [*(each for each in disruptions if each is not old), old.model_copy(update=joined)]


def _with_current_cause(disruption: Disruption, memory: Memory, sample: Sample) -> Disruption:
    """Ray may lose a host, and the job be repaired, well before Kubernetes says that the node is down."""
    if disruption.cause not in _HOST_LOSSES:
        return disruption
    silent = [name for name in disruption.silent_pods if (pod := sample.pod_named(name)) and pod.ready]
    if silent and sample.holdings:
        # A container that has crashed comes back in the same pod.
        running = {host.pod_name for host in sample.holdings.hosts.values()}
        silent = [name for name in silent if name not in running]
    # A node may come back before Kubernetes has given up on it.
    came_back = (
        node
        for name, (node, since) in memory.silent_pods.items()
        if name in disruption.silent_pods and name not in silent
        if memory.sample and memory.sample.time >= since + _LONGEST_KUBELET_SILENCE_SECONDS
    )
    dead = _first_few([*disruption.dead_nodes, *filter(sample.is_node_down, disruption.nodes), *came_back])
    if sample.time > disruption.start + _SILENT_NODE_SECONDS:
        silent = []
    cause = "NodeLost" if dead or silent else "PodLost"
    return disruption.model_copy(update={"cause": cause, "dead_nodes": dead, "silent_pods": tuple(silent)})


def _ended(disruption: Disruption, now: float) -> Disruption:
    return disruption if disruption.end is not None else disruption.model_copy(update={"end": now})


def _ray_nodes(group: HeldGroup) -> list[str]:
    return [host.ray.id for host in group.hosts]


def _first_few(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))[:MAX_NODES]
