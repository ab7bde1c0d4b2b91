"""Each mutated container is run with the real `ray`, and its labels are read from `ray.nodes()`."""

import sys

import pytest

from rlplacement.api import names
from tests.ray.containers import joining_flags, run_containers
from tests.ray_versions import OLDEST_RAY, UNSUPPORTED_RAYS, python_with_ray
from tests.raylab import RayLab
from tests.unit.webhook.forms import forms
from tests.unit.webhook.pods import NODE_LABELS, admitted, bound, ray_pod

FORMS = forms([])
COMMON_FORMS = ("default", "exec")
# Old releases spell it with an underscore.
RAYS_OWN = (names.RAY_NODE_ID, "ray.io/node_id")


def started_labels(python, cases):
    """`cases` maps a node's name to its form and to whether the binding call is made."""
    with RayLab(python) as lab:
        pods = {}
        for index, (name, (form, binds)) in enumerate(cases.items(), 1):
            flags = [*joining_flags(lab, name, index), "--num-cpus=1"]
            pod = admitted(ray_pod(forms(flags)[form], flags=flags))
            pods[name] = bound(pod) if binds else pod
        nodes = run_containers(lab, pods)
    return {
        name: {key: value for key, value in node.get("Labels", {}).items() if key not in RAYS_OWN}
        for name, node in nodes.items()
    }


@pytest.mark.parametrize(
    ("bound_forms", "missed_form"),
    [
        pytest.param(COMMON_FORMS, "exec", id="common"),
        pytest.param(sorted(FORMS.keys() - COMMON_FORMS), "script", id="others"),
    ],
)
@pytest.mark.long
def test_each_form_gets_its_labels_and_starts_even_if_the_binding_call_was_missed(bound_forms, missed_form):
    cases = {name: (name, True) for name in bound_forms} | {"missed": (missed_form, False)}
    expected = {name: NODE_LABELS | FORMS[name].expected for name in bound_forms}
    expected["missed"] = {names.TOPOLOGY_UNKNOWN: "true"} | FORMS[missed_form].expected
    assert started_labels(sys.executable, cases) == expected


@pytest.mark.long
def test_the_oldest_ray_takes_both_ways():
    cases = {name: (name, True) for name in COMMON_FORMS}
    expected = {name: NODE_LABELS | FORMS[name].expected for name in cases}
    assert started_labels(python_with_ray(OLDEST_RAY), cases) == expected


@pytest.mark.long
@pytest.mark.parametrize("version", UNSUPPORTED_RAYS)
def test_every_pod_that_an_old_ray_would_start_in_still_starts(version):
    """The image's tag names a new Ray, and so tells nothing."""
    usable = {
        "2.5.1": ["default"],
        "2.9.3": ["default", "json"],
        "2.44.1": ["default", "json"],
        "2.45.0": ["default", "json", "exec", "generated-and-second"],
    }[version]
    found = started_labels(python_with_ray(version), {name: (name, True) for name in usable})
    has_labels = version != "2.5.1"
    assert found == {name: NODE_LABELS | FORMS[name].expected if has_labels else {} for name in usable}
