"""RLightning's `cluster` and `env` sections as a spec."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.ranges import format_ranges, parse_ranges
from rlplacement.importer.setting import Converted, Setting

CLUSTER_FIELDS = (
    *("train_worker_num", "eval_worker_num", "train_each_gpu_num", "eval_each_gpu_num", "buffer_worker_num"),
    *("placement", "resource_pool", "remote_train", "remote_eval", "remote_env", "remote_storage"),
)
# RLightning's words for the workers that can take GPUs.
_KINDS = ("train", "eval", "env")
_POOL_FIELDS = ("name", "num_node", "num_gpus", *_KINDS)
_STRATEGIES = {"default": "RayDefault", "disaggregate": "Disaggregate", "colocate": "Colocate"}


@dataclass(frozen=True)
class _Workers:
    kind: str
    name: str
    count: int
    gpu: float
    cpu: float = 1

    def component(self, count: int | None = None, **fields: object) -> dict[str, Any]:
        # The train workers are the ranks of one trainer; the others each work alone.
        size = {"workers" if self.kind == "train" else "replicas": count or self.count}
        return {"name": self.name, **size, "resources": {"gpu": self.gpu, "cpu": self.cpu}, **fields}

    def count_that_fits(self, gpus: int) -> int:
        return gpus * math.floor(1 / self.gpu + 1e-9) if self.gpu < 1 else int(gpus // self.gpu)

    def gpus_for(self, count: int) -> int:
        return math.ceil(count / self.count_that_fits(1)) if self.gpu < 1 else math.ceil(count * self.gpu)


def convert(config: Setting) -> Converted:
    cluster, placement = config["cluster"], config["cluster"]["placement"]
    notes = cluster.notes_on_ignored(CLUSTER_FIELDS) + placement.notes_on_ignored(
        ("mode", "strategy", "env_strategy")
    )
    manual = placement["mode"].choice("auto", "manual") == "manual"
    strategy = _STRATEGIES[placement["strategy"].choice(*_STRATEGIES)]
    env_over_eval = placement["env_strategy"].choice("default", "device-colocate") != "default"
    workers = _remote_workers(config, manual, notes)

    spec: dict[str, Any] = {"strategy": "Manual" if manual else strategy}
    if manual:
        spec["pools"], spec["components"] = _on_pools(cluster["resource_pool"], workers, notes)
    else:
        spec["components"] = [each.component() for each in workers]
        if cluster["resource_pool"].given:
            notes.append("cluster.resource_pool is not carried over: cluster.placement.mode is not manual")
        if env_over_eval and strategy != "RayDefault":
            spec["envStrategy"] = "DeviceColocate"
        if strategy == "RayDefault":
            notes.append(
                "cluster.placement.strategy is default, so Ray places the workers with no regard to racks"
            )
    spec["components"] += _buffers(config, spec, notes)
    return Converted(spec, tuple(notes))


def _remote_workers(config: Setting, manual: bool, notes: list[str]) -> list[_Workers]:
    cluster = config["cluster"]
    workers = []
    for kind in ("train", "eval"):
        gpu = cluster[f"{kind}_each_gpu_num"].number(config["policy"][f"{kind}_num_gpus"].number(1))
        workers.append(_Workers(kind, kind, cluster[f"{kind}_worker_num"].count(1), gpu))
    groups = config["env"].entries()
    for index, group in enumerate(groups):
        group.fields()
        name = f"env-{index}" if len(groups) > 1 else "env"
        gpu, cpu = group["num_gpus"].number(0), group["num_cpus"].number(1)
        workers.append(_Workers("env", name, group["num_workers"].count(1), gpu, cpu))
    if not groups:
        pools = cluster["resource_pool"].entries() if manual else []
        if gpus := sum(len(_gpus(pool["env"])) for pool in pools):
            notes.append("env is not in the files given; taking one worker for each GPU of its range")
            workers.append(_Workers("env", "env", gpus, 1))
        else:
            notes.append("env is not in the files given, so there is no env component")
    local = [kind for kind in _KINDS if cluster[f"remote_{kind}"].is_off()]
    notes += [
        f"cluster.remote_{kind} is false, so {kind} runs in the driver and is left out" for kind in local
    ]
    return [each for each in workers if each.count and each.kind not in local]


def _buffers(config: Setting, spec: dict[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    number, pooled = config["cluster"]["buffer_worker_num"], spec["strategy"] != "RayDefault"
    if config["cluster"]["remote_storage"].is_off():
        notes.append("cluster.remote_storage is false, so the buffer runs in the driver and is left out")
        return []
    if config["buffer"]["storage"]["device"].text("cpu") == "cuda":
        notes.append("buffer.storage.device is not carried over: the buffer is given no GPU")
    trainers = [each for each in spec["components"] if each["name"].startswith("train")]
    pools = [{"pool": each["pool"]} if "pool" in each else {} for each in trainers or spec["components"]]
    if number.text("auto" if pooled else "1").lower() == "auto":
        return [
            {"name": trainer["name"].replace("train", "buffer", 1), "perHostOf": trainer["name"], **pool}
            for trainer, pool in zip(trainers, pools, strict=False)
        ]
    count = number.count(1)
    if pooled:
        notes.append(f"{number.path} is kept at {count}, though RLightning's pools take it as auto")
    return [{"name": "buffer", "replicas": count, **pools[0]}] if count and pools else []


def _on_pools(
    section: Setting, workers: Sequence[_Workers], notes: list[str]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    entries = section.entries()
    if not entries:
        raise section.mistake("is required when cluster.placement.mode is manual")
    pools = [_pool(entry, notes, alone=len(entries) == 1) for entry in entries]
    if len({pool["name"] for pool in pools}) < len(pools):
        raise section.mistake("two pools have the same name")
    components = []
    for kind in _KINDS:
        ranges = {pool["name"]: _gpus(entry[kind]) for pool, entry in zip(pools, entries, strict=True)}
        for each in workers:
            if each.kind == kind:
                components += _fill(each, ranges, section, notes)
        for entry, spare in zip(entries, ranges.values(), strict=True):
            if spare:
                notes.append(f"{entry[kind].path}: no worker needs GPUs {format_ranges(spare)}")
    return [pool for pool in pools if any(each["pool"] == pool["name"] for each in components)], components


def _pool(entry: Setting, notes: list[str], *, alone: bool) -> dict[str, Any]:
    notes += entry.notes_on_ignored(_POOL_FIELDS)
    name = _pool_name(entry["name"].text())
    if name != entry["name"].text():
        name = name or f"pool-{entry.keys[-1]}"
        notes.append(f"{entry['name'].path} becomes {name}")
    pool: dict[str, Any] = {"name": name, "hosts": entry["num_node"].count()}
    per_host = entry["num_gpus"]
    sizes = (
        [each.count() for each in per_host.entries()]
        if isinstance(per_host.value, list)
        else [per_host.count()]
    )
    if len(set(sizes)) == 1:
        pool["gpusPerHost"] = sizes[0]
    else:
        notes.append(f"{per_host.path} is not carried over: the hosts of a pool have one size or any")
    total = sum(sizes) if len(sizes) != 1 else sizes[0] * pool["hosts"]
    for kind in _KINDS:
        if (last := max(_gpus(entry[kind]), default=-1)) >= total:
            raise entry[kind].mistake(f"GPU {last} is past the end of the pool, which has {total}")
    # RLightning gives each pool nodes of its own.
    return pool if alone else pool | {"exclusive": "host"}


def _pool_name(text: str) -> str:
    """Turns the text into a valid pool name, which is empty if none of its characters can be used."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^-A-Za-z0-9_.]+", "-", plain)[:56].strip("-_.")


