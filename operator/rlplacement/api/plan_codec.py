"""A plan as compact text, for the object that stores it and for the value published in Ray.

Each field is stored as a column. Numbers are delta-encoded and repeated values are stored once, so that
almost everything but the hosts' names compresses away. Stored plans outlive an upgrade, so a change of
meaning needs a new `FORMAT`; readers ignore keys that they don't know.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, chain, islice
from operator import sub
from typing import Any, TypeVar, get_args

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.spec import Resources, Role

FORMAT = 1

_NONE = -1
_T = TypeVar("_T")
_Columns = dict[str, Any]


def encode_plan(plan: Plan) -> str:
    return pack(
        {
            "format": FORMAT,
            "levels": plan.levels,
            "hosts": _encode_hosts(plan.hosts),
            "groups": _encode_groups(plan.groups),
            "components": [_encode_component(component) for component in plan.components],
            "optimal": plan.optimal,
            "fewestDomains": dict(plan.fewest_domains),
            "brokenPreferences": plan.broken_preferences,
        }
    )


def decode_plan(text: str) -> Plan:
    """Raises UnreadableFormat if the text is damaged or from a later version."""
    data = unpack(text)
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int:
        raise UnreadableFormat("the stored plan is damaged: it has no format version")
    if version != FORMAT:
        raise UnreadableFormat(
            f"the plan is stored in format {version}, and this version reads {FORMAT}; upgrade rlplacement"
        )
    try:
        levels = tuple(data["levels"])
        hosts = _decode_hosts(data["hosts"], len(levels))
        groups = _decode_groups(data["groups"], len(hosts))
        return Plan(
            levels=levels,
            hosts=hosts,
            groups=groups,
            components=tuple(_decode_component(each, len(hosts), groups) for each in data["components"]),
            optimal=data["optimal"],
            fewest_domains=dict(data["fewestDomains"]),
            broken_preferences=tuple(data["brokenPreferences"]),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableFormat(f"the stored plan is damaged: {type(error).__name__}: {error}") from None


def _encode_hosts(hosts: Sequence[PlannedHost]) -> _Columns:
    return {
        "name": [host.name for host in hosts],
        "node": [None if host.node == host.name else host.node for host in hosts],
        "domains": _tabulate(host.domains for host in hosts),
    }


def _decode_hosts(data: _Columns, depth: int) -> tuple[PlannedHost, ...]:
    paths = [tuple(path) for path in data["domains"]["values"]]
    if any(len(path) != depth for path in paths):
        raise ValueError("a host's domains do not match the levels")
    rows = zip(data["name"], data["node"], _look_up(paths, data["domains"]), strict=True)
    return tuple(PlannedHost(name, name if node is None else node, path) for name, node, path in rows)


def _encode_groups(groups: Sequence[Group]) -> _Columns:
    bundles = [bundle for group in groups for bundle in group.bundles]
    return {
        "key": [group.key for group in groups],
        "size": [len(group.bundles) for group in groups],
        "host": _differences([bundle.host for bundle in bundles]),
        "content": _tabulate(bundle[1:] for bundle in bundles),
    }


def _decode_groups(data: _Columns, hosts: int) -> tuple[Group, ...]:
    contents = [
        (tuple(gpus), cpu, memory, tuple((name, amount) for name, amount in custom))
        for gpus, cpu, memory, custom in data["content"]["values"]
    ]
    rows = zip(_positions(data["host"], hosts), _look_up(contents, data["content"]), strict=True)
    bundles = _split([Bundle(host, *content) for host, content in rows], data["size"])
    return tuple(map(Group._make, zip(data["key"], bundles, strict=True)))


def _encode_component(component: PlannedComponent) -> _Columns:
    workers = component.workers
    return {
        "name": component.name,
        "role": component.role,
        "pool": component.pool,
        "gpuRange": component.gpu_range,
        "resources": component.resources.model_dump(mode="json", exclude_defaults=True),
        "peerComponent": component.peer_component,
        "replica": _differences([worker.replica for worker in workers]),
        "rank": _differences([worker.rank for worker in workers]),
        "host": _optional_differences(worker.host for worker in workers),
        "gpus": _tabulate(worker.gpus for worker in workers),
        "group": _optional_differences(worker.group for worker in workers),
        "bundleIndex": _optional_differences(worker.bundle_index for worker in workers),
        "peerCount": [len(worker.peers) for worker in workers],
        "peers": _differences([peer for worker in workers for peer in worker.peers]),
    }


def _decode_component(data: _Columns, hosts: int, groups: Sequence[Group]) -> PlannedComponent:
    if data["role"] not in get_args(Role):
        raise ValueError("a component has an unknown role")
    rows = zip(
        accumulate(data["replica"]),
        accumulate(data["rank"]),
        _optional_positions(data["host"], hosts),
        _look_up([tuple(gpus) for gpus in data["gpus"]["values"]], data["gpus"]),
        _optional_positions(data["group"], len(groups)),
        _optional_positions(data["bundleIndex"], max((len(group.bundles) for group in groups), default=0)),
        _split(list(accumulate(data["peers"])), data["peerCount"]),
        strict=True,
    )
    return PlannedComponent(
        name=data["name"],
        role=data["role"],
        pool=data["pool"],
        gpu_range=data["gpuRange"],
        resources=Resources.model_validate(data["resources"]),
        peer_component=data["peerComponent"],
        workers=tuple(map(PlannedWorker._make, rows)),
    )


def _differences(numbers: Sequence[int]) -> list[int]:
    return list(map(sub, numbers, chain([0], numbers)))


def _optional_differences(numbers: Iterable[int | None]) -> list[int]:
    return _differences([_NONE if number is None else number for number in numbers])


def _positions(differences: Iterable[int], length: int, lowest: int = 0) -> list[int]:
    positions = list(accumulate(differences))
    if positions and not lowest <= min(positions) <= max(positions) < length:
        raise ValueError("a position is out of range")
    return positions


def _optional_positions(differences: Iterable[int], length: int) -> list[int | None]:
    return [None if each == _NONE else each for each in _positions(differences, length, lowest=_NONE)]


def _tabulate(values: Iterable[Hashable]) -> _Columns:
    seen: dict[Hashable, int] = {}
    positions = [seen.setdefault(value, len(seen)) for value in values]
    return {"values": list(seen), "positions": _differences(positions)}


def _look_up(values: Sequence[_T], table: _Columns) -> list[_T]:
    return [values[position] for position in _positions(table["positions"], len(values))]


def _split(items: Sequence[_T], sizes: Sequence[int]) -> list[tuple[_T, ...]]:
    if sum(sizes) != len(items):
        raise ValueError("a column has the wrong length")
    rest = iter(items)
    return [tuple(islice(rest, size)) if size else () for size in sizes]
