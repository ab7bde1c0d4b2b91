"""Works out what a fault cost, from the steps that the job reported."""

import statistics
from itertools import pairwise
from typing import NamedTuple

from benchmarks.training.job import ENGINES, GPUS_PER_WORKER, RANKS


class Loss(NamedTuple):
    gpu_seconds: float
    # Steps that had finished, and were undone by going back to a checkpoint.
    steps: int
    # The longest time between two steps, in usual steps.
    longest_pause: float
    trainer_restarted: bool


def loss_between(steps, first, last):
    """The loss from `steps[first]`, the last before the fault, to `steps[last]`, when the job is whole again.

    It is all of the job's GPU time in between, less the work that the job has gained by the end. A step
    is worth its usual time on the trainers' GPUs, and on those of the engines that fed it.
    """
    usual = statistics.median(later["time"] - earlier["time"] for earlier, later in pairwise(steps))
    held = (steps[last]["time"] - steps[first]["time"]) * (RANKS + ENGINES)
    gained = usual * (_workers_in_kept_steps(steps[: last + 1]) - _workers_in_kept_steps(steps[: first + 1]))
    pairs = list(pairwise(steps[first : last + 1]))
    return Loss(
        gpu_seconds=(held - gained) * GPUS_PER_WORKER,
        steps=sum(earlier["number"] + 1 - later["number"] for earlier, later in pairs),
        longest_pause=max(later["time"] - earlier["time"] for earlier, later in pairs) / usual,
        trainer_restarted=any(earlier["trainers"] != later["trainers"] for earlier, later in pairs),
    )


def _workers_in_kept_steps(steps):
    """A step that repeats a number undoes the earlier step of that number, and all after it."""
    kept = []
    for step in steps:
        kept[step["number"] - 1 :] = [RANKS + len(step["engines"])]
    return sum(kept)
