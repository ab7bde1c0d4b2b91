"""Finds the operator in a live cluster, and its settings."""

from collections.abc import Iterable
from typing import Any

from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import note
from rlplacement.runtime.settings import Settings

_SELECTOR = "app.kubernetes.io/name=rlplacement"


def find_deployments(kubectl: Kubectl) -> list[dict[str, Any]]:
    return kubectl.items("deployments", "--all-namespaces", f"--selector={_SELECTOR}")


def part_of(deployments: Iterable[dict[str, Any]], component: str) -> dict[str, Any] | None:
    for deployment in deployments:
        if (deployment["metadata"].get("labels") or {}).get("app.kubernetes.io/component") == component:
            return deployment
    return None


def settings_of(deployment: dict[str, Any]) -> Settings:
    """Raises ValueError for a value that makes no sense."""
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env") or ()
    return Settings.from_environment({each["name"]: each.get("value", "") for each in variables})


def installed_settings(kubectl: Kubectl) -> Settings:
    """The defaults where nothing is installed, or the user may not look."""
    try:
        controller = part_of(find_deployments(kubectl), "controller")
        return settings_of(controller) if controller else Settings()
    except (KubectlFailed, ValueError) as error:
        note(f"using the default levels, since the installation's can't be read: {error}")
        return Settings()
