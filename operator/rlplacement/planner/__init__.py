"""Plans a job on an inventory of hosts. Pure: no Kubernetes, no Ray, no clock.

`planning` runs these stages in order:

    validation    rejects a spec that contradicts itself
    inputs/       lays the job out on its pools, and the hosts as a tree of domains
    problem/      reduces every strategy and constraint to units and ties, with a cost and its bounds
    search        tries greedy/, then exact/ if the bounds are not met; both use rank_order/
    assembly/     writes the placement found as a plan; if there is none, refusal/ says why
    checker/      judges the plan, with no logic in common with the rest

`ray_default` cuts a RayDefault job down to what needs planning, and `outcome` has the types that callers see.

Words of the planner's own, each defined in the module beside it:

    member, follower, spot    inputs.footprint    a component of fixed size; a `perHostOf` one; a GPU to fill
    depth, region             inputs.domains      a level as a number; some hosts
    unit, tie                 problem.units       workers that share a host; units that share a domain
    kind                      problem.rules       all that a unit asks of a host
    nest, shape, run          problem.nesting     a tie with those in it; nests that are alike; a uniform nest
    placement                 problem.cost        a host for each worker, not yet cut into bundles

The same input must give the same plan: limit a search by work done, and let no choice depend on the order
of the inventory or of a set of strings.
"""

from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.planning import plan
from rlplacement.planner.validation import validate

__all__ = ["Previous", "Refusal", "plan", "validate"]
