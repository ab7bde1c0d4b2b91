"""A Kubernetes label selector on nodes."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, model_validator

from rlplacement.api.fields import Model

LabelValue = Annotated[str, Field(max_length=63)]


class Requirement(Model):
    """One test of a node's labels."""

    key: Annotated[str, Field(min_length=1, max_length=317)]
    """The label to test."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How to test it."""
    values: Annotated[tuple[LabelValue, ...], Field(max_length=4096)] = ()
    """The values for In and NotIn."""

    @model_validator(mode="after")
    def _values_suit_operator(self) -> "Requirement":
        if (self.operator in ("In", "NotIn")) != bool(self.values):
            raise ValueError("In and NotIn need values; Exists and DoesNotExist take none")
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Model):
    """A label selector on Kubernetes nodes. All of its parts must match."""

    match_labels: Annotated[dict[str, LabelValue], Field(max_length=64)] = {}
    """Labels that a node must have, with these values."""
    match_expressions: Annotated[tuple[Requirement, ...], Field(max_length=64)] = ()
    """Tests that a node's labels must pass."""

    @property
    def required_keys(self) -> set[str]:
        """The labels without which no node matches."""
        return {*self.match_labels, *(each.key for each in self.match_expressions if not each.matches({}))}

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) == value for key, value in self.match_labels.items()) and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )
