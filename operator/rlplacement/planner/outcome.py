"""The types that callers see: the previous plan that a replan starts from, and the refusal of a job."""

from dataclasses import dataclass

from rlplacement.api.plan import Plan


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


@dataclass(frozen=True)
class Refusal:
    reason: str
    # True means that no plan exists. False means only that the search found none.
    proved: bool
