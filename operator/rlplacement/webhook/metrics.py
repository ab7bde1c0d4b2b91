"""The webhook's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

DURATION = Histogram(
    "rlplacement_webhook_duration_seconds",
    "Time taken to answer an admission request.",
    ["hook"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
)
REQUESTS = Counter(
    "rlplacement_webhook_requests_total", "Admission requests, by what was done.", ["hook", "outcome"]
)
DIRECT_READS = Counter(
    "rlplacement_webhook_direct_reads_total", "Objects read because the watch did not have them.", ["kind"]
)
ERRORS = Counter("rlplacement_webhook_errors_total", "Failures outside a request.", ["task"])
CERTIFICATE_EXPIRY = Gauge(
    "rlplacement_webhook_certificate_expiry_timestamp_seconds", "When the certificate being served expires."
)
