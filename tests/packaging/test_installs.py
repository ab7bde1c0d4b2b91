"""The base install, made as a user makes it and run outside the checkout."""

import json
import os
import shutil
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest
import tomllib

from e2e.cluster.programs import call
from rlplacement.version import __version__
from tests.clusters import component, node_list, racks
from tests.command_line import placement, run, write
from tests.packaging import interpreters
from tests.paths import ROOT

UV = Path(sys.executable).with_name("uv")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOWEST_DEPENDENCIES = [each.replace(">=", "==") for each in PROJECT["dependencies"]]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository, so that edits are tested before they are committed."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "snapshot"]):
        call(*git, *step, cwd=copy, env=ENVIRONMENT)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    # By way of the source distribution, which so is tested too.
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "-q", "--python", sys.executable, "--out-dir", folder, repository, env=ENVIRONMENT)
    return next(folder.glob("*.whl"))


@pytest.fixture(
    scope="module",
    params=[("wheel", "oldest"), ("wheel", "newest"), ("git", "oldest"), ("git", "newest")],
    ids="-".join,
)
def installed(request, tmp_path_factory, repository, wheel):
    """Return a function that runs one of the environment's programs, in a folder of its own."""
    source, age = request.param
    home = tmp_path_factory.mktemp(f"{source}-{age}")
    wanted = [wheel] if source == "wheel" else [f"git+{repository.as_uri()}"]
    # One of the four holds the lower bounds in pyproject.toml to their word.
    wanted += LOWEST_DEPENDENCIES if request.param == ("wheel", "oldest") else []
    call(UV, "venv", "-q", "--python", getattr(interpreters, age)(), home / "venv", cwd=home, env=ENVIRONMENT)
    call(UV, "pip", "install", "-q", "--python", home / "venv/bin/python", *wanted, cwd=home, env=ENVIRONMENT)
    return lambda program, *arguments: call(
        home / "venv/bin" / program, *arguments, cwd=home, env=ENVIRONMENT
    )


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    # Partly used racks, where the first plan found does not meet the bounds and the solver has to decide.
    uneven = write(folder / "nodes.json", node_list(racks([8, 3, 5], [6, 6, 1, 7], [4, 8, 2], [7, 5, 3, 3])))
    parts = [
        component("train", workers=24, gpu=1, segments=[{"size": 4, "required": "host"}]),
        component("rollout", replicas=5, workers=6, gpu=1, topology={"required": "rack"}),
    ]
    config = write(
        folder / "rlinf.yaml", {"cluster": {"num_nodes": 1, "component_placement": {"actor": "all"}}}
    )
    script = folder / "run.sh"
    script.write_text('A=(trainer.nnodes=$((1 + 1)))\npython -m verl.trainer.main_ppo "${A[@]}"\n')
    return [
        ("plan", "-f", write(folder / "job.yaml", placement(*parts)), "--nodes", uneven, "-o", "json"),
        ("plan", "-f", ROOT / "examples/quickstart", "--nodes", "3x2x4"),
        ("import", config, "--gpus-per-host", "8"),
        ("import", script),
    ]


@cache
def in_development(command):
    return run(*command).stdout


def test_the_wheel_holds_the_package_and_nothing_else(wheel, repository):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = repository / "operator"
    assert packed == {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    assert wheel.name == f"rlplacement-{__version__}-py3-none-any.whl"


def test_the_commands_are_there(installed):
    assert installed("kubectl-rlplacement", "--version") == f"rlplacement {__version__}\n"
    assert installed("kubectl_complete-rlplacement", "pl").startswith("plan\t")


def test_it_plans_as_the_development_install_does(installed, commands):
    for command in commands:
        assert installed("rlplacement", *command) == in_development(command)


CHECK_MODULES = """
import importlib, importlib.util, json, pathlib, pkgutil, rlplacement
root = pathlib.Path(rlplacement.__file__).parent
for part in ("api", "topology", "planner", "cli", "importer"):
    package = importlib.import_module(f"rlplacement.{part}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
# These import the ray of the driver's image.
for part in ("client", "frameworks", "reservation"):
    for path in (root / part).rglob("*.py"):
        compile(path.read_bytes(), path, "exec")
unwanted = [name for name in ("kopf", "ray", "kubernetes", "aiohttp") if importlib.util.find_spec(name)]
print(json.dumps({"root": str(root), "unwanted": unwanted}))
"""


def test_its_modules_load_without_the_operators_packages_or_ray(installed):
    found = json.loads(installed("python", "-c", CHECK_MODULES))
    assert "site-packages" in found["root"]
    assert found["unwanted"] == []
