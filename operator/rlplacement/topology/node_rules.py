"""Whether kube-scheduler would let a pod onto a node that has enough free resources for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlplacement.topology.nodes import unusable_because

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


@dataclass(frozen=True)
class NodeRules:
    selector: Mapping[str, str] = field(default_factory=dict)
    # One of these terms of the required node affinity must match. It is None if there is no such affinity.
    terms: tuple[Mapping[str, Any], ...] | None = None
    tolerations: tuple[Mapping[str, Any], ...] = ()
    node_name: str | None = None

    def rejects(self, node: Mapping[str, Any]) -> str | None:
        """Why the pod may not go on this node, in words that can follow a count of nodes."""
        if cause := unusable_because(node):
            return cause
        name = node["metadata"]["name"]
        labels = node["metadata"].get("labels") or {}
        if self.node_name and self.node_name != name:
            return "not the pod's nodeName"
        if any(labels.get(key) != value for key, value in self.selector.items()):
            return "not matching the pod's nodeSelector"
        if self.terms is not None and not any(_term_matches(term, name, labels) for term in self.terms):
            return "not matching the pod's node affinity"
        for taint in (node.get("spec") or {}).get("taints") or ():
            blocks = taint.get("effect") in ("NoSchedule", "NoExecute")
            if blocks and not any(_tolerates(toleration, taint) for toleration in self.tolerations):
                return f"tainted {taint.get('key')}"
        return None


def node_rules(pod_spec: Mapping[str, Any]) -> NodeRules:
    affinity = (pod_spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return NodeRules(
        selector=dict(pod_spec.get("nodeSelector") or {}),
        terms=None if required is None else tuple(required.get("nodeSelectorTerms") or ()),
        tolerations=tuple(pod_spec.get("tolerations") or ()),
        node_name=pod_spec.get("nodeName") or None,
    )


def unjudged_rules(pod_spec: Mapping[str, Any]) -> tuple[str, ...]:
    """The pod's hard scheduling rules that neither `NodeRules` nor its requests account for."""
    affinity = pod_spec.get("affinity") or {}
    spreads = pod_spec.get("topologySpreadConstraints") or ()
    found = {
        f"required {kind}": (affinity.get(kind) or {}).get("requiredDuringSchedulingIgnoredDuringExecution")
        for kind in ("podAffinity", "podAntiAffinity")
    } | {
        "topologySpreadConstraints": any(
            each.get("whenUnsatisfiable") == "DoNotSchedule" for each in spreads
        ),
    }
    return tuple(rule for rule, present in found.items() if present)


def _term_matches(term: Mapping[str, Any], name: str, labels: Mapping[str, str]) -> bool:
    tests = [(each, labels) for each in term.get("matchExpressions") or ()]
    tests += [(each, {"metadata.name": name}) for each in term.get("matchFields") or ()]
    # An empty term matches no node.
    return bool(tests) and all(_passes(test, subject.get(test.get("key"))) for test, subject in tests)


def _passes(test: Mapping[str, Any], value: str | None) -> bool:
    operator, values = str(test.get("operator")), list(test.get("values") or ())
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    return len(values) == 1 and _compares(value, operator, values[0])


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
