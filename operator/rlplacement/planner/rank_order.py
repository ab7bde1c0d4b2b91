"""Reorders ranks once a search has chosen the hosts, so that consecutive ranks share a host, then a rack.

No reordering here raises the cost.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.cluster_state import ClusterState
from rlplacement.planner.problem.constraint_tree import ConstraintTree, Nodes, NodeShape
from rlplacement.planner.problem.cost import Assignment, evaluate
from rlplacement.planner.problem.units import Units

# This is the budget of `sort_mixed_replicas`, in units and hosts over all its trials.
_WORK = 20_000


def in_rank_order(tree: DomainTree, hosts: Numbers, segments: Sequence[NodeShape]) -> Numbers:
    """Reorders the ascending hosts of a uniform node's units, so as to split the fewest segments."""
    if not any(each.preferred for each in segments):
        return hosts

    def split_segments(hosts: Sequence[int]) -> int:
        return sum(
            len({tree.domain_of[depth][host] for host in hosts[start : start + each.size]}) > 1
            for each in segments
            for depth in each.preferred
            for start in range(0, len(hosts), each.size)
        )

    whole_first = _whole_segments_first(tree, along_tree := hosts.tolist(), segments)
    return as_array(min(along_tree, _gather_domains(tree, whole_first, min), whole_first, key=split_segments))


def _gather_domains(tree: DomainTree, hosts: Sequence[int], place: Callable[[list[int]], float]) -> list[int]:
    """Makes each domain's ranks consecutive. `place` says where they go, given their present positions."""
    positions: dict[int, list[int]] = {}
    for position, host in enumerate(hosts):
        for domain_of in tree.domain_of[1:]:
            positions.setdefault(domain_of[host], []).append(position)
    places = {domain: (place(own), domain) for domain, own in positions.items()}
    return sorted(hosts, key=lambda host: [places[domain_of[host]] for domain_of in tree.domain_of[1:]])


def _whole_segments_first(tree: DomainTree, hosts: Sequence[int], segments: Sequence[NodeShape]) -> list[int]:
    """From the hosts up, each domain makes all the segments that it can, and passes on what is left."""
    pieces = [[host] for host in hosts]
    for depth in range(tree.host_depth, -1, -1):
        domain_of = tree.domain_of[depth]
        domains = [list(same) for _, same in groupby(pieces, key=lambda piece: domain_of[piece[0]])]
        for each in segments:
            if depth in (each.required, *each.preferred, 0):
                domains = [_merge(own, each.size) for own in domains]
        pieces = [piece for own in domains for piece in own]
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


def sort_and_evaluate(constraints: ConstraintTree, unit_hosts: Numbers) -> Assignment:
    """Swaps identical nodes so that replicas and segments are numbered in host order, except in a replan."""
    units, hosts = constraints.units, unit_hosts.copy()
    if not units.has_old_hosts:
        _sort_children(constraints.top, 1, constraints.crossings, hosts)
    return evaluate(units.request, units.hosts_of_workers(hosts))


def _sort_children(children: Nodes, parents: int, crossings: Numbers, hosts: Numbers) -> None:
    for shape, nodes in children.items():
        if shape.unit_type is None:
            _sort_children(shape.split(nodes), len(nodes), crossings, hosts)
        if len(nodes) > parents:
            parent = np.arange(parents).repeat(len(nodes) // parents)
            same = [parent, crossings[nodes]] if crossings.any() else [parent]
            hosts[nodes[_row_order(*same, nodes[:, 0])]] = (own := hosts[nodes])[_row_order(*same, own)]


def _row_order(*columns: Numbers) -> Numbers:
    """Rows of big-endian numbers sort as their bytes do, which is quick however long they are."""
    rows = np.column_stack(columns).astype(">u4", order="C")
    return rows.view(f"S{rows[0].nbytes}").ravel().argsort(kind="stable")


def sort_mixed_replicas(constraints: ConstraintTree, assignment: Assignment) -> Assignment:
    """Reorders replicas whose units differ, such as a trainer that shares some of its GPUs with rollout.

    The search places such a replica piece by piece, so its ranks can come back to a rack that they left.
    """
    units, tree = constraints.units, constraints.units.request.tree
    all_uniform = all(shape.unit_type for shape in constraints.top) and not constraints.crossing
    if all_uniform or units.has_old_hosts:
        return assignment
    hosts = units.hosts_of_units(assignment.hosts)
    trials = max(2, _WORK // (units.count + len(tree.hosts)))
    mixed = (
        c.units
        for c in units.optional
        if c.is_replica and len(c.units) > 2 and c.units[0] not in units.copies
    )
    # The smallest replicas go first, so that the order of a larger one that overlaps them wins.
    for replica in sorted(mixed, key=len):
        for plain_sort in (True, False):
            if not trials or _follows_tree(tree, old := hosts[as_array(replica)].tolist()):
                break
            trials -= 1
            # If a plain sort fails, each domain's ranks gather at their mean position, which moves few.
            new = sorted(old) if plain_sort else _gather_domains(tree, old, lambda at: sum(at) / len(at))
            (trial := hosts.copy())[as_array(replica)] = new
            if _is_valid(units, trial):
                result = evaluate(units.request, units.hosts_of_workers(trial))
                if result.cost <= assignment.cost:
                    hosts, assignment = trial, result
    return assignment


def _follows_tree(tree: DomainTree, hosts: Sequence[int]) -> bool:
    visits = ([domain for domain, _ in groupby(hosts, each.__getitem__)] for each in tree.domain_of[1:])
    return all(len(set(domains)) == len(domains) for domains in visits)


def _is_valid(units: Units, hosts: Numbers) -> bool:
    for depth, unit_sets in units.required.items():
        domains = units.request.tree.domain_array[depth][hosts]
        if any((domains[rows] != domains[rows[:, :1]]).any() for rows in unit_sets):
            return False
    return ClusterState(units).put_fitting(np.arange(units.count), hosts)
