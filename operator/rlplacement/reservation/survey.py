"""What Ray says about its nodes and groups. Any user of the cluster can shape it, so it is validated."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat

# Only the head has it.
HEAD_RESOURCE = "node:__internal_head__"

Amounts = dict[str, FiniteFloat]


class _Reply(BaseModel):
    model_config = ConfigDict(frozen=True)


class RayNode(_Reply):
    id: str
    address: str
    hostname: str = ""
    labels: dict[str, str]
    total: Amounts
    # Only a survey knows this.
    available: Amounts = {}

    @property
    def head(self) -> bool:
        return HEAD_RESOURCE in self.total


class RayGroup(_Reply):
    id: str
    name: str
    # PENDING, PREPARED, CREATED or RESCHEDULING.
    state: str
    bundles: tuple[Amounts, ...] = ()
    # The node of each bundle; empty where it has none.
    nodes: tuple[str, ...] = ()


class RayActor(_Reply):
    """A live actor that holds resources outside any group."""

    id: str
    node: str
    resources: Amounts


class Survey(_Reply):
    """The result of a survey order."""

    nodes: tuple[RayNode, ...]
    groups: tuple[RayGroup, ...]
    # What is published under the placement's name, by whichever placement.
    published: dict[str, Any] | None
    # That of the placement's last order; None once it is deleted.
    sequence: int | None


class Applied(_Reply):
    """The result of an apply order.

    overtaken: a later order has run, or the placement is deleted. taken: another placement has the name.
    rolledBack: groups stayed pending. moved: a group is not where the order expects, so nothing is Ready.
    """

    outcome: Literal["done", "overtaken", "taken", "rolledBack", "moved"]
    sequence: int | None = None
    pending: tuple[str, ...] = ()
