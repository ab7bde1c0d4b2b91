"""Finds the placement in a file's objects or annotations, and validates it as the API server would."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.annotation import OWNER_KINDS
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described, dump_spec, parse_spec
from rlplacement.api.spec import ClusterRef, PlacementSpec
from rlplacement.api.spelling import nearest, suggestion
from rlplacement.cli.files.annotations import annotated_owners, misspelt_annotation, name_of, placement_of
from rlplacement.cli.files.objects import Found
from rlplacement.cli.messages import BadInput, note
from rlplacement.topology.kuberay import cluster_spec

_OBJECT_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_FIELDS = (
    *("name", "namespace", "labels", "annotations", "generateName", "finalizers", "ownerReferences"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "managedFields", "selfLink"),
)
_OBJECT_NAME = re.compile(r"(?=.{1,253}\Z)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NO_NAME = "is not a Kubernetes name: text of lower-case letters, digits and inner dashes"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class FoundPlacement(NamedTuple):
    name: str
    spec: PlacementSpec
    found: Found
    # The RayCluster or RayJob that it refers to, if the files hold that too.
    cluster: Found | None
    # All of the files' objects.
    manifests: Sequence[Found]


def find_placement(objects: Sequence[Found], name: str | None, source: str) -> FoundPlacement:
    chosen = _choose(objects, name, source)
    if owner := None if chosen.kind == names.KIND else chosen:
        _check_names(owner)
        if not is_object_name(name_of(owner)):
            raise owner.mistake(
                "metadata.generateName", f"{described(owner.metadata['generateName'])} {_NO_NAME}"
            )
    found = placement_of(owner) if owner else chosen
    _check_kind_and_metadata(found)
    try:
        names.check_placement_name(found.metadata.get("name") or "")
        spec = parse_spec(found.data["spec"])
    except InvalidSpec as error:
        raise found.mistake(error.path, error.problem) from None
    name = found.metadata.get("name") or found.metadata["generateName"]
    cluster = owner or _find_cluster(objects, spec.cluster_ref, found.metadata.get("namespace"))
    return FoundPlacement(name, spec, found, cluster, objects)


def _find_cluster(objects: Sequence[Found], reference: ClusterRef, namespace: str | None) -> Found | None:
    for each in objects:
        in_namespace = not namespace or each.metadata.get("namespace") in (None, namespace)
        if in_namespace and (each.kind, each.metadata.get("name")) == (reference.kind, reference.name):
            return each
    return None


def cluster_to_plan_on(placement: FoundPlacement) -> Found | None:
    """The object that describes the job's pods, or None if the files say nothing of pods.

    A cluster that cannot be used is a mistake, or a mistyped kind or name would silently change the plan.
    """
    reference, namespace = placement.spec.cluster_ref, placement.found.metadata.get("namespace")
    place, advice = f" in {namespace}" if namespace else "", "give that too, or --whole-nodes"
    if (cluster := placement.cluster) is None:
        for each in placement.manifests:
            if _looks_like_cluster(each) and not _has_placement(each, placement):
                raise BadInput(
                    f"{each.source}: {each.kind[:40]} {each.metadata.get('name')!r} cannot be used, as "
                    f"clusterRef names the {reference.kind} {reference.name!r}{place}; {advice}"
                )
        return None
    if cluster.kind != "RayJob" or cluster_spec(cluster.checked()):
        return cluster
    name = _field(cluster.data, "spec", "clusterSelector", names.KUBERAY_CLUSTER)
    if not is_object_name(name):
        raise cluster.mistake("spec", "has no rayClusterSpec, and no clusterSelector that names a RayCluster")
    if selected := _find_cluster(placement.manifests, ClusterRef(name=name), namespace):
        return selected
    raise cluster.mistake("spec.clusterSelector", f"the pods are those of the RayCluster {name!r}; {advice}")


def _has_placement(cluster: Found, own: FoundPlacement) -> bool:
    """Whether the cluster belongs to another of the files' placements."""
    others = (each for each in own.manifests if each.kind == names.KIND and each is not own.found)
    return bool(_field(cluster.metadata, "annotations", names.PLACEMENT_ANNOTATION)) or any(
        _field(each.data, "spec", "clusterRef", "name") == cluster.metadata.get("name") for each in others
    )


def _field(data: Any, *path: str) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _looks_like_cluster(found: Found) -> bool:
    spec = found.data.get("spec")
    has_pods = isinstance(spec, dict) and bool(spec.keys() & {"workerGroupSpecs", "rayClusterSpec"})
    return has_pods or found.kind in ("RayCluster", "RayJob")


def is_object_name(name: object) -> bool:
    return isinstance(name, str) and bool(_OBJECT_NAME.fullmatch(name))


