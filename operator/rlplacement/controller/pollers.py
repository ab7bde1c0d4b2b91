"""Decides when each Ray cluster is polled."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import RLPlan
from rlplacement.controller.poller import EVACUATION, LISTING_SHARE, Poller
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.ray_view import Outage, RayView
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

# However often a cluster changes, its pods are looked at no faster than this.
PODS_PER_SECOND = 2000
_EVACUATION_POLL_SECONDS = 0.25
# Polls come this often for quick moves, and for a while after a change, when a node is likely to join.
_EAGER_POLL_SECONDS = 1


class Pollers:
    """Runs one poller for each cluster that the reconciler has asked for."""

    def __init__(self, clients: Clients, after_poll: Callable[[ClusterKey, bool], None]) -> None:
        """`after_poll` is also told whether the poll has changed what is known of the pods."""
        self._clients, self._after_poll = clients, after_poll
        self._pollers: dict[ClusterKey, Poller] = {}
        self.queue = WorkQueue[ClusterKey](self._poll)

    def get(self, key: ClusterKey) -> Poller | None:
        return self._pollers.get(key)

    def start(self, key: ClusterKey) -> "Poller":
        if key not in self._pollers:
            self._pollers[key] = Poller(self._clients, partial(self._bytes_kept_for, key.namespace))
            self.queue.add(key)
        return self._pollers[key]

    def _bytes_kept_for(self, namespace: str) -> int:
        return sum(each.answers.total for key, each in self._pollers.items() if key.namespace == namespace)

    def stop(self, key: ClusterKey) -> None:
        self._pollers.pop(key, None)

    def refresh(self, key: ClusterKey) -> None:
        """Polls again now. The view counts as outdated until a poll that begins after this call has ended."""
        if poller := self._pollers.get(key):
            poller.refreshes += 1
            self.queue.add(key)

    def want_actors(self, key: ClusterKey, purpose: str, wanted: bool) -> None:
        """Actors are listed for as long as they are wanted for any purpose, starting now."""
        if poller := self._pollers.get(key):
            if wanted and not poller.actors_wanted_by.get(purpose):
                self.queue.add(key)
            poller.actors_wanted_by[purpose] = wanted

    def on_change(self, key: ClusterKey, changed: Object) -> None:
        """Hosts are made from pods, nodes and notices, so a change to one of those brings a poll."""
        if isinstance(changed, RayCluster):
            self.refresh(key)
        is_notice = isinstance(changed, RLPlan) and changed.holds_notices
        may_be_host = isinstance(changed, Pod) and changed.node is not None
        if key in self._pollers and (is_notice or may_be_host or isinstance(changed, Node)):
            self.queue.add(key)

    async def _poll(self, key: ClusterKey) -> float | None:
        poller, cluster = self._pollers.get(key), self._clients.cache.cluster(key)
        if poller is None or cluster is None:
            return None
        began, before = time.monotonic(), poller.view
        view = await poller.poll(cluster)
        concerns_pods = type(view) is not type(before)
        if isinstance(before, RayView) and isinstance(view, RayView):
            concerns_pods = view.hosts is not before.hosts or view.is_for_steering > before.is_for_steering
        if not (poller.is_at_rest and view == before):
            self._after_poll(key, concerns_pods)

        settings, bound = self._clients.settings, [p for p in self._clients.cache.pods_of(cluster) if p.node]
        # A large cluster takes long to poll, and gets a longer pause.
        fair_pause, pauses = (time.monotonic() - began) / LISTING_SHARE, [settings.poll_interval_seconds]
        if _seconds_out_of_step(view, bound) < settings.settle_timeout_seconds:
            pauses.append(_EAGER_POLL_SECONDS)
        if poller.wants_quick_moves:
            pauses.append(max(_EAGER_POLL_SECONDS, fair_pause))
        if poller.actors_wanted_by.get(EVACUATION):
            pauses += [_EAGER_POLL_SECONDS, max(_EVACUATION_POLL_SECONDS, fair_pause)]
        # Each poll costs time for every pod, so a large cluster's changes are taken together.
        rest = 0 if poller.outdated else min(*pauses, len(bound) / PODS_PER_SECOND)
        await asyncio.sleep(rest)
        return min(pauses) - rest


def _seconds_out_of_step(view: RayView | Outage, bound: Sequence[Pod]) -> float:
    """For how long Ray's nodes have not matched the pods that have nodes. It is infinite if they do."""
    if isinstance(view, Outage):
        return time.time() - view.since if any(pod.head for pod in bound) else math.inf
    is_in_step = view.hosts.workers == sum(not pod.head for pod in bound)
    return math.inf if is_in_step else time.time() - view.workers_changed_at
