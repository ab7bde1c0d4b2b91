"""Ends an actor's child processes with it.

An orphan, such as an inference engine's worker, would keep the GPU memory that the next start needs. Before
2.57, Ray leaves them running. Later versions miss a crash while a forked child holds the actor's sockets.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ray.actor import ActorClass
from ray.runtime_env import RuntimeEnv

from rlplacement.client.setup_hooks import SetupHook, with_setup_hook


@contextlib.contextmanager
def ended_with_their_actors() -> Iterator[None]:
    """Covers the actors that are created in the block, whether they are killed later or crash."""
    create = ActorClass._remote

    # The hook is not put in `worker.options()`, where it would replace the runtime_env of the actor's class.
    def create_with_hook(*arguments: Any, runtime_env: Any = None, **options: Any) -> Any:
        with_hook = RuntimeEnv(**with_setup_hook(runtime_env or {}, _watcher_hook))
        return create(*arguments, runtime_env=with_hook, **options)

    with mock.patch.object(ActorClass, "_remote", create_with_hook):
        yield


def _watcher_hook() -> SetupHook:
    """The process leads a POSIX process group, which a small shell process kills once it has ended."""

    def hook(run_earlier: Callable[[], None]) -> None:
        import os
        import subprocess

        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        # The read returns once this process has closed the pipe by ending. The watcher is no child of it,
        # since Ray kills those first at an orderly exit.
        script = "trap '' HUP INT TERM; exec 3<&0; (read line <&3; kill -s KILL 0) &"
        shell = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)
        shell.wait()
        assert shell.stdin
        # A forked child must not hold the pipe open. This reference also keeps it open here.
        os.register_at_fork(after_in_child=shell.stdin.close)
        run_earlier()

    return hook
