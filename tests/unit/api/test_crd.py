"""The shape of the definitions. e2e/test_validation.py has the API server run their rules."""

import pytest
from jsonschema import Draft4Validator

from rlplacement.api.crd import definitions
from rlplacement.api.crd_rules import FIELD_SCHEMAS, RULES
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.status import PlacementStatus
from rlplacement.planner import validate
from tests.unit.webhook.specs import ACCEPTED, REFUSED_BY_SCHEMA, REFUSED_BY_WEBHOOK, job, needing

LEVELS = ("zone", "block", "rack")
(PLACEMENTS,), (PLANS,) = (definition["spec"]["versions"] for definition in definitions())
PARTS = PLACEMENTS["schema"]["openAPIV3Schema"]["properties"]


def fields(schema, path=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


def test_every_field_is_described_and_typed():
    for path, field in (*fields(PARTS["spec"]), *fields(PARTS["status"])):
        assert field["description"], path
        assert "type" in field or any(key.startswith("x-kubernetes") for key in field), path


def test_the_tables_name_models_that_exist():
    schemas = [model.model_json_schema() for model in (PlacementSpec, PlacementStatus)]
    models = {name for schema in schemas for name in (schema["title"], *schema["$defs"])}
    assert RULES.keys() | FIELD_SCHEMAS.keys() <= models


def test_the_defaults_that_the_api_server_fills_in_change_no_spec():
    def defaulted(value, schema):
        if isinstance(value, list):
            return [defaulted(item, schema["items"]) for item in value]
        if "properties" not in schema:
            return value
        properties = schema["properties"]
        defaults = {name: field["default"] for name, field in properties.items() if "default" in field}
        return defaults | {name: defaulted(inner, properties[name]) for name, inner in value.items()}

    spec = job({"name": "a"}, repair={})
    assert defaulted(spec, PARTS["spec"])["components"] == [{"name": "a", "replicas": 1, "workers": 1}]
    assert parse_spec(defaulted(spec, PARTS["spec"])) == parse_spec(spec)


@pytest.mark.parametrize(
    "quantity",
    [
        0.25,
        3,
        "1",
        "+1",
        ".5",
        "5.",
        "500m",
        "64G",
        "64Gi",
        "1k",
        "1K",
        "1ki",
        "1e3",
        "1e3k",
        "1 G",
        "",
        "G",
        -1,
    ],
)
def test_the_schema_and_the_model_read_the_same_quantities(quantity):
    try:
        accepted = bool(parse_spec(needing(cpu=1, memory=quantity)))
    except InvalidSpec:
        accepted = False
    assert Draft4Validator(PARTS["spec"]).is_valid(needing(cpu=1, memory=quantity)) == accepted


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_model_accepts_what_the_api_server_accepts(name):
    spec = parse_spec(ACCEPTED[name])
    validate(spec, LEVELS)
    assert len(spec.components) == len(ACCEPTED[name]["components"])


@pytest.mark.parametrize("name", REFUSED_BY_SCHEMA | REFUSED_BY_WEBHOOK)
def test_the_model_refuses_what_the_api_server_refuses(name):
    with pytest.raises(InvalidSpec):
        validate(parse_spec((REFUSED_BY_SCHEMA | REFUSED_BY_WEBHOOK)[name]), LEVELS)


def test_a_stored_plan_is_written_in_one_call_and_keeps_newer_fields():
    assert "subresources" not in PLANS
    assert PLANS["schema"]["openAPIV3Schema"]["properties"]["spec"]["x-kubernetes-preserve-unknown-fields"]
