"""Makes a node autoscaler add the nodes that a cluster's pods lack.

Autoscalers act only on pods that the scheduler has refused, and never on gated ones. So the pods that find no
node are let through their gates, with no slot, and kept off the nodes that exist. Such a pod only asks for a
node and holds it. Steering goes on planning with it as if it were gated. Once it has been given a slot it is
deleted, and KubeRay's replacement goes to the slot's node.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rlplacement.api.spelling import counted, some
from rlplacement.steering.demand import lacks_pods, version_of
from rlplacement.steering.observed import Observed
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.slots import NodeRequest, SlotTable
from rlplacement.topology.levels import domains_of
from rlplacement.topology.objects import Pod
from rlplacement.topology.pod_affinity import HOSTNAME_KEY
from rlplacement.topology.pods import amounts_of, short_of

_KARPENTER_LABEL = "karpenter.sh/nodepool"

# A lack of room that is over in a moment must buy no node.
_WAIT_SECONDS = 5
# Nodes are given back this long after the last one came: if all have come, and if others are still missing.
# The first leaves time for their topology labels.
_ALL_CAME_SECONDS, _SOME_CAME_SECONDS = 120, 900
_MAX_ROUNDS = 3
_ASK_AGAIN_HOURS = 6


def may_have_autoscaler(observed: Observed) -> bool:
    """The Cluster Autoscaler and Karpenter both know their nodes by the provider's id."""
    return any(node["spec"].get("providerID") for node in observed.nodes.values())


def update_request(
    observed: Observed, searched: Iterable[Pod], refused: Iterable[Pod], sized: Mapping[str, int]
) -> NodeRequest | None:
    """The request after a search, in which the `refused` pods got no node. See `NodeRequest.sized`."""
    stored = observed.table.node_request
    old = stored or NodeRequest(_cause(observed), observed.now)
    if old.given_up_because:
        return old
    pods = (set(old.pods) - {pod.uid for pod in searched}) | {pod.uid for pod in refused}
    counts = {group: count for group, count in {**old.sized, **sized}.items() if count > 0}
    new = old._replace(pods=tuple(sorted(pods)), sized=counts)
    if new.is_open and not old.is_open:
        return new._replace(since=observed.now, rounds=old.rounds + 1, came=0)
    return new if stored else None


def review_request(observed: Observed, table: SlotTable) -> tuple[SlotTable, list[ClusterEvent]]:
    """Withdraws what is no longer needed, and gives up once the nodes that came have not helped."""
    if (request := table.node_request) is None:
        return table, []
    now, cause = observed.now, _cause(observed)
    wanting = {name for name, each in observed.placements.items() if not each.has_ended}
    unsent = {pod.uid for pod in observed.unsent_pods if pod.steered_for in wanting or not pod.steered_for}
    pods = tuple(uid for uid in request.pods if uid in unsent)
    lacking = {name for name in wanting if lacks_pods(observed, name)}
    sized = {
        n: count
        for n, count in request.sized.items()
        if (g := observed.groups.get(n)) and g.sized_by in lacking
    }
    request = request._replace(pods=pods, sized=sized)
    if request.cause != cause or now > request.since + _ASK_AGAIN_HOURS * 3600:
        fresh = request._replace(cause=cause, since=now, rounds=1)
        return replace(table, node_request=fresh if request.is_open else None), []
    if request.nodes_at_risk and observed.nodes.keys().isdisjoint(request.nodes_at_risk):
        request = request._replace(given_up_because="", nodes_at_risk=())
    nodes = {uid: observed.held_nodes[uid] for uid in pods if uid in observed.held_nodes}
    if len(nodes) != request.came:
        request = request._replace(came=len(nodes), came_at=now)
    if not (problem := request.is_open and _why_give_up(observed, request, set(nodes.values()))):
        return replace(table, node_request=request), []
    at_risk = sorted({node for uid, node in nodes.items() if _is_at_risk(observed, node, observed.pods[uid])})
    again = f"in {_ASK_AGAIN_HOURS} hours, or after an edit"
    if at_risk:
        problem = f"the pods took nodes that are at risk ({some(at_risk)}) in place of new ones"
        again = f"once the autoscaler has removed those, {again}"
    message = f"{problem}; their pods are deleted, and nodes will be asked for again {again}"
    request = NodeRequest(
        cause, now, rounds=request.rounds, given_up_because=problem, nodes_at_risk=tuple(at_risk)
    )
    return replace(table, node_request=request), [ClusterEvent("GaveNodesBack", message)]


