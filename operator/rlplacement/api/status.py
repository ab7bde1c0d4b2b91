"""The status of an RLPlacement: conditions and a summary, never the plan itself."""

from collections.abc import Mapping
from typing import Any, Literal

from rlplacement.api.fields import Model

Reason = Literal[
    "Reserved",
    "WaitingForCluster",
    "WaitingForWorkers",
    "DoesNotFit",
    "Reserving",
    "Repairing",
    "RayUnreachable",
    "InvalidSpec",
    "Released",
    "UnsupportedRay",
    "UnreadablePlan",
]


class Condition(Model):
    """One aspect of the placement's state."""

    type: str
    """Ready, Degraded, AtRisk or Sized."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    observed_generation: int
    """The generation of the spec that was judged."""
    last_transition_time: str
    """When `status` last changed."""


class ComponentStatus(Model):
    """Where one component is."""

    name: str
    """The component's name."""
    workers: int
    """Its workers, over all replicas."""
    domains: dict[str, int] = {}
    """The domains that it spans at each level."""


class PlanStatus(Model):
    """A summary of the plan in force."""

    generation: int
    """The generation of the spec that it was made for."""
    revision: int
    """Rises with each new plan, repairs included."""
    workers: int
    """The workers placed."""
    gpus: int
    """The GPUs reserved."""
    groups: int
    """The placement groups."""
    domains: dict[str, int] = {}
    """The domains that the job spans at each level."""
    optimal: bool
    """Whether the plan was proved the best when it was made."""
    components: tuple[ComponentStatus, ...] = ()
    """Where each component is."""


class PlacementStatus(Model):
    """What the controller last saw."""

    observed_generation: int | None = None
    """The generation of the spec that was judged."""
    conditions: tuple[Condition, ...] = ()
    """Ready, Degraded and AtRisk, and Sized if a worker group is sized by the placement."""
    cluster: str | None = None
    """The RayCluster in use."""
    plan: PlanStatus | None = None
    """A summary of the plan in force."""
    replicas: int | None = None
    """The replicas that are placed and not broken: of the scaled component, or else of all components."""
    wanted_replicas: int | None = None
    """The replicas that the spec asks for, counted in the same way."""
    nodes_at_risk: int | None = None
    """The plan's nodes that may go soon. The condition AtRisk names them."""
    selector: str | None = None
    """The label selector of the cluster's worker pods, which a HorizontalPodAutoscaler asks for."""


def condition_of(status: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Returns the condition of this type from a status as plain data, or an empty mapping."""
    return next((each for each in status.get("conditions") or () if each["type"] == kind), {})
