"""The job's calls against the launcher's listener, and the command line, with no Ray cluster."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rlplacement
from rlplacement.client import launcher_link
from rlplacement.launcher.command import command_environment
from rlplacement.launcher.listener import Listener
from tests.command_line import run
from tests.waiting import wait_until


@pytest.fixture
def listener(monkeypatch):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    listener = Listener(loop, "127.0.0.1")
    monkeypatch.setenv(launcher_link.LINK_VARIABLE, listener.link)
    monkeypatch.setattr(launcher_link, "_link", launcher_link._Link())
    yield listener
    listener.close()
    listener.catch_up()
    loop.call_soon_threadsafe(loop.stop)


def received(listener):
    listener.catch_up()
    return [message for _, _, message in listener.messages()]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_outside_the_launcher_the_calls_do_nothing_and_import_nothing():
    script = """import sys, rlplacement
with rlplacement.busy("save"): rlplacement.report_step(1, saved=True)
print(rlplacement.should_stop(), {"ray", "pydantic"} & sys.modules.keys())"""
    assert python("-c", script).stdout == "False set()\n"


def test_reports_arrive_from_a_process_that_forks_and_then_dies(listener):
    script = """import os, rlplacement
rlplacement.report_step(1)
if os.fork(): os.wait(); rlplacement.report_step(3, saved=True)
else: rlplacement.report_step(2)
os._exit(0)"""
    python("-c", script)
    steps = sorted(message for message in received(listener) if message != ["closed"])
    assert steps == [["step", 1, False], ["step", 2, False], ["step", 3, True]]


def test_a_request_can_be_withdrawn_until_the_job_has_heard_it(listener):
    answers = [rlplacement.should_stop()]
    for wishes in ([True, False], [True], [False]):
        for wish in wishes:
            listener.ask_to_stop(wish)
        listener.catch_up()
        answers.append(rlplacement.should_stop())
    assert answers == [False, False, True, True]
    assert received(listener) == [["asked", answer] for answer in answers]


def test_the_first_call_of_a_process_hears_an_earlier_request(listener):
    listener.ask_to_stop(True)
    assert rlplacement.should_stop()


def test_a_process_of_an_earlier_start_is_not_heard(listener, monkeypatch, caplog):
    monkeypatch.setenv(launcher_link.LINK_VARIABLE, listener.link.replace(listener.token, "earlier"))
    rlplacement.report_step(1)
    assert received(listener) == []
    assert "cannot be reached" in caplog.text


def test_training_goes_on_without_its_launcher(listener, caplog):
    rlplacement.report_step(1)
    listener.close()
    wait_until(lambda: not rlplacement.should_stop() and caplog.records, "the warning")
    rlplacement.report_step(2)
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("step", "error"), [(-1, ValueError), (2**60, ValueError), (1.5, TypeError)])
def test_a_bad_step_is_an_error(listener, step, error):
    with pytest.raises(error):
        rlplacement.report_step(step)


def test_a_submitted_jobs_configuration_is_kept():
    submitted = {
        "runtime_env": {"working_dir": "gcs://a.zip", "env_vars": {"A": "1"}},
        "metadata": {"id": "j"},
    }
    environment = command_environment({"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(submitted)}, {"B": "2"}, "t")
    config = json.loads(environment["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    assert config["runtime_env"]["working_dir"] == "gcs://a.zip"
    assert config["runtime_env"]["env_vars"].items() >= {"A": "1", "B": "2"}.items()
    assert (config["metadata"], environment["B"]) == ({"id": "j", "rlplacement.io/run": "t"}, "2")


@pytest.mark.parametrize(
    "flag", ["--stall-seconds=0", "--stall-seconds=-1", "--stall-seconds=nan", "--max-restarts=-1"]
)
def test_a_bad_flag_is_named(flag):
    assert flag.partition("=")[0] in run("run", flag, "--", "true", code=2).stderr


@pytest.mark.parametrize(
    ("command", "code", "reason"),
    [
        (["no-such-command"], 127, "no-such-command: command not found"),
        ([os.devnull], 126, "is not executable"),
        ([str(Path(sys.executable).with_name("ray")), "job", "submit", "--help"], 2, "cannot watch"),
    ],
)
def test_a_command_that_cannot_run_is_reported_before_any_wait(command, code, reason):
    done = python("-m", "rlplacement", "run", "--", *command)
    assert (done.returncode, reason in done.stderr) == (code, True)
