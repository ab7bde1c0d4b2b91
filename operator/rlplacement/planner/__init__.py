"""Plans a job on an inventory of hosts. The planner is pure: it uses no Kubernetes, no Ray and no clock.

`planning.plan` runs these stages in order:

    validation    rejects a spec that contradicts itself; `limits` rejects a job that is too large to plan
    inputs/       indexes the spec, the hosts and the previous plan
    problem/      groups workers that must share a host into units, with constraints, a cost and its bounds
    search        assigns hosts with greedy/, then with patterns/ and exact/ if that fails or may do better
    like_gpus     searches again if that has put a replica on unlike GPUs
    assembly/     turns the assignment into a plan; if there is none, refusal/ explains why
    checker/      verifies the plan, with no logic in common with the stages above

That places a fixed number of replicas. `replicas/` builds on it, for surplus replicas, spare hosts and
partial repairs, and has the `plan` that other packages call. `pods/` plans on pods that have no node yet.

The same input must give the same plan. So a search is limited by a `budget` of work, never by time, and no
choice may depend on the order of the inventory or of a set of strings.
"""

import importlib
from typing import TYPE_CHECKING

from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.validation import validate

__all__ = ["Previous", "Refusal", "mend", "plan", "validate"]

if TYPE_CHECKING:
    from rlplacement.planner.replicas.mending import mend
    from rlplacement.planner.replicas.surplus import plan
else:
    # The search loads numpy, which a process that only validates, as the webhook does, can do without.
    def __getattr__(name: str) -> object:
        if module := {"mend": "mending", "plan": "surplus"}.get(name):
            return getattr(importlib.import_module(f"{__name__}.replicas.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
