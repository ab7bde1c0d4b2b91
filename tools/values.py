"""The chart's values schema and reference page, from the comments in values.yaml."""

import json
import re
from dataclasses import dataclass

import yaml

TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
HEAD = """\
# Chart values

<!-- Written by `make generate` from charts/rlplacement/values.yaml. -->

The chart refuses a value that is not listed here. See also [Install](../tasks/install.md).

| Value | Default | Meaning |
|---|---|---|
"""


@dataclass(frozen=True)
class Value:
    path: tuple
    default: object
    description: str
    schema: dict


def read(text):
    """Return the documented values. A key with no comment above it must be a section of further keys."""
    return list(_values(yaml.compose(text), yaml.safe_load(text), text.splitlines(), ()))


def schema(values):
    root = {"$schema": "http://json-schema.org/draft-07/schema#", **_section()}
    # Helm passes this to every subchart.
    root["properties"]["global"] = {"type": "object"}
    for value in values:
        section = root
        for key in value.path[:-1]:
            section = section["properties"].setdefault(key, _section())
        leaf = {"description": value.description, "type": TYPES[type(value.default)], **value.schema}
        section["properties"][value.path[-1]] = leaf
    return root


def reference(values):
    def row(value):
        choices = ", ".join(f"`{choice}`" for choice in value.schema.get("enum", []))
        meaning = value.description + (f" One of {choices}." if choices else "")
        return f"| `{'.'.join(value.path)}` | `{json.dumps(value.default)}` | {meaning} |\n"

    return HEAD + "".join(map(row, values))


def _section():
    return {"type": "object", "additionalProperties": False, "properties": {}}


def _values(node, defaults, lines, path):
    for key, child in node.value:
        here, default = (*path, key.value), defaults[key.value]
        comment = _comment_above(lines, key.start_mark.line)
        rules = [line.removeprefix("@schema ") for line in comment if line.startswith("@schema ")]
        description = " ".join(line for line in comment if not line.startswith("@schema "))
        if description:
            yield Value(here, default, description, yaml.safe_load("\n".join(rules)) or {})
        elif default and isinstance(default, dict):
            yield from _values(child, default, lines, here)
        else:
            raise ValueError(f"values.yaml: {'.'.join(here)} needs a comment above it")


def _comment_above(lines, number):
    comment = []
    while number > 0 and (found := re.fullmatch(r"\s*# (.*)", lines[number - 1])):
        comment.insert(0, found[1])
        number -= 1
    return comment
