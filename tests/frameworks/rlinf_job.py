"""An RLinf job, less the models."""

import json

import ray
from omegaconf import OmegaConf
from rlinf.scheduler import Cluster, Worker
from rlinf.utils.placement import HybridComponentPlacement, ModelParallelComponentPlacement

from rlplacement.frameworks import rlinf
from tests.frameworks.places import here


class Rank(Worker):
    def report(self):
        return here()


def places(config, cluster):
    placement = HybridComponentPlacement(config, cluster)
    return {
        name: [
            [cluster.get_node_info(each.cluster_node_rank).ray_id, ",".join(each.visible_accelerators)]
            for each in placement.get_strategy(name).get_placement(cluster)
        ]
        for name in placement.components
    }


def main():
    # As Hydra hands it over: closed to new keys, and with a placement of its own.
    config = OmegaConf.create({"cluster": {"num_nodes": 1, "component_placement": {"actor,env": "all"}}})
    OmegaConf.set_struct(config, True)
    rlinf.configure(config, "rlinf")
    assert not ray.is_initialized()

    cluster = Cluster(cluster_cfg=config.cluster)
    strategy = HybridComponentPlacement(config, cluster).get_strategy("actor")
    actors = Rank.create_group().launch(cluster, name="actor", placement_strategy=strategy)
    grouped = OmegaConf.create({"cluster": rlinf.cluster_config("rlinf", by_node_group=True)})
    seen = {"actors": actors.report().wait(), "global": places(config, cluster)}
    print(json.dumps({**seen, "by node group": places(grouped, cluster)}))


def reasoning():
    """A model-parallel job, whose config gives the rollout's nodes a variable."""
    group = {
        "label": "engines",
        "node_ranks": 0,
        "env_configs": [{"node_ranks": 0, "env_vars": [{"ROLE": "x"}]}],
    }
    layout = {"actor": "2-5", "rollout,reward": {"node_group": "engines", "placement": "0-1"}}
    config = OmegaConf.create(
        {
            "cluster": {"num_nodes": 3, "component_placement": layout, "node_groups": [group]},
            "actor": {"model": {"tensor_model_parallel_size": 2}},
            "rollout": {"tensor_parallel_size": 2},
        }
    )
    rlinf.configure(config, "reasoning")
    cluster = Cluster(cluster_cfg=config.cluster)
    placement = ModelParallelComponentPlacement(config, cluster)
    groups = {
        name: Rank.create_group().launch(cluster, name=name, placement_strategy=placement.get_strategy(name))
        for name in ("actor", "rollout")
    }
    seen = {name: group.report().wait() for name, group in groups.items()}
    print(json.dumps({**seen, "engines": [node.ray_id for node in cluster.get_node_group("engines").nodes]}))
