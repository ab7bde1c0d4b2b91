"""Keeps the search linear: looking at all of a huge domain for each replica would take quadratic time."""

from rlplacement.planner.inputs.domains import DomainTree, Region
from rlplacement.planner.problem.counting import Counts

# The least that a window holds.
WINDOW_NESTS = 4
_WINDOW_HOSTS = 48


def windows(tree: DomainTree, hosts: Region, room_on: Counts, need: int, depth: int) -> list[Region]:
    """Cuts a huge domain into parts that each hold a few times `need`, the roomiest children first."""
    if len(hosts) < 4 * _WINDOW_HOSTS:
        return [hosts]
    children = next(
        split
        for narrower in range(depth + 1, tree.host_depth + 1)
        if len(split := tree.split(hosts, narrower)) > 1
    )
    sized = [(sum([room_on[host] for host in child]), child) for child in children]
    parts: list[list[int]] = [[]]
    held = 0
    for size, child in sorted(sized, key=lambda each: -each[0]):
        if held >= WINDOW_NESTS * need and len(parts[-1]) >= _WINDOW_HOSTS:
            parts.append([])
            held = 0
        parts[-1] += child
        held += size
    return [sorted(part) for part in parts]
