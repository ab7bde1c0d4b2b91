"""Holds what the planner says against what is known to be best."""

from collections import Counter
from itertools import chain

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.ranges import format_ranges
from rlplacement.cli.plan import as_manual
from rlplacement.planner import plan, validate
from rlplacement.planner.outcome import Refusal
from tests.planning.brute_force import best_cost, is_valid
from tests.planning.cost import assignment_of, cost_of_plan
from tests.planning.ranges import pool_gpus
from tests.planning.tiny import tiny

OPTIMAL, WORSE, REFUSED, IMPOSSIBLE = "optimal", "worse", "refused", "impossible"


def verdict(spec, outcome, best):
    """How an outcome compares with the least cost, `best`. An untrue claim is an AssertionError."""
    if isinstance(outcome, Refusal):
        assert outcome.reason
        assert best is None or not outcome.proved, f"called impossible, yet {best} exists: {outcome.reason}"
        return IMPOSSIBLE if best is None else REFUSED
    found = cost_of_plan(spec, outcome)
    assert best is not None, f"found {found} where no plan should exist"
    assert found >= best, f"{found} beats the supposed optimum {best}"
    assert found == best or not outcome.optimal, f"{found} is called optimal, yet {best} exists"
    bounds = tuple(outcome.fewest_domains[level] for level in (*outcome.levels, "host"))
    assert all(bound <= used for bound, used in zip(bounds, best.job_domains, strict=True)), (bounds, best)
    return OPTIMAL if found == best else WORSE


def as_spaced_out(spec, made):
    """The spec with the plan's own ranges, if the planner has not laid its spread replicas end to end."""
    is_end_to_end = all(
        each.gpu_range == (format_ranges(dict.fromkeys(chain(*pool_gpus(spec).get(each.name, ())))) or None)
        for each in made.components
    )
    has_spread = any(each.spread for each in spec.components)
    return as_manual(spec, made) if has_spread and not is_end_to_end else None


def brute_force_verdict(spec, inventory):
    outcome = plan(spec, inventory)
    refused = isinstance(outcome, Refusal)
    if not refused and (spaced := as_spaced_out(spec, outcome)):
        _, end_to_end = best_cost(spec, inventory) or ((), None)
        assert not outcome.optimal
        assert end_to_end is None or cost_of_plan(spec, outcome) <= end_to_end
        spec = spaced
    if not refused:
        hosts = {host.name: host for host in inventory.hosts}
        assignment = {
            name: [hosts[each.name] for each in own] for name, own in assignment_of(outcome).items()
        }
        assert is_valid(spec, inventory.levels, assignment, pool_gpus(spec))
    claimed = outcome.proved if refused else outcome.optimal
    if claimed and any(each.near or each.per_host_of for each in spec.components):
        _, best = best_cost(spec, inventory, widely=True) or ((), None)
        found = None if refused else cost_of_plan(spec, outcome, count_per_host=True)
        assert found == best, f"{found} is called final, yet on a wider reading {best} exists"
    _, best = best_cost(spec, inventory) or ((), None)
    return verdict(spec, outcome, best)


def consistent_tiny_cases(seeds, plain=False):
    """`(seed, spec, inventory)` for each seed whose spec does not contradict itself."""
    for seed in seeds:
        spec, inventory = tiny(seed, plain)
        try:
            validate(spec, inventory.levels)
        except InvalidSpec:
            continue
        yield seed, spec, inventory


def tally(judge, seeds):
    """The number of seeds with each verdict, and the seeds whose verdict falls short."""
    verdicts = {}
    for seed in seeds:
        try:
            verdicts[seed] = judge(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return Counter(verdicts.values()), {
        seed: each for seed, each in verdicts.items() if each in (WORSE, REFUSED)
    }
