import json

import pytest

from rlplacement.cli.kubectl import Kubectl, KubectlFailed


@pytest.fixture
def answers(monkeypatch):
    """Stands in for kubectl, for the states and faults that the real cluster's tests can't set up.

    A key is a run of words in the command, and the longest match wins. A text is an error.
    """
    table = {}

    def run(self, *arguments, **_):
        matches = [key for key in table if key in " ".join(arguments)]
        if not matches:
            return ""
        answer = table[max(matches, key=len)]
        if isinstance(answer, str):
            raise KubectlFailed(answer)
        return json.dumps({"kind": "List", "items": answer} if isinstance(answer, list) else answer)

    monkeypatch.setattr(Kubectl, "run", run)
    return table
