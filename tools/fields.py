"""Renders the field reference from the definition that the API server gets."""

import json

from rlplacement.api import names
from rlplacement.api.crd import definitions

HEAD = f"""\
<!-- Written by `make generate` from operator/rlplacement/api. -->
# RLPlacement fields

`apiVersion: {names.API_VERSION}`, `kind: {names.KIND}`, namespaced, short name `rlp`.
`kubectl explain rlp.spec.components` shows the same text.

A quantity is a number or a Kubernetes quantity: `2`, `0.25`, `"1"`, `500m`, `64G`, `64Gi`.
The API server checks the types, bounds and rules on this page. The webhook checks the rest, such as
level names and GPU ranges, with the code that `rlplacement plan` runs. A bad spec that is applied
while the webhook is down gets the reason `InvalidSpec`.
"""


def render():
    (version,) = definitions()[0]["spec"]["versions"]
    parts = version["schema"]["openAPIV3Schema"]["properties"]
    return "\n".join([HEAD, *_sections("spec", parts["spec"]), *_sections("status", parts["status"])])


def _sections(path, schema):
    lines = [f"## {path}", "", "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, field in schema["properties"].items():
        default = "required" if name in schema.get("required", ()) else _default(field)
        lines.append(f"| `{name}` | {_type(field)} | {default} | {field['description']} |")
    if rules := schema.get("x-kubernetes-validations"):
        lines += ["", "Rules:", "", *(f"- {rule['message']}" for rule in rules)]
    yield "\n".join(lines) + "\n"
    for name, field in schema["properties"].items():
        if "properties" in field:
            yield from _sections(f"{path}.{name}", field)
        elif "properties" in field.get("items", ()):
            yield from _sections(f"{path}.{name}[]", field["items"])


def _default(field):
    return f"`{json.dumps(field['default']).strip(chr(34))}`" if "default" in field else ""


def _type(field):
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("x-kubernetes-int-or-string"):
        return "string or integer"
    if "type" not in field:
        return "quantity"
    if "items" in field:
        return f"list of {_type(field['items'])}{_limit(field.get('maxItems'))}"
    if "additionalProperties" in field:
        return f"map to {_type(field['additionalProperties'])}{_limit(field.get('maxProperties'))}"
    if "maximum" in field:
        return f"integer, {field['minimum']:,} to {field['maximum']:,}"
    return field["type"]


def _limit(most):
    return f"; at most {most:,} entries" if most else ""
