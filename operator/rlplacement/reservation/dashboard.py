"""Ray's HTTP API, the only way in which the operator reaches a Ray cluster.

Whoever owns the cluster controls what answers here. So no redirect is followed, replies are capped and
validated, and an error repeats no reply but the last line of a failed job. JSON can take many times its
size in memory, so a reply that is large, or unpacks to a large one, is not read in the caller's process.
"""

import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import aiohttp

from rlplacement.api.memory import bytes_in_memory
from rlplacement.api.packing import unpack
from rlplacement.reservation.script import owner_of
from rlplacement.topology.ray_state import RayActor, RayGroup, RayNode, Survey

# Ray's API returns no more rows than this.
MAX_ROWS = 10_000
_MAX_REPLY_BYTES = 48 * 2**20
_SMALL_REPLY_BYTES = 128 * 2**10
_REQUEST_SECONDS = 20
# An actor passes through these in this order, so one that moves on between two lists is in the later one.
_LIVE_STATES = ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING", "ALIVE")
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

T = TypeVar("T")

# Calls a function on the whole of a stream of bytes. The function can be pickled, to run in another process.
StreamReader = Callable[[Callable[[bytes], Any], AsyncIterator[bytes]], Awaitable[Any]]


class RayError(Exception):
    """Ray did not answer, or not sensibly. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Listing(Generic[T]):
    rows: tuple[T, ...]
    # If Ray cut the list off, what is not in it may exist all the same.
    complete: bool
    # The bytes that the rows take in memory.
    size: int = 0
    # This identifies the reply.
    digest: bytes = b""


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        headers={"Accept-Encoding": "identity", "User-Agent": "rlplacement"},
        timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS, sock_connect=5),
    )


async def read_in_this_process(parse: Callable[[bytes], T], chunks: AsyncIterator[bytes]) -> T:
    return parse(b"".join([chunk async for chunk in chunks]))


@dataclass(frozen=True)
class Dashboard:
    session: aiohttp.ClientSession
    url: str
    token: str | None = field(default=None, repr=False)
    read_large_reply: StreamReader = read_in_this_process

    async def identity(self) -> tuple[str, str]:
        """Ray's version, and a name that changes when the head starts with empty storage."""
        return await self.call("GET", "/api/version", _identity)

    async def wants_token(self) -> bool:
        """Asks without one, because a Ray whose authentication is off refuses any request that has one."""
        try:
            await replace(self, token=None).identity()
        except RayError as error:
            if error.status not in (401, 403):
                raise
            return True
        return False

    async def nodes(self, last: Listing[RayNode] | None = None) -> Listing[RayNode]:
        return await self._list("nodes", ("state", "=", "ALIVE"), _node, last, detail=True)

    async def groups(self, last: Listing[RayGroup] | None = None, *, detail: bool) -> Listing[RayGroup]:
        return await self._list("placement_groups", ("state", "!=", "REMOVED"), _group, last, detail=detail)

    async def actors(self) -> Listing[RayActor]:
        """Those that are starting or restarting count too, since their driver is waiting for them.

        Ray would cut the list off before it left out the dead ones, so each state is asked for by itself.
        """
        lists = [
            await self._list("actors", ("state", "=", each), _actor, detail=True) for each in _LIVE_STATES
        ]
        rows = {actor.id: actor for listed in lists for actor in listed.rows}
        return Listing(
            tuple(rows.values()), all(each.complete for each in lists), sum(each.size for each in lists)
        )

    async def nodes_with_tasks(self) -> Listing[str]:
        """The id of the node of each running task."""
        return await self._list("tasks", ("state", "=", "RUNNING"), _node_id, detail=False)

    async def pod_names(self) -> dict[str, str]:
        """The pod of each Ray node, by the node's id. KubeRay passes it to Ray as the instance id."""
        return await self.call("GET", "/nodes", _pod_names, params={"view": "summary"})

    async def call(
        self,
        method: str,
        path: str,
        read: Callable[[Any], T],
        *,
        params: Mapping[str, str] | None = None,
        body: object = None,
    ) -> T:
        """`read` picks the JSON apart, and must be picklable."""
        result: T = await self._fetch(method, path, partial(_parse, path, read), params=params, body=body)
        return result

    async def read_result(self, packed: str, read: Callable[[Any], T]) -> T:
        """Does what `unpack_result` does, but in this process only if the result is small once unpacked."""
        with contextlib.suppress(RayError):
            return unpack_result(read, packed, _SMALL_REPLY_BYTES)
        result: T = await self.read_large_reply(partial(unpack_result, read), _as_stream(packed.encode()))
        return result

    async def _fetch(
        self,
        method: str,
        path: str,
        parse: Callable[[bytes], Any],
        *,
        params: Mapping[str, str] | None,
        body: object = None,
        last: Listing[Any] | None = None,
    ) -> Any:
        """Returns `last` itself if the reply is the same, as it mostly is, which saves reading it again."""
        payload: dict[str, Any] = {"data": body} if isinstance(body, bytes) else {"json": body}
        headers = {"X-Ray-Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            async with self.session.request(
                method, self.url + path, params=params, headers=headers, allow_redirects=False, **payload
            ) as response:
                if response.status != 200:
                    raise RayError(
                        f"the dashboard answered {path} with HTTP {response.status}", response.status
                    )
                chunks, start = aiter(response.content.iter_any()), bytearray()
                # A reply that is no larger than what was kept of the last one can be held for a moment.
                most = max(_SMALL_REPLY_BYTES, min(last.size, _MAX_REPLY_BYTES) if last else 0)
                while len(start) <= most and (chunk := await anext(chunks, None)):
                    start += chunk
                if last and len(start) <= most and _digest(start) == last.digest:
                    return last
                if len(start) <= _SMALL_REPLY_BYTES:
                    return parse(bytes(start))
                return await self.read_large_reply(parse, _capped(path, bytes(start), chunks))
        except TimeoutError:
            raise RayError(f"the dashboard at {self.url} did not answer in time") from None
        except aiohttp.ClientError:
            raise RayError(f"the dashboard at {self.url} cannot be reached") from None

    async def _list(
        self,
        kind: str,
        test: tuple[str, str, str],
        read_row: Callable[[Any], T],
        last: Listing[T] | None = None,
        *,
        detail: bool,
    ) -> Listing[T]:
        params = dict(zip(("filter_keys", "filter_predicates", "filter_values"), test, strict=True))
        params |= {"limit": str(MAX_ROWS), "detail": str(int(detail))}
        path = f"/api/v0/{kind}"
        parse = partial(_parse_listing, path, partial(_listing, kind, read_row))
        return cast(Listing[T], await self._fetch("GET", path, parse, params=params, last=last))


