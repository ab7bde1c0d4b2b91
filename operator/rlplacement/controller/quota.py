"""Caps the memory that the leader gives to one namespace, whose tenant can make any number of clusters.

What is kept already stays. Only what would add to it is refused, so nothing that runs is torn down.
"""

from collections.abc import Callable, Mapping

from rlplacement.api.memory import bytes_in_memory
from rlplacement.api.record import Reservation
from rlplacement.controller.objects import RLPlan
from rlplacement.controller.subprocesses import OverLimit
from rlplacement.reservation.dashboard import RayError

MAX_ANSWERS_MIB = 256
MAX_PLANS_MIB = 128
# This is for one list of a namespace's pods, as the API server sends it.
MAX_POD_LIST_MIB = 256
# An answer up to this size is always taken, so that a full namespace leaves its small clusters in peace.
_SMALL_ANSWER_BYTES = 64 * 2**10
_MIB = 2**20


class KeptAnswers:
    """The bytes of one Ray cluster's answers that are in use, by what was asked."""

    def __init__(self, namespace_total: Callable[[], int]) -> None:
        self._namespace_total = namespace_total
        self._latest: dict[str, int] = {}
        # Until a poll has succeeded, what was made from an earlier answer is still held.
        self._largest: dict[str, int] = {}

    @property
    def total(self) -> int:
        return sum(self._largest.values())

    def add(self, question: str, size: int) -> None:
        """Raises RayError if the namespace has no room for the answer, which must then be dropped."""
        growth = max(0, size - self._largest.get(question, 0))
        if (
            growth
            and size > _SMALL_ANSWER_BYTES
            and self._namespace_total() + growth > MAX_ANSWERS_MIB * _MIB
        ):
            raise RayError(
                f"the answers of this namespace's Ray clusters would take more than {MAX_ANSWERS_MIB} MiB of "
                "the controller's memory; delete a cluster, or move one to another namespace"
            )
        self._latest[question] = size
        self._largest[question] = self._largest.get(question, 0) + growth

    def drop(self, question: str) -> None:
        self._latest.pop(question, None)

    def forget_earlier(self) -> None:
        self._largest = dict(self._latest)


def check_room_for_plan(new: Reservation, name: str, stored: Mapping[str, RLPlan], *, mends: bool) -> None:
    """Raises OverLimit if a placement's new plan is larger than its old one, and the namespace has no room.

    A plan that `mends` a running job may go over the cap. It is not exempt, because it may start from what
    is published in Ray, which the tenant can write.
    """
    size, most = bytes_in_memory(new), MAX_PLANS_MIB * (2 if mends else 1)
    others = sum(each.size for key, each in stored.items() if key != name)
    if others + size > most * _MIB and (name not in stored or size > stored[name].size):
        raise OverLimit(
            f"the plans of this namespace would take more than {most} MiB of the controller's memory"
        )
