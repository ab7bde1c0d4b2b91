"""How long a drain waits. The clusters are full, so that no group has anywhere to move to."""

import pytest

from rlplacement.api import names
from tests.simulation.clock import EPOCH
from tests.simulation.drains import Drain, evict
from tests.simulation.manifests import component, node, nodes, placement, pod_spec, ray_cluster, workers
from tests.simulation.test_at_risk import CORDON, DISRUPTED, MARKS, UNCORDON, at_risk, avoid, mark

NODE = "r0-h0"
TRAIN = component("train", gpu=4)
NOTICE = 100


def evacuating(*components, seconds=NOTICE, **fields):
    return placement(*components or [TRAIN], repair={"evacuate": True, "noticeSeconds": seconds}, **fields)


def about(seconds):
    """A drain asks every five seconds."""
    return pytest.approx(seconds + 3, abs=3)


def seconds_left(sim):
    """What drivers are told, or None."""
    move = sim.cluster().ray.published("job")["moves"].get("train-0")
    return move and move["deadline"] - sim.clock.wall_time()


def after(sim, seconds):
    """No controller runs for most of that time, as its polls would make the test slow."""
    sim.run(10).controller.kill()
    sim.run(seconds).start_controller()
    return sim.run(30)


def running(simulate, job=None, *, group=None, **settings):
    sim = simulate(nodes(1), **settings).apply(ray_cluster(group or workers()), job or evacuating())
    sim.wait_for()
    return sim


@pytest.mark.parametrize("steer", [None, "job"])
@pytest.mark.parametrize("cordon", [True, False])
@pytest.mark.parametrize("controller", ["running", "down", "restarted"])
def test_a_drain_waits_until_the_notice_is_up(simulate, steer, cordon, controller):
    sim = running(simulate, group=workers(steer=steer))
    if controller != "running":
        sim.controller.kill()
    drain = Drain(sim, NODE, cordon=cordon)
    if controller == "restarted":
        sim.run(40).start_controller()
    assert drain.wait() == about(NOTICE)


def test_a_controller_that_has_not_seen_the_cordon_does_not_end_its_notice(simulate):
    sim = running(simulate)
    with sim.network.disturb("silent", method="WATCH", path="/nodes"):
        assert Drain(sim, NODE).wait() == about(NOTICE)


def test_an_eviction_without_a_cordon_is_reported(simulate):
    sim = running(simulate)
    refusal = evict(sim, sim.cluster().pod_on(NODE))
    assert refusal == "RLPlacement job is moving its work off this pod, for at most 100 s more"
    assert sim.run_until(lambda: at_risk(sim), 15).startswith(f"{NODE} is losing a pod to an eviction: train")


def test_the_node_takes_pods_again_once_the_evicted_one_is_gone(simulate):
    sim = running(simulate, group=workers(steer="job"))
    Drain(sim, NODE, cordon=False).wait()
    sim.wait_for(reason="Repairing")
    sim.wait_for()
    assert (at_risk(sim), sim.cluster().machines_of("train")) == (None, {NODE})


def test_an_eviction_puts_no_other_pod_of_the_node_at_risk(simulate):
    halves = component("train", workers=2, gpu=2)
    sim = running(simulate, evacuating(halves), group=workers(replicas=2, spec=pod_spec(2, cpu=1)))
    evict(sim, sim.cluster().pods()[0])
    assert len(sim.run_until(lambda: sim.cluster().ray.published("job")["at_risk"], 15)) == 1


@pytest.mark.parametrize("cause", [cause for cause in MARKS if "Accelerated" not in cause])
@pytest.mark.parametrize("seconds_before", [60, 2 * NOTICE])
def test_an_earlier_signal_does_not_spend_the_notice_of_a_drain(simulate, cause, seconds_before):
    sim = running(simulate)
    mark(sim, NODE, MARKS[cause])
    drain = Drain(sim.run(seconds_before), NODE)
    assert seconds_left(sim.run(10)) == pytest.approx(NOTICE - 10, abs=1)
    assert drain.wait() == about(NOTICE)


def test_a_stronger_signal_gives_drivers_a_new_notice(simulate):
    sim = running(simulate)
    mark(sim, NODE, MARKS["reporting GpuMemWatch"])
    assert seconds_left(sim.run(NOTICE + 10)) is None
    mark(sim, NODE, CORDON)
    assert seconds_left(sim.run(10)) == pytest.approx(NOTICE - 10, abs=1)
    mark(sim, NODE, {"spec": {"taints": [DISRUPTED]}})
    assert seconds_left(sim.run(10)) == pytest.approx(NOTICE - 20, abs=1)


@pytest.mark.parametrize(("seconds_later", "cordon"), [(2 * NOTICE, True), (900 + 3600, False)])
def test_an_abandoned_eviction_does_not_spend_the_notice_of_a_later_drain(simulate, seconds_later, cordon):
    sim = running(simulate)
    assert evict(sim, sim.cluster().pod_on(NODE))
    assert Drain(after(sim, seconds_later), NODE, cordon=cordon).wait() == about(NOTICE)


def test_an_evictor_that_tries_only_now_and_then_gets_through(simulate):
    sim = running(simulate)
    assert evict(sim, sim.cluster().pod_on(NODE))
    assert evict(after(sim, 3600), sim.cluster().pod_on(NODE)) is None


