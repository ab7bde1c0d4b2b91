"""The loop that keeps each placement's history, from the cache, the poller's view and the launcher."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.history import History, encode_history
from rlplacement.api.progress import METADATA_KEY, Progress, report_id
from rlplacement.api.record import Record, Reservation
from rlplacement.api.status import condition_of
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.history.disruptions import Memory, remember
from rlplacement.controller.history.sample import Holdings, Phase, Sample, holdings_in
from rlplacement.controller.history.update import begin_history, next_history, without_steps
from rlplacement.controller.objects import Placement
from rlplacement.controller.poller import Poller
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.ray_view import Outage, RayView
from rlplacement.controller.targets import placements_affected_by, target_of
from rlplacement.controller.writer import write_plan
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.topology.nodes import NOT_READY, unusable_because
from rlplacement.topology.objects import Object, Pod, RayCluster

log = logging.getLogger(__name__)

# The tenant chooses how often its report changes, so there is this long between two writes in any case.
_WRITE_PAUSE_SECONDS = 2
# A new step or checkpoint alone is stored no more often than this.
_STEP_WRITE_PAUSE_SECONDS = 30
# The longer a job has run with no launcher, the less often a report is looked for.
_FETCH_PAUSE_SECONDS, _LONGEST_FETCH_PAUSE_SECONDS = 1, 30
# The largest report that `Progress` allows has about 85,000 characters.
_MAX_REPORT_LENGTH = 100_000

# A placement's namespace and name.
_Key = tuple[str, str]


@dataclass
class _State:
    uid: str
    # This is ahead of what is stored, for as long as a write is put off.
    history: History | None = None
    # The version of the RLPlan that it continues.
    version: int | None = None
    memory: Memory = field(default_factory=Memory)
    # These are slow to work out for a large job, so they are kept with the values that they were made from.
    holdings: tuple[tuple[object, ...], Holdings] | None = None
    fetched_at: float = 0
    written_at: float = 0


class HistoryController:
    def __init__(self, clients: Clients, poller_of: Callable[[ClusterKey], Poller | None]) -> None:
        self._clients, self._cache, self._poller_of = clients, clients.cache, poller_of
        self._states: dict[_Key, _State] = {}
        self.queue = WorkQueue[_Key](self._reconcile)

    def on_change(self, changed: Object) -> None:
        subject = changed
        if isinstance(changed, Pod) and changed.head:
            subject = self._cache.cluster(ClusterKey.owning(changed)) or changed
        for placement in placements_affected_by(subject, self._cache):
            self.queue.add((placement.namespace, placement.name))

    async def _reconcile(self, key: _Key) -> float | None:
        placement = self._cache.placements.get(*key)
        if placement is None or placement.deleted is not None:
            self._states.pop(key, None)
            return None
        if key not in self._states or self._states[key].uid != placement.uid:
            self._states[key] = _State(placement.uid)
        state, stored = self._states[key], self._cache.stored_history(placement)
        if stored and isinstance(stored.history, UnreadableFormat):
            log.warning("%s; or delete RLPlan %s", stored.history, stored.name, extra={"namespace": key[0]})
            return None
        saved = self._cache.history_of(placement)
        if stored and stored.version != state.version:
            state.history, state.version = saved, stored.version

        report = await self._fetch_report(state, placement)
        sample = await self._take_sample(state, self._cache.placements.get(*key) or placement)
        if state.history is None and sample.holdings and sample.holdings.is_whole:
            state.history = begin_history(sample, _ready_since(placement, sample.time))
        if state.history:
            state.history = next_history(state.history, state.memory, sample, report)
        state.memory = remember(state.memory, sample, state.history)

        pause = self._clients.settings.poll_interval_seconds
        if state.history and state.history != saved:
            only_steps = saved and without_steps(saved) == without_steps(state.history)
            write_at = state.written_at + (_STEP_WRITE_PAUSE_SECONDS if only_steps else _WRITE_PAUSE_SECONDS)
            if sample.time < write_at:
                return min(pause, write_at - sample.time)
            name, spec = names.history_name(placement.uid), encode_history(state.history)
            written = await write_plan(self._clients, name, spec, placement, stored)
            state.version, state.written_at = written.version, sample.time
        return pause if sample.phase == "Running" or (state.history and state.history.is_unsettled) else None

    async def _fetch_report(self, state: _State, placement: Placement) -> Progress | None:
        cluster = target_of(placement, self._cache).cluster
        poller = cluster and self._poller_of(ClusterKey.of(cluster))
        if not (poller and isinstance(poller.view, RayView) and state.history and state.history.head):
            return None
        # The last report of a job that has just ended is fetched at once, as its cluster may be about to go.
        is_running = self._phase(placement) == "Running"
        unreported = 0 if state.history.progress else state.fetched_at - state.history.began
        pause = min(max(_FETCH_PAUSE_SECONDS, unreported / 2), _LONGEST_FETCH_PAUSE_SECONDS)
        if is_running and time.time() < state.fetched_at + pause:
            return None
        state.fetched_at = time.time()
        return await fetch_report(poller.dashboard, placement.name)

    def _phase(self, placement: Placement) -> Phase:
        target, (kind, name) = target_of(placement, self._cache), placement.cluster_ref
        job = self._cache.jobs.get(placement.namespace, name) if kind == "RayJob" else None
        if job and job.failure:
            return "Failed"
        if target.cluster and not target.inactive:
            return "Running"
        # Between two tries a RayJob goes through its first states again, and its cluster may go first.
        is_retrying = job and job.deleted is None and job.state in ("Running", "Retrying", "Initializing", "")
        return "Retrying" if is_retrying else "Stopped"

    async def _take_sample(self, state: _State, placement: Placement) -> Sample:
        cache, phase = self._cache, self._phase(placement)
        cluster = target_of(placement, cache).cluster
        if cluster is None or phase != "Running":
            state.holdings = None
            return Sample(time.time(), phase)
        record = cache.record_of(placement)
        if not isinstance(record, Record) or record.cluster_uid != cluster.uid:
            record = Record()
        poller, head = self._poller_of(ClusterKey.of(cluster)), self._head_of(cluster)
        view, reservation = poller.view if poller else None, record.reservation
        sample = Sample(
            time.time(),
            phase,
            generation=reservation.generation if reservation else 0,
            gpus=reservation.summary.gpus if reservation else 0,
            moves={each.group: each.reason for each in record.moves if each.phase != "Announced"},
            avoided_nodes=cache.nodes_avoided_by(placement),
            head_node=head.node if head else None,
            is_head_down=head is None or (isinstance(view, Outage) and not head.ready),
            is_node_down=self._is_node_down,
            pod_named=partial(cache.pods.get, cluster.namespace),
        )
        # The view may still be that of the head before one that is starting.
        if head is None or head.phase != "Running" or not isinstance(view, RayView):
            return sample
        # With an external store, Ray's session outlives the head, but the driver does not.
        identity, holdings = (
            f"{head.uid}/{view.session}",
            await self._holdings(state, placement, view, reservation),
        )
        return replace(sample, head=identity, polled_at=view.polled_at, holdings=holdings)

    async def _holdings(
        self, state: _State, placement: Placement, view: RayView, reservation: Reservation | None
    ) -> Holdings:
        inputs = view.groups, view.hosts, reservation
        if not state.holdings or any(a is not b for a, b in zip(state.holdings[0], inputs, strict=True)):
            work = self._clients.subprocesses.in_thread
            state.holdings = (
                inputs,
                await work(placement.namespace, holdings_in, view, placement.uid, reservation),
            )
        return state.holdings[1]

    def _head_of(self, cluster: RayCluster) -> Pod | None:
        return next((pod for pod in self._cache.pods_of(cluster) if pod.head and not pod.terminating), None)

    def _is_node_down(self, name: str) -> bool:
        node = self._cache.nodes.get("", name)
        return node is None or unusable_because(node.body) == NOT_READY


async def fetch_report(dashboard: Dashboard, placement_name: str) -> Progress | None:
    try:
        return await dashboard.call("GET", f"/api/jobs/{report_id(placement_name)}", _read_report)
    except RayError:
        # Most often the job is not under a launcher. The poller reports a dashboard that is in trouble.
        return None


def _read_report(job: Any) -> Progress:
    """Reads the record of a Ray job, as `client/reporting.py` writes it."""
    text = job["metadata"][METADATA_KEY]
    if len(text) > _MAX_REPORT_LENGTH:
        raise ValueError("the report is too long")
    return Progress.model_validate_json(text)


def _ready_since(placement: Placement, now: float) -> float:
    ready = condition_of(placement.status, "Ready")
    if ready.get("status") != "True":
        return now
    return min(now, datetime.fromisoformat(ready["lastTransitionTime"]).timestamp())
