"""Checks that each GPU number of a pool is one real GPU, and that components fill their ranges of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from rlplacement.api.plan import Plan
from rlplacement.api.ranges import parse_ranges
from rlplacement.api.spec import PlacementSpec, Pool
from rlplacement.planner.checker.columns import STEPS, Columns, Numbers, repeated, where

# A device is a GPU's number on its host, times the number of hosts in the plan, plus that host's position.
# A pool is two rows: its GPU numbers that are in use, and the device of each.
_EMPTY_POOL = np.zeros((2, 0), np.int64)


def problems(spec: PlacementSpec, plan: Plan, components: Mapping[str, Columns]) -> Iterator[str]:
    pools: dict[str | None, Numbers] = defaultdict(lambda: _EMPTY_POOL)
    filled: dict[Columns, Numbers] = {}
    for own in components.values():
        if (expected := _pool_of(spec, own)) not in (None, own.planned.pool):
            yield f"{own.name} is in pool {own.planned.pool}, not {expected}"
        devices, first = own.gpus * len(plan.hosts) + own.hosts[:, None], _first_on_same_gpu(own)
        for position in where((devices != devices[first]).any(axis=1)):
            yield f"{own.worker(position)} is not on the GPU that it shares with the worker before it"
        devices = devices[first == np.arange(len(own))].ravel()
        if own.spec.per_host_of or not len(devices):
            if own.planned.gpu_range is not None:
                yield f"{own.name} takes no GPU of its pool, yet has a range"
            # The GPUs of a `perHostOf` component are in no pool, so nothing may overlap them.
            pools[f"/{own.name}"] = np.array([devices, devices])
            continue
        numbers = filled[own] = _numbers(own.planned.gpu_range, len(devices))
        if len(numbers) < len(devices):
            yield f"{own.name} fills {len(devices)} GPUs, and its range has {len(numbers)}"
            return
        if own.spec.gpu_range and not np.array_equal(numbers, _numbers(own.spec.gpu_range, len(devices))):
            yield f"{own.name} fills GPUs {own.planned.gpu_range}, not {own.spec.gpu_range}"
        uses = np.hstack([pools[own.planned.pool], [numbers, devices]])
        used, on = uses = uses.take(uses[0].argsort(kind="stable"), axis=1)
        is_new = np.append(True, used[1:] != used[:-1])
        pools[own.planned.pool] = uses.compress(is_new, axis=1)
        for at in where(~is_new[1:] & (on[1:] != on[:-1])):
            yield f"{own.name} has GPU {used[at]} of pool {own.planned.pool} elsewhere than others do"
    for device in repeated(np.concatenate([pool[1] for pool in pools.values()])):
        gpu, host = divmod(device, len(plan.hosts))
        yield f"GPU {gpu} of host {plan.hosts[host].name} is shared by ranges that do not overlap"
    for shape in spec.pools:
        yield from _shape_problems(shape, pools[shape.name], len(plan.hosts))
    if spec.strategy != "Manual":
        yield from _strategy_problems(spec, filled)


def _pool_of(spec: PlacementSpec, own: Columns) -> str | None:
    if spec.strategy == "Manual":
        return own.spec.pool
    if spec.strategy == "Colocate":
        return "main"
    return "train" if own.spec.effective_role in ("Train", "Buffer") else "rollout"


def _numbers(gpu_range: str | None, most: int) -> Numbers:
    try:
        parts = parse_ranges(gpu_range or "")
    except ValueError:
        return np.arange(0)
    return np.concatenate([np.arange(part.start, min(part.stop, part.start + most)) for part in parts])[:most]


def _first_on_same_gpu(own: Columns) -> Numbers:
    """Returns, for each worker, the position of the first worker on the same GPU."""
    asked, positions = own.spec, np.arange(len(own))
    if not 0 < asked.resources.gpu <= 0.5:
        return positions
    sharing = STEPS // round(asked.resources.gpu * STEPS)
    # Replicas that can never be on one host cannot share a GPU either, so each starts a new one.
    are_apart = asked.per_host_of or (asked.spread and asked.spread.required)
    return positions - (own.ranks if are_apart else positions) % sharing


def _shape_problems(shape: Pool, pool: Numbers, all_hosts: int) -> Iterator[str]:
    hosts = (pool[1] % all_hosts).tolist()
    if shape.hosts and len(set(hosts)) > shape.hosts:
        yield f"pool {shape.name} has {shape.hosts} hosts, and its GPUs are on {len(set(hosts))}"
    if shape.gpus_per_host:
        places = (pool[0] // shape.gpus_per_host).tolist()
        if not len(set(zip(places, hosts, strict=True))) == len(set(hosts)) == len(set(places)):
            yield f"pool {shape.name} does not give each run of {shape.gpus_per_host} GPUs its own host"


def _strategy_problems(spec: PlacementSpec, filled: Mapping[Columns, Numbers]) -> Iterator[str]:
    # A layer is a set of components that lie end to end. Only different layers of a pool may overlap.
    layers: dict[tuple[str | None, str], Numbers] = defaultdict(lambda: np.arange(0))
    roles: dict[str, set[int]] = defaultdict(set)
    # A layer with a spread may have gaps, to keep its replicas apart on the GPUs of another layer.
    may_have_gaps = set()
    for own, numbers in filled.items():
        role = own.spec.effective_role
        roles[role].update(numbers.tolist() if spec.env_strategy == "DeviceColocate" else ())
        layer = "/env" if role == "Env" and spec.env_strategy == "DeviceColocate" else "/"
        layer = own.name if spec.strategy == "Colocate" and role == "Train" else layer
        layers[own.planned.pool, layer] = np.append(layers[own.planned.pool, layer], numbers)
        may_have_gaps |= {(own.planned.pool, layer)} if own.spec.spread else set()
    for (pool, layer), numbers in layers.items():
        if (numbers == np.arange(len(numbers))).all():
            continue
        if repeated(numbers):
            yield f"components overlap in pool {pool}, which {spec.strategy} does not ask for"
        elif (pool, layer) in may_have_gaps and sum(each == pool for each, _ in layers) > 1:
            continue
        elif not layer.startswith("/"):
            yield f"{layer} does not start at GPU 0 of pool {pool}, as Colocate asks"
        elif layer == "/" and set(range(len(numbers))) - set(numbers) - set(layers.get((pool, "/env"), ())):
            yield f"the components of pool {pool} do not lie end to end"
    env, rollout = roles["Env"], roles["Rollout"]
    if not (env <= rollout or rollout <= env) or (env - rollout) & roles["Other"]:
        yield "Env does not lie over Rollout, as DeviceColocate asks"
