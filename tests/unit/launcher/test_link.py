"""The job's calls against the launcher's listener, and the command line, with no Ray cluster."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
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


@pytest.mark.parametrize("is_cut_off", [False, True], ids=["frozen", "cut off"])
def test_a_launcher_that_does_not_answer_holds_up_only_the_first_call(listener, monkeypatch, is_cut_off):
    """Nothing accepts from this socket. Once its backlog is full, Linux drops further attempts in silence."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.socket() as other:
        if is_cut_off:
            other.connect(server.getsockname())
        monkeypatch.setenv(launcher_link.LINK_VARIABLE, f"127.0.0.1 {server.getsockname()[1]} token")
        monkeypatch.setattr(launcher_link, "_RECONNECT_SECONDS", 0)
        began = time.monotonic()
        assert not rlplacement.should_stop()
        assert 1 < time.monotonic() - began < 3
        began = time.monotonic()
        # This is more than the socket's buffers hold.
        assert sum(launcher_link._link.send("x" * 2**22) for _ in range(5)) < 5
        rlplacement.report_step(1)
        assert not rlplacement.should_stop()
        assert time.monotonic() - began < 1.5


def test_a_line_that_the_socket_takes_in_parts_arrives_whole(listener):
    rlplacement.should_stop()
    listener._loop.call_soon_threadsafe(time.sleep, 1)
    while launcher_link._link.send("x" * 50_000):
        pass
    wait_until(lambda: launcher_link._link.send("last"), "room in the socket")
    kinds = []
    wait_until(lambda: kinds.extend(each[0] for each in received(listener)) or "last" in kinds, "the last")
    assert set(kinds) == {"asked", "x" * 50_000, "last"}


def test_a_program_that_would_die_of_sigpipe_outlives_its_launcher():
    script = """import os, signal, socket, time, rlplacement
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
server = socket.create_server(("127.0.0.1", 0))
os.environ["RLPLACEMENT_RUN"] = f"127.0.0.1 {server.getsockname()[1]} token"
rlplacement.report_step(0)
with server, server.accept()[0] as connection: time.sleep(0.1); connection.recv(4096)
for step in range(1, 4): time.sleep(0.05); rlplacement.report_step(step)"""
    done = python("-c", script)
    assert (done.returncode, "cannot be reached" in done.stderr) == (0, True)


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
