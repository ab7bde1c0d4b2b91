"""The training that the same faults cost under plain KubeRay and under `rlplacement run`."""

import argparse
import json
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.on_cluster import rerun_on_cluster
from benchmarks.training import losses, plot
from benchmarks.training.faults import SILENT, STRIKE, default_node_monitoring
from benchmarks.training.job import CHECKPOINT_STEPS, GPUS_PER_HOST, HANG, HOSTS
from benchmarks.training.running import running_job
from benchmarks.training.setups import NAME, NODES_KEY, SETUPS
from e2e import faults, install, kube
from e2e.cluster import lifecycle, local
from e2e.cluster.layout import GPU_NODES
from e2e.cluster.programs import call

# The rows run at once, each on its own nodes. A baseline always shares the machine with a job under `run`.
SCHEDULE = {
    "first": (GPU_NODES[:3], ("rayjob", "spare")),
    "second": (GPU_NODES[3:], ("run", "in-place")),
    "system": ((), ("hang",)),
}
# A fault at a random time finds this many steps unsaved, on average.
UNSAVED_STEPS = CHECKPOINT_STEPS // 2
# A pod that is deleted or evicted works on for 30 s, and so ends with that many if it is struck this early.
UNSAVED_STEPS_BEFORE_GRACE = 1
# These are enough to show whether steps are lost, where the time is not compared.
FEW_UNSAVED_STEPS = 5
# The launcher's default limit is ten minutes.
HANG_TIMEOUT_SECONDS = 900


def strike(job, kind):
    job.wait_for_pods()
    unsaved = UNSAVED_STEPS if kind == SILENT else UNSAVED_STEPS_BEFORE_GRACE
    before = job.next_step(lambda step: step["unsaved"] == unsaved, "the step at which a fault is due")
    last = job.steps[before]
    victim, struck = last["workers"][-1], time.time()

    def is_without_victim(step):
        return step["attempt"] != last["attempt"] and victim not in step["workers"]

    job.say(f"{kind}: {victim['node']}, after step {last['number']}")
    with STRIKE[kind](job, victim):
        after = job.next_step(is_without_victim, "the job to train again", after=before)
        job.say(f"training again, at step {job.steps[after]['number']}")
    return {"before": before, "after": after, "struck": struck, "ended": job.end_of(last)}


def scale(job, replicas):
    before = job.next_step(lambda step: step["unsaved"] >= FEW_UNSAVED_STEPS, "some unsaved steps")
    job.say(f"scaling to {replicas}")
    kube.kubectl("scale", "rlp", NAME, f"--replicas={replicas}", namespace=job.namespace)
    after = job.next_step(lambda step: len(step["workers"]) == replicas, "the new size", after=before)
    return {"before": before, "after": after}


def hang(job):
    before = job.next_step(lambda step: step["unsaved"] == UNSAVED_STEPS, "the step at which a hang is due")
    last, struck = job.steps[before], time.time()
    job.say(f"a worker hangs, after step {last['number']}")
    (job.folder / HANG).touch()
    after = job.next_step(
        lambda step: step["attempt"] != last["attempt"],
        "a restart",
        after=before,
        timeout=HANG_TIMEOUT_SECONDS,
    )
    return {"before": before, "after": after, "struck": struck, "ended": job.end_of(last)}


def measure(name, nodes_label):
    with running_job(name, nodes_label) as job:
        job.next_step(lambda step: step["number"] >= CHECKPOINT_STEPS, "the first checkpoint", timeout=600)
        found = {kind: strike(job, kind) for kind in STRIKE} if job.setup.has_gpus else {HANG: hang(job)}
        if job.setup.is_under_run and job.setup.has_gpus:
            found |= {losses.SCALED_DOWN: scale(job, HOSTS - 1), losses.SCALED_UP: scale(job, HOSTS)}
        if job.setup.is_under_run:
            job.say(call(sys.executable, "-m", "rlplacement.cli", "history", NAME, "-n", job.namespace))
        return {"faults": found, "steps": list(job.steps)}


def measure_in_turn(nodes_label, nodes, names):
    """A set-up that fails is left out, so that the others still give their figures."""
    runs = {}
    with faults.node_labels(nodes, {NODES_KEY: nodes_label}):
        for name in names:
            try:
                runs[name] = measure(name, nodes_label)
            except Exception:
                print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
    return runs


def report(runs, plot_path):
    """Prints the figures, and returns whether every target that they allow to be judged is met."""
    compared = {name: runs[name] for name in SETUPS if name in runs and SETUPS[name].has_gpus}
    by_title = {
        SETUPS[name].title: {kind: losses.loss_to(run, kind) for kind in STRIKE}
        for name, run in compared.items()
    }
    for run, (title, by_kind) in zip(compared.values(), by_title.items(), strict=True):
        print(f"\n{title}: {losses.gpu_seconds_lost(run):.0f} GPU-seconds lost in all")
        for kind, loss in by_kind.items():
            print(f"  {kind:20}{loss.gpu_seconds:6.0f} GPU-seconds and {loss.steps} steps")
        print(f"  A step takes {losses.step_seconds(run):.4f} s.")
        print(f"  The command ended {losses.seconds_to_end(run, SILENT):.1f} s after the node went silent.")
    if hung := runs.get("hang"):
        ended, loss = losses.seconds_to_end(hung, HANG), losses.loss_to(hung, HANG)
        print(f"\nA hang ended after {ended:.0f} s, and cost {loss.gpu_seconds / losses.GPUS:.0f} s.")
    if len(compared) < sum(each.has_gpus for each in SETUPS.values()):
        print("\nThe targets are judged only when all set-ups have run.")
        return True
    saved = losses.seconds_saved_by_spare(runs)
    print(f"\nA spare idles {GPUS_PER_HOST} GPUs, and saves {saved:.0f} s at each fault.")
    if saved > 0:
        print(f"It pays from one fault in {saved * HOSTS:.0f} s; with N hosts, in N x {saved:.0f} s.")
    if plot_path:
        plot.draw(by_title, plot_path)
    print("\nAgainst the better baseline:")
    for each in (targets := losses.targets(runs)):
        verdict = "met   " if each.is_met else "MISSED"
        print(f"{verdict}  {each.what}: {each.measured:.3f}, at most {each.most:.3f}")
    return all(each.is_met for each in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETUPS, nargs="+", default=list(SETUPS), help="the set-ups to run")
    parser.add_argument("--plot", type=Path, help="draw the figures into this file")
    parser.add_argument("--steps", type=Path, help="write every step that the jobs report into this file")
    options = parser.parse_args()
    if lifecycle.backend() is not local:
        sys.exit("This benchmark cuts a node's network and mounts a folder, so it needs the local back end.")
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    lifecycle.mend()
    install.install_operator()
    install.give_image_to_workers()
    with default_node_monitoring(), ThreadPoolExecutor(len(SCHEDULE)) as threads:
        rows = [
            threads.submit(measure_in_turn, label, nodes, [name for name in names if name in options.only])
            for label, (nodes, names) in SCHEDULE.items()
        ]
        runs = {name: run for row in rows for name, run in row.result().items()}
    if options.steps:
        options.steps.write_text(json.dumps(runs))
    is_met = report(runs, options.plot)
    if failed := sorted(set(options.only) - runs.keys()):
        print(f"FAILED  {', '.join(failed)}")
    return int(bool(failed) or not is_met)


if __name__ == "__main__":
    sys.exit(main())
