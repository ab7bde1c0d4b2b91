"""From a spec and an inventory to a checked plan, or a refusal."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import ray_default
from rlplacement.planner.assembly.writing import assemble
from rlplacement.planner.checker import violations
from rlplacement.planner.inputs.request import Request, usable_tree
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.refusal.explanation import refuse
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.search import search
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Inventory


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes millions of small objects and no cycles, so Python's collector would only slow it."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@_collector_paused()
def plan(spec: PlacementSpec, inventory: Inventory, previous: Previous | None = None) -> Plan | Refusal:
    """Raises InvalidSpec if the spec contradicts itself."""
    validate(spec, inventory.levels)
    planner = _plan_for_ray if spec.strategy == "RayDefault" else _plan
    outcome = planner(spec, inventory, previous)
    if isinstance(outcome, Plan) and (problems := violations(spec, inventory, outcome, previous)):
        raise AssertionError(f"the planner made an invalid plan: {'; '.join(problems[:3])}")
    return outcome


def _plan(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, *, implied: bool = False
) -> Plan | Refusal:
    tree = usable_tree(spec, inventory)
    # This also keeps a job that is far too large from being laid out at all.
    if Shortages(spec, tree).of_totals():
        return refuse(spec, inventory, previous, proved=True, implied=implied)
    request = Request(spec, tree, previous)
    placement, proved, fewest = search(request)
    if placement is None:
        return refuse(spec, inventory, previous, proved=proved, implied=implied)
    result = assemble(request, placement, optimal=proved, fewest=dict(zip(tree.levels, fewest, strict=True)))
    if previous and previous.repair and (changed := _healthy_but_changed(spec, previous, result)):
        return Refusal(
            f"the healthy group {changed} cannot stay as it is, because one of its hosts is gone or the spec "
            "has changed, and a repair rebuilds only broken groups.",
            proved=False,
        )
    return result


def _healthy_but_changed(spec: PlacementSpec, previous: Previous, result: Plan) -> str | None:
    """A `perHostOf` replica's own group may go, since it follows its target."""
    followers = {each.name for each in spec.components if each.per_host_of}
    before = previous.plan
    needed = {
        worker.group for each in before.components if each.name not in followers for worker in each.workers
    }
    old, new = _contents(before), _contents(result)
    healthy = (group.key for at, group in enumerate(before.groups) if at in needed)
    return next((key for key in healthy if key not in previous.broken and old[key] != new.get(key)), None)


def _contents(of: Plan) -> dict[str, list[object]]:
    return {
        group.key: [(of.hosts[each.host].name, len(each.gpus), *each[2:]) for each in group.bundles]
        for group in of.groups
    }


def _plan_for_ray(spec: PlacementSpec, inventory: Inventory, previous: Previous | None) -> Plan | Refusal:
    bare, hosts = ray_default.unconstrained(spec), ray_default.without_twins(inventory)
    if Shortages(bare, usable_tree(spec, hosts)).find():
        return refuse(bare, hosts, None, proved=True, implied=True)
    if (buffers := ray_default.buffers_of(spec)) is None:
        return ray_default.left_to_ray(spec, inventory, None)
    outcome = _plan(buffers, hosts, Previous(previous.plan) if previous else None, implied=True)
    if isinstance(outcome, Refusal):
        return Refusal(outcome.reason, proved=False)
    return ray_default.left_to_ray(spec, inventory, outcome)
