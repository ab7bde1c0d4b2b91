"""Puts an RLinf config's `node_groups`, with their `env_configs` and `hardware`, on a placement's nodes.

A group's node ranks were written for another cluster, so the group moves to the hosts of the components that
the config puts on it. Hardware such as a robot is plugged into one machine, so its group keeps its node ranks
unless the placement picks that machine with a `nodeSelector`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlplacement.api.ranges import format_ranges
from rlplacement.client.errors import PlacementError

# RLinf's own groups: all accelerators, and all nodes with no regard to accelerators.
ALL_GPUS, ALL_NODES = "cluster", "node"


class NodeGroups:
    """The node groups of a config's `cluster` section, which is given as plain data."""

    def __init__(self, cluster: Mapping[str, Any]) -> None:
        self.by_label = {str(group["label"]): group for group in cluster.get("node_groups") or ()}
        self._num_nodes = cluster.get("num_nodes") or 1
        # What the config says of each component.
        self.placements = {
            name.strip(): placement
            for names, placement in (cluster.get("component_placement") or {}).items()
            for name in str(names).split(",")
        }

    def labels_of(self, component: str) -> list[str]:
        """The config's own groups that it puts the component on."""
        placement = self.placements.get(component)
        named = placement.get("node_group", "") if isinstance(placement, Mapping) else ""
        return [label for label in _words(named) if label in self.by_label]

    def is_on_hardware(self, component: str) -> bool:
        return self.has("hardware", self.labels_of(component))

    def has(self, field: str, labels: Collection[str]) -> bool:
        return any(self.by_label.get(label, {}).get(field) for label in labels)

    def hosts_by_label(self, hosts: Mapping[tuple[str, ...], Collection[int]]) -> dict[str, list[int]]:
        """Takes the node ranks that components have on each list of groups, and returns each group's."""
        found: dict[str, set[int]] = defaultdict(set)
        for labels, ranks in hosts.items():
            owners = [label for label in labels for _ in self._members(self.by_label.get(label, {}))]
            if len(labels) == 1:
                owners = [labels[0]] * len(ranks)
            if len(owners) != len(ranks):
                raise _other_size(labels, len(owners), len(ranks))
            for label, rank in zip(owners, sorted(ranks), strict=True):
                found[label].add(rank)
        return {label: sorted(ranks) for label, ranks in found.items()}

    def moved(self, label: str, hosts: Sequence[int]) -> dict[str, Any]:
        """The group, with every node rank in it replaced by that of one of `hosts`."""
        group = {"label": label, **self.by_label.get(label, {})}
        members = self._members(group)

        def new_ranks(old: Sequence[int]) -> Sequence[int]:
            if old == members:
                return hosts
            if len(hosts) != len(members):
                raise _other_size([label], len(members), len(hosts))
            return [hosts[members.index(rank)] if rank in members else rank for rank in old]

        group["node_ranks"] = format_ranges(hosts)
        if group.get("env_configs"):
            group["env_configs"] = [
                {**each, "node_ranks": format_ranges(new_ranks(_ranks(each["node_ranks"], members)))}
                for each in group["env_configs"]
            ]
        if group.get("hardware"):
            if len(hosts) != len(members):
                raise _other_size([label], len(members), len(hosts))
            # Besides `node_rank`, a robot's config may name the nodes of its controllers.
            configs = [
                {
                    key: new_ranks([value])[0] if key.endswith("node_rank") and value is not None else value
                    for key, value in each.items()
                }
                for each in group["hardware"]["configs"]
            ]
            group["hardware"] = {**group["hardware"], "configs": configs}
        return group

    def _members(self, group: Mapping[str, Any]) -> list[int]:
        return _ranks(group.get("node_ranks", "all"), range(self._num_nodes))


def _other_size(labels: Sequence[str], in_config: int, in_plan: int) -> PlacementError:
    return PlacementError(
        f"RLinf's config tells apart the {in_config} nodes of node group {','.join(labels)}, and the plan "
        f"has {in_plan} hosts for it: make the group's `node_ranks` name {in_plan} nodes, or fix the hosts "
        "of its components with a pool's `hosts` and `gpusPerHost`"
    )


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _ranks(value: object, every: Sequence[int]) -> list[int]:
    if str(value).lower() == "all":
        return list(every)
    try:
        ends = [[int(end) for end in part.split("-")] for part in _words(value)]
    except ValueError:
        raise PlacementError(
            f"RLinf's `node_ranks: {value}` is not a number or a range such as 0-7"
        ) from None
    return sorted({rank for each in ends for rank in range(each[0], each[-1] + 1)})
