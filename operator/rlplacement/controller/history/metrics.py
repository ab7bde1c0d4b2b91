"""The metrics of the stored histories. Every replica reports them, and a restart resets none."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rlplacement.api.history import Total
from rlplacement.api.incidents import is_stalled, training_share
from rlplacement.api.progress import Cause
from rlplacement.controller.cache import Cache

_GAUGES = {
    "training_share": "The share of a job's GPU time that was spent training.",
    "stalled": "1 from when a job is found stalled until it trains again, else 0.",
    "step": "A job's last step.",
    "checkpoint_step": "The step of a job's last checkpoint.",
}
_COUNTERS = {
    "incidents": "Incidents that have settled.",
    "lost_steps": "The finished steps that they undid.",
    "lost_gpu_seconds": "The GPU time that they cost.",
}


def history_metrics(cache: Cache) -> Iterator[Metric]:
    labels, now = ["namespace", "placement"], time.time()
    gauges = [GaugeMetricFamily(f"rlplacement_{name}", text, labels=labels) for name, text in _GAUGES.items()]
    counters = [
        CounterMetricFamily(f"rlplacement_{name}", text, labels=[*labels, "cause"])
        for name, text in _COUNTERS.items()
    ]
    for placement in cache.placements:
        if (history := cache.history_of(placement)) is None:
            continue
        key, report = [placement.namespace, placement.name], history.progress
        reported = (is_stalled(history), report.step, report.checkpoint) if report else (None, None, None)
        for gauge, value in zip(gauges, (training_share(history, now), *reported), strict=True):
            if value is not None:
                gauge.add_metric(key, float(value))
        # Prometheus sees no increase in a series that begins at 1, so each cause has one from the start.
        for cause in get_args(Cause):
            total = history.totals.get(cause, Total())
            values = total.incidents, total.steps_lost, total.gpu_seconds_lost
            for counter, amount in zip(counters, values, strict=True):
                counter.add_metric([*key, cause], amount)
    yield from (*gauges, *counters)
