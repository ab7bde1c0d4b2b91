"""The rules from a framework's settings to the components and segments that it needs."""

from itertools import product

import numpy as np
import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.importer import nemo_rl, slime, verl
from rlplacement.importer.needs import as_spec


def nested(settings):
    config = {}
    for path, value in settings.items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return config


def shape(needs):
    """By component: `REPLICASxWORKERS`, then each segment. `?` marks one that is only preferred."""
    parse_spec({"clusterRef": {"name": "ray"}, **as_spec(needs).spec})
    return {
        each.name: " ".join(
            [f"{each.replicas}x{each.workers}"]
            + [f"{part.size}:{part.level}{'' if part.required else '?'}" for part in each.segments]
        )
        for each in needs.components
    }


ACTOR, ROLLOUT = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout."
GRPO = {"algorithm.adv_estimator": "grpo", ROLLOUT + "name": "vllm", "trainer.nnodes": 4}
HYBRID = {"rollout": "16x2 2:host"}


@pytest.mark.parametrize(
    ("settings", "strategy", "expected"),
    [
        ({}, "Colocate", {"train": "1x32 8:host", **HYBRID}),
        (
            {ACTOR + "ulysses_sequence_parallel_size": 4, ACTOR + "fsdp_config.fsdp_size": 16},
            "Colocate",
            {"train": "1x32 4:host 8:host 16:rack?", **HYBRID},
        ),
        ({"critic.ulysses_sequence_parallel_size": 16}, "Colocate", {"train": "1x32 8:host", **HYBRID}),
        (
            {"critic.ulysses_sequence_parallel_size": 16, "algorithm.adv_estimator": "gae"},
            "Colocate",
            {"train": "1x32 8:host 16:rack?", **HYBRID},
        ),
        (
            {
                ACTOR + "megatron.tensor_model_parallel_size": 2,
                ACTOR + "megatron.expert_model_parallel_size": 8,
            },
            "Colocate",
            {"train": "1x32 2:host 8:host 16:rack?", **HYBRID},
        ),
        (
            {ACTOR + "veomni.ulysses_parallel_size": 2, ACTOR + "veomni.expert_parallel_size": 16},
            "Colocate",
            {"train": "1x32 2:host 8:host 16:rack?", **HYBRID},
        ),
        (
            {ROLLOUT + "tensor_model_parallel_size": 4, ROLLOUT + "data_parallel_size": 4},
            "Colocate",
            {"train": "1x32 8:host", "rollout": "2x16 4:host 8:host 16:rack?"},
        ),
        (
            {ROLLOUT + "disaggregation.enabled": True, ROLLOUT + "disaggregation.decode_replicas": 3},
            "Colocate",
            {"train": "1x32 8:host", "rollout": "4x8 2:host 8:host"},
        ),
        (
            {"rollout.nnodes": 1, "rollout.n_gpus_per_node": 6},
            "Disaggregate",
            {"train": "1x32 8:host", "rollout": "3x2 2:host"},
        ),
        (
            {"trainer.v1.trainer_mode": "separate_async", ROLLOUT + "nnodes": 1},
            "Disaggregate",
            {"train": "1x32 2:host 8:host", "rollout": "4x2 2:host"},
        ),
        (
            {"reward.reward_model.enable": True, "reward_model.rollout.tensor_model_parallel_size": 4},
            "Colocate",
            {"train": "1x32 4:host 8:host", **HYBRID},
        ),
        (
            {
                "reward_model.enable": True,
                "reward_model.enable_resource_pool": True,
                "reward_model.nnodes": 2,
            },
            "Colocate",
            {"train": "1x32 8:host", **HYBRID, "reward": "1x16 2:host 8:host"},
        ),
        (
            {"distillation.enabled": True, "distillation.nnodes": 1, "distillation.n_gpus_per_node": 4},
            "Colocate",
            {"train": "1x32 8:host", **HYBRID, "teacher": "1x4 2:host 4:host"},
        ),
    ],
)
def test_verl(settings, strategy, expected):
    needs = verl.needs(nested(GRPO | settings))
    assert (needs.strategy, shape(needs)) == (strategy, expected)


