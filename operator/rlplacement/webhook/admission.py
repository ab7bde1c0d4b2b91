"""The three hooks. Each takes an AdmissionReview's request, looks up what it needs, and gives a verdict."""

import asyncio
import contextlib
from typing import NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.planner import validate
from rlplacement.runtime.kube import Json, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.webhook.lookup import Lookup
from rlplacement.webhook.mutations import awaits_labels, mutate_binding, mutate_pod
from rlplacement.webhook.verdict import Verdict

_IGNORED = Verdict("ignored")


class Hooks(NamedTuple):
    settings: Settings
    lookup: Lookup

    async def pods(self, request: Json) -> Verdict:
        if not self._creates(request, "Pod"):
            return _IGNORED
        pod, node = request["object"], None
        if name := pod["spec"].get("nodeName"):
            # The rest of the mutation is worth having without the node.
            with contextlib.suppress(KubeError, TimeoutError):
                node = await self.lookup.node(name)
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

    async def placements(self, request: Json) -> Verdict:
        new, old = request.get("object"), request.get("oldObject")
        # A stored spec can be invalid under today's levels. Its finalizer must still come off.
        if not new or new["metadata"].get("deletionTimestamp") or (old and old["spec"] == new["spec"]):
            return _IGNORED
        try:
            # A large spec takes long enough to hold pods up.
            await asyncio.to_thread(validate, parse_spec(new["spec"]), self.settings.level_names)
        except InvalidSpec as error:
            return Verdict("refused", refusal=error)
        return Verdict("accepted")

    def _creates(self, request: Json, kind: str) -> bool:
        return (
            request["operation"] == "CREATE"
            and request["kind"]["kind"] == kind
            and self.settings.serves(request["namespace"])
        )
