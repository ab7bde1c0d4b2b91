"""Orders the hosts of one run so that ranks follow the tree, as far as that breaks no preferred segment."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.nesting import Step


def in_rank_order(tree: DomainTree, counts: Mapping[int, int], segments: Sequence[Step]) -> list[int]:
    """The host of each unit of a run, from the number of them on each host."""
    along_tree = [host for host in sorted(counts) for _ in range(counts[host])]
    if not any(step.preferred for step in segments):
        return along_tree
    whole_first = _whole_segments_first(tree, along_tree, segments)
    orders = along_tree, _gathered(tree, whole_first), whole_first
    return min(orders, key=lambda hosts: _broken(tree, hosts, segments))


def _gathered(tree: DomainTree, hosts: Sequence[int]) -> list[int]:
    """Each domain's ranks together, where the first of them is."""
    first: dict[int, int] = {}
    for position, host in enumerate(hosts):
        for above in tree.above:
            first.setdefault(above[host], position)
    return sorted(hosts, key=lambda host: [first[above[host]] for above in tree.above])


def _broken(tree: DomainTree, hosts: Sequence[int], segments: Sequence[Step]) -> int:
    return sum(
        len({tree.above[depth][host] for host in hosts[start : start + step.size]}) > 1
        for step in segments
        for depth in step.preferred
        for start in range(0, len(hosts), step.size)
    )


def _whole_segments_first(tree: DomainTree, hosts: Sequence[int], segments: Sequence[Step]) -> list[int]:
    """From the hosts up, each domain makes all the segments that it can, and passes on what is left."""
    pieces = [[host] for host in hosts]
    for depth in range(tree.host_depth, -1, -1):
        above = tree.above[depth]
        sizes = [step.size for step in segments if depth in (step.required, *step.preferred, 0)]
        merged = []
        for _, same in groupby(pieces, key=lambda piece: above[piece[0]]):
            local = list(same)
            for size in sizes:
                local = _merge(local, size)
            merged += local
        pieces = merged
    return [host for piece in sorted(pieces) for host in piece]


def _merge(pieces: Sequence[list[int]], size: int) -> list[list[int]]:
    # Each piece's size divides all larger ones, so taking the largest first never overshoots.
    done: list[list[int]] = []
    pending: list[list[int]] = []
    filled = 0
    for piece in sorted(pieces, key=len, reverse=True):
        pending.append(piece)
        filled += len(piece)
        if filled >= size:
            done.append([host for each in pending for host in each])
            pending, filled = [], 0
    return done + pending
