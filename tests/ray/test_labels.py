"""Each mutated container is run with the real `ray`, and its labels are read from `ray.nodes()`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlplacement.api import names
from tests.isolated import ADDRESSES
from tests.ray_versions import OLDEST_RAY, python_with_ray
from tests.raylab import FRUGAL, OBJECT_STORE_BYTES, RayLab
from tests.unit.webhook.forms import forms
from tests.unit.webhook.pods import NODE_LABELS, admitted, bound, process_of, ray_pod
from tests.waiting import wait_until

FORMS = forms([])
READ_NODES = """
    import json, ray
    ray.init()
    print(json.dumps({node["NodeName"]: node["Labels"] for node in ray.nodes()}))
"""


def started_labels(python, cases):
    """`cases` maps a node's name to its form and to whether the binding call is made."""
    with RayLab(python) as lab, contextlib.ExitStack() as stack:
        path = f"{Path(python).parent}:{os.environ['PATH']}"
        (lab.directory / ".bash_profile").write_text(f"PATH={path}")
        for index, (name, (form, binds)) in enumerate(cases.items(), 1):
            flags = [
                f"--address={lab.address}",
                f"--node-name={name}",
                f"--node-ip-address={ADDRESSES[index]}",
                f"--object-store-memory={OBJECT_STORE_BYTES}",
                f"--dashboard-agent-listen-port={7000 + index}",
                "--num-cpus=1",
            ]
            pod = admitted(ray_pod(forms(flags)[form], flags=flags))
            argv, env = process_of(bound(pod) if binds else pod)
            env |= FRUGAL | {"PATH": path, "HOME": str(lab.directory), "TMPDIR": str(lab.directory)}
            container = subprocess.Popen(argv, env=env, start_new_session=True)
            stack.callback(end_group, container.pid)
            assert container.wait(timeout=300) == 0, name
        return wait_until(lambda: all_of(cases, lab.run(READ_NODES)), "every node to be listed")


def end_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def all_of(wanted, nodes):
    if wanted.keys() <= nodes.keys():
        return {name: {k: v for k, v in nodes[name].items() if k != names.RAY_NODE_ID} for name in wanted}
    return None


@pytest.fixture(scope="module")
def labels():
    cases = {name: (name, True) for name in FORMS}
    missed = {"missed-flag": ("prefix", False), "missed-override": ("script", False)}
    return started_labels(sys.executable, cases | missed)


@pytest.mark.parametrize("name", FORMS)
def test_each_form(labels, name):
    assert labels[name] == NODE_LABELS | FORMS[name].expected


@pytest.mark.parametrize(("name", "form"), [("missed-flag", "prefix"), ("missed-override", "script")])
def test_ray_starts_when_the_binding_call_was_missed(labels, name, form):
    assert labels[name] == {names.TOPOLOGY_UNKNOWN: "true"} | FORMS[form].expected


@pytest.mark.long
def test_the_oldest_ray_takes_both_ways():
    cases = {name: (name, True) for name in ("json", "script")}
    expected = {name: NODE_LABELS | FORMS[name].expected for name in cases}
    assert started_labels(python_with_ray(OLDEST_RAY), cases) == expected
