"""The GitHub workflows, as far as they can be checked without GitHub."""

from e2e.cluster import programs
from tests.paths import ROOT


def test_actionlint_and_shellcheck_find_nothing():
    actionlint = programs.actionlint()
    shellcheck = f"-shellcheck={actionlint.with_name('shellcheck')}"
    assert programs.call(actionlint, shellcheck, *(ROOT / ".github/workflows").iterdir(), cwd=ROOT) == ""
