"""The hosts that a plan may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rlplacement.topology.levels import Domains


@dataclass(frozen=True, slots=True)
class Host:
    """One Ray node, with the resources that are free to this placement."""

    name: str
    # The Kubernetes node, which several hosts may share.
    node: str
    domains: Domains
    gpus: int
    cpu: float
    memory: int
    custom: Mapping[str, float] = field(default_factory=dict)
    # What a component's nodeSelector is matched against.
    labels: Mapping[str, str] = field(default_factory=dict)
    head: bool = False


@dataclass(frozen=True)
class Inventory:
    # Wide to narrow, without `host`.
    levels: tuple[str, ...]
    hosts: tuple[Host, ...]
    # Hosts that never got here, counted by cause, such as {"not Ready": 2}. Refusals repeat them.
    left_out: Mapping[str, int] = field(default_factory=dict)
