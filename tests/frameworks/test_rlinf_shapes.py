"""RLinf's own config and placement classes, on many cluster shapes and with no Ray."""

import pytest
import yaml
from omegaconf import OmegaConf
from rlinf.scheduler import Cluster
from rlinf.scheduler.cluster.config import ClusterConfig
from rlinf.scheduler.cluster.node import NodeGroupInfo, NodeInfo
from rlinf.scheduler.hardware import Accelerator, HardwareInfo, HardwareResource
from rlinf.utils.placement import HybridComponentPlacement, ModelParallelComponentPlacement

from rlplacement import PlacementError
from rlplacement.frameworks import rlinf
from rlplacement.frameworks.rlinf_section import section_for
from rlplacement.importer.rlinf import convert
from rlplacement.importer.setting import Setting
from tests.clusters import component, host, inventory, job
from tests.without_ray import RACKS, cluster, reserve

REASONING = {
    "actor": {"model": {"tensor_model_parallel_size": 4}},
    "rollout": {"tensor_parallel_size": 2},
    "algorithm": {"recompute_logprobs": True},
}
LAYOUTS = [
    {"rollout,reward": "0-15", "inference": "16-23", "actor": "24-63"},
    {"actor,rollout,reward": "0-63"},
    {"actor": "0-19", "rollout,reward": "20-55", "inference": "56-63"},
    {"actor": "0-27", "rollout": "28-39", "reward": "0-39"},
]
ROBOTS = """
num_nodes: 2
component_placement:
  actor,rollout: {node_group: 4090, placement: 0}
  env: {node_group: arms, placement: 0}
node_groups:
- label: 4090
  node_ranks: 0
  env_configs: [{node_ranks: 0, python_interpreter_path: /opt/env/bin/python, env_vars: [{MODE: fast}]}]
- label: arms
  node_ranks: 1
  hardware: {type: Franka, configs: [{node_rank: 1, controller_node_rank: 1}]}
"""


def imported(config):
    spec = convert(Setting(config), gpus_per_host=8).spec
    return {key: value for key, value in spec.items() if key != "components"}, spec["components"]


def reserve_imported(patch, config, hosts, **options):
    fields, components = imported(config)
    return reserve(patch, job(*components, **fields), hosts, **options)


def rlinf_cluster(section, nodes):
    """RLinf's `Cluster`, as its probes would fill it in on these nodes."""
    config = ClusterConfig.from_dict_cfg(section)
    infos = []
    for rank, node in enumerate(nodes):
        kinds = [(Accelerator.HW_TYPE, "NV_GPU:H100")] * len(node.gpu_ranks)
        for group in config.node_groups:
            robots = group.hardware.configs if group.hardware else ()
            kinds += [(group.hardware_type, "robot") for robot in robots if robot.node_rank == rank]
        hardware = [
            HardwareResource(kind[0], [HardwareInfo(*kind)] * kinds.count(kind)) for kind in set(kinds)
        ]
        infos.append(NodeInfo([], rank, node.node_id, node.address, 1, "python", {}, {}, hardware))
    made = object.__new__(Cluster)
    made._nodes, made._num_nodes = infos, len(infos)
    made._node_groups = [NodeGroupInfo("cluster", infos), NodeGroupInfo("node", infos, ignore_hardware=True)]
    for each in config.node_groups:
        members = [infos[rank] for rank in each.node_ranks]
        made._node_groups.append(
            NodeGroupInfo(each.label, members, each.hardware_type, each.ignore_hardware, each.env_configs)
        )
    return made


def configured(placement, config, kind=HybridComponentPlacement, *, ranked=None, may_renumber=True):
    """RLinf's cluster, and by component the processes that RLinf would start."""
    config = OmegaConf.create(config)
    ranked = list(placement.nodes) if ranked is None else ranked
    section = section_for(
        placement, ranked, rlinf.settings_of(config), by_node_group=False, may_renumber=may_renumber
    )
    config.cluster.update(section.fields)
    made = rlinf_cluster(config.cluster, section.nodes)
    placed = kind(config, made)
    return made, {name: placed.get_strategy(name).get_placement(made) for name in placed.components}


def gpus_of(made, processes):
    return [
        (made.get_node_info(each.cluster_node_rank).ray_id, gpu)
        for each in processes
        for gpu in each.visible_accelerators
    ]


