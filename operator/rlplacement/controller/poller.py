"""Everything that is asked of one Ray cluster over HTTP. The reconciler reads the latest view."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, TypeVar

from rlplacement.controller import metrics
from rlplacement.controller.clients import Clients, connect
from rlplacement.controller.quota import KeptAnswers
from rlplacement.controller.ray_view import Hosts, Outage, RayView
from rlplacement.controller.status import ReadyCondition
from rlplacement.reservation.cleaner import JobCleaner
from rlplacement.reservation.dashboard import MAX_ROWS, Dashboard, Listing, RayError, groups_in_survey
from rlplacement.reservation.jobs import longest_job_seconds, run_job
from rlplacement.reservation.orders import Order, OrderResult, survey_order
from rlplacement.reservation.standby import StandbyJob
from rlplacement.topology.live_hosts import JoinedNode, join_with_pods, live_hosts, starting_pods
from rlplacement.topology.objects import RayCluster
from rlplacement.topology.ray_state import RayActor, RayGroup, RayNode
from rlplacement.version import OLDEST_RAY

log = logging.getLogger(__name__)

T = TypeVar("T")

# This asks for actors in `want_actors`. A job stands still from when they end until that is seen.
EVACUATION = "evacuation"
# This asks for tasks too, as steering removes only pods on which nothing runs.
STEERING = "steering"
REFUSAL = "refusal"
# While nothing changes, listing groups takes at most this share of the dashboard's time.
LISTING_SHARE = 0.1
_LONGEST_LISTING_PAUSE_SECONDS = 60
# Unless a node is lost, a group changes only if somebody removes it. So at rest, few polls list the groups.
_POLLS_PER_LISTING_AT_REST = 4


class _UnsupportedRay(Exception):
    pass


class Surveyed(NamedTuple):
    actors: Listing[RayActor]
    # The leader has no use for the survey itself, so only the planning process unpacks it.
    packed: str
    # A plan is outdated once `Poller.reservations` has risen above this.
    reservations: int


class Poller:
    """Polls one cluster, and remembers enough to keep each poll cheap. Its Ray jobs also go through here."""

    def __init__(self, clients: Clients, bytes_kept_for_namespace: Callable[[], int] = lambda: 0) -> None:
        self._clients = clients
        self.answers = KeptAnswers(bytes_kept_for_namespace)
        self.view: RayView | Outage | None = None
        self.actors_wanted_by: dict[str, bool] = {}
        # While this is set, polls come more often and a standby job carries out the orders.
        self.wants_quick_moves = False
        # This is set while every placement is Ready, and none waits for room or for time to pass.
        self.is_at_rest = False
        # Placements take turns to run a Ray job, and count the plans that they reserve.
        self.turn, self.reservations = asyncio.Lock(), 0
        self.cleaner = JobCleaner()
        self._standby = StandbyJob(on_abandon=self.cleaner.expect_jobs)
        # The view is up to date while these two counts are equal.
        self.refreshes, self._refreshes_seen = 0, -1
        self._dashboard: Dashboard | None = None
        self._connected_to: object = None
        self._jobs_running = 0
        self._pod_names: dict[str, str] = {}
        # The hosts are made again only when the values beside them change, and the groups when theirs do.
        self._hosts, self._joined, self._hosts_made_from = Hosts(()), tuple[JoinedNode, ...](), object()
        self._groups, self._groups_made_from = tuple[RayGroup, ...](), object()
        self._brief_groups = Listing[RayGroup]((), complete=True)
        # The ids of the Ray nodes on which the groups have their bundles.
        self._holders: set[str] = set()
        self._nodes = Listing[RayNode]((), complete=True)
        self._groups_listed_at = self._list_groups_at = 0.0
        self._worker_counts, self._workers_changed_at = (-1, -1), 0.0

    @property
    def outdated(self) -> bool:
        return self.refreshes != self._refreshes_seen

    @property
    def has_jobs_in_ray(self) -> bool:
        """Whether polling must go on, to end or to delete a job of ours."""
        return self.cleaner.has_work or self._standby.job_id is not None

    @property
    def dashboard(self) -> Dashboard:
        assert self._dashboard is not None, "no poll has succeeded yet"
        return self._dashboard

    async def carry_out(self, order: Order) -> OrderResult:
        return await self.dashboard.read_result(await self._run_job(order), OrderResult.model_validate)

    @contextlib.asynccontextmanager
    async def survey(self, name: str, uid: str) -> AsyncIterator[Surveyed]:
        """What it yields counts towards the namespace's memory until the block ends."""
        order = survey_order(name, uid, deadline=self._clients.settings.reserve_timeout_seconds)
        try:
            async with self.turn:
                # Actors are listed first, so that one which ends in between makes the caller try again.
                actors = self._keep(f"survey for {uid}", await self.dashboard.actors())
                packed, reservations = await self._run_job(order), self.reservations
            self.answers.add(f"survey for {uid}", actors.size + len(packed))
            yield Surveyed(actors, packed, reservations)
        finally:
            self.answers.drop(f"survey for {uid}")

    async def _run_job(self, order: Order) -> str:
        metrics.RAY_JOBS.labels(order["action"]).inc()
        self.cleaner.expect_jobs()
        self._jobs_running += 1
        try:
            return await self._standby.run(self.dashboard, order) or await run_job(self.dashboard, order)
        finally:
            self._jobs_running -= 1

    def _keep(self, question: str, listed: Listing[T]) -> Listing[T]:
        self.answers.add(question, listed.size)
        return listed

    async def poll(self, cluster: RayCluster) -> RayView | Outage:
        refreshes = self.refreshes
        if self.outdated:
            self._groups_listed_at = self._list_groups_at = -math.inf
            # A list that is cut off may not show what has changed.
            self._groups_made_from = self._groups_made_from if self._brief_groups.complete else None
        try:
            # A head that answers each call just in time must not hold the poll until liveness fails.
            async with asyncio.timeout(
                2 * longest_job_seconds(self._clients.settings.reserve_timeout_seconds)
            ):
                found = await self._try_poll(cluster)
        except Exception as error:
            # Without a view nothing would be decided for this cluster, not even a deletion.
            log.exception("a poll failed", extra={"namespace": cluster.namespace, "cluster": cluster.name})
            found = ReadyCondition("RayUnreachable", f"polling failed with {type(error).__name__}")
        if isinstance(found, ReadyCondition):
            self.view = Outage(found, self.view.since if isinstance(self.view, Outage) else time.time())
        else:
            self.view = found
            self.answers.forget_earlier()
        self._refreshes_seen = refreshes
        return self.view

    async def _try_poll(self, cluster: RayCluster) -> RayView | ReadyCondition:
        pods = self._clients.cache.pods_of(cluster)
        heads = (pod for pod in pods if pod.head and pod.phase == "Running" and pod.deleted is None)
        head = next(heads, None)
        if head is None or head.address is None:
            return ReadyCondition("WaitingForCluster", f"RayCluster {cluster.name} has no running head")
        try:
            if self._connected_to != (target := (head.uid, head.address, cluster.dashboard_port)):
                self._dashboard = await connect(self._clients, head, cluster.dashboard_port)
                self._connected_to = target
                # An earlier leader may have left finished jobs behind.
                self.cleaner.expect_jobs()
            may_remove_pods = self.actors_wanted_by.get(STEERING) or any(pod.gated for pod in pods)
            return await self._read(cluster, may_remove_pods=may_remove_pods)
        except _UnsupportedRay as error:
            return ReadyCondition("UnsupportedRay", str(error))
        except RayError as error:
            if error.status in (401, 403):
                self._connected_to = None
                source = "the operator takes from RAY_AUTH_TOKEN in the head container's env"
                return ReadyCondition("RayUnreachable", f"Ray wants a token, which {source}")
            if not head.ready:
                problem = f"the head of RayCluster {cluster.name} is not ready: {error}"
                return ReadyCondition("WaitingForCluster", problem)
            return ReadyCondition("RayUnreachable", str(error))

    async def _read(self, cluster: RayCluster, *, may_remove_pods: bool) -> RayView | ReadyCondition:
        began, with_actors = time.time(), may_remove_pods or any(self.actors_wanted_by.values())
        starting = starting_pods(self._clients.cache.pods_of(cluster), self._clients.cache.nodes.within(""))
        last, known_nodes = self.view, self._nodes
        session = last.session if isinstance(last, RayView) else await self._check_identity()
        nodes = await self._list_nodes_and_groups(is_resting=self.is_at_rest and not with_actors)
        # A head that has restarted is a new node.
        if isinstance(last, RayView) and nodes is not known_nodes:
            session = await self._check_identity()
        if not nodes.rows:
            return ReadyCondition("WaitingForCluster", f"RayCluster {cluster.name} is starting")
        if not nodes.complete and len(nodes.rows) >= MAX_ROWS:
            raise _UnsupportedRay(f"the cluster has {MAX_ROWS:,} Ray nodes or more; Ray's API lists no more")
        if not nodes.complete:
            raise RayError("Ray's list of nodes is incomplete")
        groups = await self._groups_with_bundles()
        hosts = await self._live_hosts(cluster, nodes.rows)
        actors = await self.dashboard.actors() if with_actors else Listing[RayActor]((), complete=True)
        self._keep("actors", actors)
        nodes_with_tasks = await self._nodes_with_tasks() if may_remove_pods else None
        if not self._jobs_running:
            await self._standby.reconcile(self.dashboard, wanted=self.wants_quick_moves)
            await self.cleaner.clean(self.dashboard, keep=self._standby.job_id)
        if self._worker_counts != (counts := (hosts.workers, cluster.desired_workers)):
            self._worker_counts, self._workers_changed_at = counts, time.time()
        has_all_actors = with_actors and actors.complete
        complete = self._brief_groups.complete and actors.complete
        return RayView(
            session,
            hosts,
            groups,
            self._workers_changed_at,
            began,
            actors.rows,
            has_all_actors,
            complete,
            nodes_with_tasks,
            may_remove_pods,
            starting,
            self._groups_listed_at,
        )

    async def _check_identity(self) -> str:
        """Returns the name of Ray's session, if its version is supported."""
        version, session = await self.dashboard.identity()
        if (match := re.match(r"(\d{1,4})\.(\d{1,4})", version)) is None:
            raise RayError("the dashboard's answer to /api/version makes no sense")
        if (int(match[1]), int(match[2])) < OLDEST_RAY:
            oldest = ".".join(map(str, OLDEST_RAY))
            raise _UnsupportedRay(f"the cluster runs Ray {match[0]}; {oldest} or later is needed")
        return session

    async def _nodes_with_tasks(self) -> frozenset[str] | None:
        """Without this list no idle pod is removed, but all else goes on."""
        try:
            listed = await self.dashboard.nodes_with_tasks()
        except RayError as error:
            log.warning("could not list the running tasks: %s", error)
            return None
        return frozenset(listed.rows) if listed.complete else None

    async def _list_nodes_and_groups(self, *, is_resting: bool) -> Listing[RayNode]:
        """To list groups, the head converts every bundle that it knows, including removed ones.

        That takes seconds for a large job, so the last list is used for a while unless a node has changed.
        """
        rest = _POLLS_PER_LISTING_AT_REST * self._clients.settings.poll_interval_seconds if is_resting else 0
        if time.monotonic() < max(self._list_groups_at, self._groups_listed_at + rest):
            self._nodes = self._keep("nodes", await self.dashboard.nodes(self._nodes))
            if self._states(self._brief_groups.rows) == self._groups_made_from:
                return self._nodes
        began = self._groups_listed_at = time.monotonic()
        self._brief_groups = self._keep(
            "groups", await self.dashboard.groups(self._brief_groups, detail=False)
        )
        pause = min((time.monotonic() - began) / LISTING_SHARE, _LONGEST_LISTING_PAUSE_SECONDS)
        healing = any(group.owner and group.state != "CREATED" for group in self._brief_groups.rows)
        # Groups that a running job is creating are pending too, but the job's end brings a refresh.
        self._list_groups_at = 0 if healing and not self._jobs_running else began + pause
        self._nodes = self._keep("nodes", await self.dashboard.nodes(self._nodes))
        return self._nodes

    async def _groups_with_bundles(self) -> tuple[RayGroup, ...]:
        if self._states(self._brief_groups.rows) != self._groups_made_from:
            listed = self._keep("bundles", await self.dashboard.groups(detail=True))
            groups = listed.rows
            if not listed.complete:
                order = survey_order("", "", deadline=self._clients.settings.reserve_timeout_seconds)
                surveyed = await self.dashboard.read_result(await self._run_job(order), groups_in_survey)
                groups = self._keep("bundles", surveyed).rows
            # A group may have changed its state between the two lists.
            listed_last = groups if listed.complete else self._brief_groups.rows
            self._groups, self._holders = groups, {node for group in groups for node in group.nodes}
            self._groups_made_from = self._states(listed_last)
        return self._groups

    def _states(self, groups: Sequence[RayGroup]) -> object:
        """Bundles move only when this changes. A new node matters only to those that have no live one."""
        live = {node.id for node in self._nodes.rows}
        is_whole = self._brief_groups.complete and self._holders <= live
        return {group.id: group.state for group in groups}, None if is_whole else live

    async def _live_hosts(self, cluster: RayCluster, nodes: Sequence[RayNode]) -> Hosts:
        cache = self._clients.cache
        if any(node.id not in self._pod_names for node in nodes):
            named = self._pod_names | await self.dashboard.pod_names()
            self._pod_names = {node.id: named[node.id] for node in nodes if node.id in named}
        pods = cache.pods_of(cluster)
        known = cache.nodes.within("")
        pods_nodes = {pod.node: node for pod in pods if pod.node and (node := known.get(pod.node))}
        pods_nodes |= cache.nodes_amended_for(cluster)
        # Objects that are still the same ones compare at once.
        if (inputs := (nodes, self._pod_names, pods, pods_nodes, cluster)) != self._hosts_made_from:
            joined = join_with_pods(
                nodes, self._pod_names, pods, pods_nodes, self._joined, cluster.workers_to_delete
            )
            earlier = zip(self._joined, self._hosts.all, strict=True)
            found = await self._clients.subprocesses.in_thread(
                cluster.namespace, live_hosts, joined, cluster, self._clients.settings.levels, earlier
            )
            self._hosts = self._hosts if found == self._hosts.all else Hosts(found)
            self._joined, self._hosts_made_from = joined, inputs
        return self._hosts
