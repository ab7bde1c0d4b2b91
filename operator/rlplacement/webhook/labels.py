"""The Ray labels of a pod, and the annotations that carry them into its container."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.topology.levels import (
    GPU_DOMAIN_KEYS,
    ZONE_KEY,
    Level,
    domains_of,
    label_value,
    replica_rack,
)

Metadata = Mapping[str, Any]


class Node(NamedTuple):
    name: str
    labels: Mapping[str, str]


def asks_for_steering(pod: Metadata) -> bool:
    return bool(names.steered_for(pod) or names.requested(pod, names.REPLICA_WITHIN))


def label_keys(levels: Sequence[Level]) -> set[str]:
    """The keys that a pod may get, whatever its node."""
    of_pod = {names.REPLICA_INDEX, names.HOST_INDEX, names.SLOT_ID, names.NODE_RANK}
    return of_pod | _of_node(Node("", {}), levels, None).keys()


def ray_labels(pod: Metadata, node: Node | None, levels: Sequence[Level]) -> dict[str, str]:
    """Never empty, because Ray refuses the stray comma that an empty variable would leave."""
    labels, annotations = pod.get("labels") or {}, pod.get("annotations") or {}
    found: dict[str, str | None] = (
        _of_node(node, levels, replica_rack(labels)) if node else {names.TOPOLOGY_UNKNOWN: "true"}
    )
    found[names.REPLICA_INDEX] = labels.get(names.KUBERAY_REPLICA_INDEX)
    found[names.HOST_INDEX] = labels.get(names.KUBERAY_HOST_INDEX)
    if asks_for_steering(pod):
        found[names.SLOT_ID] = annotations.get(names.SLOT_ANNOTATION)
        found[names.NODE_RANK] = annotations.get(names.NODE_RANK_ANNOTATION)
    return {key: label_value(value) for key, value in found.items() if value}


def _of_node(node: Node, levels: Sequence[Level], replica: str | None) -> dict[str, str | None]:
    keys = (names.level_label(level.name) for level in levels)
    return {
        **dict(zip(keys, domains_of(node.labels, levels, replica=replica), strict=True)),
        names.HOST_ID: node.name,
        names.RAY_ZONE: node.labels.get(ZONE_KEY),
        names.RAY_GPU_DOMAIN: next(filter(None, map(node.labels.get, GPU_DOMAIN_KEYS)), None),
    }


def label_annotations(pod: Metadata, node: Node | None, levels: Sequence[Level]) -> dict[str, str]:
    labels = ray_labels(pod, node, levels)
    written = {names.RAY_LABELS_ANNOTATION: ",".join(f"{key}={value}" for key, value in labels.items())}
    annotations = pod.get("annotations") or {}
    if names.OVERRIDE_LABELS_ANNOTATION in annotations:
        # An override beats the command line, so the keys that the user sets there are left out.
        theirs = annotations.get(names.USER_LABELS_ANNOTATION, "").split(",")
        ours = {key: value for key, value in labels.items() if key not in theirs}
        members = json.dumps(ours or {names.TOPOLOGY_UNKNOWN: "true"}, separators=(",", ":"))[1:-1]
        written[names.OVERRIDE_LABELS_ANNOTATION] = members
    return written
