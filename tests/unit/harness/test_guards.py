"""The test harness's own promises: no route out, no stranger signalled, no silent skip."""

import os
import subprocess
import sys

import pytest

from e2e.cluster import lifecycle
from e2e.cluster.local import processes
from tests import raylab
from tests.paths import ROOT


def python(*arguments, **variables):
    env = {**os.environ, **variables}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)


def test_an_isolated_command_has_no_default_route_and_keeps_its_exit_code():
    script = "from tests.isolated import has_default_route; print(has_default_route()); exit(7)"
    done = python("-m", "tests.isolated", sys.executable, "-c", script)
    assert (done.stdout, done.returncode) == ("False\n", 7)


def test_the_lab_refuses_a_default_route(monkeypatch):
    monkeypatch.setattr(raylab, "has_default_route", lambda: True)
    with pytest.raises(RuntimeError, match="must not have a route out"):
        raylab.RayLab(python="/nonexistent").start()


def test_a_runner_in_a_pod_is_pointed_at_the_test_cluster_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "", "KUBERNETES_SERVICE_HOST": "the-runners-own"})
    monkeypatch.setattr(lifecycle.programs, "client", lambda name: tmp_path / name)
    lifecycle._set_environment()
    assert lifecycle.is_connected()
    assert "KUBERNETES_SERVICE_HOST" not in os.environ


def test_a_record_whose_id_was_reused_kills_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "RECORDS", tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        pid, boot, started = processes.identity(stranger.pid).split()
        (tmp_path / "etcd").write_text(f"{pid} {boot} {int(started) - 1}")
        processes.Process("etcd").kill()
        assert stranger.poll() is None

        (tmp_path / "etcd").write_text(f"{pid} {boot} {started}")
        processes.Process("etcd").kill()
        assert stranger.wait() == -9


@pytest.mark.parametrize(
    "source",
    ["def test_it(): pytest.skip('no')", "pytest.importorskip('absent_module')"],
    ids=["test", "module"],
)
def test_in_ci_a_skip_fails(tmp_path, source):
    (tmp_path / "test_skips.py").write_text(f"import pytest\n{source}\n")
    done = python(
        "-m", "pytest", "-p", "tests.skips", tmp_path, CI="true", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert done.returncode in (1, 2)
    assert "A skip is a failure in CI" in done.stdout
