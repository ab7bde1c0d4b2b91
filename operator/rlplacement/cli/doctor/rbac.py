"""Works out from a cluster's roles and bindings which Secrets a service account may read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

KINDS = "clusterroles,clusterrolebindings,roles,rolebindings"
# As a namespace it stands for all namespaces, and as a Secret's name for all Secrets. Nothing has this name.
ALL = ""

# A list or a watch returns the contents of Secrets too.
_READING = {"apiGroups": {"", "*"}, "resources": {"secrets", "*"}, "verbs": {"get", "list", "watch", "*"}}


def readable_secrets(rbac: Sequence[Mapping[str, Any]], namespace: str, account: str) -> dict[str, set[str]]:
    """Returns the names of the Secrets that the account may read, by namespace."""
    subjects = {
        ("User", f"system:serviceaccount:{namespace}:{account}"),
        ("Group", f"system:serviceaccounts:{namespace}"),
        ("Group", "system:serviceaccounts"),
        ("Group", "system:authenticated"),
    }
    rules = {(each["kind"], _namespace(each), each["metadata"]["name"]): each.get("rules") for each in rbac}
    readable = defaultdict[str, set[str]](set)
    for binding in rbac:
        scope = _namespace(binding)
        if subjects.isdisjoint(_identity(subject, scope) for subject in binding.get("subjects") or ()):
            continue
        kind, name = binding["roleRef"]["kind"], binding["roleRef"]["name"]
        for rule in rules.get((kind, scope if kind == "Role" else ALL, name)) or ():
            if all(values.intersection(rule.get(field) or ()) for field, values in _READING.items()):
                readable[scope].update(rule.get("resourceNames") or [ALL])
    return dict(readable)


def _namespace(item: Mapping[str, Any]) -> str:
    return str(item["metadata"].get("namespace", ALL))


def _identity(subject: Mapping[str, str], binding_namespace: str) -> tuple[str, str]:
    if subject["kind"] != "ServiceAccount":
        return subject["kind"], subject["name"]
    return "User", f"system:serviceaccount:{subject.get('namespace') or binding_namespace}:{subject['name']}"