def pods_to_let_through(observed: Observed) -> list[Pod]:
    request = observed.table.node_request
    is_due = request is not None and observed.now >= request.since + _WAIT_SECONDS
    pods = (observed.pods[uid] for uid in request.pods) if request and is_due else ()
    return [pod for pod in pods if not pod.asks_for_node and pod.group in observed.groups]


def hostnames_to_keep_off(observed: Observed, pod: Pod) -> list[str]:
    """Off the nodes that exist, a pod can neither take nor preempt what others use.

    Karpenter ignores a pod that names hosts. So only the nodes that could ever hold the pod are named, and
    a pool at zero has none. If Karpenter made any of them, the pod is as free as an unsteered one.
    """
    rules = observed.groups[pod.group].shape.rules
    labels = [
        node["metadata"]["labels"]
        for node in observed.nodes.values()
        if not rules.why_not_selected(node)
        and not short_of(pod.requests, amounts_of(node["status"].get("allocatable")))
    ]
    if any(_KARPENTER_LABEL in each for each in labels):
        return []
    return sorted(each[HOSTNAME_KEY] for each in labels if HOSTNAME_KEY in each)


def pods_done_asking(observed: Observed) -> list[Pod]:
    """Those whose request is over, and those that hold a node which a slot is waiting for.

    No plan ever used them, so they are deleted. A disruption budget would keep the job from starting.
    """
    table = observed.table
    if not (pods := [pod for pod in observed.pods.values() if pod.asks_for_node and not pod.terminating]):
        return []
    asking = set(table.node_request.pods if table.node_request else ())
    awaited = {slot.node for slot in observed.empty_slots if slot.id in table.assigned}
    awaited |= {slot.node for slot in table.slots.values() if (p := observed.occupant(slot)) and not p.node}
    return [pod for pod in pods if pod.uid not in asking or observed.held_nodes.get(pod.uid) in awaited]


def _cause(observed: Observed) -> str:
    """This changes with each edit, plan, loss and drain, any of which is a reason to ask anew."""
    parts = [f"{name}={group.replicas}" for name, group in observed.groups.items() if not group.sized_by]
    for name, state in observed.placements.items():
        at_risk = len(observed.pods_to_evacuate(name))
        parts.append(f"{version_of(observed, name)} {len(state.broken)} {at_risk}")
    return " ".join(parts)


def _is_at_risk(observed: Observed, node: str, pod: Pod) -> bool:
    """The scheduler knows nothing of most risks, and under Karpenter no pod can be kept off such a node."""
    state, group = observed.placements.get(pod.steered_for or ""), observed.groups.get(pod.group)
    if state and node in state.avoided_nodes:
        return True
    return bool(group and node in observed.nodes and group.shape.rules.rejects(observed.nodes[node]))


def _why_give_up(observed: Observed, request: NodeRequest, nodes: set[str]) -> str | None:
    waited, names = observed.now - request.came_at, some(sorted(nodes))
    if request.rounds > _MAX_ROUNDS:
        return f"the nodes that came {_MAX_ROUNDS} times were gone before the job could start on them"
    if 0 < request.came < len(request.pods) and waited > _SOME_CAME_SECONDS:
        return f"only {request.came} of {len(request.pods)} pods got new nodes ({names})"
    if not nodes or request.came < len(request.pods) or waited <= _ALL_CAME_SECONDS:
        return None
    known = (observed.nodes[name] for name in nodes & observed.nodes.keys())
    domains = {domains_of(node["metadata"]["labels"], observed.levels) for node in known}
    racks = {each for each in domains if each[-1]}
    level = observed.level_names[-1]
    where = f"in {counted(len(racks), level)}" if racks else f"with no {level} label"
    return f"the job does not fit on the nodes that came {where} ({names})"
