"""What the upgrade test takes from the git history and from the docs."""

import pytest

from e2e.cluster.programs import MissingPrerequisite, call
from e2e.upgrade.release import documented_command, released_source
from tests.paths import ROOT


def test_a_clone_without_the_released_commit_is_told_to_fetch_it(tmp_path):
    call("git", "init", "-q", tmp_path)
    with pytest.raises(MissingPrerequisite, match="git fetch --unshallow"):
        released_source(tmp_path)


@pytest.mark.parametrize(("page", "verb"), [("install.md", "install"), ("upgrade.md", "upgrade")])
def test_the_docs_show_the_commands_that_the_upgrade_test_runs(page, verb):
    command = documented_command(ROOT / "docs/tasks" / page, f"helm {verb}")
    assert command[:4] == ["helm", verb, "rlplacement", "charts/rlplacement"]
    assert "--wait" in command
