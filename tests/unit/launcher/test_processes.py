import os
import subprocess
import sys
import uuid

import pytest

from rlplacement.launcher import processes

HANGS = "import time\ndef hang(): print(flush=True), time.sleep(3600)\nhang()"


@pytest.mark.parametrize("pipeline", ["", "| tee log", "| cat | tee log"])
def test_the_commands_stacks_pass_its_pipeline_and_its_script_goes_no_further(tmp_path, pipeline):
    mark = processes.Mark("MARK_OF_THIS_TEST", uuid.uuid4().hex, workers=False)
    script = f'"$0" -X faulthandler -c "$1" 2>&1 {pipeline}; touch went-on'
    options = {"env": os.environ | {mark.variable: mark.value}, "cwd": tmp_path, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", script, sys.executable, HANGS], **options) as shell:
        shell.stdout.readline()
        processes.freeze(mark)
        processes.abort_for_stacks(mark)
        assert b"in hang" in shell.stdout.read()
    assert not (tmp_path / "went-on").exists()
