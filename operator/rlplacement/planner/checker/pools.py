"""Checks that each component fills its range of its pool, and that a pool's GPU is one real GPU."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rlplacement.api.plan import Plan
from rlplacement.api.ranges import parse_ranges
from rlplacement.api.spec import PlacementSpec, Pool
from rlplacement.planner.checker.columns import STEPS, Part, differences, steps

# A host's position in the plan, and the GPU's number on it.
Device = tuple[int, int]


def faults(spec: PlacementSpec, plan: Plan, parts: Mapping[str, Part]) -> Iterator[str]:
    pools: dict[str | None, dict[int, Device]] = defaultdict(dict)
    filled: dict[Part, list[int]] = {}
    for part in parts.values():
        if (expected := _pool_of(spec, part)) not in (None, part.planned.pool):
            yield f"{part.name} is in pool {part.planned.pool}, not {expected}"
        devices = _devices(part)
        yield from _fraction_faults(part)
        if part.asked.per_host_of or not devices:
            if part.planned.gpu_range is not None:
                yield f"{part.name} takes no GPU of its pool, yet has a range"
            # GPUs that follow another component's hosts are in no pool, so nothing may overlap them.
            pools[f"/{part.name}"] = dict(enumerate(devices))
            continue
        numbers = filled[part] = _numbers(part.planned.gpu_range, len(devices))
        if len(numbers) < len(devices):
            yield f"{part.name} fills {len(devices)} GPUs, and its range has {len(numbers)}"
            return
        if part.asked.gpu_range and numbers != _numbers(part.asked.gpu_range, len(devices)):
            yield f"{part.name} fills GPUs {part.planned.gpu_range}, not {part.asked.gpu_range}"
        pool = pools[part.planned.pool]
        for at in differences(devices, list(map(pool.setdefault, numbers, devices))):
            yield f"{part.name} has GPU {numbers[at]} of pool {part.planned.pool} elsewhere than others do"
    yield from _double_use_faults(plan, pools)
    for shape in spec.pools:
        yield from _shape_faults(shape, pools[shape.name])
    if spec.strategy != "Manual":
        yield from _strategy_faults(spec, filled)


def _pool_of(spec: PlacementSpec, part: Part) -> str | None:
    if spec.strategy == "Manual":
        return part.asked.pool
    if spec.strategy == "Colocate":
        return "main"
    return "train" if part.asked.effective_role in ("Train", "Buffer") else "rollout"


def _numbers(gpu_range: str | None, most: int) -> list[int]:
    numbers: list[int] = []
    try:
        for run in parse_ranges(gpu_range or ""):
            numbers += run[: most - len(numbers)]
    except ValueError:
        return []
    return numbers


def _first_on_gpu(part: Part) -> Sequence[int]:
    """For each worker, the position of the first one on the same GPU."""
    asked = part.asked
    if not 0 < asked.resources.gpu <= 0.5:
        return range(len(part))
    sharing = STEPS // steps(asked.resources.gpu)
    # Replicas that can never be on one host cannot share a GPU either, so each starts a new one.
    if asked.per_host_of or (asked.spread and asked.spread.required):
        return [position - rank % sharing for position, rank in enumerate(part.ranks)]
    return [position - position % sharing for position in range(len(part))]


def _devices(part: Part) -> list[Device]:
    """The GPUs that the component fills, in order."""
    firsts = dict.fromkeys(_first_on_gpu(part))
    return [(part.hosts[first], gpu) for first in firsts for gpu in part.gpus[first]]


def _fraction_faults(part: Part) -> Iterator[str]:
    if 0 < part.asked.resources.gpu < 1:
        found = list(zip(part.hosts, part.gpus, strict=True))
        for position in differences(found, [found[first] for first in _first_on_gpu(part)]):
            yield f"{part.worker(position)} is not on the GPU that it shares with the worker before it"


def _double_use_faults(plan: Plan, pools: Mapping[str | None, Mapping[int, Device]]) -> Iterator[str]:
    seen: set[Device] = set()
    for pool in pools.values():
        for device in pool.values():
            if device in seen:
                host, gpu = device
                yield f"GPU {gpu} of host {plan.hosts[host].name} is shared by ranges that do not overlap"
            seen.add(device)


def _shape_faults(shape: Pool, pool: Mapping[int, Device]) -> Iterator[str]:
    if not (shape.hosts or shape.gpus_per_host):
        return
    hosts = {host for host, _ in pool.values()}
    if shape.hosts and len(hosts) > shape.hosts:
        yield f"pool {shape.name} has {shape.hosts} hosts, and its GPUs are on {len(hosts)}"
    if shape.gpus_per_host:
        pairs = {(number // shape.gpus_per_host, host) for number, (host, _) in pool.items()}
        if not len(pairs) == len(hosts) == len({place for place, _ in pairs}):
            yield f"pool {shape.name} does not give each run of {shape.gpus_per_host} GPUs its own host"


def _strategy_faults(spec: PlacementSpec, filled: Mapping[Part, list[int]]) -> Iterator[str]:
    # Within a layer nothing overlaps; the layers of one pool lie over each other.
    layers: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    roles: dict[str, set[int]] = defaultdict(set)
    for part, numbers in filled.items():
        role = part.asked.effective_role
        roles[role].update(numbers)
        if spec.strategy == "Colocate" and role == "Train":
            layers[part.planned.pool, part.name] = numbers
        else:
            over_rollout = role == "Env" and spec.env_strategy == "DeviceColocate"
            layers[part.planned.pool, "/env" if over_rollout else "/"] += numbers
    for (pool, layer), numbers in layers.items():
        if len(set(numbers)) < len(numbers):
            yield f"components overlap in pool {pool}, which {spec.strategy} does not ask for"
        elif not layer.startswith("/") and numbers != list(range(len(numbers))):
            yield f"{layer} does not start at GPU 0 of pool {pool}, as Colocate asks"
        elif layer == "/" and set(range(len(numbers))) - set(numbers) - set(layers.get((pool, "/env"), ())):
            yield f"the components of pool {pool} do not lie end to end"
    if spec.env_strategy == "DeviceColocate":
        env, rollout = roles["Env"], roles["Rollout"]
        if not (env <= rollout or rollout <= env) or (env - rollout) & roles["Other"]:
            yield "Env does not lie over Rollout, as DeviceColocate asks"
