"""`rlplacement doctor`: gathers what the checks need, and prints what they find."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from rich.text import Text

from rlplacement.api import names
from rlplacement.cli.doctor import rbac
from rlplacement.cli.doctor.checks import run_checks
from rlplacement.cli.doctor.findings import ClusterObjects, Finding
from rlplacement.cli.drawing.terminal import print_lines
from rlplacement.cli.installation import find_deployments
from rlplacement.cli.kubectl import PLACEMENTS, Kubectl
from rlplacement.cli.kuberay_operator import find_kuberay
from rlplacement.cli.messages import printable, progress
from rlplacement.cli.output import write_data

_STYLES = {"ok": "green", "unknown": "dim", "warning": "bold yellow", "failed": "bold red"}
# This pod is only sent as a dry run. It is written to pass the restricted Pod Security level and a quota.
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
        findings = run_checks(_read_cluster(kubectl, all_namespaces))
    healthy = all(each.result != "failed" for each in findings.values())
    if output == "text":
        print_lines(list(_lines(findings)))
    else:
        checks = [{"check": check, **each._asdict()} for check, each in findings.items()]
        write_data({"healthy": healthy, "checks": checks}, output)
    return 0 if healthy else 1


def _read_cluster(kubectl: Kubectl, all_namespaces: bool) -> ClusterObjects:
    # This call runs alone, so that the user is asked to log in once, and a missing cluster is one error.
    groups = (kubectl.json("get", "--raw=/apis") or {}).get("groups") or ()
    scope = ["--all-namespaces"] if all_namespaces else []
    trial = json.dumps(_TRIAL_POD)
    with ThreadPoolExecutor() as pool:
        return ClusterObjects(
            namespace=kubectl.current_namespace(),
            api_groups=frozenset(group["name"] for group in groups),
            our_deployments=pool.submit(find_deployments, kubectl),
            kuberay_deployments=pool.submit(find_kuberay, kubectl),
            trial_pod=pool.submit(kubectl.json, "create", "--dry-run=server", "-f", "-", stdin=trial),
            nodes=pool.submit(kubectl.items, "nodes"),
            pods=pool.submit(kubectl.items, "pods", f"--selector={names.KUBERAY_CLUSTER}", *scope),
            ray_clusters=pool.submit(kubectl.items, "rayclusters.ray.io", *scope),
            ray_jobs=pool.submit(kubectl.items, "rayjobs.ray.io", *scope),
            placements=pool.submit(kubectl.items, PLACEMENTS, *scope),
            rbac=pool.submit(kubectl.items, rbac.KINDS, "--all-namespaces"),
            leases=pool.submit(
                kubectl.items, "leases", "--all-namespaces", f"--field-selector=metadata.name={names.LEASE}"
            ),
        )


def _lines(findings: Mapping[str, Finding]) -> Iterator[Text]:
    width = max(map(len, findings))
    for check, (result, detail, remedy) in findings.items():
        yield Text.assemble((f"{result:8}", _STYLES[result]), f"{check:{width}}  {printable(detail)}")
        if remedy:
            yield Text(f"{'':8}{'':{width}}  To mend: {printable(remedy)}")
