import pytest
import yaml

from tests.command_line import run, run_json, write


def imported(config, *flags, code=0):
    return run("import", "-", "--name", "job", *flags, stdin=yaml.safe_dump(config), code=code)


def spec_of(config):
    return yaml.safe_load(imported(config).stdout)["spec"]


def places(config, nodes):
    """By component, each worker's host and GPUs."""
    found = {}
    for rank in run_json("plan", "-f", "-", "--nodes", nodes, stdin=imported(config).stdout)["ranks"]:
        found.setdefault(rank["component"], []).append((rank["host"], *rank["gpus"]))
    return found


def auto(strategy, env=({"num_workers": 2, "num_gpus": 1},), env_strategy="default", **cluster):
    return {
        "cluster": {"placement": {"strategy": strategy, "env_strategy": env_strategy}, **cluster},
        "env": list(env),
    }


def manual(*pools, env=(), **cluster):
    return {
        "cluster": {"placement": {"mode": "manual"}, "resource_pool": list(pools), **cluster},
        "env": list(env),
    }


def pool(name="global_pool", num_node=2, num_gpus=8, **ranges):
    return {"name": name, "num_node": num_node, "num_gpus": num_gpus, **ranges}


def test_an_automatic_config():
    env = [{"num_workers": 6, "num_gpus": 0.5, "num_cpus": 2}, {"num_workers": 3}]
    config = auto(
        "disaggregate", env, "device-colocate", train_worker_num=4, train_each_gpu_num=2.0, eval_worker_num=3
    )
    assert spec_of(config) == {
        "clusterRef": {"name": "job"},
        "envStrategy": "DeviceColocate",
        "components": [
            {"name": "train", "workers": 4, "resources": {"gpu": 2, "cpu": 1}},
            {"name": "eval", "replicas": 3, "resources": {"gpu": 1, "cpu": 1}},
            {"name": "env-0", "replicas": 6, "resources": {"gpu": 0.5, "cpu": 2}},
            {"name": "env-1", "replicas": 3},
            {"name": "buffer", "perHostOf": "train"},
        ],
    }
    assert imported(config).stderr == ""


def test_colocate_lays_eval_and_env_under_train():
    config = auto("colocate", [{"num_workers": 8, "num_gpus": 1}], train_worker_num=16, eval_worker_num=8)
    found = places(config, "2x8")
    assert found["eval"] + found["env"] == found["train"]
    assert len(found["buffer"]) == 2


def test_the_default_strategy_leaves_it_to_ray():
    spec = spec_of({"cluster": {"buffer_worker_num": 3}})
    assert (spec["strategy"], spec["components"][-1]) == ("RayDefault", {"name": "buffer", "replicas": 3})


def test_manual_ranges_with_gaps_keep_their_hosts():
    ranges = {"train": "4-5, 12-13", "eval": "2-3, 10-11", "env": "0-1, 8-9"}
    env = [{"num_workers": 2, "num_gpus": 1}] * 2
    found = places(manual(pool(**ranges), env=env, train_worker_num=4, eval_worker_num=4), "2x8")
    hosts = {name: [place[0] for place in each] for name, each in found.items()}
    first, second = hosts["train"][0], hosts["train"][-1]
    assert first != second
    assert (
        hosts["train"] == hosts["eval"] == hosts["env-0"] + hosts["env-1"] == [first, first, second, second]
    )


def test_pools_get_hosts_of_their_own_and_may_split_a_component():
    config = manual(pool("a", 1, train="0", eval="1-2"), pool("b", 1, eval="0-3"), eval_worker_num=4)
    found = places(config, "2x8")
    assert {place[0] for place in found["eval"]}.isdisjoint(place[0] for place in found["eval-b"])
    assert "eval lies in several pools, so it becomes eval, eval-b" in imported(config).stderr
    assert "resource_pool[1].eval: no worker needs GPUs 2-3" in imported(config).stderr


