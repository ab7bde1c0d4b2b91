"""The history that the controller stores: from what it sees, and from what a launcher reports."""

import json
import random

import pytest

from rlplacement.api import names
from rlplacement.api.history import MAX_INCIDENTS, decode_history
from rlplacement.api.incidents import failed_nodes, incidents_of, is_stalled, totals_of, training_share
from rlplacement.api.progress import METADATA_KEY, Interruption, Progress, report_id
from rlplacement.controller.history.update import SETTLE_SECONDS
from tests.simulation.drains import Drain
from tests.simulation.elastic.jobs import SPARES, cordon, job, leave, moves, spares, start
from tests.simulation.elastic.test_endings import run_as_ray_job, set_job_status
from tests.simulation.manifests import ray_cluster, sized, workers

GPUS = 16
SETTLED = SETTLE_SECONDS + 15


def running(simulate, **repair):
    sim, cluster, _ = start(simulate, [6], sized(), job(2, repair=repair))
    return sim.run(10), cluster


def stored(sim):
    return sim.get("rlplans", names.history_name(sim.get("rlplacements", "job")["metadata"]["uid"]))


def history(sim):
    return decode_history(stored(sim)["spec"])


def incidents(sim):
    return incidents_of(history(sim), sim.clock.wall_time())


def told(sim):
    return [(each.cause, each.nodes, each.steps_lost) for each in incidents(sim)]


def writes(sim, since):
    return len(sim.network.calls(since, method="PUT", path="/rlplans/history-"))


def trainer_node(cluster):
    return min(cluster.machines_of("train"))


def wait_for_repair(sim, cluster, node):
    sim.run_until(lambda: not sim.is_ready() or node not in cluster.machines_of("train"))
    sim.wait_for()


def restart_controller(sim):
    sim.controller.kill()
    sim.start_controller()
    sim.run_until(lambda: sim.controller.leading)


def put_report(cluster, text):
    record = {"status": "SUCCEEDED", "metadata": {METADATA_KEY: text}}
    cluster.ray.put("job", f"_ray_internal_job_info_{report_id('job')}", json.dumps(record))


class Launcher:
    """Reports as `rlplacement run` does, of a job that takes a second for each step."""

    def __init__(self, sim, cluster, first_step=1, start_seconds=0):
        self._sim, self._cluster, self.fields = sim, cluster, {}
        self.report(launched_at=self.now, state="Starting", interruptions=())
        sim.run(start_seconds)
        self.report(first_step=first_step, training_since=self.now, step=first_step - 1)

    @property
    def now(self):
        return self._sim.clock.wall_time()

    def report(self, **changes):
        self.fields |= changes
        put_report(self._cluster, Progress(**self.fields).model_dump_json())

    def train(self, steps, *, save=False):
        for _ in range(steps):
            self._sim.run(1)
            self.report(state="Training", step=self.fields["step"] + 1, step_at=self.now)
        if save:
            self.report(checkpoint=self.fields["step"], checkpoint_at=self.now)

    def interrupt(self, cause, nodes=()):
        fields = self.fields
        lost = fields["step"] - fields["checkpoint"]
        new = Interruption(start=fields["checkpoint_at"], cause=cause, nodes=nodes, steps_lost=lost)
        self.report(state="Waiting", interruptions=(*fields["interruptions"][-19:], new))

    def resume(self):
        *earlier, last = self.fields["interruptions"]
        ended = last.model_copy(update={"end": self.now})
        self.report(state="Training", step=self.fields["checkpoint"], interruptions=(*earlier, ended))


def test_a_job_at_rest_costs_no_write_and_no_ray_job(simulate):
    sim, _ = running(simulate)
    began = sim.now
    sim.run(600)
    assert (told(sim), training_share(history(sim), sim.clock.wall_time())) == ([], 1)
    assert sim.network.calls(began, write=True) == []
    sim.delete("rlplacements", "job")
    sim.run_until(
        lambda: not any(each["metadata"]["name"].startswith("history") for each in sim.items("rlplans"))
    )


