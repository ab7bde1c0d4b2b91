"""The hosts that pods which have no node yet could become.

All of the candidates fit on their nodes at once, so any choice among them can be scheduled. There are
usually more candidates than pods: the planner chooses, and `narrowed_to` holds it to the number of pods.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.hosts import PlacedPod, host_of_pod
from rlplacement.topology.inventory import Host
from rlplacement.topology.kuberay import PodShape

# Small pods on many nodes would otherwise make millions of candidates.
_MAX_EXTRA_CANDIDATES = 50_000


@dataclass(frozen=True)
class Candidates:
    # Groups whose pods can stand in for each other are merged into one shape, named such as `a+b`.
    shapes: tuple[PodShape, ...]
    hosts: tuple[Host, ...]
    # By host name, the stand-in rack of each candidate that is part of a replica on unlabelled nodes.
    replica_racks: Mapping[str, str]
    # Whether every way to put the pods on the nodes is among them. If not, a refusal proves nothing.
    complete: bool

    def overdrawn_by(self, used: Collection[str]) -> list[tuple[PodShape, int]]:
        """The shapes that have fewer pods than these hosts need, each with the number that they need."""
        hosts, replicas = Counter[str](), defaultdict[str, set[str]](set)
        for host in self.hosts:
            if host.name in used and host.name in self.replica_racks:
                replicas[host.worker_group].add(self.replica_racks[host.name])
            elif host.name in used:
                hosts[host.worker_group] += 1
        needs = [hosts[s.group] + len(replicas[s.group]) * s.hosts_per_replica for s in self.shapes]
        return [(shape, need) for shape, need in zip(self.shapes, needs, strict=True) if need > shape.count]

    def lacking_room(self) -> list[tuple[PodShape, int]]:
        """The shapes with more pods than candidates, each with the number of its candidates."""
        offered = Counter(host.worker_group for host in self.hosts)
        return [(shape, offered[shape.group]) for shape in self.shapes if offered[shape.group] < shape.count]

    def narrowed_to(self, used: Mapping[str, int]) -> "Candidates":
        """Leaves each overdrawn shape only as many hosts as it has pods: those in use of the lowest ranks."""
        overdrawn = {shape.group: shape for shape, _ in self.overdrawn_by(used)}
        pods_left = {group: shape.count for group, shape in overdrawn.items()}
        racks_in_use = {self.replica_racks[name] for name in used if name in self.replica_racks}
        kept, kept_racks = [], set[str | None]()
        for host in sorted(self.hosts, key=lambda host: used.get(host.name, 0)):
            group, rack = host.worker_group, self.replica_racks.get(host.name)
            if group not in overdrawn or rack in kept_racks:
                kept.append(host)
            elif host.name in used or rack in racks_in_use:
                pods = overdrawn[group].hosts_per_replica if rack else 1
                if pods <= pods_left[group]:
                    pods_left[group] -= pods
                    kept.append(host)
                    kept_racks |= {rack} if rack else set()
        return replace(self, hosts=tuple(kept), complete=self.complete and not overdrawn)


def candidate_hosts(
    shapes: Iterable[PodShape], capacity: NodeCapacity, placed: Iterable[Host] = ()
) -> Candidates:
    """A candidate is named `<node>/<number>`, counting on from the hosts that are `placed` on its node."""
    merged = _merge_alike(shapes)
    room = [
        {node: min(pods, shape.count) for node, pods in capacity.room_for(shape).items() if pods}
        for shape in merged
    ]
    shares = _share_nodes(merged, room, capacity)
    complete = all(dict(+share) == offer for share, offer in zip(shares, room, strict=True))
    hosts, replica_racks = [], dict[str, str]()
    numbers = Counter(host.node for host in placed)
    for shape, offer, share in zip(merged, room, shares, strict=True):
        nodes = [node for node in offer for _ in range(share[node])]
        racks = _replica_racks(shape, nodes, capacity)
        for node, rack in zip(nodes, racks, strict=True):
            name = f"{node}/{numbers[node]}"
            numbers[node] += 1
            hosts.append(host_of_pod(PlacedPod(name, node, shape, replica_rack=rack), capacity))
            replica_racks |= {name: rack} if rack else {}
        if any(racks):
            # Only one way to form the replicas is offered, which loses nothing if the nodes are all alike.
            alike = len({frozenset(capacity.labels(node).items()) for node in nodes}) == 1
            complete = complete and alike and len(nodes) == len(offer)
    return Candidates(merged, tuple(hosts), replica_racks, complete)


def _merge_alike(shapes: Iterable[PodShape]) -> tuple[PodShape, ...]:
    """The largest pods come first, since it is hardest to find room for them."""

    def size(shape: PodShape) -> tuple[int, Decimal, str]:
        return -shape.ray.gpus, -shape.requests.get("cpu", Decimal(0)), shape.group

    merged: list[PodShape] = []
    for shape in sorted((shape for shape in shapes if shape.count > 0), key=size):
        index = next((i for i, each in enumerate(merged) if each.is_like(shape)), None)
        if index is None:
            merged.append(shape)
        else:
            like = merged[index]
            merged[index] = replace(like, group=f"{like.group}+{shape.group}", count=like.count + shape.count)
    return tuple(merged)


def _replica_racks(shape: PodShape, nodes: Sequence[str], capacity: NodeCapacity) -> list[str | None]:
    """Forms replicas from neighbours among the nodes that have no rack label, as each counts as a rack."""
    racks: list[str | None] = []
    replica, members, domains = -1, 0, None
    for node in nodes:
        if shape.hosts_per_replica == 1 or not capacity.lacks_rack(node):
            racks.append(None)
            continue
        if members == shape.hosts_per_replica or capacity.domains[node] != domains:
            replica, members, domains = replica + 1, 0, capacity.domains[node]
        members += 1
        # This must differ from the rack of any running replica, which is `<group>-<index>`.
        racks.append(f"{shape.group.replace('+', '.')}.{replica}")
    return racks


def _share_nodes(
    shapes: Sequence[PodShape], room: Sequence[Mapping[str, int]], capacity: NodeCapacity
) -> list[Counter[str]]:
    """Counts each shape's candidates on each node. Where shapes compete, whole domains go to one of them."""
    if len(shapes) == 1 and sum(room[0].values()) <= shapes[0].count + _MAX_EXTRA_CANDIDATES:
        return [Counter(room[0])]
    shares: list[Counter[str]] = [Counter() for _ in shapes]
    totals = [0] * len(shapes)

    def give(index: int, node: str, up_to_total: int) -> None:
        wanted = min(room[index].get(node, 0) - shares[index][node], up_to_total - totals[index])
        if wanted > 0 and (pods := min(wanted, capacity.room_for(shapes[index])[node])):
            capacity.take(node, shapes[index].requests, pods)
            shares[index][node] += pods
            totals[index] += pods

    competitors = Counter(node for offer in room for node in offer)
    domains: dict[object, list[str]] = defaultdict(list)
    for node in competitors:
        domains[capacity.domains[node]].append(node)
    indices = range(len(shapes))
    # First each shape gets one candidate for each pod. The shape with the fewest nodes to choose from
    # starts, on the nodes that the fewest others could use.
    for index in sorted(indices, key=lambda i: (not shapes[i].ray.gpus, len(room[i]))):
        for node in sorted(room[index], key=lambda n: (competitors[n], -len(domains[capacity.domains[n]]))):
            give(index, node, shapes[index].count)
    # Then what is left of each domain goes to the shape that has the fewest candidates for each pod.
    for nodes in domains.values():
        for index in sorted(indices, key=lambda i: (not shapes[i].ray.gpus, totals[i] / shapes[i].count)):
            for node in nodes:
                give(index, node, shapes[index].count + _MAX_EXTRA_CANDIDATES)
    for shape, share in zip(shapes, shares, strict=True):
        for node, pods in share.items():
            capacity.give_back(node, shape.requests, pods)
    return shares
