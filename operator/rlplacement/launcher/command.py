"""One start of the command, with all that it starts: processes here, and Ray jobs with their workers."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, TaskUnschedulableError

from rlplacement.api.spelling import some
from rlplacement.client import probes, ray_state, waiting
from rlplacement.client.launcher_link import LINK_VARIABLE
from rlplacement.client.worker import merge_runtime_envs
from rlplacement.launcher import processes
from rlplacement.launcher.gcs import JOB_METADATA_KEY, Gcs
from rlplacement.launcher.listener import Listener
from rlplacement.launcher.processes import Mark
from rlplacement.launcher.raylet_probes import RayletProbes

logger = logging.getLogger("rlplacement")
ray.cloudpickle.register_pickle_by_value(processes)

# `ray.init` merges this into its job's configuration. Ray's job submission passes its own the same way.
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_TASK_SECONDS = 60
# Ray learns that an actor has died before it learns that the actor's node has.
_RECENT_SECONDS = 20


def command_environment(
    inherited: Mapping[str, str], variables: Mapping[str, str], token: str
) -> dict[str, str]:
    """Has the `variables` set in the command, and in every worker of the Ray jobs that it starts."""
    # The first is for the stacks of a stall. Without the second, a process that sets its title, as Ray's and
    # vLLM's do, overwrites the variable that it is found by.
    variables = {"PYTHONFAULTHANDLER": "1", "SPT_NOENV": "1", **variables}
    config = json.loads(inherited.get(_JOB_CONFIG_VARIABLE) or "{}")
    config["runtime_env"] = merge_runtime_envs(config.get("runtime_env") or {}, {"env_vars": variables})
    config["metadata"] = (config.get("metadata") or {}) | {JOB_METADATA_KEY: token}
    return {
        # Without this, `ray.init` fails in a program that sets one of the variables itself, as NeMo-RL does.
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
        **{name: value for name, value in inherited.items() if name != processes.RAYLET_VARIABLE},
        **variables,
        _JOB_CONFIG_VARIABLE: json.dumps(config),
    }


class Command:
    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        listener: Listener,
        gcs: Gcs,
        raylet_probes: RayletProbes,
        node_ids: Iterable[str],
    ) -> None:
        """`node_ids` are the plan's nodes, where the job's tasks may have left processes."""
        self._token, self._gcs, self._probes, self._node_ids = (
            listener.token,
            gcs,
            raylet_probes,
            set(node_ids),
        )
        self._here = Mark(LINK_VARIABLE, listener.link, workers=False)
        self._process = subprocess.Popen(arguments, env=environment, start_new_session=True)
        # If the launcher is killed, its end of this pipe closes, and the shell kills the command.
        script = f"read line || kill -s KILL -- -{self._process.pid}"
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True
        )
        self._waiter = threading.Thread(target=self._process.wait, daemon=True)
        self._waiter.start()

    def wait(self, timeout: float) -> int | None:
        """Returns the exit code as a shell would give it, or None if the command still runs."""
        self._waiter.join(timeout)
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def send_signal(self, number: int, *, to_group: bool) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if to_group else os.kill)(self._process.pid, number)

    def actors_on(self, node_ids: Iterable[str]) -> list[Any]:
        """The job's actors that are on these nodes, or have just died there."""
        nodes, since = set(map(bytes.fromhex, node_ids)), (time.time() - _RECENT_SECONDS) * 1000
        found = []
        for actor in self._gcs.actors(self._gcs.job_ids(self._token)):
            death = actor.death_cause.actor_died_error_context
            has_just_died = death.reason in (death.NODE_DIED, death.WORKER_DIED) and actor.end_time > since
            if actor.node_id in nodes and (actor.state == actor.ALIVE or has_just_died):
                found.append(actor)
        return found

    def is_computing(self) -> bool:
        return any(self._on_nodes(processes.is_computing).values()) or processes.is_computing(self._here)

    def log_stacks(self, host_names: Mapping[str, str]) -> None:
        """This ends the job's processes. All are frozen first, so that none reacts to the end of another."""
        processes.freeze(self._here)
        self._on_nodes(processes.freeze)
        with_stacks = defaultdict(list)
        for node_id, found in self._on_nodes(processes.abort_for_stacks).items():
            for title, stacks in found:
                with_stacks[stacks].append(f"{title} on {host_names.get(node_id, node_id)}")
        # The rank that holds up the others is usually alone with its stack.
        for stacks, titles in sorted(with_stacks.items(), key=lambda each: len(each[1])):
            logger.warning("the stacks of %s:\n%s", some(titles), stacks or "  none were printed")
        logger.warning("the stacks of the command follow")
        processes.abort_for_stacks(self._here)

    def end(self) -> None:
        """Ends all that the command has started. It may have exited already."""
        processes.kill(self._here)
        self.send_signal(signal.SIGKILL, to_group=True)
        self.release()
        job_ids = self._gcs.job_ids(self._token)
        # Ray would end only the actors that are not detached, and only once it has missed their owner.
        for actor in self._gcs.actors(job_ids):
            if actor.state != actor.DEAD:
                self._gcs.kill_actor(actor.actor_id)
        if job_ids:
            self._gcs.remove_detached_groups(job_ids)
            self._on_nodes(processes.kill)

    def release(self) -> None:
        """Lets whatever the command has left running outlive the launcher."""
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"\n")

    def _on_nodes(self, function: Callable[[Mark], Any]) -> dict[str, Any]:
        """Runs the function for the job's workers on each of their nodes, but waits for no silent node."""

        def is_answering(node_id: str) -> bool:
            return node_id in self._probes.raylets and self._probes.raylets[node_id].is_answering

        self._node_ids |= {actor.node_id.hex() for actor in self._gcs.actors(self._gcs.job_ids(self._token))}
        # Ray starts no task on a node that is shutting down.
        node_ids = self._node_ids - ray_state.draining_nodes().keys()
        arguments = dict.fromkeys(filter(is_answering, node_ids), (self._here._replace(workers=True),))
        tasks = {task: node_id for node_id, task in probes.start_on_nodes(function, arguments).items()}
        results = {}
        for _ in waiting.attempts(_TASK_SECONDS, 0.05):
            for task in ray.wait(list(tasks), num_returns=len(tasks), timeout=0)[0]:
                node_id = tasks.pop(task)
                try:
                    results[node_id] = ray.get(task)
                except TaskUnschedulableError:
                    # The node has begun to shut down since it was chosen, and takes its processes along.
                    continue
                except RayError as error:
                    if is_answering(node_id):
                        logger.warning(
                            "the job's processes on the Ray node %s are unknown: %s", node_id, error
                        )
            if not any(map(is_answering, tasks.values())):
                break
        return results
