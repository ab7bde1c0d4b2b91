"""Sends all of a placement's gated pods, or none."""

from rlplacement.planner import Refusal
from rlplacement.steering.draft import Draft
from rlplacement.steering.planning import plan_nodes
from rlplacement.steering.scene import Hold, Notice, Seat, pods_of
from rlplacement.steering.slots import placement_scope
from rlplacement.steering.triage import Launch
from rlplacement.steering.upkeep import MAX_RETRIES, leaving

# Until a placement is reserved, and for this long after their release, its pods may all be sent anew.
_YOUNG_SECONDS = 900


def launch(draft: Draft, task: Launch) -> None:
    if not draft.can_judge(task.seats):
        return
    outcome = plan_nodes(draft, task.placement, task.seats)
    if not isinstance(outcome, Refusal):
        draft.send(task.seats, outcome)
    elif not _start_over(draft, task):
        draft.holds.append(Hold("DoesNotFit", outcome.reason, pods_of(task.seats)))


def _start_over(draft: Draft, task: Launch) -> bool:
    """Deletes the pods that were released, if the job does not fit around them but would without them."""
    scene, scope = draft.scene, placement_scope(task.placement)
    released = [
        Seat(slot, pod)
        for slot in scene.table.slots.values()
        if (pod := scene.occupant(slot)) and pod.steer == task.placement
    ]
    retries = scene.table.retries.get(scope, 0)
    young = retries or all(scene.now < seat.slot.since + _YOUNG_SECONDS for seat in released)
    replacing = any(seat.slot.node for seat in task.seats)
    if not (released and young and replacing) or scene.reservations or retries >= MAX_RETRIES:
        return False
    with draft.vacating(released):
        if isinstance(plan_nodes(draft, task.placement, [*task.seats, *released]), Refusal):
            return False
    draft.withdraw(leaving(scene, [seat.slot for seat in released]), [scope])
    message = f"{task.placement} no longer fits around the pods that were released, so all are sent anew"
    draft.notices.append(Notice("SteeringAgain", f"{message}; retry {retries + 1} of {MAX_RETRIES}"))
    draft.holds.append(Hold("WaitingForPods", message, pods_of(task.seats)))
    return True
