"""The loop that writes placements' specs: from a RayJob's or RayCluster's annotation, and `scale.replicas`.

The unit of work is a name in a namespace, which a RayJob, a RayCluster and a placement may each have.
Only a placement that this loop made is ever overwritten or deleted.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.annotation import AnnotatedSpec, placement_annotation, read_annotation
from rlplacement.api.errors import InvalidSpec
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import Placement, RayJob, read_placement
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.scale import ScaledSpec, with_scale_filled, with_scale_kept
from rlplacement.controller.status import Event
from rlplacement.controller.writer import kind_of, post_event, reference_to
from rlplacement.planner import validate
from rlplacement.runtime.kube import PLACEMENTS, RAY_CLUSTERS, RAY_JOBS, Json, KubeError
from rlplacement.topology.objects import Object, RayCluster

Owner = RayJob | RayCluster

# No event tells us when a quota or a policy that refused a write has changed.
_REFUSED_RETRY_SECONDS = 60
# A warning may quote the annotation, which the tenant wrote.
_MAX_MESSAGE = 1024


class _Key(NamedTuple):
    namespace: str
    name: str


@dataclass
class _Memory:
    """What the leader remembers about one name between passes, by the UID of each object."""

    # The annotation's text and what was read from it, since every change of a status starts a pass.
    read: dict[str, tuple[str, AnnotatedSpec | InvalidSpec]] = field(default_factory=dict)
    # The warning that was posted last, which is not posted again while it holds.
    warned: dict[str, Event] = field(default_factory=dict)


class SpecController:
    def __init__(self, clients: Clients) -> None:
        self._clients, self._cache, self._kube = clients, clients.cache, clients.kube
        self._memories: dict[_Key, _Memory] = {}
        self.queue = WorkQueue[_Key](self._reconcile, debounce=0)

    def on_change(self, changed: Object) -> None:
        if isinstance(changed, Placement | RayJob | RayCluster):
            self.queue.add(_Key(changed.namespace, changed.name))

    async def _reconcile(self, key: _Key) -> float | None:
        owners = self._owners(key)
        memory = self._memories.setdefault(key, _Memory())
        annotated = {owner.uid for owner in owners if owner.placement_annotation is not None}
        memory.read = {uid: each for uid, each in memory.read.items() if uid in annotated}
        warnings: dict[str, Event] = {}
        for owner in owners:
            if warning := await self._follow_annotation(key, owner, memory):
                warnings[owner.uid] = warning
        placement = self._cache.placements.get(*key)
        if placement and (warning := await self._fill_scale(placement)):
            warnings[placement.uid] = warning

        for about in filter(None, (*owners, placement)):
            if (warning := warnings.get(about.uid)) and warning != memory.warned.get(about.uid):
                await post_event(self._kube, about, replace(warning, message=warning.message[:_MAX_MESSAGE]))
        memory.warned = warnings
        if not annotated and not warnings:
            del self._memories[key]
        refused = any(each.reason == "PlacementRefused" for each in warnings.values())
        return _REFUSED_RETRY_SECONDS if refused else None

    def _owners(self, key: _Key) -> list[Owner]:
        """Oldest first, since a RayJob and a RayCluster of one name can't both have the placement."""
        if not self._clients.settings.annotated_placements:
            return []
        found = (self._cache.jobs.get(*key), self._cache.clusters.get(*key))
        return sorted(
            (each for each in found if each and each.deleted is None), key=lambda each: each.created
        )

    async def _follow_annotation(self, key: _Key, owner: Owner, memory: _Memory) -> Event | None:
        """Makes the owner's placement match its annotation, or returns why it does not."""
        spec = await self._read(owner, memory)
        placement = self._cache.placements.get(*key)
        is_own = placement is not None and placement.annotated_owner_uid == owner.uid
        if isinstance(spec, InvalidSpec):
            outcome = "stays as it is" if is_own else "is not made"
            return Event("Warning", "InvalidPlacement", f"the {names.KIND} {outcome}: {spec}")
        if placement and (placement.deleted is not None or _outlived_its_owner(placement, owner)):
            # Its removal starts another pass.
            return None
        if placement and not is_own:
            return _name_taken(owner) if spec else None
        try:
            if spec and placement:
                await self._update(placement, owner, spec)
            elif spec:
                await self._create(owner, spec)
            elif placement and await self._is_current(owner):
                await self._kube.delete(PLACEMENTS.path(*key), uid=placement.uid)
        except KubeError as error:
            return _refusal(error)
        return None

    async def _read(self, owner: Owner, memory: _Memory) -> AnnotatedSpec | InvalidSpec | None:
        if (text := owner.placement_annotation) is None:
            return None
        if owner.uid not in memory.read or memory.read[owner.uid][0] != text:
            levels = self._clients.settings.level_names
            read = partial(read_annotation, validate=partial(validate, levels=levels))
            spec: AnnotatedSpec | InvalidSpec
            try:
                spec = await self._clients.subprocesses.in_thread(
                    owner.namespace, read, text, kind_of(owner), owner.name
                )
            except InvalidSpec as error:
                spec = InvalidSpec(error.path, error.problem)
            memory.read[owner.uid] = text, spec
        return memory.read[owner.uid][1]

    async def _create(self, owner: Owner, annotated: AnnotatedSpec) -> None:
        if not await self._is_current(owner):
            return
        wanted = with_scale_kept(annotated.raw, None)
        metadata: Json = {
            "name": owner.name,
            "labels": {names.FROM_ANNOTATION_LABEL: "true"},
            "ownerReferences": [reference_to(owner) | {"controller": True}],
        }
        if wanted.filled_replicas:
            metadata["annotations"] = {names.FILLED_REPLICAS_ANNOTATION: wanted.filled_replicas}
        body = {
            "apiVersion": names.API_VERSION,
            "kind": names.KIND,
            "metadata": metadata,
            "spec": wanted.spec,
        }
        self._remember(await self._kube.create(PLACEMENTS.path(owner.namespace), body))
        await post_event(
            self._kube, owner, Event("Normal", "PlacementCreated", f"made the {names.KIND} {owner.name}")
        )

    async def _update(self, placement: Placement, owner: Owner, annotated: AnnotatedSpec) -> None:
        stored = _stored(placement)
        wanted = with_scale_kept(annotated.raw, stored)
        # The specs are compared as they parse, because the API server adds defaults to the stored one.
        unchanged = (
            not isinstance(placement.spec, InvalidSpec)
            and placement.spec.model_copy(update={"scale": annotated.parsed.scale}) == annotated.parsed
            and wanted.spec.get("scale") == stored.spec.get("scale")
        )
        if unchanged:
            await self._patch(placement, wanted._replace(spec=stored.spec))
        elif await self._is_current(owner) and await self._patch(placement, wanted):
            source = f"the annotation {names.PLACEMENT_ANNOTATION} of {kind_of(owner)} {owner.name}"
            await post_event(
                self._kube, placement, Event("Normal", "SpecReplaced", f"the spec was set from {source}")
            )

    async def _fill_scale(self, placement: Placement) -> Event | None:
        if placement.annotated_owner_uid or placement.deleted is not None:
            return None
        try:
            await self._patch(placement, with_scale_filled(_stored(placement)))
        except KubeError as error:
            return _refusal(error)
        return None

    async def _patch(self, placement: Placement, wanted: ScaledSpec) -> bool:
        """Returns whether the spec changed. It fails with 409 if someone has just scaled the placement."""
        if wanted == _stored(placement):
            return False
        metadata = {
            "resourceVersion": str(placement.version),
            "annotations": {names.FILLED_REPLICAS_ANNOTATION: wanted.filled_replicas},
        }
        change = {"metadata": metadata, "spec": _merge_patch(placement.raw_spec, wanted.spec)}
        try:
            answer = await self._kube.patch(PLACEMENTS.path(placement.namespace, placement.name), change)
        except KubeError as error:
            if error.status != 404:
                raise
            self._cache.placements.drop(placement)
            return False
        # A placement that has left the cache meanwhile is gone, and must not come back into it.
        if self._cache.placements.get(placement.namespace, placement.name):
            self._remember(answer)
        return bool(answer["metadata"]["generation"] != placement.generation)

    def _remember(self, body: Json) -> None:
        """The next pass must see our write, however late its event comes."""
        self._cache.placements.put(read_placement(body, self._clients.settings.level_names))

    async def _is_current(self, owner: Owner) -> bool:
        """A new leader's cache may lag behind the last one's writes, and would undo them on a running job."""
        kind = RAY_JOBS if isinstance(owner, RayJob) else RAY_CLUSTERS
        live = await self._kube.get(kind.path(owner.namespace, owner.name))
        return (
            live is not None
            and live["metadata"]["uid"] == owner.uid
            and placement_annotation(live["metadata"]) == owner.placement_annotation
        )


