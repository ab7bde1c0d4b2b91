"""Specs on which the command line and the API server must agree."""

import copy
import random


def job(*components, **fields):
    return {"clusterRef": {"name": "ray"}, "components": list(components or [part()]), **fields}


def part(name="train", **fields):
    return {"name": name, "workers": 8, "resources": {"gpu": 1}, **fields}


def needing(**resources):
    return job(part(resources=resources))


def manual(pool=None, **fields):
    return job(part(pool="main", **fields), strategy="Manual", pools=[{"name": "main", **(pool or {})}])


def segments(*sizes):
    return job(part(workers=12, segments=[{"size": size, "required": "rack"} for size in sizes]))


def selecting(**requirement):
    return job(part(nodeSelector={"matchExpressions": [{"key": "gpu", **requirement}]}))


def buffer(**fields):
    return {"name": "buffer", "perHostOf": "train", **fields}


def near(name, target):
    return {"name": name, "near": {"component": target, "preferred": "host"}}


ACCEPTED = {
    "least": job({"name": "a"}),
    "whole": job(
        part(segments=[{"size": 4, "required": "host"}, {"size": 8, "required": "rack"}]),
        part(
            "rollout",
            replicas=2,
            topology={"required": "block", "preferred": "rack"},
            spread={"preferred": "rack"},
            nodeSelector={"matchLabels": {"nvidia.com/gpu.product": "GB200"}},
        ),
        near("env", "rollout") | {"replicas": 32},
        buffer(resources={"cpu": 8, "memory": "64Gi"}),
        topology={"required": "zone", "maxHostsPer": {"rack": 16}},
        repair={"replan": False, "gracePeriodSeconds": 0},
        maxWorkersPerHost=64,
    ),
    "fraction": needing(gpu=0.25),
    "quantities": needing(gpu="1", cpu="500m", memory="64G", custom={"disk": "2", "share": 0.5}),
    "numbers": needing(gpu=2.0, cpu=1.5, memory=1e9),
    "nulls": job(part(replicas=None, segments=None, topology=None), pools=None),
    "range": manual({"hosts": 3, "gpusPerHost": 4}, gpuRange="0-3, 8-11"),
    "range as a number": manual(workers=1, gpuRange=3),
    "amended pool": job(pools=[{"name": "train", "exclusive": "rack"}]),
    "colocated": job(part(), part("rollout"), strategy="Colocate", pools=[{"name": "main"}]),
    "selector": selecting(operator="In", values=["a"]),
    "most workers": job(part(replicas=512, workers=512)),
    "most components": job(part("c0"), *(near(f"c{i}", "c0") for i in range(1, 64))),
}

REFUSED_BY_SCHEMA = {
    "no cluster": {"components": [part()]},
    "no components": job(components=[]),
    "too many components": job(*(part(f"c{i}") for i in range(65))),
    "too many workers": job(part(replicas=512, workers=512), {"name": "one"}),
    "unknown field": job(part(replica=2)),
    "unknown strategy": job(strategy="Spread"),
    "bad name": job(part("a b")),
    "same name": job(part(), part()),
    "same pool": job(pools=[{"name": "train"}, {"name": "train"}]),
    "no workers": job(part(workers=0)),
    "quoted count": job(part(workers="8")),
    "not a quantity": needing(memory="64 GB"),
    "negative": needing(cpu=-1),
    "negative as text": needing(cpu="-1"),
    "boolean quantity": needing(gpu=True),
    "gpu and a half": needing(gpu=1.5),
    "too many gpus": needing(gpu=2048),
    "empty constraint": job(part(topology={})),
    "segment with no level": job(part(segments=[{"size": 4}])),
    "segment of no size": segments(0),
    "segment and workers": segments(5),
    "segment and segment": segments(4, 6),
    "In with no values": selecting(operator="In"),
    "Exists with values": selecting(operator="Exists", values=["a"]),
    "near nothing": job(near("env", "absent")),
    "near itself": job(near("env", "env")),
    "near a buffer": job(part(), buffer(), near("env", "buffer")),
    "per host of nothing": job(buffer()),
    "per host with replicas": job(part(), buffer(replicas=2)),
    "range without Manual": job(part(gpuRange="0-7")),
    "range that is none": manual(gpuRange="0..7"),
    "unknown pool": job(part(pool="other"), strategy="Manual", pools=[{"name": "main"}]),
    "pool not generated": job(pools=[{"name": "main"}]),
}

