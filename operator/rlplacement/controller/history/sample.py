"""What Kubernetes and Ray show of one placement at one time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rlplacement.api.progress import Cause
from rlplacement.api.record import Reservation, by_group, groups_on
from rlplacement.controller.ray_view import RayView
from rlplacement.reservation.script import SPARE_PREFIX, is_placeholder
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import Pod

# A job that is "Stopped" has finished, is suspended or has lost its RayCluster for good.
Phase = Literal["Running", "Retrying", "Stopped", "Failed"]


class HeldGroup(NamedTuple):
    key: str
    gpus: float
    hosts: tuple[LiveHost, ...]
    is_spare: bool


@dataclass(frozen=True)
class Holdings:
    """The placement's part of one view of Ray."""

    # By id, the groups whose bundles are all on hosts that run.
    groups: Mapping[str, HeldGroup]
    # By Ray node id, the cluster's hosts that run.
    hosts: Mapping[str, LiveHost]
    # The keys of the plan's groups, and whether Ray holds them all on hosts that are not going away.
    planned_keys: frozenset[str]
    is_whole: bool
    # If Ray is looking for room for a group: the plan's nodes that have no host, and their groups' GPUs.
    missing_nodes: tuple[str, ...]
    missing_gpus: int


@dataclass(frozen=True)
class Sample:
    time: float
    phase: Phase
    # The generation and the GPUs of the plan in force, or 0.
    generation: int = 0
    gpus: int = 0
    # The cause of the move of each group that is due to move, by its key.
    moves: Mapping[str, Cause] = field(default_factory=dict)
    avoided_nodes: frozenset[str] = frozenset()
    # The node of the head's pod, and whether Kubernetes says that the head does not run.
    head_node: str | None = None
    is_head_down: bool = False
    # These two look up a name in the cache. A node is down once Kubernetes has given up on it.
    is_node_down: Callable[[str], bool] = lambda _: False
    pod_named: Callable[[str], Pod | None] = lambda _: None
    # These three are known only while Ray answers. The first is as in `History`.
    head: str = ""
    polled_at: float = 0
    holdings: Holdings | None = None


def holdings_in(view: RayView, uid: str, reservation: Reservation | None) -> Holdings:
    # The name of a host with no pod is whatever Ray says, so it must not be stored.
    hosts = {host.ray.id: host for host in view.hosts.all if host.pod_name and not host.pod_is_gone}
    owned = [each for each in view.groups if each.owner == uid and not is_placeholder(each.name)]
    groups = {
        each.id: HeldGroup(
            key := each.name.split("/")[2],
            sum([bundle.get("GPU", 0) for bundle in each.bundles]),
            tuple(map(hosts.__getitem__, nodes)),
            key.startswith(SPARE_PREFIX),
        )
        for each in owned
        if each.state == "CREATED" and (nodes := dict.fromkeys(each.nodes)).keys() <= hosts.keys()
    }
    if reservation is None:
        return Holdings(groups, hosts, frozenset(), False, (), 0)
    plan = reservation.plan
    keys = frozenset(each.key for each in plan.groups)
    sound = {each.key for each in groups.values() if all(host.is_up for host in each.hosts)}
    names = {host.name for host in hosts.values()}
    missing = set[int]()
    if any(each.state == "RESCHEDULING" for each in owned):
        missing = {at for at, host in enumerate(plan.hosts) if host.name not in names}
    gpus = by_group(plan, map(len, plan.bundles.column("gpus").cells())) if missing else {}
    return Holdings(
        groups,
        hosts,
        planned_keys=keys,
        is_whole=keys <= sound,
        missing_nodes=tuple(dict.fromkeys(plan.hosts[at].node[:253] for at in sorted(missing))),
        missing_gpus=sum(sum(gpus[key]) for key in groups_on(plan, missing)),
    )
