"""What the cluster does to the job: which hosts are lost, which must be left, and when it can start again."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping

import ray

from rlplacement.api.progress import Cause
from rlplacement.api.spelling import some
from rlplacement.client import ray_state, waiting
from rlplacement.client.errors import NotReady
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import owned_by_operator
from rlplacement.client.tracker import DEFAULT_SAVE_SECONDS, Departures, PlacementTracker
from rlplacement.client.worker import Worker
from rlplacement.launcher.command import Command
from rlplacement.launcher.gcs import Gcs
from rlplacement.launcher.raylet_probes import SILENCE_SECONDS, Raylet, RayletProbes
from rlplacement.launcher.record import Incident

logger = logging.getLogger("rlplacement")

_LOCAL_REPAIR_SECONDS = 5
# Within this time, the operator has found a running host for a group that must move, if there is one.
_ROOM_SEARCH_SECONDS = 5


class Cluster:
    def __init__(self, placement: Placement, gcs: Gcs, probes: RayletProbes) -> None:
        # This is the plan that the command runs on.
        self.placement = placement
        # This is a loss that the framework gets over by itself, until the placement is Ready again.
        self.awaited_repair: Incident | None = None
        self._tracker, self._gcs, self._probes = PlacementTracker(placement), gcs, probes
        # The nodes that have been alive during this start of the command, and whose end is not yet judged.
        self._raylets: dict[str, Raylet] = {}
        self._repair_at = 0.0
        self._local_refusal: NotReady | None = None

    @property
    def node_ids(self) -> set[str]:
        return {worker.node_id for worker in self.placement.workers if worker.node_id}

    @property
    def host_names(self) -> dict[str, str]:
        return {node.node_id: node.host for node in (*self.placement.nodes, *self._tracker.placement.nodes)}

    def refresh(self) -> None:
        self._tracker.refresh()
        nodes = ray_state.live_nodes()
        self._probes.watch({key: (n["NodeManagerAddress"], n["NodeManagerPort"]) for key, n in nodes.items()})
        self._raylets |= self._probes.raylets

    def prepare_start(self, margin: float, answered_since: float) -> NotReady | None:
        """Takes the latest plan if the command can start on it, and otherwise says why it can't."""
        self.refresh()
        self.placement, self.awaited_repair = self._tracker.placement, None
        self._raylets = dict(self._probes.raylets)
        self._declare_dead(self._lost_nodes(), self._held_node_ids())
        if time.time() > answered_since + _ROOM_SEARCH_SECONDS:
            self._let_drained_nodes_go(margin)
        if problem := self._why_not_ready():
            return problem
        name, workers = self.placement.name, self.placement.workers
        if leaving := list(filter(self._departures(margin).include, workers)):
            return NotReady(name, "Moving", _must_leave(leaving))
        if silent := self.silent_since(answered_since, self.node_ids):
            return NotReady(name, "Repairing", f"{some(self._node_names(silent))} did not answer")
        return None

    def silent_since(self, since: float, node_ids: Iterable[str]) -> list[str]:
        """Those of the nodes that have answered no probe that was sent since then."""
        raylets = self._probes.raylets
        return [
            node_id
            for node_id in node_ids
            if node_id in raylets
            and not (raylets[node_id].answered_at >= since and raylets[node_id].is_answering)
        ]

    def loss(
        self, command: Command, self_healing: Mapping[str, bool], *, has_failed: bool
    ) -> Incident | None:
        """Returns what the command cannot run on after.

        `self_healing` has the components that it can lose, each with whether their groups may be rebuilt.
        """
        if lost := self._lost_nodes():
            actors = command.actors_on(lost)
            used = lost.keys() & (self.node_ids | {actor.node_id.hex() for actor in actors})
            self._declare_dead(lost, used | self._held_node_ids())
            if used:
                incident = self._describe_loss({node_id: lost[node_id] for node_id in used})
                workers = [worker for worker in self.placement.workers if worker.node_id in used]
                # Ray fills the id of no group with ones.
                outside = any(not actor.placement_group_id.strip(b"\xff") for actor in actors)
                if outside or not workers or any(each.component not in self_healing for each in workers):
                    return incident
                self._await_repair(incident, workers)
            for node_id in lost.keys() - self._probes.raylets.keys():
                del self._raylets[node_id]
        if removed := self._in_removed_groups(ask_ray=has_failed):
            is_edit = self._is_edited()
            description = f"the groups of {_components(removed)} were removed"
            incident = self.awaited_repair or Incident("Edited" if is_edit else "PodLost", description)
            if is_edit or not all(self_healing.get(worker.component) for worker in removed):
                return incident
            self._await_repair(incident, removed)
        if self.awaited_repair and not self._why_not_ready():
            self.placement, self.awaited_repair = self._tracker.placement, None
        return None

    def reason_to_stop(
        self, command: Command, self_healing: Collection[str], margin: float
    ) -> Incident | None:
        """Returns why the job should save and stop, if it should."""
        departures, latest = self._departures(margin), self._tracker.placement
        if departures.node_ids:
            with_actors = {actor.node_id.hex() for actor in command.actors_on(departures.node_ids)}
            if draining := self._node_names(departures.node_ids & (self.node_ids | with_actors)):
                return Incident("PodLost", f"Ray is shutting down on {some(draining)}", draining)
        if moving := list(filter(departures.include, self.placement.workers)):
            hosts = {worker.host for worker in moving}
            nodes = tuple(sorted({risk.node for risk in latest._snapshot.at_risk if risk.host in hosts}))
            cause: Cause = "Edited" if self._is_edited() and not nodes else "Evacuated"
            return Incident(cause, _must_leave(moving), nodes)
        if latest is self.placement:
            return None
        # A group whose hosts run on is broken if they no longer meet its constraints. It is soon rebuilt.
        vital = (worker for worker in self.placement.workers if worker.component not in self_healing)
        broken = self._tracker.in_broken_groups(vital)
        if broken and latest.spec.repair.replan and not self.awaited_repair:
            return Incident("PodLost", f"the groups of {_components(broken)} are broken")
        if latest.generation != self.placement.generation and latest.changes_since(self.placement).added:
            return Incident("Edited", f"generation {latest.generation} has more workers")
        return None

    def is_past_deadline(self) -> bool:
        return any(
            move.due and move.deadline <= time.time() for move in self._tracker.placement._snapshot.moves
        )

    def _departures(self, margin: float) -> Departures:
        """A pod's grace period may end before Ray's deadline, and only an evacuation's notice says when."""
        is_told = self._tracker.placement.spec.repair.evacuate
        return self._tracker.departures(margin if is_told else max(margin, DEFAULT_SAVE_SECONDS))

    def _await_repair(self, incident: Incident, workers: Iterable[Worker]) -> None:
        if not self.awaited_repair:
            logger.warning("%s; the framework restarts %s itself", incident.description, _components(workers))
            self.awaited_repair = incident

    def _lost_nodes(self) -> dict[str, Raylet]:
        live = self._probes.raylets
        return {key: raylet for key, raylet in self._raylets.items() if raylet.is_lost or key not in live}

    def _held_node_ids(self) -> set[str]:
        """The spares count, or a repair would go to one that is dead."""
        return self.node_ids | set(self._tracker.placement._snapshot.spare_node_ids)

    def _declare_dead(self, lost: dict[str, Raylet], ours: set[str]) -> None:
        """The operator repairs nothing until Ray gives up on a node. Others' nodes are left to Ray."""
        if not lost:
            return
        live, own = self._probes.raylets, ray.get_runtime_context().get_node_id()
        others = [raylet for node_id, raylet in live.items() if node_id != own]
        # If every other node is silent, the launcher's own may be the one that is cut off.
        is_cut_off = len(others) > 1 and not any(raylet.is_answering for raylet in others)
        for node_id in (lost.keys() & ours & live.keys()) - {own}:
            if lost[node_id].has_exited:
                self._gcs.declare_dead(node_id, "rlplacement run: its raylet refuses connections")
            elif not is_cut_off:
                self._gcs.declare_dead(node_id, f"rlplacement run: it was silent for {SILENCE_SECONDS} s")

    def _let_drained_nodes_go(self, margin: float) -> None:
        """Ray ends a node that is shutting down once it is idle, which our empty bundles keep it from being.

        KubeRay makes no new pod until the old one has gone. A group that is due to move needs none.
        """
        ending = self._departures(margin).node_ids & self.node_ids & self._probes.raylets.keys()
        if ending and not any(move.due for move in self.placement._snapshot.moves):
            for node_id in ending - self._gcs.nodes_with_actors() - {ray.get_runtime_context().get_node_id()}:
                self._gcs.declare_dead(
                    node_id, "rlplacement run: it was shutting down, and the job has left it"
                )

    def _describe_loss(self, lost: dict[str, Raylet]) -> Incident:
        names = self._node_names(lost)
        # A machine that refuses connections is up, and so is one whose raylet has just left Ray.
        if all(raylet.refusals or raylet.is_answering for raylet in lost.values()):
            return Incident("PodLost", f"Ray has exited on {some(names)}", names)
        return Incident("NodeLost", f"{some(names)} stopped answering", names)

    def _in_removed_groups(self, *, ask_ray: bool) -> list[Worker]:
        """Ray is slow to list many groups, and the operator clears Ready before it removes any."""
        published = self._tracker.published
        if published == self.placement._snapshot.published and not ask_ray:
            return []
        # The job itself may release a placement that no operator owns, as it finishes.
        if not owned_by_operator(self.placement._snapshot.published) and not (published and published.ready):
            return []
        group_ids = {worker.group_id for worker in self.placement.workers if worker.group_id}
        kept = group_ids & set(self._tracker.placement._snapshot.group_ids)
        if ask_ray or not (published and published.ready):
            kept = {key for key, group in ray_state.group_states(kept).items() if group.state != "REMOVED"}
        return [
            worker for worker in self.placement.workers if worker.group_id and worker.group_id not in kept
        ]

    def _is_edited(self) -> bool:
        published = self._tracker.published
        return not published or published.observed_generation != self.placement.generation

    def _why_not_ready(self) -> NotReady | None:
        published = self._tracker.published
        if not isinstance(found := waiting.check(self.placement.name, published), NotReady):
            return None
        is_local = published and published.ready and not owned_by_operator(published)
        if is_local and time.monotonic() >= self._repair_at:
            from rlplacement.client import plain_ray

            # No operator looks after a placement that a driver has reserved.
            latest = self._tracker.placement
            try:
                plain_ray.reserve(latest.name, latest.spec, latest.plan.levels)
            except NotReady as refusal:
                self._local_refusal = refusal
            else:
                self._local_refusal = None
            self._repair_at = time.monotonic() + _LOCAL_REPAIR_SECONDS
        return self._local_refusal or found

    def _node_names(self, node_ids: Iterable[str]) -> tuple[str, ...]:
        """Kubernetes' name is known for the nodes of the plan. Others go by their host or their address."""
        in_plan, hosts = {host.name: host.node for host in self.placement.plan.hosts}, self.host_names
        names = (hosts.get(node_id) or self._raylets[node_id].host for node_id in node_ids)
        return tuple(sorted({in_plan.get(name, name) for name in names}))


def _must_leave(workers: Collection[Worker]) -> str:
    return f"{_components(workers)} must leave {some(sorted({str(worker.host) for worker in workers}))}"


def _components(workers: Iterable[Worker]) -> str:
    return some(sorted({worker.component for worker in workers}))
