"""The loops of slime, NeMo-RL and SkyRL under `rlplacement run`, with the stand-in workers of `loops`.

Each job has six steps, and validates and saves after every third. It is asked to stop in the fourth. Its
first validation and its first save take longer than a step may, and a stall would end the run.
"""

import pytest

from tests.frameworks import loops
from tests.frameworks.places import planned

ONE_GPU = {"resources": {"gpu": 1, "cpu": 1}}
APART = {"components": [{"name": "train", **ONE_GPU}, {"name": "rollout", **ONE_GPU}]}
TOGETHER = {"components": [{"name": "train", **ONE_GPU}]}


def assert_stops_and_resumes(run, first_step):
    third, fourth, last = first_step + 2, first_step + 3, first_step + 5
    run.stop_once_held()
    assert run.exit_code() == 0
    assert run.journal.values("train") == list(range(first_step, last + 1))
    assert run.journal.values("save")[:3] == [third, fourth, last]
    assert len(run.journal.values("validate")) == 2
    assert run.interruptions() == [("Edited", 0)]
    assert (run.progress.step, run.progress.checkpoint) == (last, last)


def start_slime(run, flags, script="train.py"):
    sizes = "--actor-num-nodes 1 --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --num-gpus-per-node 1"
    steps = "--num-rollout 6 --rollout-batch-size 1 --save-interval 3"
    validation = "--eval-interval 3 --eval-prompt-data none none.jsonl --skip-eval-before-train"
    arguments = f"{sizes} {steps} {validation} --save {run.journal.folder}/saved {flags}".split()
    run.start(f"{loops.__name__}.slime", script, *arguments, path=[loops.source_of("slime")])


SLIME_SCRIPTS = [path.name for path in sorted(loops.source_of("slime").glob("train*.py"))]


@pytest.mark.parametrize("script", SLIME_SCRIPTS)
@pytest.mark.parametrize(
    "flags", ["--async-save", pytest.param("--disable-rollout-global-dataset", marks=pytest.mark.long)]
)
def test_slime_saves_on_request_and_resumes(launch, tmp_path, script, flags):
    run = launch("slime-run", APART)
    start_slime(run, f"--load {tmp_path}/saved/ {flags}", script)
    run.wait_until(lambda: run.progress.step == 2 if run.journal.values("held") else None, "the third step")
    # A save that is still being written is no checkpoint yet.
    run.wait_until(lambda: run.progress.checkpoint == (None if flags == "--async-save" else 2), "its save")

    assert_stops_and_resumes(run, first_step=0)
    assert run.journal.values("save data") == ([2, 3, 5] if flags == "--async-save" else [])
    assert run.journal.values("trainer") == 2 * planned(run.placement["train"])


def test_slime_is_refused_if_it_would_not_load_what_it_saves(launch, tmp_path):
    run = launch("slime-run", APART)
    start_slime(run, f"--load {tmp_path}/elsewhere --start-rollout-id 0")
    assert run.exit_code() == 2
    assert (
        f"--load is {tmp_path}/elsewhere, so slime ignores what it saves: pass --load {tmp_path}/saved"
        in run.log
    )
    assert "--start-rollout-id makes every start begin at the same step" in run.log
    assert not run.journal.values("trainer")


def start_nemo_rl(run, *overrides, source=None):
    settings = {
        "cluster": {"num_nodes": 1, "gpus_per_node": 1},
        "grpo": {"max_num_steps": 6, "val_period": 3, "num_prompts_per_step": 2, "val_batch_size": 1},
        "checkpointing": {"save_period": 3, "checkpoint_dir": run.journal.folder / "saved"},
        "data": {"num_workers": 0},
        "logger": {"log_dir": run.journal.folder / "logs"},
    }
    given = [f"{section}.{key}={value}" for section, each in settings.items() for key, value in each.items()]
    source = source or loops.source_of("nemo_rl")
    run.start(
        f"{loops.__name__}.nemo_rl", *given, *overrides, path=[source], env={"NEMO_RL_SOURCE": str(source)}
    )


@pytest.mark.long
def test_nemo_rl_saves_on_request_and_resumes(launch):
    run = launch("nemo-rl-run", TOGETHER)
    start_nemo_rl(run)
    assert_stops_and_resumes(run, first_step=1)
    assert run.journal.values("groups") == 2 * [[run.placement["train"][0].group_id]]


def test_nemo_rl_is_refused_if_it_never_saves(launch):
    run = launch("nemo-rl-run", TOGETHER)
    start_nemo_rl(run, "checkpointing.enabled=false")
    assert run.exit_code() == 2
    assert "checkpointing.enabled is false" in run.log
    assert not run.journal.values("groups")


