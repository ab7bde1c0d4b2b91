"""Shows a framework one placement group, where the plan has part of a group or parts of several.

Importing this module teaches Ray's `PlacementGroupSchedulingStrategy` to look through a view. That happens at
import so that it also happens in an actor that is sent a view. Real groups pass through it unchanged.
"""

from collections.abc import Sequence
from typing import Any

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement.client import ray_state
from rlplacement.client.errors import PlacementError
from rlplacement.client.probes import BundleLocation
from rlplacement.frameworks.patching import Function, replaces


class GroupView(PlacementGroup):  # type: ignore[misc]
    """Its bundle i is `bundles[i]`, of whichever real group."""

    def __init__(self, bundles: Sequence[BundleLocation]) -> None:
        self.bundles = list(bundles)
        self.bundle_cache = [
            ray_state.group_handle(each.group_id).bundle_specs[each.bundle_index] for each in bundles
        ]

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def locate(self, index: int) -> BundleLocation:
        return self.bundles[index]

    @property
    def id(self) -> Any:
        """Only code that bypasses the view reads this. Raises if that code would use the wrong bundles."""
        first = self.bundles[0].group_id
        if any((each.group_id, each.bundle_index) != (first, at) for at, each in enumerate(self.bundles)):
            raise PlacementError(
                f"this code reads the placement group itself, so it needs a group that starts with these "
                f"{len(self.bundles)} bundles: {self._remedy()}"
            )
        return ray_state.group_handle(first).id

    def _remedy(self) -> str:
        groups = ray_state.group_states({each.group_id for each in self.bundles})
        hosts_of_groups = {node_id for group in groups.values() for node_id in group.node_ids}
        if len({each.node_id for each in self.bundles}) == 1 and len(hosts_of_groups) > 1:
            return "set `layout: PerHost`"
        return f"make them a replica with `workers: {len(self.bundles)}`, under `layout: PerReplica`"


@replaces(PlacementGroupSchedulingStrategy, "__init__")
def _look_through_view(
    original: Function,
    strategy: Any,
    placement_group: Any,
    placement_group_bundle_index: int = -1,
    *args: Any,
    **kwargs: Any,
) -> None:
    group, index = placement_group, placement_group_bundle_index
    if isinstance(group, GroupView):
        bundle = group.locate(index)
        group, index = ray_state.group_handle(bundle.group_id), bundle.bundle_index
    original(strategy, group, index, *args, **kwargs)
