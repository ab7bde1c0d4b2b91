"""A driver meets losses, surplus replicas and evacuations on real Ray. The test plays the operator."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import ray
from ray.core.generated.gcs_pb2 import ActorTableData

import rlplacement
from e2e.upgrade.release import released_source
from rlplacement.api.published import HostAtRisk
from tests.ray.client_scenarios import add_missing_hosts
from tests.ray.publisher import Publisher
from tests.raylab import RayLab
from tests.waiting import wait_until

TRAIN = {"name": "train", "workers": 2}
ROLLOUT = {"name": "rollout", "replicas": 3, "minReplicas": 0}
AT_RISK = {"at_risk": [HostAtRisk(host="b", node="node-b", cause="it is cordoned")]}


@pytest.fixture(scope="module")
def lab():
    with RayLab(fast_failure=True) as lab:
        # The nodes then need nothing from the tests' folder.
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        ray.init(address=lab.address, log_to_driver=False)
        yield lab
        ray.shutdown()


@pytest.fixture(autouse=True)
def hosts(lab):
    """a and b are always there. A test that needs c adds it."""
    add_missing_hosts(lab, "ab", cpus=16)


@pytest.fixture
def operator():
    with Publisher("job", TRAIN, ROLLOUT, repair={"evacuate": True}) as operator:
        yield operator


def add(lab, host):
    return lab.add_node(cpus=16, labels={"host-id": host, "rack-id": "r1"})


def node_of(lab, host):
    return next(node for node in lab.nodes if node.labels["host-id"] == host)


@ray.remote
class Counter:
    def __init__(self, wait_for=None):
        while wait_for and not wait_for.exists():
            time.sleep(0.05)
        self.steps = 0

    def call(self, function, *arguments):
        return function(self, *arguments)


def take_step(actor):
    actor.steps += 1
    return actor.steps


def master(_):
    return os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]


def start(worker, *arguments):
    return Counter.options(**worker.options()).remote(*arguments)


class Job:
    """A driver whose trainers count the steps. It saves only when the supervisor asks it to."""

    def __init__(self, start_engine=start, **options):
        self.supervisor = rlplacement.Supervisor(rlplacement.connect(), **{"timeout": 120} | options)
        self.saves, self.starts, self.restores = [], 0, 0
        self.trainers = self.supervisor.keep(
            "train", self._start, torch_distributed=True, save=self._save, restore=self._restore
        )
        self.engines = self.supervisor.keep("rollout", start_engine)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.supervisor.close()

    def step(self, meanwhile=lambda: None):
        """Returns the trainers' count, or None if the step ended early."""
        with self.supervisor.step():
            meanwhile()
            ray.get([engine.call.remote(take_step) for engine in self.engines.values()])
            (count,) = set(self.ask_trainers(take_step))
            return count
        return None

    def step_until(self, check):
        for _ in range(1200):
            if self.step() and check():
                return
            time.sleep(0.1)
        raise TimeoutError("the steps went on, and the condition never held")

    def ask_trainers(self, function):
        return ray.get([trainer.call.remote(function) for trainer in self.trainers.values()])

    def assert_no_step(self, match):
        self.supervisor._timeout = 1
        with pytest.raises(rlplacement.NotReady, match=match):
            self.step()
        self.supervisor._timeout = 120

    def _start(self, worker):
        self.starts += 1
        return start(worker)

    def _save(self, actors):
        self.saves.append(ray.get(actors[0].call.remote(lambda actor: actor.steps)))

    def _restore(self, actors):
        self.restores += 1
        steps = self.saves[-1] if self.saves else 0
        return [each.call.remote(lambda actor: setattr(actor, "steps", steps)) for each in actors]


def assert_dead(actors):
    assert actors
    for actor in actors:
        wait_until(lambda actor=actor: actor._get_local_state() == ActorTableData.DEAD, "an actor to end")


