"""Turns a model into the structural schema that Kubernetes wants: no references, no unions, no nulls."""

from typing import Any

from rlplacement.api.crd_rules import FIELD_SCHEMAS, RULES
from rlplacement.api.fields import Model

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


def structural_schema(model: type[Model]) -> Schema:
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
