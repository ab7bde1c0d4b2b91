"""Sends all that a worker's process prints to a file of its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import quote

from rlplacement.client.setup_hooks import SetupHook, with_setup_hook
from rlplacement.client.worker import Worker, merge_runtime_envs

# The path is in a variable so that all workers share one hook, each of which is a write to Ray's store.
_VARIABLE = "RLPLACEMENT_LOG_FILE"


def with_log_file(worker: Worker, folder: PurePosixPath) -> Worker:
    path = folder / worker.component / f"replica-{worker.replica}-rank-{worker.rank}.log"
    # Ray would expand a `$` in the value.
    runtime_env = merge_runtime_envs(worker.runtime_env, {"env_vars": {_VARIABLE: quote(str(path))}})
    return replace(worker, runtime_env=with_setup_hook(runtime_env, _redirect_hook))


def _redirect_hook() -> SetupHook:
    """It replaces the descriptors, and so covers C libraries, child processes and the report of a crash."""

    def hook(run_earlier: Callable[[], None]) -> None:
        import os
        from pathlib import Path
        from urllib.parse import unquote

        path = Path(unquote(os.environ[_VARIABLE]))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        run_earlier()

    return hook
