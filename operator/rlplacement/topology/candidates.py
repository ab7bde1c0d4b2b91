"""The hosts that pods which have no node yet could become.

All of the candidates fit on their nodes at once, so any choice among them can be scheduled. There are
usually more of them than there are pods: the planner chooses, and `narrowed` holds it to the count.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, TypeVar

from rlplacement.api.plan import Plan
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import Level, domains_of
from rlplacement.topology.pods import Amounts, room_for, short_of, take

# Small pods on many nodes would make millions of candidates.
_MAX_SPARE = 50_000

_Refusal = TypeVar("_Refusal")


@dataclass(frozen=True)
class PodKind:
    """Groups whose pods can stand in for each other."""

    shapes: tuple[PodShape, ...]

    @property
    def name(self) -> str:
        return "+".join(shape.group for shape in self.shapes)

    @property
    def count(self) -> int:
        return sum(shape.count for shape in self.shapes)


@dataclass(frozen=True)
class Candidates:
    inventory: Inventory
    kinds: tuple[PodKind, ...]
    # By host name, a position in `kinds`.
    kind_of: Mapping[str, int]
    # Whether every way to put the pods on the nodes is among them. If not, a refusal proves nothing.
    complete: bool

    def overdrawn(self, used: Iterable[str]) -> list[tuple[PodKind, int]]:
        """The kinds that have fewer pods than these hosts need, each with the number needed."""
        needs = Counter(self.kind_of[name] for name in used)
        return [(kind, needs[index]) for index, kind in enumerate(self.kinds) if needs[index] > kind.count]

    def lacking(self) -> list[tuple[PodKind, int]]:
        """The kinds with more pods than candidates, each with the number of its candidates."""
        offered = Counter(self.kind_of.values())
        return [
            (kind, offered[index]) for index, kind in enumerate(self.kinds) if offered[index] < kind.count
        ]

    def narrowed(self, used: Collection[str]) -> "Candidates":
        """Leaves each overdrawn kind as many hosts as it has pods, from among those in use."""
        left = {self.kinds.index(kind): kind.count for kind, _ in self.overdrawn(used)}
        hosts = []
        for host in self.inventory.hosts:
            kind = self.kind_of[host.name]
            if kind not in left:
                hosts.append(host)
            elif left[kind] and host.name in used:
                left[kind] -= 1
                hosts.append(host)
        kind_of = {host.name: self.kind_of[host.name] for host in hosts}
        inventory = replace(self.inventory, hosts=tuple(hosts))
        return Candidates(inventory, self.kinds, kind_of, self.complete and not left)

    def plan_within_counts(
        self, plan: Callable[[Inventory], Plan | _Refusal]
    ) -> tuple[Plan | _Refusal, "Candidates", list[str]]:
        """Plans until no kind is overdrawn. Also gives the candidates left, and why they were narrowed."""
        candidates = self
        shortages = []
        while isinstance(result := plan(candidates.inventory), Plan):
            used = {host.name for host in result.hosts} & candidates.kind_of.keys()
            if not (overdrawn := candidates.overdrawn(used)):
                break
            for kind, need in overdrawn:
                shortages.append(f"the best plan takes {need} pods of {kind.name}, which has {kind.count}")
            candidates = candidates.narrowed(used)
        return result, candidates, shortages


def candidate_hosts(
    shapes: Iterable[PodShape],
    nodes: Iterable[Mapping[str, Any]],
    free: Mapping[str, Amounts],
    levels: Sequence[Level],
) -> Candidates:
    """`free` is from `free_on_nodes`. A host is named `<node>/<number>`."""
    kinds = _kinds(shapes)
    by_name = {node["metadata"]["name"]: node for node in nodes}
    labels = {name: node["metadata"].get("labels") or {} for name, node in by_name.items()}
    domains = {name: domains_of(labels[name], levels) for name in by_name}

    room: list[dict[str, int]] = [{} for _ in kinds]
    left_out: Counter[str] = Counter()
    for name in sorted(by_name, key=lambda name: ([domain or "" for domain in domains[name]], name)):
        causes = [_cause(kind.shapes[0], by_name[name], free[name]) for kind in kinds]
        for index, kind in enumerate(kinds):
            if causes[index] is None:
                room[index][name] = room_for(kind.shapes[0].requests, free[name], kind.count)
        if causes and all(causes):
            left_out[str(causes[0])] += 1

    shares = _share_nodes(kinds, room, free, domains)
    hosts, kind_of = [], {}
    numbers: Counter[str] = Counter()
    for index, share in enumerate(shares):
        shape = kinds[index].shapes[0]
        for name in [node for node in room[index] for _ in range(share[node])]:
            host = _host(f"{name}/{numbers[name]}", name, shape, free[name])
            numbers[name] += 1
            hosts.append(replace(host, domains=domains[name], labels=labels[name]))
            kind_of[host.name] = index
    inventory = Inventory(tuple(level.name for level in levels), tuple(hosts), dict(left_out))
    complete = all(dict(+share) == offer for share, offer in zip(shares, room, strict=True))
    return Candidates(inventory, kinds, kind_of, complete)


def _kinds(shapes: Iterable[PodShape]) -> tuple[PodKind, ...]:
    """The largest pods come first, since they are the hardest to find room for."""
    alike: list[list[PodShape]] = []
    for shape in sorted((shape for shape in shapes if shape.count > 0), key=_size):
        same = (each for each in alike if replace(each[0], group=shape.group, count=shape.count) == shape)
        if (found := next(same, None)) is None:
            alike.append([shape])
        else:
            found.append(shape)
    return tuple(PodKind(tuple(each)) for each in alike)


def _size(shape: PodShape) -> tuple[int, Decimal, str]:
    return -shape.ray.gpus, -shape.requests.get("cpu", Decimal(0)), shape.group


def _cause(shape: PodShape, node: Mapping[str, Any], free: Amounts) -> str | None:
    if cause := shape.rules.rejects(node):
        return cause
    resource = short_of(shape.requests, free)
    return f"short of {resource} for a pod of {shape.group}" if resource else None


def _share_nodes(
    kinds: Sequence[PodKind],
    room: Sequence[Mapping[str, int]],
    free: Mapping[str, Amounts],
    domains: Mapping[str, object],
) -> list[Counter[str]]:
    """For each kind, its candidates on each node. Where kinds compete, whole domains go to one."""
    rest = {name: dict(amounts) for name, amounts in free.items()}
    shares: list[Counter[str]] = [Counter() for _ in kinds]
    totals = [0] * len(kinds)

    def give(index: int, name: str, total: int) -> None:
        requests = kinds[index].shapes[0].requests
        wanted = min(room[index].get(name, 0) - shares[index][name], total - totals[index])
        if wanted > 0 and (pods := room_for(requests, rest[name], wanted)):
            take(rest[name], requests, pods)
            shares[index][name] += pods
            totals[index] += pods

    rivals = Counter(name for offer in room for name in offer)
    members: dict[object, list[str]] = defaultdict(list)
    for name in rivals:
        members[domains[name]].append(name)
    # First each kind gets its count: the one with the fewest nodes first, on the least wanted nodes.
    for index in sorted(
        range(len(kinds)), key=lambda each: (not kinds[each].shapes[0].ray.gpus, len(room[each]))
    ):
        for name in sorted(room[index], key=lambda name: (rivals[name], -len(members[domains[name]]))):
            give(index, name, kinds[index].count)
    for names in members.values():
        neediest = sorted(
            range(len(kinds)),
            key=lambda each: (not kinds[each].shapes[0].ray.gpus, totals[each] / kinds[each].count),
        )
        for index in neediest:
            for name in names:
                give(index, name, kinds[index].count + _MAX_SPARE)
    return shares


def _host(name: str, node: str, shape: PodShape, free: Amounts) -> Host:
    ray = shape.ray
    return Host(
        name=name,
        node=node,
        domains=(),
        gpus=ray.gpus,
        cpu=float(free.get("cpu", 0)) if ray.cpu is None else ray.cpu,
        memory=int(free.get("memory", 0)) if ray.memory is None else ray.memory,
        custom=ray.custom,
        head=shape.head,
    )
