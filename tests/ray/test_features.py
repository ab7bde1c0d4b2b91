"""Every feature of the planner, through to placement groups on real Ray.

Each test judges where Ray says that the bundles are, by the labels that the nodes were started with.
"""

from collections import Counter
from contextlib import contextmanager

import pytest
import ray
from ray.util import placement_group_table

import rlplacement
from tests.clusters import GIB, component, job
from tests.planning.cost import runs
from tests.raylab import RayLab
from tests.waiting import wait_until

#  zone y, block yb:  rack p [a: 4 GPUs, b: 4]   rack q [c: 8]
#  zone z, block zb:  rack r [d: 4, e: 2]        no rack label [u: 2]        the head: CPUs only
NODES = {
    "a": ("y", "p", 4),
    "b": ("y", "p", 4),
    "c": ("y", "q", 8),
    "d": ("z", "r", 4),
    "e": ("z", "r", 2),
    "u": ("z", None, 2),
}
ZONE, RACK, HOST = ({"required": level} for level in ("zone", "rack", "host"))


@pytest.fixture(scope="module")
def lab():
    with RayLab(fast_failure=True, head={"cpus": 32, "labels": {"host-id": "head"}}) as lab:
        for name, (zone, rack, gpus) in NODES.items():
            labels = {"host-id": name, "zone-id": zone, "block-id": f"{zone}b"} | (
                {"rack-id": rack} if rack else {}
            )
            lab.add_node(
                labels=labels | {"tier": "fast" if name == "d" else "slow"},
                gpus=gpus,
                cpus=8,
                memory=(64 if name == "e" else 8) * GIB,
                resources={"disk": 2} if name == "b" else None,
            )
        with ray.init(address=lab.address, logging_level="ERROR"):
            yield lab


class Reserved:
    """A placement as Ray's own table of groups shows it."""

    def __init__(self, lab, placement):
        self.placement = placement
        self._host_of = {node.id: node.labels["host-id"] for node in (lab.head, *lab.nodes)}
        self.groups = {key: row for key, row in placement_group_table().items() if row["state"] != "REMOVED"}
        assert all(row["state"] == "CREATED" for row in self.groups.values())

    def bundle_ids(self, name):
        return [(worker.group.id.hex(), worker.bundle_index) for worker in self.placement[name]]

    def bundles(self, name):
        return [self.groups[group]["bundles"][index] for group, index in self.bundle_ids(name)]

    def hosts(self, name):
        return [
            self._host_of[self.groups[group]["bundles_to_node_id"][index]]
            for group, index in self.bundle_ids(name)
        ]

    def zones(self, name):
        return [NODES[host][0] for host in self.hosts(name)]

    def racks(self, name):
        return [NODES[host][1] for host in self.hosts(name)]

    def total(self, resource):
        return sum(each.get(resource, 0) for row in self.groups.values() for each in row["bundles"].values())


@pytest.fixture
def reserve(lab):
    made = []

    def reserve(*components, **fields):
        made.append(rlplacement.reserve("job", job(*components, **fields)))
        return Reserved(lab, made[-1])

    yield reserve
    if made:
        made[-1].release()
    wait_until(all_free, "Ray to free the groups", interval=0.05)


def all_free():
    free, total = ray.available_resources(), ray.cluster_resources()
    return all(free.get(name) == total[name] for name in ("GPU", "CPU", "memory"))


@ray.remote
class Probe:
    def gpus(self):
        return ray.get_runtime_context().get_node_id(), tuple(ray.get_gpu_ids())


@contextmanager
def actors(workers):
    started = [Probe.options(**worker.options()).remote() for worker in workers]
    yield lambda: ray.get([actor.gpus.remote() for actor in started], timeout=300)
    for actor in started:
        ray.kill(actor)


def gpus(name, **fields):
    return component(name, **{"gpu": 1, **fields})


def together(places, size):
    return all(len(set(run)) == 1 for run in runs(places, size))


