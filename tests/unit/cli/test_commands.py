import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rlplacement.cli import complete_for_kubectl
from rlplacement.cli.commands import rlplacement
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.version import __version__
from tests.command_line import RACK_KEY, kube_list, kube_node, run, run_json, write
from tests.paths import ROOT


def test_version():
    assert run("--version").stdout == f"rlplacement {__version__}\n"


def test_help_loads_nothing_heavy():
    script = (
        "import sys, rlplacement.cli; print(*{'pydantic', 'rich', 'yaml', 'ray', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.parametrize("command", ["status", "history"])
def test_a_command_that_only_reads_does_not_load_the_planner(command):
    script = f"import sys, rlplacement.cli.{command}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rlplacement.planner", "numpy"} & set(loaded)


@pytest.mark.parametrize("command", [["doctor"], ["status", "job"]])
def test_an_answer_that_is_not_json_is_named(command, tmp_path):
    kubectl = tmp_path / "kubectl"
    kubectl.write_text("#!/bin/sh\necho '<html>Log in</html>'\n")
    kubectl.chmod(0o755)
    assert "did not print JSON" in run(*command, code=2, env={"PATH": str(tmp_path)}).stderr


def test_every_flag_is_in_the_reference():
    page = (ROOT / "docs/reference/cli.md").read_text()
    for name, command in rlplacement.commands.items():
        assert f"rlplacement {name}" in page
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [flag for flag in flags if flag not in page] == []


def test_cluster_flags_reach_kubectl_from_either_side_and_its_error_comes_back(tmp_path):
    kubectl = tmp_path / "kubectl"
    kubectl.write_text('#!/bin/sh\necho retrying >&2\necho "error: saw $*" >&2\nexit 1\n')
    kubectl.chmod(0o755)
    error = run(
        "--context", "far; away", "status", "job", "-n", "team", code=2, env={"PATH": str(tmp_path)}
    ).stderr
    assert "saw get rlplacements.rlplacement.io job" in error
    assert "--namespace=team --context=far; away" in error
    assert "retrying" not in error


def test_completion_in_bash():
    scripts = Path(sys.executable).parent
    script = run("completion", "bash").stdout
    script += "\nCOMP_WORDS=(rlplacement plan -o ma); COMP_CWORD=3"
    script += "\n_rlplacement_completion rlplacement; echo $COMPREPLY"
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    assert (
        subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
        == "manual\n"
    )


@pytest.mark.parametrize(
    ("words", "lines"), [("st", ["status", ":4"]), ("plan -o s", ["svg", ":4"]), ("plan -f ''", [":0"])]
)
def test_completion_for_kubectl(monkeypatch, capsys, words, lines):
    monkeypatch.setattr(sys, "argv", ["kubectl_complete-rlplacement", *shlex.split(words)])
    complete_for_kubectl()
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == lines


def test_topology_names_each_label_and_the_nodes_that_lack_one(tmp_path):
    nodes = [
        kube_node("a", "r0"),
        kube_node("b", "r0", gpus=8),
        kube_node("c", None, labels={"nvidia.com/gpu.clique": "x.1"}),
        kube_node("d", None, labels={RACK_KEY: "", "example.com/leaf-switch": "s1"}),
    ]
    command = "topology", "--nodes", write(tmp_path / "nodes.yaml", kube_list(*nodes))
    assert run_json(*command)["levels"][2] == {
        "name": "rack",
        "nodeLabels": {RACK_KEY: 2, "nvidia.com/gpu.clique": 1},
        "domains": [{"id": "r0", "nodes": 2, "gpus": 12}, {"id": "x.1", "nodes": 1, "gpus": 4}],
        "unlabelledNodes": ["d"],
    }
    text = " ".join(run(*command).stdout.split())
    assert f"rack 2 1 to 2 4 to 12 1 {RACK_KEY} (2), nvidia.com/gpu.clique (1)" in text
    assert "No rack label: d" in text
    assert "(try --level NAME=KEY): example.com/leaf-switch" in text
    assert "x.1 1 4" in " ".join(run(*command, "-o", "wide").stdout.split())


def test_every_default_label_is_documented():
    page = (ROOT / "docs/tasks/cloud-labels.md").read_text()
    assert [key for level in DEFAULT_LEVELS for key in level.node_labels if f"`{key}`" not in page] == []
