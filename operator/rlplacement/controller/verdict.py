"""What we have to say about a placement, in its status and inside Ray."""

from dataclasses import dataclass

from rlplacement.api.status import Reason


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    message: str = ""
    # Drivers may use the plan in force. That can be so while the latest spec is refused.
    serving: bool = False


RESERVED = Verdict("Reserved", serving=True)