@pytest.mark.long
@pytest.mark.parametrize(("val_period", "code"), [(3, 0), (0, 1)])
def test_an_error_that_asynchronous_grpo_swallows_fails_the_command(launch, val_period, code):
    """The outline of the loop divides by the period."""
    run = launch("nemo-rl-run", TOGETHER)
    run.journal.note("released")
    start_nemo_rl(run, "grpo.async_grpo.enabled=true", f"grpo.val_period={val_period}", source=loops.OUTLINES)
    assert run.exit_code() == code
    assert ("NeMo-RL's loop has ended after 0 of its 6 steps" in run.log) == bool(code)


def start_slime_with_fault_tolerance(run):
    start_slime(run, f"--load {run.journal.folder}/saved --use-fault-tolerance")


def start_nemo_rl_with_fleet_health(run):
    """No release of NeMo-RL has these settings yet."""
    apart = ["enabled=false", "resources.num_nodes=1", "resources.gpus_per_node=1"]
    start_nemo_rl(
        run,
        "cluster.num_nodes=2",
        *(f"policy.generation.colocated.{setting}" for setting in apart),
        *(f"async_rl.generation_fleet_health.{name}=true" for name in ("enabled", "restart_dead_shards")),
        source=loops.OUTLINES,
    )


@pytest.mark.long
@pytest.mark.parametrize("start", [start_slime_with_fault_tolerance, start_nemo_rl_with_fleet_health])
def test_the_trainer_runs_on_if_the_framework_restarts_a_lost_engine(lab, launch, start):
    # The engine takes this host's only CPU, so no other actor goes there.
    doomed = lab.add_node(gpus=1, cpus=1, resources={"engine": 1}, labels={"host-id": "e", "rack-id": "r3"})
    try:
        engine = {"name": "rollout", "resources": {"gpu": 1, "cpu": 1, "custom": {"engine": 1}}}
        run = launch("engines", {"components": [*TOGETHER["components"], engine]})
        start(run)
        run.wait_until(lambda: run.journal.values("held"), "the job to be held")
    finally:
        lab.kill(doomed)
    run.wait_until(lambda: "the framework restarts rollout itself" in run.log, "the launcher to see the loss")
    run.journal.note("released")

    assert run.exit_code() == 0
    assert len(run.journal.values("train")) == 6
    assert "starting the command again" not in run.log


def start_skyrl(run, *overrides, gpus=1):
    steps = "max_training_steps=6 ckpt_interval=3 eval_interval=3 hf_save_interval=6 eval_before_train=false"
    quiet = "logger=console enable_ray_gpu_monitor=false print_example_interval=0"
    settings = [
        *f"{steps} {quiet} train_batch_size=2 policy_mini_batch_size=2".split(),
        *(f"{name}_path={run.journal.folder / name}" for name in ("ckpt", "export", "log")),
        *(f"placement.{model}_num_gpus_per_node={gpus}" for model in ("policy", "ref", "critic")),
    ]
    run.start(
        f"{loops.__name__}.skyrl",
        *(f"trainer.{setting}" for setting in settings),
        f"generator.inference_engine.num_engines={gpus}",
        "generator.inference_engine.enable_ray_prometheus_stats=false",
        "data.dataloader.num_workers=0",
        *overrides,
    )


@pytest.mark.long
def test_skyrl_saves_on_request_and_resumes(launch):
    # With two GPUs to a node, SkyRL looks for two free ones on which to test peer access, and there are none.
    rest = {"name": "rest", "workers": 4, **ONE_GPU}
    run = launch("skyrl-run", {"components": [{"name": "train", "workers": 2, **ONE_GPU}, rest]})
    start_skyrl(run, gpus=2)
    assert_stops_and_resumes(run, first_step=1)
    assert run.journal.values("callback") == [3, 4, 6]
    assert run.journal.values("export") == [6]
    assert run.journal.values("groups") == 2 * [run.placement["train"][0].group_id]


@pytest.mark.long
def test_skyrls_fully_asynchronous_trainer_saves_on_request_and_resumes(launch):
    run = launch("skyrl-run", APART)
    start_skyrl(
        run,
        "trainer.fully_async.enabled=true",
        "trainer.fully_async.num_parallel_generation_workers=2",
        "trainer.placement.colocate_all=false",
        "trainer.algorithm.policy_loss_type=rollout_is",
    )
    assert_stops_and_resumes(run, first_step=1)


@pytest.mark.long
def test_skyrl_is_refused_if_it_never_saves_or_resumes(launch):
    run = launch("skyrl-run", TOGETHER)
    start_skyrl(run, "trainer.ckpt_interval=-1", "trainer.resume_mode=none")
    assert run.exit_code() == 2
    assert "trainer.ckpt_interval is -1" in run.log
    assert "trainer.resume_mode is none" in run.log