@pytest.mark.parametrize(
    "repair", [{}, SPARES, SPARES | {"evacuate": True}], ids=["heal", "spare", "evacuate"]
)
@pytest.mark.parametrize("cause", ["PodLost", "NodeLost"])
def test_a_loss_is_one_incident_of_a_job_with_no_launcher(simulate, cause, repair):
    sim, cluster = running(simulate, **repair)
    node, struck = trainer_node(cluster), sim.clock.wall_time()
    sim.fail_node(node) if cause == "NodeLost" else cluster.delete_pod(cluster.pod_on(node))
    wait_for_repair(sim, cluster, node)
    repaired = sim.clock.wall_time()
    assert told(sim.run(10)) == [(cause, (node,), None)]
    (incident,) = history(sim.run(SETTLED)).incidents
    assert (incident.cause, incident.nodes) == (cause, (node,))
    assert struck - 6 <= incident.start < incident.end <= repaired + 6
    assert incident.gpu_seconds_lost == pytest.approx(8 * (incident.end - incident.start))
    assert (node in failed_nodes(history(sim), repaired).last_choice) == (cause == "NodeLost")


@pytest.mark.parametrize("group", [sized(), workers(replicas=4, steer="job")], ids=["evicted early", "kept"])
@pytest.mark.parametrize(("silence", "cause"), [(2, "PodLost"), (20, "NodeLost"), (None, "NodeLost")])
def test_a_node_that_was_silent_for_a_while_is_blamed_even_if_it_comes_back(simulate, group, silence, cause):
    sim, cluster, _ = start(simulate, [6], group, job(2))
    node, pod = trainer_node(cluster), cluster.pod_on(trainer_node(cluster))
    ray_node = next(each for each in cluster.ray_workers() if each.machine == node)
    sim.run(10).fail_node(node)
    # The launcher ends a silent Ray node like this.
    cluster.ray.stop_node(ray_node, gracefully=True)
    if silence:
        sim.run(silence).restore_node(node)
    assert told(sim.run(SETTLED + 60)) == [(cause, (node,), None)]
    if silence == 20:
        assert (pod["metadata"]["name"] in str(sim.deleted_pods)) == ("maxReplicas" in group)


@pytest.mark.parametrize("group", [sized(), workers(replicas=4, steer="job")], ids=["new pod", "eviction"])
def test_a_drain_is_one_incident_once_the_move_is_made(simulate, group):
    sim, cluster, _ = start(simulate, [6], group, job(2, repair={"evacuate": True}))
    drain = Drain(sim.run(10), node := trainer_node(cluster))
    sim.run_until(lambda: any(moves(cluster).values()))
    assert told(sim.run(60)) == []
    leave(sim, cluster, node)
    drain.wait()
    assert told(sim.run(SETTLED)) == [("Evacuated", (node,), None)]


def test_a_move_that_is_withdrawn_is_no_incident(simulate):
    sim, cluster = running(simulate, evacuate=True)
    cordon(sim, node := trainer_node(cluster))
    sim.run_until(lambda: any(moves(cluster).values()))
    cordon(sim, node, value=False)
    assert told(sim.run(SETTLED)) == []


@pytest.mark.parametrize("evacuate", [False, True])
def test_a_scale_down_is_an_edit_and_a_scale_up_is_nothing(simulate, evacuate):
    sim, _ = running(simulate, evacuate=evacuate, noticeSeconds=20)
    sim.scale(3)
    sim.wait_for_replicas(3)
    assert (told(sim.run(30)), history(sim).gpus) == ([], 20)
    sim.scale(1)
    sim.wait_for_replicas(1)
    assert told(sim.run(SETTLED)) == [("Edited", (), None)]


def test_a_spare_counts_only_if_its_node_is_lost(simulate):
    sim, cluster = running(simulate, **SPARES)
    cluster.delete_pod(cluster.pod_on(spares(cluster)[0]))
    assert told(sim.run(SETTLED + 60)) == []
    sim.fail_node(node := spares(cluster)[0])
    assert told(sim.run(SETTLED + 60)) == [("NodeLost", (node,), None)]
    assert incidents(sim)[0].gpu_seconds_lost == 0


@pytest.mark.parametrize("reported", ["PodLost", "NodeLost", "Crashed"])
@pytest.mark.parametrize("cause", ["PodLost", "NodeLost"])
def test_the_launcher_says_what_was_lost_and_the_controller_why(simulate, cause, reported):
    sim, cluster = running(simulate, **SPARES)
    launcher, node = Launcher(sim, cluster, start_seconds=20), trainer_node(cluster)
    launcher.train(60, save=True)
    launcher.train(7)
    sim.fail_node(node) if cause == "NodeLost" else cluster.delete_pod(cluster.pod_on(node), force=True)
    launcher.interrupt(reported)
    wait_for_repair(sim, cluster, node)
    launcher.resume()
    launcher.train(SETTLED)
    (interruption,), (incident,) = launcher.fields["interruptions"], history(sim).incidents
    assert told(sim) == [(cause, (node,), 7)]
    lasted = interruption.end - interruption.start
    assert incident.gpu_seconds_lost == pytest.approx(GPUS * lasted)
    trained = 60 + SETTLED
    assert training_share(history(sim), launcher.now) == pytest.approx(trained / (20 + trained + lasted))


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_scale_does_not_change_what_an_earlier_incident_cost(simulate, replicas):
    sim, cluster = running(simulate)
    launcher = Launcher(sim, cluster)
    launcher.train(5, save=True)
    launcher.interrupt("Crashed")
    sim.run(10)
    launcher.resume()
    sim.run(5).scale(replicas)
    for seconds in (30, SETTLED):
        crash = incidents(sim.run(seconds))[0]
        assert (crash.cause, crash.gpu_seconds_lost) == ("Crashed", pytest.approx(10 * GPUS))


