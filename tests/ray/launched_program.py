"""A training program for `rlplacement run`: `python launched_program.py FOLDER OPTIONS_AS_JSON`.

It appends what it does to FOLDER/events. A test steers it with the files `finish`, `crash` and `hang` there.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import rlplacement
from rlplacement.client import launcher_link

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
checkpoint = folder / "checkpoint"


def note(event, **fields):
    with (folder / "events").open("a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")


def take(name):
    if found := (folder / name).exists():
        (folder / name).unlink()
    return found


def start_children():
    """One has left the session and its parent, and the other has none of the variables."""
    orphan = subprocess.check_output(["setsid", "sh", "-c", "sleep 3600 >/dev/null 2>&1 & echo $!"])
    return [os.getpid(), int(orphan), subprocess.Popen(["/bin/sleep", "3600"], env={}).pid]


def wait_in_a_collective():
    time.sleep(3600)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@ray.remote(num_cpus=0)
class Rank:
    async def call(self, function, *arguments):
        return function(*arguments)


def ask_and_report(step):
    stop = rlplacement.should_stop()
    if saved := stop or step == options.get("save_at"):
        time.sleep(options.get("save_seconds", 0))
        checkpoint.write_text(str(step))
    note("step", step=step)
    rlplacement.report_step(step, saved=saved)
    return stop


ray.init(namespace="launched", logging_level="ERROR", runtime_env={"env_vars": {"OF_THE_PROGRAM": "1"}})
placement = rlplacement.connect(timeout=0)
actors = [Rank.options(**worker.options()).remote() for worker in placement["train"]]
engines = [Rank.options(**worker.options()).remote() for worker in placement.get("rollout", ())]
if host := options.get("outside"):
    node_id = next(node.node_id for node in placement.nodes if node.host == host)
    on_host = NodeAffinitySchedulingStrategy(node_id, soft=True)
    # Ray ignores a soft affinity of an actor that takes no resources, and chooses a node at random.
    outside = {"num_cpus": 0.1, "scheduling_strategy": on_host}
    # These names are free for the next start only if the launcher removes them.
    engines.append(Rank.options(name="store", lifetime="detached", **outside).remote())
    ray.util.placement_group([{"CPU": 0.5}], name=folder.name, lifetime="detached")
pids = [start_children(), *ray.get([actor.call.remote(start_children) for actor in (*actors, *engines)])]
launcher_link.framework_restarts(options.get("restarts", ()), follows_rebuilds="follows" in options)
if message := options.get("refuse"):
    actors[0].call.remote(launcher_link.refuse, message)
note("start", pids=pids, hosts=[worker.host for worker in placement["train"]])
time.sleep(options.get("start_seconds", 0))

step = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 0
while not (folder / "finish").exists():
    if step == options.get("crash_at") or take("crash"):
        sys.exit(7)
    if take("hang"):
        ray.get(actors[-1].call.remote(wait_in_a_collective))
    if step == options.get("validate_at"):
        with rlplacement.busy("validation"):
            time.sleep(options["validation_seconds"])
    if step == options.get("compute_at"):
        ray.get(actors[-1].call.remote(compute, options["validation_seconds"]))
    ray.get([actor.call.remote(time.sleep, options.get("step_seconds", 0.2)) for actor in actors])
    if options.get("silent"):
        note("step", step=step)
    # The calls are made in an actor, as in verl.
    elif ray.get(actors[0].call.remote(ask_and_report, step)):
        sys.exit()
    step += 1
print("finished")
for pid in (pid for each in pids for pid in each[1:]):
    subprocess.run(["sh", "-c", f"kill {pid} 2>/dev/null"], check=False)
