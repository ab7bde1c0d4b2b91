"""The chart's Grafana dashboard, whose queries are evaluated by Prometheus's own promtool."""

import json

import pytest

from e2e.cluster import programs
from tests.unit.chart.test_alerts import metrics_in
from tests.unit.test_public_names import metrics

JOB = '{namespace="team", placement="job"}'
GAUGES = {
    "training_share": 0.75,
    "step": 130,
    "checkpoint_step": 120,
    "ready": 1,
    "stalled": 0,
    "spare_hosts": 2,
    "nodes_at_risk": 3,
}
# Each was this before the hour that is shown, and rises by the second number in it.
COUNTERS = {"incidents": (5, 2), "lost_gpu_seconds": (900, 640), "lost_steps": (40, 14)}
SHOWN = {
    "GPU time spent training": [(JOB, 0.75)],
    "Steps": [(JOB, 130), (JOB, 120)],
    "Incidents": [('{cause="NodeLost"}', 2)],
    "GPU time lost": [('{cause="NodeLost"}', 640)],
    "Steps lost": [('{cause="NodeLost"}', 14)],
    "Ready": [(JOB, 1)],
    "Stalled": [(JOB, 0)],
    "Spares, and nodes at risk": [(JOB, 2), (JOB, 3)],
}


@pytest.fixture(scope="module")
def dashboard(render):
    found = render({"grafanaDashboard": {"enabled": True}})["ConfigMap", "rlplacement-dashboard", "ops"]
    assert found["metadata"]["labels"]["grafana_dashboard"] == "1"
    return json.loads(found["data"]["rlplacement.json"])


def series():
    """Replica a is replaced by c just as the counters rise, and b runs on. The other job is not selected."""
    for placement in ("job", "other"):
        labels = f'namespace="team", placement="{placement}"'
        for name, value in GAUGES.items():
            yield from ((f'rlplacement_{name}{{{labels}, pod="{pod}"}}', f"{value}x70") for pod in "bc")
        for name, (old, rise) in COUNTERS.items():
            before, after = f"{old}x39", f"{old + rise}x30"
            for pod, values in {
                "a": f"{before} stale",
                "b": f"{before} {after}",
                "c": f"_x40 {after}",
            }.items():
                yield f'rlplacement_{name}_total{{{labels}, cause="NodeLost", pod="{pod}"}}', values
            yield f'rlplacement_{name}_total{{{labels}, cause="Edited", pod="b"}}', "3x70"


@pytest.mark.slow
def test_each_panel_shows_the_chosen_job_once_however_many_replicas_report_it(dashboard, tmp_path):
    assert [panel["title"] for panel in dashboard["panels"]] == list(SHOWN)
    checks = []
    for panel in dashboard["panels"]:
        for target, (labels, value) in zip(panel["targets"], SHOWN[panel["title"]], strict=True):
            query = target["expr"]
            for variable, text in {"$namespace": "(team|x)", "$placement": "job", "$__range": "1h"}.items():
                query = query.replace(variable, text)
            # `increase` extends its samples to the ends of the range, which adds up to a sixtieth.
            expr = f"abs(({query}) - {value}) <= bool {value / 50}"
            checks.append({"expr": expr, "eval_time": "70m", "exp_samples": [{"labels": labels, "value": 1}]})
    inputs = [{"series": name, "values": values} for name, values in series()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in programs.call(programs.promtool(), "test", "rules", tmp_path / "test.yaml")


def test_it_is_off_by_default_and_reads_metrics_that_exist(dashboard, render):
    assert ("ConfigMap", "rlplacement-dashboard", "ops") not in render()
    assert metrics_in(dashboard) <= set(metrics())
    assert all(panel["gridPos"].keys() == set("xywh") for panel in dashboard["panels"])
