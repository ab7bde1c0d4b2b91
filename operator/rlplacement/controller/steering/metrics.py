"""Steering's Prometheus metrics."""

from prometheus_client import Counter, Gauge

SENT = Counter("rlplacement_steering_sent_pods", "Pods whose gate was lifted, each for one node.")
DELETED = Counter(
    "rlplacement_steering_deleted_pods", "Steered pods that were deleted, to be sent elsewhere."
)
GATED = Gauge("rlplacement_steering_gated_pods", "Pods that stay gated for now.")
