"""What slime and NeMo-RL assume of the GPUs on which they start SGLang engines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rlplacement.api import spec
from rlplacement.api.names import HOST_LEVEL
from rlplacement.client.component import Component, Replica
from rlplacement.client.errors import PlacementError
from rlplacement.frameworks.gpu_bundles import Gpu
from rlplacement.frameworks.segments import remedy


@dataclass(frozen=True)
class EngineLayout:
    component: spec.Component
    # The GPUs that an engine has on one node.
    per_process: int
    # The GPUs that the framework takes a node to have.
    per_node: int

    def full_hosts_first(self, component: Component) -> list[Replica]:
        """The framework fills one node with engines before the next, so a partly used host comes last."""
        on_host = Counter(
            bundle for worker in component for bundle in [worker.node] * len(worker.gpu_bundles)
        )
        rank = {node: (count % self.per_node > 0, at) for at, (node, count) in enumerate(on_host.items())}
        return sorted(component.replicas, key=lambda replica: rank[replica[0].node])

    def check(self, gpus: Sequence[Gpu]) -> None:
        """`gpus` start with the first engine of a node."""
        name = self.component.name
        for run in _runs(gpus, self.per_process):
            if _hosts(run) > 1:
                raise PlacementError(
                    f"an engine needs {len(run)} GPUs on one host, and the plan splits them: "
                    f"{remedy(self.component, len(run), HOST_LEVEL)}"
                )
            ids = [gpu for _, gpu in run]
            if isinstance(ids[0], int) and ids != list(range(ids[0], ids[0] + len(ids))):
                raise PlacementError(
                    f"SGLang takes consecutive GPUs, and Ray gave an engine {', '.join(map(str, ids))}: "
                    f"keep other jobs off its host, or give {name} a replica for each engine"
                )
        if any(_hosts(run) > 1 for run in _runs(gpus, self.per_node)):
            raise PlacementError(
                f"the engines of each {self.per_node} GPUs are given the address of one host, and the plan "
                f"has them on several: give the pool of {name} `gpusPerHost: {self.per_node}`, or correct "
                "the framework's number of GPUs on a node"
            )


def _runs(gpus: Sequence[Gpu], size: int) -> list[Sequence[Gpu]]:
    return [gpus[start : start + size] for start in range(0, len(gpus), size)]


def _hosts(gpus: Sequence[Gpu]) -> int:
    return len({bundle.node_id for bundle, _ in gpus})
