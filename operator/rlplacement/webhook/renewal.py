"""Keeps the keyring in its Secret, and its authorities in the webhook configurations.

Every replica runs this, with no leader: each write is a compare-and-swap, and is retried on a conflict.
It polls, and writes only when something has to change.
"""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from rlplacement.api import names
from rlplacement.runtime.kube import SECRETS, Json, Kind, Kube, KubeError
from rlplacement.webhook import metrics
from rlplacement.webhook.certificates import Keyring, issue, keyring_in, next_keyring, secret_data
from rlplacement.webhook.tls import ServingCertificate

MUTATING = Kind("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
VALIDATING = Kind("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations")

_IDLE_SECONDS = 10
_BUSY_SECONDS = 2

log = logging.getLogger(__name__)


class Renewal:
    def __init__(
        self,
        kube: Kube,
        serving: ServingCertificate,
        *,
        namespace: str,
        service: str,
        secret: str,
        configuration: str,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._kube = kube
        self._serving = serving
        self._host = f"{service}.{namespace}.svc"
        self._secret = SECRETS.path(namespace, secret)
        self._configurations = [kind.path(name=configuration) for kind in (MUTATING, VALIDATING)]
        self._clock = clock
        self._keyring: Keyring | None = None
        # When this replica first saw the current keyring's caBundle in the webhook configurations.
        self._trusted_since: datetime | None = None

    async def run(self) -> None:
        while True:
            idle = False
            try:
                idle = await self.step()
            except KubeError as error:
                # A conflict means that the other replica was first.
                if error.status != 409:
                    metrics.ERRORS.labels("certificate").inc()
                    log.warning("cannot keep the certificate", extra={"error": str(error)})
            await asyncio.sleep(_IDLE_SECONDS if idle else _BUSY_SECONDS)

    async def step(self) -> bool:
        """Returns True if no renewal is under way and both configurations exist."""
        # These are read before the Secret, so that a patch made from an outdated keyring gets a conflict.
        found = {path: await self._kube.get(path) for path in self._configurations}
        configurations = {path: each for path, each in found.items() if each}
        secret = await self._kube.request("GET", self._secret)
        keyring = await self._advance(secret, list(configurations.values()))
        self._serving.use(keyring.serving.certificate, keyring.serving.key)
        for path, configuration in configurations.items():
            await self._publish(path, configuration, keyring)
        self._serving.ready |= self._configurations[0] in configurations
        return keyring.upcoming is None and all(found.values())

    async def _advance(self, secret: Json, configurations: list[Json]) -> Keyring:
        now = self._clock()
        stored = keyring_in(secret.get("data") or {})
        # An emptied Secret gets back what is being served, so that no call fails.
        keyring = stored or self._keyring or Keyring(issue(self._host, now))
        if keyring != self._keyring or any(_stale_webhooks(each, keyring) for each in configurations):
            self._trusted_since = None
        elif self._trusted_since is None:
            self._trusted_since = now
        trusted_for = now - self._trusted_since if self._trusted_since else timedelta()
        annotations = dict(secret["metadata"].get("annotations") or {})
        # If the renew annotation is set during a renewal, it stays until that renewal has ended.
        renew = not keyring.upcoming and annotations.pop(names.RENEW_ANNOTATION, None) is not None
        after = next_keyring(keyring, self._host, now, trusted_for, renew=renew)
        if after != stored:
            metadata = secret["metadata"] | {"annotations": annotations}
            await self._kube.replace(
                self._secret, secret | {"metadata": metadata, "data": secret_data(after)}
            )
            log.info("stored the certificates", extra={"renewing": after.upcoming is not None})
        if after != keyring:
            self._trusted_since = None
        self._keyring = after
        return after

    async def _publish(self, path: str, configuration: Json, keyring: Keyring) -> None:
        patch = [
            {"op": "add", "path": f"/webhooks/{index}/clientConfig/caBundle", "value": keyring.ca_bundle}
            for index in _stale_webhooks(configuration, keyring)
        ]
        if patch:
            version = configuration["metadata"]["resourceVersion"]
            guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
            await self._kube.patch(path, [guard, *patch])
            log.info("published the authorities", extra={"configuration": path})


def _stale_webhooks(configuration: Json, keyring: Keyring) -> list[int]:
    bundles = (each["clientConfig"].get("caBundle") for each in configuration.get("webhooks") or ())
    return [index for index, bundle in enumerate(bundles) if bundle != keyring.ca_bundle]
