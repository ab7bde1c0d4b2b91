"""Finds the operator in a live cluster, and its settings."""

from collections.abc import Iterable
from typing import Any

from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import note
from rlplacement.runtime.settings import Settings

_SELECTOR = "app.kubernetes.io/name=rlplacement"


def find_deployments(kubectl: Kubectl) -> list[dict[str, Any]]:
    return kubectl.items("deployments", "--all-namespaces", f"--selector={_SELECTOR}")


def deployment_of(deployments: Iterable[dict[str, Any]], component: str) -> dict[str, Any] | None:
    for deployment in deployments:
        if (deployment["metadata"].get("labels") or {}).get("app.kubernetes.io/component") == component:
            return deployment
    return None


def controller_settings(deployments: Iterable[dict[str, Any]]) -> Settings:
    """Returns the defaults if no controller is installed. Raises ValueError for an invalid setting."""
    controller = deployment_of(deployments, "controller")
    variables = controller["spec"]["template"]["spec"]["containers"][0].get("env") if controller else None
    return Settings.from_environment({each["name"]: each.get("value", "") for each in variables or ()})


def installed_settings(kubectl: Kubectl) -> Settings:
    """Falls back to the defaults, with a note, if the user may not read the Deployments."""
    try:
        return controller_settings(find_deployments(kubectl))
    except (KubectlFailed, ValueError) as error:
        note(f"using the default levels, since the installation's can't be read: {error}")
        return Settings()
