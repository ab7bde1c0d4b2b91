"""`rlplacement import` on the launch scripts and configs of verl, slime and NeMo-RL."""

import pytest
import yaml

from tests.command_line import ray_job, run, run_json, write

VERL = """\
#!/usr/bin/env bash
NNODES=${NNODES:-4}
tp=4
ACTOR=(
  actor_rollout_ref.actor.megatron.tensor_model_parallel_size=$tp
  actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=2
)
ray job submit --runtime-env env.yaml -- python3 -m verl.trainer.main_ppo \\
  --config-name=ppo_megatron_trainer.yaml algorithm.adv_estimator=grpo data.train_files=$DATA/train \\
  "${ACTOR[@]}" actor_rollout_ref.rollout.tensor_model_parallel_size=$((tp * 2)) \\
  trainer.nnodes=$NNODES trainer.n_gpus_per_node=8 "$@" 2>&1 | tee log
"""
SLIME = """\
source /root/slime/scripts/models/small.sh
SIZES=(--tensor-model-parallel-size 2 --context-parallel-size=2 --sequence-parallel)
python3 train.py --actor-num-nodes 2 ${MODEL[@]} ${SIZES[@]} \\
  --rollout-num-gpus 8 --rollout-num-gpus-per-engine 4
"""
NEMO = {
    "cluster": {"num_nodes": 2, "gpus_per_node": 4},
    "policy": {
        "megatron_cfg": {"enabled": True, "tensor_model_parallel_size": 2},
        "generation": {
            "backend": "vllm",
            "colocated": {"enabled": True},
            "vllm_cfg": {
                "tensor_parallel_size": "${mul:${policy.megatron_cfg.tensor_model_parallel_size}, 2}"
            },
        },
    },
}
TRAINER = "python -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=vllm"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NNODES", raising=False)
    return tmp_path


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sizes(result):
    """By component: its replicas, its workers, and the size of each segment."""
    components = yaml.safe_load(result.stdout)["spec"]["components"]
    return {
        each["name"]: (
            each.get("replicas", 1),
            each["workers"],
            *(s["size"] for s in each.get("segments", ())),
        )
        for each in components
    }


def imported(text, *arguments, **options):
    return run("import", "-", *arguments, stdin=text, **options)


def test_a_verl_script_becomes_a_commented_placement_that_plans(folder):
    result = run("import", script(folder / "Run_GRPO.sh", VERL))
    sizes_of = "actor_rollout_ref.actor.megatron"
    assert result.stdout.splitlines()[3:] == [
        "  name: run-grpo",
        "spec:",
        "  clusterRef:",
        "    name: run-grpo",
        "  strategy: Colocate",
        "  components:",
        "  - name: train  # 32 GPUs: trainer.nnodes (4) x n_gpus_per_node (8)",
        "    workers: 32",
        *("    resources:", "      gpu: 1", "      cpu: 1"),
        "    segments:",
        f"    - size: 4  # a tensor group: {sizes_of}.tensor_model_parallel_size (4)",
        "      required: host",
        "    - size: 8  # a node: trainer.n_gpus_per_node (8)",
        "      required: host",
        f"    - size: 16  # a pipeline stage: 32 / {sizes_of}.pipeline_model_parallel_size (2)",
        "      preferred: rack",
        "  - name: rollout  # 32 GPUs: trainer.nnodes (4) x n_gpus_per_node (8)",
        "    replicas: 4",
        "    workers: 8",
        *("    resources:", "      gpu: 1", "      cpu: 1"),
        "    topology:",
        "      required: host  # a tensor group, an engine: "
        "actor_rollout_ref.rollout.tensor_model_parallel_size (8)",
    ]
    assert "defaults are used for variables that are not set: NNODES\n" in result.stderr
    assert run_json("import", "Run_GRPO.sh") == yaml.safe_load(result.stdout)
    # The engines share the trainers' GPUs, so four hosts are enough.
    run("plan", "-f", "-", "--nodes", "2x2x8", stdin=result.stdout)
    run("plan", "-f", "-", "--nodes", "1x3x8", stdin=result.stdout, code=1)


def test_a_rack_is_required_only_on_request():
    run("plan", "-f", "-", "--nodes", "4x1x8", stdin=imported(VERL).stdout)
    run("plan", "-f", "-", "--nodes", "4x1x8", stdin=imported(VERL, "--require-rack").stdout, code=1)


