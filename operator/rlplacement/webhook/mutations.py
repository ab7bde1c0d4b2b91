"""What happens to a pod when it is created and when it is bound. Objects in, JSON patches out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlplacement.api import names
from rlplacement.topology.kuberay import is_ray_pod, opts_out
from rlplacement.topology.levels import Level
from rlplacement.topology.ray_start import Container, ray_container_index
from rlplacement.webhook.container import (
    OVERRIDE_VARIABLE,
    may_clear_variables,
    user_label_keys,
    with_annotation_variable,
    with_labels_flag,
    with_override,
)
from rlplacement.webhook.flags import LABELS_VARIABLE
from rlplacement.webhook.labels import Metadata, Node, asks_for_steering, label_annotations, label_keys
from rlplacement.webhook.shell import CannotRewrite
from rlplacement.webhook.verdict import Outcome, Patch, Verdict

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_STEERING_ANNOTATIONS = (names.SLOT_ANNOTATION, names.NODE_RANK_ANNOTATION)
_LABEL_ANNOTATIONS = (
    names.RAY_LABELS_ANNOTATION,
    names.OVERRIDE_LABELS_ANNOTATION,
    names.USER_LABELS_ANNOTATION,
)
# The API server refuses a pod with over 256 KiB of annotations. Ours take less than 4 KiB, with seven levels.
_MAX_OTHER_ANNOTATION_BYTES = 252 * 1024


def mutate_pod(
    pod: Mapping[str, Any], node: Node | None, levels: Sequence[Level], *, steering: bool
) -> Verdict:
    """`node` is given for a pod that is created with a nodeName, since such a pod never has a binding."""
    metadata, spec = pod["metadata"], pod["spec"]
    if not is_ray_pod(metadata):
        return Verdict("ignored")
    index = ray_container_index(spec["containers"])
    container = spec["containers"][index]
    annotations = dict(metadata.get("annotations") or {})
    patch: Patch = []
    warnings: list[str] = []

    if asks_for_steering(metadata):
        # If these were copied from the pod template, every pod would get the same slot.
        annotations = {key: text for key, text in annotations.items() if key not in _STEERING_ANNOTATIONS}
        if not steering:
            warnings.append("steering is turned off in this installation of rlplacement")
        elif metadata["labels"][names.KUBERAY_NODE_TYPE] == "worker":
            patch += _gate(spec)
        else:
            annotations[names.NODE_RANK_ANNOTATION] = "0"

    if variable := names.requested(metadata, names.NODE_RANK_VARIABLE):
        if _VARIABLE_NAME.fullmatch(variable) and not variable.startswith("RLPLACEMENT_"):
            container = with_annotation_variable(container, variable, names.NODE_RANK_ANNOTATION)
        else:
            warnings.append(f"{names.NODE_RANK_VARIABLE} is not a name that a variable can have")

    outcome: Outcome = "opted_out"
    if not opts_out(metadata):
        try:
            _check_room_in(annotations)
            outcome, container, markers = _inject_labels(container, levels)
        except CannotRewrite as why:
            outcome = "unlabelled"
            warnings.append(f"the Ray node will have no topology labels: {why}")
        else:
            if outcome == "override" and may_clear_variables(container):
                warnings.append(
                    "if Ray is started under sudo, su - or env -i, it will have no topology labels, "
                    f"as those drop {OVERRIDE_VARIABLE}; use sudo -E, or run `ray start` directly"
                )
            annotations |= markers
            annotations |= label_annotations({**metadata, "annotations": annotations}, node, levels)

    patch += _container_patch(f"/spec/containers/{index}", spec["containers"][index], container)
    return Verdict(outcome, patch + _annotations_patch(metadata, annotations), tuple(warnings))


def awaits_labels(pod: Metadata) -> bool:
    """Whether the pod was prepared at its creation, so that an annotation would reach Ray."""
    return is_ray_pod(pod) and not opts_out(pod) and names.RAY_LABELS_ANNOTATION in pod.get("annotations", ())


def mutate_binding(binding: Mapping[str, Any], pod: Metadata, node: Node, levels: Sequence[Level]) -> Verdict:
    """The API server copies a binding's annotations to its pod, before the pod starts."""
    metadata = binding["metadata"]
    annotations = (metadata.get("annotations") or {}) | label_annotations(pod, node, levels)
    return Verdict("labelled", _annotations_patch(metadata, annotations))


def _check_room_in(annotations: Mapping[str, str]) -> None:
    theirs = (key + text for key, text in annotations.items() if key not in _LABEL_ANNOTATIONS)
    if len("".join(theirs).encode(errors="replace")) > _MAX_OTHER_ANNOTATION_BYTES:
        raise CannotRewrite("the pod's annotations leave no room for ours")


def _inject_labels(
    container: Container, levels: Sequence[Level]
) -> tuple[Outcome, Container, dict[str, str]]:
    """Ray gets the labels by its variable, and also by `--labels` where that is safe. Either is enough."""
    markers = {names.OVERRIDE_LABELS_ANNOTATION: ""}
    if theirs := user_label_keys(container, label_keys(levels)):
        markers[names.USER_LABELS_ANNOTATION] = ",".join(theirs)
    container = with_annotation_variable(container, LABELS_VARIABLE, names.RAY_LABELS_ANNOTATION)
    try:
        container = with_labels_flag(container)
    except CannotRewrite:
        return "override", with_override(container), markers
    try:
        return "flag", with_override(container), markers
    except CannotRewrite:
        return "flag", container, {}


def _gate(spec: Mapping[str, Any]) -> Patch:
    gates, ours = spec.get("schedulingGates") or [], {"name": names.STEERING_GATE}
    if spec.get("nodeName") or ours in gates:
        return []
    return [_add("/spec/schedulingGates", [*gates, ours])]


def _container_patch(path: str, old: Container, new: Container) -> Patch:
    keys = ("command", "args", "env")
    return [_add(f"{path}/{key}", new[key]) for key in keys if new.get(key) != old.get(key)]


def _annotations_patch(metadata: Metadata, new: Mapping[str, str]) -> Patch:
    return [] if new == (metadata.get("annotations") or {}) else [_add("/metadata/annotations", new)]


def _add(path: str, value: object) -> dict[str, Any]:
    # On a member of an object, `add` also replaces.
    return {"op": "add", "path": path, "value": value}
