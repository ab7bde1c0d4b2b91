"""Looks at one Ray cluster over HTTP, and remembers enough to keep each look cheap."""

import base64
import ipaddress
import re
import time
from collections.abc import Sequence

import aiohttp

from rlplacement.controller import metrics
from rlplacement.controller.cache import Cache
from rlplacement.controller.live_hosts import Member, join, live_hosts
from rlplacement.controller.objects import Pod, RayCluster
from rlplacement.controller.verdict import Verdict
from rlplacement.controller.view import Hosts, Outage, RayView
from rlplacement.reservation.dashboard import Dashboard, Listing, RayError
from rlplacement.reservation.groups import owner_of
from rlplacement.reservation.jobs import Janitor, Result, run_job
from rlplacement.reservation.orders import Order, survey_order
from rlplacement.reservation.survey import RayActor, RayGroup, RayNode, Survey
from rlplacement.runtime.kube import SECRETS, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.version import OLDEST_RAY

_TOKEN = re.compile(r"[!-~]+")
# At rest, listing groups takes at most this part of the dashboard's time.
_LISTING_SHARE = 0.1
_LONGEST_PAUSE_SECONDS = 60


class _NotObservable(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Observer:
    def __init__(self, cache: Cache, kube: Kube, session: aiohttp.ClientSession, settings: Settings) -> None:
        self._cache, self._kube, self._session, self._settings = cache, kube, session, settings
        self._dashboard: Dashboard | None = None
        self._head_uid = ""
        self._failing_since: float | None = None
        self.janitor = Janitor()
        self._pod_names: dict[str, str] = {}
        self._members: tuple[Member, ...] = ()
        self._node_names: set[str] = set()
        self._hosts = Hosts(())
        self._groups: tuple[RayGroup, ...] = ()
        # What the two above were made from.
        self._hosts_for: object = None
        self._groups_for: object = None
        self._brief: Listing[RayGroup] | None = None
        self._list_groups_at = 0.0
        self._workers, self._settled_since = (-1, -1), 0.0

    async def look(self, cluster: RayCluster, *, with_actors: bool) -> RayView | Outage:
        try:
            view = await self._look(cluster, with_actors)
        except _NotObservable as problem:
            verdict = problem.verdict
        except RayError as error:
            verdict = self._explain(error, cluster)
        else:
            self._failing_since = None
            return view
        self._failing_since = self._failing_since or time.time()
        return Outage(verdict, self._failing_since)

    async def run(self, order: Order, result: type[Result]) -> Result:
        """Only after a look that succeeded."""
        assert self._dashboard is not None
        metrics.RAY_JOBS.labels(order["action"]).inc()
        self.janitor.expect_jobs()
        self._groups_for = None
        return await run_job(self._dashboard, order, result)

    def uses(self, node: str) -> bool:
        return node in self._node_names

    async def actors(self) -> Listing[RayActor]:
        assert self._dashboard is not None
        return await self._dashboard.actors()

    async def _look(self, cluster: RayCluster, with_actors: bool) -> RayView:
        dashboard = await self._dial(cluster)
        version, session = await dashboard.identity()
        _check_version(version)
        brief, nodes = await self._lists(dashboard)
        if not nodes.rows:
            raise _NotObservable(Verdict("WaitingForCluster", f"RayCluster {cluster.name} is starting"))
        if not nodes.complete:
            raise RayError("Ray's list of nodes is incomplete")
        groups = await self._detailed_groups(dashboard, brief, nodes.rows)
        hosts = await self._live_hosts(dashboard, cluster, nodes.rows)
        actors = await dashboard.actors() if with_actors else Listing[RayActor]((), complete=True)
        await self.janitor.tidy(dashboard)
        if self._workers != (hosts.workers, cluster.desired_workers):
            self._workers, self._settled_since = (hosts.workers, cluster.desired_workers), time.time()
        return RayView(
            session, hosts, groups, self._settled_since, actors.rows, brief.complete and actors.complete
        )

    async def _lists(self, dashboard: Dashboard) -> tuple[Listing[RayGroup], Listing[RayNode]]:
        """To list groups, the head converts every bundle that it knows, removed ones too.

        That takes seconds for a large job, so while nothing moves the last list stands for a while.
        """
        if self._brief and time.monotonic() < self._list_groups_at:
            nodes = await dashboard.nodes()
            if _state(self._brief, nodes.rows) == self._groups_for:
                return self._brief, nodes
        began = time.monotonic()
        self._brief = brief = await dashboard.groups(detail=False)
        pause = min((time.monotonic() - began) / _LISTING_SHARE, _LONGEST_PAUSE_SECONDS)
        settled = all(group.state == "CREATED" for group in brief.rows if owner_of(group.name))
        self._list_groups_at = began + pause if settled else 0
        return brief, await dashboard.nodes()

    async def _detailed_groups(
        self, dashboard: Dashboard, brief: Listing[RayGroup], nodes: Sequence[RayNode]
    ) -> tuple[RayGroup, ...]:
        """Bundles move only when a node or a group's state changes, so only then are they fetched."""
        state = _state(brief, nodes)
        if state != self._groups_for:
            detailed = await dashboard.groups(detail=True)
            groups = detailed.rows
            if not detailed.complete:
                order = survey_order("", "", deadline=self._settings.reserve_timeout_seconds)
                groups = (await self.run(order, Survey)).groups
            self._groups, self._groups_for = groups, state
        return self._groups

    async def _live_hosts(self, dashboard: Dashboard, cluster: RayCluster, nodes: Sequence[RayNode]) -> Hosts:
        if any(node.id not in self._pod_names for node in nodes):
            known = self._pod_names | await dashboard.pod_names()
            self._pod_names = {node.id: known[node.id] for node in nodes if node.id in known}
        pods, machines = self._cache.pods_of(cluster), self._cache.nodes.within("")
        self._members = join(nodes, self._pod_names, pods, machines, self._members)
        if (self._members, cluster) != self._hosts_for:
            hosts = Hosts(live_hosts(self._members, cluster, self._settings.levels))
            self._hosts = self._hosts if hosts == self._hosts else hosts
            self._hosts_for = (self._members, cluster)
            self._node_names = {host.node for host in hosts.all}
        return self._hosts

    async def _dial(self, cluster: RayCluster) -> Dashboard:
        head = self._head(cluster)
        if head is None or head.address is None:
            raise _NotObservable(
                Verdict("WaitingForCluster", f"RayCluster {cluster.name} has no running head")
            )
        address = ipaddress.ip_address(head.address)
        url = f"http://{f'[{address}]' if address.version == 6 else address}:{cluster.dashboard_port}"
        if self._dashboard is None or (self._dashboard.url, self._head_uid) != (url, head.uid):
            # An earlier controller may have left some.
            self.janitor.expect_jobs()
            self._dashboard, self._head_uid = Dashboard(self._session, url, await self._token(head)), head.uid
        return self._dashboard

    def _head(self, cluster: RayCluster) -> Pod | None:
        pods = self._cache.pods_of(cluster)
        return next(
            (pod for pod in pods if pod.head and pod.phase == "Running" and pod.deleted is None), None
        )

    async def _token(self, head: Pod) -> str | None:
        """Only a Secret that the head pod itself uses is read, and it is sent only to that pod."""
        if head.token is None:
            return None
        text = head.token.literal
        if head.token.secret:
            try:
                secret = await self._kube.request("GET", SECRETS.path(head.namespace, head.token.secret))
            except KubeError as error:
                problem = f"the head's token Secret {head.token.secret} cannot be read (HTTP {error.status})"
                raise _NotObservable(Verdict("RayUnreachable", problem)) from None
            text = base64.b64decode((secret.get("data") or {}).get(head.token.key, "")).decode(
                errors="replace"
            )
        return text.strip() if _TOKEN.fullmatch(text.strip()) else None

    def _explain(self, error: RayError, cluster: RayCluster) -> Verdict:
        if error.status in (401, 403):
            self._dashboard = None
            return Verdict(
                "RayUnreachable",
                "Ray wants a token, which the operator takes from RAY_AUTH_TOKEN in the head container's env",
            )
        head = self._head(cluster)
        if head is None or not head.ready:
            return Verdict(
                "WaitingForCluster", f"the head of RayCluster {cluster.name} is not ready: {error}"
            )
        return Verdict("RayUnreachable", str(error))


def _state(brief: Listing[RayGroup], nodes: Sequence[RayNode]) -> object:
    return brief.rows, [node.id for node in nodes]


def _check_version(version: str) -> None:
    match = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    if match is None:
        raise RayError("the dashboard's answer to /api/version makes no sense")
    if (int(match[1]), int(match[2])) < OLDEST_RAY:
        oldest = ".".join(map(str, OLDEST_RAY))
        raise _NotObservable(
            Verdict("UnsupportedRay", f"the cluster runs Ray {match[0]}; {oldest} or later is needed")
        )
