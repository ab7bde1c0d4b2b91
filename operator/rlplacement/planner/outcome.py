"""The types that callers see: the previous plan that a replan starts from, and the refusal of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rlplacement.api.plan import Plan

# A component's name, and the number of one of its replicas.
Replica = tuple[str, int]


@dataclass(frozen=True)
class Previous:
    """The plan in force. Its hosts are matched to the inventory by name, so a lost host is simply absent.

    The inventory must count the resources of this plan's groups as free.
    """

    plan: Plan
    # The keys of the broken groups, which cost nothing to rebuild.
    broken: frozenset[str] = frozenset()
    # In a repair every other group must stay exactly as it is; after a spec edit it stays if it can.
    repair: bool = False
    # By component, the rising numbers of the replicas to plan. The plan's other replicas are given up.
    replicas: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The names of the hosts that are kept as spares, which a plan on pods goes on using if it can.
    spares: frozenset[str] = frozenset()

    @cached_property
    def broken_groups(self) -> list[int]:
        """The positions of the broken groups."""
        return [at for at, (key, _) in enumerate(self.plan.groups) if key in self.broken]

    def groups_in_use(self) -> set[int]:
        """The positions of the groups that have a worker of a replica that is not given up."""
        numbers = {name: set(own) for name, own in self.replicas.items()}
        pairs = groups_of_replicas(self.plan).items()
        return {at for (name, number), own in pairs if number in numbers.get(name, [number]) for at in own}


def groups_of_replicas(plan: Plan) -> dict[Replica, set[int]]:
    found = {}
    for each in plan.components if plan.groups else ():
        size, groups = each.replica_size, each.rows.column("group").numbers
        for at, number in enumerate(each.replica_numbers):
            found[each.name, number] = set(groups[at * size : (at + 1) * size])
    return found


@dataclass(frozen=True)
class Refusal:
    reason: str
    # True means that no plan exists. False means only that the search found none.
    proved: bool
    # Whether the reason has only the cause. `refusal.explanation` completes such a reason, or an empty one.
    is_brief: bool = False
