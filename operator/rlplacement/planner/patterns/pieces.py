"""Cuts the job into pieces, which must each lie in one bin, and sets of them, which need a wider domain."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rlplacement.planner.inputs.bulk import as_array
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.constraint_tree import Nodes, NodeShape


class Part(NamedTuple):
    """A piece, or a set of parts that must share a domain at `depth`."""

    # Parts of one kind can take each other's places.
    kind: Hashable
    units: Sequence[int]
    depth: int = 0
    # A piece has none.
    children: "dict[Hashable, list[Part]] | None" = None


def bin_depth(problem: Problem) -> int:
    """Returns the depth of the narrowest level above the hosts that has a rule, or else of the hosts."""
    rules, host_depth = problem.units.rules, problem.tree.host_depth
    depths = list(problem.units.required)
    depths += [each.depth for each in rules.spreads if each.required]
    depths += [each.depth for each in rules.host_limits] + [each.depth for each in rules.exclusions]
    narrowest = max((depth for depth in depths if 0 < depth < host_depth), default=host_depth)
    return max(narrowest, problem.request.required)


def cut_job(nodes: Nodes, required: int, depth: int) -> Part:
    """Returns these nodes, which must share a domain at depth `required`, as a set at depth 0."""
    if required >= depth:
        return _set_of([Part("job", [unit for own in nodes.values() for unit in own.ravel().tolist()])], 0)
    parts = list(_parts_below(nodes, depth))
    return _set_of([_set_of(parts, required)] if required else parts, 0)


def _set_of(parts: Sequence[Part], depth: int) -> Part:
    children: dict[Hashable, list[Part]] = {}
    for part in _narrower_than(depth, parts):
        children.setdefault(part.kind, []).append(part)
    return Part((depth, *((kind, len(same)) for kind, same in children.items())), (), depth, children)


def _narrower_than(depth: int, parts: Sequence[Part]) -> Iterator[Part]:
    """Inside a set at this depth, a set at the same or a wider level asks for nothing, so it is unpacked."""
    for part in parts:
        if part.children and part.depth <= depth:
            yield from _narrower_than(depth, [each for same in part.children.values() for each in same])
        else:
            yield part


def _parts_below(children: Nodes, depth: int) -> Iterator[Part]:
    for shape, nodes in children.items():
        required = shape.required_runs()
        for node in nodes.tolist():
            if shape.unit_type:
                yield from _segments(shape, node, required, depth)
            elif shape.required >= depth:
                yield Part(shape, node)
            elif shape.required:
                yield _set_of(list(_parts_below(shape.split(as_array(node)), depth)), shape.required)
            else:
                yield from _parts_below(shape.split(as_array(node)), depth)


def _segments(
    shape: NodeShape, units: Sequence[int], rules: Sequence[tuple[int, int]], depth: int
) -> list[Part]:
    """Cuts units of one type by these rules, each a size and a depth, from the largest size on."""
    size, required = rules[0] if rules else (1, depth)
    runs = [units[start : start + size] for start in range(0, len(units), size)]
    if required >= depth:
        kind = shape.unit_type, size
        return [Part(kind, run) for run in runs]
    return [_set_of(_segments(shape, run, rules[1:], depth), required) for run in runs]
