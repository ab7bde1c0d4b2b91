"""A framework's settings against a placement: what `import` writes passes, and a change says what to edit."""

from types import SimpleNamespace

import pytest
import yaml

from rlplacement import PlacementError
from rlplacement.api.parsing import parse_spec
from rlplacement.frameworks import openrlhf, rllib
from rlplacement.frameworks.settings_check import check_settings
from rlplacement.importer import nemo_rl, slime, verl
from rlplacement.importer.needs import as_spec
from tests import devices
from tests.clusters import component, grid, host, inventory, job, racks
from tests.command_line import kube_list, kube_node, run_json, write
from tests.paths import ROOT
from tests.unit.client.placements import placed
from tests.without_ray import RACKS, cluster

NEMO_EXAMPLE = ROOT / "examples/nemo-rl/rayjob.yaml"


def verl_needs(nodes=2, per_node=4, engine=2, **megatron):
    actor = {
        "strategy": "megatron",
        "megatron": {f"{key}_model_parallel_size": n for key, n in megatron.items()},
    }
    roles = {"actor": actor, "rollout": {"tensor_model_parallel_size": engine}}
    trainer = {"nnodes": nodes, "n_gpus_per_node": per_node}
    return verl.needs({"trainer": trainer, "actor_rollout_ref": roles, "critic": {"enable": False}})


def check(placement, needs):
    return check_settings(placement, "verl", lambda: needs)


def slime_needs(**flags):
    return slime.needs({"actor_num_nodes": 4, "tensor_model_parallel_size": 4, **flags})


@pytest.mark.parametrize("shape", RACKS, ids=str)
@pytest.mark.parametrize(
    "needs",
    [
        verl_needs(8, 8, engine=16, tensor=4, expert=4, pipeline=2),
        slime_needs(rollout_num_gpus=32, rollout_num_gpus_per_engine=4, expert_model_parallel_size=8),
        slime_needs(colocate=True, rollout_num_gpus=48, rollout_num_gpus_per_engine=16),
    ],
)
def test_an_imported_placement_passes_in_silence(needs, shape, caplog):
    spec = parse_spec({"clusterRef": {"name": "ray"}, **as_spec(needs).spec})
    assert check(placed(spec, cluster(shape)), needs) == needs
    assert not caplog.records


@pytest.mark.parametrize(
    ("needs", "problem"),
    [
        (
            verl_needs(nodes=3),
            r"ask for 12 GPUs, and train has 8: give it `replicas: 1, workers: 12`.*nnodes \(3\)",
        ),
        (
            verl_needs(tensor=4),
            r"tensor_model_parallel_size \(4\).*`segments: \[\{size: 4, required: host\}\]`",
        ),
        (
            verl_needs(engine=4),
            r"4 GPUs of train on more than one host .*rollout.tensor_model_parallel_size \(4\)",
        ),
        (slime_needs(actor_num_nodes=1, rollout_num_gpus=8), "needs a component named rollout"),
    ],
)
def test_what_the_job_cannot_run_on_is_refused(needs, problem):
    placement = placed(job(component("train", workers=8, gpu=1)), racks([2, 2, 2, 2]))
    with pytest.raises(PlacementError, match=problem):
        check(placement, needs)


@pytest.mark.parametrize(
    ("needs", "warning"),
    [
        (verl_needs(4, 2, tensor=4), "give train `segments: [{size: 4, preferred: rack}]`"),
        (verl_needs(3, 2), "ask for 6 GPUs, and train has 8"),
        (verl_needs(2, 4), "(a node: trainer.n_gpus_per_node (4))"),
    ],
)
def test_what_only_slows_the_job_or_wastes_gpus_is_a_warning(needs, warning, caplog):
    check(placed(job(component("train", workers=8, gpu=1)), racks([2, 2, 2], [2])), needs)
    assert warning in caplog.text


def test_hosts_with_no_rack_label_are_not_judged(caplog):
    hosts = inventory(*(host(f"h{at}", 2, rack=None) for at in range(4)))
    assert check(placed(job(component("train", workers=8, gpu=1)), hosts), verl_needs(4, 2, tensor=4))
    assert not caplog.records


def test_settings_that_cannot_be_read_do_not_stop_the_job(caplog):
    placement = placed(job(component("train", gpu=1)), racks([1]))
    assert check_settings(placement, "verl", lambda: verl_needs(nodes="many")) is None
    assert "were not checked against job: trainer.nnodes" in caplog.text


