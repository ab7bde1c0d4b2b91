"""Runs each `rlplacement plan` that the README and the docs show.

A command must find a plan, unless its line ends with `# exit N`. The files that stand for the reader's own
are supplied, and so are nodes for a command that would read the live cluster.
"""

import re
import shlex
import shutil

import pytest

from rlplacement.topology.levels import DEFAULT_LEVELS
from tests.clusters import grid, node_list
from tests.command_line import run, write
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
COMMAND = re.compile(r"^ *(?:\$ )?(?:\.venv/bin/|kubectl )?rlplacement (plan .*)$", re.MULTILINE)


def commands_of(page):
    blocks = re.findall(
        r"^ *```(?:sh|bash|shell|console)?\n(.*?)^ *```|^ *```\w+\n.*?^ *```", page.read_text(), re.M | re.S
    )
    return COMMAND.findall("".join(blocks).replace("\\\n", " "))


def sample_of(page, command):
    """The block after a command, which is what it prints."""
    found = re.search(rf"{re.escape(command)}\n```\s+```text\n(.*?)```", (ROOT / page).read_text(), re.S)
    return found and found[1]


SHOWN = [(str(page.relative_to(ROOT)), command) for page in PAGES for command in commands_of(page)]


def test_commands_are_found():
    assert "docs/tasks/try-a-plan.md" in dict(SHOWN)


def test_samples_are_found():
    assert [page for page, command in SHOWN if sample_of(page, command)].count(
        "docs/tasks/try-a-plan.md"
    ) == 2


@pytest.mark.parametrize("page", ["README.md", "docs/tasks/first-job.md"])
def test_the_one_line_writes_a_job_that_fits(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("NNODES", raising=False)
    (command,) = re.findall(
        r"^rlplacement (import .*) \| kubectl apply -f -$", (ROOT / page).read_text(), re.M
    )
    job = run(*shlex.split(command), "--nodes", "3x2x4", "--operator-image", "operator:1").stdout
    assert "run-grpo: 16 workers on 8 GPUs" in run("plan", "-f", "-", "--nodes", "3x2x4", stdin=job).stdout


@pytest.mark.parametrize(("page", "command"), SHOWN)
def test_a_documented_command_works(page, command, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("placement.yaml", "raycluster.yaml"):
        shutil.copy(ROOT / "examples/quickstart" / name, tmp_path)
    nodes = node_list(grid(racks=8, hosts=18))
    for node in nodes["items"]:
        labels = node["metadata"]["labels"]
        labels |= dict.fromkeys(
            re.findall(r"--level \w+=(\S+)", command), labels[DEFAULT_LEVELS[-1].node_labels[0]]
        )
    write(tmp_path / "nodes.json", nodes)
    monkeypatch.chdir(tmp_path)

    words = shlex.split(re.split(r" [>|] ", command)[0], comments=True)
    exit_code = re.search(r"# exit (\d)", command)
    result = run(
        *words,
        *([] if "--nodes" in words else ["--nodes", "nodes.json"]),
        code=int(exit_code[1]) if exit_code else 0,
    )
    assert result.output
    if sample := sample_of(page, command):
        assert result.stdout.split() == sample.split()  # Pages wrap long lines.
