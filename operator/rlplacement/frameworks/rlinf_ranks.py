"""Which of RLinf's resource ranks each worker gets.

RLinf numbers GPUs through its nodes in node-rank order, and a component's processes along those numbers. Its
model-parallel placement also needs each component's numbers to be unbroken. A plan promises neither, so this
module chooses among the numberings that use the same reserved GPUs.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

from rlplacement.api.ranges import format_ranges, parse_ranges
from rlplacement.api.spec import PlacementSpec
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement
from rlplacement.client.worker import Worker
from rlplacement.frameworks.segments import is_split, required_runs

# The ranks of the GPUs, or the rank of the node, that one process runs on.
Ranks = tuple[int, ...]
# A node, and a GPU's id on it.
_Gpu = tuple[Node, int]


class Process(NamedTuple):
    node: Node
    gpu_ids: tuple[int, ...]


@dataclass(frozen=True)
class Numbering:
    spec: PlacementSpec
    # In the order of their node ranks.
    nodes: Sequence[Node]
    # By component, in the plan's rank order.
    processes: Mapping[str, Sequence[Process]]

    def ranks(self, component: str, within: Sequence[Node] | None = None) -> list[Ranks]:
        """The resource ranks of each process, counted through all nodes or through those of a node group."""
        nodes, processes = within or self.nodes, self.processes[component]
        sizes = (len(node.gpu_ranks) if processes[0].gpu_ids else 1 for node in nodes)
        first = dict(zip(nodes, accumulate(sizes, initial=0), strict=False))
        return [tuple(first[node] + gpu for gpu in gpu_ids or (0,)) for node, gpu_ids in processes]

    def in_rlinf_order(self, component: str) -> list[Process]:
        ranks = self.ranks(component)
        return [self.processes[component][at] for at in sorted(range(len(ranks)), key=ranks.__getitem__)]

    def with_gaps(self) -> list[str]:
        """The components whose GPUs are not one unbroken range."""
        on_gpus = [name for name, processes in self.processes.items() if processes[0].gpu_ids]
        return [name for name in on_gpus if not _is_unbroken(set(chain(*self.ranks(name))))]

    def reordered(self) -> list[str]:
        """The components that have a rank on another host than the one listed for it."""
        return [
            name
            for name, processes in self.processes.items()
            if [each.node for each in self.in_rlinf_order(name)] != [each.node for each in processes]
        ]

    def problem(self) -> str | None:
        """Why RLinf cannot run on this numbering, if it cannot."""
        for component in self.spec.components:
            processes = self.in_rlinf_order(component.name)
            for node, gpu_ids in processes:
                if gpu_ids and not _is_unbroken(set(gpu_ids)):
                    return (
                        f"RLinf needs consecutive GPUs for each worker of {component.name}, and Ray gave one "
                        f"{format_ranges(gpu_ids)} on {node.host}: keep other jobs off that host"
                    )
            for size, level in required_runs(component):
                if is_split([each.node for each in processes], size, level):
                    return (
                        f"RLinf numbers ranks along its node ranks, which would split a run of {size} ranks "
                        f"of {component.name} over more than one {level}: number the nodes along the topology"
                    )
        return None


def choose_numbering(placement: Placement, ranked: Sequence[Node] | None, *, may_renumber: bool) -> Numbering:
    """Returns the numbering with the fewest gaps, and of those the one that changes least.

    `ranked` has the nodes in the order of the ranks that they were started with, if they all have one.
    """
    spec = placement.spec
    if empty := [name for name, component in placement.items() if not component]:
        raise PlacementError(
            f"RLinf needs a process for {empty[0]}, which has no replicas: raise its minimum"
        )
    planned = {name: [_process(worker) for worker in component] for name, component in placement.items()}
    gpus = _gpus_in_pool_order(placement, planned)
    # RLinf asks Ray for no GPUs, so components may trade the GPUs that the placement holds on a host.
    ascending = _ascending_on_each_host(gpus)
    traded = _moved(planned, ascending)
    orders = [ranked] if ranked else []
    if may_renumber:
        for hosts in (list(_ids_by_node(gpus)), _partly_used_last(gpus, planned)):
            orders.append(_with_other_nodes(placement, hosts))
    candidates = [Numbering(spec, nodes, processes) for nodes in orders for processes in (planned, traded)]
    if ranked and not may_renumber and (swap := _hosts_in_rank_order(spec, gpus, ranked)):
        swapped = Numbering(spec, ranked, _moved(traded, swap))
        # Swapping hosts can break a preference, so it is done only where it closes every gap.
        if not swapped.with_gaps() and all(each.with_gaps() for each in candidates):
            candidates.append(swapped)
    best = min(
        candidates, key=lambda each: (bool(each.problem()), len(each.with_gaps()), len(each.reordered()))
    )
    if problem := best.problem():
        raise PlacementError(problem)
    return best


def _process(worker: Worker) -> Process:
    if worker.node is None or worker.group_id is None:
        raise PlacementError("RLinf needs a node for each worker, which RayDefault does not give")
    ids = worker.gpu_ids() if worker.resources.gpu else ()
    if not all(gpu.isdigit() and int(gpu) < len(worker.node.gpu_ranks) for gpu in ids):
        raise PlacementError(
            f"RLinf numbers all of a node's GPUs from 0, but Ray has only some of those on {worker.host}"
        )
    return Process(worker.node, tuple(sorted(map(int, ids))))


def _gpus_in_pool_order(placement: Placement, processes: Mapping[str, Sequence[Process]]) -> list[_Gpu]:
    """Every reserved GPU, by pool and then by its number there. Those of no range come last."""
    pools = list(dict.fromkeys(component.pool for component in placement.plan.components))
    place: dict[_Gpu, tuple[int, int]] = {}
    for component in placement.plan.components:
        gpus = dict.fromkeys((node, gpu) for node, ids in processes[component.name] for gpu in ids)
        numbers = chain(*parse_ranges(component.gpu_range)) if component.gpu_range else iter(())
        for gpu in gpus:
            number = next(numbers, None)
            place[gpu] = (len(pools), 0) if number is None else (pools.index(component.pool), number)
    return sorted(place, key=place.__getitem__)


def _ids_by_node(gpus: Sequence[_Gpu]) -> dict[Node, list[int]]:
    ids = defaultdict(list)
    for node, gpu in gpus:
        ids[node].append(gpu)
    return ids


def _ascending_on_each_host(gpus: Sequence[_Gpu]) -> dict[_Gpu, _Gpu]:
    return {
        (node, old): (node, new)
        for node, ids in _ids_by_node(gpus).items()
        for old, new in zip(ids, sorted(ids), strict=True)
    }


def _partly_used_last(gpus: Sequence[_Gpu], processes: Mapping[str, Sequence[Process]]) -> list[Node]:
    """The hosts in pool order, except that a component's hosts end with the one that it does not fill."""
    ids = _ids_by_node(gpus)
    position = {gpu: at for at, gpu in enumerate(gpus)}
    # The place in the pool at which each of a host's components starts.
    starts = defaultdict(set)
    for each in processes.values():
        if own := [(node, gpu) for node, gpu_ids in each for gpu in gpu_ids]:
            start = min(map(position.__getitem__, own))
            for node, _ in own:
                starts[node].add(start)
    return sorted(
        ids, key=lambda node: (min(starts[node]), max(starts[node]), len(ids[node]) < len(node.gpu_ranks))
    )


