"""Short Ray tasks that find out what only a node itself knows.

The tasks are nested functions, which Ray ships by value, so nodes need no rlplacement installed.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rlplacement.api.fields import RAY_PRECISION
from rlplacement.client import ray_state
from rlplacement.client.errors import PlacementError, StalePlacement

_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 2


class BundleLocation(NamedTuple):
    group_id: str
    bundle_index: int
    node_id: str


class Devices(NamedTuple):
    # The variable that makes GPUs visible on that node, such as CUDA_VISIBLE_DEVICES.
    variable: str
    ids: tuple[str, ...]


class Process(NamedTuple):
    """What a worker process of this job starts with on a node."""

    python: str
    variables: dict[str, str]
    has_program: bool


# A bundle keeps its GPUs for as long as it is on that Ray node.
_known_devices: dict[BundleLocation, Devices] = {}


def devices(bundles: Sequence[BundleLocation], *, along_with: Iterable[BundleLocation] = ()) -> list[Devices]:
    """The GPUs of each bundle. If a probe is needed at all, it covers `along_with` too."""
    if any(bundle not in _known_devices for bundle in bundles):
        _probe_devices(bundles, along_with)
    return [_known_devices[bundle] for bundle in bundles]


def _probe_devices(needed: Sequence[BundleLocation], others: Iterable[BundleLocation]) -> None:
    def own_devices() -> tuple[str, list[str]]:
        from ray._private.accelerators import get_accelerator_manager_for_resource

        variable = get_accelerator_manager_for_resource("GPU").get_visible_accelerator_ids_env_var()
        return variable, [str(gpu) for gpu in ray.get_gpu_ids()]

    # Without max_calls=0, Ray starts a new process for each task that asks for a GPU.
    task = ray.remote(num_cpus=0, max_calls=0)(own_devices)
    _require_in_place(needed)
    # The bundles that have no task yet. Those that are needed come first.
    queued = dict.fromkeys(each for each in (*needed, *others) if each not in _known_devices)
    waiting, missing = dict[Any, BundleLocation](), queued.keys() & needed
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        while missing or (queued and not waiting):
            if time.monotonic() > deadline:
                raise PlacementError(f"the GPUs of {len(missing)} bundles could not be probed in time")
            # Tasks that ran at once would each need a process, so the bundles of a node take turns in one.
            busy = {each.node_id for each in waiting.values() if each not in _known_devices}
            for node_id, (first, *_) in _by_node(queued).items():
                if node_id not in busy:
                    waiting[_start_in(first, task)] = first
                    del queued[first]
            running = [reference for reference, each in waiting.items() if each not in _known_devices]
            for reference in ray.wait(running, num_returns=len(running), timeout=_POLL_SECONDS)[0]:
                bundle = waiting.pop(reference)
                try:
                    _cache_devices(bundle, *_results([reference])[0])
                except PlacementError:
                    if bundle in missing:
                        raise
            slow = {each.node_id for each in waiting.values() if each not in _known_devices}
            if held_up := [each for each in missing if each.node_id in slow]:
                _require_in_place(held_up)
                _read_devices_in_use(held_up)
            missing = missing.difference(_known_devices)
            queued = dict.fromkeys(each for each in queued if each not in _known_devices)
    finally:
        for reference in waiting:
            ray.cancel(reference)


def _by_node(bundles: Iterable[BundleLocation]) -> dict[str, list[BundleLocation]]:
    found = defaultdict(list)
    for bundle in bundles:
        found[bundle.node_id].append(bundle)
    return found


def _require_in_place(bundles: Sequence[BundleLocation]) -> None:
    states = ray_state.group_states({bundle.group_id for bundle in bundles})
    for group_id, index, node_id in bundles:
        if states[group_id].node_ids[index : index + 1] != (node_id,):
            raise StalePlacement("a bundle")


def _start_in(bundle: BundleLocation, task: Any) -> Any:
    group = ray_state.group_handle(bundle.group_id)
    gpus = group.bundle_specs[bundle.bundle_index]["GPU"]
    return task.options(
        num_gpus=gpus if gpus > 1 else float(RAY_PRECISION),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle.bundle_index),
    ).remote()


def _read_devices_in_use(bundles: Sequence[BundleLocation]) -> None:
    """Asks the raylet for the GPUs of bundles that actors fill, since no probe task can start in those."""

    def devices_in_use(address: str, port: int) -> tuple[str, dict[str, list[str]]]:
        from ray._private.accelerators import get_accelerator_manager_for_resource
        from ray._private.internal_api import node_stats

        variable = get_accelerator_manager_for_resource("GPU").get_visible_accelerator_ids_env_var()
        # On a node that was started with only some GPUs visible, Ray's slots index that list.
        visible = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
        return variable, {
            resource: [str(visible[each.slot] if visible else each.slot) for each in held.resource_slots]
            for process in node_stats(address, port, include_memory_info=False).core_workers_stats
            for resource, held in process.used_resources.items()
            if resource.startswith("GPU_group_")
        }

    on_node, nodes = _by_node(bundles), ray_state.live_nodes()
    arguments = {
        node_id: (nodes[node_id]["NodeManagerAddress"], nodes[node_id]["NodeManagerPort"])
        for node_id in on_node.keys() & nodes.keys()
    }
    for node_id, (variable, in_use) in _on_nodes(devices_in_use, arguments).items():
        for bundle in on_node[node_id]:
            ids = in_use.get(f"GPU_group_{bundle.bundle_index}_{bundle.group_id}", ())
            if len(ids) == ray_state.group_handle(bundle.group_id).bundle_specs[bundle.bundle_index]["GPU"]:
                _cache_devices(bundle, variable, ids)


def _cache_devices(bundle: BundleLocation, variable: str, ids: Iterable[str]) -> None:
    _known_devices[bundle] = Devices(variable, tuple(sorted(ids, key=lambda gpu: (len(gpu), gpu))))


def free_ports(counts: Mapping[str, int]) -> dict[str, list[int]]:
    """Returns the given number of distinct TCP ports on each node, which are free at this moment."""
    return _collect(start_free_ports(counts))


def start_free_ports(counts: Mapping[str, int]) -> dict[str, Any]:
    """Like `free_ports`, but it returns references and does not wait."""
    return start_on_nodes(_port_finder(), {node_id: (count,) for node_id, count in counts.items()})


def start_free_port_in(actor: Any) -> Any:
    """The same for one port on an actor's node. Unlike a task, this never waits for a process to start."""
    find = _port_finder()
    return actor.__ray_call__.remote(lambda _: find(1))


