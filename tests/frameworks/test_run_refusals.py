"""What the adapters refuse, as far as that takes no run of a framework."""

import os
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_module

from rlplacement.frameworks.adapters import verl
from rlplacement.frameworks.adapters.resuming import folder_problems
from rlplacement.topology.ray_start import GENERATED_VARIABLE

TRAINER = {"components": [{"name": "train", "resources": {"gpu": 1, "cpu": 1}}]}


def test_a_folder_that_all_hosts_see_will_do_and_so_will_a_bucket(reserve, tmp_path):
    placement = reserve("saves", TRAINER)
    assert not list(folder_problems("--save", tmp_path / "new", placement))
    assert not list((tmp_path / "new").iterdir())
    assert not list(folder_problems("--save", "s3://bucket/job", placement))


def test_a_folder_that_only_the_driver_has_is_refused(lab, reserve, tmp_path):
    """The driver mounts an emptyDir of its own there. It is first on a machine, and then in a pod."""
    (tmp_path / "kubernetes.io~empty-dir").mkdir()
    (folder := tmp_path / "data").mkdir()
    host = reserve("saves", TRAINER)["train"][0].host
    on_machine, in_pod = lab.run(f"""
        from tests.isolated import NEW_MOUNTS, libc
        MS_BIND = 0x1000
        libc("unshare", NEW_MOUNTS)
        libc("mount", b"{tmp_path}/kubernetes.io~empty-dir", b"{folder}", None, MS_BIND, None)

        import json, os, ray, rlplacement
        from rlplacement.frameworks.adapters.resuming import folder_problems
        ray.init()
        def problems():
            return list(folder_problems("--save", "{folder}/job", rlplacement.connect("saves")))
        on_machine = problems()
        os.environ["{GENERATED_VARIABLE}"] = "ray start"
        print(json.dumps([*on_machine, *problems()]))
    """)
    assert on_machine.startswith(
        f"--save is {folder}/job, and what is written there does not show on the host {host}"
    )
    assert in_pod.startswith(f"--save is {folder}/job, on an emptyDir volume")


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("trainer.save_freq=1", None),
        ("trainer.save_freq=-1", "trainer.save_freq is -1"),
        ("trainer.save_freq=0", "trainer.save_freq is 0"),
        ("trainer.resume_mode=disable", "trainer.resume_mode is disable"),
        ("trainer.resume_mode=resume_path", "trainer.resume_mode is resume_path"),
        (
            "actor_rollout_ref.actor.checkpoint.async_save=True",
            "with actor_rollout_ref.actor.checkpoint.async_save",
        ),
    ],
)
def test_verls_settings(reserve, tmp_path, override, problem):
    reserve("saves", TRAINER)
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose(
            "ppo_trainer", ["trainer.save_freq=5", f"trainer.default_local_dir={tmp_path}", override]
        )
    found = [each.partition(",")[0] for each in verl.resume_problems(config)]
    assert found == ([problem] if problem else [])


def test_a_framework_is_adapted_only_under_the_launcher_and_refused_if_it_lacks_a_hook(tmp_path):
    (tmp_path / "slime/utils").mkdir(parents=True)
    (tmp_path / "slime/utils/misc.py").touch()

    def exit_code(**variables):
        command = [sys.executable, "-c", "import slime.utils.misc"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables).returncode

    assert exit_code() == 0
    assert exit_code(RLPLACEMENT_RUN="no launcher") == 2
