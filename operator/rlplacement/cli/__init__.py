"""The `rlplacement` command, also installed as `kubectl-rlplacement`."""

from rlplacement.cli.commands import complete_for_kubectl, main

__all__ = ["complete_for_kubectl", "main"]
