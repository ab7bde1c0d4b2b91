"""The driver on real Ray. Where the operator would speak, a test edits what is published."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.experimental import internal_kv

import rlplacement
from rlplacement.api.published import KV_NAMESPACE, published_key
from rlplacement.client import connection
from tests.ray.client_scenarios import GPUS, SCENARIOS, add_nodes, connect_to, job, start, whereabouts
from tests.raylab import RayLab
from tests.waiting import wait_until

ONE_CPU = job({"name": "env"})


@pytest.fixture(scope="module", autouse=True)
def lab():
    with RayLab(fast_failure=True) as lab:
        add_nodes(lab)
        connect_to(lab.address)
        yield lab
        ray.shutdown()


def publish(name, **fields):
    """Changes fields of what is published, and returns what they were."""
    key = published_key(name)
    value = json.loads(internal_kv._internal_kv_get(key, namespace=KV_NAMESPACE))
    internal_kv._internal_kv_put(key, json.dumps(value | fields), namespace=KV_NAMESPACE)
    return {field: value[field] for field in fields}


def engines(replicas):
    return job({"name": "rollout", "replicas": replicas, "workers": GPUS, "resources": {"gpu": 1}})


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario):
    scenario()


def test_a_waiting_driver_logs_each_reason_once_and_goes_on_when_ready(caplog):
    def logged():
        return [record.getMessage() for record in caplog.records if record.name == "rlplacement"]

    with rlplacement.reserve("late", ONE_CPU), ThreadPoolExecutor() as threads:
        ready = publish("late", ready=False, reason="DoesNotFit", message="needs 2 racks")
        waiting = threads.submit(rlplacement.connect, "late", timeout=120)
        wait_until(logged, "the first reason")
        publish("late", message="needs 1 rack")
        wait_until(lambda: len(logged()) > 1, "the second reason")
        publish("late", **ready)
        assert list(waiting.result()) == ["env"]
    assert logged() == [
        f"placement 'late' is not ready: DoesNotFit: needs {racks}; waiting"
        for racks in ("2 racks", "1 rack")
    ]


@pytest.mark.parametrize(
    ("reason", "options", "kind"),
    [
        ("DoesNotFit", {"timeout": 0.2}, rlplacement.Refused),
        ("InvalidSpec", {"timeout": None, "fail_fast": True}, rlplacement.Refused),
        ("WaitingForWorkers", {"timeout": 0.2, "fail_fast": True}, rlplacement.NotReady),
    ],
)
def test_the_operators_reason_reaches_the_driver(reason, options, kind):
    with rlplacement.reserve("no", ONE_CPU):
        publish("no", ready=False, reason=reason, message="the details", plan=None)
        with pytest.raises(rlplacement.NotReady, match=f"{reason}: the details") as raised:
            rlplacement.connect("no", **options)
    assert type(raised.value) is kind


def test_a_misspelt_name_is_told_the_names_there_are():
    with rlplacement.reserve("grpo", ONE_CPU), pytest.raises(rlplacement.NotReady, match=r"it has grpo$"):
        rlplacement.connect("gpro", timeout=0)


def test_a_refused_edit_stops_only_the_driver_that_asks_for_it(caplog):
    with rlplacement.reserve("edit", ONE_CPU) as placement:
        with pytest.raises(rlplacement.NotReady, match="at generation 1, not 2"):
            rlplacement.connect("edit", timeout=0, min_generation=2)
        publish("edit", observed_generation=2, reason="DoesNotFit", message="too big")
        with caplog.at_level(logging.WARNING):
            assert rlplacement.connect("edit", timeout=0).generation == 1
        assert "generation 2 is DoesNotFit: too big" in caplog.text
        assert placement.wait_for_change(timeout=0) is None
        with pytest.raises(rlplacement.Refused, match="too big"):
            rlplacement.connect("edit", timeout=0, min_generation=2)


@pytest.mark.parametrize("group_id", [None, "ab" * 18], ids=["removed", "never seen"])
def test_ready_is_not_believed_when_a_group_is_missing(group_id):
    with rlplacement.reserve("gone", ONE_CPU) as placement:
        if group_id:
            publish("gone", groups={placement.plan.groups[0].key: group_id})
        else:
            ray.util.remove_placement_group(placement["env"][0].group)
        with pytest.raises(rlplacement.NotReady, match="is REMOVED in Ray"):
            rlplacement.connect("gone", timeout=0)


def test_a_later_format_asks_for_an_upgrade():
    with rlplacement.reserve("future", ONE_CPU):
        publish("future", format=99)
        with pytest.raises(rlplacement.PlacementError, match="upgrade rlplacement"):
            rlplacement.connect("future", timeout=0)
        with pytest.raises(rlplacement.NotReady):
            rlplacement.connect("another", timeout=0)


def test_the_operators_placement_is_never_taken_over_or_released():
    with rlplacement.reserve("owned", ONE_CPU):
        local = publish("owned", uid="0f8fad5b-d9cb-469f-a165-70867728950e")
        with pytest.raises(rlplacement.PlacementError, match="belongs to the operator"):
            rlplacement.reserve("owned", engines(1))
        with rlplacement.connect("owned", fallback=engines(1)) as placement:
            placement.release()
        assert list(rlplacement.connect("owned", timeout=0)) == ["env"]
        publish("owned", **local)


def test_the_fallback_is_reserved_only_where_no_operator_can_come(monkeypatch):
    with rlplacement.connect("either", fallback=ONE_CPU) as placement:
        assert list(placement) == ["env"]
    # This head has the variable, as one of KubeRay's has its own.
    monkeypatch.setattr(connection, "_KUBERAY_VARIABLE", "RAY_USAGE_STATS_ENABLED")
    with pytest.raises(rlplacement.NotReady, match="Released"):
        rlplacement.connect("either", fallback=ONE_CPU, timeout=0)


def test_a_missing_profiler_is_named():
    with (
        rlplacement.reserve("profiled", ONE_CPU) as placement,
        pytest.raises(rlplacement.PlacementError, match="'no-such-nsys' is not installed on"),
    ):
        placement["env"].with_profiler("no-such-nsys profile")


def test_a_folder_that_cannot_hold_the_logs_is_named():
    with rlplacement.reserve("logged", ONE_CPU) as placement:
        for folder in ("logs", "", "~/logs"):
            with pytest.raises(ValueError, match=f"an absolute path, not '{folder}'"):
                placement["env"].with_logs(folder)
        with pytest.raises(ray.exceptions.RayError, match="Not a directory: '/dev/null/"):
            start(placement["env"].with_logs("/dev/null/logs"))


def test_edits_and_a_repair_are_listed_and_spare_the_other_replicas(lab):
    with rlplacement.reserve("week", engines(1)) as first:
        [actor], _ = start(first["rollout"][:1])
        assert rlplacement.reserve("week", engines(1)).revision == first.revision
        with pytest.raises(rlplacement.Refused, match="rollout"):
            rlplacement.reserve("week", engines(4))
        assert first.wait_for_change(timeout=0) is None

        rlplacement.reserve("week", engines(2))
        grown = first.wait_for_change(timeout=60)
        second = grown.placement["rollout"].replicas[1]
        assert (grown.added, grown.removed, grown.rebuilt, grown.healed) == (second.workers, (), (), ())
        assert grown.placement.generation == 2

        lab.kill(next(node for node in lab.nodes if node.id == second[0].node_id))
        assert grown.placement.lost() == second.workers
        with pytest.raises(rlplacement.NotReady, match=f"the host {second[0].host} is lost"):
            rlplacement.connect("week", timeout=0)
        with pytest.raises(rlplacement.PlacementError, match="no longer where"):
            second[0].gpu_ids()

        rlplacement.reserve("week", engines(2))
        repaired = grown.placement.wait_for_change(timeout=60)
        assert repaired.rebuilt == repaired.placement["rollout"].replicas[1].workers
        assert repaired.placement.generation == 2
        assert ray.get(actor.call.remote(whereabouts), timeout=60)["host"] == first["rollout"][0].host
