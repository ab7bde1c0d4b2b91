"""Runs one cluster's searches for nodes, and stores what they find. It changes no pod.

A search runs beside the passes and in a subprocess, so a slow one holds up neither the cluster's healing nor
another cluster. If another has taken the chosen room meanwhile, the search is made again.
"""

import contextlib
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rlplacement.controller.apply.pods import ClusterPods
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import RLPlan
from rlplacement.controller.observed import SteeringReport
from rlplacement.controller.racks import Racks
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.controller.targets import placements_on
from rlplacement.controller.turns import Turns
from rlplacement.controller.usage import Usage
from rlplacement.controller.writer import write_slots
from rlplacement.planner.refusal.wording import held_by
from rlplacement.runtime.kube import KubeError
from rlplacement.steering.decision import Decision
from rlplacement.steering.demand import awaits_assigned_pods, version_of
from rlplacement.steering.observed import Observed, pods_of
from rlplacement.steering.pod_shapes import PodDetails, shapes_of
from rlplacement.steering.relocation import relocate
from rlplacement.steering.reports import ClusterEvent, WaitingPods, WaitReason
from rlplacement.steering.searches import UNASSIGNED, NeededSearches, Search, lost_its_room, run_search
from rlplacement.steering.sizing.report import NOT_JUDGED_YET, SizingReport
from rlplacement.steering.slots import SlotTable
from rlplacement.topology.device_catalog import DeviceCatalog
from rlplacement.topology.devices import DeviceCounter, needs_catalog
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import label_value
from rlplacement.topology.objects import Pod, RayCluster

# No event tells us that somebody's pod has left a node, so a search is made again after one of these pauses:
# if pods wait at their gates, if the job only wants more room, and if a complete assignment is not reserved.
_GATED_SECONDS, _WANTING_SECONDS, _UNRESERVED_SECONDS = 4, 10, 30
# Searching again takes at most this share of the time.
_SEARCHING_SHARE = 0.1


@dataclass
class _LastSearch:
    inputs: frozenset[Hashable]
    decision: Decision
    repeat_at: float


