"""Finds the placements that the operator would make from the annotations of RayJobs and RayClusters."""

import difflib
from collections.abc import Iterator, Sequence

from rlplacement.api import names
from rlplacement.api.annotation import OWNER_KINDS, PATH, placement_annotation, read_annotation
from rlplacement.api.errors import InvalidSpec
from rlplacement.cli.files.objects import Found
from rlplacement.cli.files.schemas import prune
from rlplacement.cli.messages import BadInput, note

# This stands for the five characters that the API server adds to a generateName.
_GENERATED_SUFFIX = "xxxxx"
_OWNERSHIP: dict[str, object] = {"labels": {}, "annotations": {}, "ownerReferences": [{}]}


def annotated_owners(objects: Sequence[Found]) -> list[Found]:
    """The RayJobs and RayClusters that ask for a placement, but for those whose name an RLPlacement has."""
    taken = [each.metadata.get("name") for each in objects if each.kind == names.KIND]
    owners = []
    for each in _owners(objects):
        if placement_annotation(each.metadata) is None:
            continue
        if (name := name_of(each)) in taken:
            note(f"{each.source}: {PATH} is not used, as the files hold the {names.KIND} {name!r} too")
        else:
            owners.append(each)
    return owners


def name_of(found: Found) -> str:
    """The name of a RayJob or RayCluster, and so of the placement that is made for it."""
    name, prefix = found.metadata.get("name"), found.metadata.get("generateName")
    if not name and not prefix:
        raise found.mistake("metadata.name", "is required")
    return str(name or f"{prefix}{_GENERATED_SUFFIX}")


def placement_of(owner: Found) -> Found:
    """The RLPlacement that the operator would make. A mistake in it is reported as one in the annotation."""
    name = name_of(owner)
    try:
        spec = read_annotation(
            placement_annotation(owner.metadata),
            owner.kind,
            name,
            warn=lambda warning: note(f"{owner.source}: {PATH}: {warning}"),
        )
    except InvalidSpec as error:
        raise owner.mistake(error.path, error.problem) from None
    metadata = {
        "name": name,
        "namespace": owner.metadata.get("namespace"),
        "labels": {names.FROM_ANNOTATION_LABEL: "true"},
    }
    body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec.raw}
    return Found(names.KIND, body, owner.source, f"{owner.prefix}{PATH}: ")


def misspelt_annotation(objects: Sequence[Found]) -> BadInput | None:
    for each in _owners(objects):
        others = (each.metadata.get("annotations") or {}).keys() - {names.PLACEMENT_ANNOTATION}
        # The cutoff is high, because all of our annotations start alike.
        for typed in difflib.get_close_matches(names.PLACEMENT_ANNOTATION, others, n=1, cutoff=0.85):
            problem = f"is not known; did you mean {names.PLACEMENT_ANNOTATION!r}?"
            return each.mistake(f"metadata.annotations[{typed[:80]}]", problem)
    return None


def _owners(objects: Sequence[Found]) -> Iterator[Found]:
    for each in objects:
        if each.kind in OWNER_KINDS:
            try:
                prune(each.metadata, _OWNERSHIP)
            except InvalidSpec as error:
                raise each.mistake(f"metadata{error.path}", error.problem) from None
            yield each
