"""The hooks. Each takes an AdmissionReview's request, looks up what it needs, and gives a verdict."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from weakref import WeakValueDictionary

from rlplacement.api import names
from rlplacement.api.annotation import PATH, belongs_to_ray_job, read_annotation
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.planner import validate
from rlplacement.runtime.kube import Json, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.steering.sizing.resizing import replicas_to_keep
from rlplacement.webhook.evictions import EvictionHook
from rlplacement.webhook.lookup import Lookup
from rlplacement.webhook.mutations import awaits_labels, mutate_binding, mutate_pod
from rlplacement.webhook.verdict import Verdict

_IGNORED = Verdict("ignored")
_MAX_WARNINGS = 5


class Hooks:
    def __init__(self, settings: Settings, lookup: Lookup) -> None:
        self.settings = settings
        self.lookup = lookup
        self.evictions = EvictionHook(settings, lookup.kube).review
        self._namespace_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def pods(self, request: Json) -> Verdict:
        if not self._creates(request, "Pod"):
            return _IGNORED
        pod, node = request["object"], None
        if name := pod["spec"].get("nodeName"):
            # If the node can't be read, the pod still gets the labels that do not depend on it.
            with contextlib.suppress(KubeError, TimeoutError):
                node = await self.lookup.node(name)
        async with self._turn_of(request["namespace"]):
            return mutate_pod(pod, node, self.settings.levels, steering=self.settings.steering)

    async def bindings(self, request: Json) -> Verdict:
        if not self._creates(request, "Binding"):
            return _IGNORED
        binding = request["object"]
        metadata = binding["metadata"]
        pod = await self.lookup.pod(request["namespace"], metadata["name"], metadata.get("uid"))
        if pod is None or not awaits_labels(pod):
            return _IGNORED
        node = await self.lookup.node(binding["target"]["name"])
        if node is None:
            return Verdict("unlabelled", warnings=("the pod is bound to a node that does not exist",))
        return mutate_binding(binding, pod, node, self.settings.levels)

    async def clusters(self, request: Json) -> Verdict:
        kept = replicas_to_keep(request["oldObject"], request["object"])
        if not kept:
            return _IGNORED
        path = "/spec/workerGroupSpecs/{}/replicas"
        patch = [{"op": "add", "path": path.format(index), "value": count} for index, count in kept.items()]
        advice = f"the replicas of groups with {names.SIZED_BY} were kept; scale the placement instead"
        return Verdict("accepted", patch, (advice,))

    async def placements(self, request: Json) -> Verdict:
        new, old = request.get("object"), request.get("oldObject")
        # A stored spec can be invalid under today's levels. Its finalizer must still be removable.
        if not new or new["metadata"].get("deletionTimestamp") or (old and old["spec"] == new["spec"]):
            return _IGNORED
        try:
            if not old:
                names.check_placement_name(new["metadata"].get("name", ""))
            # A large spec takes most of a second, which would delay every pod if it ran on the event loop.
            async with self._turn_of(request["namespace"]):
                await asyncio.to_thread(lambda: validate(parse_spec(new["spec"]), self.settings.level_names))
        except InvalidSpec as error:
            return Verdict("refused", refusal=error)
        return Verdict("accepted")

    async def annotations(self, request: Json) -> Verdict:
        """Checks the placement that a RayJob or RayCluster carries, if this write adds or changes it."""
        new, old = request["object"], request.get("oldObject")
        text, metadata = _annotation_of(new), new["metadata"]
        if text is None or text == _annotation_of(old):
            return _IGNORED
        if belongs_to_ray_job(metadata):
            # KubeRay must be able to make a RayJob's cluster, whatever the annotation that it copies holds.
            advice = f"{PATH} has no effect on a RayJob's cluster; edit it on the RayJob"
            return Verdict("ignored", warnings=(advice,) if old else ())
        warnings: list[str] = []
        check = partial(validate, levels=self.settings.level_names)
        read = partial(read_annotation, validate=check, warn=lambda each: warnings.append(f"{PATH}: {each}"))
        try:
            async with self._turn_of(request["namespace"]):
                # The API server has turned a generateName into a name before it calls a validating webhook.
                await asyncio.to_thread(read, text, request["kind"]["kind"], metadata["name"])
        except InvalidSpec as error:
            return Verdict("refused", refusal=error)
        return Verdict("accepted", warnings=tuple(warnings[:_MAX_WARNINGS]))

    @contextlib.asynccontextmanager
    async def _turn_of(self, namespace: str) -> AsyncIterator[None]:
        """Serves one request of a namespace at a time, so that a burst from one can't delay the others."""
        async with self._namespace_locks.setdefault(namespace, asyncio.Lock()):
            # Without this pause the lock would never be contended, since the work on a pod does not yield.
            await asyncio.sleep(0)
            yield

    def _creates(self, request: Json, kind: str) -> bool:
        return (
            request["operation"] == "CREATE"
            and request["kind"]["kind"] == kind
            and self.settings.serves(request["namespace"])
        )


def _annotation_of(found: Json | None) -> object:
    return (found["metadata"].get("annotations") or {}).get(names.PLACEMENT_ANNOTATION) if found else None