async def _capped(path: str, start: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    chunk, size = start, len(start)
    while chunk:
        if size > _MAX_REPLY_BYTES:
            raise RayError(f"the dashboard's answer to {path} is too large")
        yield chunk
        chunk = await anext(rest, b"")
        size += len(chunk)


async def _as_stream(whole: bytes) -> AsyncIterator[bytes]:
    yield whole


def unpack_result(read: Callable[[Any], T], packed: str | bytes, most_bytes: int | None = None) -> T:
    """Reads what one of our Ray jobs has printed."""
    try:
        return read(unpack(packed, most_bytes))
    except _NONSENSE:
        raise RayError("the result of a Ray job makes no sense") from None


def _parse(path: str, read: Callable[[Any], T], reply: bytes) -> T:
    try:
        return read(json.loads(reply) if reply else None)
    except _NONSENSE:
        raise RayError(f"the dashboard's answer to {path} makes no sense") from None


def _parse_listing(path: str, read: Callable[[Any], Listing[T]], reply: bytes) -> Listing[T]:
    return replace(_parse(path, read, reply), digest=_digest(reply))


def _digest(reply: bytes | bytearray) -> bytes:
    return hashlib.sha256(reply).digest()


def _identity(reply: Any) -> tuple[str, str]:
    return str.strip(reply["ray_version"])[:40], str(reply.get("session_name"))[:200]


def _pod_names(reply: Any) -> dict[str, str]:
    raylets = (node["raylet"] for node in reply["data"]["summary"])
    # These are kept, and no pod has a longer name.
    return {str(each["nodeId"]): str(each.get("instanceId") or "")[:253] for each in raylets}


def _listing(kind: str, read_row: Callable[[Any], T], reply: Any) -> Listing[T]:
    page = reply["data"]["result"]
    rows, fetched = page["result"], page["num_after_truncation"]
    complete = (
        # Ray filters all but groups at the source, and `total` counts those filtered out too.
        (fetched >= page["total"] or (kind != "placement_groups" and fetched < MAX_ROWS))
        and len(rows) >= page["num_filtered"]
        and not page.get("partial_failure_warning")
    )
    read = tuple(map(read_row, rows))
    return Listing(read, complete, bytes_in_memory(read))


def groups_in_survey(result: Any) -> Listing[RayGroup]:
    groups = Survey.model_validate(result).groups
    return Listing(groups, True, bytes_in_memory(groups))


def _node(row: Any) -> RayNode:
    return RayNode(
        id=row["node_id"], address=row["node_ip"], labels=row["labels"], total=row["resources_total"]
    )


def _group(row: Any) -> RayGroup:
    bundles = sorted(row.get("bundles") or (), key=lambda bundle: bundle["bundle_id"].get("bundle_index", 0))
    return RayGroup(
        id=row["placement_group_id"],
        name=row["name"],
        owner=owner_of(row["name"]),
        state=row["state"],
        bundles=tuple(bundle["unit_resources"] for bundle in bundles),
        nodes=tuple(bundle.get("node_id") or "" for bundle in bundles),
    )


def _node_id(row: Any) -> str:
    return str(row["node_id"] or "")


def _actor(row: Any) -> RayActor:
    resources = row.get("required_resources") or {}
    if any("_group_" in name for name in resources) or all(name.startswith("node:") for name in resources):
        resources = {}
    group = row.get("placement_group_id") or ""
    return RayActor(id=row["actor_id"], node=_node_id(row), resources=resources, group=group)
