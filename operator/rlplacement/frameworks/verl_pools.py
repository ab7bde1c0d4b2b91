"""Which of a placement's GPUs each of verl's resource pools gets."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rlplacement.api.names import HOST_LEVEL
from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.probes import BundleLocation
from rlplacement.frameworks.gpu_bundles import component_for, gpu_bundles
from rlplacement.frameworks.group_view import GroupView
from rlplacement.frameworks.segments import remedy, spec_of

_ENGINE_POOL = re.compile(r"rollout_pool_(?:(reward|teacher)_)?(\d+)(?:_.*)?")


class NodeBundles(GroupView):
    """Stands in for verl's group of one node. It is that node's bundles of a group that may span many."""

    def __init__(self, bundles: Sequence[BundleLocation], sharers: int) -> None:
        super().__init__(bundles)
        # The most worker groups that verl puts on these GPUs.
        self.sharers = sharers


def real_groups(views: Sequence[Any], indices: Sequence[Sequence[int]]) -> tuple[list[Any], list[list[int]]]:
    """Turns groups that verl knows, and bundles of each, into Ray's own groups and their bundles."""
    if not all(isinstance(view, GroupView) for view in views):
        return list(views), [list(each) for each in indices]
    bundles = [view.locate(index) for view, each in zip(views, indices, strict=True) for index in each]
    runs = [list(run) for _, run in groupby(bundles, key=lambda bundle: (bundle.group_id, bundle.node_id))]
    groups = [ray_state.group_handle(run[0].group_id) for run in runs]
    return groups, [[bundle.bundle_index for bundle in run] for run in runs]


class Pools:
    """Hands out GPUs, and never the same ones of a component to two pools."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # The range of GPUs that each pool was given, by component and pool.
        self._given: dict[str, dict[str, range]] = {}

    def bundles(self, pool: str, on_nodes: Sequence[int]) -> list[list[BundleLocation]]:
        """The bundles for each of the pool's nodes, in rank order."""
        component, engine = self._component(pool)
        bundles = gpu_bundles(component)
        span = self._free_span(component.name, len(bundles), pool, sum(on_nodes), engine)
        rest = iter(bundles[span.start : span.stop])
        by_node = [[next(rest) for _ in range(count)] for count in on_nodes]
        for run in by_node:
            if len({bundle.node_id for bundle in run}) > 1:
                raise PlacementError(
                    f"verl's pool {pool!r} needs {len(run)} GPUs on each node, and the plan splits them: "
                    f"{remedy(spec_of(self._placement, component.name), len(run), HOST_LEVEL)}"
                )
        self._given[component.name][pool] = span
        return by_node

    def _component(self, pool: str) -> tuple[Component, int]:
        placement = self._placement
        if pool in placement:
            return placement[pool], 0
        match = _ENGINE_POOL.fullmatch(pool)
        engine = int(match[2]) if match else 0
        model = match[1] if match else {"reward_pool": "reward", "teacher_pool": "teacher"}.get(pool)
        if model and model not in placement:
            raise PlacementError(
                f"verl's pool {pool!r} needs a component named {model} in {placement.name!r}"
            )
        if model:
            return placement[model], engine
        if match:
            return component_for(placement, "Rollout", "rollout"), engine
        return component_for(placement, "Train", "train", "actor"), 0

    def _free_span(self, component: str, gpus: int, pool: str, size: int, engine: int) -> range:
        given = self._given.setdefault(component, {})
        taken = {gpu for name, span in given.items() if name != pool for gpu in span}
        spans = [range(start, start + size) for start in range(0, gpus - size + 1, size)]
        # verl numbers standalone engines after the hybrid ones, so their numbers wrap around.
        first = engine % len(spans) if spans else 0
        for span in (*spans[first:], *spans[:first]):
            if taken.isdisjoint(span):
                return span
        others = f", {len(taken)} of them given to other pools" if taken else ""
        raise PlacementError(f"verl's pool {pool!r} needs {size} GPUs, and {component} has {gpus}{others}")
