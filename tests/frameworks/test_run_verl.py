"""Real verl, on CPUs, under `rlplacement run`."""

import pytest

from tests.frameworks import verl_on_cpu
from tests.frameworks.verl_on_cpu import task

ONE_GPU = {"resources": {"gpu": 1, "cpu": 1}}
TRAINERS = {"components": [{"name": "train", "workers": 2, **ONE_GPU}]}
APART = {"components": [*TRAINERS["components"], {"name": "rollout", **ONE_GPU}]}


@pytest.fixture(scope="module")
def node_without_cpus(lab):
    """A head is often like this, and verl's storage would choose it first. Ray takes its id only once."""
    node = lab.add_node(cpus=0, env={"RAY_OVERRIDE_NODE_ID_FOR_TESTING": "0a" * 28})
    yield
    lab.kill(node)


@pytest.fixture
def start(node_without_cpus, launch, tmp_path):
    task.write(tmp_path)

    def start(*overrides, entry_point="verl.trainer.main_ppo", spec=TRAINERS):
        run = launch("verl-run", spec)
        run.start(
            entry_point,
            *verl_on_cpu.overrides(tmp_path, learning_rate=0.04),
            "trainer.nnodes=1",
            "trainer.n_gpus_per_node=2",
            f"trainer.default_local_dir={tmp_path}/checkpoints",
            *overrides,
            env=verl_on_cpu.ENVIRONMENT,
            stall_seconds=120,
        )
        return run

    return start


def saved_steps(folder):
    return sorted(int(each.name.split("_")[-1]) for each in folder.glob("checkpoints/global_step_*"))


def test_verl_learns_saves_on_request_and_resumes(start):
    run = start(
        "trainer.save_freq=6",
        "trainer.total_training_steps=11",
        f"trainer.checkpoint_callback_class={verl_on_cpu.__name__}.callback.NoteSaves",
    )
    run.stop_once_held()

    assert run.exit_code() == 0
    steps, rewards = zip(*verl_on_cpu.rewards(run.log), strict=True)
    assert steps == tuple(range(1, 12))
    assert run.journal.values("save") == [6, 7, 11]
    assert run.interruptions() == [("Edited", 0)]
    assert (run.progress.step, run.progress.checkpoint) == (11, 11)
    # By chance the reward is 1/16. The eighth step is the first of new processes.
    assert rewards[0] < 0.2 < rewards[7]
    assert rewards[-1] > 0.6


@pytest.mark.long
def test_the_legacy_trainer_saves_on_request_and_resumes(start, tmp_path):
    steps = ["trainer.total_training_steps=60", "trainer.critic_warmup=3"]
    run = start("trainer.use_v1=False", "trainer.save_freq=1000", *steps)
    run.wait_until(lambda: verl_on_cpu.rewards(run.log), "a step")
    run.journal.note("held")
    run.stop_once_held()

    assert run.exit_code() == 0
    assert run.interruptions() == [("Edited", 0)]
    stop, last = saved_steps(tmp_path)
    assert last == 60
    # The steps of the warm-up, which leave the actor alone, count too.
    assert run.progress.first_step == 1
    assert [step for step, _ in verl_on_cpu.rewards(run.log)] == [*range(1, stop), *range(stop + 1, 61)]


FULLY_ASYNC = [
    "data.train_batch_size=0",
    # A version of the weights takes two batches of eight prompts.
    "async_training.trigger_parameter_sync_step=2",
    f"rollout.total_rollout_steps={12 * 2 * 8}",
]
ONE_STEP_OFF = ["trainer.total_training_steps=12", "hydra.searchpath=[pkg://verl.trainer.config]"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("module", "overrides", "stop"),
    [
        ("fully_async_policy.fully_async_main", FULLY_ASYNC, 3),
        ("one_step_off_policy.main_ppo", ONE_STEP_OFF, 2),
    ],
    ids=["fully async", "one step off"],
)
def test_an_asynchronous_trainer_saves_on_request_and_resumes(start, tmp_path, module, overrides, stop):
    transfer = "actor_rollout_ref.rollout.checkpoint_engine"
    run = start(
        "trainer.save_freq=1000",
        "rollout.n_gpus_per_node=1",
        "actor_rollout_ref.hybrid_engine=False",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        f"{transfer}.backend={verl_on_cpu.ENGINE}",
        f"{transfer}.custom_backend_module={verl_on_cpu.__name__}.weight_transfer",
        *overrides,
        entry_point=f"verl.experimental.{module}",
        spec=APART,
    )
    run.stop_once_held()

    assert run.exit_code() == 0
    assert run.interruptions() == [("Edited", 0)]
    assert saved_steps(tmp_path) == [stop, 12]
    assert (run.progress.step, run.progress.checkpoint) == (12, 12)
    steps, rewards = zip(*verl_on_cpu.rewards(run.log), strict=True)
    assert steps == (*range(1, stop), *range(stop + 1, 13))
    assert rewards[0] < 0.2 < 0.5 < rewards[-1]


@pytest.mark.long
def test_verls_defaults_are_refused(start):
    run = start("trainer.resume_mode=disable")
    assert run.exit_code() == 2
    assert "trainer.save_freq is -1" in run.log
    assert "trainer.resume_mode is disable" in run.log
    assert not verl_on_cpu.rewards(run.log)
