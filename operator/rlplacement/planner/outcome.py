"""The types that callers see: the previous plan that a replan starts from, and the refusal of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlplacement.api.plan import Plan
from rlplacement.api.rows import NONE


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

    def groups_in_use(self) -> set[int]:
        """The positions of the groups that have a worker of a replica that is not given up."""
        found = set()
        for each in self.plan.components:
            staying = set(self.replicas.get(each.name, each.replica_numbers))
            pairs = zip(each.rows.column("replica").numbers, each.rows.column("group").numbers, strict=True)
            found |= {group for replica, group in pairs if replica in staying}
        return found - {NONE}


@dataclass(frozen=True)
class Refusal:
    reason: str
    # True means that no plan exists. False means only that the search found none.
    proved: bool