def _gpus(setting: Setting) -> list[int]:
    text = setting.text("").strip(", ")
    try:
        parts = parse_ranges(text) if text else ()
    except ValueError as error:
        raise setting.mistake(str(error)) from None
    if sum(map(len, parts)) > MAX_WORKERS:
        raise setting.mistake(f"names more than {MAX_WORKERS} GPUs")
    return [gpu for part in parts for gpu in part]


def _fill(
    workers: _Workers, ranges: dict[str, list[int]], section: Setting, notes: list[str]
) -> list[dict[str, Any]]:
    """Takes the workers' GPUs from the front of `ranges`, as one component for each pool."""
    if not workers.gpu:
        return [workers.component(pool=next((pool for pool in ranges if ranges[pool]), next(iter(ranges))))]
    components: list[dict[str, Any]] = []
    left = workers.count
    for pool, gpus in ranges.items():
        if count := min(left, workers.count_that_fits(len(gpus))):
            taken = workers.gpus_for(count)
            name = f"{workers.name}-{pool}"[:63].rstrip("-_.") if components else workers.name
            components.append(
                workers.component(count, name=name, pool=pool, gpuRange=format_ranges(gpus[:taken]))
            )
            ranges[pool] = gpus[taken:]
            left -= count
    if left:
        held = f"{workers.count - left} of the {workers.count} workers of {workers.name}"
        raise section.mistake(f"the {workers.kind} ranges hold {held}")
    if len(components) > 1:
        parts = ", ".join(each["name"] for each in components)
        notes.append(f"{section.path}: {workers.name} lies in several pools, so it becomes {parts}")
    return components