def test_nothing_in_a_script_is_run(folder):
    imported(f"touch a; echo >b; x=$(touch c); eval 'touch d'; bash -c 'touch e'\n{TRAINER}")
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["trainer.nnodes=2"], {}),
        (["--", "++trainer.nnodes=2"], {}),
        (["NNODES=2"], {}),
        ([], {"NNODES": "2"}),
    ],
)
def test_each_way_to_override(arguments, env):
    result = imported(VERL, *arguments, env=env)
    assert sizes(result) == {"train": (1, 16, 4, 8), "rollout": (2, 8)}
    assert result.stderr == ""


def test_an_override_that_changes_nothing_is_named():
    result = imported(VERL, "trainer.nnode=2", "NODES=2", "trainer.n_gpus_per_node=4")
    assert "these do not change the placement: trainer.nnode, NODES\n" in result.stderr


def test_a_scripts_own_arguments_and_torchrun():
    text = "[ $# -lt 1 ] && exit 1\ntorchrun --nnodes 2 --nproc_per_node=$1 -m verl.trainer.sft_trainer "
    text += "engine=megatron engine.context_parallel_size=8"
    assert "$1, which is not set; write the script's arguments after --" in imported(text, code=2).stderr
    result = imported(text, "--", "4")
    assert sizes(result) == {"train": (1, 8, 4, 8)}
    assert "torchrun does not use Ray" in result.stderr


def test_slurm_tells_a_script_its_nodes():
    text = f"#!/bin/bash\n#SBATCH --nodes=3\nsrun --nodes=1 {TRAINER} trainer.nnodes=$SLURM_NNODES"
    assert sizes(imported(text))["train"] == (1, 24, 8)


def test_a_script_for_two_kinds_of_accelerator_is_read_as_on_gpus():
    text = f"n=$(python3 -c 'import torch_npu' && echo 16 || echo 4)\n{TRAINER} trainer.n_gpus_per_node=$n"
    result = imported(text)
    assert sizes(result)["train"] == (1, 4, 4)
    assert "line 1 looks for Ascend NPUs" in result.stderr


def test_a_launch_on_one_node_only_is_found():
    assert "train" in sizes(imported(f'if [ "$NODE_RANK" = 0 ]; then {TRAINER}; else ray start; fi'))


def test_launches_must_agree_or_be_chosen():
    assert "train" in sizes(imported(f"for seed in 1 2; do {TRAINER} data.seed=$seed; done"))
    text = f"{TRAINER}\n{TRAINER} trainer.nnodes=2"
    assert "choose with --launch: 1 on line 1, 2 on line 2" in imported(text, code=2).stderr
    assert sizes(imported(text, "--launch", 2))["train"] == (1, 16, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TRAINER} trainer.nnodes=$HOSTS", "trainer.nnodes: can't be known, as it depends on $HOSTS"),
        (
            f"probe && X=trainer.nnodes=2\n{TRAINER} $X",
            "it depends on `probe` on line 1; add trainer.nnodes=",
        ),
        (f"{TRAINER} $(cat arguments)", "depends on the output of `cat arguments`"),
        (f"source sizes.sh\n{TRAINER} ${{SIZES[@]}}", "sizes.sh can't be read"),
        (f"{TRAINER} --config-name mine", "the config mine, which is not found"),
        ("python -m recipe.x.main actor_rollout_ref.a=1", "the config of recipe.x.main, which is not found"),
        ("probe && C=--colocate\npython train.py --actor-num-nodes 1 $C", "--colocate: can't be known"),
        ("python train.py --actor-num-nodes $N --colocate", "add -- --actor-num-nodes VALUE"),
        ("python -m other.main trainer.n_gpus_per_node=8 worker.rollout.n=2", "not verl's trainer"),
        ("python -m openrlhf.cli.train_ppo_ray --actor_num_nodes 1", "no command in it launches verl"),
        (f"echo {TRAINER}\n# {TRAINER}", "no command in it launches verl"),
        ("trainer: {nnodes: 2}", "actor_rollout_ref: is required"),
        ("num_nodes: 2\nrun: echo", "nor is this a config of verl or NeMo-RL"),
        ("defaults: ../base.yaml\ncluster: {num_nodes: 2}", "defaults: ../base.yaml is not found"),
    ],
)
def test_what_can_not_be_known_is_named_and_nothing_is_written(text, message):
    result = imported(text, code=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_command_that_ends_early_is_read_as_bash_reads_it_and_noted():
    result = imported(f"{TRAINER} \\\n  # data.seed=1 \\\n  trainer.nnodes=2")
    assert sizes(result)["train"] == (1, 8, 8)
    assert "line 3 is left out, as in bash" in result.stderr


def test_an_unknown_that_no_size_depends_on_is_only_noted():
    result = imported(f"{TRAINER} trainer.nnodes=2 data.seed=$(date) $EXTRA")
    assert sizes(result)["train"] == (1, 16, 8)
    assert result.stderr == (
        "Note: some arguments depend on $EXTRA, which is not set; any sizes among them are left out\n"
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("verl.experimental.one_step_off_policy.main_ppo", {"train": (1, 8, 8), "rollout": (4, 2)}),
        ("verl.experimental.fully_async_policy.fully_async_main rollout.nnodes=2", {"rollout": (8, 2)}),
        ("verl.trainer.main_generation_server trainer.nnodes=3", {"rollout": (12, 2)}),
    ],
)
def test_verls_other_entry_points_without_its_source(command, expected):
    result = imported(f"python -m {command}")
    assert expected.items() <= sizes(result).items()
    assert "strategy: Disaggregate" in result.stdout


