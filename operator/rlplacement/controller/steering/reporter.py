"""Says why pods stay gated: in Events on them and on their cluster, and in their placement's status."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlplacement.controller.cache import Cache
from rlplacement.controller.events import post_event
from rlplacement.controller.objects import Object, RayCluster
from rlplacement.controller.status import Event
from rlplacement.controller.steering import metrics
from rlplacement.controller.steering.pods import for_each
from rlplacement.controller.verdict import Verdict
from rlplacement.runtime.kube import RAY_CLUSTERS, Kube
from rlplacement.steering.scene import Hold, Notice, RayPod, Reason

log = logging.getLogger(__name__)

# How long a hold lasts before it is worth reporting: most are over in a moment.
_PATIENCE: dict[Reason, float] = {
    "DoesNotFit": 0,
    "CannotSteer": 0,
    "WaitingForPlacement": 5,
    "WaitingForPods": 20,
    "WaitingForSlot": 45,
}
# The API server keeps an Event for an hour.
_REPEAT_SECONDS = 1800
_REWORD_SECONDS = 30
_MAX_MESSAGE = 4096


class _Reported(NamedTuple):
    reason: Reason
    message: str
    at: float


class Reporter:
    """Speaks for one cluster, and remembers what it has said."""

    def __init__(self, cache: Cache, kube: Kube, namespace: str) -> None:
        self._cache, self._kube, self._namespace = cache, kube, namespace
        # By pod UID.
        self._held_since: dict[str, float] = {}
        self._reported: dict[str, _Reported] = {}
        self._notices: set[Notice] = set()
        self._noted: set[str] = set()

    async def report(
        self, cluster: RayCluster | None, holds: Sequence[Hold], notices: Sequence[Notice], now: float
    ) -> None:
        merged = _merged(holds)
        held = {pod.uid: self._held_since.get(pod.uid, now) for hold in merged for pod in hold.pods}
        metrics.GATED.inc(len(held) - len(self._held_since))
        self._held_since = held
        self._reported = {uid: last for uid, last in self._reported.items() if uid in held}
        lasting = [
            hold for hold in merged if now >= max(held[pod.uid] for pod in hold.pods) + _PATIENCE[hold.reason]
        ]
        self._note(lasting)
        for notice in notices:
            if cluster and notice not in self._notices:
                await self._post(cluster, notice.reason, notice.message)
        self._notices = {notice for notice in notices if notice.reason != "Steered"}
        for hold in lasting:
            await self._report_hold(cluster, hold, now)

    def close(self) -> None:
        metrics.GATED.dec(len(self._held_since))
        self._held_since = {}
        self._note(())

    async def _report_hold(self, cluster: RayCluster | None, hold: Hold, now: float) -> None:
        pods = [pod for pod in hold.pods if self._is_news(pod, hold, now)]
        if not pods:
            return
        self._reported |= {pod.uid: _Reported(hold.reason, hold.message, now) for pod in pods}
        if cluster:
            count = f"{len(hold.pods)} pods stay" if len(hold.pods) > 1 else "1 pod stays"
            await self._post(cluster, hold.reason, f"{count} gated: {hold.message}")
        about = (Object(namespace=self._namespace, name=pod.name, uid=pod.uid) for pod in pods)
        event = _event(hold.reason, hold.message)
        await for_each(about, lambda pod: post_event(self._kube, "v1", "Pod", pod, event))

    def _is_news(self, pod: RayPod, hold: Hold, now: float) -> bool:
        last = self._reported.get(pod.uid)
        if last is None or last.reason != hold.reason:
            return True
        # The numbers in a refusal follow other people's pods, and each report costs an Event a pod.
        gap = _REPEAT_SECONDS if last.message == hold.message else max(_REWORD_SECONDS, len(hold.pods))
        return now >= last.at + min(gap, _REPEAT_SECONDS)

    async def _post(self, cluster: RayCluster, reason: str, message: str) -> None:
        log.info(message, extra={"reason": reason, "namespace": cluster.namespace, "cluster": cluster.name})
        await post_event(self._kube, RAY_CLUSTERS.api_version, "RayCluster", cluster, _event(reason, message))

    def _note(self, holds: Iterable[Hold]) -> None:
        notes = {}
        for hold in sorted(holds, key=lambda hold: -_PATIENCE[hold.reason]):
            # The placement says for itself what is wrong with it, and one of another cluster is not ours.
            for name in {
                pod.steer for pod in hold.pods if pod.steer and hold.reason != "WaitingForPlacement"
            }:
                notes[name] = Verdict(
                    "DoesNotFit" if hold.reason == "DoesNotFit" else "WaitingForWorkers",
                    f"its pods stay gated: {hold.message}",
                )
        for name in self._noted | notes.keys():
            self._cache.set_steering_note(self._namespace, name, notes.get(name))
        self._noted = set(notes)


def _merged(holds: Iterable[Hold]) -> list[Hold]:
    pods: dict[tuple[Reason, str], list[RayPod]] = {}
    for hold in holds:
        pods.setdefault((hold.reason, hold.message), []).extend(hold.pods)
    return [Hold(reason, message, tuple(own)) for (reason, message), own in pods.items()]


def _event(reason: str, message: str) -> Event:
    usual = reason in ("Steered", "WaitingForPods", "WaitingForSlot")
    return Event("Normal" if usual else "Warning", reason, message[:_MAX_MESSAGE])
