"""Whether a pod may go on a node that has room for it: kube-scheduler must let it, and no risk be known."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.topology.nodes import unusable_because
from rlplacement.topology.notices import notices_of, risk_of
from rlplacement.topology.risk import AVOIDED_BY_PLACEMENT, Signal, signals_of

# NVIDIA's driver puts this label on a node for as long as a pod of one ComputeDomain runs there.
COMPUTE_DOMAIN_LABEL = "resource.nvidia.com/computeDomain"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

# Kubernetes puts taints with this prefix on nodes, and adds tolerations for them to pods by itself.
BUILT_IN_TAINTS = "node.kubernetes.io/"

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class LabelTest(NamedTuple):
    """One of the `matchExpressions` of a selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelRule(NamedTuple):
    test: LabelTest
    # What to say of the nodes that fail the test.
    cause: str


class AffinityTerm(NamedTuple):
    """A required term of a pod's affinity or anti-affinity to pods of its own namespace."""

    anti: bool
    topology_key: str
    selector: frozenset[LabelTest]
    # Its `matchLabelKeys` and `mismatchLabelKeys`, each with the operator that it stands for.
    own_label_keys: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class NodeRules:
    selector: Mapping[str, str] = field(default_factory=dict)
    # One of these terms of the required node affinity must match. It is None if there is no such affinity.
    terms: tuple[Mapping[str, Any], ...] | None = None
    tolerations: tuple[Mapping[str, Any], ...] = ()
    node_name: str | None = None
    # These two follow from the pod's affinity to other pods, and from its claims.
    label_rules: frozenset[LabelRule] = frozenset()
    compute_domain: str | None = None
    # The nodes that the pod's placement is to stay off.
    avoided_nodes: frozenset[str] = frozenset()

    def rejects(self, node: Mapping[str, Any]) -> str | None:
        """Why the pod may not go on this node, in words that can follow a count of nodes."""
        if cause := unusable_because(node) or self._risk_on(node, signals_of(node)):
            return cause
        # A pod that is being evicted must not be replaced on the same node.
        if evicting := next((each for each in notices_of(node) if each.pod), None):
            return evicting.cause
        if cause := self.why_not_selected(node) or self._untolerated_taint(node):
            return cause
        labels = node["metadata"].get("labels") or {}
        # The scheduler does not know this rule. It would bind the pod, which then could never start.
        if self.compute_domain and labels.get(COMPUTE_DOMAIN_LABEL) not in (None, "", self.compute_domain):
            return "in another compute domain"
        return min((rule.cause for rule in self.label_rules if not passes(rule.test, labels)), default=None)

    def why_not_selected(self, node: Mapping[str, Any]) -> str | None:
        name, labels = node["metadata"]["name"], node["metadata"].get("labels") or {}
        if self.node_name and self.node_name != name:
            return "not the pod's nodeName"
        if not self.selector.items() <= labels.items():
            return "not matching the pod's nodeSelector"
        if self.terms is not None and not any(_term_matches(term, name, labels) for term in self.terms):
            return "not matching the pod's node affinity"
        return None

    def why_no_new_groups(self, node: Mapping[str, Any], pod_name: str | None) -> str | None:
        """Why a pod that is on this node already should be given no more work."""
        risk = risk_of(node, pod=pod_name, placement=None)
        return (
            unusable_because(node)
            or self._risk_on(node, (each for each in signals_of(node) if not each.like_plugin_restart))
            or (risk.cause if risk else self._untolerated_taint(node))
        )

    def is_threatened_by(self, signal: Signal) -> bool:
        """Only a toleration that somebody gave the pod for this very taint, and for good, makes it safe."""
        taint = signal.taint
        if taint is None or taint["key"].startswith(BUILT_IN_TAINTS):
            return True
        return not any(
            each.get("key") and each.get("tolerationSeconds") is None and _tolerates(each, taint)
            for each in self.tolerations
        )

    def _risk_on(self, node: Mapping[str, Any], signals: Iterable[Signal]) -> str | None:
        if node["metadata"]["name"] in self.avoided_nodes:
            return AVOIDED_BY_PLACEMENT
        return next((each.cause for each in signals if self.is_threatened_by(each)), None)

    def _untolerated_taint(self, node: Mapping[str, Any]) -> str | None:
        for taint in (node.get("spec") or {}).get("taints") or ():
            blocks = taint.get("effect") in ("NoSchedule", "NoExecute")
            if blocks and not any(_tolerates(toleration, taint) for toleration in self.tolerations):
                return f"tainted {taint.get('key')}"
        return None