def test_verls_configs_are_composed_as_hydra_does(folder):
    own = folder / "verl/trainer/config"
    groups = [{"model_engine": "dp"}, {"actor@actor_rollout_ref.actor": "${model_engine}_actor"}, "_self_"]
    write(own / "ppo_trainer.yaml", {"defaults": groups, "trainer": {"nnodes": 1, "n_gpus_per_node": 4}})
    write(own / "actor/dp_actor.yaml", {"strategy": "fsdp", "ulysses_sequence_parallel_size": 2})
    megatron = {"context_parallel_size": "${oc.select:sizes.context,8}"}
    write(own / "actor/megatron_actor.yaml", {"strategy": "megatron", "megatron": megatron})
    mine = {"defaults": ["ppo_trainer", {"override model_engine": "megatron"}], "trainer": {"nnodes": 4}}
    config = write(folder / "recipe/x/config/mine.yaml", mine)
    assert sizes(run("import", config))["train"] == (1, 16, 4, 8)
    assert sizes(run("import", config, "+sizes={context:16}"))["train"] == (1, 16, 4, 16)
    assert sizes(run("import", config, "model_engine=dp"))["train"] == (1, 16, 2, 4)

    script(folder / "recipe/x/main.py", '@hydra.main(config_path="config", config_name="mine")\n')
    launch = script(folder / "recipe/x/run.sh", "python -m recipe.x.main actor_rollout_ref.a=1 env.nnodes=1")
    result = run("import", launch)
    assert sizes(result)["train"] == (1, 16, 4, 8)
    assert "env.nnodes is not carried over" in result.stderr


def test_a_slime_script_with_its_model_file(folder):
    script(folder / "scripts/models/small.sh", "MODEL=(--expert-model-parallel-size 8)")
    launch = script(folder / "scripts/run.sh", SLIME)
    result = run("import", launch)
    assert sizes(result) == {"actor": (1, 16, 2, 4, 8, 16), "rollout": (2, 4)}
    assert yaml.safe_load(result.stdout)["spec"]["pools"] == [{"name": "rollout", "gpusPerHost": 8}]
    run("plan", "-f", "-", "--nodes", "3x8", stdin=result.stdout)
    run("plan", "-f", "-", "--nodes", "2x8", stdin=result.stdout, code=1)
    colocated = run("import", launch, "--", "--colocate", "--rollout-num-gpus", 16)
    run("plan", "-f", "-", "--nodes", "2x8", stdin=colocated.stdout)
    assert "slime takes flags" in run("import", launch, "colocate=true", code=2).stderr


def test_a_slime_script_without_its_model_file():
    assert "small.sh can't be read" in imported(SLIME, code=2).stderr
    result = imported(SLIME, "--", "--actor-num-gpus-per-node=4")
    assert sizes(result)["actor"] == (1, 8, 2, 4)
    assert "some arguments depend on ${MODEL[@]}" in result.stderr


