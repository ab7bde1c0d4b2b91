"""What a verl config needs of a placement. Settings that it leaves out have verl's defaults."""

from collections.abc import Mapping
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import rank_order, unknown
from rlplacement.importer.needs import ComponentNeed, Needs, Size, engines, idle_gpus, worker_group
from rlplacement.importer.setting import Setting

# The section that holds each training backend's sizes.
_BACKENDS = ("megatron", "mindspeed", "veomni", "torchtitan")


def needs(config: Mapping[str, Any], *, generation_only: bool = False) -> Needs:
    """`config` is plain data, as from `OmegaConf.to_container`. Raises InvalidSpec, naming the setting."""
    root = Setting(config)
    nodes = Size.read(root["trainer"]["nnodes"], 1)
    per_node = Size.read(root["trainer"]["n_gpus_per_node"], 8)
    gpus = nodes.times(per_node)
    rollout = root["actor_rollout_ref"]["rollout"]
    if generation_only:
        # In older versions, the config for generation has `rollout` at its top.
        engine, inside = _engine(root["rollout"] if root["rollout"].given else rollout)
        return Needs((engines(gpus, engine, per_node, inside),))
    is_supervised = root["engine"].given or root["ulysses_sequence_parallel_size"].given
    if is_supervised and not root["actor_rollout_ref"].given:
        return Needs((worker_group("train", "Train", nodes, per_node, _supervised_groups(root, gpus)),))

    groups = _trainer_groups(root, gpus)
    engine, inside = _engine(rollout)
    standalone = _standalone_nodes(root)
    reward, reward_groups = _reward(root)
    others = [*reward, *_teachers(root["distillation"])]
    if standalone is None:
        serving, serving_gpus = engines(gpus, engine, per_node, inside, colocated=True), gpus
        if others and serving.gpus < gpus.count:
            raise InvalidSpec(engine.origin, f"does not divide the {gpus.count} GPUs of {gpus.origin}")
    else:
        serving_gpus = standalone[0].times(standalone[1])
        serving = engines(serving_gpus, engine, standalone[1], inside)
        if _also_runs_hybrid_engines(root) and gpus.count % engine.count == 0:
            groups += [*inside, engine.called("a hybrid engine")]
    train = worker_group("train", "Train", nodes, per_node, [*groups, *reward_groups])
    return Needs((train, serving, *others), tuple(idle_gpus(serving_gpus, serving)))


def _trainer_groups(root: Setting, gpus: Size) -> list[Size]:
    """The actor, the reference model and the critic share the trainers' GPUs, each with its own sizes."""
    actor, critic, algorithm = root["actor_rollout_ref"]["actor"], root["critic"], root["algorithm"]
    backend = _backend(actor, root)
    models, estimator = [actor], algorithm["adv_estimator"]
    if _may_be(critic["enable"], "true") if critic["enable"].given else _may_be(estimator, "gae", None):
        models.append(critic)
    # Under Megatron, the reference model uses the process groups of the actor.
    if backend == "fsdp" and any(
        _may_be(each, "true") for each in (actor["use_kl_loss"], algorithm["use_kl_in_reward"])
    ):
        models.append(root["actor_rollout_ref"]["ref"])
    groups = []
    for model in models:
        if backend == "fsdp":
            # The critic's FSDP settings have moved between versions.
            sections = (model, model["fsdp_config"], model["fsdp"], model["model"]["fsdp_config"])
            groups += _fsdp_groups(sections, gpus)
        else:
            groups += _backend_groups(backend, model[backend], gpus)
    return groups


def _may_be(setting: Setting, *values: str | None) -> bool:
    """A model that may or may not run only adds segments, so an unknown switch need not stop an import."""
    text = str(setting.value).lower() if setting.given else None
    return text in values or bool(unknown.cause(text or ""))


def _supervised_groups(root: Setting, gpus: Size) -> list[Size]:
    engine = root["engine"]
    backend = _backend_named(engine["strategy"])
    if backend == "fsdp":
        return _fsdp_groups((root, engine), gpus)
    return _backend_groups(backend, engine, gpus)


def _backend(actor: Setting, root: Setting) -> str:
    if actor["strategy"].given:
        return _backend_named(actor["strategy"])
    # Hydra refuses a setting that the config lacks, so a backend's section shows that it was chosen.
    return next((name for name in _BACKENDS if actor[name].given), None) or _backend_named(
        root["model_engine"]
    )


def _backend_named(setting: Setting) -> str:
    name = setting.text("fsdp")
    if name == "dp" or name.startswith("fsdp"):
        return "fsdp"
    if backend := next((each for each in (*_BACKENDS, "automodel") if name.startswith(each)), None):
        return backend
    raise setting.mistake(f"it is not known how {name[:40]!r} numbers its ranks")


def _fsdp_groups(sections: tuple[Setting, ...], gpus: Size) -> list[Size]:
    """Ulysses and FSDP each have a mesh of their own, with their ranks counting fastest."""
    sequences = [Size.read(section["ulysses_sequence_parallel_size"], 1) for section in sections]
    # The setting on the model itself overrides the one in its FSDP section.
    sequence = [size.called("a sequence group") for size in sequences if size.count > 1][:1]
    return sequence + [group for section in sections for group in _shard_group(section["fsdp_size"], gpus)]