@pytest.mark.parametrize(
    ("arguments", "strategy", "expected"),
    [
        ({"colocate": True}, "Colocate", {"actor": "1x8 8:host", "rollout": "8x1"}),
        (
            {
                "colocate": True,
                "rollout_num_gpus": 16,
                "rollout_num_gpus_per_engine": 16,
                "sglang_dp_size": 4,
            },
            "Colocate",
            {"actor": "1x8 8:host", "rollout": "1x16 4:host 8:host 16:rack?"},
        ),
        (
            {"rollout_num_gpus": 16, "rollout_num_gpus_per_engine": 8, "num_gpus_per_node": 4},
            "Disaggregate",
            {"actor": "1x8 8:host", "rollout": "2x8 4:host 8:rack?"},
        ),
        ({"debug_train_only": True}, "Disaggregate", {"actor": "1x8 8:host"}),
        ({"rollout_external_engine_addrs": ["a:1"]}, "Disaggregate", {"actor": "1x8 8:host"}),
        ({"debug_rollout_only": True, "colocate": True}, "Disaggregate", {"rollout": "8x1"}),
    ],
)
def test_slime(arguments, strategy, expected):
    needs = slime.needs(arguments)
    assert (needs.strategy, shape(needs)) == (strategy, expected)


def test_slimes_engines_of_several_sizes_never_straddle_replicas():
    groups = [{"num_gpus": 4, "num_gpus_per_engine": 2}, {"num_gpus": 8, "num_gpus_per_engine": 4}]
    arguments = {"rollout_num_gpus": 12, "sglang_config": "servers.yaml"}
    needs = slime.needs(arguments, {"servers.yaml": {"sglang": [{"server_groups": groups}]}}.get)
    assert shape(needs)["rollout"] == "3x4 4:host"
    with pytest.raises(InvalidSpec, match=r"--sglang-config: servers\.yaml .* can't be read"):
        slime.needs(arguments)


def groups_along(world, order, axes):
    """Numbers the ranks with `order` counting fastest first, and returns the groups that span `axes`."""
    ranks = np.arange(world).reshape(list(order.values())[::-1]).T
    positions = [list(order).index(axis) for axis in axes]
    moved = np.moveaxis(ranks, positions, range(len(axes)))
    return moved.reshape(np.prod([order[axis] for axis in axes]), -1).T


