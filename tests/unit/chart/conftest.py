import json

import pytest
import yaml

from e2e.cluster import programs
from tools.generate import CHART


@pytest.fixture(scope="session")
def helm():
    path = programs.client("helm")
    return lambda *arguments, **options: programs.call(path, *arguments, **options)


@pytest.fixture(scope="session")
def render(helm):
    """Return the chart's objects for some values, keyed by (kind, name, namespace)."""

    def objects(values=None, *, release="rlplacement", chart=CHART):
        text = helm("template", release, chart, "-n", "ops", "-f", "-", input=json.dumps(values or {}))
        found = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
        keyed = {
            (each["kind"], each["metadata"]["name"], each["metadata"].get("namespace")): each
            for each in found
        }
        assert len(keyed) == len(found), "two objects share a name"
        return keyed

    return objects
