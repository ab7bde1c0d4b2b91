"""Turns required pod affinity and anti-affinity into node rules, requests and sets that share a domain.

A term can select two kinds of pod. Those that stay where they are, such as the head, only rule nodes in or
out. Among the pods that we place, an affinity keeps them in one domain, and an anti-affinity by hostname
is a resource of which each node has one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import Level, domains_of
from rlplacement.topology.node_rules import AffinityTerm, LabelRule, LabelTest, passes
from rlplacement.topology.pods import ANTI_AFFINITY

HOSTNAME_KEY = "kubernetes.io/hostname"

# Pods that are selected by an anti-affinity, without having it themselves, may share a node.
_SHARE_OF_NODE = Decimal("0.0001")

Labels = Mapping[str, str]


class LabelledPod(NamedTuple):
    labels: Labels
    shape: PodShape


class FixedPod(NamedTuple):
    """A bound pod of the same namespace that we do not place."""

    labels: Labels
    node: str


class ResolvedAffinity(NamedTuple):
    # By pod id. Equal shapes are one object, because free room is cached by a shape's identity.
    shapes: dict[str, PodShape]
    # Each is a level's position, and the ids of the pods that must share a domain there.
    together: list[tuple[int, frozenset[str]]]


def resolve_affinity(
    pods: Mapping[str, LabelledPod],
    fixed: Sequence[FixedPod],
    nodes: Iterable[Mapping[str, Any]],
    levels: Sequence[Level],
) -> ResolvedAffinity:
    """A term that is beyond this is added to the `unjudged_rules` of the pods that have it."""
    holders: dict[AffinityTerm, set[str]] = defaultdict(set)
    for pod_id, pod in pods.items():
        for term in _terms_as_scheduled(pod):
            holders[term].add(pod_id)
    shapes = {pod_id: pod.shape for pod_id, pod in pods.items()}
    node_labels = {node["metadata"]["name"]: node["metadata"].get("labels") or {} for node in nodes}
    together = []
    for term, holding in holders.items():
        selected = {pod_id for pod_id, pod in pods.items() if _selects(term, pod.labels)}
        on_nodes = (node_labels.get(pod.node, {}) for pod in fixed if _selects(term, pod.labels))
        taken = tuple(
            sorted({labels[term.topology_key] for labels in on_nodes if term.topology_key in labels})
        )
        if term.anti:
            judged = not selected or (term.topology_key == HOSTNAME_KEY and holding <= selected)
            rule = LabelRule(
                LabelTest(term.topology_key, "NotIn", taken), "ruled out by the pod's anti-affinity"
            )
            resource = ANTI_AFFINITY + _describe(term.selector)
            for pod_id in selected if judged else ():
                amount = Decimal(1) if pod_id in holding else _SHARE_OF_NODE
                shapes[pod_id] = replace(
                    shapes[pod_id], requests={**shapes[pod_id].requests, resource: amount}
                )
        elif taken or not selected:
            judged = True
            rule = LabelRule(
                LabelTest(term.topology_key, "In", taken), "with no pod that the pod's affinity selects"
            )
        else:
            depth = _depth_of(term.topology_key, node_labels.values(), levels)
            judged = depth is not None and holding <= selected
            rule = LabelRule(LabelTest(term.topology_key, "Exists"), f"without the label {term.topology_key}")
            together += [(depth, frozenset(holding))] if judged and depth is not None else []
        for pod_id in holding:
            shapes[pod_id] = (
                _with_rule(shapes[pod_id], rule) if judged else _with_unjudged(shapes[pod_id], term)
            )
    return ResolvedAffinity(_without_terms(shapes), together)


def _without_terms(shapes: Mapping[str, PodShape]) -> dict[str, PodShape]:
    distinct: dict[str, PodShape] = {}
    bare = {
        key: replace(shape, affinity=())
        for key, shape in {id(each): each for each in shapes.values()}.items()
    }
    shared = {key: distinct.setdefault(repr(shape), shape) for key, shape in bare.items()}
    return {pod_id: shared[id(shape)] for pod_id, shape in shapes.items()}


def _selects(term: AffinityTerm, labels: Labels) -> bool:
    return all(passes(test, labels) for test in term.selector)


def _terms_as_scheduled(pod: LabelledPod) -> list[AffinityTerm]:
    """Merges `matchLabelKeys` into the selectors, as the API server does when it creates the pod."""
    terms = []
    for term in pod.shape.affinity:
        own = (LabelTest(key, op, (pod.labels[key],)) for key, op in term.own_label_keys if key in pod.labels)
        terms.append(AffinityTerm(term.anti, term.topology_key, term.selector.union(own)))
    # The scheduler counts a pod towards an affinity only if all of the affinity terms select it.
    by_all = frozenset(test for term in terms if not term.anti for test in term.selector)
    return [term if term.anti else term._replace(selector=by_all) for term in terms]


def _depth_of(key: str, nodes: Iterable[Labels], levels: Sequence[Level]) -> int | None:
    """The position of the key's level, provided that the nodes of each domain there agree on the label."""
    if key == HOSTNAME_KEY:
        return len(levels)
    depth = next((depth for depth, level in enumerate(levels) if key in level.node_labels), None)
    if depth is None:
        return None
    pairs = {(domains_of(labels, levels)[depth], labels[key]) for labels in nodes if key in labels}
    return depth if len(pairs) == len({domain for domain, _ in pairs}) else None


def _with_rule(shape: PodShape, rule: LabelRule) -> PodShape:
    if rule.test.operator == "NotIn" and not rule.test.values:
        return shape
    return replace(shape, rules=replace(shape.rules, label_rules=shape.rules.label_rules | {rule}))


def _with_unjudged(shape: PodShape, term: AffinityTerm) -> PodShape:
    rule = f"required {'podAntiAffinity' if term.anti else 'podAffinity'} by {term.topology_key}"
    return replace(shape, unjudged_rules=(*shape.unjudged_rules, rule))


def _describe(selector: Iterable[LabelTest]) -> str:
    return (
        ", ".join(" ".join([test.key, test.operator, *test.values]) for test in sorted(selector)) or "any pod"
    )
