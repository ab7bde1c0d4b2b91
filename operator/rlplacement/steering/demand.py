"""Works out whether a placement needs more pods than it has, and whether those can be asked for now."""

from rlplacement.api import names
from rlplacement.api.record import groups_on
from rlplacement.api.spec import PlacementSpec
from rlplacement.steering.observed import Observed


def lacks_pods(observed: Observed, placement: str) -> bool:
    """Whether it could use more pods: for its latest spec, for surplus or spares, or to leave a node."""
    state = observed.placements.get(placement)
    return state is not None and (not state.is_complete or _must_move(observed, placement))


def lacks_pods_despite_edit(observed: Observed, placement: str) -> bool:
    """Whether an edit is pending, and the plan in force could use more pods meanwhile."""
    state = observed.placements[placement]
    if state.reservation is None or state.up_to_date:
        return False
    return not state.without_edit().is_complete or _must_move(observed, placement)


def _must_move(observed: Observed, placement: str) -> bool:
    is_at_risk = any(pod.uid in observed.pods_in_plans for pod in observed.pods_to_evacuate(placement))
    sizers = (observed.groups[observed.table.slots[each].group].sized_by for each in observed.given_up_slots)
    return is_at_risk or placement in sizers or bool(groups_to_rebuild(observed, placement))


def groups_to_rebuild(observed: Observed, placement: str) -> set[str]:
    """The keys of a sized job's broken groups that no replacement in the same slot is going to mend.

    They are on a pod that has no slot, or have not healed in time, as when a node is in another rack now.
    """
    state = observed.placements[placement]
    spec, held = state.spec, state.reservation
    if not (state.broken and held and state.is_sized and isinstance(spec, PlacementSpec)):
        return set()
    slotless = groups_on(held.plan, {at for at, pin in enumerate(held.pins) if pin[0] != names.SLOT_ID})
    overdue = {
        key for key, at in state.broken.items() if observed.now >= at + spec.repair.grace_period_seconds
    }
    return overdue | (slotless & state.broken.keys()) if spec.repair.replan else set()


def awaits_replacements(observed: Observed, placement: str) -> bool:
    """Whether a sized group has lost a pod. Until that has a node, the size stays as it is."""
    return any(map(observed.vacant_slots, observed.groups_sized_by(placement)))


def may_add_pods(observed: Observed, placement: str) -> bool:
    can_grow = observed.placements[placement].is_sized and not observed.cannot_create_workers
    return can_grow and not awaits_replacements(observed, placement)


def knows_pods_of(observed: Observed, placement: str) -> bool:
    """Whether the stored plan or assignment has all pods that the placement is going to use."""
    if isinstance(observed.placements[placement].spec, str) or awaits_replacements(observed, placement):
        return False
    if not lacks_pods(observed, placement):
        return True
    # The pods that a quota refuses stay asked for, so that they come once it is raised.
    assignment = observed.table.assignments.get(placement)
    return assignment is not None and (assignment.is_complete or not observed.cannot_create_workers)


def awaits_assigned_pods(observed: Observed, placement: str) -> bool:
    """Whether the placement will have all that it wants once the pods of its assignment have started."""
    table, live = observed.table, observed.ray.live_slots if observed.ray else ()
    assignment = table.assignments.get(placement)
    hosts = set(assignment.hosts if assignment and assignment.is_complete else ())
    return any(slot.id in hosts for label, slot in table.by_label.items() if label not in live)


def version_of(observed: Observed, placement: str) -> str:
    """This changes with each edit and each new plan, either of which ends an assignment."""
    limits = (f"{name}={group.max_replicas}" for name, group in observed.groups_sized_by(placement).items())
    state = observed.placements[placement]
    revision = state.reservation.revision if state.reservation else 0
    return " ".join([f"{state.uid}/{state.generation}/{revision}", *limits])