def test_slimes_engine_file_may_be_written_by_the_script():
    text = "F=$(mktemp); cat >$F <<EOF\nsglang:\n- server_groups:\n"
    text += "  - {num_gpus: 8, num_gpus_per_engine: ${T:-4}}\n"
    text += "EOF\npython train.py --rollout-num-gpus 8 --sglang-config $F"
    assert sizes(imported(text))["rollout"] == (2, 4)


def test_a_nemo_rl_config_inherits_and_is_not_taken_for_rlinfs(folder):
    write(folder / "base.yaml", NEMO)
    recipe = write(folder / "recipes/big.yaml", {"defaults": "../base.yaml", "cluster": {"num_nodes": 4}})
    listed = write(folder / "recipes/listed.yaml", {"defaults": ["big.yaml"]})
    assert sizes(run("import", listed)) == {"train": (1, 16, 2, 4), "rollout": (4, 4)}
    wider = "policy.megatron_cfg.tensor_model_parallel_size=4"
    expected = {"train": (1, 16, 4), "rollout": (2, 8, 4)}
    assert sizes(run("import", recipe, wider)) == expected
    assert sizes(imported(f"uv run examples/run_grpo.py --config {recipe} {wider}")) == expected


def test_a_nemo_rl_section_can_replace_its_parents(folder):
    write(folder / "base.yaml", NEMO)
    policy = {"_override_": True, "dtensor_cfg": {"enabled": True}}
    assert sizes(run("import", write(folder / "a.yaml", {"defaults": "base.yaml", "policy": policy}))) == {
        "train": (1, 8, 4)
    }
    assert "includes itself" in run("import", write(folder / "b.yaml", {"defaults": "b.yaml"}), code=2).stderr


def test_overrides_apply_to_rlinf_too():
    config = "cluster: {num_nodes: 1, component_placement: {actor: all}}"
    assert sizes(imported(config, "cluster.num_nodes=2", "--gpus-per-host", 8)) == {"actor": (1, 16)}


LAUNCH = f"{TRAINER} trainer.nnodes=2 trainer.n_gpus_per_node=4"


@pytest.mark.parametrize(
    "text",
    [
        'INNER=$(cat <<END\ncd /app\nLAUNCH\nEND\n)\necho "$INNER" | kubectl exec -i head -- bash',
        "printf '%s\\n' 'LAUNCH' | ssh head bash -s",
        "ssh head <<'END'\nLAUNCH\nEND",
        "cat <<END | tee last.sh | docker exec -i trainer sh\nLAUNCH\nEND",
        "cd /app && bash -eo pipefail <<END\nLAUNCH\nEND",
        "bash <<< 'LAUNCH'",
        "sbatch <<END\n#!/bin/bash\nLAUNCH\nEND",
        "cat >job.sbatch <<END\nLAUNCH\nEND\nsbatch -p gpu job.sbatch",
        "sbatch --wrap='LAUNCH'",
        "COMMAND='LAUNCH' sbatch --nodes 2 ray.sub",
        "read -r -d '' COMMAND <<END || true\nLAUNCH\nEND\nexport COMMAND\nsbatch ray.sub",
        "tmux new-session -d 'cd /app && LAUNCH'",
        "srun bash -euo pipefail -c 'LAUNCH'",
    ],
)
def test_a_launch_is_found_in_text_that_is_handed_on(text):
    assert sizes(imported("#!/bin/bash\n" + text.replace("LAUNCH", LAUNCH)))["train"] == (1, 8, 4)


@pytest.mark.parametrize(
    "text",
    ["cat <<END\nLAUNCH\nEND", "echo 'LAUNCH' | tee log", "export C='LAUNCH'; make", "grep 'LAUNCH' log"],
)
def test_a_launch_that_is_only_shown_is_none(text):
    assert "no command in it launches" in imported(text.replace("LAUNCH", LAUNCH), code=2).stderr


SLURM_SIZES = "trainer.nnodes=${SLURM_JOB_NUM_NODES:-1} trainer.n_gpus_per_node=${SLURM_GPUS_ON_NODE:-2}"


