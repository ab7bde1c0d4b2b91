"""Says why pods stay gated: in Events on them and on their cluster, and in their placement's status."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlplacement.controller import metrics
from rlplacement.controller.apply.pods import for_each
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.status import Event, ReadyCondition
from rlplacement.controller.writer import post_event
from rlplacement.steering.reports import ClusterEvent, WaitingPods, WaitReason
from rlplacement.topology.objects import Pod

# Most waits are over in a moment, so one is reported only after it has lasted this long.
_REPORT_AFTER_SECONDS: dict[WaitReason, float] = {
    "DoesNotFit": 0,
    "CannotSteer": 0,
    "WaitingForPlacement": 5,
    "WaitingForPods": 20,
    "WaitingForSlot": 45,
}
# The API server keeps an Event for an hour.
_REPEAT_SECONDS = 1800
_REWORD_SECONDS = 30


class _Reported(NamedTuple):
    reason: WaitReason
    message: str
    at: float


class Reporter:
    """Reports on one cluster, and remembers what it has said so as not to repeat it."""

    def __init__(self, clients: Clients, key: ClusterKey) -> None:
        self._cache, self._kube, self._key = clients.cache, clients.kube, key
        # These two are by pod UID.
        self._waiting_since: dict[str, float] = {}
        self._reported: dict[str, _Reported] = {}
        self._posted: set[ClusterEvent] = set()

    async def report(
        self, waiting: Sequence[WaitingPods], events: Sequence[ClusterEvent], now: float
    ) -> dict[str, ReadyCondition]:
        """Returns what each placement's status should say of its gated pods."""
        merged = _merge_by_message(waiting)
        since = {pod.uid: self._waiting_since.get(pod.uid, now) for each in merged for pod in each.pods}
        metrics.GATED_PODS.inc(len(since) - len(self._waiting_since))
        self._waiting_since = since
        self._reported = {uid: last for uid, last in self._reported.items() if uid in since}
        lasting = [
            each
            for each in merged
            if now >= max(since[pod.uid] for pod in each.pods) + _REPORT_AFTER_SECONDS[each.reason]
        ]
        for event in events:
            if event not in self._posted:
                await self._post_on_cluster(event.reason, event.message)
        self._posted = {event for event in events if event.reason not in ("Steered", "Resized")}
        for each in lasting:
            await self._report_waiting(each, now)
        return _conditions_by_placement(lasting)

    def close(self) -> None:
        metrics.GATED_PODS.dec(len(self._waiting_since))
        self._waiting_since = {}

    async def _report_waiting(self, waiting: WaitingPods, now: float) -> None:
        pods = [pod for pod in waiting.pods if self._is_news(pod, waiting, now)]
        if not pods:
            return
        self._reported |= {pod.uid: _Reported(waiting.reason, waiting.message, now) for pod in pods}
        count = f"{len(waiting.pods)} pods stay" if len(waiting.pods) > 1 else "1 pod stays"
        await self._post_on_cluster(waiting.reason, f"{count} gated: {waiting.message}")
        event = _event(waiting.reason, waiting.message)
        await for_each(pods, lambda pod: post_event(self._kube, pod, event))

    def _is_news(self, pod: Pod, waiting: WaitingPods, now: float) -> bool:
        last = self._reported.get(pod.uid)
        if last is None or last.reason != waiting.reason:
            return True
        # The numbers in a refusal change with other people's pods, and a report costs one Event per pod.
        gap = _REPEAT_SECONDS if last.message == waiting.message else max(_REWORD_SECONDS, len(waiting.pods))
        return now >= last.at + min(gap, _REPEAT_SECONDS)

    async def _post_on_cluster(self, reason: str, message: str) -> None:
        if cluster := self._cache.cluster(self._key):
            await post_event(self._kube, cluster, _event(reason, message))


def _conditions_by_placement(waiting: Iterable[WaitingPods]) -> dict[str, ReadyCondition]:
    """A placement that is missing or invalid needs no word from us."""
    return {
        name: ReadyCondition(
            "DoesNotFit" if each.reason == "DoesNotFit" else "WaitingForWorkers",
            f"its pods stay gated: {each.message}",
        )
        for each in sorted(waiting, key=lambda each: -_REPORT_AFTER_SECONDS[each.reason])
        for name in {pod.steered_for for pod in each.pods}
        if name and each.reason != "WaitingForPlacement"
    }


def _merge_by_message(waiting: Iterable[WaitingPods]) -> list[WaitingPods]:
    pods: dict[tuple[WaitReason, str], list[Pod]] = {}
    for each in (each for each in waiting if each.pods):
        pods.setdefault((each.reason, each.message), []).extend(each.pods)
    return [WaitingPods(reason, message, tuple(own)) for (reason, message), own in pods.items()]


def _event(reason: str, message: str) -> Event:
    usual = reason in ("Steered", "Resized", "WaitingForPods", "WaitingForSlot")
    return Event("Normal" if usual else "Warning", reason, message)
