"""How Kueue and KAI are told of a job's queue and of the domains that its pods need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlplacement.cli.export.pod_sets import PodSet

_KUEUE = "kueue.x-k8s.io/podset-"
_KAI = "kai.scheduler/topology"


@dataclass(frozen=True)
class Scheduler:
    name: str
    queue_label: str
    # Annotations that start with this are replaced.
    annotation_prefix: str
    # The pods' `schedulerName`. Kueue has none, as it leaves the binding to kube-scheduler.
    scheduler_name: str | None = None


KUEUE = Scheduler("Kueue", "kueue.x-k8s.io/queue-name", _KUEUE)
KAI = Scheduler("KAI", "kai.scheduler/queue", _KAI, "kai-scheduler")


def kueue_annotations(
    sets: Sequence[PodSet], closest: Mapping[str, str | None], keys: Mapping[str, str]
) -> list[dict[str, str]]:
    """`closest` has the narrowest level of each worker group's nodes, and `keys` each level's node label.

    Kueue places the sets in order and never goes back. Slices with no preferred level fill the smallest gaps
    first, which leaves the large gaps to the sets that follow. Only the last slices may take those.
    """
    last_sliced = max((index for index, each in enumerate(sets) if each.slice_level), default=None)
    found = []
    for index, each in enumerate(sets):
        annotations = {}
        if each.required:
            annotations["required-topology"] = keys[each.required]
        elif level := closest[each.kind.group] if not each.slice_level or index == last_sliced else None:
            annotations["preferred-topology"] = keys[level]
        if each.slice_level:
            annotations["slice-required-topology"] = keys[each.slice_level]
            annotations["slice-size"] = str(each.slice_size)
        found.append({_KUEUE + key: value for key, value in annotations.items()})
    return found


def kai_annotations(
    sets: Sequence[PodSet], closest: Mapping[str, str | None], keys: Mapping[str, str], topology: str
) -> list[dict[str, str]]:
    """KAI makes a subgroup of each worker group. `topology` is the name of its Topology object."""
    found = []
    for each in sets:
        level = each.required or closest[each.kind.group]
        strength = "required" if each.required else "preferred"
        found.append({_KAI: topology, f"{_KAI}-{strength}-placement": keys[level]} if level else {})
    return found