def test_openrlhfs_engines_are_checked_on_the_actors_gpus_or_on_their_own():
    sections = {
        "actor": {"num_nodes": 2, "num_gpus_per_node": 4},
        "vllm": {"num_engines": 2, "tensor_parallel_size": 4},
        "train": {"colocate_all": True},
    }
    args = SimpleNamespace(**{name: SimpleNamespace(**each) for name, each in sections.items()})
    spec = job(component("actor", workers=8, gpu=1), component("rollout", workers=2, gpu=1))
    openrlhf.check(args, placed(spec, racks([4, 4], [4])))
    with pytest.raises(PlacementError, match=r"vllm.tensor_parallel_size \(4\).*give actor `segments"):
        openrlhf.check(args, placed(spec, racks([2] * 5)))
    args.train.colocate_all = False
    with pytest.raises(PlacementError, match="rollout has 2: give it `replicas: 1, workers: 8`"):
        openrlhf.check(args, placed(spec, racks([4, 4], [4])))


def nemo_example():
    """The example's spec, and the needs of the sizes in its entrypoint."""
    by_kind = {each["kind"]: each["spec"] for each in yaml.safe_load_all(NEMO_EXAMPLE.read_text())}
    config = {}
    for word in by_kind["RayJob"]["entrypoint"].split():
        path, _, value = word.partition("=")
        *sections, key = path.split(".")
        section = config
        for name in sections if value else ():
            section = section.setdefault(name, {})
        section[key] = value
    return by_kind["RLPlacement"], nemo_rl.needs(config)


def test_the_nemo_rl_example_suits_its_entrypoint_and_its_segment_size_is_binding(caplog):
    spec, needs = nemo_example()
    check(placed(parse_spec(spec), grid(racks=2, hosts=18)), needs)
    assert not caplog.records
    spec["components"][0]["segments"].pop()
    with pytest.raises(PlacementError, match=r"cluster.segment_size \(16\).*`topology: \{required: rack\}`"):
        check(placed(parse_spec(spec), grid(racks=4, hosts=8)), needs)


def test_the_nemo_rl_example_leaves_out_a_node_with_no_channel_of_its_compute_domain(tmp_path):
    names = {f"r{rack}-n{at:02}": f"r{rack}" for rack in range(2) for at in range(17)}
    nodes = [kube_node(name, rack, gpus=4) for name, rack in names.items()]
    for node in nodes:
        node["status"]["allocatable"] |= {"cpu": "140", "memory": "900Gi"}
    slices = [devices.devices_on(name, devices.NIC_CLASS, 4) for name in names]
    slices += [devices.channel_on(name) for name in names if name != "r0-n03"]
    state = write(tmp_path / "nodes.json", kube_list(*devices.classes(), *nodes, *slices))
    used = {
        rank["host"].partition("/")[0]
        for rank in run_json("plan", "-f", NEMO_EXAMPLE, "--nodes", state)["ranks"]
    }
    assert len(used) == 32
    assert "r0-n03" not in used


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"num_learners": 3}, "num_learners is 3, and train has 2 workers: set num_learners=2"),
        ({"num_env_runners": 1}, "set num_env_runners=4, or give env-runners 1 workers"),
        ({"num_cpus_per_env_runner": 2}, "give env-runners `resources.cpu: 2`"),
        ({"num_gpus_per_learner": 1}, "give train `resources.gpu: 1`"),
        ({"custom_resources_per_learner": {"TPU": 1}}, "give train `resources.custom.TPU: 1`"),
    ],
)
def test_an_rllib_config_that_does_not_fit_says_what_to_change(change, problem):
    placement = placed(job(component("train", workers=2), component("env-runners", replicas=4)), racks([0]))
    config = {
        "num_learners": 2,
        "num_cpus_per_learner": "auto",
        "num_env_runners": 4,
        "num_cpus_per_env_runner": 1,
    }
    config |= dict.fromkeys(["num_gpus_per_learner", "num_gpus_per_env_runner"], 0)
    config |= dict.fromkeys(["custom_resources_per_learner", "custom_resources_per_env_runner"])
    with pytest.raises(PlacementError, match=problem):
        rllib.build_algo(SimpleNamespace(**config | change), placement)
