"""What goes into a replan, and what comes out when nothing fits."""

from dataclasses import dataclass

from rlplacement.api.plan import Plan


@dataclass(frozen=True)
class Previous:
    """The plan in force. Its hosts are matched to the inventory's by name; a lost one is absent there.

    The inventory counts the resources of its groups as free.
    """

    plan: Plan
    # The keys of groups that cost nothing to rebuild.
    broken: frozenset[str] = frozenset()
    # In a repair every other group must stay exactly as it is; after a spec edit it stays if it can.
    repair: bool = False


@dataclass(frozen=True)
class Refusal:
    reason: str
    # True only where no plan can exist.
    proved: bool
