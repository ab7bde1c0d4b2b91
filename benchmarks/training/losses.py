"""Works out what the faults cost from the steps that the jobs reported, and judges the targets."""

import statistics
from itertools import pairwise
from typing import NamedTuple

from benchmarks.training.faults import DRAINED, SILENT, STRIKE
from benchmarks.training.job import GPUS_PER_HOST, HOSTS
from benchmarks.training.setups import BASELINES

SCALED_DOWN, SCALED_UP = "A scale down", "A scale up"
GPUS = HOSTS * GPUS_PER_HOST


class Loss(NamedTuple):
    gpu_seconds: float
    # Steps that had finished, and were undone by going back to a checkpoint.
    steps: int


class Target(NamedTuple):
    what: str
    measured: float
    most: float

    @property
    def is_met(self):
        return self.measured <= self.most


def step_seconds(run):
    """The median before the first fault. A mean would show when another set-up's pods were starting."""
    calm = run["steps"][: min(fault["before"] for fault in run["faults"].values()) + 1]
    return statistics.median(later["time"] - earlier["time"] for earlier, later in pairwise(calm))


def loss_to(run, kind):
    """All GPU time from the last step before the fault to the first after it, less the steps gained."""
    fault = run["faults"][kind]
    steps = run["steps"][fault["before"] : fault["after"] + 1]
    gained = (steps[-1]["number"] - steps[0]["number"]) * step_seconds(run)
    return Loss(
        gpu_seconds=(steps[-1]["time"] - steps[0]["time"] - gained) * GPUS,
        steps=sum(earlier["number"] + 1 - later["number"] for earlier, later in pairwise(steps)),
    )


def gpu_seconds_lost(run):
    return sum(loss_to(run, kind).gpu_seconds for kind in STRIKE)


def seconds_to_end(run, kind):
    """The time from the fault until the program had ended."""
    return run["faults"][kind]["ended"] - run["faults"][kind]["struck"]


def targets(runs):
    """Each figure is set against the baseline that did better in that figure."""
    baselines, ours = [runs[name] for name in BASELINES], [runs["run"], runs["spare"]]

    def ratio(figure, *among):
        return max(map(figure, among)) / min(map(figure, baselines))

    undone = sum(loss_to(run, kind).steps for run in ours for kind in (DRAINED, SCALED_DOWN, SCALED_UP))
    to_end = ratio(lambda run: seconds_to_end(run, SILENT), *ours)
    return [
        Target("GPU-seconds lost, with no spare", ratio(gpu_seconds_lost, runs["run"]), 1 / 2),
        Target("GPU-seconds lost, with one spare", ratio(gpu_seconds_lost, runs["spare"]), 1 / 3),
        Target("Steps lost to a drain or a scale", undone, 0),
        Target("From a silent node to the command's end", to_end, 1 / 3),
        Target("Step time", ratio(step_seconds, *ours), 1.01),
    ]


def seconds_saved_by_spare(runs):
    """The job's time that a spare saves at each fault, on average over the kinds."""
    return (gpu_seconds_lost(runs["run"]) - gpu_seconds_lost(runs["spare"])) / len(STRIKE) / GPUS
