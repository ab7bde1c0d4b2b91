"""What steering tells users: why pods stay gated, and what it did or gave up."""

from typing import Literal, NamedTuple

from rlplacement.topology.objects import Pod

WaitReason = Literal["WaitingForPods", "WaitingForPlacement", "WaitingForSlot", "CannotSteer", "DoesNotFit"]


class WaitingPods(NamedTuple):
    """Pods that stay gated for now, and why."""

    reason: WaitReason
    message: str
    pods: tuple[Pod, ...]


class ClusterEvent(NamedTuple):
    """Something that steering did or gave up, to be posted as an Event on the RayCluster."""

    reason: Literal[
        "Steered",
        "SteeringAgain",
        "SteeringGaveUp",
        "MovingPods",
        "CannotEvict",
        "ReplacingPod",
        "TakingOverSlot",
        "Resized",
        "GaveNodesBack",
    ]
    message: str
