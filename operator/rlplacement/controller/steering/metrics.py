"""Steering's Prometheus metrics."""

from prometheus_client import Counter, Gauge

STEERED = Counter("rlplacement_steered_pods", "Pods that were sent to a node.")
DELETED = Counter(
    "rlplacement_steering_deleted_pods", "Steered pods that were deleted, to be sent elsewhere."
)
HELD = Gauge("rlplacement_steering_held_pods", "Pods that stay gated for now.")
