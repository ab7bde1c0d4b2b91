"""The training that the same faults cost under plain KubeRay, our defaults, and spares with evacuation."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.on_cluster import rerun_on_cluster
from benchmarks.training import plot
from benchmarks.training.faults import DRAINED, ENGINE_KILLED, STRIKE, seeded_faults
from benchmarks.training.job import CHECKPOINT_STEPS, ENGINES
from benchmarks.training.losses import loss_between
from benchmarks.training.setups import SETUPS, running_job
from e2e import install
from e2e.cluster import lifecycle, local

TARGET = 1 / 3
# A trainer that waited for a lost engine would pause for at least as long as Ray takes to notice, 6 steps.
LONGEST_PAUSE_STEPS = 3
# The next fault waits this long after the last has been mended, so that a new spare has done its imports.
REST_SECONDS = 6
# A job that has lost many steps trains on until it has this many, so that its reward can be judged.
STEPS_TO_LEARN, LEAST_FINAL_REWARD = 65, 0.95


def strike(job, fault):
    """Returns the positions of the last step before the fault, and of the first with the job whole again."""

    def is_time(step):
        in_phase = step["number"] % CHECKPOINT_STEPS == fault.steps_after_checkpoint
        return in_phase and len(step["engines"]) == ENGINES

    def is_whole_again(step):
        pods = {worker["pod"] for worker in (*step["trainers"], *step["engines"])}
        return len(step["engines"]) == ENGINES and victim["pod"] not in pods

    job.wait_for_pods()
    time.sleep(REST_SECONDS)
    before = job.next_step(is_time, "the step at which the fault is due")
    victim = fault.victim(before)
    print(
        f"  {time.strftime('%X')} {fault.kind}: {victim['node']}, after step {before['number']}", flush=True
    )
    first = job.steps.index(before)
    with STRIKE[fault.kind](job, victim):
        after = job.next_step(is_whole_again, "the job to be whole again")
        print(f"  {time.strftime('%X')} whole again, at step {after['number']}", flush=True)
    return first, next(at for at in range(first, len(job.steps)) if is_whole_again(job.steps[at]))


def measure(setup, faults, detection_seconds):
    print(setup.title, flush=True)
    with running_job(setup, detection_seconds) as job:
        job.next_step(lambda step: step["number"] >= CHECKPOINT_STEPS, "the first checkpoint")
        windows = [(fault.kind, *strike(job, fault)) for fault in faults]
        job.next_step(lambda step: step["number"] >= STEPS_TO_LEARN, "the job to have learned")
        return {"windows": windows, "steps": list(job.steps)}


def losses_by_kind(run):
    return {
        kind: [loss_between(run["steps"], *window) for struck, *window in run["windows"] if struck == kind]
        for kind in STRIKE
    }


def report(runs, plot_path):
    """Prints the figures, and returns whether each target is met."""
    met, means = {}, {}
    losses = {name: losses_by_kind(run) for name, run in runs.items()}
    for name, by_kind in losses.items():
        title, steps = SETUPS[name].title, runs[name]["steps"]
        reward = statistics.mean(step["reward"] for step in steps[-5:])
        print(f"\n{title}: the reward rose from {steps[0]['reward']:.2f} to {reward:.2f}")
        met[f"{title}: the job learns"] = reward >= LEAST_FINAL_REWARD
        means[title] = {}
        for kind, found in by_kind.items():
            seconds = statistics.mean(each.gpu_seconds for each in found)
            undone = statistics.mean(each.steps for each in found)
            means[title][kind] = seconds, undone
            pause = max(each.longest_pause for each in found)
            print(f"  {kind:28}{seconds:6.0f} GPU-seconds and {undone:g} steps lost; pause {pause:.1f} steps")
    if spares := losses.get("spares"):
        met["A drain loses no finished step"] = not any(each.steps for each in spares[DRAINED])
        met["A lost engine does not stop the trainer"] = all(
            not each.trainer_restarted and each.longest_pause <= LONGEST_PAUSE_STEPS
            for each in spares[ENGINE_KILLED]
        )
    if runs.keys() == SETUPS.keys():
        plain, *_, best = totals = [sum(seconds for seconds, _ in each.values()) for each in means.values()]
        print("\nGPU-seconds lost in all:", ", ".join(f"{each:.0f} ({each / plain:.2f})" for each in totals))
        met[f"Spares and evacuation lose at most {TARGET:.2f} of plain KubeRay's"] = best <= TARGET * plain
        if plot_path:
            plot.draw(means, plot_path)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2, help="how often each kind of fault strikes")
    parser.add_argument(
        "--detection-seconds",
        type=int,
        default=6,
        help="how long Ray waits for a silent node, in every set-up",
    )
    parser.add_argument("--only", choices=SETUPS, help="run one set-up")
    parser.add_argument("--plot", type=Path, help="draw the figures into this file")
    parser.add_argument("--steps", type=Path, help="write every step that the jobs report into this file")
    options = parser.parse_args()
    if lifecycle.backend() is not local:
        sys.exit("This benchmark mounts torch from this machine, so it needs the local back end.")
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    lifecycle.mend()
    install.install_operator()
    faults, runs = seeded_faults(options.seed, options.rounds), {}
    for name in [options.only] if options.only else SETUPS:
        runs[name] = measure(SETUPS[name], faults, options.detection_seconds)
        if options.steps:
            options.steps.write_text(json.dumps(runs))
    met = report(runs, options.plot)
    for target, is_met in met.items():
        print(f"{'met   ' if is_met else 'MISSED'}  {target}")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
