"""Recognises the pods of KAI and Volcano, which cannot be steered.

Those schedulers keep a pod unbound while its job is queued. Steering would take that for a node that has no
room, and delete the pod.
"""

from collections.abc import Mapping
from typing import Any

# KubeRay's `--batch-scheduler` takes the same names, and writes them into each pod's `schedulerName`.
SCHEDULERS = {"kai-scheduler": "KAI", "volcano": "Volcano"}
# A manifest does not show KubeRay's flag, and a scheduler can be renamed. These keys still give it away.
_QUEUE_KEYS = {
    "kai.scheduler/queue": "KAI",
    "volcano.sh/queue-name": "Volcano",
    "scheduling.volcano.sh/queue-name": "Volcano",
}


def batch_scheduler_of(template: Mapping[str, Any], owner: Mapping[str, Any]) -> str | None:
    """The scheduler, with what shows it. `owner` is the RayCluster or RayJob of the pod or pod template."""
    name = (template.get("spec") or {}).get("schedulerName")
    if name in SCHEDULERS:
        return f"{SCHEDULERS[name]} (schedulerName {name})"
    for each in (template, owner):
        for kind in ("label", "annotation"):
            keys = (each.get("metadata") or {}).get(f"{kind}s") or {}
            if key := next((key for key in _QUEUE_KEYS if key in keys), None):
                return f"{_QUEUE_KEYS[key]} ({kind} {key})"
    return None
