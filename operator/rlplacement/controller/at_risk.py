"""Says which hosts of a plan are at risk: to drivers, and in the AtRisk condition. It is pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlplacement.api.published import HostAtRisk
from rlplacement.api.ranges import format_ranges
from rlplacement.api.record import Reservation
from rlplacement.api.spelling import natural_order, some
from rlplacement.topology.live_hosts import LiveHost

_MOST_NODES_LISTED = 24
_MOST_REPLICAS_LISTED = 6


class RiskReport(NamedTuple):
    # The fields of the AtRisk condition.
    status: str
    reason: str
    message: str = ""
    # This counts the nodes, and is None if that is not known.
    nodes: int | None = 0


def hosts_at_risk(reservation: Reservation | None, hosts: Sequence[LiveHost]) -> tuple[HostAtRisk, ...]:
    """The head always counts, since the whole job goes with it. A spare or an idle host does not."""
    found = {host.name: (host.node, host.risk.cause) for host in hosts if host.risk}
    if not found or reservation is None:
        return ()
    needed = {host.name for host in reservation.plan.hosts} | {host.name for host in hosts if host.ray.head}
    names = sorted(needed & found.keys(), key=natural_order)
    return tuple(HostAtRisk(host=name, node=found[name][0], cause=found[name][1]) for name in names)


def report_risk(reservation: Reservation | None, hosts: Sequence[LiveHost] | None) -> RiskReport:
    """`hosts` is None if Ray can't be asked."""
    if reservation is None:
        return RiskReport("False", "NothingReserved")
    if hosts is None:
        return RiskReport("Unknown", "RayUnreachable", nodes=None)
    if not (at_risk := hosts_at_risk(reservation, hosts)):
        return RiskReport("False", "NoNodeAtRisk")
    message = _describe(reservation, at_risk, {host.name for host in hosts if host.ray.head})
    return RiskReport("True", "NodesAtRisk", message, len({each.node for each in at_risk}))


def _describe(reservation: Reservation, at_risk: Sequence[HostAtRisk], heads: Iterable[str]) -> str:
    plan, subjects = reservation.plan, {each.host: f"{each.node} is {each.cause}" for each in at_risk}
    ranks: dict[str, dict[str, list[int]]] = {subject: defaultdict(list) for subject in subjects.values()}
    for component in plan.components:
        columns = (component.rows.column(field).cells() for field in ("replica", "rank", "host"))
        for replica, rank, host in zip(*columns, strict=True):
            if host is not None and (subject := subjects.get(plan.hosts[host].name)):
                ranks[subject][f"{component.name} replica {replica}"].append(rank)
    lines, with_head = [], {subjects.get(head) for head in heads}
    for subject, replicas in ranks.items():
        listed = ["the Ray head"] if subject in with_head else []
        listed += [f"{replica} ranks {format_ranges(found)}" for replica, found in replicas.items()]
        lines.append(f"{subject}: {some(listed, _MOST_REPLICAS_LISTED)}" if listed else subject)
    return some(lines, _MOST_NODES_LISTED, "; ")
