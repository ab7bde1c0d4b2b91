"""The loop that puts a node at risk once its scheduled maintenance is near, which no event announces."""

import math
import time
from dataclasses import replace

from rlplacement.controller.clients import Clients
from rlplacement.controller.queue import WorkQueue
from rlplacement.topology.objects import Node, Object
from rlplacement.topology.risk import MAINTENANCE_SIGNAL, add_signals, maintenance_signal_begins, signals_of


class MaintenanceController:
    def __init__(self, clients: Clients) -> None:
        self._nodes, self._patterns = clients.cache.nodes, clients.settings.risk_signals
        self.queue = WorkQueue[str](self._reconcile_node, debounce=0)

    def on_change(self, changed: Object) -> None:
        if isinstance(changed, Node) and self._signal_begins(changed) < math.inf:
            self.queue.add(changed.name)

    async def _reconcile_node(self, name: str) -> float | None:
        node = self._nodes.get("", name)
        if node is None or (wait := self._signal_begins(node) - time.time()) == math.inf:
            return None
        if wait > 0:
            return wait
        self._nodes.amend(replace(node, body=add_signals(node.body, [MAINTENANCE_SIGNAL])))
        return None

    def _signal_begins(self, node: Node) -> float:
        """This is infinite if there is nothing to wait for."""
        has_begun = MAINTENANCE_SIGNAL in signals_of(node.body)
        return math.inf if has_begun else maintenance_signal_begins(node.labels, self._patterns)
