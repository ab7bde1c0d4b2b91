"""Seeded jobs with their clusters. Each generator maps a seed to `(spec, inventory)`."""

import random
from dataclasses import replace

from tests.clusters import LABEL_KEYS, component, host, inventory, job


def fragmented(seed):
    """A segmented trainer and up to 8 rollout replicas, at 35 to 90% of the free GPUs of up to 30 hosts."""
    draw = random.Random(f"fragmented {seed}")
    while True:
        size = draw.choice([4, 4, 8, 8, 8, 16] if draw.random() < 0.2 else [4, 8])
        cpu = draw.choice([0, 0, 0, 1, 2, 4])
        hosts = _partly_used_hosts(draw, size, tight_cpu=cpu > 1)
        free = sum(each.gpus for each in hosts)
        target = draw.uniform(0.35, 0.9) * free
        rollout = _rollout(draw, size, min(cpu, 1))
        left = target - rollout["replicas"] * rollout["workers"] * rollout["resources"]["gpu"]
        # On odd seeds the replicas take a large part, so that the two compete for the same racks.
        if len(hosts) > 30 or left < target / 5 or (seed % 2 and left > target * 0.6):
            continue
        spec = job(_trainer(draw, size, cpu, left), rollout, **_job_fields(draw))
        if _is_busy(spec, hosts):
            return spec, inventory(*hosts)


def mixed(seed):
    """Two to four components, any with replicas, on hosts of several sizes, some without a label."""
    draw = random.Random(f"mixed {seed}")
    while True:
        size = draw.choice([4, 8])
        hosts = [
            _varied(draw, each) for each in _partly_used_hosts(draw, size, tight_cpu=draw.random() < 0.4)
        ]
        trainer = _trainer(draw, size, draw.choice([0, 1, 2]), draw.randint(8, 48))
        components = [trainer | {"replicas": draw.choice([1, 1, 2, 3])}]
        for name in ("rollout", "eval")[: draw.randint(1, 2)]:
            components.append(_rollout(draw, size, draw.choice([0, 1, 3])) | {"name": name})
            if draw.random() < 0.2:
                components[-1]["nodeSelector"] = {"matchLabels": {"tier": "fast"}}
            if components[-1].get("spread") == {"preferred": "rack"}:
                components[-1]["spread"] = {"preferred": "block"}
        if draw.random() < 0.3:
            components.append(component("env", replicas=draw.randint(1, 24), cpu=draw.choice([1, 2, 4])))
        spec = job(*components, maxWorkersPerHost=draw.choice([None] * 5 + [size]), **_job_fields(draw))
        if len(hosts) <= 30 and _is_busy(spec, hosts):
            return spec, inventory(*hosts)


def _is_busy(spec, hosts):
    demand = sum(each.replicas * each.workers * each.resources.gpu for each in spec.components)
    free = sum(each.gpus for each in hosts)
    return 0.35 * free <= demand <= 0.9 * free


def _varied(draw, each):
    domains = (*each.domains[:-1], None) if draw.random() < 0.05 else each.domains
    labels = {**each.labels, "tier": draw.choice(["fast", "fast", "slow"])}
    if domains[-1] is None:
        del labels[LABEL_KEYS["rack"]]
    return replace(each, gpus=each.gpus * draw.choice([1] * 9 + [2]), domains=domains, labels=labels)


def _partly_used_hosts(draw, size, tight_cpu):
    zones, idle = draw.choice([1, 1, 1, 2]), draw.uniform(0.2, 0.8)
    per_rack, even = draw.randint(2, 6), draw.random() < 0.5
    hosts = []
    for block in range(draw.choice([1, 2, 2, 2, 3, 3, 4])):
        for rack in range(draw.randint(2, 4)):
            for index in range(per_rack if even else draw.randint(1, 6)):
                gpus = size if draw.random() < idle else draw.randrange(size)
                cpu = draw.randint(size, 5 * size) if tight_cpu else 128
                place = {"zone": f"z{block % zones}", "block": f"b{block}", "rack": f"r{rack}"}
                hosts.append(host(f"b{block}-r{rack}-h{index}", gpus, cpu=cpu, **place))
    return hosts


def _either(draw, level, wider):
    """A constraint at this level: most often required."""
    options = [{"required": level}] * 4 + [{"preferred": level}, {"preferred": level, "required": wider}]
    return draw.choice(options)


def _trainer(draw, size, cpu, gpus):
    gpu = draw.choice([1, 1, 1, 1, 2])
    inner = draw.choice([each for each in (1, 2, 2, 4, 4, 8) if each * gpu <= size])
    outer = inner * draw.choice([2, 2, 3, 4, 4, 8])
    kind = draw.choice(["host", "rack", "nested", "nested"])
    segments = []
    if kind != "rack":
        segments.append({"size": inner, **_either(draw, "host", "rack")})
    if kind != "host":
        segments.append({"size": outer, **_either(draw, "rack", "block")})
    step = segments[-1]["size"]
    workers = max(1, round(gpus / gpu / step)) * step
    whole = draw.choice([None] * 4 + [{"preferred": "block"}, {"required": "block"}, {"preferred": "rack"}])
    return component("train", workers=workers, gpu=gpu, cpu=cpu, segments=segments, topology=whole)


def _rollout(draw, size, cpu):
    gpu, workers = draw.choice([1, 1, 1, 1, 2]), draw.choice([1, 2, 2, 3, 4, 4, 4, 6, 8, 8, 8, 12, 16])
    fields = {"topology": draw.choice([None, *(_either(draw, "rack", "block") for _ in range(4))])}
    if workers * gpu <= size and draw.random() < 0.35:
        fields["topology"] = _either(draw, "host", "rack")
    elif workers in (4, 8, 12, 16) and draw.random() < 0.3:
        fields["segments"] = [{"size": draw.choice([2, 4 // gpu]), "required": "host"}]
    if draw.random() < 0.2:
        fields["spread"] = {draw.choice(["preferred", "required"]): draw.choice(["rack", "rack", "host"])}
    return component("rollout", replicas=draw.randint(1, 8), workers=workers, gpu=gpu, cpu=cpu, **fields)


def _job_fields(draw):
    rare = [
        {"topology": {"preferred": "block"}},
        {"topology": {"required": "zone"}},
        {"topology": {"maxHostsPer": {"rack": 3}}},
    ]
    return draw.choice([{}] * 15 + rare)
