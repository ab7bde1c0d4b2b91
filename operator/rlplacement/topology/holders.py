"""Counts the GPUs that pods hold by who owns them, for a refusal to name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.topology.pods import Amounts


class Holder(NamedTuple):
    kind: str
    # This is empty for a pod from a file that gives none.
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {'/'.join(filter(None, [self.namespace, self.name]))}"


def holder_of(metadata: Mapping[str, Any]) -> Holder:
    """A pod's RayCluster, or else its controller, or else the pod itself."""
    kind, name = "Pod", metadata.get("name", "")
    if cluster := (metadata.get("labels") or {}).get(names.KUBERAY_CLUSTER):
        kind, name = "RayCluster", cluster
    elif owners := metadata.get("ownerReferences"):
        kind, name = owners[0].get("kind", ""), owners[0].get("name", "")
    return Holder(kind, metadata.get("namespace") or "", name)


def gpus_by_holder(
    pods: Iterable[tuple[Holder, Amounts]], gpu_resources: Sequence[str], *, tenant: str | None = None
) -> Counter[str]:
    """Sums these pods' requests. A `tenant` namespace is told nothing of the others but their total."""
    held = Counter[str]()
    for holder, requests in pods:
        gpus = sum(amount for name, amount in requests.items() if is_gpu_resource(name, gpu_resources))
        held[str(holder) if tenant in (None, holder.namespace) else "work in other namespaces"] += int(gpus)
    return +held