def tainted(key):
    return {"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}


@pytest.mark.parametrize("controller", ["running", "down"])
@pytest.mark.parametrize(
    ("signal", "seconds"),
    [
        (tainted("aws-node-termination-handler/spot-itn"), 100),
        (tainted("ToBeDeletedByClusterAutoscaler"), 100),
        (MARKS["reporting AcceleratedHardwareReady=False"], 570),
        ({"metadata": {"labels": {"cloud.google.com/scheduled-maintenance-time": str(EPOCH + 1300)}}}, None),
    ],
)
def test_a_notice_is_no_longer_than_its_cause_allows(simulate, signal, seconds, controller):
    sim = running(simulate, evacuating(seconds=900))
    seconds = seconds or 1300 - sim.now
    if controller == "down":
        sim.controller.kill()
    mark(sim, NODE, signal)
    drain = Drain(sim, NODE)
    if controller == "running":
        assert seconds_left(sim.run(10)) == pytest.approx(seconds - 10, abs=1)
    assert drain.wait() == about(seconds)


def test_a_node_that_outlives_its_expected_end_gives_a_whole_notice(simulate):
    sim = running(simulate)
    mark(sim, NODE, MARKS["reporting AcceleratedHardwareReady=False"])
    assert Drain(sim.run(600), NODE).wait() == about(NOTICE)


def test_drivers_are_not_promised_more_time_than_a_deleted_pod_has(simulate):
    sim = running(simulate, evacuating(seconds=900))
    sim.kubelets.termination_seconds = 30
    sim.cluster().delete_pod(sim.cluster().pod_on(NODE))
    assert 0 < seconds_left(sim.run(10)) <= 20


def test_a_drain_that_was_called_off_leaves_the_next_its_whole_notice(simulate):
    sim = running(simulate)
    first = Drain(sim, NODE)
    sim.run(50)
    first.abort()
    mark(sim, NODE, UNCORDON)
    assert at_risk(sim.run(500)) is None
    assert Drain(sim, NODE).wait() == about(NOTICE)


def test_the_hold_ends_as_soon_as_the_plan_leaves_the_pod(simulate):
    sim = running(simulate, evacuating(seconds=900), group=workers(replicas=2))
    drain = Drain(sim, NODE)
    assert not sim.run(20).deleted_pods
    sim.apply(node("new", labels={"pool": "new"})).run_until(lambda: len(sim.cluster().ray_workers()) == 2)
    moved = component("train", gpu=4, nodeSelector={"matchLabels": {"pool": "new"}})
    sim.apply(evacuating(moved, seconds=900)).wait_for()
    assert drain.wait(timeout=5) < 100


@pytest.mark.parametrize("change", ["deleted", "evacuate off", "webhook down"])
def test_the_hold_ends_with_its_reason(simulate, change):
    sim = running(simulate)
    drain = Drain(sim, NODE)
    sim.run(20).controller.kill()
    if change == "deleted":
        sim.delete("rlplacements", "job")
    elif change == "evacuate off":
        sim.apply(placement(TRAIN))
    else:
        sim.webhook.up = False
    assert drain.wait() == about(20)


def test_only_the_pod_with_bundles_is_held(simulate):
    """Beside it are an idle worker, the head, somebody else's pod, and a worker that does not evacuate."""
    small, head = pod_spec(1, cpu=1), {"spec": pod_spec(0, cpu=1) | {"nodeName": NODE}}
    job = component("train", gpu=1)
    sim = simulate(nodes(1)).apply(ray_cluster(workers(replicas=2, spec=small), head=head), evacuating(job))
    sim.apply(
        ray_cluster(workers(spec=small), name="theirs"),
        placement(job, name="theirs", clusterRef={"name": "theirs"}),
    )
    sim.occupy(NODE, gpus=1)
    sim.wait_for("job"), sim.wait_for("theirs")
    plan = sim.cluster().plan()
    drain = Drain(sim, NODE)
    drain.wait()
    held = [name for name, seconds in drain.waited.items() if seconds > 1]
    assert (len(drain.waited), held) == (5, [plan.hosts[plan.groups[0].bundles[0].host].name])


def test_a_head_with_bundles_is_not_held(simulate):
    job = evacuating(component("env", cpu=1), useHead=True)
    sim = simulate().apply(ray_cluster(), job)
    sim.wait_for()
    assert sim.cluster().machines_of("env") == {"system"}
    assert evict(sim, sim.cluster().pods("head")[0]) is None


def test_a_dry_run_is_not_held_and_starts_no_notice(simulate):
    sim = running(simulate)
    assert evict(sim, sim.cluster().pod_on(NODE), dry_run=True) is None
    assert sim.run(30).get("rlplans", names.notice_table_name(sim.cluster().uid)) is None


def test_no_tenant_holds_a_node_past_the_cap(simulate):
    """It asks for a day, and tries to start the notice afresh with its own annotation."""
    sim = running(simulate, evacuating(seconds=86_400), max_notice_seconds=120)
    avoid(sim, NODE)
    drain = Drain(sim.run(1), NODE, cordon=False)
    for text in [None, NODE] * 5:
        avoid(sim.run(10), text)
    assert drain.wait() == about(120)


def test_many_pods_that_are_evicted_at_once_all_get_their_notice(simulate):
    quarters = component("train", workers=4, gpu=1)
    sim = running(simulate, evacuating(quarters), group=workers(replicas=4, spec=pod_spec(1, cpu=1)))
    drain = Drain(sim, NODE, cordon=False)
    drain.wait()
    assert list(drain.waited.values()) == [about(NOTICE)] * 4


def test_a_notice_that_cannot_be_stored_holds_nothing(simulate):
    sim = running(simulate)
    mark(sim, NODE, CORDON)
    with sim.network.disturb(403, method="POST", path="/rlplans"):
        assert Drain(sim, NODE).wait() < 1
