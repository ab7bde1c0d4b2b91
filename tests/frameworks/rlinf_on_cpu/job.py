"""An embodied job as RLinf's examples build it, with the one line that gives it the placement."""

import json
from pathlib import Path

from omegaconf import OmegaConf
from rlinf.config import validate_cfg
from rlinf.runners.embodied_runner import EmbodiedRunner
from rlinf.scheduler import Cluster
from rlinf.utils.placement import HybridComponentPlacement

from rlplacement.frameworks import rlinf
from tests.frameworks.rlinf_on_cpu import workers


def main(name, folder):
    config = OmegaConf.load(Path(__file__).with_name("ppo.yaml"))
    config.runner.logger.log_path = folder
    rlinf.configure(config, name)

    config = validate_cfg(config)
    cluster = Cluster(cluster_cfg=config.cluster)
    placement = HybridComponentPlacement(config, cluster)
    groups = {
        role: worker.create_group(config).launch(
            cluster, name=config[role].group_name, placement_strategy=placement.get_strategy(role)
        )
        for role, worker in {"actor": workers.Actor, "rollout": workers.Rollout, "env": workers.Env}.items()
    }
    runner, logged = EmbodiedRunner(cfg=config, **groups), {}
    runner.metric_logger.log = lambda metrics, step: logged.setdefault(step, {}).update(metrics)
    runner.init_workers()
    runner.run()
    rewards = [float(each["env/reward"]) for each in logged.values()]
    print(json.dumps({"rewards": rewards, **{role: group.place().wait() for role, group in groups.items()}}))
