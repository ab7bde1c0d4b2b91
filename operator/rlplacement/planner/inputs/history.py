"""The previous plan, lined up with today's workers and hosts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlplacement.api.plan import PlannedComponent
from rlplacement.api.spec import Component
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.footprint import Footprint, Member
from rlplacement.planner.outcome import Previous

# In place of a host, a group or a position. It is -1 so that it can index a padded list.
NOWHERE = -1


class KeptGpus(NamedTuple):
    """The GPU numbers in groups that stay as they are."""

    spots: Mapping[int, int] = {}
    # By the name of a `perHostOf` component, and host.
    followers: Mapping[tuple[str, int], tuple[int, ...]] = {}


class History:
    """Lists are by member name, then worker. They hold NOWHERE for a new worker."""

    def __init__(self, previous: Previous, footprint: Footprint, tree: DomainTree) -> None:
        self.previous, self._footprint = previous, footprint
        plan = previous.plan
        numbers = {host.name: number for number, host in enumerate(tree.hosts)}
        # Today's number of each host of the previous plan.
        self.hosts = [numbers.get(host.name, NOWHERE) for host in plan.hosts]
        self.components = {each.name: each for each in plan.components}
        self.positions = {name: self._positions(each.component) for name, each in footprint.members.items()}
        # The host that each worker had, if it is still there, and its group.
        self.homes: dict[str, list[int]] = {}
        self.groups: dict[str, list[int]] = {}
        for name, positions in self.positions.items():
            old = self.components[name].workers if name in self.components else ()
            homes = [NOWHERE if each.host is None else self.hosts[each.host] for each in old] + [NOWHERE]
            groups = [NOWHERE if each.group is None else each.group for each in old] + [NOWHERE]
            self.homes[name] = [homes[position] for position in positions]
            self.groups[name] = [groups[position] for position in positions]
        # The ranks of each healthy group that stays as it is if none of them moves.
        self.keepable = self._keepable(footprint)

    def _positions(self, component: Component) -> list[int]:
        old = self.components.get(component.name)
        replicas, workers = _shape(old) if old and old.workers else (0, 0)
        return [
            replica * workers + rank if replica < replicas and rank < workers else NOWHERE
            for replica in range(component.replicas)
            for rank in range(component.workers)
        ]

    def _keepable(self, footprint: Footprint) -> dict[int, int]:
        plan = self.previous.plan
        followers = {each.component.name: each.component.resources for each in footprint.followers}
        ranks = Counter(
            worker.group
            for each in plan.components
            if followers.get(each.name) != each.resources
            for worker in each.workers
            if worker.group is not None
        )
        present = Counter(
            group
            for name, member in footprint.members.items()
            if name in self.components and self.components[name].resources == member.component.resources
            for group, home in zip(self.groups[name], self.homes[name], strict=True)
            if home != NOWHERE
        )
        recut = self._recut(footprint)
        return {
            group: count
            for group, count in ranks.items()
            if present[group] == count
            and group not in recut
            and plan.groups[group].key not in self.previous.broken
        }

    def _recut(self, footprint: Footprint) -> set[int]:
        """The old groups that today's layout would split, join or add to."""
        plan, layout = self.previous.plan, footprint.spec.layout
        if layout == "PerHost":
            return {at for at, each in enumerate(plan.groups) if len({b.host for b in each.bundles}) > 1}
        now = footprint.replica_groups() if layout == "PerReplica" else [0] * len(footprint.is_gpu)
        pairs = {
            (group, now[spot])
            for name, member in footprint.members.items()
            for group, spot in zip(self.groups[name], member.first_spots, strict=True)
        }
        olds, news = Counter(old for old, _ in pairs), Counter(new for _, new in pairs)
        return {old for old, new in pairs if olds[old] > 1 or news[new] > 1}

    def disturbed(self, hosts: Mapping[str, Sequence[int]]) -> tuple[set[int], int]:
        """The keepable groups that these hosts would rebuild, and the ranks moved off a live host."""
        moved = [
            group
            for name, homes in self.homes.items()
            for home, host, group in zip(homes, hosts[name], self.groups[name], strict=True)
            if home not in (host, NOWHERE)
        ]
        return self.keepable.keys() & moved, len(moved)

    def kept_gpus(self, hosts: Mapping[str, Sequence[int]]) -> KeptGpus:
        intact = self.keepable.keys() - self.disturbed(hosts)[0]
        spots: dict[int, int] = {}
        for name, member in self._footprint.members.items():
            for own, group, position in zip(
                member.runs(1), self.groups[name], self.positions[name], strict=True
            ):
                if group in intact:
                    spots.update(zip(own, self.components[name].workers[position].gpus, strict=False))
        followers: dict[tuple[str, int], tuple[int, ...]] = {}
        for follower in self._footprint.followers:
            now, old = follower.component, self.components.get(follower.component.name)
            if old and old.workers and (old.resources, _shape(old)[1]) == (now.resources, now.workers):
                still = set(hosts[follower.target])
                for worker in old.workers:
                    if worker.host is not None and (host := self.hosts[worker.host]) in still:
                        known = followers.get((now.name, host), ())
                        followers[now.name, host] = tuple(dict.fromkeys(known + worker.gpus))
        return KeptGpus(spots, followers)

    def peers(self, member: Member, target: str) -> list[int]:
        """The peer that each worker had, as a position among the target's workers of today."""
        old = self.components.get(member.name)
        if old is None or old.peer_component != target:
            return [NOWHERE] * len(self.positions[member.name])
        today = {before: now for now, before in enumerate(self.positions[target])}
        peers = [today.get(each.peers[0], NOWHERE) if each.peers else NOWHERE for each in old.workers]
        return [NOWHERE if at == NOWHERE else peers[at] for at in self.positions[member.name]]


def _shape(component: PlannedComponent) -> tuple[int, int]:
    last = component.workers[-1]
    return last.replica + 1, last.rank + 1
