"""Topology-aware placement of reinforcement learning jobs on Ray.

The driver's API loads on first use: the operator and the command line run where there is no `ray`.
"""

import importlib
from typing import TYPE_CHECKING

from rlplacement.version import __version__

if TYPE_CHECKING:
    from rlplacement.api.errors import InvalidSpec
    from rlplacement.client.actor_set import ActorSet
    from rlplacement.client.component import Component, Replica
    from rlplacement.client.connection import connect, reserve
    from rlplacement.client.errors import NotReady, PlacementError, Refused, StalePlacement
    from rlplacement.client.launcher_link import busy, report_step, should_stop
    from rlplacement.client.nodes import Node
    from rlplacement.client.placement import Change, Placement
    from rlplacement.client.risks import Move, Risk
    from rlplacement.client.supervisor import Supervisor
    from rlplacement.client.worker import Worker

__all__ = [
    "ActorSet",
    "Change",
    "Component",
    "InvalidSpec",
    "Move",
    "Node",
    "NotReady",
    "Placement",
    "PlacementError",
    "Refused",
    "Replica",
    "Risk",
    "StalePlacement",
    "Supervisor",
    "Worker",
    "__version__",
    "busy",
    "connect",
    "report_step",
    "reserve",
    "should_stop",
]

_MODULE_OF = {
    "ActorSet": "client.actor_set",
    "Change": "client.placement",
    "Component": "client.component",
    "InvalidSpec": "api.errors",
    "Move": "client.risks",
    "Node": "client.nodes",
    "NotReady": "client.errors",
    "Placement": "client.placement",
    "PlacementError": "client.errors",
    "Refused": "client.errors",
    "Replica": "client.component",
    "Risk": "client.risks",
    "StalePlacement": "client.errors",
    "Supervisor": "client.supervisor",
    "Worker": "client.worker",
    "busy": "client.launcher_link",
    "connect": "client.connection",
    "report_step": "client.launcher_link",
    "reserve": "client.connection",
    "should_stop": "client.launcher_link",
}

if not TYPE_CHECKING:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # It is kept, because a training loop looks up `should_stop` at every step.
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
