import pickle
import subprocess
import sys
from collections import Counter

import pytest

import rlplacement
from rlplacement.client import probes, ray_state
from rlplacement.client.component import join_paths
from rlplacement.client.ray_state import GroupState
from rlplacement.client.snapshot import Snapshot
from tests.clusters import component, grid, job, racks
from tests.unit.client.placements import placed, published

TRAIN = component("train", workers=4, gpu=1, cpu=1)
BUFFER = component("buffer", perHostOf="train")


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, rlplacement; print(sorted({'ray', 'pydantic', 'yaml'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_every_public_name_loads():
    assert all(getattr(rlplacement, name) for name in rlplacement.__all__)
    assert not hasattr(rlplacement, "conect")


def test_connect_asks_for_ray_init():
    with pytest.raises(rlplacement.PlacementError, match=r"call ray\.init\(\) first"):
        rlplacement.connect("job")


def test_an_error_survives_the_way_back_from_an_actor():
    error = pickle.loads(pickle.dumps(rlplacement.Refused("job", "DoesNotFit", "no rack")))
    assert (type(error), error.reason, error.message) == (rlplacement.Refused, "DoesNotFit", "no rack")


def test_workers_come_in_replica_then_rank_order():
    spec = job(component("rollout", replicas=2, workers=4, gpu=1, topology={"required": "rack"}))
    rollout = placed(spec, racks([2, 2], [2, 2]))["rollout"]
    assert [(w.replica, w.rank, w.local_rank) for w in rollout] == [
        (replica, rank, rank % 2) for replica in range(2) for rank in range(4)
    ]
    assert [replica.workers for replica in rollout.replicas] == [rollout[:4], rollout[4:]]
    assert [len({w.domains["rack"] for w in replica}) for replica in rollout.replicas] == [1, 1]
    assert list(rollout[0].domains) == ["zone", "block", "rack", "host"]


def test_an_unknown_component_is_told_the_known_ones():
    with pytest.raises(KeyError, match="no component 'trainer'; it has train, buffer"):
        placed(job(TRAIN, BUFFER), racks([4]))["trainer"]


def test_a_buffer_serves_the_train_workers_on_its_host():
    placement = placed(job(BUFFER, TRAIN), racks([2, 2]))
    served = placement.trainers_by_buffer()
    assert served == {buffer: buffer.peers for buffer in placement["buffer"]}
    assert [[w.host for w in workers] for workers in served.values()] == [[b.host] * 2 for b in served]


def test_a_lone_buffer_serves_all():
    placement = placed(job(TRAIN, component("buffer")), racks([2, 2]))
    assert list(placement.trainers_by_buffer().values()) == [placement["train"].workers]


def test_nodes_pools_and_the_summary():
    spec = job(TRAIN, component("rollout", replicas=2, gpu=2))
    placement = placed(spec, racks([0, 4], [4]))
    assert [(n.rank, n.gpu_ranks) for n in placement.nodes] == [
        (0, range(0)),
        (1, range(4)),
        (2, range(4, 8)),
    ]
    assert placement.pools == {name: placement[name].nodes for name in ("train", "rollout")}
    assert placement.summary().splitlines() == [
        "job: generation 1, 8 GPUs in 3 groups",
        "component  workers  zones  blocks  racks  hosts",
        "train      4        1      1       1      1",
        "rollout    2        1      1       1      1",
        "total      6        1      1       2      2",
    ]


@pytest.mark.parametrize(
    ("footprints", "asked"),
    [
        ([1], [1]),
        ([0.25], [0.25]),
        ([1, 1], [0.5, 0.5]),
        ([1, 1, 1], [0.3333] * 3),
        ([1, 0.25], [0.5, 0.125]),
        ([1, 0.3], [0.5263, 0.1578]),
        ([1, 2], [0.5, 0.5]),
        ([2], [2]),
    ],
)
def test_time_shared_gpus_are_asked_for_in_fractions_that_fit(footprints, asked):
    components = [
        component(f"actor-{at}", gpu=gpu, workers=2 * int(1 / gpu) if gpu < 1 else 2 // gpu)
        for at, gpu in enumerate(footprints)
    ]
    placement = placed(job(*components, strategy="Colocate"), racks([2]))
    assert [{worker.num_gpus for worker in each} for each in placement.values()] == [{gpu} for gpu in asked]
    in_bundle = Counter()
    for worker in placement.workers:
        in_bundle[worker.group_id, worker.bundle_index] += round(worker.num_gpus * 10_000)
    assert max(in_bundle.values()) <= 10_000 * max(1, *asked)


def test_only_the_gpus_that_overlap_are_split():
    placement = placed(job(TRAIN, component("rollout", workers=2, gpu=1), strategy="Colocate"), racks([4]))
    assert [worker.num_gpus for worker in placement["train"]] == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize(("version", "num_gpus"), [((2, 61), 0.5), ((2, 49), 0)])
def test_a_multi_gpu_worker_that_overlaps_is_told_its_devices(monkeypatch, version, num_gpus):
    def devices(bundles, along_with):
        return [probes.Devices("HIP_VISIBLE_DEVICES", (str(4 + each.bundle_index),)) for each in bundles]

    monkeypatch.setattr(probes, "devices", devices)
    monkeypatch.setattr(ray_state, "ray_version", lambda: version)
    spec = job(TRAIN, component("rollout", replicas=2, gpu=2), strategy="Colocate")
    options = placed(spec, racks([4]))["rollout"][1].options()
    assert options["num_gpus"] == num_gpus
    assert options["runtime_env"]["env_vars"] == {
        "HIP_VISIBLE_DEVICES": "6,7",
        "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    }


def test_overrides_replace_options_but_merge_the_runtime_env():
    spec = job(component("env", cpu=2, memory="1Ki", custom={"sim": 1}))
    env = placed(spec, racks([0], custom={"sim": 1}))["env"]
    [worker] = env.with_env({"A": "1", "B": "2"})
    options = worker.options(num_cpus=1, runtime_env={"pip": ["x"], "env_vars": {"B": "3"}})
    assert options.pop("scheduling_strategy").placement_group_bundle_index == 0
    assert options == {
        "num_cpus": 1,
        "num_gpus": 0,
        "memory": 1024,
        "resources": {"sim": 1},
        "runtime_env": {"pip": ["x"], "env_vars": {"A": "1", "B": "3"}},
    }
    assert worker.options()["runtime_env"] == {"env_vars": {"A": "1", "B": "2"}}
    assert "runtime_env" not in env[0].options()


@pytest.mark.parametrize(
    ("new", "old", "joined"), [("/a", "", "/a"), ("/a:/b", "/b:/c", "/a:/b:/c"), ("/a:", ":/c::", "/a:/c")]
)
def test_paths_join_new_first_with_no_repeat_and_no_empty_entry(new, old, joined):
    assert join_paths(new, old) == joined


def test_what_needs_a_host_says_so_under_ray_default():
    train = placed(job(TRAIN, strategy="RayDefault"), racks([4]))["train"]
    assert (train[0].host, train[0].group, train[0].domains) == (None, None, {})
    for needs_host in (train.with_torch_distributed, train[0].gpu_ids):
        with pytest.raises(rlplacement.PlacementError, match="RayDefault"):
            needs_host()


def test_a_pickled_worker_does_not_grow_with_the_job():
    def size(hosts):
        train = placed(job(component("train", workers=4 * hosts, gpu=1)), grid(hosts=hosts))["train"]
        assert pickle.loads(pickle.dumps(train[0])) == train[0]
        return len(pickle.dumps(train[0]))

    assert size(64) < 1.1 * size(1)


def test_changes_tell_a_new_group_from_a_healed_one():
    def engines(replicas):
        return job(component("rollout", replicas=replicas, workers=2, gpu=1))

    cluster = racks([2, 2, 2])
    before = placed(engines(3), cluster)
    healed_host = before["rollout"].replicas[2][0].host
    after = placed(engines(3), cluster, group_ids={1: 99}, node_ids={healed_host: "new"})
    change = after.changes_since(before)
    assert (change.added, change.removed) == ((), ())
    assert (change.rebuilt, change.healed) == (after["rollout"][2:4], after["rollout"][4:])
    assert placed(engines(2), cluster).changes_since(before).removed == before["rollout"][4:]


@pytest.mark.parametrize(
    ("state", "live", "problem"),
    [
        (GroupState("CREATED", ("id-r0-h0",)), {"id-r0-h0"}, None),
        (GroupState("CREATED", ("id-r0-h0",)), set(), "the host r0-h0 is lost"),
        (GroupState("RESCHEDULING", (None,)), {"id-r0-h0"}, "is RESCHEDULING in Ray"),
        (GroupState("CREATED", ("other",)), {"id-r0-h0"}, "is not on its planned hosts"),
    ],
)
def test_what_is_published_is_held_against_ray(state, live, problem):
    snapshot = Snapshot(published(job(component("env")), racks([0])))
    found = snapshot.mismatch({snapshot.group_ids[0]: state}, live)
    assert found.endswith(problem) if problem else found is None


def test_a_supervisor_refuses_bad_arguments_before_any_actor_starts():
    placement = placed(job(TRAIN, strategy="RayDefault"), racks([4]))
    with pytest.raises(TypeError, match=r"the placement from connect\(\), not 'job'"):
        rlplacement.Supervisor("job")
    with pytest.raises(ValueError, match="save_seconds must be at least 0, not -1"):
        rlplacement.Supervisor(placement, save_seconds=-1)
    supervisor = rlplacement.Supervisor(placement)
    with pytest.raises(KeyError, match="no component 'trainer'; it has train"):
        supervisor.keep("trainer", print)
    with pytest.raises(rlplacement.PlacementError, match="no MASTER_ADDR"):
        supervisor.keep("train", print, torch_distributed=True)
    supervisor.keep("train", print)
    with pytest.raises(ValueError, match="train is already kept"):
        supervisor.keep("train", print)


@pytest.mark.parametrize("names", ["torch", 5, ["torch", None]])
def test_what_is_no_list_of_names_is_refused(names):
    supervisor = rlplacement.Supervisor(placed(job(TRAIN), racks([4])))
    with pytest.raises(TypeError, match="preload must be a list of names, not"):
        supervisor.keep("train", print, preload=names)
    with pytest.raises(TypeError, match="levels must be a list of names, not"):
        rlplacement.reserve("job", job(TRAIN), levels=names)
