"""What a NeMo-RL config needs of a placement. NeMo-RL has no defaults: its config holds every size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import rank_order
from rlplacement.importer.needs import (
    ComponentNeed,
    Needs,
    Size,
    engines,
    sglang_per_host,
    worker_group,
)
from rlplacement.importer.setting import Setting


def needs(config: Mapping[str, Any]) -> Needs:
    """`config` is plain data, with its `defaults` merged in. Raises InvalidSpec, naming the setting."""
    root = Setting(config)
    cluster, policy = root["cluster"], root["policy"]
    nodes, per_node = Size.read(cluster["num_nodes"]), Size.read(cluster["gpus_per_node"])
    if not policy.given and root["generation"].given:
        return Needs((_engines(root["generation"], nodes * per_node, per_node),))

    reward, teachers = _reward(root), _teachers(root)
    train_nodes, train_per_node = nodes, per_node
    for component, its_nodes in (*reward, *teachers):
        # On a cluster of one node, the others take some of its GPUs. Otherwise they take whole nodes.
        if nodes.count == 1:
            train_per_node = _less(train_per_node, Size(component.gpus, component.origin))
        else:
            train_nodes = _less(train_nodes, its_nodes)

    generation = policy["generation"]
    generates = generation.given and not any(root[name].given for name in ("sft", "dpo", "rm", "teachers"))
    colocated = generates and generation["colocated"]["enabled"].is_on(True)
    serving_nodes, serving_per_node = train_nodes, train_per_node
    if generates and not colocated:
        resources = generation["colocated"]["resources"]
        serving_per_node = Size.read(resources["gpus_per_node"])
        if train_nodes.count == 1:
            train_per_node = _less(train_per_node, serving_per_node)
        else:
            serving_nodes = Size.read(resources["num_nodes"])
            train_nodes = _less(train_nodes, serving_nodes)

    gpus = train_nodes * train_per_node
    models = [policy, root["teacher"], root["value"], *root["teachers"].entries()]
    groups = [group for model in models if model.given for group in _model_groups(model, gpus)]
    rollout, per_host = [], None
    if generates and generation["backend"].text() == "megatron":
        inference = _megatron_inference_groups(policy, serving_nodes * serving_per_node)
        if colocated:
            groups += inference
        else:
            rollout = [worker_group("rollout", "Rollout", serving_nodes, serving_per_node, inference)]
    elif generates:
        serving = _engines(generation, serving_nodes.times(serving_per_node), serving_per_node)
        rollout = [replace(serving, colocated=colocated)]
        if generation["backend"].text() == "sglang" and not colocated:
            per_host = sglang_per_host(serving, serving_per_node)

    notes = _notes_on_gym(root["env"])
    rack = _rack(cluster["segment_size"], train_nodes, train_per_node, notes)
    try:
        train = worker_group("train", "Train", train_nodes, train_per_node, groups, rack)
    except InvalidSpec as error:
        raise InvalidSpec(error.path, "; ".join([error.problem, *notes])) from None
    others = [component for component, _ in (*reward, *teachers)]
    return Needs((train, *rollout, *others), tuple(notes), per_host)


def _less(size: Size, taken: Size) -> Size:
    if taken.count >= size.count:
        raise InvalidSpec(taken.origin, f"leaves nothing of {size.origin} for training")
    return Size(size.count - taken.count, f"[{size.origin} - {taken.origin}]")


def _rack(segment_size: Setting, nodes: Size, per_node: Size, notes: list[str]) -> Size | None:
    if not segment_size.given:
        return None
    segment = Size.read(segment_size)
    if nodes.count % segment.count:
        notes.append(f"{segment.origin} is not carried over: it does not divide {nodes.count} training nodes")
        return None
    return (segment * per_node).called("an NVLink domain") if segment.count > 1 else None


def _model_groups(model: Setting, gpus: Size) -> list[Size]:
    if model["megatron_cfg"]["enabled"].is_on():
        return rank_order.megatron(model["megatron_cfg"], gpus)
    dtensor = model["dtensor_cfg"]
    if not dtensor["enabled"].is_on():
        raise model.mistake("expected megatron_cfg.enabled or dtensor_cfg.enabled to be true")
    tensor, context, expert = (
        Size.read(dtensor[f"{kind}_parallel_size"], 1) for kind in ("tensor", "context", "expert")
    )
    # The experts have a mesh of their own over the same ranks, so their group leaves out the other two sizes.
    return rank_order.mesh(tensor=tensor, context=context) + rank_order.mesh(expert=expert)


def _megatron_inference_groups(policy: Setting, gpus: Size) -> list[Size]:
    """Megatron generates with the trainers' sizes, except those that the generation section sets."""
    own = policy["generation"]["mcore_generation_config"]
    return rank_order.megatron(own.over(policy["megatron_cfg"]), gpus)


