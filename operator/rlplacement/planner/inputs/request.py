"""One call of the planner: the job, the cluster and the previous plan, each in the form that it searches."""

from collections import Counter
from collections.abc import Sequence

from rlplacement.api.spec import Levels, PlacementSpec
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.footprint import Footprint, Member
from rlplacement.planner.inputs.history import NOWHERE, History
from rlplacement.planner.inputs.supply import Supply
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Inventory

_DEFAULT_JOB_LEVEL = "zone"


class Request:
    def __init__(self, spec: PlacementSpec, tree: DomainTree, previous: Previous | None) -> None:
        self.spec = spec
        self.tree = tree
        self.footprint = Footprint(spec)
        self.members = self.footprint.members
        self.supply = Supply(spec, tree)
        self.history = History(previous, self.footprint, tree) if previous else None
        self.repair = bool(previous and previous.repair)
        self.topology = job_topology(spec, tree.levels)
        # For each member with `near`, the peer of each worker.
        self.peers = {
            name: self._peers(member, self.members[member.component.near.component])
            for name, member in self.members.items()
            if member.component.near
        }

    def depth(self, level: str | None) -> int:
        """0, the whole cluster, for no level."""
        return self.tree.depth_of(level) if level else 0

    def _peers(self, member: Member, target: Member) -> list[int]:
        count, targets = len(member.first_spots), len(target.first_spots)
        even = [index * targets // count for index in range(count)]
        before = self.history.peers(member, target.name) if self.history else []
        return _keep_peers(before, targets) if any(peer != NOWHERE for peer in before) else even

    @property
    def peers_lose_nothing(self) -> bool:
        """Whether every other even way to share workers out over their peers is ours, renumbered."""
        targets = {each.near.component for each in self.spec.components if each.near}
        shaped = {pool.name for pool in self.spec.pools if pool.gpus_per_host}
        for name, peers in self.peers.items():
            member = self.members[name]
            component = member.component
            bound_by_gpus = member.share.ranges and (
                member.overlaps or component.resources.gpu < 1 or member.share.pool in shaped
            )
            target = self.members[component.near.component] if component.near else member
            uneven = len(peers) % len(target.first_spots)
            if uneven or component.workers > 1 or bound_by_gpus or name in targets:
                return False
        return True


def usable_tree(spec: PlacementSpec, inventory: Inventory) -> DomainTree:
    return DomainTree(inventory.levels, (host for host in inventory.hosts if spec.use_head or not host.head))


def job_topology(spec: PlacementSpec, levels: Sequence[str]) -> Levels:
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
    room = [least + (peer in favoured) for peer in range(targets)]
    kept = []
    for peer in before:
        stays = peer != NOWHERE and room[peer] > 0
        room[peer] -= stays
        kept.append(peer if stays else NOWHERE)
    vacant = (peer for peer in range(targets) for _ in range(room[peer]))
    return [next(vacant) if peer == NOWHERE else peer for peer in kept]
