"""Repairs as many broken replicas as it can, in the order of their importance.

A broken group that is not repaired stays in the plan as it is, so that Ray can still heal it. The planner
keeps it there because it is given stand-ins for the group's lost hosts, with room for nothing else.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from rlplacement.api.plan import Plan
from rlplacement.api.selector import Selector
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.held import held_on
from rlplacement.planner.inputs.pools import final_targets
from rlplacement.planner.inputs.replica_counts import at_wanted_size, tied_replicas
from rlplacement.planner.outcome import Previous, Refusal, Replica, groups_of_replicas
from rlplacement.planner.replicas.numbering import SHARE_OF_BUDGET, plan_replicas, replicas_in
from rlplacement.planner.replicas.room import ReplicaStates, RoomCount
from rlplacement.topology.fabrics import in_domains_of
from rlplacement.topology.inventory import Host, Inventory, build_host

# One call tries no more sets of replicas than this. If it mends any, the next call goes on from there.
_MAX_SETS_TRIED = 16


def mend(
    spec: PlacementSpec, inventory: Inventory, previous: Previous, *, take_from_broken: bool = True
) -> Plan | None:
    """Returns a better plan than the previous one, if there is any. Broken surplus replicas are given up.

    Groups that are still broken in it have hosts that are not in the inventory. With `take_from_broken`, a
    broken replica may be given up for one that is at least as important.
    """
    if spec.strategy == "RayDefault":
        return None
    mender = _Mender(spec, in_domains_of(previous.plan, inventory), previous, take_from_broken)
    for _, own in groupby(mender.states.to_mend, lambda each: each[0]):
        mender.mend_most(list(own))
    if mender.best is None and mender.states.broken_surplus:
        outcome = mender.attempt((), ())
        return outcome if isinstance(outcome, Plan) else None
    return mender.best


class _Mender:
    def __init__(
        self, spec: PlacementSpec, inventory: Inventory, previous: Previous, take_from_broken: bool
    ) -> None:
        self._spec, self._inventory, self._previous = spec, inventory, previous
        self._budget = Budget.for_job(at_wanted_size(spec), len(inventory.hosts))
        self.states = ReplicaStates(spec, inventory, previous)
        self._count = RoomCount(spec, inventory, previous.plan)
        self.best: Plan | None = None
        # The replicas of the best plan so far, and those among them that are still broken.
        self._broken = {each for each in self.states.to_mend if self.states.hosts_of(each)}
        self._replicas = {*self.states.healthy, *self._broken}
        self._sets_left = _MAX_SETS_TRIED
        tied = tied_replicas(spec)
        self._may_give_room = [
            each for each in self.states.to_mend if take_from_broken and each[0] not in tied
        ]
        self._trainers = {each.name for each in spec.components if each.effective_role == "Train"}
        self._groups = groups_of_replicas(previous.plan)

    def mend_most(self, replicas: Sequence[Replica]) -> None:
        """Mends all of these replicas of one component, or else as many of each half of them as it can."""
        if not self._sets_left:
            return
        self._sets_left -= 1
        is_trainer = replicas[0][0] in self._trainers
        others = self._broken.difference(replicas)
        # The least important replicas come first, and among those the most damaged.
        candidates = [
            each
            for each in reversed(self._may_give_room)
            if each in others and (is_trainer or each[0] not in self._trainers)
        ]
        candidates += [each for each in self.states.surplus_to_give_up if each in self._replicas]
        outcome = self.states.give_up_fewest(
            candidates, partial(self.attempt, replicas), partial(self._may_fit, replicas)
        )
        if isinstance(outcome, Plan):
            self.best, self._replicas = outcome, replicas_in(self._spec, outcome)
            self._broken = others & self._replicas
        elif len(replicas) > 1:
            self.mend_most(replicas[: len(replicas) // 2])
            self.mend_most(replicas[len(replicas) // 2 :])

    def _may_fit(self, mended: Collection[Replica], given_up: Collection[Replica]) -> bool:
        return self._count.may_fit(self._replicas.union(mended).difference(given_up), self._keys_of(mended))

    def attempt(self, mended: Collection[Replica], given_up: Collection[Replica]) -> Plan | Refusal:
        replicas = self._replicas.union(mended).difference(given_up)
        unmended = self._broken.difference(mended, given_up)
        # A group that holds parts of two replicas is rebuilt if either is mended.
        left_alone = self._keys_of(unmended) - self._keys_of(replicas - unmended)
        hosts = (*self._inventory.hosts, *self._stand_ins(left_alone))
        return plan_replicas(
            self._spec,
            replicas,
            replace(self._inventory, hosts=hosts),
            replace(self._previous, broken=self._previous.broken - left_alone),
            self._budget.part(SHARE_OF_BUDGET),
        )

    def _keys_of(self, replicas: Iterable[Replica]) -> set[str]:
        """The keys of these replicas' broken groups."""
        groups = self._previous.plan.groups
        return {
            groups[at].key for each in replicas for at in self._groups.get(each, ())
        } & self._previous.broken

    def _stand_ins(self, keys: Collection[str]) -> list[Host]:
        """Replaces the hosts that these groups have lost. Their `perHostOf` replicas get room too."""
        if not keys:
            return []
        plan, live = self._previous.plan, {host.name for host in self._inventory.hosts}
        lost = {position for position, host in enumerate(plan.hosts) if host.name not in live}
        groups = {position for position, group in enumerate(plan.groups) if group.key in keys}
        on_lost_hosts = [
            (each.name, w.host, w.group or 0)
            for each in plan.components
            for w in each.workers
            if w.host in lost
        ]
        staying = {(name, host) for name, host, group in on_lost_hosts if group in groups}
        targets = final_targets(self._spec)
        groups |= {group for name, host, group in on_lost_hosts if (targets.get(name), host) in staying}
        room = held_on({plan.hosts[position].name for position in lost}, plan, groups)
        labels: dict[int | None, dict[str, str]] = defaultdict(dict)
        selectors = {each.name: each.node_selector for each in self._spec.components}
        for name, host, group in on_lost_hosts:
            if group in groups and (selector := selectors.get(name)):
                labels[host] |= _labels_matching(selector)
        return [
            build_host(host.name, host.node, host.domains, room[host.name], labels[position])
            for position, host in enumerate(plan.hosts)
            if host.name in room
        ]


def _labels_matching(selector: Selector) -> dict[str, str]:
    present = [each for each in selector.match_expressions if each.operator in ("In", "Exists")]
    present.sort(key=lambda each: each.operator == "In")
    return {each.key: next(iter(each.values), "") for each in present} | selector.match_labels
