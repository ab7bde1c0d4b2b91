import re
from itertools import product

import pytest

from rlplacement.topology.levels import (
    DEFAULT_LEVELS,
    ZONE_KEY,
    Level,
    check_levels,
    domain_labels,
    domains_of,
    label_value,
    replica_rack,
)

LEVELS = (Level("zone", ("z",)), Level("block", ("b",)), Level("rack", ("r", "old-r")))
VALID_LABEL = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def test_a_domain_is_its_whole_path():
    assert domains_of({"z": "z1", "b": "b1", "r": "r1"}, LEVELS) == ("z1", "z1_b1", "z1_b1_r1")


def test_different_paths_have_different_valid_ids():
    paths = list(product(["", "a", "b", "a_b", "a-b", "a.", "x" * 63, "x" * 62 + "y"], repeat=3))
    ids = [domains_of(dict(zip("zbr", path, strict=True)), LEVELS)[2] for path in paths if path[2]]
    assert len(set(ids)) == len(ids)
    assert all(VALID_LABEL.fullmatch(each) for each in ids)


def test_the_first_key_with_a_value_wins():
    assert domains_of({"r": "new", "old-r": "old"}, LEVELS) == (None, None, "new")
    assert domains_of({"z": "", "r": "", "old-r": "old"}, LEVELS) == (None, None, "old")


def test_a_multi_host_replica_stands_in_for_a_missing_rack_only():
    pod = {"ray.io/group": "gb200", "ray.io/worker-group-replica-index": "0"}
    assert replica_rack(pod) is None
    replica = replica_rack(pod | {"ray.io/replica-host-index": "0"})
    assert domains_of({"z": "z1"}, LEVELS, replica=replica) == ("z1", None, "gb200-0")
    assert domains_of({"r": "r1"}, LEVELS, replica=replica) == (None, None, "r1")


@pytest.mark.parametrize(
    ("block", "rack"),
    [
        ("cloud.google.com/gce-topology-block", "cloud.google.com/gce-topology-subblock"),
        ("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/network-node-layer-3"),
        ("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/ultraserver-id"),
        ("oci.oraclecloud.com/rdma.network_block_id", "oci.oraclecloud.com/rdma.local_block_id"),
        ("backend.coreweave.cloud/superpod", "ds.coreweave.com/nvlink.domain"),
        ("topology.nebius.com/tier-1", "topology.nebius.com/tier-0"),
        ("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/network-node-layer-4"),
        ("network.topology.nvidia.com/spine", "network.topology.nvidia.com/leaf"),
        ("network.topology.nvidia.com/spine", "network.topology.nvidia.com/accelerator"),
        ("fabric.topograph.run/tier-1", "nvidia.com/gpu.clique"),
    ],
)
def test_the_default_levels_know_the_clouds(block, rack):
    assert domains_of({ZONE_KEY: "z", block: "b", rack: "r"}, DEFAULT_LEVELS) == ("z", "z_b", "z_b_r")


@pytest.mark.parametrize(
    ("labels", "domains"),
    [
        ({f"topology.k8s.aws/network-node-layer-{n}": f"n{n}" for n in range(1, 5)}, (None, "n2", "n2_n4")),
        ({"topology.nebius.com/tier-2": "t2", "topology.nebius.com/tier-1": "t1"}, (None, "t1", "t1_t1")),
        (
            {f"oci.oraclecloud.com/rdma.{kind}_block_id": "no-imds-data" for kind in ("network", "local")},
            (None,) * 3,
        ),
    ],
)
def test_the_narrowest_label_that_says_anything_is_the_rack(labels, domains):
    assert domains_of(labels, DEFAULT_LEVELS) == domains


def test_any_text_becomes_a_valid_label_of_its_own():
    texts = ["", "-", "ok", "ok\n", "a b", "a,b", "$(id)", "é", "\ud800", "n" * 64, "n" * 65]
    values = [label_value(text) for text in texts]
    assert all(VALID_LABEL.fullmatch(value) for value in values)
    assert len(set(values)) == len(texts)
    assert label_value("n" * 63) == "n" * 63


@pytest.mark.parametrize(
    ("levels", "problem"),
    [
        ([Level("Rack", ("r",))], "lower-case"),
        ([Level("host", ("r",))], "reserved"),
        ([Level("slot", ("r",))], "reserved"),
        ([Level("rack", ("r",))] * 2, "given twice"),
        ([Level("rack", ())], "needs a node label key"),
        ([Level("rack", ("",))], "needs a node label key"),
        ([Level(f"l{index}", ("r",)) for index in range(8)], "at most 7"),
    ],
)
def test_bad_levels_are_refused(levels, problem):
    check_levels(DEFAULT_LEVELS)
    with pytest.raises(ValueError, match=problem):
        check_levels(levels)


def test_numbers_that_repeat_in_each_fabric_name_different_domains():
    fabric, superpod, leaves = (
        f"backend.coreweave.cloud/{key}" for key in ("fabric", "superpod", "leafgroup")
    )
    east, west = ({fabric: name, superpod: "3", leaves: "7"} for name in ("east", "west"))
    assert domains_of(east, DEFAULT_LEVELS) == (None, "east.3", "east.3_7")
    assert domains_of(west, DEFAULT_LEVELS) == (None, "west.3", "west.3_7")
    assert domains_of({fabric: "east", leaves: "7"}, DEFAULT_LEVELS) == (None, None, "east.7")
    assert domains_of({superpod: "3", leaves: "7"}, DEFAULT_LEVELS) == (None, "3", "3_7")
    assert domains_of(east, (Level("fabric", (fabric,)), Level("block", (superpod,)))) == ("east", "east_3")
    assert domain_labels(east | {"other": "x"}, DEFAULT_LEVELS) == east
