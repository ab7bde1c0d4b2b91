"""A rank raises what torch raises on a real GPU, while its peer hangs as it would in a collective."""

import time

import pytest
import ray

import rlplacement
from rlplacement.client import gang, probes
from tests.ray.client_scenarios import ILLEGAL_ACCESS, Actor, raise_error
from tests.ray.publisher import Publisher
from tests.raylab import RayLab

# Ray needs a minute to give up on a node, and no step here may wait that long.
PROMPT_SECONDS = 30
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."

pytestmark = pytest.mark.usefixtures("lab")


class Job:
    def __init__(self, supervisor):
        def start(worker):
            return Actor.options(**worker.options()).remote()

        self.supervisor = supervisor
        self.train = supervisor.keep("train", start, torch_distributed=True)
        self.engines = supervisor.keep("rollout", start)

    def step(self, error=None, *, peer_hangs=True, through_engine=False):
        """Returns the trainers and the engines, or None if the step ended early."""
        began = None
        try:
            with self.supervisor.step():
                began = time.monotonic()
                (first, second), (engine,) = self.train.values(), self.engines.values()
                if error:
                    hanging = first.call.remote(time.sleep, 3600 * peer_hangs)
                    failing = second.call.remote(raise_error, error)
                    ray.get([hanging, engine.call.remote(ray.get, [failing]) if through_engine else failing])
                return {first, second}, engine
            return None
        finally:
            assert began is None or time.monotonic() - began < PROMPT_SECONDS


@pytest.fixture
def job():
    with Publisher("job", {"name": "train", "workers": 2}, {"name": "rollout"}) as operator:
        operator.publish(train={0: "ab"}, rollout={0: "b"})
        with rlplacement.Supervisor(rlplacement.connect(), timeout=120, max_restarts=1) as supervisor:
            yield Job(supervisor)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ILLEGAL_ACCESS, {"through_engine": True}),
        pytest.param(ILLEGAL_ACCESS, {"peer_hangs": False}, marks=pytest.mark.long),
        pytest.param(
            "NCCL error in: ProcessGroupNCCL.cpp, unhandled system error", {}, marks=pytest.mark.long
        ),
        (OUT_OF_MEMORY, {}),
    ],
)
def test_only_the_process_group_that_raised_is_restarted(job, error, options, monkeypatch):
    trainers, engine = job.step()
    assert job.step(error, **options) is None

    probed, start_free_ports = [], probes.start_free_ports
    monkeypatch.setattr(probes, "start_free_ports", lambda on: probed.extend(on) or start_free_ports(on))
    new_trainers, same_engine = job.step()
    assert (new_trainers & trainers, same_engine) == (set(), engine)
    assert probed == [worker.node_id for worker in job.train]


def test_the_programs_own_error_is_raised_though_a_peer_hangs(job):
    actors = job.step()
    with pytest.raises(RuntimeError, match="out of memory"):
        job.step(OUT_OF_MEMORY, peer_hangs=False)
    with pytest.raises(RuntimeError, match="the loss is NaN"):
        job.step("the loss is NaN")
    assert job.step() == actors


@pytest.mark.long
def test_an_error_that_recurs_ends_the_job_though_steps_finish_in_between(job):
    for finished in (3, 1):
        assert all(job.step() for _ in range(finished))
        assert job.step(ILLEGAL_ACCESS) is None
    with pytest.raises(rlplacement.PlacementError, match=r"(?s)failed 2 times in a row: .*illegal memory"):
        job.step()


@pytest.mark.long
def test_errors_that_are_far_apart_end_the_job_only_if_they_come_after_the_same_steps(job, monkeypatch):
    monkeypatch.setattr(gang, "_STABLE_SECONDS", 0)
    for finished in (3, 1, 2, 2):
        assert all(job.step() for _ in range(finished))
        assert job.step(ILLEGAL_ACCESS) is None
    with pytest.raises(rlplacement.PlacementError, match="failed 2 times in a row"):
        job.step()


@pytest.mark.long
def test_an_error_that_a_silent_node_has_caused_waits_for_rays_verdict():
    """The engine's node answers nothing, and the trainer fails first, with an error that names no actor."""
    driver = """
        import json, os, signal, time, ray, rlplacement
        from tests.ray.client_scenarios import Actor, connect_to, job, raise_error

        connect_to("auto")
        on = lambda name, host: {"name": name, "nodeSelector": {"matchLabels": {"host-id": host}}}
        placement = rlplacement.reserve("silent", job(on("train", "a"), on("env", "b")))
        supervisor = rlplacement.Supervisor(placement)
        start = lambda worker: Actor.options(**worker.options()).remote()
        train, env = supervisor.keep("train", start), supervisor.keep("env", start)
        with supervisor.step():
            (trainer,), (other,) = train.values(), env.values()
            for pid in ray.get(other.call.remote(lambda: (os.getpid(), int(os.environ["RAY_RAYLET_PID"])))):
                os.kill(pid, signal.SIGSTOP)
            ray.get(trainer.call.remote(raise_error, "the request timed out"))
        print(json.dumps([gang.failures for actors in (train, env) for gang in actors.gangs]))
    """
    with RayLab(fast_failure=True, env={"RAY_health_check_timeout_ms": "3000"}) as lab:
        for host in "ab":
            lab.add_node(labels={"host-id": host})
        assert lab.run(driver) == [0, 1]