def test_nested_segments_and_replicas_in_racks(reserve):
    real = reserve(
        gpus("train", workers=16, segments=[{"size": 4, **HOST}, {"size": 8, **RACK}]),
        gpus("rollout", workers=6, topology=RACK),
    )
    assert Counter(real.hosts("train")) == {"a": 4, "b": 4, "c": 8}
    assert together(real.hosts("train"), 4)
    assert together(real.racks("train"), 8)
    assert real.hosts("rollout") == list("ddddee")
    assert (len(real.groups), real.total("GPU")) == (2, 22)


def test_a_preferred_level_falls_back_to_the_required_one(reserve):
    real = reserve(gpus("rollout", replicas=2, workers=8, topology={"preferred": "host", "required": "rack"}))
    assert sorted("".join(replica) for replica in runs(real.hosts("rollout"), 8)) == ["aaaabbbb", "cccccccc"]


def test_a_required_spread_leaves_out_the_unlabelled_host(reserve):
    with pytest.raises(rlplacement.Refused, match="label"):
        reserve(gpus("rollout", replicas=4, spread=RACK))
    assert sorted(reserve(gpus("rollout", replicas=3, spread=RACK)).racks("rollout")) == ["p", "q", "r"]


def test_a_preferred_spread_is_even(reserve):
    real = reserve(gpus("rollout", replicas=4, spread={"preferred": "zone"}))
    assert Counter(real.zones("rollout")) == {"y": 2, "z": 2}


def test_the_whole_job_in_one_zone_within_its_caps(reserve):
    real = reserve(
        gpus("train", workers=6), topology={**ZONE, "maxHostsPer": {"rack": 1}}, maxWorkersPerHost=3
    )
    assert sorted(Counter(zip(real.racks("train"), real.hosts("train"), strict=True)).values()) == [3, 3]
    assert set(real.racks("train")) == {"p", "q"}


def test_selectors_memory_and_custom_resources_pick_their_hosts(reserve):
    real = reserve(
        gpus("rollout", nodeSelector={"matchLabels": {"tier": "fast"}}),
        component("buffer", memory="32Gi"),
        component("store", custom={"disk": 2}),
    )
    assert [real.hosts(name) for name in ("rollout", "buffer", "store")] == [["d"], ["e"], ["b"]]
    assert (real.bundles("buffer"), real.bundles("store")) == ([{"memory": 32 * GIB}], [{"disk": 2}])


def test_the_head_is_used_only_on_request(reserve):
    with pytest.raises(rlplacement.Refused, match="CPU"):
        reserve(component("env", cpu=20))
    assert reserve(component("env", cpu=20), useHead=True).hosts("env") == ["head"]


def test_near_and_per_host_of(reserve):
    real = reserve(
        gpus("train", workers=10),
        gpus("rollout", replicas=2, spread=HOST),
        component("env", replicas=6, cpu=1, near={"component": "rollout", **HOST}),
        component("buffer", perHostOf="train", cpu=2),
    )
    assert Counter(real.hosts("env")) == dict.fromkeys(real.hosts("rollout"), 3)
    assert [worker.peers[0].host for worker in real.placement["env"]] == real.hosts("env")
    assert sorted(real.hosts("buffer")) == sorted(set(real.hosts("train")))


def test_fractions_share_a_gpu_and_a_multi_gpu_worker_has_one_bundle(reserve):
    real = reserve(gpus("train", gpu=2), gpus("env", replicas=3, gpu=0.5))
    assert (real.bundles("train"), real.total("GPU")) == ([{"GPU": 2}], 4)
    with actors([*real.placement["train"], *real.placement["env"]]) as ask:
        train, first, second, third = ask()
    assert len(train[1]) == 2
    assert first == second != third


def test_colocate_lays_the_rest_under_train(reserve):
    real = reserve(
        gpus("train", workers=2, cpu=1), gpus("rollout", cpu=2), gpus("env", cpu=1), strategy="Colocate"
    )
    assert real.bundle_ids("train") == real.bundle_ids("rollout") + real.bundle_ids("env")
    assert real.bundles("train") == [{"GPU": 1, "CPU": 3}, {"GPU": 1, "CPU": 2}]
    with actors([*real.placement["train"], *real.placement["rollout"], *real.placement["env"]]) as ask:
        found = ask()
    assert found[:2] == found[2:]
    assert found[0] != found[1]