def _port_finder() -> Callable[[int], list[int]]:
    def bind(count: int) -> list[int]:
        import contextlib
        import socket

        family = socket.AF_INET6 if ":" in ray.util.get_node_ip_address() else socket.AF_INET
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(family)) for _ in range(count)]
            for each in sockets:
                each.bind(("", 0))
            return [each.getsockname()[1] for each in sockets]

    return bind


def processes(
    node_ids: Iterable[str], *, variables: Sequence[str] = (), program: str | None = None
) -> dict[str, Process]:
    def describe(names: Sequence[str], program: str | None) -> tuple[str, dict[str, str], bool]:
        import os
        import shutil
        import sys

        values = {name: os.environ[name] for name in names if name in os.environ}
        return sys.executable, values, bool(program and shutil.which(program))

    found = _on_nodes(describe, dict.fromkeys(node_ids, (variables, program)))
    return {node_id: Process(*process) for node_id, process in found.items()}


def _on_nodes(function: Any, arguments: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    return _collect(start_on_nodes(function, arguments))


def start_on_nodes(function: Any, arguments: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    task = ray.remote(num_cpus=0)(function)
    return {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(*each)
        for node, each in arguments.items()
    }


def _collect(on_node: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(zip(on_node, _results(list(on_node.values())), strict=True))
    except PlacementError:
        if lost := on_node.keys() - ray_state.live_nodes().keys():
            raise StalePlacement(f"the Ray node {min(lost)}") from None
        raise


def _results(references: list[Any]) -> list[Any]:
    try:
        return list(ray.get(references, timeout=_TIMEOUT_SECONDS))
    except ray.exceptions.RayError as error:
        raise PlacementError(f"a node could not be probed: {error}") from error
