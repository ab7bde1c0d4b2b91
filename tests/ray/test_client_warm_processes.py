"""`preload` on real Ray, in a job that has a runtime environment and a setup hook of its own."""

import os
import sys

import pytest
import ray

import rlplacement
from rlplacement.client import warm_processes
from tests.ray.client_scenarios import Actor, Preloaded
from tests.ray.publisher import Publisher

pytestmark = pytest.mark.usefixtures("lab")

LAB_RUNTIME_ENV = {"worker_process_setup_hook": lambda: os.environ.update(OF_THE_JOB="ran")}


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


@pytest.mark.long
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

    train = supervisor.keep("train", start, torch_distributed=True, preload=["not_installed"])
    with pytest.raises(rlplacement.PlacementError, match="No module named 'not_installed'"):
        ask(supervisor, train, os.getpid)


# It answers as NVIDIA's driver and torch do: 3 is CUDA_ERROR_NOT_INITIALIZED.
FAKE_CUDA = """
import ctypes, os, types

status, load = 3, ctypes.CDLL
driver = types.SimpleNamespace(cuDeviceGetCount=lambda count: status)
ctypes.CDLL = lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k)

def init():
    global status
    status = 0

def is_available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        init()
"""


def test_a_module_may_ask_for_cuda_and_one_that_initialises_it_is_named(supervisor, tmp_path):
    def start(worker):
        return Actor.options(
            **worker.options(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
        ).remote()

    def cuda_state():
        return sys.modules["fake_cuda"].status, os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")

    (tmp_path / "fake_cuda.py").write_text(FAKE_CUDA)
    (tmp_path / "asks.py").write_text("import fake_cuda; fake_cuda.is_available()")
    (tmp_path / "initialises.py").write_text("import fake_cuda; fake_cuda.init()")
    with rlplacement.Supervisor(supervisor.placement, timeout=120, max_restarts=0) as other:
        assert ask(other, other.keep("train", start, preload=["asks"]), cuda_state) == [(3, None)] * 2
    train = supervisor.keep("train", start, torch_distributed=True, preload=["asks", "initialises", "json"])
    with pytest.raises(rlplacement.PlacementError, match="module 'initialises' initialises CUDA"):
        ask(supervisor, train, os.getpid)


def test_the_actors_are_counted_only_after_a_change():
    def running():
        counted.append(True)
        yield from ()

    counted, warm = [], warm_processes.WarmProcesses(())
    for _ in range(3):
        warm.replenish(running(), ())
    warm.recount()
    warm.replenish(running(), ())
    assert len(counted) == 2
