"""A plan as compact text, for the object that stores it and for the value published in Ray.

Each field is stored as a column. Numbers are delta-encoded and repeated values are stored once, so that
almost everything but the hosts' names compresses away. Stored plans outlive an upgrade, so a change of
meaning needs a new `FORMAT`; readers ignore keys that they don't know.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, chain, islice
from operator import sub
from typing import Any, get_args

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.api.plan import (
    Bundle,
    Group,
    Plan,
    PlannedComponent,
    PlannedHost,
    PlannedWorker,
    split_into_groups,
)
from rlplacement.api.rows import NONE, Column, Rows
from rlplacement.api.spec import Resources, Role

FORMAT = 1

_Columns = dict[str, Any]


def encode_plan(plan: Plan) -> str:
    return pack(
        {
            "format": FORMAT,
            "levels": plan.levels,
            "hosts": _encode_hosts(plan.hosts),
            "groups": _encode_groups(plan),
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
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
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
    rows = zip(data["name"], data["node"], _look_up(paths, data["domains"]).cells(), strict=True)
    return tuple(PlannedHost(name, name if node is None else node, path) for name, node, path in rows)


def _encode_groups(plan: Plan) -> _Columns:
    hosts, *contents = plan.bundles.columns
    return {
        "key": [group.key for group in plan.groups],
        "size": [len(group.bundles) for group in plan.groups],
        "host": _differences(hosts.numbers),
        "content": _tabulate(zip(*(each.cells() for each in contents), strict=True)),
    }


def _decode_groups(data: _Columns, hosts: int) -> tuple[Group, ...]:
    contents = [
        (tuple(gpus), cpu, memory, tuple((name, amount) for name, amount in custom))
        for gpus, cpu, memory, custom in data["content"]["values"]
    ]
    positions = _look_up(contents, data["content"]).numbers
    fields = (Column(positions, [each[at] for each in contents]) for at in range(len(Bundle._fields) - 1))
    bundles = Rows(Bundle, [Column(_positions(data["host"], hosts)), *fields])
    return split_into_groups(bundles, data["key"], data["size"])


def _encode_component(component: PlannedComponent) -> _Columns:
    replicas, ranks, hosts, gpus, groups, bundle_indices, peers = component.rows.columns
    return {
        "name": component.name,
        "role": component.role,
        "pool": component.pool,
        "gpuRange": component.gpu_range,
        "resources": component.resources.model_dump(mode="json", exclude_defaults=True),
        "peerComponent": component.peer_component,
        "replica": _differences(replicas.numbers),
        "rank": _differences(ranks.numbers),
        "host": _differences(hosts.numbers),
        "gpus": _tabulate(gpus.cells()),
        "group": _differences(groups.numbers),
        "bundleIndex": _differences(bundle_indices.numbers),
        "peerCount": list(map(len, peers.cells())),
        "peers": _differences(list(chain.from_iterable(peers.cells()))),
    }


def _decode_component(data: _Columns, hosts: int, groups: Sequence[Group]) -> PlannedComponent:
    if data["role"] not in get_args(Role):
        raise ValueError("a component has an unknown role")
    largest_group = max((len(group.bundles) for group in groups), default=0)
    columns = [
        Column(array("q", accumulate(data["replica"]))),
        Column(array("q", accumulate(data["rank"]))),
        Column(_positions(data["host"], hosts, NONE)),
        _look_up([tuple(gpus) for gpus in data["gpus"]["values"]], data["gpus"]),
        Column(_positions(data["group"], len(groups), NONE)),
        Column(_positions(data["bundleIndex"], largest_group, NONE)),
        Column.of(_split(list(accumulate(data["peers"])), data["peerCount"])),
    ]
    return PlannedComponent(
        name=data["name"],
        role=data["role"],
        pool=data["pool"],
        gpu_range=data["gpuRange"],
        resources=Resources.model_validate(data["resources"]),
        peer_component=data["peerComponent"],
        workers=Rows(PlannedWorker, columns),
    )


def _differences(numbers: Sequence[int]) -> list[int]:
    return list(map(sub, numbers, chain([0], numbers)))


def _positions(differences: Iterable[int], length: int, lowest: int = 0) -> "array[int]":
    positions = list(accumulate(differences))
    if positions and not lowest <= min(positions) <= max(positions) < length:
        raise ValueError("a position is out of range")
    return array("q", positions)


def _tabulate(values: Iterable[Hashable]) -> _Columns:
    column = Column.of(values)
    return {"values": column.values, "positions": _differences(column.numbers)}


def _look_up(values: Sequence[Any], table: _Columns) -> Column:
    return Column(_positions(table["positions"], len(values)), values)


def _split(items: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, ...]]:
    if sum(sizes) != len(items):
        raise ValueError("a column has the wrong length")
    rest = iter(items)
    return [tuple(islice(rest, size)) if size else () for size in sizes]
