"""A thousand seeded faults, and a controller that is killed at every write of each kind of change."""

import pytest

from e2e.chaos.checks import assert_undisturbed
from tests.simulation.chaos import checks, faults
from tests.simulation.chaos.world import LAYOUTS, World

SEEDS = 8
FAULTS_PER_SEED = 25


def launched(simulate, layout, seed):
    world = World(simulate, layout, seed)
    checks.Invariants(world)
    world.launch()
    checks.settle(world)
    return world


def start_actors(world):
    world.cluster.start_actors("job")
    return checks.settle(world)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_job_survives_a_series_of_faults(simulate, layout, seed):
    world = launched(simulate, layout, f"{layout}-{seed}")
    before = start_actors(world)
    for fault in world.random.sample(faults.CATALOGUE, FAULTS_PER_SEED):
        print(world.sim.clock.timestamp(), fault.func.__name__, fault.keywords or "")
        victims = fault(world) or set()
        after = checks.settle(world)
        assert_undisturbed(before, after, victims)
        checks.assert_required_holds(world)
        assert not world.sim.logged_bugs, world.sim.logged_bugs[0]
        before = start_actors(world) if victims else after
    checks.assert_comes_to_rest(world)
    assert_undisturbed(before, checks.settle(world), set())
