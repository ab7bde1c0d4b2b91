import os
import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.raylab import FRUGAL, last_json


@pytest.mark.long
def test_the_learning_example_learns_with_a_bare_ray_init(tmp_path):
    # With this file in its home, the dashboard does not probe cloud metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {**os.environ, **FRUGAL, "HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    env["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 4, "CPU": 4}'
    script = ROOT / "examples" / "learning" / "learn.py"
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    rewards = last_json(done.stdout)["rewards"]
    assert rewards[0] < 0.5
    assert rewards[-1] > 0.95