def test_engines_come_and_go_and_the_trainer_never_waits(lab, operator, tmp_path):
    add(lab, "c")
    loaded = tmp_path / "loaded"
    loaded.touch()
    operator.publish(train={0: "aa"}, rollout={1: "c", 2: "b"})
    with Job(lambda worker: start(worker, loaded)) as job:
        assert job.step() == 1
        survivors = [*job.trainers.values(), *job.engines.replicas[2]]
        # From here on, a step that has to wait at all raises.
        job.supervisor._timeout = 0

        assert job.step(meanwhile=lambda: lab.kill(node_of(lab, "c"))) is None
        assert (job.step(), list(job.engines.replicas)) == (2, [2])
        operator.report_broken("rollout-1")
        assert job.step() == 3
        operator.publish(rollout={2: "b"})
        assert job.step() == 4

        loaded.unlink()
        operator.publish(rollout={1: "b", 2: "b"})
        assert (job.step(), job.step(), list(job.engines.replicas)) == (5, 6, [2])
        loaded.touch()
        job.step_until(lambda: list(job.engines.replicas) == [1, 2])
        assert [*job.trainers.values(), *job.engines.replicas[2]] == survivors

        operator.publish(rollout={})
        assert job.step()
        assert (dict(job.engines), job.restores, job.saves) == ({}, 1, [])
    assert_dead(survivors)


def test_a_healed_process_group_restarts_once_with_its_new_address(lab, operator):
    old = add(lab, "c")
    operator.publish(train={0: "ca"}, rollout={0: "b"})
    placement = rlplacement.connect()
    with Job() as job:
        job.step()
        engines, survivor = dict(job.engines), job.trainers[placement["train"][1]]
        assert job.step(meanwhile=lambda: lab.kill(old, wait=False)) is None
        assert_dead([survivor])
        job.assert_no_step("train has 0 of 1 replicas running")

        new = add(lab, "c")
        assert placement["train"][0].group.wait(60)
        # Ray has healed the group, and the operator has not said so yet.
        assert (placement.lost(), placement.wait_for_change(timeout=0)) == (placement["train"][:1], None)
        with pytest.raises(rlplacement.StalePlacement, match="train replica 0 rank 0 is no longer where"):
            placement["train"].with_torch_distributed()
        job.assert_no_step("WaitingForActors")

        operator.publish()
        assert (placement.lost(), len(placement.wait_for_change(timeout=0).healed)) == ((), 1)
        with pytest.raises(rlplacement.StalePlacement, match=f"the Ray node {old.id} is no longer where"):
            placement["train"].with_env({"PATH": "/bin"})
        assert job.step() == 1
        ((address, _),) = set(job.ask_trainers(master))
        assert (address, job.starts, job.restores) == (new.ip, 4, 2)
        assert list(job.engines.values()) == list(engines.values())
    lab.kill(new)


def test_an_evacuation_loses_no_finished_step(operator):
    operator.publish(train={0: "ba"}, rollout={0: "a"})
    with Job() as job:
        job.step()
        trainers, engines = list(job.trainers.values()), list(job.engines.values())
        operator.give_notice("train-0", due=False)
        assert job.step() == 2
        assert job.step(meanwhile=lambda: operator.give_notice("train-0", due=True)) == 3
        job.assert_no_step("train has 0 of 1")
        assert (job.saves, job.starts) == ([3], 2)
        assert_dead(trainers)

        operator.publish(train={0: "aa"})
        assert job.step() == 4
        assert ({worker.host for worker in job.trainers}, list(job.engines.values())) == ({"a"}, engines)


@pytest.mark.long
def test_a_near_deadline_counts_as_due_and_a_withdrawn_notice_brings_the_actors_back(operator):
    operator.publish(train={0: "ab"}, rollout={})
    with Job(save_seconds=100) as job:
        job.step()
        workers = list(job.trainers)
        operator.give_notice("train-0", due=False, seconds=90)
        job.assert_no_step("train has 0 of 1")
        operator.publish()
        assert (job.step(), job.saves, list(job.trainers)) == (2, [1], workers)