def manifest(metadata: Mapping[str, Any], spec: PlacementSpec) -> dict[str, Any]:
    """An RLPlacement to apply, without the metadata that the API server writes.

    For a placement that is made from an annotation, it is the annotation's value instead.
    """
    fields = _with_readable_amounts(dump_spec(spec))
    if names.FROM_ANNOTATION_LABEL in (metadata.get("labels") or {}):
        note(f"this is the spec to write in the annotation {names.PLACEMENT_ANNOTATION}")
        return {key: value for key, value in fields.items() if key != "clusterRef"}
    kept = {key: metadata.get(key) for key in ("name", "generateName", "namespace", "labels")}
    annotations = metadata.get("annotations") or {}
    kept["annotations"] = {key: value for key, value in annotations.items() if key != _LAST_APPLIED}
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {key: value for key, value in kept.items() if value},
        "spec": fields,
    }


def _with_readable_amounts(value: Any, key: str = "") -> Any:
    """Rewrites amounts as people write them, such as 1 for 1.0 and 64Gi for 68719476736."""
    if isinstance(value, dict):
        return {name: _with_readable_amounts(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_readable_amounts(item) for item in value]
    if key == "memory" and isinstance(value, int):
        units = (("Ti", 2**40), ("Gi", 2**30), ("G", 10**9), ("Mi", 2**20), ("M", 10**6))
        return next((f"{value // size}{unit}" for unit, size in units if value % size == 0), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _choose(objects: Sequence[Found], name: str | None, source: str) -> Found:
    """Returns an RLPlacement, or a RayJob or RayCluster that carries one."""
    written, owners = [each for each in objects if each.kind == names.KIND], annotated_owners(objects)
    if not (placements := [*written, *owners]):
        raise misspelt_annotation(objects) or _no_placement(objects, source)
    known = [*(str(each.metadata.get("name")) for each in written), *map(name_of, owners)]
    chosen = [each for each, own in zip(placements, known, strict=True) if name in (None, own)]
    if not chosen:
        raise BadInput(f"{source}: no {names.KIND} is named {name!r}; {suggestion(str(name), known)}")
    if name is None and len(set(known)) > 1:
        raise BadInput(
            f"{source}: holds {len(known)} placements ({', '.join(known[:10])}); "
            f"name one, as in `rlplacement plan {known[0]} -f ...`"
        )
    if len(chosen) > 1:
        raise chosen[1].mistake("metadata.name", f"a second {names.KIND} has the same name")
    return chosen[0]


def _no_placement(objects: Sequence[Found], source: str) -> BadInput:
    for each in objects:
        if not each.kind:
            typed = nearest("kind", each.data)
            if typed and typed != "kind":
                return each.mistake(typed, "unknown field; did you mean 'kind'?")
            return each.mistake("kind", f"is required; expected {names.KIND}")
        annotations = each.metadata.get("annotations")
        annotated = isinstance(annotations, dict) and names.PLACEMENT_ANNOTATION in annotations
        meant = nearest(each.kind, OWNER_KINDS if annotated else [names.KIND])
        if meant and meant != each.kind:
            return each.mistake("kind", f"{each.kind[:40]!r} is not a known kind; did you mean {meant!r}?")
    kinds = ", ".join(sorted({each.kind for each in objects}))[:200]
    has_owner = any(each.kind in OWNER_KINDS for each in objects)
    unannotated = f"; add one, or the annotation {names.PLACEMENT_ANNOTATION}" if has_owner else ""
    return BadInput(f"{source}: holds no {names.KIND}" + (f", only {kinds}" if kinds else "") + unannotated)


def _check_kind_and_metadata(found: Found) -> None:
    _check_fields(found, "", found.data, _OBJECT_FIELDS)
    for key in ("apiVersion", "metadata", "spec"):
        if found.data.get(key) is None:
            raise found.mistake(key, "is required")
    if (version := found.data["apiVersion"]) != names.API_VERSION:
        raise found.mistake(
            "apiVersion", f"{described(version)} is not known; did you mean {names.API_VERSION!r}?"
        )

    metadata = _mapping(found, "metadata", found.data["metadata"])
    _check_fields(found, "metadata.", metadata, _METADATA_FIELDS)
    if not metadata.get("name") and not isinstance(metadata.get("generateName"), str):
        raise found.mistake("metadata.name", "is required")
    _check_names(found)
    for key in ("labels", "annotations"):
        for label, value in _mapping(found, f"metadata.{key}", metadata.get(key) or {}).items():
            if not isinstance(value, str | None):
                problem = f"expected text, not {described(value)} (put it in quotes)"
                raise found.mistake(f"metadata.{key}.{label}", problem)


def _check_names(found: Found) -> None:
    for key in ("name", "namespace"):
        if (value := found.metadata.get(key)) and not is_object_name(value):
            raise found.mistake(f"metadata.{key}", f"{described(value)} {_NO_NAME}")


def _mapping(found: Found, path: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise found.mistake(path, f"expected a mapping, not {described(value)}")
    return value


def _check_fields(found: Found, prefix: str, data: Mapping[str, Any], known: Collection[str]) -> None:
    for key in data:
        if key not in known:
            raise found.mistake(prefix + key[:80], f"unknown field; {suggestion(key, known)}")
