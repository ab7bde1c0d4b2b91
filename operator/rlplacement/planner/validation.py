"""Finds the ways in which a spec contradicts itself or exceeds a limit, whatever the cluster."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.spec import Component, Levels, PlacementSpec, Pool
from rlplacement.api.spelling import counted, suggestion
from rlplacement.planner.inputs.pools import (
    GENERATED_POOLS,
    PoolUsage,
    gpus_filled,
    gpus_for,
    pool_usages,
    worker_count,
    workers_on_one_host,
)
from rlplacement.planner.inputs.replica_counts import at_wanted_size, tied_replicas
from rlplacement.planner.limits import exceeded_limit


def validate(spec: PlacementSpec, levels: Sequence[str]) -> None:
    """Raises InvalidSpec for the first problem. `levels` run from wide to narrow."""
    levels = [*(level for level in levels if level != HOST_LEVEL), HOST_LEVEL]
    _check_unique("components", [each.name for each in spec.components])
    _check_unique("pools", [each.name for each in spec.pools])
    if spec.topology:
        _check_constraint("spec.topology", spec.topology, levels)
        for level in spec.topology.max_hosts_per:
            _check_level(f"spec.topology.maxHostsPer.{level}", level, levels)
    by_name = {each.name: each for each in spec.components}
    components = {f"spec.components[{index}]": each for index, each in enumerate(spec.components)}
    for path, component in components.items():
        constraints = {f"segments[{index}]": each for index, each in enumerate(component.segments)}
        others = {"topology": component.topology, "near": component.near, "spread": component.spread}
        for field, constraint in (constraints | others).items():
            if constraint:
                _check_constraint(f"{path}.{field}", constraint, levels, apart=field == "spread")
        _check_segments(path, component)
        _check_peer(path, component, by_name)
        _check_pool_fields(path, component, spec)
    for index, pool in enumerate(spec.pools):
        _check_level(f"spec.pools[{index}].exclusive", pool.exclusive, levels)
    _check_repair(spec, levels)
    _check_scale(spec, by_name)
    # GPUs are limited only when planning, where a cluster that is too small gives a more useful refusal.
    if excess := exceeded_limit(scaled := at_wanted_size(spec), {}, count_gpus=False):
        raise InvalidSpec("spec.components", excess)
    if spec.strategy != "RayDefault":
        as_scaled = {each.name: each for each in scaled.components}
        _check_pools(
            scaled,
            {path: as_scaled[each.name] for path, each in components.items() if each.name in as_scaled},
        )
    _check_min_replicas(spec, components)


def _check_repair(spec: PlacementSpec, levels: Sequence[str]) -> None:
    for level in spec.repair.spare_hosts_per:
        _check_level(f"spec.repair.spareHostsPer.{level}", level, levels[:-1])
    asked = {"spareHostsPer": spec.repair.spare_hosts_per, "evacuate": spec.repair.evacuate}
    for field in filter(asked.get, asked):
        if spec.strategy == "RayDefault":
            raise InvalidSpec(f"spec.repair.{field}", "needs groups, and RayDefault reserves none")
        if not spec.repair.replan:
            raise InvalidSpec(f"spec.repair.{field}", "moves groups, which spec.repair.replan: false forbids")


def _check_scale(spec: PlacementSpec, by_name: Mapping[str, Component]) -> None:
    if spec.scale is None:
        return
    if (component := by_name.get(name := spec.scale.component)) is None:
        raise InvalidSpec(
            "spec.scale.component", f"there is no component {name!r}; {suggestion(name, by_name)}"
        )
    if component.per_host_of or component.gpu_range:
        field = "perHostOf" if component.per_host_of else "gpuRange"
        raise InvalidSpec("spec.scale.component", f"{name} cannot be scaled, as its {field} sets its size")
    if spec.scale.replicas == 0:
        _check_can_be_empty("spec.scale.replicas", name, spec, [name])


def _check_min_replicas(spec: PlacementSpec, components: Mapping[str, Component]) -> None:
    empty = [each.name for each in spec.components if spec.needed_replicas(each) == 0]
    for path, component in components.items():
        if (least := component.min_replicas) is None:
            continue
        if least > component.replicas:
            raise InvalidSpec(
                f"{path}.minReplicas", f"{least} is more than replicas, which is {component.replicas}"
            )
        # `kubectl scale` passes no webhook, so it must not be able to make a valid spec invalid.
        scaled = spec.scale is not None and spec.scale.component == component.name
        if (scaled or least < component.replicas) and (cause := tied_replicas(spec).get(component.name)):
            raise InvalidSpec(
                f"{path}.minReplicas",
                f"the replicas of {component.name} cannot come and go one by one, as {cause}",
            )
        if least == 0:
            _check_can_be_empty(f"{path}.minReplicas", component.name, spec, empty)


def _check_can_be_empty(path: str, name: str, spec: PlacementSpec, empty: Sequence[str]) -> None:
    if follower := next(
        (each for each in spec.components if each.near and each.near.component == name), None
    ):
        raise InvalidSpec(path, f"must be at least 1, as {follower.name} is near {name}")
    if all(each.per_host_of or each.name in empty for each in spec.components):
        raise InvalidSpec(path, "must be at least 1, as the job would otherwise have no worker")


def _check_unique(field: str, names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise InvalidSpec(f"spec.{field}[{index}].name", f"the name {name!r} is used twice")


def _check_level(path: str, level: str | None, levels: Sequence[str]) -> None:
    if level is not None and level not in levels:
        raise InvalidSpec(path, f"there is no level {level!r}; {suggestion(level, levels)}")


def _check_constraint(path: str, constraint: Levels, levels: Sequence[str], *, apart: bool = False) -> None:
    required, preferred = constraint.required, constraint.preferred
    _check_level(f"{path}.required", required, levels)
    _check_level(f"{path}.preferred", preferred, levels)
    if required and preferred:
        narrower_by = levels.index(preferred) - levels.index(required)
        if narrower_by > 0 if apart else narrower_by < 0:
            raise InvalidSpec(
                f"{path}.preferred",
                f"{preferred} is {'narrower' if apart else 'wider'} than the required {required}, "
                "but the preferred level is the first choice and the required one the fallback",
            )


def _check_segments(path: str, component: Component) -> None:
    sizes = sorted((segment.size, index) for index, segment in enumerate(component.segments))
    for size, index in sizes:
        if component.workers % size:
            raise InvalidSpec(
                f"{path}.segments[{index}].size",
                f"{size} does not divide the {counted(component.workers, 'worker')}",
            )
    for (size, index), (wider, _) in pairwise(sizes):
        if wider % size:
            raise InvalidSpec(
                f"{path}.segments[{index}].size", f"{size} does not divide the next wider segment's {wider}"
            )


def peer_of(component: Component) -> str | None:
    return component.near.component if component.near else component.per_host_of


def _check_peer(path: str, component: Component, by_name: Mapping[str, Component]) -> None:
    peer = peer_of(component)
    if peer is None:
        return
    if component.per_host_of:
        conflicts = {
            "replicas": component.replicas != 1,
            "near": component.near,
            "spread": component.spread,
            "gpuRange": component.gpu_range,
        }
        for field, given in conflicts.items():
            if given:
                raise InvalidSpec(
                    f"{path}.{field}", "cannot be set with perHostOf: one replica runs per host"
                )
    path += ".near.component" if component.near else ".perHostOf"
    if peer not in by_name:
        others = [name for name in by_name if name != component.name]
        raise InvalidSpec(path, f"there is no component {peer!r}; {suggestion(peer, others)}")
    chain = [component.name]
    while peer is not None and peer in by_name and peer not in chain:
        chain.append(peer)
        peer = peer_of(by_name[peer])
    if peer == component.name:
        raise InvalidSpec(path, f"components follow each other in a cycle: {' -> '.join([*chain, peer])}")
    if component.near and (target := by_name[component.near.component]).per_host_of:
        raise InvalidSpec(
            path, f"{target.name} has no fixed number of workers to share out over; use {target.per_host_of}"
        )


def _check_pool_fields(path: str, component: Component, spec: PlacementSpec) -> None:
    if spec.strategy != "Manual":
        if component.pool or component.gpu_range:
            field = "pool" if component.pool else "gpuRange"
            raise InvalidSpec(
                f"{path}.{field}",
                f"needs strategy: Manual; {spec.strategy} writes the pools and ranges itself",
            )
        return
    names = [pool.name for pool in spec.pools]
    if component.pool and names and component.pool not in names:
        problem = f"there is no pool {component.pool!r}; {suggestion(component.pool, names)}"
        raise InvalidSpec(f"{path}.pool", problem)
    if component.resources.gpu and not component.pool and len(names) != 1:
        raise InvalidSpec(f"{path}.pool", "a component with GPUs needs a pool under the Manual strategy")
    if component.gpu_range and not component.resources.gpu:
        raise InvalidSpec(f"{path}.gpuRange", "a component with no GPU takes a pool and no range")


def _check_pools(spec: PlacementSpec, components: Mapping[str, Component]) -> None:
    generated = GENERATED_POOLS.get(spec.strategy)
    for index, entry in enumerate(spec.pools):
        if generated and entry.name not in generated:
            raise InvalidSpec(
                f"spec.pools[{index}].name",
                f"{spec.strategy} has no pool {entry.name!r}; {suggestion(entry.name, generated)}",
            )
    usages = pool_usages(spec)
    pools = {pool.name: pool for pool in spec.pools}
    for path, component in components.items():
        usage = usages[component.name]
        named = sum(map(len, usage.ranges))
        if component.gpu_range and named != gpus_filled(component):
            raise InvalidSpec(
                f"{path}.gpuRange",
                f"names {counted(named, 'GPU')}, but {counted(worker_count(component), 'worker')} "
                f"of {component.resources.gpu:g} GPU would fill {gpus_filled(component):,}",
            )
        if usage.ranges and (pool := pools.get(usage.pool or "")):
            _check_shape(path, component, usage, pool)
        _check_worker_cap(path, component, spec)
        _check_exclusive_peer(path, component, usages, pools)


def _check_shape(path: str, component: Component, usage: PoolUsage, pool: Pool) -> None:
    per_host = pool.gpus_per_host
    if per_host is None:
        return
    where = f"{path}.gpuRange" if component.gpu_range else path
    end = max(part.stop for part in usage.ranges)
    if pool.hosts and end > pool.hosts * per_host:
        raise InvalidSpec(
            where,
            f"{component.name} reaches GPU {end - 1}, past the end of the pool {pool.name}, "
            f"which has {counted(pool.hosts, 'host')} of {counted(per_host, 'GPU')} "
            f"and ends at GPU {pool.hosts * per_host - 1}",
        )
    chunk = gpus_for(component, workers_on_one_host(component))
    if chunk > per_host or (component.resources.gpu >= 1 and _splits_a_chunk(usage.ranges, chunk, per_host)):
        raise InvalidSpec(
            where,
            f"{component.name} needs runs of {chunk} GPUs on one host, "
            f"which the {per_host} gpusPerHost of the pool {pool.name} cut in two",
        )


def _splits_a_chunk(ranges: Sequence[range], chunk: int, per_host: int) -> bool:
    """Whether the pool's host changes within some `chunk` consecutive GPUs that must share a host."""
    done, host = 0, None
    for part in ranges:
        if done % chunk and part.start // per_host != host:
            return True
        # If two boundaries in a row fall between chunks, so do all the later ones.
        boundaries = range((part.start // per_host + 1) * per_host, part.stop, per_host)
        if any((done + boundary - part.start) % chunk for boundary in boundaries[:2]):
            return True
        done, host = done + len(part), part[-1] // per_host
    return False


def _check_worker_cap(path: str, component: Component, spec: PlacementSpec) -> None:
    together = workers_on_one_host(component)
    if spec.max_workers_per_host and together > spec.max_workers_per_host:
        raise InvalidSpec(
            path,
            f"{component.name} needs {together} workers on one host, "
            f"but spec.maxWorkersPerHost is {spec.max_workers_per_host}",
        )


def _check_exclusive_peer(
    path: str, component: Component, usages: Mapping[str, PoolUsage], pools: Mapping[str, Pool]
) -> None:
    peer = peer_of(component)
    if peer is None or (component.near and component.near.required != HOST_LEVEL):
        return
    own, other = usages[component.name].pool, usages[peer].pool
    if own is None or other is None or own == other:
        return
    for name in (own, other):
        if name in pools and pools[name].exclusive:
            raise InvalidSpec(
                f"{path}.near" if component.near else f"{path}.perHostOf",
                f"{component.name} of the pool {own} must share hosts with {peer} of the pool {other}, "
                f"but {name} is exclusive",
            )
