"""The goodput benchmark's sums, on runs that are short enough to work out by hand. A step takes 1 s."""

import pytest

from benchmarks.training.losses import Loss, loss_between


def steps(*rows):
    """Each row is a step's time, its number, the engines that fed it, and the trainers' process."""
    usual = [(time, time, 2, "old") for time in range(1, 9)]
    return [
        {"time": time, "number": number, "engines": [{}] * engines, "trainers": process}
        for time, number, engines, process in (*usual, *rows)
    ]


@pytest.mark.parametrize(
    ("run", "loss"),
    [
        (steps((9, 9, 2, "old")), Loss(0, 0, 1, False)),
        # All 16 GPUs stand still for 10 s.
        (steps((19, 9, 2, "new")), Loss(160, 0, 11, True)),
        # The same, and steps 6 to 8 have to be done again.
        (steps((19, 6, 2, "new")), Loss(208, 3, 11, True)),
        # An engine's 4 GPUs are missing for two steps.
        (steps((9, 9, 1, "old"), (10, 10, 1, "old"), (11, 11, 2, "old")), Loss(8, 0, 1, False)),
    ],
)
def test_a_loss_is_the_gpu_time_that_left_no_work(run, loss):
    assert loss_between(run, 7, len(run) - 1) == loss
