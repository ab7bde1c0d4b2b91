"""Run by the chart after an uninstall, so that nothing waits for a controller that is gone.

Groups stay in Ray, as jobs may be running in them. A later installation adopts or sweeps them.
"""

import asyncio
import logging
import os

from rlplacement.api import names
from rlplacement.runtime import logs
from rlplacement.runtime.kube import DEPLOYMENTS, PLACEMENTS, PODS, Json, Kind, Kube, KubeError
from rlplacement.runtime.settings import Settings

log = logging.getLogger("rlplacement.controller.uninstall")

# The controller's pods may outlive their Deployment for a moment, and put a finalizer back.
_QUIET_ROUNDS = 3
_ROUND_SECONDS = 2
_MOST_ROUNDS = 60


async def uninstall(kube: Kube, settings: Settings, deployment: str) -> None:
    controller = await kube.get(DEPLOYMENTS.path(settings.pod_namespace, deployment))
    if controller and not controller["metadata"].get("deletionTimestamp"):
        # `helm template | kubectl apply` runs hooks at installation.
        log.info("the controller is installed, so there is nothing to do")
        return
    quiet = 0
    for _ in range(_MOST_ROUNDS):
        found = await _remove_entry(
            kube, settings, PLACEMENTS, {}, ("metadata", "finalizers"), names.FINALIZER
        )
        if settings.steering:
            unscheduled = {"labelSelector": names.KUBERAY_CLUSTER, "fieldSelector": "spec.nodeName="}
            gate = {"name": names.STEERING_GATE}
            found += await _remove_entry(kube, settings, PODS, unscheduled, ("spec", "schedulingGates"), gate)
        quiet = 0 if found else quiet + 1
        if quiet == _QUIET_ROUNDS:
            return
        await asyncio.sleep(_ROUND_SECONDS)
    raise RuntimeError("something keeps putting back the finalizers or gates")


async def _remove_entry(
    kube: Kube, settings: Settings, kind: Kind, params: Json, field: tuple[str, str], entry: object
) -> int:
    """Takes our entry out of a list in each object, and counts the objects that had it."""
    count = 0
    for item in [item for scope in settings.scopes async for item in kube.items(kind.path(scope), params)]:
        namespace, name = item["metadata"]["namespace"], item["metadata"]["name"]
        entries = item[field[0]].get(field[1]) or []
        if entry not in entries or not settings.serves(namespace):
            continue
        count += 1
        path = "/".join(["", *field, str(entries.index(entry))])
        try:
            await kube.patch(
                kind.path(namespace, name),
                [{"op": "test", "path": path, "value": entry}, {"op": "remove", "path": path}],
            )
        except KubeError as error:
            log.warning("will try again: %s", error)
    return count


async def _main() -> None:
    settings = Settings.from_environment()
    logs.configure(settings.log_level)
    async with Kube() as kube:
        await uninstall(kube, settings, os.environ["RLPLACEMENT_CONTROLLER_DEPLOYMENT"])


if __name__ == "__main__":
    asyncio.run(_main())
