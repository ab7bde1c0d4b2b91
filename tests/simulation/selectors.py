"""Kubernetes' label, field and node selectors."""

import re

_SET_TEST = re.compile(r"(\S+) (in|notin) \((.*)\)")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(]*\))")


def matches(body, label_selector="", field_selector=""):
    labels = body["metadata"].get("labels") or {}
    label_tests = _COMMA_OUTSIDE_BRACKETS.split(label_selector) if label_selector else ()
    field_tests = field_selector.split(",") if field_selector else ()
    return all(_label_passes(labels, test.strip()) for test in label_tests) and all(
        _comparison_passes(test, lambda path: _field(body, path)) for test in field_tests
    )


def node_matches_term(node, term):
    """`term` is one of a node affinity's `nodeSelectorTerms`. An empty one matches no node."""
    labels, fields = node["metadata"].get("labels") or {}, {"metadata.name": node["metadata"]["name"]}
    tests = [(labels, each) for each in term.get("matchExpressions") or ()]
    tests += [(fields, each) for each in term.get("matchFields") or ()]
    return bool(tests) and all(_expression_passes(values, expression) for values, expression in tests)


def _expression_passes(values, expression):
    value, listed = values.get(expression["key"]), expression.get("values") or ()
    results = {
        "In": value in listed,
        "NotIn": value not in listed,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }
    return results[expression["operator"]]


def _label_passes(labels, test):
    if found := _SET_TEST.fullmatch(test):
        return (labels.get(found[1]) in found[3].replace(" ", "").split(",")) == (found[2] == "in")
    if "=" in test:
        return _comparison_passes(test, labels.get)
    return (test.lstrip("!") in labels) != test.startswith("!")


def _comparison_passes(test, read):
    key, operator, value = re.split("(!=|==|=)", test, maxsplit=1)
    return (read(key) == value) != (operator == "!=")


def _field(body, path):
    for key in path.split("."):
        body = (body or {}).get(key)
    return body or ""
