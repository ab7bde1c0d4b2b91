"""Changes to the Ray container. Each function returns a new container and leaves its input alone."""

import re

from rlplacement.api import names
from rlplacement.topology.ray_start import GENERATED_VARIABLE, Container, find_variable
from rlplacement.webhook.command import with_labels
from rlplacement.webhook.shell import CannotRewrite

OVERRIDE_VARIABLE = "RAY_OVERRIDE_LABELS"
MEMBERS_VARIABLE = "RLPLACEMENT_OVERRIDE_LABELS"

# Versions of Ray 2 before this one may take only JSON in `--labels`.
_FIRST_MINOR_WITH_PAIRS = 47
_RAY_2_TAG = re.compile(r":2\.([0-9]{1,3})\.[0-9][^/:]*$")
_CLEARS_VARIABLES = re.compile(
    r"\bsudo\s(?!-[Hn]*E|--preserve-env\s)|\b(su|runuser)\s(\w{1,32}\s)?(-l?|--login)\s|\benv\s-i?\s"
)
_OUR_KEY = re.compile(
    rf"(?<![-\w./])([a-z][-a-z0-9]{{0,31}}-id|{names.REPLICA_INDEX}|{names.HOST_INDEX}|{names.NODE_RANK}"
    rf"""|{re.escape(names.RAY_ZONE)}|{re.escape(names.RAY_GPU_DOMAIN)})["'\\ ]{{0,8}}[=:]"""
)


def with_annotation_variable(container: Container, name: str, annotation: str) -> Container:
    """Defines the variable from the pod's annotation, first, so that it expands inside the others."""
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{annotation}']"}
    variable = {"name": name, "valueFrom": {"fieldRef": field}}
    if find_variable(container, name) == variable:
        return container
    others = (each for each in container.get("env") or () if each["name"] != name)
    return {**container, "env": [variable, *others]}


def with_labels_flag(container: Container) -> tuple[Container, bool]:
    """Merges our labels into the command line, or raises `CannotRewrite`.

    Also returns whether the command first runs a program that could start Ray itself, without the labels.
    """
    tag = _RAY_2_TAG.search((container.get("image") or "").partition("@")[0])
    if tag and int(tag[1]) < _FIRST_MINOR_WITH_PAIRS:
        raise CannotRewrite("its image's tag names an old Ray")
    command, args = container.get("command") or [], container.get("args") or []
    generated = find_variable(container, GENERATED_VARIABLE).get("value")
    argv, new_generated, runs_program_first = with_labels([*command, *args], generated)
    if new_generated is not None and new_generated != generated:
        container = _with_value(container, GENERATED_VARIABLE, new_generated)
    # Kubernetes joins the two lists, so they can be split anywhere, if an empty `command` stays empty.
    cut = len(command) if args else len(argv)
    parts = {"command": argv[:cut], "args": argv[cut:]}
    return {
        **container,
        **{key: value for key, value in parts.items() if container.get(key)},
    }, runs_program_first


def with_override(container: Container) -> Container:
    """Merges our labels into RAY_OVERRIDE_LABELS, or raises `CannotRewrite`. In JSON the last key wins."""
    theirs = find_variable(container, OVERRIDE_VARIABLE)
    value = (theirs.get("value") or "").strip() or "{}"
    ours = f"{{$({MEMBERS_VARIABLE})"
    if "valueFrom" in theirs or not value.startswith("{"):
        raise CannotRewrite(f"{OVERRIDE_VARIABLE} has a value that we can't add to")
    if not value.startswith(ours):
        rest = value[1:].lstrip()
        container = _with_value(container, OVERRIDE_VARIABLE, ours + ("" if rest == "}" else ",") + rest)
    return with_annotation_variable(container, MEMBERS_VARIABLE, names.OVERRIDE_LABELS_ANNOTATION)


def may_clear_variables(container: Container) -> bool:
    """Whether the command runs anything in a way that drops the container's variables."""
    return bool(
        _CLEARS_VARIABLES.search(
            " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
        )
    )


def user_label_keys(container: Container) -> list[str]:
    """Returns those of our label keys that the user seems to set in the command or in a variable."""
    values = (each.get("value") or "" for each in container.get("env") or ())
    texts = [*(container.get("command") or ()), *(container.get("args") or ()), *values]
    return sorted(set(_OUR_KEY.findall("\n".join(texts))))


def _with_value(container: Container, name: str, value: str) -> Container:
    old, new = find_variable(container, name), {"name": name, "value": value}
    env = container.get("env") or []
    return {**container, "env": [new if each is old else each for each in env] if old else [*env, new]}
