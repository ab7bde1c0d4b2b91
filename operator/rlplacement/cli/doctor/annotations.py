"""The check that each RayJob or RayCluster has the placement that its annotation asks for."""

from collections.abc import Iterator
from functools import partial

from rlplacement.api import names
from rlplacement.api.annotation import annotated_owner_uid, placement_annotation, read_annotation
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spelling import counted, some
from rlplacement.cli.doctor.findings import ClusterObjects, Finding, Object, name_of, settings_of
from rlplacement.planner import validate


def check_annotations(objects: ClusterObjects) -> Finding:
    owners = list(_annotated(objects))
    if not owners:
        return Finding("ok", f"nothing has the annotation {names.PLACEMENT_ANNOTATION}")
    settings = settings_of(objects)
    if not settings.annotated_placements:
        return Finding(
            "warning",
            f"{names.PLACEMENT_ANNOTATION} is ignored on {some([name_of(each) for _, each in owners])}",
            "set the chart's annotatedPlacements.enabled, or write an RLPlacement for each",
        )
    placements = {name_of(each): each["metadata"] for each in objects.placements.result()}
    problems = []
    for kind, owner in owners:
        metadata, placement = owner["metadata"], placements.get(name_of(owner))
        try:
            check = partial(validate, levels=settings.level_names)
            read_annotation(placement_annotation(metadata), kind, metadata["name"], validate=check)
        except InvalidSpec as error:
            problems.append(f"{kind} {name_of(owner)} ({error})")
            continue
        if placement is None:
            problems.append(f"{kind} {name_of(owner)} (it has no {names.KIND} yet)")
        elif annotated_owner_uid(placement) != metadata["uid"]:
            problems.append(f"{kind} {name_of(owner)} (another {names.KIND} has its name)")
    if problems:
        return Finding(
            "warning",
            f"not in force: {some(problems)}",
            "`kubectl describe` on that object shows the operator's Events",
        )
    return Finding("ok", f"{counted(len(owners), 'placement')} made from {names.PLACEMENT_ANNOTATION}")


def _annotated(objects: ClusterObjects) -> Iterator[tuple[str, Object]]:
    for kind, found in (("RayJob", objects.ray_jobs), ("RayCluster", objects.ray_clusters)):
        for each in found.result():
            metadata = each["metadata"]
            if placement_annotation(metadata) is not None and not metadata.get("deletionTimestamp"):
                yield kind, each