def _shard_group(setting: Setting, gpus: Size, inner: Size | None = None) -> list[Size]:
    """A size of -1, or of all GPUs and more, shards over the whole job."""
    if setting.text("-1").startswith("-") or setting.count() < 2:
        return []
    size = inner * Size.read(setting) if inner else Size.read(setting)
    return [size.called("an FSDP shard group")] if size.count < gpus.count else []


def _backend_groups(backend: str, section: Setting, gpus: Size) -> list[Size]:
    def size(name: str) -> Size:
        return Size.read(section[name], 1)

    if backend in ("megatron", "mindspeed"):
        return rank_order.megatron(section, gpus)
    if backend == "veomni":
        sequence, expert = size("ulysses_parallel_size"), size("expert_parallel_size")
        shard = _shard_group(section["fsdp_size"], gpus, inner=sequence)
        return [*rank_order.mesh(sequence=sequence), *rank_order.mesh(expert=expert), *shard]
    if backend == "automodel":
        tensor, context, expert, pipeline = map(size, ("tp_size", "cp_size", "ep_size", "pp_size"))
        experts = rank_order.mesh(expert=expert)
    else:
        kinds = ("tensor", "context", "expert", "pipeline", "expert_tensor")
        tensor, context, expert, pipeline, expert_tensor = (size(f"{kind}_parallel_size") for kind in kinds)
        experts = rank_order.mesh(expert_tensor=expert_tensor, expert=expert)
    stage = [(gpus // pipeline).called("a pipeline stage")] if pipeline.count > 1 else []
    return [*rank_order.mesh(tensor=tensor, context=context), *experts, *stage]


def _engine(rollout: Setting) -> tuple[Size, list[Size]]:
    """An engine's size, and its tensor group. vLLM and SGLang both count tensor ranks fastest."""
    tensor = Size.read(rollout["tensor_model_parallel_size"], 2)
    copies = Size.read(rollout["pipeline_model_parallel_size"], 1) * Size.read(
        rollout["data_parallel_size"], 1
    )
    split = rollout["disaggregation"]
    if not split["enabled"].is_on():
        return tensor * copies, rank_order.mesh(tensor=tensor)
    # verl counts the prefill and decode servers that work together as one engine.
    decode = split["decode_tensor_model_parallel_size"].count(tensor.count)
    count = tensor.count * split["prefill_replicas"].count(1) + decode * split["decode_replicas"].count(1)
    both = Size(max(count, 1), f"the prefill and decode servers of {split.path} ({count})")
    return both * copies, rank_order.mesh(tensor=tensor) if decode == tensor.count else []


def _standalone_nodes(root: Setting) -> tuple[Size, Size] | None:
    """The nodes of the engines and the GPUs on each, unless the engines run inside the trainers."""
    rollout = root["actor_rollout_ref"]["rollout"]
    if root["rollout"]["nnodes"].count(0):
        return Size.read(root["rollout"]["nnodes"]), Size.read(root["rollout"]["n_gpus_per_node"], 8)
    if _is_separate_async(root):
        per_node = rollout.over(root["trainer"])["n_gpus_per_node"]
        return Size.read(rollout["nnodes"]), Size.read(per_node, 8)
    return None


def _is_separate_async(root: Setting) -> bool:
    trainer = root["trainer"]
    return trainer["v1"]["trainer_mode"].text("") == "separate_async" and trainer["use_v1"].is_on(True)


def _also_runs_hybrid_engines(root: Setting) -> bool:
    switches = ("use_trainer_do_validate", "use_dynamic_resource_scheduling")
    return _is_separate_async(root) or any(root["async_training"][name].is_on() for name in switches)


def _reward(root: Setting) -> tuple[list[ComponentNeed], list[Size]]:
    """The reward model as a component, or else the groups that it has on the trainers' GPUs."""
    # The older section at the top of the config overrides the newer one.
    old, new = root["reward_model"], root["reward"]["reward_model"]
    model = old.over(new)
    if not model["enable"].is_on():
        return [], []
    engine, inside = _engine(old["rollout"].over(new["rollout"]))
    groups = [*inside, engine.called("a reward engine")]
    # The fully asynchronous trainer always gives a reward model GPUs of its own.
    if model["enable_resource_pool"].is_on() or root["async_training"].given:
        nodes, per_node = Size.read(model["nnodes"]), Size.read(model["n_gpus_per_node"], 8)
        return [worker_group("reward", "Other", nodes, per_node, groups)], []
    # In older versions, the reward model is a worker like the critic, with no engine.
    return [], groups if old["rollout"].given or new.given else []


def _teachers(distillation: Setting) -> list[ComponentNeed]:
    if not distillation["enabled"].is_on():
        return []
    nodes, per_node = Size.read(distillation["nnodes"]), Size.read(distillation["n_gpus_per_node"], 8)
    models = distillation["teacher_models"]
    # The entry `teacher_model` is dropped as soon as there is another.
    names = [name for name in models.fields() if name != "teacher_model"] or ["teacher_model"]
    groups = []
    for name in names:
        engine, inside = _engine(models[name]["inference"])
        groups += [*inside, engine.called("a teacher engine")]
    # Teachers of different sizes lie end to end, so a size need not divide the pool.
    dividing = [group for group in groups if nodes.count * per_node.count % group.count == 0]
    return [worker_group("teacher", "Other", nodes, per_node, dividing)]
