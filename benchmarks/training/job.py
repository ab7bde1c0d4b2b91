"""The program of every set-up, which runs in the head pod: `python job.py FOLDER [--placement]`.

Like verl, it exits when a worker dies, and resumes from its checkpoint when it is started again. The GPUs are
fake, so a sleep stands for a step. The folder outlives the head, and the benchmark reads it too.
"""

import json
import os
import socket
import sys
import threading
import time
import uuid
from itertools import count
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rlplacement

HOSTS, GPUS_PER_HOST = 2, 4
STEP_SECONDS, CHECKPOINT_STEPS = 1.0, 60
HEARTBEAT_SECONDS = 0.2
# The files in the folder. Once the benchmark has made the last one, a worker hangs in its next step.
STEPS, CHECKPOINT, HANG = "steps.jsonl", "checkpoint", "hang"


@ray.remote
class Trainer:
    def step(self, hangs):
        time.sleep(10**6 if hangs else STEP_SECONDS)
        return {"pod": socket.gethostname(), "node": os.environ.get("NODE_NAME")}


def worker_options(has_placement):
    if has_placement:
        return [worker.options() for worker in rlplacement.connect().workers]
    group = ray.util.placement_group([{"GPU": GPUS_PER_HOST, "CPU": 1}] * HOSTS)
    ray.get(group.ready())
    strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(HOSTS))
    return [{"num_gpus": GPUS_PER_HOST, "num_cpus": 1, "scheduling_strategy": each} for each in strategies]


def heartbeat_file(folder, attempt):
    """It was last touched just before that start of the program ended, even if it was killed."""
    return folder / f"alive-{attempt}"


def keep_touching(path):
    while True:
        path.touch()
        time.sleep(HEARTBEAT_SECONDS)


def train(folder, has_placement):
    attempt, checkpoint, hang = uuid.uuid4().hex, folder / CHECKPOINT, folder / HANG
    threading.Thread(target=keep_touching, args=(heartbeat_file(folder, attempt),), daemon=True).start()
    ray.init()
    trainers = [Trainer.options(**options).remote() for options in worker_options(has_placement)]
    saved_step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    for step in count(saved_step + 1):
        if hangs := hang.exists():
            hang.unlink()
        workers = ray.get([each.step.remote(hangs and rank == 0) for rank, each in enumerate(trainers)])
        stop = rlplacement.should_stop()
        if saved := stop or step - saved_step >= CHECKPOINT_STEPS:
            (partial := checkpoint.with_suffix(".new")).write_text(str(saved_step := step))
            partial.replace(checkpoint)
        row = {"time": time.time(), "number": step, "unsaved": step - saved_step}
        with (folder / STEPS).open("a") as steps:
            print(json.dumps({**row, "attempt": attempt, "workers": workers}), file=steps)
        rlplacement.report_step(step, saved=saved)
        if stop:
            return


if __name__ == "__main__":
    train(Path(sys.argv[1]), "--placement" in sys.argv)
