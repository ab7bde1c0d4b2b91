"""Counts the domains that a plan spans, and summarises it for the status."""

from collections.abc import Hashable

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan
from rlplacement.api.rows import NONE
from rlplacement.api.status import ComponentStatus, PlanStatus


def closest_domain(host: str, domains: tuple[str | None, ...], depth: int) -> Hashable:
    """A value that is equal for two hosts only if they are known to share a domain at this depth.

    A host with no label at this depth falls back to its next narrower domain, and finally to its own name.
    """
    for known in range(depth, len(domains)):
        if domains[known] is not None:
            return domains[: known + 1]
    return host


def domains_spanned(plan: Plan, component: str | None = None) -> dict[str, int]:
    """The number of domains that the job, or one component, uses at each level and at `host`."""
    components = [each for each in plan.components if component in (None, each.name)]
    if component is not None and not components:
        raise KeyError(f"the plan has no component {component!r}")
    used = set().union(*(each.rows.column("host").numbers for each in components)) - {NONE}
    hosts = [plan.hosts[position] for position in used]
    return {
        level: len({closest_domain(host.name, host.domains, depth) for host in hosts})
        for depth, level in enumerate((*plan.levels, HOST_LEVEL))
    }


def summarise(plan: Plan, generation: int, revision: int) -> PlanStatus:
    return PlanStatus(
        generation=generation,
        revision=revision,
        workers=sum(len(component.workers) for component in plan.components),
        gpus=sum(map(len, plan.bundles.column("gpus").cells())),
        groups=len(plan.groups),
        domains=domains_spanned(plan),
        optimal=plan.optimal,
        components=tuple(
            ComponentStatus(
                name=each.name, workers=len(each.workers), domains=domains_spanned(plan, each.name)
            )
            for each in plan.components
        ),
    )
