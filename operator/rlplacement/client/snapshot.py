"""A published placement, decoded: its nodes and its workers."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.fields import RAY_PRECISION
from rlplacement.api.plan import Plan, PlannedComponent, PlannedWorker
from rlplacement.api.plan_codec import decode_plan
from rlplacement.api.published import LOCAL_UID_PREFIX, Published, decode_nodes
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import rank_nodes
from rlplacement.client.ray_state import GroupState
from rlplacement.client.risks import Move, Risk, list_moves, list_risks
from rlplacement.client.worker import ProbeBatch, Worker, bundles_with_gpus

# Ray counts a GPU in this many steps.
_STEPS = int(1 / RAY_PRECISION)


def owned_by_operator(published: Published | None) -> bool:
    return bool(
        published and published.reason != "Released" and not published.uid.startswith(LOCAL_UID_PREFIX)
    )


class Snapshot:
    """Builds each component on first use, as an actor that connects often wants just one."""

    def __init__(self, published: Published) -> None:
        self.published = published
        try:
            self.plan = decode_plan(published.plan or "")
            self.nodes = rank_nodes(decode_nodes(published.nodes or ""), self.plan.levels)
        except UnreadableFormat as error:
            raise PlacementError(f"placement {published.name!r}: {error}") from None
        self.planned = {component.name: component for component in self.plan.components}
        self.group_ids = [published.groups.get(group.key, "") for group in self.plan.groups]
        by_name = {node.host: node for node in self.nodes}
        self._node_of_host = [by_name.get(host.name) for host in self.plan.hosts]
        self.spare_node_ids = [by_name[host].node_id for host in published.spares if host in by_name]
        self._components: dict[str, Component] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Snapshot, (self.published,)

    def mismatch(self, groups: Mapping[str, GroupState], live_node_ids: Collection[str]) -> str | None:
        """The first way in which Ray differs from what is published, if there is one."""
        for host, node in zip(self.plan.hosts, self._node_of_host, strict=True):
            if node is None or node.node_id not in live_node_ids:
                return f"the host {host.name} is lost"
        node_ids = [node and node.node_id for node in self._node_of_host]
        for group, group_id in zip(self.plan.groups, self.group_ids, strict=True):
            state, where = groups.get(group_id) or GroupState("REMOVED", ())
            if state != "CREATED":
                return f"the group {group.key} is {state} in Ray"
            if where != tuple(node_ids[bundle.host] for bundle in group.bundles):
                return f"the group {group.key} is not on its planned hosts"
        return None

    def component(self, name: str) -> Component:
        if name not in self._components:
            planned = self.planned[name]
            self._components[name] = Component(name, planned.role, planned.pool, self._workers(planned))
        return self._components[name]

    @cached_property
    def workers(self) -> tuple[Worker, ...]:
        return tuple(worker for name in self.planned for worker in self.component(name))

    @cached_property
    def at_risk(self) -> tuple[Risk, ...]:
        return list_risks(self.published, self.workers) if self.published.at_risk else ()

    @cached_property
    def moves(self) -> tuple[Move, ...]:
        return list_moves(self.published, self.workers) if self.published.moves else ()

    @cached_property
    def _shares(self) -> "_GpuShares":
        return _GpuShares(self.plan)

    def _workers(self, component: PlannedComponent) -> tuple[Worker, ...]:
        peers = self.component(component.peer_component).workers if component.peer_component else ()
        on_host: Counter[tuple[int, int | None]] = Counter()
        batch = ProbeBatch()
        workers = []
        for planned in component.workers:
            workers.append(
                Worker(
                    component=component.name,
                    replica=planned.replica,
                    rank=planned.rank,
                    local_rank=0 if planned.host is None else on_host[planned.replica, planned.host],
                    node=None if planned.host is None else self._node_of_host[planned.host],
                    group_id=None if planned.group is None else self.group_ids[planned.group],
                    bundle_index=planned.bundle_index,
                    resources=component.resources,
                    peers=tuple(peers[position] for position in planned.peers),
                    num_gpus=self._shares.num_gpus(planned, component.resources.gpu),
                    gpu_bundles=self._shares.bundles(planned),
                    _batch=batch,
                )
            )
            on_host[planned.replica, planned.host] += 1
        batch.extend(bundles_with_gpus(workers))
        return tuple(workers)


class _GpuShares:
    """How much of a GPU to ask Ray for. Footprints that add up to more than 1 are scaled down to fit."""

    def __init__(self, plan: Plan) -> None:
        self._load: Counter[tuple[int | None, int]] = Counter()
        for component in plan.components:
            steps = _steps_on_each_gpu(component.resources.gpu)
            for worker in component.workers:
                for gpu in worker.gpus:
                    self._load[worker.host, gpu] += steps
        self._bundle_of = {
            (bundle.host, gpu): index
            for group in plan.groups
            for index, bundle in enumerate(group.bundles)
            for gpu in bundle.gpus
        }

    def bundles(self, worker: PlannedWorker) -> tuple[int, ...]:
        """The bundles of the worker's group that hold its GPUs, in the order of the GPUs."""
        if worker.group is None or worker.host is None:
            return ()
        return tuple(dict.fromkeys(self._bundle_of[worker.host, gpu] for gpu in worker.gpus))

    def num_gpus(self, worker: PlannedWorker, footprint: float) -> float:
        bundles = self.bundles(worker)
        if not bundles or (footprint > 1 and len(bundles) == 1):
            return footprint
        load = max(self._load[worker.host, worker.gpus[0]], _STEPS)
        return max(1, _steps_on_each_gpu(footprint) * _STEPS // load) / _STEPS


def _steps_on_each_gpu(footprint: float) -> int:
    return round(min(footprint, 1) * _STEPS)
