"""The chart's alerts, checked and evaluated by Prometheus's own promtool."""

import json
import re

import pytest

from e2e.cluster import programs
from e2e.cluster.programs import CommandFailed
from tests.paths import ROOT
from tests.unit.test_public_names import metrics


@pytest.fixture(scope="module")
def rule_file(render):
    def spec(**values):
        objects = render({"prometheusRule": {"enabled": True, **values}})
        return objects["PrometheusRule", "rlplacement", "ops"]["spec"]

    return spec


def rules_in(spec):
    return {rule["alert"]: rule for group in spec["groups"] for rule in group["rules"]}


def metrics_in(queries):
    return {name.removesuffix("_total") for name in re.findall(r"rlplacement_\w+", str(queries))}


def of(placement, metric, pod="a"):
    return f'rlplacement_{metric}{{namespace="team", placement="{placement}", pod="{pod}"}}'


def firing(alert, *placements):
    labels = [f'alertname="{alert}", namespace="team", placement="{each}"' for each in placements]
    return labels or [f'alertname="{alert}"']


# Each case has series with one sample a minute, and by minute all the alerts that fire then.
LEADING = {'rlplacement_leader{pod="b"}': "1x60"}
CASES = {
    "not Ready for long, across a restart of the controller": (
        LEADING
        | {
            of("stuck", "ready"): "0x8 stale",
            of("stuck", "ready", pod="b"): "_x7 0x13 1x10",
            of("repaired", "ready"): "0x10 1 0x10 1x10",
            of("finished", "ready"): "0x10 stale",
            of("lagging", "ready"): "0x30",
            of("lagging", "ready", pod="b"): "1x30",
        },
        {14: [], 16: firing("RLPlacementNotReady", "stuck"), 23: []},
    ),
    "at risk, once for both replicas": (
        LEADING
        | {of("job", "nodes_at_risk", pod): "0 0 2 2 2 0" for pod in "ab"}
        | {of("safe", "nodes_at_risk"): "0x5"},
        {2: [], 4: firing("RLPlacementAtRisk", "job"), 5: []},
    ),
    "no spare left": (
        LEADING
        | {
            of("none", "spare_hosts"): "0x20",
            of("none", "missing_spare_hosts"): "2x20",
            of("some", "spare_hosts"): "1x20",
            of("some", "missing_spare_hosts"): "1x20",
            of("made-up", "spare_hosts"): "0x5 1x15",
            of("made-up", "missing_spare_hosts"): "1x5 0x15",
        },
        {9: [], 11: firing("RLPlacementNoSpareLeft", "none")},
    ),
    "stalled now, or between two scrapes": (
        LEADING
        | {of("hung", "stalled", pod): "0 0 1 1 0x30" for pod in "ab"}
        | {
            'rlplacement_incidents_total{namespace="team", placement="brief", cause="Stalled"}': "0x5 1x30",
            'rlplacement_incidents_total{namespace="team", placement="old", cause="Stalled"}': "_x3 4x30",
            'rlplacement_incidents_total{namespace="team", placement="hit", cause="PodLost"}': "0x5 1x30",
        },
        {1: [], 3: firing("RLPlacementStalled", "hung"), 8: firing("RLPlacementStalled", "brief"), 25: []},
    ),
    "gated pods, which only the leader counts": (
        LEADING
        | {
            'rlplacement_steering_gated_pods{pod="a"}': "0x30",
            'rlplacement_steering_gated_pods{pod="b"}': "3x20 0",
        },
        {14: [], 16: firing("RLPlacementPodsGated"), 22: []},
    ),
    "unlabelled pods": (
        LEADING | {f'rlplacement_unlabelled_pods{{pod="{pod}"}}': "0 1x10 0" for pod in "ab"},
        {5: [], 7: firing("RLPlacementPodsUnlabelled"), 13: []},
    ),
    "a standby takes over, then loses the Lease, then is gone": (
        {'rlplacement_leader{pod="a"}': "1x3 stale", 'rlplacement_leader{pod="b"}': "0x4 1x4 0x10 stale"},
        {9: [], 14: [], 16: firing("RLPlacementNoLeader"), 30: firing("RLPlacementNoLeader")},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("series", "expected"), CASES.values(), ids=CASES)
def test_an_alert_fires_when_it_should_and_no_other_does(rule_file, tmp_path, series, expected):
    checks = [
        {
            "expr": 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in alerts],
        }
        for minute, alerts in expected.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "rules.yaml").write_text(json.dumps(rule_file()))
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [test]}))
    assert "SUCCESS" in programs.call(programs.promtool(), "test", "rules", tmp_path / "test.yaml")


@pytest.mark.slow
def test_promtool_accepts_the_rules_with_any_values(rule_file, tmp_path):
    labels = {"severity": "page", "team": "rl"}
    spec = rule_file(notReadyFor="1h30m", alertLabels=labels, disabled=["RLPlacementAtRisk"])
    (tmp_path / "rules.yaml").write_text(json.dumps(spec))
    assert "6 rules found" in programs.call(programs.promtool(), "check", "rules", tmp_path / "rules.yaml")
    rules = rules_in(spec)
    assert rules["RLPlacementNotReady"]["for"] == "1h30m"
    assert [rule["labels"] for rule in rules.values()] == [labels] * 6


def test_they_are_off_by_default_and_a_misspelt_name_is_refused(render, rule_file):
    assert "PrometheusRule" not in {kind for kind, *_ in render()}
    with pytest.raises(CommandFailed, match='no alert "AtRisk"; expected one of: RLPlacementNotReady'):
        rule_file(disabled=["AtRisk"])


def test_each_alert_reads_metrics_that_exist_and_has_an_entry_on_the_troubleshooting_page(rule_file):
    rules = rules_in(rule_file())
    assert metrics_in([each["expr"] for each in rules.values()]) <= set(metrics())
    page = (ROOT / "docs/tasks/troubleshooting.md").read_text()
    assert re.findall(r"^\| `(RLPlacement\w+)` \|", page, re.M) == list(rules)


def test_prometheus_is_told_to_keep_a_placements_namespace(render):
    monitor = render({"serviceMonitor": {"enabled": True}})["ServiceMonitor", "rlplacement", "ops"]
    assert monitor["spec"]["endpoints"][0]["honorLabels"]
