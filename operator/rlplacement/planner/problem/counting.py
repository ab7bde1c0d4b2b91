"""Counts the units that each domain holds, in whole segments."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

from rlplacement.planner.inputs.domains import DomainTree, Region
from rlplacement.planner.problem.nesting import Step

# Units by host.
Counts = dict[int, int]


def multiples(steps: Iterable[tuple[int, int]], host_depth: int) -> list[int]:
    """From (size, depth) pairs: for each depth, what a domain's count must be a multiple of."""
    sizes = [1] * (host_depth + 1)
    for size, depth in steps:
        for wider in range(depth + 1 if depth else 0):
            sizes[wider] = max(sizes[wider], size)
    return sizes


def required_multiples(segments: Sequence[Step], host_depth: int) -> list[int]:
    return multiples(((each.size, each.required) for each in segments), host_depth)


def roll_up(
    tree: DomainTree, counts: Mapping[int, int], sizes: Sequence[int], top: int = 0
) -> tuple[dict[int, int], dict[int, list[int]]]:
    """What each domain from depth `top` down holds, in whole multiples, and its children that hold any."""
    size = sizes[-1]
    holds = dict(counts) if size == 1 else {host: n // size * size for host, n in counts.items() if n >= size}
    children: dict[int, list[int]] = {}
    layer = list(holds)
    for depth in range(tree.host_depth - 1, top - 1, -1):
        above, hosts_in = tree.above[depth], tree.hosts_in
        parents: dict[int, list[int]] = {}
        for child in layer:
            parents.setdefault(above[hosts_in[child].start], []).append(child)
        for parent, own in parents.items():
            holds[parent] = sum([holds[child] for child in own]) // sizes[depth] * sizes[depth]
        children.update(parents)
        layer = [parent for parent in parents if holds[parent]]
    return holds, children


def nonzero(region: Region, counts: Sequence[int]) -> Counts:
    return dict(compress(zip(region, counts, strict=True), counts))
