"""Places a job with Kueue's own code, in each of the forms in which a user could write it for Kueue."""

import json
import math
import shutil
from collections import defaultdict
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

from e2e.cluster import programs
from e2e.queues.kueue import PROGRAM
from tests.affinity import HOSTNAME_KEY
from tests.clusters import LABEL_KEYS, node
from tests.planning.brute_force import is_valid
from tests.planning.cost import packings
from tests.planning.ranges import pool_gpus

SOURCE = Path(__file__).with_name("kueue_tas.go")
# Kueue 0.19 allows this many pod sets in a workload, which is more than earlier versions do.
MOST_POD_SETS = 18


class Form(NamedTuple):
    # A pod set for each replica, if there are few enough. Otherwise replicas are slices of one pod set.
    by_replica: bool
    # A pod takes as much of a host as its replica allows. Otherwise it is a host segment, or one worker.
    large_pods: bool
    # The level that each pod set prefers: the narrowest that can hold its slices, the zone, or none.
    prefers: str | None
    # The components go by the size of what must share a rack, or by their total, the largest first.
    order: str
    # This turns on the alpha gate TASBalancedPlacement.
    balanced: bool

    def __str__(self):
        pods = f"{'large' if self.large_pods else 'small'} pods"
        sets = "a pod set for each replica" if self.by_replica else "slices"
        prefers = f"{self.prefers or 'no'} level preferred"
        return ", ".join([sets, pods, prefers, self.order, *["balanced placement"] * self.balanced])


ORDERS = {
    "widest pieces first": lambda each: -_size_within(each, "rack"),
    "narrowest pieces first": lambda each: _size_within(each, "rack"),
    "largest component first": lambda each: -each.replicas * each.workers,
}
BOTH = (False, True)
FORMS = [Form(*each) for each in product(BOTH, BOTH, ("narrowest", "zone", None), ORDERS, BOTH)]


class Placed(NamedTuple):
    # This is None if Kueue refused the job, or gave pods that do not meet its constraints.
    assignment: dict | None
    seconds: float


def place(spec, cluster, forms=FORMS):
    """Returns what Kueue does in each form. Forms that come to the same request share one result."""
    largest = max(host.gpus for host in cluster.hosts)
    requests = {form: json.dumps(_request(spec, form, largest)) for form in forms}
    distinct = list(dict.fromkeys(requests.values()))
    problem = {
        "levels": [{"nodeLabel": key} for key in (*LABEL_KEYS.values(), HOSTNAME_KEY)],
        "nodes": [_node(host) for host in cluster.hosts],
        "forms": list(map(json.loads, distinct)),
    }
    results = json.loads(programs.call(_program(), input=json.dumps(problem)))
    placed, known = {}, {}
    for text, request, result in zip(distinct, problem["forms"], results, strict=True):
        # Many forms give the same pods, and judging those of a large job takes seconds.
        pods = repr(
            [sorted((each["name"], each["workersPerPod"]) for each in request["podSets"]), result["Assigned"]]
        )
        if pods not in known:
            known[pods] = _assignment(spec, cluster, request["podSets"], result["Assigned"])
        placed[text] = Placed(known[pods], result["Seconds"])
    return {form: placed[text] for form, text in requests.items()}


def _program():
    def make(folder):
        folder.mkdir()
        shutil.copy(SOURCE, folder)
        programs.go("-C", folder, "mod", "init", SOURCE.stem)
        programs.go("-C", folder, "get", f"{PROGRAM.module}@{PROGRAM.version}")
        programs.go("-C", folder, "build", "-mod=mod", *programs.GO_FLAGS, CGO_ENABLED="0")

    return programs.cached(SOURCE.stem, (PROGRAM.version, SOURCE.read_text()), make) / SOURCE.stem


def _node(host):
    body = node(host)
    body["metadata"]["labels"][HOSTNAME_KEY] = host.node
    body["status"]["allocatable"]["pods"] = "110"
    return body


def _size_within(component, level):
    return max((size for constraint, size in packings(component) if constraint.required == level), default=1)


def _request(spec, form, largest_host):
    few = sum(each.replicas for each in spec.components) <= MOST_POD_SETS
    pod_sets = []
    for each in sorted(spec.components, key=ORDERS[form.order]):
        per_pod = _size_within(each, "host")
        if form.large_pods and (larger := math.gcd(_size_within(each, "rack"), largest_host)) % per_pod == 0:
            per_pod = larger
        copies = each.replicas if form.by_replica and few else 1
        pods = each.replicas * each.workers // per_pod // copies
        asks = {
            "nvidia.com/gpu": int(each.resources.gpu * per_pod),
            "cpu": int(each.resources.cpu * per_pod * 1000),
        }
        pod_set = {
            "component": each.name,
            "workersPerPod": per_pod,
            "count": pods,
            "requests": {name: amount for name, amount in asks.items() if amount},
            "topologyRequest": _topology_request(each, per_pod, pods, form.prefers),
        }
        pod_sets += [pod_set | {"name": f"{each.name}-{copy}"} for copy in range(copies)]
    is_nested = any("podsetSliceRequiredTopologyConstraints" in each["topologyRequest"] for each in pod_sets)
    return {
        "gates": {"TASBalancedPlacement": form.balanced, "TASMultiLayerTopology": is_nested},
        "podSets": pod_sets,
    }


def _topology_request(component, per_pod, pods, prefers):
    sizes = {level: _size_within(component, level) // per_pod for level in LABEL_KEYS}
    rules = [(LABEL_KEYS[level], size) for level, size in sizes.items() if size > 1]
    slices = [{"topology": key, "size": size} for key, size in rules if size < pods]
    if whole := [key for key, size in rules if size == pods]:
        request = {"required": whole[-1]}
    elif prefers:
        request = {"preferred": rules[0][0] if rules and prefers == "narrowest" else LABEL_KEYS["zone"]}
    else:
        request = {"unconstrained": True}
    if len(slices) == 1:
        return request | {
            "podSetSliceRequiredTopology": slices[0]["topology"],
            "podSetSliceSize": slices[0]["size"],
        }
    return request | ({"podsetSliceRequiredTopologyConstraints": slices} if slices else {})


def _assignment(spec, cluster, pod_sets, assigned):
    """Kueue gives no ranks, so they are numbered here, with each rack's pieces on as few hosts as can be."""
    if assigned is None:
        return None
    hosts, components = (
        {host.node: host for host in cluster.hosts},
        {each.name: each for each in spec.components},
    )
    found = defaultdict(list)
    for each in pod_sets:
        counts = {one["Values"][-1]: one["Count"] * each["workersPerPod"] for one in assigned[each["name"]]}
        size = _size_within(components[each["component"]], "rack")
        for _, names in groupby(sorted(counts, key=lambda n: hosts[n].domains), lambda n: hosts[n].domains):
            found[each["component"]] += [
                hosts[name] for name in _in_pieces({n: counts[n] for n in names}, size)
            ]
    is_whole = all(len(found[name]) == each.replicas * each.workers for name, each in components.items())
    return dict(found) if is_whole and is_valid(spec, cluster.levels, found, pool_gpus(spec)) else None


def _in_pieces(left, size):
    need = size
    while left:
        enough = [name for name in left if left[name] >= need]
        name = min(enough, key=left.get) if enough else max(left, key=left.get)
        taken = min(need, left[name])
        yield from [name] * taken
        need, left[name] = need - taken or size, left[name] - taken
        if not left[name]:
            del left[name]