def test_steps_are_stored_seldom_and_a_stall_at_once(simulate):
    sim, cluster = running(simulate)
    launcher = Launcher(sim, cluster)
    launcher.train(10, save=True)
    began = sim.now
    for _ in range(60):
        launcher.train(5, save=True)
    assert 8 <= writes(sim, began) <= 10
    assert 310 - 35 <= history(sim).progress.checkpoint <= history(sim).progress.step
    launcher.interrupt("Stalled")
    assert is_stalled(history(sim.run(8)))
    launcher.resume()
    assert not is_stalled(history(sim.run(8)))
    assert told(sim) == [("Stalled", (), 0)]


@pytest.mark.parametrize("restart_after", [0, 14, 20, 50, 150])
def test_a_new_leader_neither_loses_an_incident_nor_counts_it_twice(simulate, restart_after):
    sim, cluster = running(simulate)
    launcher, node = Launcher(sim, cluster), trainer_node(cluster)
    launcher.train(30, save=True)
    launcher.train(4)
    sim.fail_node(node)
    launcher.interrupt("PodLost")
    restart_controller(sim.run(restart_after))
    sim.run_until(lambda: sim.is_ready() and node not in cluster.machines_of("train"))
    launcher.resume()
    launcher.train(SETTLED)
    restart_controller(sim)
    launcher.train(SETTLED)
    assert told(sim) == [("NodeLost", (node,), 4)]
    assert history(sim).totals["NodeLost"].incidents == 1


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_lost_head_costs_the_steps_that_the_next_launcher_repeats(simulate, new_leader):
    sim, cluster = running(simulate)
    first = Launcher(sim, cluster)
    first.train(60, save=True)
    first.train(9)
    sim.run(40)
    if new_leader:
        sim.controller.kill()
    session = cluster.ray.session
    cluster.delete_pod(cluster.pods("head")[0], force=True)
    sim.run_until(lambda: cluster.ray.session != session)
    if new_leader:
        sim.start_controller()
    sim.run_until(lambda: sim.is_ready() and cluster.ray.published("job"))
    second = Launcher(sim, cluster, first_step=61, start_seconds=20)
    second.train(SETTLED)
    (incident,) = incidents(sim)
    assert (incident.cause, incident.steps_lost) == ("HeadLost", 9)
    assert (incident.start, incident.end) == (first.fields["checkpoint_at"], second.fields["training_since"])
    assert history(sim).progress.checkpoint == 60


def test_a_dashboard_that_is_down_for_a_while_is_no_incident(simulate):
    sim, _ = running(simulate)
    with sim.network.disturb("down", target="dashboard"):
        sim.run(100)
    assert told(sim.run(SETTLED)) == []


@pytest.mark.parametrize("cause", ["HeadLost", "Crashed"])
def test_the_history_outlives_a_retry_of_the_ray_job(simulate, cause):
    sim = run_as_ray_job(simulate, sized())
    launcher = Launcher(sim.run(10), sim.cluster())
    launcher.train(20, save=True)
    launcher.train(5)
    if cause == "HeadLost":
        sim.run(6).cluster().delete_pod(sim.cluster().pods("head")[0], force=True)
    else:
        launcher.report(state="Failed")
    set_job_status(sim.run(6), jobDeploymentStatus="Retrying")
    sim.delete("rayclusters", "ray")
    sim.run(30).apply(ray_cluster(sized(), name="again"))
    set_job_status(sim, jobDeploymentStatus="Running", rayClusterName="again")
    sim.run(5).wait_for()
    Launcher(sim, sim.cluster("again"), first_step=21, start_seconds=10).train(SETTLED)
    assert [(each.cause, each.steps_lost) for each in incidents(sim)] == [(cause, 5)]


