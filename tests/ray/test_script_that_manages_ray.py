"""A launch script that restarts Ray and submits a job to it, run as `import --image` has it run."""

import json
from pathlib import Path

from rlplacement import client_copy

SCRIPT = """
set -eu
PATH=$PWD/programs:$PATH
export RAY_ADDRESS=http://127.0.0.1:8265
ray stop --force; pkill -9 ray; pkill -9 python; killall raylet
ray status; pkill -f tool_server
ray start --head
ray job submit --address="$RAY_ADDRESS" --no-wait --working-dir code \\
  --runtime-env-json='{"env_vars": {"OWN": "1"}}' -- python3 main.py 'a $b' || echo "exit $?"
"""
MAIN = """
import json, os, sys, ray

def seen():
    import beside
    return [os.environ["OWN"], os.environ.get("OUTER"), beside.VALUE]

ray.init()
print(json.dumps([sys.argv[1], seen(), ray.get(ray.remote(seen).remote())]))
sys.exit(7)
"""
DRIVER = """
import json, os, subprocess
config = json.dumps({"runtime_env": {"env_vars": {"OUTER": "2"}}})
environment = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": config, "OUTER": "2"}
command = ["bash", os.environ["WRAPPER"], "bash", "run.sh"]
output = subprocess.check_output(command, cwd=os.environ["FOLDER"], env=environment, text=True)
print(json.dumps(output.splitlines()))
"""


def test_ray_stays_and_the_submitted_command_runs_in_place(lab, tmp_path):
    (tmp_path / "run.sh").write_text(SCRIPT)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/main.py").write_text(MAIN)
    (tmp_path / "code/beside.py").write_text("VALUE = 3")
    (tmp_path / "programs").mkdir()
    for name in ("ray", "pkill", "killall"):
        (tmp_path / "programs" / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/called\n')
        (tmp_path / "programs" / name).chmod(0o755)
    wrapper = Path(client_copy.__file__).with_name(client_copy.IN_RAY_JOB)
    *_, printed, code = lab.run(DRIVER, env={"WRAPPER": str(wrapper), "FOLDER": str(tmp_path)})
    assert json.loads(printed) == ["a $b", ["1", "2", 3], ["1", "2", 3]]
    assert code == "exit 7"
    assert (tmp_path / "called").read_text() == "ray status\npkill -f tool_server\n"
