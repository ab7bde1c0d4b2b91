"""The last release, taken from the git history, and the helm commands that the docs give for it."""

import re
import shlex
import tempfile
from pathlib import Path

from e2e.cluster.programs import CommandFailed, MissingPrerequisite, cached, call
from tests.paths import ROOT

# The section "Releasing" of docs/development.md says when to change this.
RELEASED_COMMIT = "bbc1d6f3e735c308d6e201acc61ba672b0a4da90"


def released_source(repository=ROOT):
    """Return a folder with the files of the released commit."""
    try:
        commit = call("git", "-C", repository, "rev-parse", "--verify", f"{RELEASED_COMMIT}^{{commit}}")
    except CommandFailed as error:
        raise MissingPrerequisite(
            f"the upgrade test builds the released commit, {RELEASED_COMMIT}, and git cannot find it in "
            f"{repository}: use a full clone, or run `git fetch --unshallow` in a shallow one"
        ) from error

    def extract(folder):
        folder.mkdir()
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch) / "release.tar"
            call("git", "-C", repository, "archive", "--output", archive, commit.strip())
            call("tar", "-xf", archive, "-C", folder)

    return cached("released", commit, extract)


def documented_command(page, start):
    """Return the words of the one command in a page's shell blocks that begins with `start`."""
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
    commands = [line for line in blocks.replace("\\\n", " ").splitlines() if line.startswith(start)]
    if len(commands) != 1:
        raise ValueError(f"{page} must show one `{start}` command, and it shows {len(commands)}")
    return shlex.split(commands[0], comments=True)
