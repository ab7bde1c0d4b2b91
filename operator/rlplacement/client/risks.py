"""The operator's warnings: which hosts may go soon, and which groups it is about to move."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rlplacement.api.published import Published
from rlplacement.client.worker import Worker


@dataclass(frozen=True)
class Risk:
    """A host whose Kubernetes node may go soon."""

    host: str
    # The name of the Kubernetes node.
    node: str
    cause: str
    workers: tuple[Worker, ...]


@dataclass(frozen=True)
class Move:
    """The notice that an evacuation will move a group, as soon as the group has no live actors."""

    workers: tuple[Worker, ...]
    # The group is moved at this time, in seconds since the epoch, even if its actors still run.
    deadline: float
    # Whether all is prepared, so that the driver gains nothing by working on.
    due: bool


def list_risks(published: Published, workers: Iterable[Worker]) -> tuple[Risk, ...]:
    on_host = defaultdict(list)
    for worker in workers:
        on_host[worker.host].append(worker)
    return tuple(
        Risk(each.host, each.node, each.cause, tuple(on_host[each.host])) for each in published.at_risk
    )


def list_moves(published: Published, workers: Iterable[Worker]) -> tuple[Move, ...]:
    in_group = defaultdict(list)
    for worker in workers:
        in_group[worker.group_id].append(worker)
    return tuple(
        Move(tuple(in_group[published.groups[key]]), move.deadline, move.due)
        for key, move in published.moves.items()
        if key in published.groups
    )