def test_every_megatron_group_lies_in_one_segment_and_in_a_host_if_it_can():
    world, checked = 96, 0
    for tp, cp, ep, etp, pp in product((1, 2, 4, 16), (1, 2, 3), (1, 4, 6, 16), (None, 1), (1, 2, 3)):
        dense = {"tp": tp, "cp": cp, "dp": world // (tp * cp * pp), "pp": pp}
        sparse = {"tp": etp or tp, "ep": ep, "dp": world // ((etp or tp) * ep * pp), "pp": pp}
        if np.prod(list(dense.values())) != world or np.prod(list(sparse.values())) != world:
            continue
        names = ("tensor_model", "context", "expert_model", "expert_tensor", "pipeline_model")
        sizes = {f"{name}_parallel_size": n for name, n in zip(names, (tp, cp, ep, etp, pp), strict=True)}
        actor = slime.needs({"actor_num_nodes": 12, "colocate": True, **sizes}).components[0]
        wanted = [(dense, ["tp"]), (dense, ["cp"]), (sparse, ["ep"])]
        for order, axes in wanted + [(dense, ["tp", "cp", "dp"])] * (pp > 1):
            groups = groups_along(world, order, axes)

            def holds(size, groups=groups):
                return (groups.min(axis=1) // size == groups.max(axis=1) // size).all()

            segment = next(each for each in actor.segments if holds(each.size))
            assert segment.level == ("host" if holds(8) else "rack"), sizes
            checked += 1
    assert checked > 400


def test_slime_can_number_pipelines_before_data():
    arguments = {"actor_num_nodes": 8, "colocate": True, "tensor_model_parallel_size": 8}
    arguments["pipeline_model_parallel_size"] = 2
    assert shape(slime.needs(arguments))["actor"] == "1x64 8:host 32:rack?"
    assert shape(slime.needs(arguments | {"use_tp_pp_dp_mapping": True}))["actor"] == "1x64 8:host 16:rack?"


GENERATION = "policy.generation."
NEMO = {
    "cluster.num_nodes": 8,
    "cluster.gpus_per_node": 4,
    "policy.dtensor_cfg.enabled": True,
    GENERATION + "backend": "vllm",
    GENERATION + "colocated.enabled": True,
    GENERATION + "vllm_cfg.tensor_parallel_size": 2,
}
APART = {GENERATION + "colocated.enabled": False, GENERATION + "colocated.resources.gpus_per_node": 4}
TEACHERS = "on_policy_distillation."


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sft.seed": 1}, {"train": "1x32 4:host"}),
        (
            {"policy.dtensor_cfg.tensor_parallel_size": 2, "policy.dtensor_cfg.expert_parallel_size": 8},
            {"train": "1x32 2:host 4:host 8:rack?", **HYBRID},
        ),
        (
            {"cluster.segment_size": 4, GENERATION + "vllm_cfg.expert_parallel_size": 8},
            {"train": "1x32 4:host 16:rack", "rollout": "4x8 2:host 4:host 8:rack"},
        ),
        (
            APART | {GENERATION + "colocated.resources.num_nodes": 3},
            {"train": "1x20 4:host", "rollout": "6x2 2:host"},
        ),
        (
            APART | {"cluster.num_nodes": 1, "cluster.gpus_per_node": 6},
            {"train": "1x2 2:host", "rollout": "2x2 2:host"},
        ),
        (
            {
                "data.default.env_name": "reward_model",
                "env.reward_model.resources": {"num_nodes": 2, "gpus_per_node": 1},
            },
            {"train": "1x24 4:host", "rollout": "12x2 2:host", "reward": "1x2"},
        ),
        (
            {
                TEACHERS + "enabled": True,
                TEACHERS + "teacher_model_by_agent_name": {"a": "one", "b": "one", "c": "two"},
                TEACHERS + "non_colocated_teachers.enabled": True,
                TEACHERS + "non_colocated_teachers.default_teacher_cfg.gpus_per_node": 4,
                TEACHERS + "non_colocated_teachers.teacher_overrides.c.num_nodes": 3,
            },
            {"train": "1x16 4:host", "rollout": "8x2 2:host", "teacher-0": "1x4 4:host"}
            | {"teacher-1": "1x12 4:host"},
        ),
    ],
)
def test_nemo_rl(settings, expected):
    assert shape(nemo_rl.needs(nested(NEMO | settings))) == expected


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        (verl, GRPO | {"trainer.nnodes": 0}, r"trainer\.nnodes: expected a whole number from 1"),
        (verl, GRPO | {"trainer.nnodes": 40_000}, "the limit is 262,144"),
        (verl, GRPO | {ROLLOUT + "tensor_model_parallel_size": 64}, "larger than all 32 GPUs"),
        (
            verl,
            GRPO | {ACTOR + "megatron.pipeline_model_parallel_size": 3},
            r"size \(3\): does not divide 32",
        ),
        (verl, GRPO | {ACTOR + "strategy": "other"}, "not known how 'other' numbers its ranks"),
        (slime, {}, "--rollout-num-gpus: is required"),
        (slime, {"colocate": True, "context_parallel_size": 3}, r"--context-parallel-size \(3\): does not"),
        (nemo_rl, NEMO | APART | {GENERATION + "colocated.resources.num_nodes": 8}, "leaves nothing"),
    ],
)
def test_settings_that_the_framework_could_not_run_are_named(rule, settings, message):
    with pytest.raises(InvalidSpec, match=message):
        rule.needs(nested(settings))
