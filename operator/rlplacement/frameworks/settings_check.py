"""Compares what a framework's settings need with where the plan has put each rank."""

import logging
from collections.abc import Callable

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.names import HOST_LEVEL
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.frameworks.gpu_bundles import component_for, gpu_bundles
from rlplacement.frameworks.segments import is_split, remedy, spec_of
from rlplacement.importer.needs import ComponentNeed, Needs, SegmentNeed

# A component may also have the name that its framework has for it, such as that of one of verl's pools.
_OTHER_NAMES = {
    "actor": ("train",),
    "train": ("actor", "policy", "global_pool", "trainer_pool"),
    "reward": ("reward_pool",),
    "teacher": ("teacher_pool",),
}

logger = logging.getLogger("rlplacement")


def check_settings(placement: Placement, framework: str, read: Callable[[], Needs]) -> Needs | None:
    """Raises what would stop the job or break a required level, and logs what would only slow it down.

    Settings that `read` can't make sense of are left for the framework to judge.
    """
    try:
        needs = read()
    except InvalidSpec as error:
        logger.warning("%s's settings were not checked against %s: %s", framework, placement.name, error)
        return None
    problems = []
    for need in needs.components:
        # Colocated engines run on the trainers' GPUs, so they need no component unless they outnumber those.
        first = needs.components[0]
        component = component_named(placement, first if need.colocated and need.gpus <= first.gpus else need)
        by_id = {node.node_id: node for node in component.nodes}
        nodes = [by_id[bundle.node_id] for bundle in gpu_bundles(component)]
        if len(nodes) < need.gpus or (len(nodes) > need.gpus and not need.colocated):
            text = (
                f"{framework}'s settings ask for {need.gpus} GPUs, and {component.name} has {len(nodes)}: "
                f"give it `replicas: {need.replicas}, workers: {need.workers}`, or change {need.origin}"
            )
            if len(nodes) < need.gpus:
                problems.append(text)
                continue
            logger.warning(text)
        for segment in need.segments:
            # Hosts with no label at a level may well be close, so they are not held against the job.
            known = all(node.domains.get(segment.level) for node in nodes)
            if known and is_split(nodes[: need.gpus], segment.size, segment.level):
                problems += _report_split(placement, component, segment)
    if problems:
        raise PlacementError("; ".join(dict.fromkeys(problems)))
    return needs


def component_named(placement: Placement, need: ComponentNeed) -> Component:
    for name in (need.name, *_OTHER_NAMES.get(need.name, ())):
        if name in placement:
            return placement[name]
    if need.role == "Other" or need.name in ("ref", "critic"):
        raise PlacementError(
            f"placement {placement.name!r} needs a component named {need.name}, with {need.gpus} GPUs "
            f"for {need.origin}"
        )
    return component_for(placement, need.role, need.name)


def _report_split(placement: Placement, component: Component, segment: SegmentNeed) -> list[str]:
    wanted = spec_of(placement, component.name)
    kind = "required" if segment.required else "preferred"
    text = (
        f"the plan puts a run of {segment.size} GPUs of {component.name} on more than one {segment.level} "
        f"({segment.origin}): {remedy(wanted, segment.size, segment.level, kind)}"
    )
    # A framework's "node" that holds no parallel group is only a way to count ranks.
    only_a_node = (
        segment.level == HOST_LEVEL and segment.origin.startswith("a node:") and ";" not in segment.origin
    )
    if segment.required and not only_a_node:
        return [text]
    constraints = [(each.size, each) for each in wanted.segments] + [(wanted.workers, wanted.topology)]
    # The plan itself reports a preference that it could not meet.
    if not any(
        each and (size, each.preferred) == (segment.size, segment.level) for size, each in constraints
    ):
        logger.warning(text)
    return []