# Where no pod is known, the taints that merely set a pool of nodes apart are taken as tolerated.
ANY_POD = NodeRules(tolerations=({"operator": "Exists"},))


def node_rules(pod_spec: Mapping[str, Any]) -> NodeRules:
    required = ((pod_spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED)
    return NodeRules(
        selector=dict(pod_spec.get("nodeSelector") or {}),
        terms=None if required is None else tuple(required.get("nodeSelectorTerms") or ()),
        tolerations=tuple(pod_spec.get("tolerations") or ()),
        node_name=pod_spec.get("nodeName") or None,
    )


def affinity_terms(pod_spec: Mapping[str, Any]) -> tuple[AffinityTerm, ...]:
    terms = []
    for kind, term in _required_pod_terms(pod_spec):
        if _names_namespaces(term):
            continue
        # A term without a selector selects no pod, and no pod has a label with an empty key.
        nothing: Mapping[str, Any] = {"matchExpressions": [{"key": "", "operator": "Exists"}]}
        selector = nothing if term.get("labelSelector") is None else term["labelSelector"]
        tests = [LabelTest(key, "In", (value,)) for key, value in (selector.get("matchLabels") or {}).items()]
        tests += _tests(selector.get("matchExpressions"))
        own = [(key, "In") for key in term.get("matchLabelKeys") or ()]
        own += [(key, "NotIn") for key in term.get("mismatchLabelKeys") or ()]
        anti = kind == "podAntiAffinity"
        terms.append(AffinityTerm(anti, term.get("topologyKey", ""), frozenset(tests), tuple(own)))
    return tuple(terms)


def unjudged_rules(pod_spec: Mapping[str, Any]) -> tuple[str, ...]:
    """The pod's hard scheduling rules that its `NodeRules`, requests and affinity terms do not cover."""
    terms, spreads = _required_pod_terms(pod_spec), pod_spec.get("topologySpreadConstraints") or ()
    found = [f"required {kind} that names namespaces" for kind, term in terms if _names_namespaces(term)]
    found += [
        "topologySpreadConstraints" for each in spreads if each.get("whenUnsatisfiable") == "DoNotSchedule"
    ]
    return tuple(dict.fromkeys(found))


def passes(test: LabelTest, labels: Mapping[str, str]) -> bool:
    value = labels.get(test.key)
    if test.operator in ("In", "NotIn"):
        return (value in test.values) == (test.operator == "In")
    if test.operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (test.operator == "Exists")
    return len(test.values) == 1 and _compares(value, test.operator, test.values[0])


def _required_pod_terms(pod_spec: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    affinity = pod_spec.get("affinity") or {}
    kinds = ("podAffinity", "podAntiAffinity")
    return [(kind, term) for kind in kinds for term in (affinity.get(kind) or {}).get(REQUIRED) or ()]


def _names_namespaces(term: Mapping[str, Any]) -> bool:
    return bool(term.get("namespaces")) or term.get("namespaceSelector") is not None


def _tests(expressions: Iterable[Mapping[str, Any]] | None) -> list[LabelTest]:
    return [
        LabelTest(each.get("key", ""), each.get("operator", ""), tuple(each.get("values") or ()))
        for each in expressions or ()
    ]


def _term_matches(term: Mapping[str, Any], name: str, labels: Mapping[str, str]) -> bool:
    results = [passes(test, labels) for test in _tests(term.get("matchExpressions"))]
    results += [passes(test, {"metadata.name": name}) for test in _tests(term.get("matchFields"))]
    # An empty term matches no node.
    return bool(results) and all(results)


def _tolerates(toleration: Mapping[str, Any], taint: Mapping[str, Any]) -> bool:
    if any(toleration.get(part) and toleration[part] != taint.get(part) for part in ("key", "effect")):
        return False
    operator = toleration.get("operator") or "Equal"
    if operator == "Equal":
        return (toleration.get("value") or "") == (taint.get("value") or "")
    return operator == "Exists" or _compares(taint.get("value"), operator, toleration.get("value"))


def _compares(left: object, operator: object, right: object) -> bool:
    if not (_INTEGER.fullmatch(str(left)) and _INTEGER.fullmatch(str(right))):
        return False
    difference = int(str(left)) - int(str(right))
    return (operator == "Gt" and difference > 0) or (operator == "Lt" and difference < 0)
