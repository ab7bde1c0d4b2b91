"""`preload` on real Ray, in a job that has a runtime environment and a setup hook of its own."""

import os
import sys

import pytest
import ray

import rlplacement
from tests.ray import client_scenarios
from tests.ray.client_scenarios import Actor, Preloaded
from tests.ray.publisher import Publisher
from tests.raylab import RayLab


@pytest.fixture(scope="module", autouse=True)
def lab():
    with RayLab() as lab:
        for host in "abc":
            lab.add_node(labels={"host-id": host, "rack-id": "r1"})
        for module in (sys.modules[__name__], client_scenarios):
            ray.cloudpickle.register_pickle_by_value(module)
        runtime_env = {"worker_process_setup_hook": lambda: os.environ.update(OF_THE_JOB="ran")}
        ray.init(address=lab.address, log_to_driver=False, runtime_env=runtime_env)
        yield lab
        ray.shutdown()


@pytest.fixture
def operator():
    with Publisher("job", {"name": "train", "workers": 2}) as operator:
        operator.publish(train={0: "ab"})
        yield operator


@pytest.fixture
def supervisor(operator):
    with rlplacement.Supervisor(rlplacement.connect(), timeout=120, max_restarts=0) as supervisor:
        yield supervisor


def ask(supervisor, actors, function):
    with supervisor.step():
        return ray.get([actor.call.remote(function) for actor in actors.values()])


def test_a_rank_that_moves_to_a_spare_finds_a_process_waiting(operator, supervisor, tmp_path):
    module = Preloaded(tmp_path)
    train = supervisor.keep("train", module.start, torch_distributed=True, preload=[module.NAME])
    used = set(ask(supervisor, train, os.getpid))
    module.wait_for(4)
    operator.spares = "c"
    operator.publish()
    for _ in range(3):
        assert set(ask(supervisor, train, os.getpid)) == used
    idle = module.wait_for(5) - used

    operator.publish(train={0: "cb"})
    pids, variables = zip(*ask(supervisor, train, lambda: (os.getpid(), dict(os.environ))), strict=True)
    assert (set(pids) < idle, len(idle)) == (True, 3)
    address = supervisor.placement["train"][0].address
    assert [(each["RANK"], each["MASTER_ADDR"], each["OF_THE_JOB"]) for each in variables] == [
        ("0", address, "ran"),
        ("1", address, "ran"),
    ]


def test_a_module_that_cannot_be_imported_is_named(supervisor):
    def start(worker):
        return Actor.options(**worker.options()).remote()

    with pytest.raises(TypeError, match="preload must be a list of module names, not 'torch'"):
        supervisor.keep("train", start, preload="torch")
    train = supervisor.keep("train", start, torch_distributed=True, preload=["not_installed"])
    with pytest.raises(rlplacement.PlacementError, match="No module named 'not_installed'"):
        ask(supervisor, train, os.getpid)
