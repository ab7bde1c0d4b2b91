"""What Ray says about its nodes and groups. Any user of the cluster can shape it, so it is validated."""

from dataclasses import field
from typing import Any

from pydantic import BaseModel, FiniteFloat
from pydantic.dataclasses import dataclass

# Only the head has this resource.
HEAD_RESOURCE = "node:__internal_head__"

Amounts = dict[str, FiniteFloat]


# There are thousands of each of these three, and a dataclass is far quicker to pickle than a model.
@dataclass(frozen=True, kw_only=True)
class RayNode:
    id: str
    address: str
    hostname: str = ""
    labels: dict[str, str]
    total: Amounts
    # Only a survey knows this.
    available: Amounts = field(default_factory=dict)

    @property
    def head(self) -> bool:
        return HEAD_RESOURCE in self.total


@dataclass(frozen=True, kw_only=True)
class RayGroup:
    id: str
    name: str
    # PENDING, PREPARED, CREATED or RESCHEDULING.
    state: str
    # The UID of the placement that made the group, if one did.
    owner: str | None = None
    bundles: tuple[Amounts, ...] = ()
    # The id of each bundle's node, which is empty while the bundle is not placed.
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RayActor:
    """An actor that is alive, or on its way to that."""

    id: str
    # This is empty until Ray has chosen a node.
    node: str
    # What it holds outside any group.
    resources: Amounts
    # The id of the group that it runs in, if any.
    group: str = ""


class Survey(BaseModel, frozen=True):
    """The state of a Ray cluster as a Ray job reads it. Unlike Ray's HTTP API, it shows what is free."""

    nodes: tuple[RayNode, ...]
    groups: tuple[RayGroup, ...]
    # What is published under the placement's name, by whichever placement.
    published: dict[str, Any] | None
    # The sequence number of the placement's last order, or None if the placement is deleted.
    sequence: int | None
