"""Fills the cache through kopf's watches, and checks it against a list from time to time.

kopf does not report what was deleted while a watch was down, nor when its first listing is over, nor
that a watch has stalled. Comparing the cache with a list of names and versions shows all three.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import kopf

from rlplacement.controller import objects
from rlplacement.controller.cache import Cache, Store
from rlplacement.runtime import kube as api
from rlplacement.runtime.kube import Json, Kind, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.topology.kuberay import RAY_PODS
from rlplacement.topology.objects import Object

log = logging.getLogger(__name__)

_RELIST_SECONDS = 60
_CHECK_SECONDS = 5
# The watches count as stalled once relists have kept finding events missing for this long.
_STALLED_SECONDS = 150
# Before that, kopf is restarted once, because a bad answer as it starts leaves it watching nothing.
_RESTART_SECONDS = 30

# Namespace, name, UID and resource version.
_ListedVersion = tuple[str, str, str, int]


@dataclass
class _Watch:
    kind: Kind
    store: Store[Any]
    read: Callable[[Json], Object]
    params: Mapping[str, str] = field(default_factory=dict)
    # What the last relist saw and the cache did not have yet.
    missing_last_time: list[_ListedVersion] | None = None
    # The UIDs of objects that we failed to read. Waiting for them would let one object stop the controller.
    unreadable: set[str] = field(default_factory=set)

    def lacks(self, listed: _ListedVersion) -> bool:
        namespace, name, uid, version = listed
        cached = self.store.get(namespace, name)
        return uid not in self.unreadable and (
            cached is None or cached.uid != uid or cached.version < version
        )


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object twice at every event, for a comparison that only change handlers use."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


class Watches:
    def __init__(self, cache: Cache, kube: Kube, settings: Settings) -> None:
        self._kube, self._settings = kube, settings
        self._watches = (
            _Watch(
                api.NODES,
                cache.nodes,
                partial(
                    objects.read_node, patterns=settings.risk_signals, gpu_resources=settings.gpu_resources
                ),
            ),
            _Watch(api.PODS, cache.pods, objects.read_pod, {"labelSelector": RAY_PODS}),
            _Watch(
                api.RAY_CLUSTERS,
                cache.clusters,
                partial(objects.read_cluster, gpu_resources=settings.gpu_resources),
            ),
            _Watch(api.RAY_JOBS, cache.jobs, objects.read_job),
            _Watch(
                api.PLACEMENTS, cache.placements, partial(objects.read_placement, levels=settings.level_names)
            ),
            _Watch(api.PLANS, cache.plans, objects.read_rlplan),
        )
        self.synced = asyncio.Event()
        self.stalled = False
        self.awaiting_kuberay = False
        self._overdue_since: float | None = None
        self._stop_kopf: Callable[[], object] | None = None
        self._has_stopped_kopf = False

    async def run(self) -> None:
        await self._wait_for_kinds()
        stop, restarted = threading.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        # kopf takes over the signals of the main thread, and cancels all of its loop's tasks when it ends.
        threading.Thread(target=self._keep_kopf_running, args=(loop, stop, restarted), daemon=True).start()
        try:
            while True:
                await self.relist()
                await self._sleep_until_relist(restarted)
        finally:
            stop.set()

    async def _sleep_until_relist(self, restarted: asyncio.Event) -> None:
        """Sleeps until the next relist, or until a watch looks stalled."""
        for _ in range(_RELIST_SECONDS // _CHECK_SECONDS):
            await asyncio.sleep(_CHECK_SECONDS if self.synced.is_set() else 0.5)
            lacking = any(
                watch.lacks(each) for watch in self._watches for each in watch.missing_last_time or ()
            )
            if lacking or restarted.is_set() or self._overdue_since or not self.synced.is_set():
                break
        restarted.clear()

    async def _wait_for_kinds(self) -> None:
        """kopf looks for the kinds only once, and KubeRay may be installed after us."""
        for watch in self._watches:
            while True:
                try:
                    await self._kube.request("GET", self._paths(watch)[0], params={"limit": "1"})
                    break
                except KubeError as error:
                    self.awaiting_kuberay = error.status == 404
                    log.warning("waiting until %s can be listed: %s", watch.kind.plural, error)
                    await asyncio.sleep(5)
        self.awaiting_kuberay = False

    async def relist(self) -> None:
        try:
            overdue = [watch.kind.plural for watch in self._watches if await self._misses_events(watch)]
        except KubeError as error:
            log.warning("the cache could not be checked: %s", error)
            return
        if not overdue:
            self._overdue_since, self.stalled, self._has_stopped_kopf = None, False, False
            self.synced.set()
            return
        self._overdue_since = self._overdue_since or time.monotonic()
        waited = time.monotonic() - self._overdue_since
        self.stalled = waited >= _STALLED_SECONDS
        if waited >= _RESTART_SECONDS and self._stop_kopf and not self._has_stopped_kopf:
            log.warning("events are overdue, so the watches start again", extra={"kinds": overdue})
            self._has_stopped_kopf = True
            # Its loop is closed if it has just ended by itself.
            with contextlib.suppress(RuntimeError):
                self._stop_kopf()

    async def _misses_events(self, watch: _Watch) -> bool:
        """Drops what no longer exists, and says whether the cache still lacks what the last relist saw."""
        before = list(watch.store)
        listed: list[_ListedVersion] = []
        for path in self._paths(watch):
            async for item in self._kube.items(path, watch.params, metadata_only=True):
                metadata = item["metadata"]
                if self._in_scope(metadata):
                    version = int(metadata["resourceVersion"])
                    listed.append((metadata.get("namespace", ""), metadata["name"], metadata["uid"], version))
        existing = {uid for _, _, uid, _ in listed}
        watch.unreadable &= existing
        for cached in before:
            if cached.uid not in existing:
                watch.store.drop(cached)
        missing_last_time = listed if watch.missing_last_time is None else watch.missing_last_time
        overdue = any(each[2] in existing and watch.lacks(each) for each in missing_last_time)
        watch.missing_last_time = [each for each in listed if watch.lacks(each)]
        return overdue

    def _paths(self, watch: _Watch) -> list[str]:
        return [
            watch.kind.path(scope) for scope in ([None] if watch.kind == api.NODES else self._settings.scopes)
        ]

    def _in_scope(self, metadata: Json) -> bool:
        return "namespace" not in metadata or self._settings.serves(metadata["namespace"])

    def _keep_kopf_running(
        self, loop: asyncio.AbstractEventLoop, stop: threading.Event, restarted: asyncio.Event
    ) -> None:
        while not stop.is_set():
            try:
                asyncio.run(self._run_kopf(loop))
            except Exception as error:
                log.warning("the watches ended and will start again: %r", error)
            if not stop.wait(2):
                loop.call_soon_threadsafe(restarted.set)

    async def _run_kopf(self, loop: asyncio.AbstractEventLoop) -> None:
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.persistence.diffbase_storage = _NoDiffBase()
        settings.watching.server_timeout = 300
        settings.watching.client_timeout = 330
        settings.watching.connect_timeout = 10
        settings.watching.reconnect_backoff = 1
        # kopf reads a page whatever its size, and a tenant can make each object 1.5 MiB.
        settings.watching.chunk_size = 20
        settings.networking.request_timeout = 60
        settings.networking.error_backoffs = (1, 2, 3)
        # kopf keeps a task and a whole body for each object that has had an event lately.
        settings.queueing.idle_timeout = 0.1
        kopf.on.login(registry=registry)(_login)
        for watch in self._watches:
            group, _, version = watch.kind.api_version.rpartition("/")
            resource = (group, version, watch.kind.plural)
            if watch.params:
                settings.watching.label_selectors[resource] = watch.params["labelSelector"]
            kopf.on.event(*resource, id=watch.kind.plural, registry=registry)(self._handler(watch, loop))
        only = self._settings.namespaces
        stop = asyncio.Event()
        self._stop_kopf = partial(asyncio.get_running_loop().call_soon_threadsafe, stop.set)
        await kopf.operator(
            stop_flag=stop,
            registry=registry,
            settings=settings,
            clusterwide=not only,
            namespaces=only,
            standalone=True,
            # Left to itself, kopf looks up the user's name, and the image's user has none.
            identity=cast(Any, self._settings.pod_name),
        )

    def _handler(self, watch: _Watch, loop: asyncio.AbstractEventLoop) -> Callable[..., Any]:
        async def on_event(event: Json, **_: Any) -> None:
            if not self._in_scope(metadata := event["object"]["metadata"]):
                return
            change = watch.store.drop if event["type"] == "DELETED" else watch.store.put
            try:
                loop.call_soon_threadsafe(change, watch.read(event["object"]))
            except Exception:
                log.exception(
                    "an object cannot be read", extra={"kind": watch.kind.plural, "uid": metadata["uid"]}
                )
                loop.call_soon_threadsafe(lambda: watch.unreadable.add(metadata["uid"]))

        return on_event


def _login(**_: Any) -> kopf.ConnectionInfo:
    credentials = api.load_credentials()
    scheme, _space, token = (api.authorization(credentials) or "").partition(" ")
    return kopf.ConnectionInfo(
        server=credentials.host,
        ca_path=credentials.ssl_ca_cert,
        certificate_path=credentials.cert_file,
        private_key_path=credentials.key_file,
        scheme=scheme.capitalize() or None,
        token=token or None,
    )
