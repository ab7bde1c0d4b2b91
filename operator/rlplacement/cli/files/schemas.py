"""Checks the fields that we read of Kubernetes objects, and drops all others.

A schema is a function that checks one value, a list of one schema, or a mapping of schemas. In a mapping, `*`
stands for any key, and `!` marks a required one. As in the API server, a null field counts as left out.
"""

import sys
from functools import lru_cache
from typing import Any

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.api.quantity import parse_quantity
from rlplacement.api.yaml_dialect import plain_value
from rlplacement.topology.node_rules import REQUIRED
from rlplacement.topology.ray_start import only_generated_variable


def prune(value: Any, schema: Any) -> Any:
    """Raises InvalidSpec for a mistake in a field, with a path such as `.spec.taints[0]`."""
    if type(schema) not in (dict, list):
        return schema(value)
    if not isinstance(value, type(schema)):
        raise ValueError(f"expected {described(schema)}, not {described(value)}")
    if isinstance(schema, list):
        return [_prune_field(index, item, schema[0]) for index, item in enumerate(value)]
    if schema is _TEXTS and set(map(type, value.values())) <= {str}:
        # Labels are interned, because they make up most of a large file and repeat on every node.
        return dict(zip(map(sys.intern, value), map(sys.intern, value.values()), strict=True))
    if "*" in schema:
        return {key: _prune_field(key, item, schema["*"]) for key, item in value.items() if item is not None}
    fields = {}
    for name, inner in schema.items():
        key = name.rstrip("!")
        if value.get(key) is not None:
            fields[key] = _prune_field(key, value[key], inner)
        elif key != name:
            raise InvalidSpec(f".{key}", "is required")
    return fields


def _prune_field(key: str | int, value: object, schema: object) -> Any:
    try:
        return prune(value, schema)
    except ValueError as error:
        path, problem = (error.path, error.problem) if isinstance(error, InvalidSpec) else ("", str(error))
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        raise InvalidSpec(step + path, problem) from None


def _text(value: object) -> str:
    if type(value) is str:
        return sys.intern(value)
    if isinstance(value, dict | list) or value is None:
        raise ValueError(f"expected text, not {described(value)}")
    return str(value).lower()


def _name(value: object) -> str:
    if not (name := _text(value)):
        raise ValueError("must not be empty")
    return name


def _condition_status(value: object) -> str:
    # YAML reads an unquoted True as a boolean.
    return _text(value).title()


def _boolean(value: object) -> bool:
    truth = plain_value(value) if isinstance(value, str) else value
    if not isinstance(truth, bool):
        raise ValueError(f"expected true or false, not {described(value)}")
    return truth


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**31 or value % 1:
        raise ValueError(f"expected a whole number from 0 up, not {described(value)}")
    return int(value)


def _number(value: object) -> int:
    # The nodes' file is one whose plain scalars are read as text.
    return _count(plain_value(value) if isinstance(value, str) else value)


def _integer_text(value: object) -> str:
    # Some tools write every number with a decimal point, and a selector for 0 must still match 0.0.
    return _text(value).removesuffix(".0")


def _unread(value: object) -> object:
    return value


def _our_annotations(value: object) -> dict[str, str]:
    return {key: text for key, text in prune(value, _TEXTS).items() if key.startswith(f"{names.GROUP}/")}


def _generated_variable(value: object) -> list[Any]:
    named = prune(value, [{"name": _text, "value": _unread}])
    return list(prune(only_generated_variable(named), [{"name": _text, "value": _text}]))


def _quantity(value: object) -> str:
    return _quantity_text(_text(value))


@lru_cache(maxsize=1024)
def _quantity_text(text: str) -> str:
    if not 0 <= parse_quantity(text) < 2**63:
        raise ValueError(f"must be from 0 to 8Ei, not {text}")
    return text


