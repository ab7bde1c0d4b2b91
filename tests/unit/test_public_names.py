"""The names that users' programs rely on. `public-names.txt` may gain lines, and must never lose one."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import get_args

from prometheus_client import REGISTRY

import rlplacement
from rlplacement.api import crd, names, status
from rlplacement.cli.commands import rlplacement as command_line
from rlplacement.controller.cache import Cache
from rlplacement.controller.metrics import CacheCollector
from tests.command_line import run_json
from tests.paths import ROOT

PROMISED = set(Path(__file__).with_name("public-names.txt").read_text().splitlines())
FRAMEWORK_FUNCTIONS = (
    "nemo_rl.install",
    "openrlhf.check",
    "openrlhf.placement_group",
    "rlightning.install",
    "rlinf.cluster_config",
    "rlinf.configure",
    "rllib.build_algo",
    "skyrl.install",
    "slime.create_placement_groups",
)


def paths_in_schema(schema, path):
    yield from (f"{path}={choice}" for choice in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from paths_in_schema(inner, f"{path}.{name}")
    if "items" in schema:
        yield from paths_in_schema(schema["items"], f"{path}[]")


def paths_in_data(data, path):
    if isinstance(data, list):
        for item in data:
            yield from paths_in_data(item, f"{path}[]")
    elif isinstance(data, dict) and not path.endswith((".domains", ".lowerBound", ".nodeLabels")):
        for name, inner in data.items():
            yield f"{path}.{name}"
            yield from paths_in_data(inner, f"{path}.{name}")


def with_parameters(name, member):
    yield name
    if inspect.isfunction(member):
        yield from (f"{name}({each})" for each in inspect.signature(member).parameters if each != "self")


def python_names():
    """A class's members count if the reference lists them."""
    documented = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/reference/python.md").read_text()))
    for name in rlplacement.__all__:
        value = getattr(rlplacement, name)
        yield from with_parameters(name, value)
        if inspect.isclass(value):
            fields = (
                [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            for member in documented & {*dir(value), *fields}:
                yield from with_parameters(f"{name}.{member}", getattr(value, member, None))
    for name in FRAMEWORK_FUNCTIONS:
        module, function = name.split(".")
        found = getattr(importlib.import_module(f"rlplacement.frameworks.{module}"), function)
        yield from with_parameters(f"frameworks.{name}", found)


def flags():
    for name, command in command_line.commands.items():
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
            yield from (
                f"{name} {parameter.opts[-1]}={each}" for each in getattr(parameter.type, "choices", ())
            )


def output_fields():
    """Those of `status` and `doctor` need a cluster's answers, and are held by their own tests."""
    plan = "plan", "-f", ROOT / "examples/quickstart/placement.yaml"
    pods = "-f", ROOT / "examples/quickstart/raycluster.yaml"
    yield from paths_in_data(run_json(*plan, *pods, "--nodes", "3x2x4"), "plan")
    yield from paths_in_data(run_json(*plan, "--nodes", "1x1", code=1), "plan")
    elastic = "plan", "-f", ROOT / "examples/elastic/rayjob.yaml"
    for nodes in ("1x3x4", "1x8x4"):
        yield from paths_in_data(run_json(*elastic, "--nodes", nodes), "plan")
    yield from paths_in_data(run_json("topology", "--nodes", "3x2x4"), "topology")


def metrics():
    importlib.import_module("rlplacement.webhook.metrics")
    families = [*REGISTRY.collect(), *CacheCollector(Cache()).collect()]
    return [family.name for family in families if family.name.startswith("rlplacement_")]


def public_names():
    resource = crd.definitions()[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    values = json.loads((ROOT / "charts/rlplacement/values.schema.json").read_text())
    kinds = {
        "field": paths_in_schema(resource, "rlp"),
        "reason": get_args(status.Reason),
        "value": paths_in_schema(values, "chart"),
        "key": [text for name, text in vars(names).items() if name.isupper() and "KUBERAY" not in name],
        "python": python_names(),
        "flag": flags(),
        "output": output_fields(),
        "metric": metrics(),
    }
    return {f"{kind} {name}" for kind, found in kinds.items() for name in found}


def test_no_name_is_taken_back():
    assert sorted(PROMISED - public_names()) == []


def test_new_names_are_listed():
    assert sorted(public_names() - PROMISED) == []


def test_every_metric_is_documented():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    assert sorted(set(re.findall(r"`(rlplacement_\w+?)(?:_total)?[`{]", page))) == sorted(metrics())
