"""Plans in a form that fits on a line of a table."""

from itertools import groupby

from rlplacement.api.plan import Plan
from rlplacement.planner import Refusal, plan

HOST = {"required": "host"}
RACK = {"required": "rack"}


def planned(spec, cluster, previous=None):
    outcome = plan(spec, cluster, previous)
    assert isinstance(outcome, Plan), outcome.reason
    return outcome


def refused(spec, cluster, previous=None):
    outcome = plan(spec, cluster, previous)
    assert isinstance(outcome, Refusal), sketch(outcome)
    return outcome


def part(made, name):
    return next(each for each in made.components if each.name == name)


def hosts_of(made, name):
    return [made.hosts[worker.host].name for worker in part(made, name).workers]


def devices_of(made, name):
    return [(made.hosts[worker.host].name, *worker.gpus) for worker in part(made, name).workers]


def sketch(made):
    """By component: `r0-h0*4 r0-h1*2 | r1-h0*6` is two replicas of six ranks, in rank order."""

    def replica(workers):
        runs = [(host, len(list(same))) for host, same in groupby(worker.host for worker in workers)]
        return " ".join(made.hosts[host].name + (f"*{count}" if count > 1 else "") for host, count in runs)

    return {
        each.name: " | ".join(replica(workers) for _, workers in groupby(each.workers, lambda w: w.replica))
        for each in made.components
    }


def groups_of(made):
    """By key, each bundle as (host name, GPUs, cpu, memory, custom)."""
    return {
        group.key: [(made.hosts[each.host].name, *each[1:]) for each in group.bundles]
        for group in made.groups
    }
