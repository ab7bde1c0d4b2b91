import pytest
from pydantic import ValidationError

from rlplacement.api.selector import Selector

NODES = {"a": {"gpu": "a"}, "b": {"gpu": "b"}, "empty": {"gpu": ""}, "none": {}}


def matching(**selector):
    return [name for name, labels in NODES.items() if Selector.model_validate(selector).matches(labels)]


@pytest.mark.parametrize(
    ("operator", "values", "names"),
    [
        ("In", ["a", ""], ["a", "empty"]),
        ("NotIn", ["a"], ["b", "empty", "none"]),
        ("Exists", [], ["a", "b", "empty"]),
        ("DoesNotExist", [], ["none"]),
    ],
)
def test_operators_mean_what_they_do_in_kubernetes(operator, values, names):
    assert matching(matchExpressions=[{"key": "gpu", "operator": operator, "values": values}]) == names


def test_all_parts_must_match():
    assert matching() == list(NODES)
    assert matching(matchLabels={"gpu": ""}) == ["empty"]
    assert matching(matchLabels={"gpu": "a"}, matchExpressions=[{"key": "other", "operator": "Exists"}]) == []


@pytest.mark.parametrize(("operator", "values"), [("In", []), ("NotIn", []), ("Exists", ["a"])])
def test_values_must_suit_the_operator(operator, values):
    with pytest.raises(ValidationError, match="need values"):
        matching(matchExpressions=[{"key": "gpu", "operator": operator, "values": values}])