def test_fractions_and_cpu_only_workers_on_a_manual_pool():
    config = manual(
        pool(train=0, eval="1-2"), env=[{"num_workers": 5}], eval_worker_num=3, eval_each_gpu_num=0.5
    )
    found = places(config, "2x8")
    assert found["eval"][0] == found["eval"][1] != found["eval"][2]
    assert [len(place) for place in found["env"]] == [1] * 5


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (auto("colocate", enable_offload=True), "cluster.enable_offload is not carried over"),
        (auto("colocate", eval_workers_num=2), "did you mean 'eval_worker_num'?"),
        (auto("colocate", remote_eval=False), "eval runs in the driver"),
        (auto("colocate", resource_pool=[pool()]), "mode is not manual"),
        (manual(pool("训练", train=0, eval=1)), "resource_pool[0].name becomes pool-0"),
        (auto("colocate", env=()), "no env component"),
        (auto("colocate") | {"buffer": {"storage": {"device": "cuda"}}}, "buffer.storage.device"),
        (manual(pool(num_gpus=[8, 4], train=0, eval=9)), "resource_pool[0].num_gpus is not carried over"),
        (manual(pool(train=0, eval=1, node_ids=["a", "b"])), "node_ids is not carried over"),
    ],
)
def test_what_is_not_carried_over_is_named(config, words):
    assert words in imported(config).stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            auto("colocated"),
            "cluster.placement.strategy: 'colocated' is not a valid value; did you mean 'colocate'?",
        ),
        (auto("colocate", train_worker_num="many"), "cluster.train_worker_num: expected a number"),
        (auto("colocate", train_worker_num="???"), "cluster.train_worker_num: is required"),
        (auto("colocate", train_each_gpu_num=1.5), "for train"),
        (auto("colocate", env=[3]), "env[0]: expected a mapping"),
        (manual(), "cluster.resource_pool: is required"),
        (manual(pool(train="0-16", eval=0)), "resource_pool[0].train: GPU 16 is past the end"),
        (manual(pool(train="0-9999999", eval=0)), "resource_pool[0].train: names more than"),
        (manual(pool(train="0-1", eval=0), train_worker_num=4), "hold 2 of the 4 workers of train"),
        ({"model": "large"}, "RLightning's train_worker_num or RLinf's component_placement"),
    ],
)
def test_a_mistake_is_named(config, words):
    assert words in imported(config, code=2).stderr


def test_hydra_defaults_are_followed(tmp_path):
    defaults = [{"cluster": "two"}, {"env": "sim"}, {"log": "absent"}, {"buffer": "absent"}, "_self_"]
    main = write(
        tmp_path / "Train_PPO.yaml", {"defaults": defaults, "size": 2, "cluster": {"eval_worker_num": 3}}
    )
    cluster = {"defaults": [{"resource_pool": "one"}], "placement": {"mode": "manual"}, "eval_worker_num": 1}
    write(tmp_path / "cluster/two.yaml", cluster | {"train_worker_num": "${size}"})
    write(tmp_path / "cluster/resource_pool/one.yaml", [pool(train="0-1", eval="2-4", env="5-6")])
    write(
        tmp_path / "env/sim.yaml",
        [{"num_workers": "${cluster.train_worker_num}", "num_gpus": 1, "seed": "${now:%s}"}],
    )
    result = run("import", main, "--cluster", "ray", "-n", "team")
    found = yaml.safe_load(result.stdout)
    assert (found["metadata"], found["spec"]["clusterRef"]) == (
        {"name": "train-ppo", "namespace": "team"},
        {"name": "ray"},
    )
    assert [each.get("gpuRange") for each in found["spec"]["components"]] == ["0-1", "2-4", "5-6", None]
    assert result.stderr.count("\n") == 1
    assert "buffer/absent.yaml" in result.stderr


def test_sections_in_files_of_their_own(tmp_path):
    config = auto("colocate", train_worker_num=4)
    files = [write(tmp_path / f"{section}.yaml", config[section]) for section in config]
    assert run("import", *files, "--name", "job").stdout == imported(config).stdout


def test_a_package_line_moves_a_file(tmp_path):
    (tmp_path / "size").mkdir()
    (tmp_path / "size/big.yaml").write_text("# @package _global_\ncluster: {train_worker_num: 9}\n")
    main = write(tmp_path / "main.yaml", {"defaults": [{"size": "big"}]})
    assert run_json("import", main)["spec"]["components"][0]["workers"] == 9


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"defaults": ["main"]}, "includes itself"),
        ({"a": "${b}", "b": "${a}", "cluster": {"train_worker_num": "${a}"}}, "circle"),
        ({"a": "${a}${a}${a}", "cluster": {"train_worker_num": "${a}"}}, "circle"),
        ({"cluster": {"train_worker_num": "${absent}"}}, "refers to nothing"),
        ({"cluster": {"train_worker_num": "${oc.env:WORKERS}"}}, "only when the job runs"),
    ],
)
def test_references_that_lead_nowhere(tmp_path, config, words):
    assert words in run("import", write(tmp_path / "main.yaml", config), code=2).stderr
