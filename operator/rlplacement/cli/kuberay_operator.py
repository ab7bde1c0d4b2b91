"""Finds KubeRay's operator in a live cluster, and the batch scheduler that it gives every pod to."""

import re
from typing import Any

from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import note
from rlplacement.topology.batch_schedulers import SCHEDULERS

# The second flag is KubeRay's older way to choose Volcano.
_FLAG = re.compile(r"(?<!\S)--?(?:batch-scheduler[= ](\S+)|enable-batch-scheduler(?:=true)?(?!\S))")


def find_kuberay(kubectl: Kubectl) -> list[dict[str, Any]]:
    # Its Helm chart sets the first label, and its kustomization the second.
    for label in ("app.kubernetes.io/name", "app.kubernetes.io/component"):
        if found := kubectl.items("deployments", "--all-namespaces", f"--selector={label}=kuberay-operator"):
            return found
    return []


def batch_scheduler_of_kuberay(kubectl: Kubectl) -> str | None:
    """KAI or Volcano, with the flag that shows it."""
    try:
        deployments = find_kuberay(kubectl)
    except KubectlFailed as error:
        note(f"KubeRay is taken to have no batch scheduler, since its flags can't be read: {error}")
        return None
    for deployment in deployments[:1]:
        container = deployment["spec"]["template"]["spec"]["containers"][0]
        flag = _FLAG.search(" ".join([*(container.get("command") or ()), *(container.get("args") or ())]))
        if flag and (scheduler := SCHEDULERS.get(flag[1] or "volcano")):
            return f"{scheduler} (KubeRay's {flag[0]})"
    return None
