"""The annotation in which a RayJob or RayCluster carries the spec of its own placement.

The webhook, the controller and the command line all read it here, so they refuse it in the same words.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import as_stored, described, parse_spec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.yaml_reader import Malformed, YamlReader

PATH = f"metadata.annotations[{names.PLACEMENT_ANNOTATION}]"
OWNER_KINDS = ("RayJob", "RayCluster")
# The API server allows this much for all of an object's annotations.
_MAX_BYTES = 256 * 2**10
# Every tenant can write the annotation, so its aliases may repeat far fewer values than those of a file.
_MAX_EXPANSION = 10_000


class AnnotatedSpec(NamedTuple):
    # The spec as the user wrote it, with `clusterRef` added.
    raw: dict[str, Any]
    parsed: PlacementSpec


def placement_annotation(metadata: Mapping[str, Any]) -> Any:
    """The annotation's value, or None if the object asks for no placement of its own."""
    if belongs_to_ray_job(metadata):
        return None
    return (metadata.get("annotations") or {}).get(names.PLACEMENT_ANNOTATION)


def belongs_to_ray_job(metadata: Mapping[str, Any]) -> bool:
    """Whether KubeRay made this RayCluster for a RayJob, and so copied the RayJob's annotations to it."""
    # The label stays when the owner reference goes, as after an orphaning delete or a restore from a backup.
    return (metadata.get("labels") or {}).get(names.KUBERAY_ORIGIN) == "RayJob" or any(
        owner.get("kind") == "RayJob" and owner.get("controller")
        for owner in metadata.get("ownerReferences") or ()
    )


def annotated_owner_uid(placement_metadata: Mapping[str, Any]) -> str | None:
    """The UID of the object from whose annotation the operator made this placement, if it did.

    The owner reference alone would not tell, since users set one to have a placement of theirs cleaned up.
    """
    if names.FROM_ANNOTATION_LABEL not in (placement_metadata.get("labels") or {}):
        return None
    owners = placement_metadata.get("ownerReferences") or ()
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def read_annotation(
    text: object,
    kind: str,
    name: str,
    *,
    validate: Callable[[PlacementSpec], None] = lambda _: None,
    warn: Callable[[str], None] = lambda _: None,
) -> AnnotatedSpec:
    """Reads the annotation of the object of this kind and name. Raises InvalidSpec, which names the field."""
    names.check_placement_name(name)
    raw = {"clusterRef": {"kind": kind, "name": name}, **_fields_in(text, kind, warn)}
    try:
        parsed = parse_spec(raw)
        validate(parsed)
    except InvalidSpec as error:
        raise InvalidSpec(PATH, str(error)) from None
    return AnnotatedSpec(raw, parsed)


def _fields_in(text: object, kind: str, warn: Callable[[str], None]) -> dict[str, Any]:
    if not isinstance(text, str):
        raise InvalidSpec(PATH, f"expected text, not {described(text)} (put | after the annotation's colon)")
    if len(content := text.encode(errors="replace")) > _MAX_BYTES:
        raise InvalidSpec(PATH, f"too large: Kubernetes allows {_MAX_BYTES // 2**10} KiB")
    reader = YamlReader(as_text=False, trim=lambda each: each, warn=warn, max_expansion=_MAX_EXPANSION)
    try:
        documents = [each for each in reader.read(content) if each is not None]
    except Malformed as error:
        raise InvalidSpec(PATH, str(error)) from None
    if not documents:
        raise InvalidSpec(PATH, "is empty; write a placement's spec, or remove the annotation")
    if len(documents) > 1:
        raise InvalidSpec(PATH, f"holds {len(documents)} YAML documents; expected one, a placement's spec")
    fields = as_stored(documents[0])
    if not isinstance(fields, dict):
        raise InvalidSpec(PATH, f"expected a placement's spec as a YAML mapping, not {described(fields)}")
    if "spec" in fields:
        raise InvalidSpec(PATH, "spec: write only the fields that are below it, such as components")
    if "clusterRef" in fields:
        raise InvalidSpec(PATH, f"spec.clusterRef: leave it out; the placement is for this {kind}")
    return fields