@pytest.mark.long
def test_a_move_ends_the_whole_process_group_but_only_the_other_actors_in_the_group():
    with Publisher("job", TRAIN, {"name": "rollout", "workers": 2}, layout="PerHost") as operator:
        operator.publish(train={0: "ab"}, rollout={0: "ab"})
        with Job() as job:
            job.step()
            ending, (staying, leaving) = list(job.trainers.values()), job.engines.values()
            operator.give_notice("host-b", due=True)
            job.assert_no_step("train has 0 of 1 replicas running; rollout has 0 of 1")
            assert_dead([*ending, leaving])
            assert (list(job.engines.values()), job.engines.replicas) == ([staying], {})


@pytest.mark.long
def test_a_node_that_ray_is_shutting_down_is_left_in_good_order(lab, operator):
    node = add(lab, "c")
    operator.publish(train={0: "ac"}, rollout={})
    with Job() as job:
        job.step()
        # This is what `ray start --block` does when its pod is deleted.
        gcs, preemption = ray._private.worker.global_worker.gcs_client, 2
        assert gcs.drain_node(node.id, preemption, "SIGTERM", int(time.time() + 30) * 1000)[0]
        job.assert_no_step("train has 0 of 1")
        lab.kill(node)
        operator.publish(train={0: "ab"})
        assert job.step() == 2


@pytest.mark.long
def test_a_crashed_trainer_restarts_while_another_group_is_broken_but_not_while_groups_change(operator):
    operator.publish(train={0: "ab"}, rollout={0: "b"})
    with Job() as job:
        job.step()
        operator.publish({"ready": False, "reason": "Reserving", "message": "the groups are being changed"})
        assert job.step(meanwhile=lambda: job.ask_trainers(lambda _: os._exit(1))) is None
        job.assert_no_step("Reserving: the groups are being changed; train has 0 of 1")
        operator.report_broken("train-0")
        job.assert_no_step("Repairing")
        assert job.starts == 2
        operator.report_broken("rollout-0")
        assert job.step() == 1


@pytest.mark.long
def test_the_users_own_errors_are_raised(operator):
    operator.publish(train={0: "ab"}, rollout={})
    with Job() as job:
        with pytest.raises(ZeroDivisionError):
            job.step(meanwhile=lambda: job.ask_trainers(lambda _: 1 / 0))
        assert (job.step(), job.restores) == (1, 1)

        kept = next(iter(job.trainers.values()))
        ray.kill(kept)
        assert_dead([kept])
        call_it = partial(job.step, meanwhile=lambda: ray.get(kept.call.remote(take_step)))
        assert [call_it() for _ in range(4)] == [None] * 4
        with pytest.raises(rlplacement.PlacementError, match="keep calling an actor that has ended"):
            call_it()

    with rlplacement.Supervisor(rlplacement.connect(), max_restarts=1) as supervisor:
        supervisor.keep("train", lambda worker: start(worker, "not a path"))
        expected = r"(?s)has failed 2 times in a row: .*'str' object has no attribute 'exists'"
        with pytest.raises(rlplacement.PlacementError, match=expected), supervisor.step():
            pass

    with rlplacement.Supervisor(rlplacement.connect()) as supervisor:
        supervisor.keep("train", lambda worker: None)
        with pytest.raises(TypeError, match="start must return the handle"), supervisor.step():
            pass


