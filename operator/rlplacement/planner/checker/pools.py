"""Checks that each GPU number of a pool is one real GPU, and that components fill their ranges of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from rlplacement.api.plan import Plan
from rlplacement.api.ranges import parse_ranges
from rlplacement.api.spec import PlacementSpec, Pool
from rlplacement.planner.checker.columns import STEPS, Columns, differences

# A device is a GPU's number on its host, times the number of hosts in the plan, plus that host's position.
Device = int


def problems(spec: PlacementSpec, plan: Plan, components: Mapping[str, Columns]) -> Iterator[str]:
    pools: dict[str | None, dict[int, Device]] = defaultdict(dict)
    filled: dict[Columns, list[int]] = {}
    for own in components.values():
        if (expected := _pool_of(spec, own)) not in (None, own.planned.pool):
            yield f"{own.name} is in pool {own.planned.pool}, not {expected}"
        devices = _devices(own, len(plan.hosts))
        yield from _fraction_problems(own)
        if own.spec.per_host_of or not devices:
            if own.planned.gpu_range is not None:
                yield f"{own.name} takes no GPU of its pool, yet has a range"
            # The GPUs of a `perHostOf` component are in no pool, so nothing may overlap them.
            pools[f"/{own.name}"] = dict(enumerate(devices))
            continue
        numbers = filled[own] = _numbers(own.planned.gpu_range, len(devices))
        if len(numbers) < len(devices):
            yield f"{own.name} fills {len(devices)} GPUs, and its range has {len(numbers)}"
            return
        if own.spec.gpu_range and numbers != _numbers(own.spec.gpu_range, len(devices)):
            yield f"{own.name} fills GPUs {own.planned.gpu_range}, not {own.spec.gpu_range}"
        pool = pools[own.planned.pool]
        for at in differences(devices, list(map(pool.setdefault, numbers, devices))):
            yield f"{own.name} has GPU {numbers[at]} of pool {own.planned.pool} elsewhere than others do"
    yield from _double_use_problems(plan, pools)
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


def _numbers(gpu_range: str | None, most: int) -> list[int]:
    numbers: list[int] = []
    try:
        for chunk in parse_ranges(gpu_range or ""):
            numbers += chunk[: most - len(numbers)]
    except ValueError:
        return []
    return numbers


def _first_on_same_gpu(own: Columns) -> Sequence[int]:
    """Returns, for each worker, the position of the first worker on the same GPU."""
    asked = own.spec
    if not 0 < asked.resources.gpu <= 0.5:
        return range(len(own))
    sharing = STEPS // round(asked.resources.gpu * STEPS)
    # Replicas that can never be on one host cannot share a GPU either, so each starts a new one.
    if asked.per_host_of or (asked.spread and asked.spread.required):
        return [position - rank % sharing for position, rank in enumerate(own.ranks)]
    return [position - position % sharing for position in range(len(own))]


def _devices(own: Columns, hosts: int) -> list[Device]:
    """Returns the GPUs that the component fills, in order."""
    workers: Iterable[tuple[int, tuple[int, ...]]] = zip(own.hosts, own.gpus, strict=True)
    if 0 < own.spec.resources.gpu < 1:
        workers = [(own.hosts[first], own.gpus[first]) for first in dict.fromkeys(_first_on_same_gpu(own))]
    return [gpu * hosts + host for host, gpus in workers for gpu in gpus]


def _fraction_problems(own: Columns) -> Iterator[str]:
    if 0 < own.spec.resources.gpu < 1:
        found = list(zip(own.hosts, own.gpus, strict=True))
        for position in differences(found, [found[first] for first in _first_on_same_gpu(own)]):
            yield f"{own.worker(position)} is not on the GPU that it shares with the worker before it"


def _double_use_problems(plan: Plan, pools: Mapping[str | None, Mapping[int, Device]]) -> Iterator[str]:
    devices = list(chain.from_iterable(pool.values() for pool in pools.values()))
    for device, uses in Counter(devices).items() if len(set(devices)) < len(devices) else ():
        if uses > 1:
            gpu, host = divmod(device, len(plan.hosts))
            yield f"GPU {gpu} of host {plan.hosts[host].name} is shared by ranges that do not overlap"


def _shape_problems(shape: Pool, pool: Mapping[int, Device], all_hosts: int) -> Iterator[str]:
    if not (shape.hosts or shape.gpus_per_host):
        return
    hosts = {device % all_hosts for device in pool.values()}
    if shape.hosts and len(hosts) > shape.hosts:
        yield f"pool {shape.name} has {shape.hosts} hosts, and its GPUs are on {len(hosts)}"
    if shape.gpus_per_host:
        pairs = {(number // shape.gpus_per_host, device % all_hosts) for number, device in pool.items()}
        if not len(pairs) == len(hosts) == len({place for place, _ in pairs}):
            yield f"pool {shape.name} does not give each run of {shape.gpus_per_host} GPUs its own host"


def _strategy_problems(spec: PlacementSpec, filled: Mapping[Columns, list[int]]) -> Iterator[str]:
    # A layer is a set of components that lie end to end. Only different layers of a pool may overlap.
    layers: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    roles: dict[str, list[int]] = defaultdict(list)
    # A layer with a spread may have gaps, to keep its replicas apart on the GPUs of another layer.
    may_have_gaps = set()
    for own, numbers in filled.items():
        role = own.spec.effective_role
        roles[role] += numbers
        layer = "/env" if role == "Env" and spec.env_strategy == "DeviceColocate" else "/"
        layer = own.name if spec.strategy == "Colocate" and role == "Train" else layer
        layers[own.planned.pool, layer] += numbers
        may_have_gaps |= {(own.planned.pool, layer)} if own.spec.spread else set()
    for (pool, layer), numbers in layers.items():
        if numbers == list(range(len(numbers))):
            continue
        if len(set(numbers)) < len(numbers):
            yield f"components overlap in pool {pool}, which {spec.strategy} does not ask for"
        elif (pool, layer) in may_have_gaps and sum(each == pool for each, _ in layers) > 1:
            continue
        elif not layer.startswith("/"):
            yield f"{layer} does not start at GPU 0 of pool {pool}, as Colocate asks"
        elif layer == "/" and set(range(len(numbers))) - set(numbers) - set(layers.get((pool, "/env"), ())):
            yield f"the components of pool {pool} do not lie end to end"
    if spec.env_strategy == "DeviceColocate":
        env, rollout = set(roles["Env"]), set(roles["Rollout"])
        if not (env <= rollout or rollout <= env) or (env - rollout) & set(roles["Other"]):
            yield "Env does not lie over Rollout, as DeviceColocate asks"
