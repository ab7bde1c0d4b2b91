"""The kind back end, with the real kind and kubeadm. No container starts: see stand_in.py."""

import signal

import pytest
import yaml

from e2e.cluster import programs
from e2e.cluster.layout import NODES, RAY_VERSIONS, SERVICES, ray_image

pytestmark = pytest.mark.slow


def succeeds(done):
    assert done.returncode == 0, done.stderr


def nodes(machine):
    """Each container by the name under which kubeadm registers it, with kubeadm's configuration."""
    found = {}
    for name, container in machine["containers"].items():
        parts = {part["kind"]: part for part in yaml.safe_load_all(container["kubeadm"])}
        own = parts["InitConfiguration" if name.endswith("control-plane") else "JoinConfiguration"]
        found[own["nodeRegistration"]["name"]] = container | parts
    return found


def test_kubeadm_accepts_what_kind_makes_of_the_configuration(machine, tmp_path):
    succeeds(machine.python("kind.create()"))
    found = nodes(machine)
    assert sorted(found) == sorted(NODES)
    for node in ("system", "gpu-6"):
        (tmp_path / "kubeadm.yaml").write_text(found[node]["kubeadm"])
        kubeadm = programs.servers() / "bin" / "kubeadm"
        assert programs.call(kubeadm, "config", "validate", "--config", tmp_path / "kubeadm.yaml") == "ok\n"

    # kind drops a patch that matches nothing, without a word.
    system = found["system"]
    flags = {
        name: part.get("extraArgs")
        for name, part in system["ClusterConfiguration"].items()
        if "extraArgs" in part
    }
    assert "OwnerReferencesPermissionEnforcement" in flags["apiServer"]["enable-admission-plugins"]
    assert flags["controllerManager"]["leader-elect"] == flags["scheduler"]["leader-elect"] == "false"
    assert system["InitConfiguration"]["nodeRegistration"]["taints"] == []
    assert system["KubeletConfiguration"]["cpuCFSQuota"] is False


def test_the_demo_takes_one_ray_image_no_route_and_no_sudo_and_leaves_nothing(machine):
    before = machine.belongings()
    for name in ("ip", "sudo"):
        (machine.bin / name).unlink()
    done = machine.run("e2e.cluster", "demo")
    assert "This is as far as the stand-ins go" in done.stderr, done.stderr
    assert [call.split()[3] for call in machine["calls"] if "build --tag localhost/ray" in call] == [
        ray_image()
    ]
    assert machine.belongings() == before


@pytest.mark.long
def test_the_tests_add_their_images_and_routes_once_and_the_routes_go_with_the_cluster(machine):
    before, own_routes = machine.belongings(), machine["routes"]
    succeeds(machine.python("from e2e.cluster import lifecycle; lifecycle.up(for_tests=False)"))
    assert machine["routes"] == own_routes

    succeeds(machine.run("e2e.cluster", "up"))
    found = nodes(machine)
    assert all(node["images"] == list(map(ray_image, RAY_VERSIONS)) for node in found.values())
    gateways = {route["dst"]: route["gateway"] for route in machine["routes"] if route not in own_routes}
    assert len(gateways) == len(NODES) + 1
    assert gateways["10.244.3.0/24"] == found["gpu-3"]["address"]
    assert gateways[SERVICES] == found["system"]["address"]

    machine.set(calls=[])
    succeeds(machine.run("e2e.cluster", "up"))
    succeeds(machine.run("e2e.cluster", "down"))
    assert [call for call in machine["calls"] if call.startswith("sudo") or "images import" in call] == []
    assert machine.belongings() == before


@pytest.mark.long
def test_killed_nodes_come_back_at_their_own_addresses(machine):
    def addresses():
        return {name: node["address"] for name, node in nodes(machine).items()}

    succeeds(machine.python("kind.create()"))
    before = addresses()
    lower, higher = sorted(("gpu-1", "gpu-2"), key=before.get)
    # faults.nodes_down kills a node twice when it also evicts.
    succeeds(machine.python(f"for node in {(lower, higher, lower)}: kind.kill_node(node)"))
    assert addresses() == before | {lower: "", higher: ""}
    succeeds(machine.python(f"kind.start_node({higher!r}); kind.resume()"))
    assert addresses() == before


@pytest.mark.parametrize(
    ("command", "number", "code"),
    [
        ("docker run", None, 1),
        ("docker save", None, 1),
        # By this command, the cluster has a network.
        ("docker network inspect", signal.SIGINT, 130),
        ("docker network inspect", signal.SIGTERM, 143),
    ],
)
def test_a_start_that_fails_or_is_interrupted_leaves_nothing_and_shows_no_traceback(
    machine, command, number, code
):
    before = machine.belongings()
    machine.set(fails=command, signal=number)
    done = machine.run("e2e.cluster", "up")
    assert done.returncode == code
    assert number or "the injected fault" in done.stderr
    assert "Traceback" not in done.stderr
    assert machine.belongings() == before


def test_each_cache_folder_has_a_cluster_of_its_own(machine, tmp_path):
    names = {machine.python("print(kind.NAME)", XDG_CACHE_HOME=tmp_path / each).stdout for each in "ab"}
    assert len(names) == 2