def reserved(placement):
    return {(worker.node_id, gpu) for worker in placement.workers for gpu in worker.gpu_ids()}


@pytest.mark.parametrize("racks", RACKS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_parallel_placement_runs_on_the_planned_hosts(monkeypatch, layout, racks):
    config = {"cluster": {"num_nodes": 8, "component_placement": layout}, **REASONING}
    placement = reserve_imported(monkeypatch, config, cluster(racks), seed=sum(racks))
    made, processes = configured(placement, config, ModelParallelComponentPlacement)

    used = {name: gpus_of(made, processes[name]) for name in placement}
    assert set().union(*used.values()) == reserved(placement)
    for name, workers in placement.items():
        assert sorted(node for node, _ in used[name]) == sorted(worker.node_id for worker in workers)
        assert len(set(used[name])) == len(workers)
    assert [node for node, _ in used["actor"]] == [worker.node_id for worker in placement["actor"]]


@pytest.mark.parametrize("racks", RACKS, ids=str)
def test_a_placement_written_by_hand_keeps_its_segments(monkeypatch, racks):
    actor = component("actor", workers=32, gpu=1, segments=[{"size": 8, "required": "host"}])
    rollout = component("rollout", replicas=6, workers=2, gpu=1, topology={"required": "host"})
    placement = reserve(
        monkeypatch, job(actor, rollout, component("reward", workers=8, gpu=1)), cluster(racks)
    )
    config = {"cluster": {"component_placement": {}}, **REASONING}
    made, processes = configured(placement, config, ModelParallelComponentPlacement, ranked=[])
    assert {gpu for each in processes.values() for gpu in gpus_of(made, each)} == reserved(placement)
    hosts = [each.cluster_node_rank for each in processes["actor"]]
    assert [len(set(hosts[start : start + 8])) for start in range(0, 32, 8)] == [1] * 4


@pytest.mark.parametrize("racks", [racks for racks in RACKS if sum(racks) == 8], ids=str)
def test_the_nodes_own_ranks_give_unbroken_ranges_too(monkeypatch, racks):
    config = {"cluster": {"num_nodes": 8, "component_placement": LAYOUTS[0]}, **REASONING}
    placement = reserve_imported(monkeypatch, config, cluster(racks))
    config["cluster"] = rlinf.config_for(placement, placement.nodes)
    made = rlinf_cluster(OmegaConf.create(config["cluster"]), placement.nodes)
    placed = ModelParallelComponentPlacement(OmegaConf.create(config), made)
    assert (placed.actor_world_size, placed.rollout_world_size, placed.inference_world_size) == (40, 16, 8)


def test_the_auto_scheduler_gets_its_components_in_order(monkeypatch):
    layout = {"actor": "0-15", "rollout,reward": "16-39", "inference": "40-63"}
    config = {"cluster": {"num_nodes": 8, "auto_scheduler": True, "component_placement": layout}, **REASONING}
    placement = reserve_imported(monkeypatch, config, cluster((3, 3, 2)))
    _, processes = configured(placement, config, ModelParallelComponentPlacement)
    assert len(processes["actor"]) == 64


@pytest.mark.parametrize("text", ["0:0-3,1:4-5", "0-1:0,2:1,3:2-5", "0:0-1,1:2,2:3-4"])
@pytest.mark.parametrize("seed", range(3))
def test_processes_of_unequal_sizes_all_start(monkeypatch, text, seed):
    config = {"cluster": {"num_nodes": 1, "component_placement": {"actor": "0", "env": text}}}
    placement = reserve_imported(monkeypatch, config, cluster((2,)), seed=seed)
    made, processes = configured(placement, config)
    assert set(processes) == {"actor", "env"}
    assert len(processes["env"]) == int(text[-1]) + 1
    assert set(gpus_of(made, processes["env"])) == reserved(placement)


def test_a_component_that_the_config_calls_env_2_is_not_joined(monkeypatch):
    config = {"cluster": {"num_nodes": 1, "component_placement": {"env": "0", "env-2": "1-2"}}}
    _, processes = configured(reserve_imported(monkeypatch, config, cluster((1,))), config)
    assert {name: len(each) for name, each in processes.items()} == {"env": 1, "env-2": 2}


def robot_lab():
    """The machine with rank 1 has the robot, and the GPUs are not where the config has them."""
    robot = host("robot", 0, labels={"robot": "yes"})
    return inventory(
        host("head", 0, head=True), robot, host("gpus", 8), host("spare", 0, labels={"robot": "no"})
    )


def test_env_configs_follow_their_components_and_hardware_stays(monkeypatch):
    config = {"cluster": yaml.safe_load(ROBOTS)}
    made, processes = configured(reserve_imported(monkeypatch, config, robot_lab()), config)

    (actor,), (env,) = processes["actor"], processes["env"]
    group = made.get_node_group(actor.node_group_label)
    assert made.get_node_info(actor.cluster_node_rank).ray_id == "id-gpus"
    assert group.get_node_python_interpreter_path(actor.cluster_node_rank) == "/opt/env/bin/python"
    assert group.get_node_env_vars(actor.cluster_node_rank) == {"MODE": "fast"}
    assert (made.get_node_info(env.cluster_node_rank).ray_id, env.node_group_label) == ("id-robot", "arms")
    assert made.get_node_group("arms").hardware_type == "Franka"


def test_hardware_follows_a_node_selector_and_needs_no_node_ranks_then(monkeypatch):
    config = {"cluster": yaml.safe_load(ROBOTS)}
    with pytest.raises(PlacementError, match=r"node group arms names nodes by their RLINF_NODE_RANK"):
        configured(reserve_imported(monkeypatch, config, robot_lab()), config, ranked=[])

    fields, (actor, rollout, env) = imported(config)
    env["nodeSelector"] = {"matchLabels": {"robot": "yes"}}
    placement = reserve(monkeypatch, job(actor, rollout, env, **fields), robot_lab())
    made, processes = configured(placement, config, ranked=[])
    assert processes["env"][0].cluster_node_rank == 2
    assert made.get_node_info(2).ray_id == "id-robot"


@pytest.mark.parametrize("racks", [(3,), (1, 2), (2, 2, 2)], ids=str)
def test_each_node_of_a_group_keeps_its_own_env_config(monkeypatch, racks):
    each = [{"node_ranks": rank, "env_vars": [{f"ONLY_{rank}": "1"}]} for rank in (1, 2)]
    groups = [{"label": "a", "node_ranks": 0}, {"label": "b", "node_ranks": "1-2", "env_configs": each}]
    layout = {
        "actor": {"node_group": "b", "placement": "all"},
        "env": {"node_group": "a,b", "placement": "all"},
    }
    config = {"cluster": {"num_nodes": 3, "node_groups": groups, "component_placement": layout}}
    made, processes = configured(reserve_imported(monkeypatch, config, cluster(racks)), config)
    seen = [
        made.get_node_group(p.node_group_label).get_node_env_vars(p.cluster_node_rank)
        for p in processes["actor"]
    ]
    assert seen == [{"ONLY_1": "1"}] * 8 + [{"ONLY_2": "1"}] * 8
    assert [p.node_group_label for p in processes["env"]] == ["a"] * 8 + ["b"] * 16


@pytest.mark.parametrize(
    ("actor", "hosts", "problem"),
    [
        ({"workers": 6}, [8, 8], "size for actor is 4, and the placement gives it 6 GPUs"),
        (
            {"workers": 12},
            [6, 6],
            r"tensor-parallel group of actor over hosts: give actor `segments: \[\{size: 4",
        ),
    ],
)
def test_a_tensor_parallel_size_that_does_not_fit_says_what_to_change(monkeypatch, actor, hosts, problem):
    nodes = inventory(*(host(f"h{at}", gpus) for at, gpus in enumerate(hosts)))
    placement = reserve(monkeypatch, job(component("actor", gpu=1, **actor)), nodes)
    with pytest.raises(PlacementError, match=problem):
        configured(placement, {"cluster": {}, **REASONING})


def test_a_gap_that_no_numbering_closes_is_refused_only_where_rlinf_would_abort(monkeypatch):
    layout = {"actor": "0-3,8-11", "rollout": "4-7,12-15"}
    config = {"cluster": {"num_nodes": 2, "component_placement": layout}}
    placement = reserve_imported(monkeypatch, config, cluster((2,)))
    assert len(configured(placement, config)[1]["actor"]) == 8
    with pytest.raises(PlacementError, match="one unbroken range of GPUs"):
        configured(placement, config | REASONING)
