"""What a user is told before anything is built, and which back end is chosen."""

import subprocess

import pytest

from e2e.cluster import backends, kind, local
from tests.paths import ROOT

ROOTLESS = {"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]}
DESKTOP = {"OperatingSystem": "Docker Desktop", "KernelVersion": "6.10.14-linuxkit"}


def missing(machine, purpose, **variables):
    # Without site-packages, as make runs it before there is a .venv.
    done = machine.run("e2e.cluster.backends", purpose, options=["-S"], **variables)
    listed = [line[4:] for line in done.stderr.splitlines() if line.startswith("  - ")]
    assert (done.returncode, bool(done.stderr)) == (bool(listed), bool(listed)), done.stderr
    return listed


def test_one_message_lists_all_that_is_missing_and_nothing_is_started(machine):
    for name in ("docker", "go", "micromamba", "sudo"):
        (machine.bin / name).unlink()
    (machine.folder / "max_user_instances").write_text("128\n")
    (machine.folder / "max_user_watches").write_text("65536\n")
    done = machine.run("e2e.cluster", "up")
    first, *needs, last = done.stderr.splitlines()
    assert (done.returncode, first) == (1, "error: the kind cluster needs:")
    causes = [
        "`micromamba`",
        "`go`",
        "a Docker engine",
        "`sudo sysctl fs.inotify.max_user_instances=512`",
        "`sudo ip`",
    ]
    assert all(cause in need for cause, need in zip(causes, needs, strict=True))
    assert "it lacks: root" in last
    assert not machine.cluster.exists()


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"ServerVersion": ""}, "`docker info` finds none"),
        ({"ServerVersion": "19.03.15"}, "Docker 20.10 or later"),
        ({"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}, "not a snap"),
        ({"NCPU": 1}, "2 CPUs"),
        ({"MemTotal": 2 * 2**30}, "4 GiB of memory"),
        # This file system has no free space.
        ({"DockerRootDir": "/proc"}, "10.5 GiB of free disk"),
        (ROOTLESS | {"CgroupVersion": "1"}, "cgroup v2"),
        (ROOTLESS | {"CPUShares": False}, "delegation"),
    ],
)
def test_an_engine_that_cannot_run_the_demo_is_refused(machine, engine, cause):
    machine.set(engine=machine["engine"] | engine)
    (need,) = missing(machine, "demo")
    assert cause in need


def test_an_engine_on_another_machine_is_refused(machine):
    machine.set(endpoint="ssh://builder")
    (need,) = missing(machine, "demo")
    assert "ssh://builder" in need


@pytest.mark.parametrize("engine", [ROOTLESS, DESKTOP])
def test_an_engine_that_the_host_cannot_route_to_serves_for_the_demo_alone(machine, engine):
    machine.set(engine=machine["engine"] | engine)
    assert missing(machine, "demo") == []
    (need,) = missing(machine, "tests")
    assert "runs as root" in need


@pytest.mark.parametrize(
    ("route", "conflicts"),
    [
        ({"dst": "10.96.0.0/16", "dev": "tun0"}, 1),
        ({"dst": "10.244.3.7", "dev": "tun0", "table": "52"}, 1),
        ({"dst": "10.0.0.0/8", "type": "blackhole"}, 2),
        ({"dst": "10.97.0.0/16", "dev": "tun0"}, 0),
        ({"dst": "0.0.0.0/1", "dev": "tun0"}, 0),
    ],
)
def test_the_tests_take_no_address_that_the_user_routes(machine, route, conflicts):
    machine.set(routes=[*machine["routes"], route])
    assert [route["dst"] in need for need in missing(machine, "tests")] == [True] * conflicts


def test_a_sudo_that_refuses_stops_the_tests_and_not_the_demo(machine):
    machine.set(fails="sudo")
    assert missing(machine, "demo") == []
    (need,) = missing(machine, "tests")
    assert "`sudo ip`" in need


def test_the_local_back_end_lists_its_own_needs(machine):
    needs = missing(machine, "demo", RLPLACEMENT_TEST_BACKEND="local")
    assert needs[0] == "root"
    assert needs[-1] == "Go 1.21 or later, which builds KubeRay: this is go1.19"


@pytest.fixture
def choose(monkeypatch):
    def choose(*, obstacles=(), exists=None, named=""):
        monkeypatch.setattr(local, "obstacles", lambda: obstacles)
        monkeypatch.setattr(local, "is_running", lambda: exists is local)
        monkeypatch.setattr(kind, "has_state", lambda: exists is kind)
        monkeypatch.setenv(backends.BACKEND_VARIABLE, named)
        return backends.backend.__wrapped__()

    return choose


def test_local_is_chosen_wherever_it_can_run(choose):
    assert choose() is local
    assert choose(obstacles=["root"]) is kind
    assert choose(named="kind") is kind


def test_a_cluster_that_exists_keeps_its_back_end(choose):
    assert choose(exists=kind) is kind
    assert choose(exists=local, obstacles=["root"]) is local
    with pytest.raises(backends.MissingPrerequisite, match="a local cluster exists"):
        choose(exists=local, named="kind")


@pytest.mark.parametrize(
    "target", ["demo", "test", "test-long", "test-e2e", "test-steering", "chaos", "cluster-up"]
)
def test_make_checks_before_it_does_anything_else(target):
    dry_run = ["make", "--dry-run", "--always-make", "--no-print-directory", target]
    first = subprocess.check_output(dry_run, cwd=ROOT, text=True).replace("\\\n", "").splitlines()[0]
    assert first.endswith(f"e2e.cluster.backends {'demo' if target == 'demo' else 'tests'}")
