"""Gathers the inputs of one search: the job, the cluster, the previous plan and the peers of `near`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

from rlplacement.api.plan import PlannedHost
from rlplacement.api.spec import Levels, PlacementSpec
from rlplacement.planner.inputs.bundle_table import BundleTable
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.history import ABSENT, History
from rlplacement.planner.inputs.resources import FreeResources
from rlplacement.planner.outcome import Previous
from rlplacement.topology.gpu_kinds import GpuKinds
from rlplacement.topology.inventory import Inventory

_DEFAULT_JOB_LEVEL = "zone"

# By component name, the kinds of GPU to which each replica is held. An empty set allows any.
ReplicaKinds = Mapping[str, Sequence[GpuKinds]]


class PlanRequest:
    def __init__(self, spec: PlacementSpec, tree: DomainTree, previous: Previous | None) -> None:
        self.spec, self.tree = spec, tree
        self.table = BundleTable(spec)
        self.components = self.table.components
        self.free = FreeResources(spec, tree)
        self.history = History(previous, spec.layout, self.table, tree) if previous else None
        # By component, the number of each replica.
        self.replicas = {name: range(each.spec.replicas) for name, each in self.components.items()} | dict(
            previous.replicas if previous else {}
        )
        self.repair = bool(previous and previous.repair)
        topology = _job_topology(spec, tree.levels)
        # The depths at which the whole job must, and should, be in one domain.
        self.required, self.preferred = tree.depth_of(topology.required), tree.depth_of(topology.preferred)
        self._near = {name: c.spec.near.component for name, c in self.components.items() if c.spec.near}
        # For each component with `near`, the peer of each worker.
        self.peers = {name: self._peers(name, target) for name, target in self._near.items()}
        self.kinds: ReplicaKinds = {}
        # Beside the spec's constraints, sets of workers that must share a domain at a depth.
        self.ties: Sequence[tuple[int, Sequence[tuple[str, int]]]] = ()
        # If the hosts are nodes that are to take pods, it costs a replica nothing to span more of them.
        self.counts_replica_hosts = True

    def held_to(self, kinds: ReplicaKinds) -> "PlanRequest":
        held = copy(self)
        held.kinds = kinds
        return held

    def _peers(self, name: str, target: str) -> list[int]:
        count, targets = (len(self.components[each].first_bundles) for each in (name, target))
        before = self.history.peers(name, target) if self.history else []
        if any(peer != ABSENT for peer in before):
            return _keep_peers(before, targets)
        return [index * targets // count for index in range(count)]

    @property
    def peer_choice_is_irrelevant(self) -> bool:
        """Whether all even ways to give `near` workers their peers are the same but for numbering."""
        shaped = {pool.name for pool in self.spec.pools if pool.gpus_per_host}
        for name, target in self._near.items():
            component = self.components[name]
            bound_by_gpus = component.usage.ranges and (
                component.overlaps or component.spec.resources.gpu < 1 or component.usage.pool in shaped
            )
            uneven = len(self.peers[name]) % len(self.components[target].first_bundles)
            if uneven or component.spec.workers > 1 or bound_by_gpus or name in self._near.values():
                return False
        return True


@dataclass(frozen=True)
class InventoryWithTrees(Inventory):
    """Keeps its tree, with the head and without, for a caller that plans on it several times."""

    # The hosts of a plan that is being repaired, whose order saves the tree from sorting them again.
    planned: Sequence[PlannedHost] = ()
    trees: dict[bool, DomainTree] = field(default_factory=dict, init=False, compare=False)


def usable_tree(spec: PlacementSpec, inventory: Inventory) -> DomainTree:
    trees, planned = (
        (inventory.trees, inventory.planned) if isinstance(inventory, InventoryWithTrees) else ({}, ())
    )
    if spec.use_head not in trees:
        hosts = inventory.hosts if spec.use_head else [host for host in inventory.hosts if not host.head]
        trees[spec.use_head] = DomainTree(inventory.levels, hosts, planned)
    return trees[spec.use_head]


def _job_topology(spec: PlacementSpec, levels: Sequence[str]) -> Levels:
    if spec.topology is not None:
        return spec.topology
    spreads = [each.spread for each in spec.components if each.spread]
    named = any(_DEFAULT_JOB_LEVEL in (each.required, each.preferred) for each in spreads)
    return Levels(preferred=_DEFAULT_JOB_LEVEL) if _DEFAULT_JOB_LEVEL in levels and not named else Levels()


def _keep_peers(before: Sequence[int], targets: int) -> list[int]:
    """Shares workers out evenly, changing as few of their peers as that allows."""
    least, extra = divmod(len(before), targets)
    had = Counter(before)
    favoured = set(sorted(range(targets), key=lambda peer: had[peer] <= least)[:extra])
    vacancies = [least + (peer in favoured) for peer in range(targets)]
    kept = []
    for peer in before:
        stays = peer != ABSENT and vacancies[peer] > 0
        vacancies[peer] -= stays
        kept.append(peer if stays else ABSENT)
    vacant = (peer for peer in range(targets) for _ in range(vacancies[peer]))
    return [next(vacant) if peer == ABSENT else peer for peer in kept]
