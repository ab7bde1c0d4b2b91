import json

import pytest

from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from tests.command_line import kube_list, write
from tests.unit.cli.small_cluster import NODES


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


@pytest.fixture
def files(tmp_path):
    """Writes the documents and the nodes, and returns the command that plans them."""

    def files(*documents, nodes=NODES):
        job = write(tmp_path / "job.yaml", *documents)
        return [
            "plan",
            "-f",
            job,
            *(["--nodes", write(tmp_path / "nodes.json", kube_list(*nodes))] if nodes else []),
        ]

    return files
