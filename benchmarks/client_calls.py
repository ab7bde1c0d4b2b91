"""The time of each call that a driver makes, on a small and a large placement, on plain Ray."""

import os
import pickle
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import ray

import rlplacement
from tests.isolated import has_default_route
from tests.raylab import RayLab, last_json

HOSTS, GPUS, CPUS = 4, 8, 600
ROUNDS = 5
# The number of trainers, and of replicas of four workers.
SMALL, LARGE = (4, 1), (32, 499)


def job(trainers, replicas):
    return {
        "components": [
            {"name": "train", "workers": trainers, "resources": {"gpu": 1}},
            {"name": "env", "replicas": replicas, "workers": 4, "resources": {"cpu": 1}},
            {"name": "buffer", "perHostOf": "train"},
        ]
    }


def every_options(placement):
    return [worker.options() for worker in placement.workers]


# Each gets a placement that has just been connected, so that it pays for what is built on first use.
CALLS = {
    "connect": lambda placement: rlplacement.connect(placement.name),
    "workers": lambda placement: placement.workers,
    "options, of every worker": every_options,
    "spec": lambda placement: placement.spec,
    "pools": lambda placement: placement.pools,
    "by_role": lambda placement: placement.by_role("Env"),
    "planned": lambda placement: placement.planned(),
    "trainers_by_buffer": lambda placement: placement.trainers_by_buffer(),
    "summary": lambda placement: placement.summary(),
    "changes_since": lambda placement: placement.changes_since(placement),
    "a pickled copy": lambda placement: pickle.loads(pickle.dumps(placement)),
    "actual": lambda placement: placement.actual(),
    "lost": lambda placement: placement.lost(),
    "at_risk": lambda placement: placement.at_risk(),
    "moves": lambda placement: placement.moves(),
    "wait_for_change(0)": lambda placement: placement.wait_for_change(0),
    "with_env": lambda placement: placement["env"].with_env({"PYTHONPATH": "/code"}),
    "with_torch_distributed": lambda placement: placement["env"].with_torch_distributed(),
    "with_profiler": lambda placement: placement["env"].with_profiler("env RANK={rank}"),
    "with_logs": lambda placement: placement["env"].with_logs("/logs"),
}


# This runs under `rlplacement run`. It prints when it began and ended, and the time of each call.
PROGRAM = """
import json, time, timeit
began = time.time()
import rlplacement

def busy():
    with rlplacement.busy("save"):
        pass

calls = dict(should_stop=rlplacement.should_stop, report_step=lambda: rlplacement.report_step(1), busy=busy)
seconds = {name: timeit.timeit(call, number=200) / 200 for name, call in calls.items()}
print(json.dumps([began, time.time(), seconds]))
"""


def under_run():
    command = [sys.executable, "-m", "rlplacement", "run", "--", sys.executable, "-c", PROGRAM]
    address, called = ray.get_runtime_context().gcs_address, time.time()
    output = subprocess.check_output(command, env=os.environ | {"RAY_ADDRESS": address}, text=True)
    began, ended, calls = last_json(output)
    return {"run, until the command": began - called, "run, after the command": time.time() - ended, **calls}


def measure(trainers, replicas):
    seconds = defaultdict(list)

    def timed(name, call, *arguments):
        began = time.perf_counter()
        result = call(*arguments)
        seconds[name].append(time.perf_counter() - began)
        return result

    timed("reserve", rlplacement.reserve, "job", job(trainers, replicas))
    placement = timed("reserve, one more replica", rlplacement.reserve, "job", job(trainers, replicas + 1))
    timed("gpu_ids", placement.gpu_ids)
    for name, call in CALLS.items():
        for _ in range(ROUNDS):
            timed(name, call, rlplacement.connect("job"))
    for _ in range(ROUNDS):
        for name, each in under_run().items():
            seconds[name].append(each)
    with rlplacement.Supervisor(placement) as supervisor:
        timed(
            "Supervisor.keep",
            supervisor.keep,
            "buffer",
            lambda worker: Idle.options(**worker.options()).remote(),
        )
        for _ in range(ROUNDS):
            timed("Supervisor.step", empty_step, supervisor)
    print(placement.summary(), flush=True)
    timed("release", placement.release)
    return {name: statistics.median(each) for name, each in seconds.items()}


@ray.remote
class Idle:
    pass


def empty_step(supervisor):
    with supervisor.step():
        pass


def main() -> int:
    if has_default_route():
        return subprocess.call([sys.executable, "-m", "tests.isolated", sys.executable, "-m", __spec__.name])
    with RayLab() as lab:
        for host in range(HOSTS):
            lab.add_node(gpus=GPUS, cpus=CPUS, labels={"host-id": f"h{host}", "rack-id": "r1"})
        with ray.init(address=lab.address, log_to_driver=False):
            small, large = measure(*SMALL), measure(*LARGE)
    print(f"{'ms':28}{'small':>10}{'large':>10}")
    for name in small:
        print(f"{name:28}{1000 * small[name]:10.2f}{1000 * large[name]:10.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