REFUSED_BY_WEBHOOK = {
    "unknown level": job(topology={"required": "row"}),
    "preferred wider than required": job(part(topology={"required": "rack", "preferred": "zone"})),
    "needs nothing": needing(cpu=0),
    "gpu and a half as text": needing(gpu="1500m"),
    "list as a quantity": needing(cpu=[1]),
    "Ray's own resource": needing(custom={"GPU": 1}),
    "cycle": job(near("a", "b"), near("b", "a")),
    "range backwards": manual(gpuRange="7-0"),
    "range too short": manual(gpuRange="0-3"),
    "range past the pool": manual({"hosts": 1, "gpusPerHost": 4}, gpuRange="0-7"),
}

_REPEATED = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(4))
# The text of the annotation `rlplacement.io/placement`, and how the refusal of it starts.
BAD_ANNOTATIONS = {
    "empty": ("# Nothing yet.\n", "is empty"),
    "a name": ("grpo", "expected a placement's spec as a YAML mapping, not the text 'grpo'"),
    "a tab": ("components:\n\t- name: a", "line 2: not valid YAML: indent with spaces"),
    "two documents": ("components: [{name: a}]\n---\nlayout: Single", "holds 2 YAML documents"),
    "a whole object": ("kind: RLPlacement\nspec: {}", "spec: write only the fields that are below it"),
    "another cluster": ("{clusterRef: {name: theirs}, components: [{name: a}]}", "spec.clusterRef: leave it"),
    "a key twice": ("components: [{name: a, name: b}]", "line 1: components[0].name: duplicate key"),
    "unknown field": ("components: [{name: a, replica: 2}]", "spec.components[0].replica: unknown field"),
    "no workers": ("components: [{name: a, workers: 0}]", "spec.components[0].workers: must be at least 1"),
    "unknown level": (
        "{components: [{name: a}], topology: {required: row}}",
        "spec.topology.required: there",
    ),
    "aliases": (f"a0: &a0 x\n{_REPEATED}", "line 5: a4[7]: its aliases expand to too much data"),
}

_VALUES = [
    *(
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        4,
        16,
        0.5,
        1.5,
        2.0,
        10**6,
        10**15,
        [],
        {},
        ["a"],
        "",
        "1",
        "0-7",
        "250m",
        "1Gi",
    ),
    *("host", "rack", "zone", "train", "rollout", "main", "Manual", "Colocate", "RayDefault", "Exists"),
]
_ADDITIONS = {
    "strategy": ["Manual", "Colocate", "RayDefault"],
    "envStrategy": ["DeviceColocate"],
    "pools": [[], [{"name": "main"}], [{"name": "rollout", "gpusPerHost": 2}]],
}


def variations(count):
    """Small accepted specs, each with a value or two changed at random."""
    seeds = [spec for name, spec in ACCEPTED.items() if not name.startswith("most")]
    for seed in range(count):
        rng = random.Random(seed)
        spec = copy.deepcopy(rng.choice(seeds + [ACCEPTED["whole"]] * 5))
        for _ in range(rng.choice([1, 1, 2])):
            if rng.random() < 0.3:
                key = rng.choice(list(_ADDITIONS))
                spec[key] = copy.deepcopy(rng.choice(_ADDITIONS[key]))
            else:
                holder, key = rng.choice(list(_places(spec)))
                holder[key] = copy.deepcopy(rng.choice(_VALUES))
        yield spec


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
