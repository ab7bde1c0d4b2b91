"""Calls to the Kubernetes API, as plain JSON.

The `kubernetes` package finds the credentials. Its typed models are not used: they cost too much time
and memory for lists of thousands of objects.
"""

import json
import math
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
import kubernetes.client
import kubernetes.config
from aiohttp.http import HttpProcessingError

from rlplacement.api import names

Json = dict[str, Any]

_REQUEST_SECONDS = 20
_WATCH_SECONDS = 300
_PAGE = 250
# The API server stores no object over 1.5 MiB, which fits in this even if every character is escaped.
MAX_ANSWER_MIB = 16
_MIB = 2**20
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
_METADATA_ONLY_LIST = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
_NO_USABLE_ANSWER = (aiohttp.ClientError, TimeoutError, ValueError)


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "/api/v1" if self.api_version == "v1" else f"/apis/{self.api_version}"
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{root}{scope}/{self.plural}" + (f"/{quote(name, safe='')}" if name else "")


NODES = Kind("v1", "nodes")
PODS = Kind("v1", "pods")
SECRETS = Kind("v1", "secrets")
EVENTS = Kind("v1", "events")
DEPLOYMENTS = Kind("apps/v1", "deployments")
LEASES = Kind("coordination.k8s.io/v1", "leases")
RAY_CLUSTERS = Kind("ray.io/v1", "rayclusters")
RAY_JOBS = Kind("ray.io/v1", "rayjobs")
PLACEMENTS = Kind(names.API_VERSION, names.PLURAL)
PLANS = Kind(names.API_VERSION, names.PLAN_PLURAL)


class KubeError(Exception):
    """A call that failed. `status` is the HTTP status, or 0 if there was no usable answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def retryable(self) -> bool:
        """Whether the same request could succeed later, as after a conflict, an overload or an outage."""
        return self.status in (0, 409, 429) or self.status >= 500


class AnswerTooLarge(KubeError):
    """The answer was not read to its end, so nothing is known of what it lacks."""

    def __init__(self, what: str, mib: float) -> None:
        super().__init__(0, f"{what} is over the limit of {mib} MiB")


def load_credentials() -> Any:
    """The pod's service account, or the kubeconfig outside a cluster."""
    configuration = kubernetes.client.Configuration()
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        kubernetes.config.load_incluster_config(configuration)
    else:
        kubernetes.config.load_kube_config(client_configuration=configuration)
    return configuration


def authorization(credentials: Any) -> str | None:
    """The Authorization header, from a token that is reread as it rotates."""
    setting = credentials.auth_settings().get("BearerToken")
    return str(setting["value"]) if setting and setting["value"] else None


class Kube:
    """Use as `async with Kube() as kube`. Every call has a timeout and raises only KubeError."""

    def __init__(self, credentials: Any = None) -> None:
        self._credentials = credentials or load_credentials()
        context = ssl.create_default_context(cafile=self._credentials.ssl_ca_cert)
        if self._credentials.cert_file:
            context.load_cert_chain(self._credentials.cert_file, self._credentials.key_file)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=context), read_bufsize=2**21)

    async def __aenter__(self) -> "Kube":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, path: str, body: Json) -> Json:
        return await self.request("POST", path, body=body)

    async def replace(self, path: str, body: Json) -> Json:
        return await self.request("PUT", path, body=body)

    async def patch(self, path: str, patch: Json | list[Json]) -> Json:
        """A dict is a merge patch, and a list is a JSON patch."""
        kind = "json-patch" if isinstance(patch, list) else "merge-patch"
        return await self.request(
            "PATCH", path, body=patch, headers={"Content-Type": f"application/{kind}+json"}
        )

    async def delete(self, path: str, *, uid: str) -> None:
        """Deletes the object if it is still the one with this UID."""
        try:
            await self.request("DELETE", path, body={"preconditions": {"uid": uid}})
        except KubeError as error:
            if error.status not in (404, 409):
                raise

    async def items(
        self,
        path: str,
        params: Mapping[str, str] | None = None,
        *,
        metadata_only: bool = False,
        max_mib: float = math.inf,
    ) -> AsyncIterator[Json]:
        """Lists the objects, one page at a time. A caller that keeps them gives `max_mib` for the whole list.

        A page that is too large is asked for again in smaller ones. So large objects in one namespace neither
        fill our memory nor end a list that others depend on.
        """
        query = {"limit": str(_PAGE), **(params or {})}
        headers = _METADATA_ONLY_LIST if metadata_only else {}
        limit = longest = int(query["limit"])
        total = 0
        while True:
            try:
                page, size = await self._request("GET", path, None, query | {"limit": str(limit)}, headers)
            except AnswerTooLarge:
                if limit == 1:
                    raise
                limit = max(1, limit // 4)
                continue
            if (total := total + size) > max_mib * _MIB:
                raise AnswerTooLarge(f"the list of {path}", max_mib)
            if "items" not in page:
                raise KubeError(0, f"GET {path}: the answer is not a list")
            for item in page["items"] or ():
                yield item
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]
            if size < MAX_ANSWER_MIB * _MIB / 4:
                limit = min(longest, limit * 2)

    async def watch(
        self, path: str, since: str, params: Mapping[str, str] | None = None, *, metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        """Events after a resource version, for some minutes. Status 410 means: list again."""
        query = {**(params or {}), "watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since}
        try:
            async with self._session.get(
                self._credentials.host + path,
                params={**query, "timeoutSeconds": str(_WATCH_SECONDS)},
                headers=self._headers(METADATA_ONLY if metadata_only else {}),
                timeout=aiohttp.ClientTimeout(total=_WATCH_SECONDS + 10, sock_connect=_REQUEST_SECONDS),
            ) as response:
                if response.status != 200:
                    raise KubeError(response.status, f"watching {path}: HTTP {response.status}")
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise KubeError(event["object"].get("code", 0), event["object"].get("message", ""))
                    yield event
        except (*_NO_USABLE_ANSWER, HttpProcessingError, KeyError, TypeError) as error:
            raise KubeError(0, f"watching {path}: {_describe(error)}") from None

    async def request(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Json:
        return (await self._request(method, path, body, params or {}, headers or {}))[0]

    async def _request(
        self, method: str, path: str, body: object, params: Mapping[str, str], headers: Mapping[str, str]
    ) -> tuple[Json, int]:
        """Also returns the answer's length in bytes."""
        try:
            async with self._session.request(
                method,
                self._credentials.host + path,
                json=body,
                params=params,
                headers=self._headers(headers),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_ANSWER_MIB * _MIB:
                        raise AnswerTooLarge(f"the answer to {method} {path}", MAX_ANSWER_MIB)
            # An unknown kind gets its 404 in plain text.
            answer = json.loads(reply) if response.status < 300 or reply.startswith(b"{") else {}
        except _NO_USABLE_ANSWER as error:
            raise KubeError(0, f"{method} {path}: {_describe(error)}") from None
        if not isinstance(answer, dict):
            raise KubeError(0, f"{method} {path}: the answer is not an object")
        if response.status >= 300:
            raise KubeError(response.status, f"{method} {path}: {answer.get('message', response.status)}")
        if not isinstance(answer.get("metadata"), dict):
            raise KubeError(0, f"{method} {path}: the answer is not a Kubernetes object")
        return answer, len(reply)

    def _headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        token = authorization(self._credentials)
        return {"User-Agent": "rlplacement", **headers, **({"Authorization": token} if token else {})}


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
