import pytest

from tests.isolated import has_default_route


@pytest.fixture(scope="session", autouse=True)
def no_route_out():
    if has_default_route():
        pytest.exit("These tests start Ray, which must have no route out: run `make test-ray`.", returncode=2)
