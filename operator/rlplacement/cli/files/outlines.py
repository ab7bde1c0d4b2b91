"""The fields of other projects' objects that we read, checked so that pure code can rely on them.

An outline is a function that checks one value, a list of one outline, or a mapping of outlines, in
which `*` stands for any key and `!` marks a required one. Other fields, and nulls, are dropped.
"""

import sys
from functools import lru_cache
from typing import Any

from rlplacement.api.parsing import described
from rlplacement.api.quantity import parse_quantity
from rlplacement.api.yaml_dialect import plain_value


class Mismatch(ValueError):
    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.path = path


def conform(value: Any, outline: Any) -> Any:
    if type(outline) not in (dict, list):
        return outline(value)
    if not isinstance(value, type(outline)):
        raise Mismatch(f"expected {described(outline)}, not {described(value)}")
    if isinstance(outline, list):
        return [_conform_at(index, item, outline[0]) for index, item in enumerate(value)]
    if outline is _TEXTS and set(map(type, value.values())) <= {str}:
        # Most of a large file is labels, and most of those are the same on every node.
        return dict(zip(map(sys.intern, value), map(sys.intern, value.values()), strict=True))
    if "*" in outline:
        return {key: _conform_at(key, item, outline["*"]) for key, item in value.items() if item is not None}
    fields = {}
    for name, inner in outline.items():
        key = name.rstrip("!")
        if value.get(key) is not None:
            fields[key] = _conform_at(key, value[key], inner)
        elif key != name:
            raise Mismatch("is required", f".{key}")
    return fields


def _conform_at(key: str | int, value: object, outline: object) -> Any:
    try:
        return conform(value, outline)
    except ValueError as error:
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        raise Mismatch(str(error), step + getattr(error, "path", "")) from None


def _text(value: object) -> str:
    if type(value) is str:
        return sys.intern(value)
    if isinstance(value, dict | list) or value is None:
        raise Mismatch(f"expected text, not {described(value)}")
    return str(value).lower()


def _name(value: object) -> str:
    if not (name := _text(value)):
        raise Mismatch("must not be empty")
    return name


def _condition(value: object) -> str:
    # Unquoted, YAML makes a boolean of True.
    return _text(value).title()


def _flag(value: object) -> bool:
    truth = plain_value(value) if isinstance(value, str) else value
    if not isinstance(truth, bool):
        raise Mismatch(f"expected true or false, not {described(value)}")
    return truth


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**31 or value % 1:
        raise Mismatch(f"expected a whole number from 0 up, not {described(value)}")
    return int(value)


def _quantity(value: object) -> str:
    return _quantity_text(value if type(value) is str else _text(value))


@lru_cache(maxsize=1024)
def _quantity_text(text: str) -> str:
    if not 0 <= parse_quantity(text) < 2**63:
        raise Mismatch(f"must be from 0 to 8Ei, not {text}")
    return text


_TEXTS = {"*": _text}
_QUANTITIES = {"*": _quantity}
_RESOURCES = {"requests": _QUANTITIES, "limits": _QUANTITIES}
_CONTAINER = {"resources": _RESOURCES, "restartPolicy": _text}
_TESTS = [{"key!": _text, "operator!": _text, "values": [_text]}]
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_POD_USE = {
    "nodeName": _text,
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "resources": _RESOURCES,
    "overhead": _QUANTITIES,
}
_POD_TEMPLATE = _POD_USE | {
    "containers": [_CONTAINER | {"command": [_text], "args": [_text], "ports": [{"hostPort": _count}]}],
    "nodeSelector": _TEXTS,
    "tolerations": [{"key": _text, "operator": _text, "value": _text, "effect": _text}],
    "affinity": {
        "nodeAffinity": {
            _REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": _TESTS, "matchFields": _TESTS}]}
        },
        "podAffinity": {_REQUIRED: [{}]},
        "podAntiAffinity": {_REQUIRED: [{}]},
    },
    "topologySpreadConstraints": [{"whenUnsatisfiable": _text}],
    "resourceClaims": [{}],
    "hostNetwork": _flag,
}
_GROUP = {"rayStartParams": _TEXTS, "resources": _QUANTITIES, "template": {"spec": _POD_TEMPLATE}}
_COUNTS = dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "numOfHosts"), _count)
_CLUSTER_SPEC = {
    "headGroupSpec": _GROUP,
    "workerGroupSpecs": [_GROUP | _COUNTS | {"groupName!": _name, "suspend": _flag}],
}

OUTLINES: dict[str, dict[str, Any]] = {
    "Node": {
        "metadata!": {"name!": _name, "labels": _TEXTS},
        "spec": {"unschedulable": _flag, "taints": [{"key": _text, "value": _text, "effect": _text}]},
        "status": {"allocatable": _QUANTITIES, "conditions": [{"type": _text, "status": _condition}]},
    },
    "Pod": {
        "metadata": {"namespace": _text, "labels": _TEXTS},
        "spec!": _POD_USE,
        "status": {"phase": _text},
    },
    "RayCluster": {"kind": _text, "spec": _CLUSTER_SPEC},
    "RayJob": {"kind": _text, "spec": {"rayClusterSpec": _CLUSTER_SPEC}},
}
