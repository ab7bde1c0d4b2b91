import pytest
import ray

from tests.isolated import has_default_route
from tests.ray import client_scenarios
from tests.raylab import RayLab


@pytest.fixture(scope="session", autouse=True)
def no_route_out():
    if has_default_route():
        pytest.exit("These tests start Ray, which must have no route out: run `make test-ray`.", returncode=2)


@pytest.fixture(scope="session")
def shared_lab():
    """Ray's timers are at their defaults."""
    with RayLab() as lab:
        yield lab


@pytest.fixture(scope="module")
def lab(request, shared_lab):
    """The hosts a, b and c in one rack, with this process as a driver. A module may set LAB_RUNTIME_ENV."""
    client_scenarios.add_missing_hosts(shared_lab, "abc")
    # The nodes then need nothing from the tests' folder.
    for module in (request.module, client_scenarios):
        ray.cloudpickle.register_pickle_by_value(module)
    runtime_env = getattr(request.module, "LAB_RUNTIME_ENV", None)
    with ray.init(address=shared_lab.address, log_to_driver=False, runtime_env=runtime_env):
        yield shared_lab
