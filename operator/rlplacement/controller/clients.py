"""What the leader's loops share, and a client for the dashboard of any Ray head."""

import base64
import ipaddress
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import aiohttp

from rlplacement.controller.cache import Cache
from rlplacement.controller.subprocesses import OverLimit, Subprocesses
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.runtime.kube import SECRETS, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.topology.objects import Pod, TokenSource

_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Clients:
    """What all of the leader's loops share."""

    settings: Settings
    cache: Cache
    kube: Kube
    session: aiohttp.ClientSession
    subprocesses: Subprocesses


async def connect(clients: Clients, head: Pod, port: int) -> Dashboard:
    """Returns a client for a head's dashboard. Only that pod's token is read, and sent only there."""
    address = ipaddress.ip_address(head.address or "")
    url = f"http://{f'[{address}]' if address.version == 6 else address}:{port}"
    dashboard = Dashboard(
        clients.session, url, None, partial(_read_in_subprocess, clients.subprocesses, head.namespace)
    )
    if head.token and await dashboard.wants_token():
        return replace(dashboard, token=await _read_token(clients, head.namespace, head.token))
    return dashboard


async def _read_token(clients: Clients, namespace: str, source: TokenSource) -> str | None:
    token = source.literal
    if source.secret:
        try:
            secret = await clients.kube.request("GET", SECRETS.path(namespace, source.secret))
        except KubeError as error:
            if error.status != 403:
                problem = f"the head's token Secret {source.secret} cannot be read (HTTP {error.status})"
                raise RayError(problem) from None
            command = clients.settings.grant_tokens_command
            advice = f"{command} -n {namespace}" if command else "set the chart's rayTokens.enabled"
            problem = f"the operator may not read the head's token Secret {source.secret}"
            raise RayError(f"{problem}; to allow it: {advice}") from None
        token = base64.b64decode((secret.get("data") or {}).get(source.key, "")).decode(errors="replace")
    return token.strip() if _TOKEN.fullmatch(token.strip()) else None


async def _read_in_subprocess(
    subprocesses: Subprocesses, namespace: str, parse: Callable[[bytes], Any], chunks: AsyncIterator[bytes]
) -> Any:
    try:
        return await subprocesses.read(namespace, parse, chunks)
    except OverLimit as error:
        raise RayError(f"reading the dashboard's answer was stopped, as {error}") from None