def _with_other_nodes(placement: Placement, hosts: Sequence[Node]) -> list[Node]:
    """An unused head stays first, because RLinf runs its own actors on node 0."""
    head = [node for node in placement.nodes if node.is_head and node not in hosts]
    cpu_hosts = [node for component in placement.values() for node in component.nodes]
    return list(dict.fromkeys([*head, *hosts, *cpu_hosts, *placement.nodes]))


def _hosts_in_rank_order(
    spec: PlacementSpec, gpus: Sequence[_Gpu], ranked: Sequence[Node]
) -> dict[_Gpu, _Gpu]:
    """Gives the pool's first host's work to the used node of lowest rank, and so on, if hosts are alike."""
    ids = _ids_by_node(gpus)
    tied_to_hosts = any(pool.exclusive for pool in spec.pools) or any(
        each.node_selector or each.near or each.spread or each.per_host_of for each in spec.components
    )
    swap = dict(zip(ids, (node for node in ranked if node in ids), strict=True))
    if tied_to_hosts or any(sorted(ids[old]) != sorted(ids[new]) for old, new in swap.items()):
        return {}
    return {(node, gpu): (swap[node], gpu) for node, gpu in gpus}


def _moved(
    processes: Mapping[str, Sequence[Process]], moves: Mapping[_Gpu, _Gpu]
) -> dict[str, list[Process]]:
    def moved(process: Process) -> Process:
        gpus = [moves[process.node, gpu] for gpu in process.gpu_ids]
        return Process(gpus[0][0], tuple(sorted(gpu for _, gpu in gpus))) if gpus else process

    return {name: list(map(moved, each)) for name, each in processes.items()}


def _is_unbroken(numbers: set[int]) -> bool:
    return max(numbers) - min(numbers) < len(numbers)


def rank_map(ranks: Sequence[Ranks]) -> str:
    """RLinf's `resources:processes` parts, for processes on these ascending resource ranks."""
    # The first and last resource, the first and last process, and how many of each go together.
    parts: list[tuple[int, int, int, int, tuple[int, int]]] = []
    process = 0
    for resources, sharers in Counter(ranks).items():
        first, first_process, shape = resources[0], process, (len(resources), sharers)
        if parts and parts[-1][1] + 1 == first and parts[-1][4] == shape:
            first, _, first_process, _, _ = parts.pop()
        process += sharers
        parts.append((first, resources[-1], first_process, process - 1, shape))
    return ",".join(
        f"{format_ranges(range(first, last + 1))}:{format_ranges(range(first_process, last_process + 1))}"
        for first, last, first_process, last_process, _ in parts
    )
