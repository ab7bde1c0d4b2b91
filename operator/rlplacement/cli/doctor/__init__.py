"""`rlplacement doctor`: gathers what the checks need, and prints what they find."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from rich.text import Text

from rlplacement.api import names
from rlplacement.cli.doctor.checks import Evidence, Finding, Unseen, findings
from rlplacement.cli.drawing.terminal import print_lines
from rlplacement.cli.installation import find_deployments
from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import printable, progress
from rlplacement.cli.output import write_data

_STYLES = {"ok": "green", "unknown": "dim", "warning": "bold yellow", "failed": "bold red"}
# Only ever sent as a dry run. It passes the restricted Pod Security level and a quota.
_TRIAL_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {
        "generateName": "rlplacement-doctor-worker-",
        "labels": {names.KUBERAY_CLUSTER: "rlplacement-doctor", names.KUBERAY_NODE_TYPE: "worker"},
    },
    "spec": {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "ray",
                "image": "rayproject/ray",
                "command": ["ray", "start", "--block"],
                "resources": {"limits": {"cpu": "100m", "memory": "128Mi"}},
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
    },
}


def run(kubectl: Kubectl, all_namespaces: bool, output: str) -> int:
    with progress("Looking at the cluster"):
        found = findings(_gather(kubectl, all_namespaces))
    healthy = all(each.result != "failed" for each in found)
    if output == "text":
        print_lines(list(_lines(found)))
    else:
        write_data({"healthy": healthy, "checks": [asdict(each) for each in found]}, output)
    return 0 if healthy else 1


def _gather(kubectl: Kubectl, all_namespaces: bool) -> Evidence:
    # First and alone: without a cluster there is nothing to check, and a login should be asked for once.
    kinds = json.loads(kubectl.run("get", "--raw=/apis"))
    scope = ["--all-namespaces"] if all_namespaces else []
    trial = json.dumps(_TRIAL_POD)
    questions: dict[str, Callable[[], Any]] = {
        "deployments": lambda: find_deployments(kubectl),
        "kuberay": lambda: _find_kuberay(kubectl),
        "trial_pod": lambda: kubectl.json("create", "--dry-run=server", "-f", "-", stdin=trial),
        "nodes": lambda: kubectl.items("nodes"),
        "pods": lambda: kubectl.items("pods", f"--selector={names.KUBERAY_CLUSTER}", *scope),
        "clusters": lambda: kubectl.items("rayclusters.ray.io", *scope),
        "placements": lambda: kubectl.items(f"{names.PLURAL}.{names.GROUP}", *scope),
    }
    with ThreadPoolExecutor() as pool:
        answers = dict(zip(questions, pool.map(_answer, questions.values()), strict=True))
    groups = frozenset(group["name"] for group in kinds.get("groups") or ())
    return Evidence(namespace=kubectl.current_namespace(), api_groups=groups, **answers)


def _answer(question: Callable[[], Any]) -> Any:
    try:
        return question()
    except KubectlFailed as error:
        return Unseen(error.message)


def _find_kuberay(kubectl: Kubectl) -> list[dict[str, Any]]:
    # Its Helm chart sets the first label, and its kustomization the second.
    for label in ("app.kubernetes.io/name", "app.kubernetes.io/component"):
        if found := kubectl.items("deployments", "--all-namespaces", f"--selector={label}=kuberay-operator"):
            return found
    return []


def _lines(found: Sequence[Finding]) -> Iterator[Text]:
    width = max(len(each.check) for each in found)
    for each in found:
        result = (f"{each.result:8}", _STYLES[each.result])
        yield Text.assemble(result, f"{each.check:{width}}  {printable(each.detail)}")
        if each.remedy:
            yield Text(f"{'':8}{'':{width}}  To mend: {printable(each.remedy)}")
