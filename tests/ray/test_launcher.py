"""`rlplacement run` on real Ray, whose timers are at their defaults. The test plays the operator."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray.job_submission import JobSubmissionClient

from rlplacement.api.progress import METADATA_KEY, Progress, report_id
from rlplacement.api.published import HostAtRisk, Move
from rlplacement.client import ray_state
from rlplacement.launcher.processes import psutil
from tests.ray.client_scenarios import add_missing_hosts
from tests.ray.publisher import Publisher
from tests.ray_versions import OLDEST_RAY, python_with_ray
from tests.raylab import RayLab
from tests.waiting import wait_until

PROGRAM = Path(__file__).with_name("launched_program.py")
TRAIN = {"name": "train", "workers": 2}
# Ray's defaults fail a call to a silent node after 64 s.
A_THIRD_OF_RAYS_TIME = 64 / 3


class Run:
    def __init__(self, lab, folder):
        self.lab, self.folder, self.process = lab, folder, None

    def command_line(self, *flags, **options):
        program = [self.lab.python, str(PROGRAM), str(self.folder), json.dumps(options)]
        return [self.lab.python, "-m", "rlplacement", "run", *flags, "--", *program]

    def start(self, *flags, **options):
        self.start_command(self.command_line(*flags, **options))

    def start_command(self, words):
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            environment = self.lab._environment({"RAY_ADDRESS": self.lab.address})
            self.process = subprocess.Popen(words, env=environment, stdout=out, stderr=err)

    def output(self, stream="err"):
        return (self.folder / stream).read_text()

    def events(self, kind):
        path = self.folder / "events"
        rows = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
        return [row for row in rows if row["event"] == kind]

    def wait(self, check, what):
        def checked():
            has_exited = self.process and self.process.poll() is not None
            found = check()
            assert found or not has_exited, f"the launcher exited before {what}"
            return found

        return wait_until(checked, what, interval=0.1, timeout=120)

    def trains(self, start, steps=2):
        """Waits for steps of that start of the command, counted from 1, and returns what it started."""
        event = self.wait(lambda: self.events("start")[start - 1 :], f"start {start}")[0]
        since = max(event["time"], time.time())
        self.wait(lambda: sum(row["time"] > since for row in self.events("step")) >= steps, "steps")
        assert len(self.events("start")) == start
        return event

    def waits_to_start(self):
        self.wait(lambda: self.progress().state == "Waiting", "the launcher to wait")

    def progress(self):
        record = self.lab.get(f"/api/jobs/{report_id('job')}")
        return Progress.model_validate_json(record["metadata"][METADATA_KEY])

    def finish(self):
        """Returns the cause and the nodes of each interruption."""
        (self.folder / "finish").touch()
        assert self.process.wait(60) == 0
        assert self.progress().state == "Finished"
        return [(each.cause, *each.nodes) for each in self.progress().interruptions]


def running(pids):
    """Takes the lists of process ids that a start has noted."""
    found = []
    for pid in (pid for each in pids for pid in each):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def add(lab, host):
    return lab.add_node(labels={"host-id": host, "rack-id": "r1"})


def node_of(lab, host):
    return next(node for node in lab.nodes if node.labels["host-id"] == host)


def signal_node(node, number):
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == node.session:
                os.kill(pid, number)


@pytest.fixture
def operator(lab):
    add_missing_hosts(lab, "abc")
    with Publisher(
        "job", TRAIN, {"name": "rollout", "minReplicas": 0}, repair={"evacuate": True}
    ) as operator:
        operator.publish(train={0: "ab"}, rollout={})
        yield operator


@pytest.fixture
def run(lab, operator, tmp_path):
    yield (run := Run(lab, tmp_path))
    if run.process:
        run.process.terminate()
        run.process.wait(60)
        print(run.output())
    # A command that succeeds leaves its detached actor and group, as it would with no launcher.
    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor("store", namespace="launched"))


def give_notice(operator, *, due, seconds):
    at_risk = [HostAtRisk(host="b", node="node-b", cause="it is cordoned")]
    operator.publish(
        {"at_risk": at_risk, "moves": {"train-0": Move(deadline=time.time() + seconds, due=due)}}
    )


def test_it_waits_for_ready_and_a_move_loses_no_step(run, operator):
    operator.report_broken("train-0")
    run.start("--max-restarts=0")
    run.wait(lambda: "Repairing; waiting" in run.output(), "the reason for waiting")
    assert not run.events("start")
    operator.publish()
    run.trains(1)
    give_notice(operator, due=False, seconds=3600)
    first = run.trains(1, steps=5)
    assert 30 < run.progress().seconds_to_stop < 60

    give_notice(operator, due=True, seconds=3600)
    run.waits_to_start()
    assert not running(first["pids"])
    operator.publish(train={0: "ac"})
    assert run.trains(2)["hosts"] == ["a", "c"]
    assert run.finish() == [("Evacuated", "node-b")]
    steps = [row["step"] for row in run.events("step")]
    assert steps == list(range(len(steps)))
    assert run.progress().interruptions[0].steps_lost == 0
    assert run.output("out").endswith("finished\n")


@pytest.mark.long
def test_a_slow_node_ends_nothing(lab, run):
    run.start("--max-restarts=0")
    run.trains(1)
    signal_node(node := node_of(lab, "b"), signal.SIGSTOP)
    time.sleep(10)
    signal_node(node, signal.SIGCONT)
    run.trains(1, steps=10)
    assert run.finish() == []


def test_a_silent_node_ends_everything_long_before_ray_notices(lab, run, operator):
    run.start("--max-restarts=0", save_at=0, outside="c")
    driver, on_a, _, detached = run.trains(1, steps=5)["pids"]

    signal_node(node := node_of(lab, "b"), signal.SIGSTOP)
    silent_at = time.monotonic()
    run.wait(lambda: not running([driver]), "the command's end")
    print(f"ended after {time.monotonic() - silent_at:.1f} s")
    assert node.id not in ray_state.live_nodes()
    assert time.monotonic() - silent_at < A_THIRD_OF_RAYS_TIME
    run.waits_to_start()
    assert not running([on_a, detached])
    last_step = run.events("step")[-1]["step"]
    lab.kill(node)
    operator.publish(train={0: "ac"})
    run.trains(2)
    assert run.finish() == [("NodeLost", "b")]
    assert run.progress().interruptions[0].steps_lost == last_step


@pytest.mark.long
def test_a_slow_start_validation_or_save_is_no_hang_and_nor_is_a_pause_of_the_launcher(run):
    slow = {"start_seconds": 4, "save_at": 3, "save_seconds": 4, "validate_at": 2, "validation_seconds": 4}
    run.start("--stall-seconds=2.5", **slow)
    run.trains(1, steps=6)
    # The job trains on while the launcher is paused.
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(3)
    run.process.send_signal(signal.SIGCONT)
    run.trains(1, steps=5)
    assert run.finish() == []


def test_a_hang_is_restarted_with_its_stacks(run):
    run.start("--stall-seconds=2.5")
    first = run.trains(1)
    (run.folder / "hang").touch()
    run.trains(2)
    assert not running(first["pids"])
    assert run.finish() == [("Stalled",)]
    stacks = next(part for part in run.output().split("rlplacement: ") if "wait_in_a_collective" in part)
    assert stacks.splitlines()[0].endswith(" on b:")
    assert f'{PROGRAM.name}", line' in run.output().partition("the stacks of the command")[2]


def test_a_program_that_keeps_failing_at_one_step_ends_with_its_own_code(run):
    run.start("--max-restarts=1", crash_at=3, save_at=0)
    assert run.process.wait(120) == 7
    assert [running(start["pids"]) for start in run.events("start")] == [[], []]
    assert [(each.cause, each.steps_lost) for each in run.progress().interruptions] == [("Crashed", 2)] * 2
    assert run.progress().state == "Failed"


@pytest.mark.long
def test_a_program_that_reports_nothing_is_restarted_after_a_loss_outside_its_groups(lab, run):
    run.start("--max-restarts=0", "--stall-seconds=0.1", silent=True, outside="c")
    first = run.trains(1, steps=5)
    lab.kill(node_of(lab, "c"), wait=False)
    run.trains(2)
    assert not running(first["pids"][:3])
    assert run.finish() == [("PodLost", "c")]


@pytest.mark.long
def test_a_refusal_in_a_worker_ends_the_run(run):
    run.start(refuse="trainer.save_freq is -1")
    assert run.process.wait(120) == 2
    assert "rlplacement: trainer.save_freq is -1\n" in run.output()
    assert "again" not in run.output()


def test_signals_reach_the_command_and_its_code_is_returned(run):
    script = "trap 'echo usr1' USR1; trap 'exit 9' TERM; echo up; while :; do sleep 0.1; done"
    run.start_command([sys.executable, "-m", "rlplacement", "run", "sh", "-c", script])
    run.wait(lambda: run.output("out") == "up\n", "the start")
    run.process.send_signal(signal.SIGUSR1)
    run.wait(lambda: run.output("out") == "up\nusr1\n", "the signal")
    run.process.terminate()
    assert run.process.wait(60) == 9


@pytest.mark.long
def test_the_command_ends_with_a_launcher_that_is_killed(run):
    run.start()
    driver, *on_hosts = run.trains(1)["pids"]
    run.process.kill()
    wait_until(lambda: not running([pids[:1] for pids in (driver, *on_hosts)]), "the job's end", timeout=30)


@pytest.mark.long
def test_by_default_a_job_that_computes_in_silence_is_not_stalled_and_an_idle_one_is(run):
    with_short_limits = (
        "from rlplacement import cli; from rlplacement.launcher import loop, record; "
        "record._STEP_FLOOR_SECONDS = loop._COMPUTING_CHECK_SECONDS = 3; record._STALL_FACTOR = 0; cli.main()"
    )
    words = run.command_line(compute_at=3, validation_seconds=15, save_at=4)
    run.start_command([sys.executable, "-c", with_short_limits, *words[3:]])
    run.trains(1, steps=8)
    (run.folder / "hang").touch()
    run.trains(2)
    assert run.finish() == [("Stalled",)]


@pytest.mark.long
def test_progress_refills_the_restarts(run):
    run.start("--max-restarts=1")
    for start in (1, 2):
        run.trains(start, steps=10 * start)
        (run.folder / "crash").touch()
    run.trains(3)
    assert run.finish() == [("Crashed",)] * 2


@pytest.mark.long
@pytest.mark.parametrize("script", ['"$@"', '"$@" | cat'])
def test_a_lost_pod_spends_no_restart_whatever_the_program_exits_with(lab, run, operator, script):
    words = run.command_line("--max-restarts=0")
    at = words.index("--") + 1
    run.start_command([*words[:at], "sh", "-c", script, "sh", *words[at:]])
    run.trains(1)
    lab.kill(node_of(lab, "b"), wait=False)
    run.waits_to_start()
    add(lab, "b")
    operator.publish()
    run.trains(2)
    assert run.finish() == [("PodLost", "b")]


@pytest.mark.long
def test_a_deadline_that_is_near_stops_the_job_before_the_move_is_due(run, operator):
    run.start("--max-restarts=0")
    run.trains(1)
    give_notice(operator, due=False, seconds=20)
    run.wait(lambda: "Moving: train must leave" in run.output(), "the job to stay away")
    operator.publish()
    run.trains(2)
    assert run.finish() == [("Evacuated", "node-b")]


@pytest.mark.long
def test_a_node_that_ray_drains_is_left_with_no_step_lost(lab, run, operator):
    run.start("--max-restarts=0")
    run.trains(1)
    node, deadline = node_of(lab, "b"), int(time.time() + 30) * 1000
    gcs = ray._private.worker.global_worker.gcs_client
    assert gcs.drain_node(node.id, 2, "the pod is being deleted", deadline)[0]
    run.waits_to_start()
    # Its pod ends with its raylet, and only then does KubeRay make another.
    wait_until(lambda: node.id not in ray_state.live_nodes(), "the end of the idle node", timeout=20)
    lab.kill(node)
    operator.publish(train={0: "ac"})
    run.trains(2)
    assert run.finish() == [("PodLost", "b")]
    assert run.progress().interruptions[0].steps_lost == 0


@pytest.mark.long
def test_a_program_that_cannot_be_asked_runs_until_the_deadline(run, operator):
    run.start("--max-restarts=0", silent=True)
    run.trains(1)
    deadline = time.time() + 8
    give_notice(operator, due=True, seconds=8)
    run.waits_to_start()
    assert run.events("step")[-1]["time"] > deadline - 2
    operator.publish(train={0: "ac"})
    run.trains(2)
    assert run.finish() == [("Evacuated", "node-b")]


@pytest.mark.long
def test_an_edit_that_adds_workers_stops_the_job_and_one_with_no_notice_ends_it(run, operator):
    run.start("--max-restarts=0")
    run.trains(1)
    operator.publish({"observed_generation": 2}, rollout={0: "c"})
    assert len(run.trains(2)["pids"]) == 4
    operator.publish({"observed_generation": 3}, rollout={0: "a"})
    run.trains(3)
    assert run.finish() == [("Edited",)] * 2
    assert run.progress().interruptions[0].steps_lost == 0


@pytest.mark.long
def test_the_trainer_runs_on_while_the_framework_gets_an_engines_host_back(lab, run, operator):
    operator.publish(rollout={0: "c"})
    run.start("--max-restarts=0", restarts=["rollout"])
    run.trains(1)
    for _ in range(2):
        lab.kill(node_of(lab, "c"))
        operator.report_broken("rollout-0")
        run.trains(1, steps=5)
        add(lab, "c")
        operator.publish()
        run.trains(1, steps=10)
    assert run.output().count("the framework restarts rollout itself") == 2
    # The framework holds the old group, so it could not use a new one.
    operator.publish(rollout={0: "a"})
    run.trains(2)
    assert run.finish() == [("PodLost",)]


@pytest.mark.long
def test_a_framework_that_follows_a_rebuilt_group_runs_on_unless_it_was_edited(lab, run, operator):
    operator.publish(rollout={0: "c"})
    run.start("--max-restarts=0", restarts=["rollout"], follows=True)
    run.trains(1)
    lab.kill(node_of(lab, "c"), wait=False)
    run.wait(lambda: "the framework restarts rollout itself" in run.output(), "the loss to be seen")
    operator.publish(rollout={0: "a"})
    run.trains(1, steps=10)
    operator.publish({"observed_generation": 2}, rollout={0: "b"})
    run.trains(2)
    assert run.finish() == [("Edited",)]


@pytest.mark.long
@pytest.mark.parametrize("version", [None, OLDEST_RAY])
def test_a_submitted_job_repairs_its_own_placement_on_plain_ray(version, tmp_path):
    python, token = (python_with_ray(version), None) if version else (sys.executable, "secret")
    with RayLab(python, token=token) as lab:
        for host in "abc":
            add(lab, host)
        spec = {"components": [TRAIN | {"resources": {"cpu": 3}}]}
        lab.run(f"import ray, rlplacement; ray.init(); rlplacement.reserve('job', {spec})")
        run = Run(lab, tmp_path)
        jobs = JobSubmissionClient(lab.dashboard_url, headers={"Authorization": f"Bearer {token}"})
        job = jobs.submit_job(
            entrypoint=shlex.join(run.command_line("--max-restarts=1", "--stall-seconds=4")),
            runtime_env={"env_vars": {"OF_THE_SUBMISSION": "1"}},
        )
        try:
            first = run.trains(1)
            signal_node(node := node_of(lab, first["hosts"][1]), signal.SIGSTOP)
            second = run.trains(2)
            assert first["hosts"][1] not in second["hosts"]
            assert not running(first["pids"][:2])
            lab.kill(node)
            (tmp_path / "hang").touch()
            third = run.trains(3)
            assert "in wait_in_a_collective" in jobs.get_job_logs(job)
            assert [each.cause for each in run.progress().interruptions] == ["NodeLost", "Stalled"]
            jobs.stop_job(job)
            wait_until(lambda: not running([third["pids"][0][:1]]), "the command's end", timeout=30)
        finally:
            print(jobs.get_job_logs(job))


@pytest.mark.long
def test_the_main_paths_hold_on_the_oldest_ray():
    """A driver must have its cluster's Ray, so this module's default tests run again under that."""
    pytest_there = [python_with_ray(OLDEST_RAY), "-m", "pytest", "-q", "--tb=short", "-m", "not long"]
    done = subprocess.run([*pytest_there, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