def _engines(generation: Setting, gpus: Size, per_node: Size) -> ComponentNeed:
    backend = generation["backend"].choice("vllm", "sglang", "trtllm", "dynamo")
    if backend == "sglang":
        sglang = generation["sglang_cfg"]
        old, new = sglang["gpus_per_server"], sglang["sglang_server_config"]["num_gpus_per_engine"]
        engine = tensor = Size.read(old if old.given and not new.given else new)
    else:
        section = generation["trtllm_cfg" if backend == "trtllm" else "vllm_cfg"]
        tensor = Size.read(section["tensor_parallel_size"])
        expert = Size.read(section["expert_parallel_size"], 1)
        # An expert group wider than a tensor group joins several of them into one data-parallel engine.
        width = expert if backend == "vllm" and expert.count > tensor.count else tensor
        engine = width * Size.read(section["pipeline_parallel_size"], 1)
    if gpus.count % engine.count:
        raise InvalidSpec(engine.origin, f"does not divide the {gpus.count} GPUs of {gpus.origin}")
    in_domains = Setting(generation.root)["cluster"]["segment_size"].count(0) * per_node.count
    groups = rank_order.mesh(tensor=tensor)
    return engines(gpus, engine, per_node, groups, require_rack=engine.count <= in_domains)


def _reward(root: Setting) -> list[tuple[ComponentNeed, Size]]:
    """The reward model, with its nodes. It runs only if a data set names its environment."""
    data = root["data"]
    sets = [data, *(each for key in ("train", "validation", "default") for each in _sections(data[key]))]
    if all(each["env_name"].value != "reward_model" for each in sets):
        return []
    model = root["env"]["reward_model"]
    nodes, per_node = (Size.read(model["resources"][name]) for name in ("num_nodes", "gpus_per_node"))
    groups = rank_order.mesh(tensor=Size.read(model["dtensor_cfg"]["tensor_parallel_size"], 1))
    return [(worker_group("reward", "Other", nodes, per_node, groups), nodes)]


def _sections(setting: Setting) -> list[Setting]:
    return setting.entries() if isinstance(setting.value, dict | list) else []


def _teachers(root: Setting) -> list[tuple[ComponentNeed, Size]]:
    """The teachers of on-policy distillation that have GPUs of their own, each with its nodes."""
    distillation = root["on_policy_distillation"]
    separate = distillation["non_colocated_teachers"]
    if not (distillation["enabled"].is_on() and separate["enabled"].is_on()):
        return []
    checkpoints = distillation["teacher_model_by_agent_name"]
    share = distillation["deduplicate_shared_teacher_checkpoints"].is_on(True)
    aliases: dict[str, str] = {}
    for alias in checkpoints.fields():
        aliases.setdefault(checkpoints[alias].text() if share else alias, alias)
    teachers = []
    for number, alias in enumerate(aliases.values()):
        sizes = separate["teacher_overrides"][alias].over(separate["default_teacher_cfg"])
        megatron = sizes["megatron_cfg_overrides"].over(sizes)
        nodes, per_node = Size.read(sizes["num_nodes"], 1), Size.read(sizes["gpus_per_node"], 8)
        in_domains = root["cluster"]["segment_size"].given and nodes.count > 1
        rack = (nodes * per_node).called("a teacher, in one NVLink domain") if in_domains else None
        name = f"teacher-{number}" if len(aliases) > 1 else "teacher"
        groups = rank_order.megatron(megatron, nodes * per_node, inherits=root["policy"]["megatron_cfg"])
        teachers.append((worker_group(name, "Other", nodes, per_node, groups, rack), nodes))
    return teachers


def _notes_on_gym(env: Setting) -> list[str]:
    nodes = env["nemo_gym"]["num_gpu_nodes"]
    if not (env["should_use_nemo_gym"].is_on() and nodes.count(0)):
        return []
    return [
        f"{nodes.path} is not carried over: NeMo Gym schedules its own servers, "
        f"on {nodes.count()} nodes that cluster.num_nodes must not count"
    ]
