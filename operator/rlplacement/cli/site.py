"""The nodes that a command works on, from a file, a shorthand or the live cluster, with their levels."""

import os.path
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.record import Reservation, decode_record
from rlplacement.cli import shorthand
from rlplacement.cli.files.documents import NODES_LIMIT, read_text, source_name
from rlplacement.cli.files.nodes import parse_state
from rlplacement.cli.installation import installed_settings
from rlplacement.cli.kubectl import PLACEMENTS, PLANS, Kubectl, KubectlFailed
from rlplacement.cli.messages import BadInput, note, progress
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.holders import gpus_by_holder, holder_of
from rlplacement.topology.levels import DEFAULT_LEVELS, Level, check_levels
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from rlplacement.topology.pods import BOUND_AND_UNFINISHED, holds_room, pod_requests, use_of_pods
from rlplacement.topology.risk import (
    AVOIDED_BY_PLACEMENT,
    DEFAULT_PATTERNS,
    Signal,
    add_signals,
    with_signals,
)


@dataclass(frozen=True)
class Site:
    origin: Literal["file", "shorthand", "live"]
    levels: tuple[Level, ...]
    gpu_resources: tuple[str, ...]
    nodes: list[dict[str, Any]]
    pods: list[dict[str, Any]]
    # Only a file has these. A live cluster is asked for them if they are needed.
    device_objects: Sequence[dict[str, Any]] = ()
    # What allocated claims hold, once the devices have been added to the nodes.
    claimed: Sequence[NodeUse] = ()

    @cached_property
    def node_names(self) -> set[str]:
        return {node["metadata"]["name"] for node in self.nodes}

    def gpus_by_holder(self) -> Counter[str]:
        bound = (pod for pod in self.pods if holds_room(pod) and pod["spec"]["nodeName"] in self.node_names)
        uses = ((holder_of(pod.get("metadata", {})), pod_requests(pod["spec"])) for pod in bound)
        return gpus_by_holder(uses, self.gpu_resources)

    def used(self) -> list[NodeUse]:
        return [*use_of_pods(self.pods), *self.claimed]

    def avoiding(self, node_names: Collection[str]) -> "Site":
        """The site as it looks to a placement whose annotation names these nodes."""
        avoided = [Signal(AVOIDED_BY_PLACEMENT)]
        nodes = [
            add_signals(each, avoided) if each["metadata"]["name"] in node_names else each
            for each in self.nodes
        ]
        return replace(self, nodes=nodes) if node_names else self


def parse_levels(flags: Sequence[str]) -> tuple[Level, ...]:
    keys: dict[str, list[str]] = {}
    for flag in flags:
        name, _, key = (part.strip() for part in flag.partition("="))
        if not name or not key:
            raise BadInput(f"--level {flag}: expected NAME=KEY, such as rack=nvidia.com/gpu.clique")
        keys.setdefault(name, []).extend(part.strip() for part in key.split(","))
    levels = tuple(Level(name, tuple(labels)) for name, labels in keys.items())
    try:
        check_levels(levels)
    except ValueError as error:
        raise BadInput(f"--level: {error}") from None
    return levels


def load_site(
    kubectl: Kubectl,
    nodes: str | None,
    level_flags: Sequence[str],
    gpu_flags: Sequence[str],
    *,
    with_pods: bool,
) -> Site:
    levels = parse_levels(level_flags)
    if nodes is None:
        return _live(kubectl, levels, gpu_flags, with_pods)
    levels = levels or DEFAULT_LEVELS
    gpu_resources = (*DEFAULT_GPU_RESOURCES, *gpu_flags)
    if nodes != "-" and not os.path.lexists(nodes):
        if not shorthand.is_shorthand(nodes):
            raise BadInput(f"--nodes {nodes}: no such file; expected a file of nodes, or {shorthand.EXAMPLE}")
        return Site("shorthand", levels, gpu_resources, shorthand.nodes_of_shorthand(nodes, levels), [])
    with progress(f"Reading {source_name(nodes)}"):
        state = parse_state(read_text(nodes, NODES_LIMIT), source_name(nodes))
    judged = [with_signals(node, DEFAULT_PATTERNS, gpu_resources, time.time()) for node in state.nodes]
    return Site("file", levels, gpu_resources, judged, state.pods, state.device_objects)


def other_reservations(kubectl: Kubectl, cluster: str, own_name: str) -> dict[str, Reservation]:
    """The stored plans of the cluster's other placements, by placement name."""
    try:
        statuses = {each["metadata"]["name"]: each.get("status", {}) for each in kubectl.items(PLACEMENTS)}
        others = {name for name, status in statuses.items() if status.get("cluster") == cluster} - {own_name}
        stored = {each["metadata"]["name"]: each["spec"] for each in kubectl.items(PLANS)} if others else {}
        records = {name: decode_record(spec) for name, spec in stored.items() if name in others}
    except (KubectlFailed, UnreadableFormat) as error:
        note(f"what other placements hold is not counted: {error}")
        return {}
    return {name: record.reservation for name, record in records.items() if record.reservation}


def _live(kubectl: Kubectl, levels: tuple[Level, ...], gpu_flags: Sequence[str], with_pods: bool) -> Site:
    with progress("Reading the cluster"):
        try:
            nodes = parse_state(kubectl.run("get", "nodes", "-o", "json"), "kubectl get nodes").nodes
        except KubectlFailed as error:
            raise BadInput(
                f"{error}\nWithout a cluster, give --nodes a file or {shorthand.EXAMPLE}."
            ) from None
        settings = installed_settings(kubectl)
        pods = _live_pods(kubectl) if with_pods else []
    gpu_resources = (*settings.gpu_resources, *gpu_flags)
    judged = [with_signals(node, settings.risk_signals, gpu_resources, time.time()) for node in nodes]
    return Site("live", levels or settings.levels, gpu_resources, judged, pods)


def _live_pods(kubectl: Kubectl) -> list[dict[str, Any]]:
    running = f"--field-selector={BOUND_AND_UNFINISHED}"
    try:
        output = kubectl.run("get", "pods", "--all-namespaces", running, "-o", "json")
    except KubectlFailed as error:
        note(f"what other pods use is not counted: {error}")
        return []
    return parse_state(output, "kubectl get pods", expected="Pod").pods
