"""A plan as plain data, for `-o json` and `-o yaml`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.summary import domains_spanned
from rlplacement.topology.inventory import Host


def plan_summary(plan: Plan) -> dict[str, Any]:
    return {
        "optimal": plan.optimal,
        "domains": domains_spanned(plan),
        "lowerBound": dict(plan.fewest_domains),
        "brokenPreferences": list(plan.broken_preferences),
        "groups": len(plan.groups),
        "components": [
            {
                "name": each.name,
                "role": each.role,
                "workers": len(each.workers),
                "pool": each.pool,
                "gpuRange": each.gpu_range,
                "domains": domains_spanned(plan, each.name),
            }
            for each in plan.components
        ],
    }


def rank_rows(
    plan: Plan, hosts: Sequence[Host] = (), broken: Collection[str] | None = None
) -> Iterator[dict[str, Any]]:
    """A row's `host` is the node. If `hosts` are pods, GPU numbers continue from one to the next on it."""
    pod_groups = {host.name: host.worker_group for host in hosts if host.worker_group}
    offsets = _gpu_offsets(hosts) if pod_groups else {}
    extras = [_about_pod(host, pod_groups) for host in plan.hosts]
    for component in plan.components:
        for worker in component.workers:
            row = {"component": component.name, "replica": worker.replica, "rank": worker.rank}
            if worker.host is None:
                row.update(host=None, gpus=[])
            else:
                host = plan.hosts[worker.host]
                gpus = [offsets.get(host.name, 0) + gpu for gpu in worker.gpus]
                row.update(host=host.node, gpus=gpus, **extras[worker.host])
            if broken is not None:
                row["broken"] = worker.group is not None and plan.groups[worker.group].key in broken
            yield row


def _about_pod(host: PlannedHost, pod_groups: Mapping[str, str]) -> dict[str, Any]:
    if host.name in pod_groups:
        return {"workerGroup": pod_groups[host.name], "podOnNode": int(host.name.rpartition("/")[2])}
    return {} if host.name == host.node else {"pod": host.name}


def _gpu_offsets(hosts: Sequence[Host]) -> dict[str, int]:
    taken: Counter[str] = Counter()
    offsets = {}
    for host in hosts:
        offsets[host.name] = taken[host.node]
        taken[host.node] += host.gpus
    return offsets
