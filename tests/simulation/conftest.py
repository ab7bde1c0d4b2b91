import contextlib

import pytest

from tests.simulation.simulation import Simulation


@pytest.fixture
def simulate():
    """Makes simulations, and closes them afterwards. That fails the test if the controller logged a bug."""
    with contextlib.ExitStack() as stack:
        yield lambda *nodes, **options: stack.enter_context(contextlib.closing(Simulation(*nodes, **options)))
