"""Seeded jobs that use every feature, on clusters small enough for brute force."""

import math
import random
from dataclasses import replace
from itertools import count

from rlplacement.api.ranges import format_ranges
from tests.clusters import GIB, component, host, inventory, job
from tests.planning.brute_force import same_host_sets

_LEVELS = ("zone", "block", "rack", "host")
_MOST_ASSIGNMENTS = 2500


def tiny(seed, plain=False):
    """`plain` keeps to what the oracle knows. Some specs contradict themselves, as users' do."""
    for attempt in count():
        draw = random.Random(f"tiny {seed} {attempt}")
        hosts = [_host(draw, index, plain) for index in range(draw.randint(2, 5))]
        spec = _job(draw, plain)
        sets = same_host_sets(spec)
        enough = sum(gpus for _, gpus in sets) <= sum(each.gpus for each in hosts)
        if enough and len(sets) > 1 and len(hosts) ** len(sets) <= _MOST_ASSIGNMENTS:
            return spec, inventory(*(hosts if plain else _sharing_nodes(draw, hosts)))
    raise AssertionError


def _host(draw, index, plain):
    place = {"zone": draw.choice("yyyyz"), "block": draw.choice("aab"), "rack": draw.choice("pq")}
    fields = {"labels": {"tier": draw.choice(["fast", "fast", "slow"])}, "head": draw.random() < 0.04}
    if not plain:
        place = {level: None if draw.random() < 0.06 else name for level, name in place.items()}
        fields["custom"] = {"disk": draw.choice([0, 1, 2, 4])}
    cpu, memory = draw.choice([2, 3, 4, 16, 16]), draw.choice([4, 8, 64]) * GIB
    return host(f"h{index}", draw.choice([0, 1, 2, 2, 3, 4, 4, 8]), cpu=cpu, memory=memory, **place, **fields)


def _sharing_nodes(draw, hosts):
    """Some hosts of one rack are pods on one Kubernetes node, and so are not apart."""
    first = {}
    return [replace(h, node=first.setdefault(h.domains, h.node)) if draw.random() < 0.6 else h for h in hosts]


def _packing(draw):
    wide, narrow = sorted(draw.sample(range(4), 2))
    level = draw.choice(["block", "rack", "rack", "host", "host"])
    both = {"required": _LEVELS[wide], "preferred": _LEVELS[narrow]}
    return draw.choice([{"required": level}, {"preferred": level}, both])


def _spread(draw):
    wide, narrow = sorted(draw.sample(range(4), 2))
    level = draw.choice(_LEVELS)
    both = {"preferred": _LEVELS[wide], "required": _LEVELS[narrow]}
    return draw.choice([{"required": level}, {"preferred": level}, {"preferred": level}, both])


def _component(draw, name, plain):
    workers, replicas = draw.choice([1, 1, 2, 2, 3, 4, 4, 6]), draw.choice([1, 1, 2, 2, 3])
    gpu = draw.choice([1, 1, 1, 2] if plain else [1, 1, 1, 1, 2, 0.5, 0.25, 0.3])
    fields = {"cpu": draw.choice([0, 0, 0.5, 1, 2]), "memory": draw.choice([0, 0, 0, 3 * GIB])}
    if name == "env" and draw.random() < 0.6:
        gpu, fields["cpu"] = 0, 1
    if draw.random() < 0.4:
        fields["topology"] = _packing(draw)
    sizes = [size for size in (2, 3, 4) if workers % size == 0 and size < workers]
    if sizes and draw.random() < 0.6:
        fields["segments"] = [{"size": draw.choice(sizes), **_packing(draw)}]
    if replicas > 1 and draw.random() < 0.35:
        fields["spread"] = _spread(draw)
    if draw.random() < 0.1:
        fields["nodeSelector"] = {"matchLabels": {"tier": "fast"}}
    if not plain and draw.random() < 0.08:
        fields["custom"] = {"disk": draw.choice([0.5, 1])}
    return component(name, workers=workers, replicas=replicas, gpu=gpu, **fields)


def _job(draw, plain):
    names = [
        "train",
        *(name for name, odds in [("critic", 0.1), ("rollout", 0.8), ("env", 0.4)] if draw.random() < odds),
    ]
    components = [_component(draw, name, plain) for name in names]
    fields = {}
    if draw.random() < 0.25:
        cap = {"maxHostsPer": {draw.choice(["rack", "block"]): draw.randint(1, 2)}}
        fields["topology"] = draw.choice([_packing(draw), {"required": "zone"}, cap])
    if draw.random() < 0.1:
        fields["maxWorkersPerHost"] = draw.randint(2, 4)
    fields["useHead"] = draw.random() < 0.3
    if not plain:
        _add_peers(draw, components)
        fields |= _pool_fields(draw, components)
        fields["layout"] = draw.choice(["PerReplica", "PerReplica", "PerHost", "Single"])
    return job(*components, **fields)


def _add_peers(draw, components):
    last, target = components[-1], draw.choice(components)
    small = all(each["workers"] * each["replicas"] <= 4 for each in (last, target))
    if last is not target and small and draw.random() < 0.4:
        last["near"] = {"component": target["name"], **_packing(draw)}
    if draw.random() < 0.2:
        components.append(component("buffer", perHostOf="train", cpu=1, memory=draw.choice([0, 2 * GIB])))


def _pool_fields(draw, components):
    strategy = draw.choice(["Disaggregate", "Disaggregate", "Colocate", "Manual"])
    fields = {"strategy": strategy}
    pools = {"Disaggregate": ["train", "rollout"], "Colocate": ["main"], "Manual": ["one", "two"]}[strategy]
    if strategy == "Manual":
        for each in components:
            each["pool"] = draw.choice(["one", "one", "two"])
            if each["resources"].get("gpu"):
                each["gpuRange"] = _range(draw, each)
        pools = sorted({each["pool"] for each in components})
    elif {"env", "rollout"} <= {each["name"] for each in components} and draw.random() < 0.5:
        fields["envStrategy"] = "DeviceColocate"
    elif len(components) == 1:
        pools = pools[:1]
    shapes = [{}] * 4 + [
        {"gpusPerHost": 2},
        {"gpusPerHost": 2, "hosts": 3},
        {"exclusive": "host"},
        {"exclusive": "rack"},
    ]
    entries = [{"name": name, **draw.choice(shapes)} for name in pools]
    return fields | {"pools": [each for each in entries if strategy == "Manual" or len(each) > 1]}


def _range(draw, each):
    gpu, workers = each["resources"]["gpu"], each["workers"] * each["replicas"]
    run = each["workers"] if "required" in each.get("spread", ()) else workers
    demand = workers * gpu if gpu >= 1 else workers // run * math.ceil(run / int(1 / gpu))
    start, gap_at, gap = draw.choice([0, 0, 1, 2]), draw.choice([2, 4]), draw.choice([0, 0, 2])
    return format_ranges(start + index + gap * (index >= gap_at) for index in range(demand))
