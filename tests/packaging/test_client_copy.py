"""The client as a job's pod gets it: copied from the operator's image into one that has only Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

from e2e.cluster.programs import call
from rlplacement.client_copy import register
from tests.packaging import interpreters
from tests.paths import ROOT
from tests.ray_versions import OLDEST_RAY

UV = Path(sys.executable).with_name("uv")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOWEST = [
    each.replace(">=", "==") for each in PROJECT["dependencies"] if each.split(">")[0] in register.OLDEST
]
IN_A_JOB = """
import importlib, importlib.metadata, json, pathlib, pydantic, rlplacement
root = pathlib.Path(rlplacement.__file__).parent
patterns = ("client/*", "launcher/*", "frameworks/adapters/*", "frameworks/verl*", "frameworks/s*")
for pattern in (*patterns, "frameworks/nemo*", "cli/commands", "client_copy/submit"):
    # Only `reserve` plans, on a Ray that has no operator.
    for path in {*root.glob(f"{pattern}.py")} - {root / "client/plain_ray.py"}:
        importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
plugins = {each.name: each.value for each in importlib.metadata.entry_points(group="verl.plugins")}
print(json.dumps([rlplacement.__file__, pydantic.__file__, plugins]))
"""


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    call(sys.executable, "-m", "rlplacement.client_copy", folder)
    return folder


def image(folder, python, *packages):
    """Returns a function that runs a command as the Ray container of such an image would."""
    call(UV, "venv", "-q", "--python", python, folder, cwd=folder.parent)
    call(UV, "pip", "install", "-q", "--python", folder / "bin/python", *packages, cwd=folder)
    environment = {"PATH": f"{folder}/bin:{os.defpath}", "PYTHONPATH": "/the/images/own"}

    def start(copied, command, *arguments):
        words = ["bash", "-c", f". {copied}/activate.sh && true; {command}", "bash", *arguments]
        return subprocess.run(words, env=environment, cwd=folder, capture_output=True, text=True, check=False)

    return start


@pytest.mark.parametrize(
    ("age", "packages"), [("oldest", [f"ray[default]=={OLDEST_RAY}", *LOWEST]), ("newest", ["ray[default]"])]
)
def test_it_runs_on_the_images_own_python_and_packages(copied, tmp_path, age, packages):
    start = image(tmp_path / "image", getattr(interpreters, age)(), *packages)
    assert start(copied, "echo $PYTHONPATH").stdout == f"/the/images/own:{copied}\n"
    done = start(copied, 'PYTHONPATH=/a/scripts/own python3 -c "$1"', IN_A_JOB)
    assert done.returncode == 0, done.stderr
    client, pydantic, plugins = json.loads(done.stdout)
    assert Path(client).is_relative_to(copied)
    assert Path(pydantic).is_relative_to(tmp_path / "image")
    assert plugins == PROJECT["entry-points"]["verl.plugins"]
    (written,) = tmp_path.glob("image/lib/*/site-packages/rlplacement-client.pth")
    hooks = {line for path in ROOT.glob("operator/*.pth") for line in path.read_text().splitlines()}
    assert {line for line in hooks if line.startswith("import")} <= set(written.read_text().splitlines())


def test_an_image_that_is_too_old_stops_with_the_cause(copied, tmp_path):
    done = image(tmp_path / "image", sys.executable, "click", "pydantic<2")(copied, "echo Ray starts")
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs pydantic 2.7 or later, and this image's python3 has 1.10" in done.stderr
