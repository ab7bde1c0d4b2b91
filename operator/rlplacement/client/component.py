"""A component's workers, and the settings that they start with."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, Literal, overload

import ray

from rlplacement.api.spec import Role
from rlplacement.client import probes
from rlplacement.client.errors import PlacementError, StalePlacement
from rlplacement.client.log_files import with_log_file
from rlplacement.client.nodes import Node
from rlplacement.client.process_group import process_group_variables, with_local_rank_hook
from rlplacement.client.worker import Worker, displaced, merge_runtime_envs

# These variables hold lists of directories, which are searched in order.
_PATH_LIKE = frozenset(
    {
        "CMAKE_PREFIX_PATH",
        "CPATH",
        "LD_LIBRARY_PATH",
        "LIBRARY_PATH",
        "PATH",
        "PKG_CONFIG_PATH",
        "PYTHONPATH",
    }
)


class _Workers(Sequence[Worker]):
    workers: tuple[Worker, ...]

    @overload
    def __getitem__(self, index: int) -> Worker: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Worker]: ...
    def __getitem__(self, index: int | slice) -> Worker | Sequence[Worker]:
        return self.workers[index]

    def __iter__(self) -> Iterator[Worker]:
        return iter(self.workers)

    def __len__(self) -> int:
        return len(self.workers)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that the workers are on, in the order of their first workers."""
        return tuple(dict.fromkeys(worker.node for worker in self.workers if worker.node))


@dataclass(frozen=True, repr=False)
class Replica(_Workers):
    """The workers of one replica, in rank order."""

    number: int
    workers: tuple[Worker, ...]

    def __repr__(self) -> str:
        return f"<Replica {self.number} of {self[0].component}: {len(self)} workers>"


@dataclass(frozen=True, repr=False)
class Component(_Workers):
    """The workers of a component, in replica, then rank order.

    Each `with_` method returns a copy whose workers have more in their `options()`.
    """

    name: str
    role: Role
    pool: str | None
    workers: tuple[Worker, ...]

    def __repr__(self) -> str:
        return f"<Component {self.name}: {len(self.replicas)} replicas, {len(self)} workers>"

    @cached_property
    def replicas(self) -> tuple[Replica, ...]:
        by_replica = groupby(self.workers, lambda worker: worker.replica)
        return tuple(Replica(index, tuple(workers)) for index, workers in by_replica)

    def with_env(
        self, variables: Mapping[str, str], *, paths: Literal["append", "override"] = "append"
    ) -> "Component":
        """Sets variables. With `append`, a path-like one keeps the entries that it had, after the new."""
        if paths not in ("append", "override"):
            raise ValueError(f"paths must be 'append' or 'override', not {paths!r}")
        for name, value in variables.items():
            if not isinstance(value, str):
                raise TypeError(f"the value of {name} must be a string, not {value!r}")
        appended = sorted(_PATH_LIKE.intersection(variables)) if paths == "append" else []
        found = (
            probes.processes([node.node_id for node in self.nodes], variables=appended) if appended else {}
        )

        def merged(worker: Worker) -> dict[str, Any]:
            before = {**_starting_values(worker, found, appended), **worker.runtime_env.get("env_vars", {})}
            joined = {name: join_paths(variables[name], before.get(name, "")) for name in appended}
            return {"env_vars": {**variables, **joined}}

        return self._with(merged)

    def with_torch_distributed(self) -> "Component":
        """Sets what `init_process_group` reads, so that each replica is a process group of its own."""
        require_hosts(self)
        if stale := displaced(self.workers):
            raise StalePlacement(str(next(iter(stale))))
        ports = probes.free_ports(Counter(str(replica[0].node_id) for replica in self.replicas))
        variables: dict[Worker, dict[str, str]] = {}
        for replica in self.replicas:
            variables |= process_group_variables(replica, ports[str(replica[0].node_id)].pop())
        workers = (with_runtime_env(worker, {"env_vars": variables[worker]}) for worker in self)
        return replace(self, workers=tuple(map(with_local_rank_hook, workers)))

    def with_profiler(
        self, command: str | Sequence[str], *, where: Callable[[Worker], bool] | None = None
    ) -> "Component":
        """Starts the chosen workers' Python under a command, such as `nsys profile -o /tmp/{rank}`."""
        words = shlex.split(command) if isinstance(command, str) else list(command)
        if not words:
            raise ValueError("the profiler's command is empty")
        chosen = {worker for worker in self if where is None or where(worker)}
        found = probes.processes({worker.node_id for worker in chosen if worker.node_id}, program=words[0])
        for node in self.nodes:
            # Without this check, Ray would retry the worker's start without a clear error.
            if node.node_id in found and not found[node.node_id].has_program:
                raise PlacementError(f"the profiler {words[0]!r} is not installed on {node.host}")
        of_job = ray.get_runtime_context().runtime_env.get("py_executable")

        def wrapped(worker: Worker) -> dict[str, Any]:
            if worker not in chosen:
                return {}
            python = found[worker.node_id].python if worker.node_id else sys.executable
            interpreter = worker.runtime_env.get("py_executable") or of_job or shlex.quote(python)
            filled = words
            for name in ("component", "replica", "rank"):
                filled = [word.replace(f"{{{name}}}", str(getattr(worker, name))) for word in filled]
            # Ray hands this to a shell, so each word is quoted.
            return {"py_executable": f"{shlex.join(filled)} {interpreter}"}

        return self._with(wrapped)

    def with_logs(self, folder: str | os.PathLike[str]) -> "Component":
        """Appends each worker's output to `folder/COMPONENT/replica-N-rank-N.log`, on the worker's host."""
        path = PurePosixPath(folder)
        # Ray starts a worker in a folder of its own choice, which it may delete with the job.
        if not path.is_absolute():
            raise ValueError(f"the folder for the logs must be an absolute path, not {os.fspath(folder)!r}")
        return replace(self, workers=tuple(with_log_file(worker, path) for worker in self))

    def _with(self, runtime_env_of: Callable[[Worker], Mapping[str, Any]]) -> "Component":
        return replace(self, workers=tuple(with_runtime_env(each, runtime_env_of(each)) for each in self))


def require_hosts(component: Component) -> None:
    """A process group needs the address of its first rank before any actor starts."""
    if any(not (worker.node or worker.group_id) for worker in component):
        raise PlacementError(f"{component.name} has no MASTER_ADDR: under RayDefault, Ray chooses the hosts")


def with_runtime_env(worker: Worker, runtime_env: Mapping[str, Any]) -> Worker:
    return replace(worker, runtime_env=merge_runtime_envs(worker.runtime_env, runtime_env))


def join_paths(new: str, old: str) -> str:
    """Puts new entries first. Drops repeats, and empty entries, which would mean the working directory."""
    return ":".join(dict.fromkeys(entry for entry in f"{new}:{old}".split(":") if entry))


def _starting_values(
    worker: Worker, found: Mapping[str, probes.Process], names: Sequence[str]
) -> Mapping[str, str]:
    if worker.node_id and worker.node_id in found:
        return found[worker.node_id].variables
    # Under RayDefault the node is not known yet, so Ray is left to expand `${NAME}` on it.
    of_job = ray.get_runtime_context().runtime_env.get("env_vars", {}) if names else {}
    return {name: of_job.get(name, f"${{{name}}}") for name in names}
