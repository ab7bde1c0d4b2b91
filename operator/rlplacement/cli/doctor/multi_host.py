"""The check of `rlplacement doctor` for worker groups whose replicas have several hosts."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rlplacement.api import names
from rlplacement.api.spelling import some
from rlplacement.cli.doctor.findings import ClusterObjects, Finding, Object, name_of, settings_of
from rlplacement.topology.levels import RACK_LEVEL, Level, replica_rack
from rlplacement.topology.ray_start import ray_container

_RACK_ID = re.compile(rf"\b{names.level_label(RACK_LEVEL)}=([^,]*)")


def check_replica_racks(objects: ClusterObjects) -> Finding:
    """A `rack-id` that stands for a replica is true only if something keeps the replica in one rack."""
    levels = settings_of(objects).levels
    down_to_rack = next((levels[: at + 1] for at, each in enumerate(levels) if each.name == RACK_LEVEL), ())
    node_labels = {name_of(node): node["metadata"].get("labels") or {} for node in objects.nodes.result()}
    replicas: dict[str, list[Object]] = defaultdict(list)
    for pod in objects.pods.result():
        labels = pod["metadata"].get("labels") or {}
        if (replica := replica_rack(labels)) and pod["spec"].get("nodeName") in node_labels:
            replicas[f"{pod['metadata']['namespace']}/{labels[names.KUBERAY_CLUSTER]}/{replica}"].append(pod)
    split = [
        name
        for name, pods in replicas.items()
        if _says_one_rack(pods)
        and _are_apart([node_labels[pod["spec"]["nodeName"]] for pod in pods], down_to_rack)
    ]
    if split:
        return Finding(
            "warning",
            f"these replicas span racks, though their rack-id may say one: {some(split)}",
            f"put {names.REPLICA_WITHIN}: {RACK_LEVEL} on the pod template, or label the nodes' racks "
            "and set no rack-id of your own; then delete those pods",
        )
    return Finding("ok", "no multi-host replica is known to span racks under one rack-id")


def _says_one_rack(pods: Sequence[Object]) -> bool:
    """A `rack-id` in the Ray container is the user's own. It beats ours, and is often the replica index."""
    if any(_RACK_ID.search(str(ray_container(pod["spec"]))) for pod in pods):
        return True
    annotations = (pod["metadata"].get("annotations") or {} for pod in pods)
    found = [_RACK_ID.search(each.get(names.RAY_LABELS_ANNOTATION, "")) for each in annotations]
    return len({match[1] for match in found if match}) == 1 and all(found)


def _are_apart(nodes: Sequence[Mapping[str, str]], levels: Sequence[Level]) -> bool:
    """Only different values of one label prove it. A node that lacks the label may be anywhere."""
    keys = (key for level in levels for key in {level.key_on(labels) for labels in nodes} if key)
    return any(len({labels[key] for labels in nodes if labels.get(key)}) > 1 for key in keys)
