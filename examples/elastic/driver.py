"""Keeps an actor for each worker while the job is scaled, and prints where they are at each change."""

import json
import os
import time

import ray

import rlplacement


@ray.remote
class Worker:
    def step(self):
        labels = ray.get_runtime_context().get_node_labels()
        return {"rack": labels.get("rack-id"), "host": labels.get("host-id"), "pid": os.getpid()}


def start(worker):
    return Worker.options(**worker.options()).remote()


ray.init()
with rlplacement.Supervisor(rlplacement.connect()) as supervisor:
    actors = {name: supervisor.keep(name, start) for name in ("train", "rollout")}
    last = None
    while True:
        with supervisor.step():
            places = {
                name: ray.get([each.step.remote() for each in own.values()]) for name, own in actors.items()
            }
            if places != last:
                print(json.dumps(last := places), flush=True)
        time.sleep(1)