def _stored(placement: Placement) -> ScaledSpec:
    return ScaledSpec(placement.raw_spec, placement.filled_replicas)


def _outlived_its_owner(placement: Placement, owner: Owner) -> bool:
    """Whether it was made for an earlier object of this kind and name, and awaits the garbage collector."""
    same_reference = placement.cluster_ref == (kind_of(owner), owner.name)
    return same_reference and placement.annotated_owner_uid not in (None, owner.uid)


def _name_taken(owner: Owner) -> Event:
    message = (
        f"the annotation {names.PLACEMENT_ANNOTATION} is not used, as the {names.KIND} {owner.name} "
        f"was not made from it; delete that placement, or give this {kind_of(owner)} another name"
    )
    return Event("Warning", "PlacementNameTaken", message)


def _refusal(error: KubeError) -> Event:
    """Raises the error again if it will pass by itself."""
    if error.retryable:
        raise error
    return Event("Warning", "PlacementRefused", f"the {names.KIND} could not be written: {error}")


def _merge_patch(old: Any, new: Any) -> Any:
    """The JSON merge patch that turns one value into the other."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    changed = {key: _merge_patch(old.get(key), value) for key, value in new.items() if value != old.get(key)}
    return dict.fromkeys(old.keys() - new.keys()) | changed
