"""From a spec and an inventory to a checked plan, or a refusal."""

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.assembly import assemble
from rlplacement.planner.checker import violations
from rlplacement.planner.domains import DomainTree
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.request import Request
from rlplacement.planner.search import search
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Inventory


def plan(spec: PlacementSpec, inventory: Inventory, previous: Previous | None = None) -> Plan | Refusal:
    """Raises InvalidSpec if the spec contradicts itself."""
    validate(spec, inventory.levels)
    tree = DomainTree(inventory.levels, (host for host in inventory.hosts if spec.use_head or not host.head))
    request = Request(spec, tree, previous)
    found = search(request)
    if found.placement is None:
        return Refusal("the job does not fit", found.proved)
    fewest = dict(zip(tree.levels, found.problem.bounds.job_domains[1:], strict=True))
    result = assemble(request, found.placement, optimal=found.proved, fewest=fewest)
    if problems := violations(spec, inventory, result, previous):
        raise AssertionError(f"the planner made an invalid plan: {'; '.join(problems[:3])}")
    return result
