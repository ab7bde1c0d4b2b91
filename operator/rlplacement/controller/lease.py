"""Leader election by Lease.

The elector in the `kubernetes` package has no request timeouts, ends at the first connection error and
never hands the Lease on. Two leaders at once waste work but do no harm: plans are stored by
compare-and-swap, and our script in Ray refuses an order with a lower sequence number than the last.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from rlplacement.api import names
from rlplacement.controller import metrics
from rlplacement.runtime.kube import LEASES, Json, Kube, KubeError
from rlplacement.version import __version__

log = logging.getLogger(__name__)

_DURATION_SECONDS = 15
_RENEW_WITHIN_SECONDS = 10
_RETRY_SECONDS = 2


class Election:
    def __init__(self, kube: Kube, namespace: str, identity: str) -> None:
        self._kube, self._namespace, self._identity = kube, namespace, identity
        self._path = LEASES.path(namespace, names.LEASE)
        # Expiry is measured on our own clock, from when we last saw the Lease change.
        self._seen_version, self._seen_at = "", 0.0

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` whenever we hold the Lease, and cancels it when we no longer do."""
        while True:
            while not await self._acquire_or_renew():
                await asyncio.sleep(_RETRY_SECONDS)
            log.info("leading")
            metrics.LEADER.set(1)
            try:
                async with asyncio.TaskGroup() as tasks:
                    leading = tasks.create_task(lead())
                    await self._renew_until_lost()
                    leading.cancel()
            finally:
                metrics.LEADER.set(0)
            log.warning("lost the Lease; standing by")

    async def resign(self) -> None:
        """Lets the standby take over now, and not when the Lease expires."""
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(3):
                lease = await self._kube.get(self._path)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(
                        self._path, {**lease, "spec": {**lease["spec"], "holderIdentity": ""}}
                    )

    async def _renew_until_lost(self) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(_RENEW_WITHIN_SECONDS):
                    await asyncio.sleep(_RETRY_SECONDS)
                    while not await self._acquire_or_renew():
                        await asyncio.sleep(_RETRY_SECONDS / 2)

    async def _acquire_or_renew(self) -> bool:
        try:
            lease = await self._kube.get(self._path)
            if lease is None:
                new = {"metadata": {"name": names.LEASE}}
                await self._kube.create(LEASES.path(self._namespace), self._held_by_us(new))
            elif self._is_ours_to_take(lease):
                await self._kube.replace(self._path, self._held_by_us(lease))
            else:
                return False
        except KubeError as error:
            log.warning("could not acquire the Lease: %s", error)
            return False
        return True

    def _is_ours_to_take(self, lease: Json) -> bool:
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = lease["metadata"]["resourceVersion"], time.monotonic()
        holder = (lease.get("spec") or {}).get("holderIdentity")
        return not holder or holder == self._identity or time.monotonic() - self._seen_at > _DURATION_SECONDS

    def _held_by_us(self, lease: Json) -> Json:
        old, metadata = lease.get("spec") or {}, lease["metadata"]
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            **old,
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": now,
        }
        if old.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": old.get("leaseTransitions", -1) + 1}
        # The holder is named too, so that `doctor` does not take this for the version of a later one.
        version = {names.LEADER_VERSION_ANNOTATION: f"{self._identity}={__version__}"}
        annotations = (metadata.get("annotations") or {}) | version
        return {**lease, "metadata": metadata | {"annotations": annotations}, "spec": spec}