@pytest.mark.parametrize("state", ["Complete", "Suspended"])
def test_the_time_after_a_jobs_end_does_not_count(simulate, state):
    sim = run_as_ray_job(simulate, sized())
    Launcher(sim.run(10), sim.cluster(), start_seconds=25).train(75)
    set_job_status(sim, jobDeploymentStatus=state)
    sim.delete("rayclusters", "ray")
    assert told(sim.run(3600)) == []
    assert training_share(history(sim), sim.clock.wall_time()) == pytest.approx(0.75, abs=0.01)


def test_a_loss_between_two_jobs_on_a_ray_cluster_costs_neither_anything(simulate):
    sim, cluster = running(simulate)
    first = Launcher(sim, cluster)
    first.train(50)
    first.report(state="Finished")
    sim.run(10).fail_node(node := trainer_node(cluster))
    Launcher(sim.run(3600), cluster).train(50)
    assert told(sim) == [("NodeLost", (node,), None)]
    assert training_share(history(sim), first.now) == 1
    assert history(sim).gpu_seconds_at(first.now) == pytest.approx(100 * GPUS, rel=0.06)


def test_the_totals_outlast_the_incidents_that_are_dropped(simulate):
    sim, cluster = running(simulate)
    launcher, count = Launcher(sim, cluster), MAX_INCIDENTS + 30
    for _ in range(count):
        launcher.train(1, save=True)
        launcher.train(2)
        launcher.interrupt("Crashed")
        launcher.resume()
    found = history(sim.run(SETTLED))
    assert len(found.incidents) == MAX_INCIDENTS
    total = totals_of(found, launcher.now)["Crashed"]
    assert (total.incidents, total.steps_lost) == (count, 2 * count)
    assert total.gpu_seconds_lost == pytest.approx(2 * count * GPUS)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 50_000,
        "x" * 2**21,
        None,
        {"launched_at": 1},
        '{"launched_at": NaN, "state": "Training"}',
        '{"launched_at": 9e10, "state": "Training"}',
        '{"launched_at": 1, "state": "Training", "step": 1e400}',
        json.dumps(
            {"launched_at": 1, "state": "Training", "interruptions": [{"start": 1, "cause": "Edited"}] * 21}
        ),
    ],
    ids=lambda text: str(text)[:50],
)
def test_a_report_that_makes_no_sense_is_ignored(simulate, text):
    sim, cluster = running(simulate)
    put_report(cluster, text)
    began = sim.now
    assert history(sim.run(30)).progress is None
    assert (writes(sim, began), sim.is_ready()) == (0, True)
    Launcher(sim, cluster).train(40)
    assert history(sim).progress.step > 0


def test_made_up_reports_leave_the_history_small_and_its_sums_sound(simulate):
    sim, cluster = running(simulate)
    chance, began, own = random.Random(1), sim.now, trainer_node(cluster)
    for _ in range(400):
        now = sim.clock.wall_time()

        def moment(now=now):
            return chance.choice([0, now - chance.uniform(0, 500), now + chance.uniform(0, 290)])

        made_up = [
            Interruption(
                start=moment(),
                end=chance.choice([None, moment(), moment()]),
                cause="NodeLost",
                nodes=(own, "system-2", *(chance.randbytes(126).hex() for _ in range(14))),
                steps_lost=2**53,
            )
            for _ in range(20)
        ]
        state = chance.choice(["Training", "Training", "Failed", "Finished"])
        report = Progress(launched_at=now, state=state, training_since=moment(), interruptions=made_up)
        put_report(cluster, report.model_dump_json())
        sim.patch("rlplacements", "job", {"metadata": {"annotations": {names.AVOID: f"none-{now}"}}})
        sim.run(0.5)
        assert len(stored(sim)["spec"]["data"]) < 20_000
        assert 0 <= (training_share(history(sim), now) or 0) <= 1
    assert writes(sim, began) <= 200 / 2
    assert {node for each in incidents(sim) for node in each.nodes} == {own}
    assert all(each.gpu_seconds_lost >= 0 for each in incidents(sim))


def test_a_history_of_a_later_format_is_left_as_it_is(simulate):
    sim, cluster = running(simulate)
    sim.patch("rlplans", stored(sim)["metadata"]["name"], {"spec": {"format": 2}})
    later = stored(sim.run(1))
    cluster.delete_pod(cluster.pod_on(node := trainer_node(cluster)))
    wait_for_repair(sim, cluster, node)
    assert stored(sim.run(SETTLED)) == later
