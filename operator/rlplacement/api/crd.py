"""The CustomResourceDefinitions, generated from the models."""

from typing import Any

from rlplacement.api import names
from rlplacement.api.crd_rules import FIELD_SCHEMAS, RULES
from rlplacement.api.fields import Model
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.status import PlacementStatus

Schema = dict[str, Any]

_COPIED_KEYWORDS = (
    "type",
    "enum",
    "pattern",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "minItems",
    "maxItems",
    "maxProperties",
    "required",
)


def definitions() -> list[dict[str, Any]]:
    return [_placements(), _plans()]


def _placements() -> dict[str, Any]:
    ready, degraded = (f'.status.conditions[?(@.type=="{kind}")]' for kind in ("Ready", "Degraded"))
    definition = _definition(
        names.KIND,
        names.PLURAL,
        "Places the components of an RL job on a Ray cluster, from the rack to the rank.",
        {"spec": _structural_schema(PlacementSpec), "status": _structural_schema(PlacementStatus)},
        [
            _column("Ready", "string", f"{ready}.status"),
            _column("Reason", "string", f"{ready}.reason"),
            _column("Cluster", "string", ".spec.clusterRef.name"),
            _column("GPUs", "integer", ".status.plan.gpus"),
            _column("Racks", "integer", ".status.plan.domains.rack"),
            _column("Hosts", "integer", ".status.plan.domains.host"),
            _column("Placed", "integer", ".status.replicas"),
            _column("Wanted", "integer", ".status.wantedReplicas"),
            _column("Age", "date", ".metadata.creationTimestamp"),
            _column("Degraded", "string", f"{degraded}.status", wide=True),
            _column("Strategy", "string", ".spec.strategy", wide=True),
            _column("Domains", "string", ".status.plan.domains", wide=True),
            _column("Message", "string", f"{ready}.message", wide=True),
        ],
    )
    definition["spec"]["names"]["shortNames"] = ["rlp"]
    definition["spec"]["versions"][0]["subresources"] = {
        "status": {},
        "scale": {
            "specReplicasPath": ".spec.scale.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        },
    }
    return definition


def _plans() -> dict[str, Any]:
    spec = {
        "description": "The stored plan.",
        "type": "object",
        # An older definition must not cut fields from a plan that a newer controller wrote.
        "x-kubernetes-preserve-unknown-fields": True,
        "properties": {
            "format": {"description": "The version of the format of `data`.", "type": "integer"},
            "revision": {"description": "Rises with each new plan.", "type": "integer"},
            "data": {"description": "The plan, compressed.", "type": "string"},
        },
    }
    return _definition(
        names.PLAN_KIND,
        names.PLAN_PLURAL,
        "A stored plan or history, or a RayCluster's slots or notices. Only the operator writes it.",
        {"spec": spec},
        [
            _column("Revision", "integer", ".spec.revision"),
            _column("Age", "date", ".metadata.creationTimestamp"),
        ],
    )


def _definition(
    kind: str, plural: str, description: str, parts: dict[str, Schema], columns: list[dict[str, Any]]
) -> dict[str, Any]:
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"description": f"Always {names.API_VERSION}.", "type": "string"},
            "kind": {"description": f"Always {kind}.", "type": "string"},
            "metadata": {"type": "object"},
            **parts,
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "listKind": f"{kind}List", "plural": plural, "singular": kind.lower()},
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> dict[str, Any]:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _structural_schema(model: type[Model]) -> Schema:
    """Turns a model into the schema that Kubernetes wants: no references, no unions, no nulls."""
    source = model.model_json_schema()
    return _convert(source, source.get("$defs", {}))


def _convert(source: Schema, models: dict[str, Schema]) -> Schema:
    if "anyOf" in source:
        # The API server drops a null, which leaves the field unset.
        (only,) = (each for each in source["anyOf"] if each.get("type") != "null")
        schema = _convert(only, models)
    elif "$ref" in source:
        schema = _convert(models[source["$ref"].rpartition("/")[2]], models)
    else:
        schema = {key: source[key] for key in _COPIED_KEYWORDS if key in source}
        schema |= _children(source, models)
    if "description" in source:
        schema["description"] = " ".join(source["description"].split())
    # Zero, false and empty defaults would only clutter the stored object.
    if (default := source.get("default")) and isinstance(default, str | int):
        schema["default"] = default
    return schema


def _children(source: Schema, models: dict[str, Schema]) -> Schema:
    if "items" in source:
        return {"items": _convert(source["items"], models)}
    if "patternProperties" in source:
        (values,) = source["patternProperties"].values()
        return {"additionalProperties": _convert(values, models)}
    if source.get("additionalProperties"):
        return {"additionalProperties": _convert(source["additionalProperties"], models)}
    if "properties" in source:
        return _object(source, models)
    return {}


def _object(source: Schema, models: dict[str, Schema]) -> Schema:
    properties = {name: _convert(field, models) for name, field in source["properties"].items()}
    for name, amendment in FIELD_SCHEMAS.get(source["title"], {}).items():
        amended = properties[name] | amendment
        properties[name] = {key: value for key, value in amended.items() if value is not None}
    schema: Schema = {"properties": properties}
    if rules := RULES.get(source["title"]):
        schema["x-kubernetes-validations"] = rules
    return schema
