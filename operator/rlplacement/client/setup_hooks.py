"""Runs a function in an actor's process as that starts, before any of the user's code.

Ray has one setup hook for a process, and its public calls set that only for a whole job. So each of ours is
given the hook that it replaces, and calls it. The hooks are nested functions, as in `probes`.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR as _VARIABLE
from ray._private.runtime_env.setup_hook import export_setup_func_callable

from rlplacement.client.worker import merge_runtime_envs

# Its argument runs the hook that the process would have had otherwise.
SetupHook = Callable[[Callable[[], None]], None]


def with_setup_hook(
    runtime_env: Mapping[str, Any], make_hook: Callable[..., SetupHook], *arguments: Hashable
) -> dict[str, Any]:
    """Returns the runtime environment with the hook that `make_hook(*arguments)` returns.

    Equal arguments give equal results, so that Ray can match an actor with a process that is waiting.
    """
    context = ray.get_runtime_context()
    earlier = merge_runtime_envs(context.runtime_env, runtime_env).get("env_vars", {}).get(_VARIABLE)
    # A hook is stored for one job, and job ids are unique only within a cluster.
    job = context.get_node_id(), context.get_job_id()
    return merge_runtime_envs(runtime_env, _export(job, earlier, make_hook, arguments))


@cache
def _export(
    _job: Hashable, earlier: str | None, make_hook: Callable[..., SetupHook], arguments: tuple[Hashable, ...]
) -> dict[str, Any]:
    hook = make_hook(*arguments)

    def run_earlier() -> None:
        from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook

        if earlier and (error := load_and_execute_setup_hook(earlier)):
            raise RuntimeError(error)

    def set_up() -> None:
        hook(run_earlier)

    return {"env_vars": export_setup_func_callable({}, set_up, ray._private.worker.global_worker)["env_vars"]}