@pytest.mark.parametrize(
    "options",
    [
        "--nodes=3\n#SBATCH --gres=gpu:4",
        "--job-name=a -N 3 --gres gpu:h100:4  # --nodes=9",
        "-N3 --gres=nvme:1,gpu:4,nic:2 --time=1:00:00",
        "--nodes 3 --gpus-per-node='a100:4'",
        "--nodes=3 --gpus=12",
        "--nodes=3 --ntasks-per-node=2 --gpus-per-task=2",
        "--nodes=9\n#SBATCH --nodes=3 --gres=gpu:4\n##SBATCH --nodes=5",
    ],
)
def test_each_way_to_ask_slurm_for_a_size(options):
    assert sizes(imported(f"#!/bin/bash\n#SBATCH {options}\n{TRAINER} {SLURM_SIZES}"))["train"] == (1, 12, 4)


def test_sbatchs_command_line_overrides_the_script_and_a_range_is_not_known():
    inner = f"#SBATCH -N 2-8 --gres=gpu:4\n{TRAINER} {SLURM_SIZES}"
    assert "Slurm gives for '2-8'; add trainer.nnodes=VALUE" in imported(inner, code=2).stderr
    assert sizes(imported(f"sbatch -N 5 <<'END'\n{inner}\nEND"))["train"] == (1, 20, 4)


@pytest.mark.parametrize(
    ("parser", "arguments"),
    [
        ('while [ $# -gt 0 ]; do case "$1" in --hosts) n=$2; shift;; esac; shift; done', ["--hosts", 4]),
        ('for each in "$@"; do case $each in --hosts=*) n=${each#*=};; esac; done', ["x", "--hosts=4"]),
        ('for each in "$@"; do case $each in hosts=*) n=${each#*=};; esac; done', ["hosts=4"]),
        ('if [ "$1" = "--hosts" ]; then n=$2; fi', ["--hosts", 4]),
    ],
)
@pytest.mark.parametrize(
    "launch", [f"{TRAINER} trainer.nnodes=$n", "python train.py --colocate --actor-num-nodes $n"]
)
def test_a_script_gets_its_own_options(parser, arguments, launch):
    assert next(iter(sizes(imported(f"n=1\n{parser}\n{launch}", "--", *arguments)).values())) == (1, 32, 8)


def test_the_gpus_of_a_fork_are_named():
    result = imported("python train.py --rollout-num-gpus 8 --judge-num-gpus 4 --draft-num-gpus 0")
    assert "--judge-num-gpus is not carried over" in result.stderr
    assert "draft" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "segments"),
    [
        ("--actor-num-nodes 4 --actor-num-gpus-per-node 4", [{"size": 8, "required": "host"}]),
        ("--actor-num-nodes 1 --actor-num-gpus-per-node 16", [{"size": 8, "required": "host"}]),
        (
            "--actor-num-nodes 4 --actor-num-gpus-per-node 4 --num-gpus-per-node 4",
            [{"size": 4, "required": "host"}, {"size": 8, "preferred": "rack"}],
        ),
    ],
)
def test_slimes_node_is_not_the_actors_number(flags, segments):
    result = imported(f"python train.py {flags} --tensor-model-parallel-size 8 --rollout-num-gpus 8")
    assert yaml.safe_load(result.stdout)["spec"]["components"][0]["segments"] == segments


def test_a_ray_job_is_read_with_its_variables_and_its_config_map(folder):
    job = ray_job(name="mine")
    job["spec"] |= {"entrypoint": "bash /code/run.sh", "runtimeEnvYAML": "env_vars: {GPUS: '4'}"}
    pod = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    pod["volumes"] = [{"name": "code", "configMap": {"name": "code"}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "code", "mountPath": "/code"}]
    pod["containers"][0]["env"] = [{"name": "NNODES", "value": "3"}]
    text = f"{TRAINER} trainer.nnodes=${{NNODES:-1}} trainer.n_gpus_per_node=$GPUS"
    config_map = {"kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"run.sh": text}}
    result = run("import", write(folder / "job.yaml", config_map, job), env={"NNODES": "9"})
    assert sizes(result)["train"] == (1, 12, 4)
    assert yaml.safe_load(result.stdout)["spec"]["clusterRef"] == {"name": "mine", "kind": "RayJob"}
    pod["containers"][0]["env"] = [{"name": "NNODES", "valueFrom": {"configMapKeyRef": {}}}]
    assert (
        "$NNODES, which the cluster"
        in run("import", write(folder / "job.yaml", config_map, job), code=2).stderr
    )
