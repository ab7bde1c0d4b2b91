import contextlib
import os

import pytest
import ray

import rlplacement
from tests.frameworks.launching import Run
from tests.isolated import ADDRESSES, has_default_route
from tests.paths import ROOT
from tests.raylab import RayLab


@pytest.fixture(scope="session")
def lab():
    """r1: a, b    r2: c. Each has 2 GPUs, and their addresses and ids run against that order."""
    if has_default_route():
        pytest.exit("These tests start Ray, which must have no route out: run `make test-frameworks`.", 2)
    here = ROOT / "tests" / "frameworks"
    path = os.pathsep.join(map(str, [here / "fake_gpus", here / "stand_ins", ROOT, ROOT / "operator"]))
    env = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    with RayLab(env=env, fast_failure=True, head={"cpus": 2, "env": {"RLINF_NODE_RANK": "0"}}) as lab:
        for rank, (host, rack) in enumerate([("a", "r1"), ("b", "r1"), ("c", "r2")], start=1):
            lab.add_node(
                gpus=2,
                cpus=12,
                labels={"host-id": host, "rack-id": rack},
                ip=ADDRESSES[8 - rank],
                env={
                    "RLINF_NODE_RANK": str(rank),
                    "FAKE_GPUS": "2",
                    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": f"{9 - rank}a" * 28,
                },
            )
        assert [node.id[0] for node in lab.nodes] == ["8", "7", "6"]
        ray.init(address=lab.address, log_to_driver=False)
        yield lab
        ray.shutdown()


@pytest.fixture
def reserve(lab):
    """Reserves until the test ends: by default the example of that name."""
    with contextlib.ExitStack() as stack:

        def reserve(name, spec=None):
            example = ROOT / "examples" / "frameworks" / f"{name}.yaml"
            return stack.enter_context(rlplacement.reserve(name, spec or example))

        yield reserve


@pytest.fixture
def launch(lab, tmp_path):
    """Reserves a spec until the test ends, and returns the `Run` that is to use it."""
    with contextlib.ExitStack() as stack:
        yield lambda name, spec: stack.enter_context(contextlib.closing(Run(lab, name, spec, tmp_path)))
