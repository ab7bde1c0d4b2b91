"""What the API server checks by itself, beyond the models' types and bounds.

Nothing here may refuse a spec that `parse_spec` and `planner.validate` accept. What depends on the
installation's levels, or on the value of a quantity, is left to the validating webhook.
Both tables are keyed by the name of a model.
"""

from typing import Any

from rlplacement.api.fields import MAX_WORKERS

_NUMBER = r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})"
_QUANTITY: dict[str, Any] = {
    # No type admits both 0.25 and "500m", so the field has none, and CEL can't read it.
    "type": None,
    "x-kubernetes-preserve-unknown-fields": True,
    # `pattern` applies only to strings, and `minimum` and `maximum` only to numbers.
    "pattern": f"^{_NUMBER}([eE][+-]?[0-9]{{1,2}}|[munkMGTPE]|[KMGTPE]i)?$",
    "minimum": 0,
    "maximum": 10**14,
    "not": {"enum": [True, False]},
}
_WHOLE_OR_FRACTION = _QUANTITY | {"anyOf": [{"multipleOf": 1}, {"maximum": 1}]}
_RANGE = " *[0-9]{1,7} *(- *[0-9]{1,7} *)?"


def _keyed_by(key: str) -> dict[str, Any]:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def _rule(rule: str, message: str, field: str | None = None) -> dict[str, str]:
    return {"rule": rule, "message": message} | ({"fieldPath": f".{field}"} if field else {})


# These keys are merged into a field's generated schema. None removes a key.
FIELD_SCHEMAS: dict[str, dict[str, dict[str, Any]]] = {
    "Resources": {
        "gpu": _WHOLE_OR_FRACTION | {"maximum": 1024},
        "cpu": _QUANTITY,
        "memory": _QUANTITY,
        "custom": {"additionalProperties": {k: v for k, v in _WHOLE_OR_FRACTION.items() if v is not None}},
    },
    "Component": {
        "gpuRange": {
            "type": None,
            "x-kubernetes-int-or-string": True,
            "pattern": f"^{_RANGE}(,{_RANGE})*$",
            "minimum": 0,
            "maximum": 9_999_999,
        },
    },
    "PlacementSpec": {"components": _keyed_by("name"), "pools": _keyed_by("name")},
    "PlacementStatus": {"conditions": _keyed_by("type")},
}

_NAMES_A_LEVEL = _rule("has(self.required) || has(self.preferred)", "set required, preferred or both")

RULES: dict[str, list[dict[str, str]]] = {
    "ClusterRef": [_rule("self == oldSelf", "clusterRef cannot be changed; create another RLPlacement")],
    "Constraint": [_NAMES_A_LEVEL],
    "Segment": [_NAMES_A_LEVEL],
    "Near": [_NAMES_A_LEVEL],
    "Requirement": [
        _rule(
            "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "In and NotIn need values; Exists and DoesNotExist take none",
        )
    ],
    "Component": [
        _rule(
            "!has(self.segments) || self.segments.all(s, s.size < 1 || self.workers % s.size == 0)",
            "each segment's size must divide workers",
            "segments",
        ),
        _rule(
            "!has(self.segments) || self.segments.all(a, self.segments.all(b,"
            " a.size < 1 || a.size > b.size || b.size % a.size == 0))",
            "each segment's size must divide the next wider one's",
            "segments",
        ),
        _rule(
            "!has(self.perHostOf) ||"
            " self.replicas == 1 && !has(self.spread) && !has(self.near) && !has(self.gpuRange)",
            "a component with perHostOf takes no replicas, spread, near or gpuRange",
            "perHostOf",
        ),
        _rule(
            "!has(self.minReplicas) || self.minReplicas <= self.replicas",
            "minReplicas must not be more than replicas",
            "minReplicas",
        ),
    ],
    "PlacementSpec": [
        _rule(
            "self.components.map(c, c.workers * (has(self.scale) && has(self.scale.replicas) &&"
            f" self.scale.component == c.name ? self.scale.replicas : c.replicas)).sum() <= {MAX_WORKERS}",
            f"a job has at most {MAX_WORKERS} workers",
            "components",
        ),
        # `kubectl scale` does not pass the validating webhook, so these two must catch what it can do wrong.
        _rule(
            "!has(self.scale) || self.components.exists(c,"
            " c.name == self.scale.component && !has(c.perHostOf) && !has(c.gpuRange))",
            "scale.component must name a component, one without perHostOf or gpuRange",
            "scale.component",
        ),
        _rule(
            "!has(self.scale) || !has(self.scale.replicas) || self.scale.replicas > 0 ||"
            " self.components.exists(c, c.name != self.scale.component && !has(c.perHostOf)) &&"
            " !self.components.exists(c, has(c.near) && c.near.component == self.scale.component)",
            "the job's only component, or one that another is near, cannot be scaled to 0",
            "scale.replicas",
        ),
        _rule(
            "self.components.all(c, !has(c.near) ||"
            " self.components.exists(o,"
            " o.name == c.near.component && o.name != c.name && !has(o.perHostOf)))",
            "near.component must name another component, one without perHostOf",
            "components",
        ),
        _rule(
            "self.components.all(c, !has(c.perHostOf) ||"
            " self.components.exists(o, o.name == c.perHostOf && o.name != c.name))",
            "perHostOf must name another component",
            "components",
        ),
        _rule(
            "self.strategy == 'Manual' || self.components.all(c, !has(c.pool) && !has(c.gpuRange))",
            "pool and gpuRange need the Manual strategy",
            "components",
        ),
        _rule(
            "!has(self.pools) || size(self.pools) == 0 ||"
            " self.components.all(c, !has(c.pool) || self.pools.exists(p, p.name == c.pool))",
            "a component's pool must be one of spec.pools",
            "components",
        ),
        _rule(
            "!has(self.pools) || self.pools.all(p, self.strategy == 'Disaggregate' ?"
            " p.name in ['train', 'rollout'] : self.strategy != 'Colocate' || p.name == 'main')",
            "the pools are train and rollout under Disaggregate, and main under Colocate",
            "pools",
        ),
    ],
}