class Assigner:
    def __init__(self, clients: Clients, usage: Usage, racks: Racks, turns: Turns) -> None:
        self._clients, self._cache = clients, clients.cache
        self._usage, self._racks, self._turns = usage, racks, turns
        # By the search's kind and placement.
        self._last: dict[tuple[str, str], _LastSearch] = {}
        # By pod UID. A pod's spec is read only until it has a node, as it cannot change after that.
        self._shapes: dict[str, PodShape] = {}
        self._lost_room = False
        # These have yet to be posted.
        self._events: list[ClusterEvent] = []

    def _has_news(self, search: Search) -> bool:
        """Whether the search has inputs that the last of its kind had not."""
        return search[:2] not in self._last or not search.inputs <= self._last[search[:2]].inputs

    def needs_actors(self, needed: NeededSearches, *, is_planning: bool) -> bool:
        """Only pods on which nothing runs are counted on, or moved."""
        new_plans = (each for each in needed.searches if each.kind == "plan" and self._has_news(each))
        return any(each.kind == "relocate" for each in needed.searches) or (
            not is_planning and any(new_plans)
        )

    def due(self, needed: NeededSearches, *, knows_ray: bool) -> list[Search]:
        """A first plan waits until Ray has shown which of the running pods are in use."""
        observed = needed.observed
        for (kind, name), last in list(self._last.items()):
            if name and name not in observed.placements:
                del self._last[kind, name]
            elif kind == "plan" and awaits_assigned_pods(observed, name):
                last.repeat_at = observed.now + _UNRESERVED_SECONDS

        def is_due(search: Search) -> bool:
            if self._has_news(search):
                return knows_ray or search.kind != "plan"
            return observed.now >= self._last[search[:2]].repeat_at

        return list(filter(is_due, needed.searches))

    def refusals(self, needed: NeededSearches) -> Iterator[WaitingPods]:
        """Why the last searches found no nodes for the pods that still have none."""
        for search in (each for each in needed.searches if each[:2] in self._last):
            uids = {pod.uid for batch in search.batches for _, pod in batch.members}
            for reason, message, pods in self._last[search[:2]].decision.waiting:
                if left := tuple(pod for pod in pods if pod.uid in uids):
                    yield WaitingPods(reason, message, left)

    def unevictable(self, needed: NeededSearches) -> frozenset[str]:
        lasts = (self._last[each[:2]] for each in needed.searches if each[:2] in self._last)
        return frozenset().union(*(each.decision.unevictable for each in lasts))

    def take_events(self) -> list[ClusterEvent]:
        events, self._events = self._events, []
        return events

    def report(self, needed: NeededSearches, placement: str) -> SteeringReport:
        observed, state = needed.observed, needed.observed.placements[placement]
        own = {each.kind: each for each in needed.searches if each.placement == placement}
        report = SteeringReport(state.generation, assignment=observed.table.assignments.get(placement))
        if "plan" in own:
            last = self._last.get(("plan", placement))
            is_judged = last is not None and (state.uid, state.generation) in last.inputs
            sizing = last.decision.sizing if last and is_judged else NOT_JUDGED_YET
            report = report._replace(sizing=sizing, is_planning=self._has_news(own["plan"]))
        # Drivers must not be invited back into pods that are on their way out.
        slots = [
            slot.id for slot in observed.table.slots.values() if slot.leaving and slot.pod in observed.pods
        ]
        if "relocate" in own:
            if (last := self._last.get(("relocate", placement))) is None:
                return report._replace(replaceable_slots=None)
            slots += [slot for nodes in last.decision.relocations for slot in nodes]
        return report._replace(replaceable_slots=frozenset(map(label_value, slots)))

    async def run(
        self, search: Search, cluster: RayCluster, observed: Observed, stored: RLPlan | None
    ) -> None:
        """`stored` has the slot table that was observed."""
        # Given the same free nodes, clusters would all choose the best ones. Healing rarely has to compete.
        in_turn = search.kind == "plan" or self._lost_room
        try:
            async with self._turns.take(cluster.namespace) if in_turn else contextlib.nullcontext():
                began = time.time()
                decision = await self._search(search, cluster, observed, stored)
        except WorkOutdated:
            return
        except OverLimit as error:
            problem = f"planning was stopped, as {error}; will try again"
            decision = _failure(search, observed, "DoesNotFit", problem)
        except Exception as error:
            if not (isinstance(error, KubeError) and error.status == 409):
                problem = f"steering failed and will try again: {error}"
                self._remember(search, observed, _failure(search, observed, "WaitingForPods", problem), 0)
            raise
        self._remember(search, observed, decision, time.time() - began)

    def _remember(self, search: Search, observed: Observed, decision: Decision, took: float) -> None:
        last, has_changed = self._last.get(search[:2]), decision.table != observed.table
        repeated = last.decision.events if last and not has_changed else ()
        self._events += [each for each in decision.events if each not in repeated]
        pause = max(_GATED_SECONDS if decision.waiting else _WANTING_SECONDS, took / _SEARCHING_SHARE)
        inputs = search.inputs - ({UNASSIGNED} if search.placement in decision.table.assignments else set())
        is_over = has_changed and search.kind != "plan"
        has_new_room = decision.relocations and not (last and last.decision.relocations)
        if has_new_room and (plan := self._last.get(("plan", search.placement))):
            # A job stands still while its pod is replaced, so sizing must first try that room for a new pod.
            plan.inputs -= {version_of(observed, search.placement)}
        self._last[search[:2]] = _LastSearch(
            inputs, replace(decision, table=SlotTable()), 0 if is_over else time.time() + pause
        )

    async def _search(
        self, search: Search, cluster: RayCluster, observed: Observed, stored: RLPlan | None
    ) -> Decision:
        subprocesses, pods = self._clients.subprocesses, ClusterPods(self._clients, cluster)
        generations = {(each.uid, each.generation) for each in observed.placements.values()}

        def is_outdated() -> bool:
            cache = self._cache
            is_same = cache.clusters.get(cluster.namespace, cluster.name) == cluster and generations == {
                (each.uid, each.generation) for each in placements_on(cluster, cache)
            }
            return not is_same or cache.slots_of(cluster) is not stored

        if is_outdated():
            raise WorkOutdated
        details = await self._details(cluster, observed, pods)
        await self._usage.refresh()
        used_on = partial(self._usage.on_nodes, devices=details.devices, except_cluster=cluster.uid)
        for nodes in await self._nodes_to_search(search, cluster, observed, details):
            used, few = list(used_on(nodes)), {name: observed.nodes[name] for name in nodes}
            counted = replace(observed, nodes=few).with_devices(details.devices, cluster.namespace)
            work = partial(run_search, search, counted, details, used)
            if search.kind == "fill":
                decision = await subprocesses.in_thread(cluster.namespace, work)
            else:
                decision = await subprocesses.plan(cluster.namespace, work, is_outdated)
            if (found := decision.table.assignments.get(search.placement)) and found.is_complete:
                break
        if search.kind == "relocate":
            uids = {observed.table.slots[each].pod for nodes in decision.relocations for each in nodes}
            refusals = await pods.evict(filter(None, map(observed.pods.get, uids)), dry_run=True)
            decision = relocate(observed, search.placement, decision, refusals)
        if decision.sizing and decision.sizing.refused:
            decision = decision.noting(held_by(self._usage.gpus_held_by_others(cluster)))
        if decision.table == observed.table:
            return decision
        chosen = decision.table.nodes_chosen_since(observed.table)
        then, now = [use for use in used if use[0] in chosen], list(used_on(chosen))
        self._lost_room = now != then and lost_its_room(counted, decision.table, then, now)
        if self._lost_room or is_outdated():
            raise WorkOutdated
        # The clock for binding starts now, however long the search took.
        table = decision.table.with_chosen_at(observed.now, time.time())
        # An `await` between the recount above and this would let two clusters take one node.
        with self._usage.storing(cluster, table):
            await write_slots(self._clients, cluster, table, stored)
        self._usage.expire()
        self._racks.note_change(chosen)
        return decision

    async def _nodes_to_search(
        self, search: Search, cluster: RayCluster, observed: Observed, details: PodDetails
    ) -> list[Collection[str]]:
        """Each set of nodes is searched only if the one before has left the placement short of pods."""
        everywhere = observed.nodes.keys()
        if search.kind == "fill" and not details.labels:
            # With no affinity to other pods, no other node matters.
            return [everywhere & {each.slot.node for each in search.batches[0].members}]
        if search.kind == "plan" and (
            rack := await self._racks.tightest(cluster.namespace, observed, search.placement)
        ):
            return [everywhere & rack, everywhere]
        return [everywhere]

    async def _details(self, cluster: RayCluster, observed: Observed, pods: ClusterPods) -> PodDetails:
        in_thread = partial(self._clients.subprocesses.in_thread, cluster.namespace)
        gpu_resources = self._clients.settings.gpu_resources
        shapes = {uid: self._shapes[uid] for uid in self._shapes.keys() & observed.pods.keys()}
        unknown = [pod for uid, pod in observed.pods.items() if uid not in shapes or pod.gated]
        templates = [group.shape for group in observed.groups.values() if group.sized_by]
        bodies = await pods.bodies(unbound_only=all(pod.gated for pod in unknown)) if unknown else {}
        self._shapes = shapes = await in_thread(shapes_of, bodies, shapes, gpu_resources)
        labels, neighbours = {}, {}
        if any(shape.affinity for shape in (*shapes.values(), *templates)):
            labels = {uid: body["metadata"]["labels"] for uid, body in (await pods.bodies()).items()}
            neighbours = await pods.neighbours()
        if any(pod.uid not in shapes and not pod.terminating for pod in unknown):
            # A pod has just gone. Its event will bring us back.
            raise WorkOutdated
        own: Sequence[Pod | PodShape] = [*observed.pods.values(), *templates]
        catalog = DeviceCatalog()
        if needs_catalog(own, observed.nodes.values(), gpu_resources):
            catalog = await self._usage.device_catalog()
        devices = await in_thread(DeviceCounter, catalog, cluster.namespace, own)
        return PodDetails(shapes, devices, labels, neighbours)


def _failure(search: Search, observed: Observed, reason: WaitReason, message: str) -> Decision:
    gated = pods_of(each for batch in search.batches for each in batch.members if each.pod.gated)
    sizing = SizingReport("CannotSize", message)
    return Decision(observed.table, (WaitingPods(reason, message, gated),), sizing=sizing)
