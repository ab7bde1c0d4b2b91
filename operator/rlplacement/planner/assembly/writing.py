"""Writes a placement out as a plan."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat

from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.ranges import format_ranges
from rlplacement.api.spec import Component
from rlplacement.planner.assembly.bundles import Bundles
from rlplacement.planner.assembly.group_keys import GroupKeys
from rlplacement.planner.inputs.footprint import Follower, Member
from rlplacement.planner.inputs.history import NOWHERE, KeptGpus
from rlplacement.planner.inputs.pools import Share
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.problem.cost import Placement
from rlplacement.planner.validation import peer_of


def assemble(request: Request, placement: Placement, *, optimal: bool, fewest: Mapping[str, int]) -> Plan:
    assembly = _Assembly(request, placement)
    hosts = [request.tree.hosts[host] for host in assembly.used]
    return Plan(
        levels=request.tree.levels[:-1],
        hosts=tuple([PlannedHost(host.name, host.node, host.domains) for host in hosts]),
        groups=tuple([Group(key, tuple(bundles)) for key, (_, bundles) in assembly.groups.items()]),
        components=tuple(assembly.components[each.name] for each in request.spec.components),
        optimal=optimal,
        fewest_domains=fewest,
        broken_preferences=placement.broken_preferences,
    )


def planned_component(
    component: Component, share: Share, workers: Sequence[PlannedWorker]
) -> PlannedComponent:
    return PlannedComponent(
        name=component.name,
        role=component.effective_role,
        pool=share.pool,
        gpu_range=format_ranges(chain.from_iterable(share.ranges)) or None,
        resources=component.resources,
        peer_component=peer_of(component),
        workers=tuple(workers),
    )


class _Assembly:
    def __init__(self, request: Request, placement: Placement) -> None:
        self._request, self._hosts = request, placement.hosts
        self.used = sorted(set(chain.from_iterable(placement.hosts.values())))
        self._numbers = {host: number for number, host in enumerate(self.used)}
        kept = request.history.kept_gpus(placement.hosts) if request.history else KeptGpus()
        self._bundles = Bundles(request.footprint, placement.hosts, self._numbers, kept)
        self._keys = GroupKeys(request, placement.hosts)
        # By key: the group's position and its bundles.
        self.groups: dict[str, tuple[int, list[Bundle]]] = {}
        keys = self._keys.of_spots([self.used[host] for host in self._bundles.host_of])
        # The group and the bundle index of each spot.
        self._places = [
            self._add(key, bundle) if bundle else (NOWHERE, NOWHERE)
            for key, bundle in zip(keys, self._bundles.at, strict=True)
        ]
        self.components = {name: self._member(member) for name, member in request.members.items()}
        waiting = list(request.footprint.followers)
        while waiting:
            ready = next(each for each in waiting if each.component.per_host_of in self.components)
            waiting.remove(ready)
            self.components[ready.component.name] = self._follower(ready)

    def _add(self, key: str, bundle: Bundle) -> tuple[int, int]:
        if key not in self.groups:
            self.groups[key] = (len(self.groups), [])
        position, bundles = self.groups[key]
        bundles.append(bundle)
        return position, len(bundles) - 1

    def _member(self, member: Member) -> PlannedComponent:
        size, host_of, places = member.component.workers, self._bundles.host_of, self._places
        peers = zip(self._request.peers[member.name]) if member.component.near else repeat(())
        workers = [
            PlannedWorker(index // size, index % size, host_of[spot], gpus, *places[spot], peer)
            for index, (spot, gpus, peer) in enumerate(
                zip(member.first_spots, self._bundles.gpus_of(member), peers, strict=False)
            )
        ]
        return planned_component(member.component, member.share, workers)

    def _follower(self, follower: Follower) -> PlannedComponent:
        component = follower.component
        peers: dict[int | None, list[int]] = {}
        for position, worker in enumerate(self.components[component.per_host_of or ""].workers):
            peers.setdefault(worker.host, []).append(position)
        replicas, groups = self._before(component.name)
        hosts = _keeping_numbers(list(dict.fromkeys(self._hosts[follower.target])), replicas)
        workers = []
        keys = self._keys.of_followers(component.name, hosts, groups)
        for replica, (host, key) in enumerate(zip(hosts, keys, strict=True)):
            bundles, of_worker = self._bundles.add_follower(component, host)
            places, number = [self._add(key, bundle) for bundle in bundles], self._numbers[host]
            workers += [
                PlannedWorker(replica, rank, number, bundles[at].gpus, *places[at], tuple(peers[number]))
                for rank, at in enumerate(of_worker)
            ]
        return planned_component(component, Share(follower.pool), workers)

    def _before(self, name: str) -> tuple[dict[int, int], dict[int, int]]:
        """By host, the replica and the group that a component had there."""
        history = self._request.history
        if history is None or name not in history.components:
            return {}, {}
        workers = {history.hosts[w.host]: w for w in history.components[name].workers if w.host is not None}
        return (
            {host: worker.replica for host, worker in workers.items()},
            {host: worker.group for host, worker in workers.items() if worker.group is not None},
        )


def _keeping_numbers(hosts: Sequence[int], before: Mapping[int, int]) -> list[int]:
    """The hosts in replica order, with each replica's number unchanged where it can be."""
    kept = {before[host]: host for host in hosts if before.get(host, len(hosts)) < len(hosts)}
    staying = set(kept.values())
    others = (host for host in hosts if host not in staying)
    return [kept[replica] if replica in kept else next(others) for replica in range(len(hosts))]