_TEXTS = {"*": _text}
_QUANTITIES = {"*": _quantity}
_RESOURCES = {"requests": _QUANTITIES, "limits": _QUANTITIES, "claims": [{"name": _text}]}
_PORT = {"hostPort": _number, "containerPort": _number, "protocol": _text}
_CONTAINER = {"resources": _RESOURCES, "restartPolicy": _text, "ports": [_PORT]}
_REQUIREMENTS = [{"key!": _text, "operator!": _text, "values": [_text]}]
_SELECTOR = {"matchLabels": _TEXTS, "matchExpressions": _REQUIREMENTS}
_POD_TERM = {
    "topologyKey!": _name,
    "labelSelector": _SELECTOR,
    "namespaceSelector": _SELECTOR,
    "namespaces": [_text],
    "matchLabelKeys": [_text],
    "mismatchLabelKeys": [_text],
}
_POD_SPEC = {
    "nodeName": _text,
    "hostNetwork": _boolean,
    "containers": [_CONTAINER | {"command": [_text], "args": [_text], "env": _generated_variable}],
    "initContainers": [_CONTAINER],
    "resources": _RESOURCES,
    "overhead": _QUANTITIES,
    "resourceClaims": [{"name!": _name, "resourceClaimTemplateName": _text}],
}
_TEMPLATE_SPEC = _POD_SPEC | {
    "nodeSelector": _TEXTS,
    "tolerations": [{"key": _text, "operator": _text, "value": _text, "effect": _text}],
    "affinity": {
        "nodeAffinity": {
            REQUIRED: {
                "nodeSelectorTerms": [{"matchExpressions": _REQUIREMENTS, "matchFields": _REQUIREMENTS}]
            }
        },
        "podAffinity": {REQUIRED: [_POD_TERM]},
        "podAntiAffinity": {REQUIRED: [_POD_TERM]},
    },
    "schedulerName": _text,
    "topologySpreadConstraints": [{"whenUnsatisfiable": _text}],
}
_TEMPLATE = {"metadata": {"labels": _TEXTS, "annotations": _TEXTS}, "spec": _TEMPLATE_SPEC}
_GROUP = {"rayStartParams": _TEXTS, "resources": _QUANTITIES, "template": _TEMPLATE}
_COUNTS = dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "numOfHosts"), _count)
_CLUSTER_SPEC = {
    "headGroupSpec": _GROUP,
    "workerGroupSpecs": [_GROUP | _COUNTS | {"groupName!": _name, "suspend": _boolean}],
}
_NAMED = {"name!": _name, "namespace": _text, "uid": _text}
_CEL_SELECTORS = [{"cel": {"expression": _text}}]
_DEVICE_REQUEST = {
    "deviceClassName!": _name,
    "selectors": _CEL_SELECTORS,
    "allocationMode": _text,
    "count": _number,
    "adminAccess": _boolean,
    "tolerations": [{}],
    "capacity": {"requests": _TEXTS},
}
_DEVICE_CLAIM = {
    "requests": [{"exactly": _DEVICE_REQUEST, "firstAvailable": [{}]}],
    "constraints": [{}],
    "config": [{"opaque": {"driver": _text, "parameters": _unread}}],
}
_DEVICE = {
    "name!": _name,
    "nodeName": _text,
    "attributes": {"*": {"int": _integer_text, "bool": _text, "string": _text, "version": _text}},
    "taints": [{"effect": _text}],
    "allowMultipleAllocations": _boolean,
    "consumesCounters": [{}],
}
_ALLOCATED = {"driver!": _name, "pool!": _name, "device!": _name, "adminAccess": _boolean}

SCHEMAS: dict[str, dict[str, Any]] = {
    "Node": {
        "metadata!": {"name!": _name, "labels": _TEXTS, "annotations": _our_annotations},
        "spec": {"unschedulable": _boolean, "taints": [{"key": _text, "value": _text, "effect": _text}]},
        "status": {
            "allocatable": _QUANTITIES,
            "capacity": _QUANTITIES,
            "conditions": [{"type": _text, "status": _condition_status}],
        },
    },
    "Pod": {
        "metadata": {
            "name": _text,
            "namespace": _text,
            "uid": _text,
            "labels": _TEXTS,
            "annotations": _our_annotations,
            "ownerReferences": [{"kind": _text, "name": _text}],
        },
        "spec!": _POD_SPEC,
        "status": {"phase": _text},
    },
    "RayCluster": {"kind": _text, "metadata": {"labels": _TEXTS}, "spec": _CLUSTER_SPEC},
    "RayJob": {"kind": _text, "metadata": {"labels": _TEXTS}, "spec": {"rayClusterSpec": _CLUSTER_SPEC}},
    "DeviceClass": {
        "kind": _text,
        "metadata!": _NAMED,
        "spec": {"selectors": _CEL_SELECTORS, "extendedResourceName": _text},
    },
    "ResourceClaimTemplate": {
        "kind": _text,
        "metadata!": _NAMED,
        "spec!": {"spec!": {"devices": _DEVICE_CLAIM}},
    },
    "ResourceSlice": {
        "spec!": {
            "driver!": _name,
            "pool!": {"name!": _name, "generation": _number},
            "nodeName": _text,
            "devices": [_DEVICE],
        }
    },
    "ResourceClaim": {
        "metadata": {"annotations": _TEXTS, "ownerReferences": [{"kind": _text, "uid": _text}]},
        "status": {"allocation": {"devices": {"results": [_ALLOCATED]}}},
    },
    "ComputeDomain": {
        "metadata!": _NAMED,
        "spec!": {"channel!": {"resourceClaimTemplate!": {"name!": _name}}},
    },
}
