"""A thousand seeded faults, and a controller that is killed at every write of each kind of change."""

from itertools import count

import pytest

from tests.simulation.chaos import checks, faults, losses
from tests.simulation.chaos.world import LAYOUTS, World
from tests.simulation.manifests import SYSTEM_NODE
from tests.simulation.seeds import seeds

SEEDS_PER_LAYOUT = 8
FAULTS_PER_SEED = 25


def start_actors(world):
    checks.settle(world)
    world.cluster.start_actors("job")
    return checks.settle(world)


@pytest.mark.parametrize("seed", seeds(SEEDS_PER_LAYOUT, by_default=1))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_job_survives_a_series_of_faults(simulate, layout, seed):
    world = World(simulate, layout, f"{layout}-{seed}")
    checks.Invariants(world)
    world.launch()
    neighbour = world.add_neighbour()
    neighbours_groups = neighbour.groups()
    state = start_actors(world)
    world.cluster.ray.create_group([{"CPU": 1}], name="mine", selectors=[{"host-id": SYSTEM_NODE}])
    for fault in world.random.sample(faults.CATALOGUE, FAULTS_PER_SEED):
        print(world.sim.clock.timestamp(), fault.func.__name__, fault.keywords or "")
        victims = fault(world)
        state = checks.assert_recovers(world, state, victims)
        if victims:
            state = start_actors(world)
    checks.assert_comes_to_rest(world)
    checks.assert_recovers(world, state, None)
    assert (neighbour.groups(), world.sim.is_ready("job", "neighbour")) == (neighbours_groups, True)


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.long), "after"])
@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("steered", World.launch),
        ("unsteered", World.resize_job),
        ("unsteered", World.delete_guest),
        ("unsteered", losses.kill_node),
        ("steered-full-racks", losses.kill_node),
    ],
)
def test_the_next_leader_finishes_a_change_that_is_cut_short_at_any_write(simulate, layout, change, moment):
    for writes in count():
        print(f"killed {moment} write {writes}")
        world, state = World(simulate, layout, seed=1), None
        checks.Invariants(world)
        if change is not World.launch:
            world.launch()
            world.add_guest()
            state = start_actors(world)
        hook = getattr(world.sim.network, moment)
        kill = hook(lambda _, world=world: world.restart_controller(), write=True, skip=writes)
        victims = change(world)
        checks.assert_recovers(world, state or start_actors(world), victims)
        if kill.call is None:
            break
    assert writes >= 2, "the change wrote next to nothing"