@pytest.mark.long
def test_an_engine_that_cannot_start_and_a_save_that_fails_do_not_end_the_job(operator, caplog):
    operator.publish(train={0: "ab"}, rollout={0: "a", 1: "b"})
    with rlplacement.Supervisor(rlplacement.connect(), timeout=120, max_restarts=0) as supervisor:
        engines = supervisor.keep(
            "rollout",
            lambda worker: start(worker, "not a path" if worker.replica else None),
            save=lambda actors: actors[0].call.remote(lambda _: Path("/no/such/folder").write_text("")),
            min_replicas=1,
        )
        with supervisor.step():
            first = engines.replicas
        assert list(first) == [0]
        operator.give_notice("rollout-0", due=True)
        supervisor._timeout, supervisor._max_restarts = 5, 100
        with pytest.raises(rlplacement.NotReady), supervisor.step():
            pass
        assert_dead(first[0])
    assert "rollout replica 0 rank 0 could not be saved" in caplog.text


def test_a_driver_learns_of_risks_only_if_it_asks(operator):
    operator.publish(train={0: "ab"}, rollout={2: "b"})
    placement = rlplacement.connect()
    assert (placement.at_risk(), placement.moves()) == ((), ())

    operator.publish(AT_RISK)
    assert placement.wait_for_change(timeout=0) is None
    change = placement.wait_for_change(timeout=0, risks=True)
    workers = placement["train"][1], placement["rollout"][0]
    assert (
        change.at_risk == placement.at_risk() == (rlplacement.Risk("b", "node-b", "it is cordoned", workers),)
    )
    assert change.placement.wait_for_change(timeout=0, risks=True) is None

    operator.give_notice("train-0", due=True)
    change = change.placement.wait_for_change(timeout=0, risks=True)
    assert (change.at_risk, change.moves) == ((), placement.moves())
    assert [(move.workers, move.due) for move in change.moves] == [(placement["train"].workers, True)]


def test_connect_with_no_name_waits_for_the_only_placement(operator):
    with pytest.raises(rlplacement.NotReady, match="has no placement yet"):
        rlplacement.connect(timeout=0)
    with rlplacement.connect(fallback={"components": [TRAIN]}) as placement:
        assert placement.name == "default"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(rlplacement.connect, timeout=120)
        operator.publish(train={0: "ab"}, rollout={})
        assert waiting.result().name == "job"
    assert rlplacement.connect()["rollout"].with_torch_distributed().workers == ()
    with (
        rlplacement.reserve("other", {"components": [TRAIN]}),
        pytest.raises(rlplacement.PlacementError, match=r"has 2 placements, .*: job, other"),
    ):
        rlplacement.connect()


RELEASED_DRIVER = """
    import json, ray, rlplacement

    ray.init()
    placement = rlplacement.connect("job", timeout=60)
    rollout = placement["rollout"].with_torch_distributed()
    locate = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    assert ray.get(locate.options(**rollout[-1].options()).remote()) == rollout[-1].node_id
    assert (placement.lost(), placement.wait_for_change(timeout=0)) == ((), None)
    assert placement.summary() and placement.planned().keys() == placement.actual().keys()
    print(json.dumps({
        "source": rlplacement.__file__,
        "replicas": {name: [each.number for each in placement[name].replicas] for name in placement},
        "spec": [each.replicas for each in placement.spec.components],
    }))
"""


@pytest.mark.long
def test_the_released_client_works_with_gaps_an_empty_component_and_the_new_fields(lab):
    source = released_source() / "operator"
    fields = {"repair": {"evacuate": True}, "scale": {"component": "env", "replicas": 0}}
    with Publisher("job", TRAIN, ROLLOUT, {"name": "env"}, **fields) as operator:
        moves = {"train-0": {"deadline": time.time(), "due": True}}
        operator.publish(AT_RISK | {"moves": moves}, train={0: "ab"}, rollout={0: "a", 2: "b"}, env={})
        assert lab.run(RELEASED_DRIVER, env={"PYTHONPATH": str(source)}) == {
            "source": str(source / "rlplacement" / "__init__.py"),
            "replicas": {"train": [0], "rollout": [0, 2], "env": []},
            "spec": [1, 3, 1],
        }
