"""Changes to the Ray container. Each function returns a new container and leaves its input alone."""

import re
from collections.abc import Set

from rlplacement.api import names
from rlplacement.topology.ray_start import GENERATED_VARIABLE, Container, find_variable
from rlplacement.webhook.command import with_labels
from rlplacement.webhook.shell import CannotRewrite

OVERRIDE_VARIABLE = "RAY_OVERRIDE_LABELS"
MEMBERS_VARIABLE = "RLPLACEMENT_OVERRIDE_LABELS"

_CLEARS_VARIABLES = re.compile(
    r"\bsudo\s(?!-[Hn]*E|--preserve-env\s)|\b(su|runuser)\s(\w{1,32}\s)?(-l?|--login)\s|\benv\s-i?\s"
)


def with_annotation_variable(container: Container, name: str, annotation: str) -> Container:
    """Defines the variable from the pod's annotation, first, so that it expands inside the others."""
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{annotation}']"}
    variable = {"name": name, "valueFrom": {"fieldRef": field}}
    if find_variable(container, name) == variable:
        return container
    others = (each for each in container.get("env") or () if each["name"] != name)
    return {**container, "env": [variable, *others]}


def with_labels_flag(container: Container) -> Container:
    """Merges our labels into the command line, or raises `CannotRewrite`."""
    command, args = container.get("command") or [], container.get("args") or []
    argv = with_labels([*command, *args], find_variable(container, GENERATED_VARIABLE).get("value"))
    # Kubernetes joins the two lists, so they can be split anywhere, if an empty `command` stays empty.
    cut = len(command) if args else len(argv)
    parts = {"command": argv[:cut], "args": argv[cut:]}
    return {**container, **{key: value for key, value in parts.items() if container.get(key)}}


def with_override(container: Container) -> Container:
    """Merges our labels into RAY_OVERRIDE_LABELS, or raises `CannotRewrite`. In JSON the last key wins.

    Every Ray that knows the variable takes any label in it, and an older one ignores it.
    """
    theirs = find_variable(container, OVERRIDE_VARIABLE)
    value = (theirs.get("value") or "").strip() or "{}"
    ours = f"{{$({MEMBERS_VARIABLE})"
    if not value.startswith(ours):
        # Anything else after the brace could expand to nothing, and Ray would stop at our comma.
        if "valueFrom" in theirs or not re.match(r'\{\s*("|\}$)', value):
            raise CannotRewrite(f"{OVERRIDE_VARIABLE} has a value that we can't add to")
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


def user_label_keys(container: Container, ours: Set[str]) -> list[str]:
    """Returns those of our label keys that the user seems to set in the command or in a variable."""
    values = (each.get("value") or "" for each in container.get("env") or ())
    texts = [*(container.get("command") or ()), *(container.get("args") or ()), *values]
    keys = "|".join(map(re.escape, sorted(ours)))
    return sorted(set(re.findall(rf"""(?<![-\w./])({keys})["'\\ ]{{0,8}}[=:]""", "\n".join(texts))))


def _with_value(container: Container, name: str, value: str) -> Container:
    old, new = find_variable(container, name), {"name": name, "value": value}
    env = container.get("env") or []
    return {**container, "env": [new if each is old else each for each in env] if old else [*env, new]}
