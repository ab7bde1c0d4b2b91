"""Rewrites a RayCluster or RayJob for another scheduler, and says what else it had to change."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.selector import Selector
from rlplacement.cli.export.schedulers import KUEUE, Scheduler
from rlplacement.topology.node_rules import REQUIRED

_STEERING = (names.STEER, names.SIZED_BY, names.REPLICA_WITHIN, names.NODE_RANK_VARIABLE)
_WRITTEN_BY_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")

Object = Mapping[str, Any]


class NewGroup(NamedTuple):
    # The worker group whose pod template it has.
    source: str
    pods: int
    annotations: Mapping[str, str]
    selectors: Sequence[Selector]


def to_apply(kind: str, body: Object) -> dict[str, Any]:
    """The object without what `kubectl get` adds."""
    kept = _without(body, "status") | ({"kind": kind} if kind else {})
    if isinstance(metadata := body.get("metadata"), dict):
        kept["metadata"] = _without(metadata, *_WRITTEN_BY_SERVER)
    return kept


class Rewriter:
    """It never changes what it is given, since YAML anchors make several parts of a manifest one object."""

    def __init__(self, scheduler: Scheduler, queue: str | None) -> None:
        self._scheduler, self._queue = scheduler, queue
        self.notes: list[str] = []

    def rewrite(self, owner: Object, groups: Sequence[NewGroup]) -> dict[str, Any]:
        metadata, spec, label = dict(owner["metadata"]), dict(owner["spec"]), self._scheduler.queue_label
        if self._queue:
            metadata["labels"] = {**(metadata.get("labels") or {}), label: self._queue}
        elif label not in (metadata.get("labels") or {}):
            self.notes.append(f"the job names no queue; give --queue, or add the label {label}")
        if owner["kind"] != "RayJob":
            return {**owner, "metadata": metadata, "spec": self._cluster_spec(spec, groups)}
        spec["rayClusterSpec"] = self._cluster_spec(spec["rayClusterSpec"], groups)
        if self._scheduler is KUEUE and not spec.get("shutdownAfterJobFinishes"):
            spec["shutdownAfterJobFinishes"] = True
            self.notes.append("shutdownAfterJobFinishes is turned on, as Kueue takes no other RayJob")
        return {**owner, "metadata": metadata, "spec": spec}

    def _cluster_spec(self, written: Object, groups: Sequence[NewGroup]) -> dict[str, Any]:
        spec = dict(written)
        if self._scheduler is KUEUE and spec.pop("enableInTreeAutoscaling", None):
            self.notes.append("the autoscaler is turned off, as Kueue takes no topology for an elastic job")
        if head := spec.get("headGroupSpec"):
            spec["headGroupSpec"] = {**head, "template": self._template(head, None)}
        sources = {str(group["groupName"]).lower(): group for group in spec["workerGroupSpecs"]}
        replaced = {each.source.lower() for each in groups}
        spec["workerGroupSpecs"] = [
            *(
                self._worker_group(sources[new.source.lower()], new, name)
                for new, name in zip(groups, _names(groups, set(sources)), strict=True)
            ),
            *(
                {**group, "template": self._template(group, None)}
                for name, group in sources.items()
                if name not in replaced
            ),
        ]
        return spec

    def _worker_group(self, source: Object, new: NewGroup, name: str) -> dict[str, Any]:
        if (source.get("numOfHosts") or 1) > 1:
            self.notes.append(
                f"the replicas of {new.source} become single pods, as {self._scheduler.name} counts pods "
                "and knows no replicas"
            )
        counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), new.pods)
        kept = _without(source, "numOfHosts", "scaleStrategy", "template")
        return {**kept, "groupName": name, **counts, "template": self._template(source, new)}

    def _template(self, group: Object, new: NewGroup | None) -> dict[str, Any]:
        template = group.get("template") or {}
        metadata, spec = dict(template.get("metadata") or {}), dict(template.get("spec") or {})
        for field in ("labels", "annotations"):
            written = metadata.pop(field, None) or {}
            self.notes += [
                f"{key} is removed, as {self._scheduler.name} chooses the nodes"
                for key in _STEERING
                if key in written
            ]
            kept = _without(written, *_STEERING)
            if new and field == "annotations":
                old = [key for key in kept if key.startswith(self._scheduler.annotation_prefix)]
                kept = {**_without(kept, *old), **new.annotations}
            metadata |= {field: kept} if kept else {}
        if new and new.selectors:
            spec["affinity"] = _with_selectors(spec.get("affinity") or {}, new.selectors)
        if self._scheduler.scheduler_name:
            spec["schedulerName"] = self._scheduler.scheduler_name
        return {**({"metadata": metadata} if metadata else {}), "spec": spec}


def _names(groups: Sequence[NewGroup], taken: set[str]) -> Iterator[str]:
    """A group keeps its name unless it is split."""
    parts = Counter(each.source for each in groups)
    numbers = {source: itertools.count() for source in parts}
    for each in groups:
        numbered = (f"{each.source[:55]}-{number}" for number in numbers[each.source])
        name = each.source if parts[each.source] == 1 else next(n for n in numbered if n.lower() not in taken)
        taken.add(name.lower())
        yield name


def _with_selectors(affinity: Object, selectors: Sequence[Selector]) -> Object:
    """Any one term of a node affinity may match, so the selectors go into each of them."""
    tests: list[dict[str, Any]] = []
    for selector in selectors:
        tests += [{"key": k, "operator": "In", "values": [v]} for k, v in selector.match_labels.items()]
        tests += [each.model_dump(mode="json", exclude_defaults=True) for each in selector.match_expressions]
    node_affinity = affinity.get("nodeAffinity") or {}
    written = (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms")
    # An empty term matches no node, and must not come to match some.
    terms = [
        {**term, "matchExpressions": [*own, *(test for test in tests if test not in own)]}
        for term in ([each for each in written if any(each.values())] if written else [{}])
        for own in [term.get("matchExpressions") or []]
    ]
    if not tests:
        return affinity
    return {**affinity, "nodeAffinity": {**node_affinity, REQUIRED: {"nodeSelectorTerms": terms}}}


def _without(mapping: Object, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