def test_a_multi_gpu_worker_that_overlaps_has_a_bundle_for_each_gpu(reserve):
    real = reserve(gpus("train", workers=2, gpu=2), gpus("rollout", replicas=4), strategy="Colocate")
    assert real.bundle_ids("train") == real.bundle_ids("rollout")[::2]
    assert together(real.hosts("rollout"), 2)
    assert (real.bundles("rollout"), real.total("GPU")) == ([{"GPU": 1}] * 4, 4)


def test_device_colocate_lays_env_over_rollout(reserve):
    real = reserve(
        gpus("train"), gpus("rollout", replicas=2), gpus("env", replicas=2), envStrategy="DeviceColocate"
    )
    assert real.bundle_ids("env") == real.bundle_ids("rollout")
    assert (len(real.groups), real.total("GPU")) == (3, 3)


def test_manual_ranges_with_a_shape_gaps_and_overlap(reserve):
    real = reserve(
        gpus("train", workers=4, pool="main", gpuRange="0-1,4-5"),
        gpus("rollout", replicas=2, pool="main", gpuRange="1,6"),
        strategy="Manual",
        pools=[{"name": "main", "hosts": 2, "gpusPerHost": 4}],
    )
    first, _, second, _ = real.hosts("train")
    assert first != second
    assert (real.hosts("train"), real.hosts("rollout")) == ([first, first, second, second], [first, second])
    assert real.bundle_ids("rollout")[0] == real.bundle_ids("train")[1]
    assert real.total("GPU") == 5


def test_an_exclusive_pool_has_its_racks_to_itself(reserve):
    real = reserve(gpus("train"), gpus("rollout"), pools=[{"name": "train", "exclusive": "rack"}])
    assert len({*real.racks("train"), *real.racks("rollout")} - {None}) == 2


@pytest.mark.parametrize(("layout", "sizes"), [("PerReplica", [6, 6]), ("PerHost", [4, 8]), ("Single", [12])])
def test_layouts(reserve, layout, sizes):
    # One replica fills most of c, and the other takes the rest and one host of rack p.
    real = reserve(
        gpus("rollout", replicas=2, workers=6), topology={"maxHostsPer": {"zone": 2}, **ZONE}, layout=layout
    )
    assert sorted(len(row["bundles"]) for row in real.groups.values()) == sizes


def test_ray_default_reserves_nothing_and_gives_each_buffer_a_host(reserve):
    real = reserve(gpus("train", topology=RACK), component("buffer", replicas=2), strategy="RayDefault")
    assert real.groups == {}
    with actors([*real.placement["train"], *real.placement["buffer"]]) as ask:
        train, first, second = ask()
    assert len(train[1]) == 1
    assert first[0] != second[0]


def test_growing_and_shrinking_keep_the_other_groups(reserve):
    two, three, one = (
        reserve(gpus("rollout", replicas=count, workers=4, topology=HOST)) for count in (2, 3, 1)
    )
    assert three.bundle_ids("rollout")[:8] == two.bundle_ids("rollout")
    assert one.bundle_ids("rollout") == two.bundle_ids("rollout")[:4]
    assert (len(three.groups), len(one.groups)) == (3, 1)


def test_a_repair_rebuilds_only_the_broken_group(lab, reserve):
    spare = lab.add_node(labels={"host-id": "spare", "zone-id": "y", "tier": "slow"}, gpus=16)
    components = (
        gpus("train", workers=4, topology=RACK, nodeSelector={"matchLabels": {"tier": "fast"}}),
        gpus("rollout", workers=12),
    )
    before = reserve(*components)
    assert set(before.hosts("rollout")) == {"spare"}
    lab.kill(spare)
    after = reserve(*components)
    assert after.bundle_ids("train") == before.bundle_ids("train")
    assert set(after.zones("rollout")) == {"y"}
    assert len(after.groups) == 2
