"""Removes the groups of placements that were deleted while their Ray cluster was out of reach."""

import logging
import time

from rlplacement.api.published import LOCAL_UID_PREFIX
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.poller import Poller
from rlplacement.controller.queue import backoff_seconds
from rlplacement.controller.ray_view import RayView
from rlplacement.reservation.dashboard import RayError
from rlplacement.reservation.orders import release_order
from rlplacement.runtime.kube import PLACEMENTS, PLANS

log = logging.getLogger(__name__)

# These are the first and the longest pause, in seconds.
_PAUSE = 10, 600


class Sweeper:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        # The UIDs of the placements that have left the cluster without releasing their groups.
        self.unreleased: set[str] = set()
        self._sweeps_in_a_row, self._sweep_at = 0, 0.0

    async def due(self, cluster: ClusterKey, ray: RayView, own: set[str]) -> set[str]:
        """The UIDs to sweep, if a sweep is due. `own` are those of the cluster's placements."""
        kube, placements = self._clients.kube, self._clients.cache.placements.within(cluster.namespace)
        owners = {
            each.owner for each in ray.groups if each.owner and not each.owner.startswith(LOCAL_UID_PREFIX)
        }
        if uids := (owners | self.unreleased) - own:
            uids -= {each.uid for each in placements.values()}
        self.unreleased &= uids
        if not uids:
            self._sweeps_in_a_row = 0
            # The placement of a plan that was left to the cluster may not have gone yet.
            for plan in [p for p in self._clients.cache.plans_left_to(cluster) if p.name not in placements]:
                await kube.delete(PLANS.path(plan.namespace, plan.name), uid=plan.uid)
        if not uids or time.monotonic() < self._sweep_at:
            return set()
        # Releasing is final, so the cache is not trusted with it.
        listed = kube.items(PLACEMENTS.path(cluster.namespace), metadata_only=True)
        return uids - {item["metadata"]["uid"] async for item in listed}

    async def sweep(self, poller: Poller, uids: set[str]) -> None:
        """Sweeps pause for ever longer, so that groups which keep coming back cannot starve other jobs."""
        try:
            order = release_order(uids, deadline=self._clients.settings.reserve_timeout_seconds)
            async with poller.turn:
                await poller.carry_out(order)
        except RayError as error:
            log.warning("could not sweep the groups of deleted placements: %s", error)
        else:
            log.info("swept the groups of deleted placements", extra={"uids": sorted(uids)[:20]})
            self.unreleased -= uids
        self._sweeps_in_a_row += 1
        self._sweep_at = time.monotonic() + backoff_seconds(self._sweeps_in_a_row, *_PAUSE)
