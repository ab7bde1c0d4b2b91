"""Levels, and the domain ids that a node's labels give it."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rlplacement.api import names

RACK_LEVEL = "rack"
ZONE_KEY = "topology.kubernetes.io/zone"
# Each of these labels names an NVLink domain.
GPU_DOMAIN_KEYS = (
    "nvidia.com/gpu.clique",
    "topology.k8s.aws/ultraserver-id",
    "ds.coreweave.com/nvlink.domain",
    "topology.nebius.com/nvl-instance-group-id",
    "accelerator.topograph.run/domain",
    "network.topology.nvidia.com/accelerator",
)
# OCI writes this value where it does not know a node's place.
_PLACEHOLDERS = frozenset({"no-imds-data"})
# The values of these labels are unique only among the nodes that agree on another label, which is no level.
PARENT_KEYS = {
    "backend.coreweave.cloud/superpod": "backend.coreweave.cloud/fabric",
    "backend.coreweave.cloud/leafgroup": "backend.coreweave.cloud/fabric",
    "ib.coreweave.cloud/superpod": "ib.coreweave.cloud/fabric",
    "ib.coreweave.cloud/leafgroup": "ib.coreweave.cloud/fabric",
}

_LEVEL_NAME = re.compile(r"[a-z]([-a-z0-9]{0,30}[a-z0-9])?")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_MAX_LEVELS = 7

Domains = tuple[str | None, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Level:
    name: str
    # The first of these labels that has a value on a node names the node's domain.
    node_labels: tuple[str, ...]

    def key_on(self, labels: Mapping[str, str]) -> str | None:
        return next(
            (key for key in self.node_labels if labels.get(key) and labels[key] not in _PLACEHOLDERS),
            None,
        )


DEFAULT_LEVELS = (
    Level("zone", (ZONE_KEY,)),
    Level(
        "block",
        (
            "rlplacement.io/block",
            "cloud.google.com/gce-topology-block",
            "topology.k8s.aws/network-node-layer-2",
            "oci.oraclecloud.com/rdma.network_block_id",
            "backend.coreweave.cloud/superpod",
            "topology.nebius.com/tier-1",
            "fabric.topograph.run/tier-1",
            "network.topology.nvidia.com/spine",
        ),
    ),
    Level(
        RACK_LEVEL,
        (
            "rlplacement.io/rack",
            *GPU_DOMAIN_KEYS,
            "cloud.google.com/gce-topology-subblock",
            # Only some instance types have a fourth layer.
            "topology.k8s.aws/network-node-layer-4",
            "topology.k8s.aws/network-node-layer-3",
            "oci.oraclecloud.com/rdma.local_block_id",
            "backend.coreweave.cloud/leafgroup",
            "topology.nebius.com/tier-0",
            "fabric.topograph.run/tier-0",
            "network.topology.nvidia.com/leaf",
            # Nebius sets tier-0 only on NVLink nodes. On others, a rack is as wide as a block.
            "topology.nebius.com/tier-1",
        ),
    ),
)


def check_levels(levels: Sequence[Level]) -> None:
    """Raises ValueError for levels that could not become Ray labels of their own."""
    if len(levels) > _MAX_LEVELS:
        raise ValueError(f"at most {_MAX_LEVELS} levels are allowed, not {len(levels)}")
    seen = set()
    for level in levels:
        if not _LEVEL_NAME.fullmatch(level.name):
            raise ValueError(
                f"the level name {level.name!r} must be up to 32 lower-case letters, digits and -"
            )
        if names.level_label(level.name) in (names.HOST_ID, names.SLOT_ID):
            raise ValueError(f"the level name {level.name!r} is reserved")
        if level.name in seen:
            raise ValueError(f"the level {level.name!r} is given twice")
        if not level.node_labels or not all(level.node_labels):
            raise ValueError(f"the level {level.name!r} needs a node label key")
        seen.add(level.name)


def label_value(text: str) -> str:
    """The text as a Ray label value, which is also safe in a shell. Different texts stay different."""
    return text if _LABEL_VALUE.fullmatch(text) else _hashed(text, identity=text)


def domains_of(labels: Mapping[str, str], levels: Sequence[Level], *, replica: str | None = None) -> Domains:
    """A node's domain id at each level, or None where it has no label.

    `replica` is `replica_rack(...)` of a pod on the node; it stands in for a missing rack label.
    """
    path: list[str] = []
    domains: list[str | None] = []
    on_path: set[str | None] = set()
    for level in levels:
        key = level.key_on(labels)
        path.append(labels[key] if key else "")
        if key:
            if (parent := PARENT_KEYS.get(key)) and parent not in on_path and labels.get(parent):
                path[-1] = f"{labels[parent]}.{labels[key]}"
            on_path |= {key, parent}
            domains.append(_path_id(path))
        elif replica and level.name == RACK_LEVEL:
            path[-1] = replica
            domains.append(label_value(replica))
        else:
            domains.append(None)
    return tuple(domains)


def once_for_each_rack(
    read: Callable[[Mapping[str, str], Sequence[Level]], T],
    nodes: Mapping[str, Mapping[str, str]],
    levels: Sequence[Level],
) -> dict[str, T]:
    """By node, what `domains_of` or `domain_labels` reads in its labels. A rack's nodes share one value."""
    keys = {*(key for level in levels for key in level.node_labels), *PARENT_KEYS.values()}
    values = {
        name: tuple([each for each in labels.items() if each[0] in keys]) for name, labels in nodes.items()
    }
    found = {each: read(dict(each), levels) for each in set(values.values())}
    return {name: found[each] for name, each in values.items()}


def domain_labels(labels: Mapping[str, str], levels: Sequence[Level]) -> dict[str, str]:
    """Those of a node's labels that name its domains."""
    keys = [key for level in levels if (key := level.key_on(labels))]
    return {key: labels[key] for key in (*keys, *map(PARENT_KEYS.get, keys)) if key and labels.get(key)}


def replica_rack(pod_labels: Mapping[str, str]) -> str | None:
    """On a node with no rack label, a pod's multi-host KubeRay replica counts as its rack."""
    index = pod_labels.get(names.KUBERAY_REPLICA_INDEX)
    if not index or not pod_labels.get(names.KUBERAY_HOST_INDEX):
        return None
    return f"{pod_labels.get(names.KUBERAY_GROUP, '')}-{index}"


def _path_id(path: Sequence[str]) -> str:
    # A missing level keeps its empty place, so that two paths never join to one id.
    text = "_".join(path).lstrip("_")
    if _LABEL_VALUE.fullmatch(text) and not any("_" in part for part in path):
        return text
    return _hashed(path[-1], identity=json.dumps(path))


def _hashed(text: str, identity: str) -> str:
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:12]
    stem = re.sub(r"[^-A-Za-z0-9_.]", "-", text).strip("-_.")[:50]
    return f"{stem}-{digest}" if stem else digest
