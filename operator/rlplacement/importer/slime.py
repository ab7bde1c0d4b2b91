"""What slime's arguments need of a placement. Those that are left out have slime's defaults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rlplacement.importer import rank_order
from rlplacement.importer.needs import (
    ComponentNeed,
    Needs,
    Size,
    engines,
    idle_gpus,
    sglang_per_host,
    worker_group,
)
from rlplacement.importer.setting import Setting

# Returns the data of the YAML file that an argument names, or None if it can't be read.
Load = Callable[[str], Any]


class _Flag(Setting):
    """An argument, which is named in messages as it is typed."""

    @property
    def path(self) -> str:
        first, dot, rest = super().path.partition(".")
        return f"--{first.replace('_', '-')}{dot}{rest}"


def needs(
    arguments: Mapping[str, Any], load: Load = lambda path: None, *, trust_node_size: bool = False
) -> Needs:
    """`arguments` is keyed as `vars(args)` is. Raises InvalidSpec, naming the flag.

    A running job is not held to --num-gpus-per-node, whose default is often left on smaller nodes.
    """
    notes: list[str] = []
    flags = _Flag({**arguments, **_optional_file(_Flag(arguments)["custom_config_path"], load, notes)})
    nodes = Size.read(flags["actor_num_nodes"], 1)
    per_node = Size.read(flags["actor_num_gpus_per_node"], 8)
    rollout_only = flags["debug_rollout_only"].is_on()
    components, per_host = [], None
    if not rollout_only:
        groups = _trainer_groups(flags, nodes * per_node, load, notes)
        host = _host(per_node, Size.read(flags["num_gpus_per_node"], 8), groups) if trust_node_size else None
        components.append(worker_group("actor", "Train", nodes, per_node, groups, host=host))
        if flags["advantage_estimator"].text("grpo") == "ppo":
            notes.append("the critic shares the actor's GPUs; before slime 0.3 it needs a component `critic`")
    if _starts_engines(flags):
        colocate = flags["colocate"].is_on()
        shares_all = colocate and not flags["rollout_num_gpus"].given
        gpus = nodes.times(per_node) if shares_all else Size.read(flags["rollout_num_gpus"])
        engine_per_node = Size.read(flags["num_gpus_per_node"], 8)
        rollout = replace(
            _rollout(flags, gpus, engine_per_node, load), colocated=colocate and not rollout_only
        )
        if rollout.colocated and nodes.count > 1 and engine_per_node.count != per_node.count:
            notes.append(f"with --colocate, {engine_per_node.origin} should equal {per_node.origin}")
        # Where the engines lie within the trainers' GPUs, the trainers' segments already do this.
        elif not (rollout.colocated and rollout.gpus <= components[0].gpus):
            per_host = sglang_per_host(rollout, engine_per_node)
        components.append(rollout)
        notes += idle_gpus(gpus, rollout)
    if not components:
        raise flags["debug_rollout_only"].mistake("with no engines of slime's own, nothing takes a GPU")
    return Needs(tuple(components), tuple(notes), per_host)


def _host(per_node: Size, node: Size, groups: list[Size]) -> Size:
    """slime only multiplies the actor's two numbers, so the second says nothing of a node's size."""
    if per_node.count > node.count:
        return Size(math.gcd(per_node.count, node.count), node.origin)
    count = math.lcm(*(group.count for group in groups if node.count % group.count == 0))
    if per_node.count % count == 0:
        return per_node
    return Size(count, node.origin if count == node.count else f"{count} GPUs of {node.origin}")


def _starts_engines(flags: Setting) -> bool:
    switches = ("debug_train_only", "rollout_external")
    sources = ("load_debug_rollout_data", "rollout_external_engine_addrs")
    if any(flags[name].is_on() for name in switches) or any(flags[name].is_set() for name in sources):
        return False
    return flags["rollout_num_gpus"].count(1) > 0


def _trainer_groups(flags: Setting, gpus: Size, load: Load, notes: list[str]) -> list[Size]:
    """The critic shares the actor's GPUs. A file can give each of the two other sizes."""
    roles = ["actor", "critic"] if flags["advantage_estimator"].text("grpo") == "ppo" else ["actor"]
    entries = Setting(_optional_file(flags["megatron_config_path"], load, notes))["megatron"].entries()
    groups = []
    for role in roles:
        own = [each[key] for each in entries if each["role"].value == role for key in ("args", "overrides")]
        sizes = _Flag(flags.root | {name: each[name].value for each in own for name in each.fields()})
        groups += rank_order.megatron(sizes, gpus, pipeline_before_data=sizes["use_tp_pp_dp_mapping"].is_on())
    return groups


def _rollout(flags: Setting, gpus: Size, per_node: Size, load: Load) -> ComponentNeed:
    engine = Size.read(flags["rollout_num_gpus_per_engine"], 1)
    if flags["sglang_config"].given:
        return engines(gpus, _run_of_whole_engines(flags["sglang_config"], gpus, engine, load), per_node)

    def size(*spellings: str) -> Size:
        return max((Size.read(flags[name], 1) for name in spellings), key=lambda size: size.count)

    # SGLang counts tensor ranks fastest, and cuts a tensor group into runs for data-parallel attention.
    tensor = engine // size("sglang_pp_size", "sglang_pipeline_parallel_size")
    attention = tensor // size("sglang_dp_size", "sglang_data_parallel_size")
    inside = (attention.called("an attention group"), tensor.called("a tensor group"))
    wider = (tensor, engine)
    groups = [group for group, around in zip(inside, wider, strict=True) if group.count < around.count]
    return engines(gpus, engine, per_node, groups)


def _run_of_whole_engines(flag: Setting, gpus: Size, default: Size, load: Load) -> Size:
    """Replicas are all of one size, so with engines of several sizes a replica holds more than one."""
    data = load(flag.value)
    if not isinstance(data, dict):
        raise flag.mistake(f"{flag.text()} gives the engines' sizes, and it can't be read")
    spans = []
    total = 0
    for model in Setting(data)["sglang"].entries():
        for group in model["server_groups"].entries() or model["engine_groups"].entries():
            size = Size.read(group["num_gpus_per_engine"], model["num_gpus_per_engine"].count(default.count))
            start, total = total, total + group["num_gpus"].count()
            if group["worker_type"].value != "placeholder" and total <= gpus.count:
                spans += [(first, first + size.count - 1) for first in range(start, total, size.count)]
    if total != gpus.count:
        raise flag.mistake(f"its groups have {total} GPUs, and not the {gpus.count} of {gpus.origin}")
    runs = (run for run in range(1, total + 1) if total % run == 0)
    run = next((run for run in runs if all(first // run == last // run for first, last in spans)), total)
    return Size(run, f"the shortest run of whole engines in {flag.path} ({run})")


def _optional_file(flag: Setting, load: Load, notes: list[str]) -> dict[str, Any]:
    data = load(flag.value) if flag.given else {}
    if not isinstance(data, dict):
        notes.append(f"{flag.path}: its file can't be read, so any sizes that it sets are left out")
        return {}
    return data
