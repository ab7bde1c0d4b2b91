import pytest
import yaml

from rlplacement import InvalidSpec
from rlplacement.client.connection import read_spec
from rlplacement.topology.plain_hosts import levels_named, plain_hosts
from rlplacement.topology.ray_state import RayNode

SPEC = {"components": [{"name": "env"}]}


def hosts(*labels, addresses=None):
    addresses = addresses or [f"10.0.0.{at}" for at in range(len(labels))]
    nodes = [
        RayNode(id=str(at) * 56, address=address, labels=each, total={})
        for at, (each, address) in enumerate(zip(labels, addresses, strict=True))
    ]
    return plain_hosts(nodes, levels_named(["zone", "rack"]))


def resource(name, component):
    return {"kind": "RLPlacement", "metadata": {"name": name}, "spec": {"components": [{"name": component}]}}


def test_domains_are_the_labels_own_values():
    found = hosts({"zone-id": "z", "rack-id": "r1"}, {"ray.io/availability-zone": "z"}, {})
    assert [host.domains for host in found] == [("z", "r1"), ("z", None), (None, None)]


def test_one_rack_name_in_two_zones_is_two_racks():
    first, second = hosts({"zone-id": "y", "rack-id": "r1"}, {"zone-id": "z", "rack-id": "r1"})
    assert first.domains[1] != second.domains[1]


def test_ray_nodes_on_one_machine_are_different_hosts():
    found = hosts({}, {}, {"host-id": "big"}, addresses=["10.0.0.1"] * 3)
    assert [(host.name, host.node) for host in found] == [
        ("10.0.0.1-00000000", "10.0.0.1"),
        ("10.0.0.1-11111111", "10.0.0.1"),
        ("big", "big"),
    ]


@pytest.mark.parametrize(
    "documents",
    [
        [SPEC],
        [{"kind": "RayJob", "spec": {}}, None, resource("another-name", "env")],
        [resource("other", "train"), resource("job", "env")],
    ],
)
def test_the_spec_is_found_in_a_manifest(tmp_path, documents):
    path = tmp_path / "job.yaml"
    path.write_text(yaml.safe_dump_all(documents))
    assert read_spec(path, "job") == read_spec(str(path), "job") == read_spec(SPEC, "job")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("kind: RayJob", "must hold one RLPlacement"),
        ("a: [", "not valid YAML"),
        ("layout: Single\nlayout: PerHost", "line 2.*layout"),
        ("components: [{name: env, workers: 0}]", r"spec.components\[0\].workers"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, text, problem):
    path = tmp_path / "job.yaml"
    path.write_text(text)
    with pytest.raises(InvalidSpec, match=problem):
        read_spec(path, "job")
