"""Generates the single edits that would make a spec easier to place, for `remedies` to try."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from rlplacement.api.fields import Model
from rlplacement.api.spec import Component, Levels, PlacementSpec
from rlplacement.planner.inputs.pools import worker_count

_M = TypeVar("_M", bound=Model)
_L = TypeVar("_L", bound=Levels)


class Edit(NamedTuple):
    text: str
    spec: PlacementSpec


class EditSeries(NamedTuple):
    """The edits of one field, from the mildest on. If one of them fits, so do all the later ones."""

    steps: int
    at: Callable[[int], Edit]


def changed(model: _M, **fields: object) -> _M:
    return model.model_copy(update=fields)


def _replaced(items: Sequence[_M], old: _M, new: _M) -> tuple[_M, ...]:
    return tuple(new if each is old else each for each in items)


def _series(edits: Sequence[Edit]) -> EditSeries:
    return EditSeries(len(edits), edits.__getitem__)


def _edited(spec: PlacementSpec, component: Component, **fields: object) -> PlacementSpec:
    return changed(spec, components=_replaced(spec.components, component, changed(component, **fields)))


def _looser(
    what: str, constraint: _L | None, levels: Sequence[str], *, apart: bool = False
) -> list[tuple[str, _L]]:
    if constraint is None or (level := constraint.required) is None:
        return []
    at = levels.index(level)
    others = levels[at + 1 :] if apart else levels[:at][::-1]
    moves = [
        (f"require {to} in place of {level} for {what}", changed(constraint, required=to)) for to in others
    ]
    optional = changed(constraint, required=None, preferred=constraint.preferred or level)
    return [*moves, (f"make {level} preferred, not required, for {what}", optional)]


def looser_constraints(
    spec: PlacementSpec, components: Sequence[Component], levels: Sequence[str]
) -> Iterator[EditSeries]:
    """`levels` are those that a remedy may name, from wide to narrow."""
    for each in components:
        for field, what in (("spread", "the spread"), ("near", "the near"), ("topology", "the replicas")):
            options = _looser(f"{what} of {each.name}", getattr(each, field), levels, apart=field == "spread")
            yield _series([Edit(text, _edited(spec, each, **{field: new})) for text, new in options])
        for segment in sorted(each.segments, key=lambda segment: -segment.size):
            options = _looser(f"the segments of {segment.size} of {each.name}", segment, levels)
            replaced = [(text, _replaced(each.segments, segment, new)) for text, new in options]
            yield _series([Edit(text, _edited(spec, each, segments=new)) for text, new in replaced])
        yield from dropped_selectors(spec, [each])
    job_options = _looser("the job", spec.topology, levels)
    yield _series([Edit(text, changed(spec, topology=new)) for text, new in job_options])
    for pool in spec.pools:
        for field, name in (("exclusive", "exclusive"), ("gpus_per_host", "gpusPerHost"), ("hosts", "hosts")):
            if getattr(pool, field):
                pools = _replaced(spec.pools, pool, changed(pool, **{field: None}))
                yield _series([Edit(f"drop {name} from the pool {pool.name}", changed(spec, pools=pools))])


def dropped_selectors(spec: PlacementSpec, components: Sequence[Component]) -> Iterator[EditSeries]:
    for each in components:
        if each.node_selector:
            edit = Edit(f"drop the nodeSelector of {each.name}", _edited(spec, each, node_selector=None))
            yield _series([edit])


def higher_caps(spec: PlacementSpec, hosts: int) -> Iterator[EditSeries]:
    def workers(step: int) -> Edit:
        cap = (spec.max_workers_per_host or 0) + step + 1
        return Edit(f"raise maxWorkersPerHost to {cap}", changed(spec, max_workers_per_host=cap))

    def hosts_per(level: str, step: int) -> Edit:
        assert spec.topology
        caps = {**spec.topology.max_hosts_per, level: spec.topology.max_hosts_per[level] + step + 1}
        topology = changed(spec.topology, max_hosts_per=caps)
        return Edit(f"raise maxHostsPer.{level} to {caps[level]}", changed(spec, topology=topology))

    if spec.max_workers_per_host:
        yield EditSeries(sum(map(worker_count, spec.components)), workers)
    for level in spec.topology.max_hosts_per if spec.topology else ():
        yield EditSeries(hosts, partial(hosts_per, level))


def smaller_workers(spec: PlacementSpec, components: Sequence[Component]) -> Iterator[EditSeries]:
    def lowering(component: Component, field: str, by: int, unit: str = "") -> EditSeries:
        below = math.ceil(getattr(component.resources, field) / by) - 1

        def at(step: int) -> Edit:
            resources = changed(component.resources, **{field: (below - step) * by})
            text = f"lower the {field} of each worker of {component.name} to {below - step}{unit}"
            return Edit(text, _edited(spec, component, resources=resources))

        return EditSeries(max(0, below), at)

    for each in components:
        yield from (lowering(each, "gpu", 1), lowering(each, "cpu", 1), lowering(each, "memory", 2**30, "Gi"))


def smaller_sizes(spec: PlacementSpec, components: Sequence[Component]) -> Iterator[EditSeries]:
    def lowering(component: Component, field: str, by: int) -> EditSeries:
        def at(step: int) -> Edit:
            value = getattr(component, field) - (step + 1) * by
            text = f"lower the {field} of {component.name} from {getattr(component, field)} to {value}"
            return Edit(text, _edited(spec, component, **{field: value}))

        return EditSeries(getattr(component, field) // by - 1, at)

    # A component with a gpuRange is left alone, because its range would need a second edit.
    free = [each for each in components if not each.gpu_range]
    yield from (lowering(each, "replicas", 1) for each in free)
    yield from (lowering(each, "workers", max((s.size for s in each.segments), default=1)) for each in free)
