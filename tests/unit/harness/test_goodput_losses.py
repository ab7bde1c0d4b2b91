"""The goodput benchmark's sums and verdict, on runs that are short enough to work out by hand."""

from pathlib import Path

import pytest
import yaml

from benchmarks.goodput import SCHEDULE, report
from benchmarks.training.faults import DRAINED, POD_DELETED, SILENT, STRIKE
from benchmarks.training.losses import SCALED_DOWN, SCALED_UP, Loss, loss_to, seconds_saved_by_spare, targets
from benchmarks.training.setups import SETUPS, manifests
from rlplacement.api.parsing import parse_spec


def run(pause, undone=(), *, to_end=60, step_seconds=1):
    """Each fault stops the job for `pause` seconds. Those in `undone` also take it back by 3 steps."""
    steps, faults = [{"time": 0, "number": 0}], {}

    def step(pause=0, undone=0):
        last = steps[-1]
        steps.append({"time": last["time"] + pause + step_seconds, "number": last["number"] + 1 - undone})

    for kind in (*STRIKE, SCALED_DOWN, SCALED_UP):
        for _ in range(5):
            step()
        faults[kind] = {"before": len(steps) - 1, "after": len(steps) + 1, "struck": 0, "ended": to_end}
        # The job may make a further step before the fault stops it.
        step()
        step(pause, 3 * (kind in undone))
    return {"steps": steps, "faults": faults}


RUNS = {
    "rayjob": run(197, STRIKE, to_end=70),
    "in-place": run(97, STRIKE),
    "run": run(39, [SILENT], to_end=15),
    "spare": run(9, [SILENT], to_end=18),
}


def test_a_loss_is_the_gpu_time_that_left_no_work():
    assert loss_to(run(0), DRAINED) == Loss(0, 0)
    assert loss_to(run(10), DRAINED) == Loss(80, 0)
    assert loss_to(run(10, [POD_DELETED]), POD_DELETED) == Loss(104, 3)


def test_the_figures_are_set_against_the_better_baseline():
    assert [each.measured for each in targets(RUNS)] == pytest.approx([0.4, 0.1, 0, 0.3, 1])
    assert seconds_saved_by_spare(RUNS) == 30
    assert report(RUNS, None)


@pytest.mark.parametrize(
    ("name", "worse", "missed"),
    [
        ("run", run(51, to_end=15), 0),
        ("spare", run(34, to_end=15), 1),
        ("run", run(9, [DRAINED], to_end=15), 2),
        ("spare", run(9, [SCALED_UP], to_end=15), 2),
        ("spare", run(9, to_end=21), 3),
        ("run", run(9, to_end=15, step_seconds=1.02), 4),
    ],
)
def test_each_target_can_be_missed(name, worse, missed):
    runs = RUNS | {name: worse}
    assert [at for at, each in enumerate(targets(runs)) if not each.is_met] == [missed]
    assert not report(runs, None)


@pytest.mark.parametrize("name", [name for _, names in SCHEDULE.values() for name in names])
def test_only_a_job_under_run_has_a_placement_and_that_is_valid(name):
    *_, job = manifests(SETUPS[name], Path("/folder"), "first", "operator")
    text = job["metadata"].get("annotations", {}).get("rlplacement.io/placement")
    evacuates = text and parse_spec(yaml.safe_load(text) | {"clusterRef": {"name": "ray"}}).repair.evacuate
    assert bool(evacuates) == ("rlplacement run" in job["spec"]["entrypoint"]) == SETUPS[name].is_under_run
