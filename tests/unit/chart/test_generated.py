import re

import pytest
import yaml

from rlplacement.api import crd
from rlplacement.version import __version__
from tools import generate, values


def test_generated_files_match_their_sources():
    stale = [
        path.name for path, text in generate.files().items() if not path.exists() or path.read_text() != text
    ]
    assert not stale, "run `make generate`"


def test_the_chart_carries_the_crds_unchanged_and_keeps_them(render):
    objects = render()
    for definition in crd.definitions():
        shipped = objects["CustomResourceDefinition", definition["metadata"]["name"], None]
        assert shipped["spec"] == definition["spec"]
        assert shipped["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert "CustomResourceDefinition" not in {kind for kind, *_ in render({"crds": {"install": False}})}


def test_one_version_serves_package_chart_and_image(helm, render, tmp_path):
    helm("package", generate.CHART, "-d", tmp_path)
    package = tmp_path / f"rlplacement-{__version__}.tgz"
    assert yaml.safe_load(helm("show", "chart", package))["appVersion"] == __version__
    images = re.findall(r"'image': '(.*?)'", str(render(chart=package)))
    assert images == [f"localhost/rlplacement:{__version__}"] * 3


def test_the_chart_passes_lint(helm):
    assert "0 chart(s) failed" in helm("lint", "--strict", generate.CHART)


def test_comments_become_schema_and_reference():
    found = values.read("a:\n  # How many.\n  # @schema {minimum: 1}\n  count: 2\n# Free form.\nb: {x: 1}\n")
    properties = values.schema(found)["properties"]
    assert properties["a"]["properties"] == {
        "count": {"description": "How many.", "type": "integer", "minimum": 1}
    }
    assert properties["b"] == {"description": "Free form.", "type": "object"}
    assert "| `a.count` | `2` | How many. |" in values.reference(found)


def test_a_value_needs_a_comment():
    with pytest.raises(ValueError, match=r"a\.count needs a comment"):
        values.read("a:\n  count: 2\n")
