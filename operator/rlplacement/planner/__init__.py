"""Plans a job on an inventory of hosts. Pure: no Kubernetes, no Ray, no clock."""

from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.planning import plan
from rlplacement.planner.validation import validate

__all__ = ["Previous", "Refusal", "plan", "validate"]
