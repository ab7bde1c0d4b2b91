"""SkyRL's own setup of its trainers and engines, with actors that report their place and load no model."""

import copyreg
import json
import sys
from argparse import Namespace
from unittest.mock import MagicMock

import ray

import rlplacement
from rlplacement.frameworks import skyrl
from tests.frameworks.absent import stand_in_for
from tests.frameworks.places import here, planned

SERVERS = "skyrl.backends.skyrl_train.inference_servers"


def model_class(name):
    class Model:
        def __init__(self, rank, **_):
            self.rank = rank

        def get_master_addr_port(self):
            return ray.util.get_node_ip_address(), 1

        def get_mesh_rank(self):
            return Namespace(dp_size=1)

        def report(self):
            return [self.rank, *here()]

        def nothing(self, *_, **__):
            pass

        init_worker_process_group = init_model = offload_to_cpu = _set_pad_token_id = nothing

    Model.__name__ = name
    return ray.remote(Model)


def server_class():
    class Server:
        """vLLM would start a worker in each of these bundles of the server's own group."""

        compute_num_gpus_per_server = staticmethod(lambda arguments: arguments.gpus)
        prepare_server_kwargs = staticmethod(lambda *_, _gpu_ids, **__: {"gpu_ids": _gpu_ids})

        def __init__(self, *_, bundle_indices, gpu_ids, **__):
            self.bundles, self.gpu_ids = bundle_indices, gpu_ids

        def start(self):
            return Namespace(url="")

        def report(self):
            nodes = ray.util.placement_group_table(ray.util.get_current_placement_group())[
                "bundles_to_node_id"
            ]
            return [[nodes[at], str(gpu)] for at, gpu in zip(self.bundles, self.gpu_ids, strict=True)]

    return Server


def run(spec, overrides):
    from skyrl.backends.skyrl_train.inference_servers import setup
    from skyrl.train import trainer
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.entrypoints.main_base import BasePPOExp

    config = SkyRLTrainConfig.from_cli_overrides(overrides)
    # The actors ignore the config, and would have to import all of SkyRL to receive it.
    copyreg.pickle(type(config.trainer), lambda _: (dict, ()))
    with rlplacement.reserve("skyrl", spec) as placement:
        try:
            skyrl.install(config, "skyrl")
        except rlplacement.PlacementError as error:
            return {"error": str(error)}
        shared = BasePPOExp.get_colocate_pg(Namespace(cfg=config))
        engine = config.generator.inference_engine
        setup.build_router_args = MagicMock()
        arguments = Namespace(gpus=engine.tensor_parallel_size)
        servers = setup.create_inference_servers(engine, arguments, log_path="", placement_group=shared)
        trainer.WorkerDispatch = MagicMock()
        models = MagicMock(
            cfg=config, colocate_pg=shared, total_training_steps=1, tokenizer=Namespace(pad_token_id=0)
        )
        trainer.RayPPOTrainer.build_models(
            models, *map(model_class, ("PolicyWorkerBase", "CriticWorkerBase", "RefWorkerBase"))
        )

        engines = [actor.report.remote() for group in servers.server_groups for actor in group.get_actors()]
        seen = {"rollout": [gpu for each in ray.get(engines) for gpu in each]}
        for name in ("policy", "ref", "critic"):
            if model := getattr(models, f"{name}_model"):
                reports = sorted(ray.get([actor.report.remote() for actor in model._actor_handlers]))
                seen[name] = [place for _, *place in reports]
        return {"seen": seen, "planned": {name: planned(workers) for name, workers in placement.items()}}


def main(jobs):
    stand_in_for("datasets", "torchdata", "peft", "pybase64", "vllm_router", "skyrl_gym", "cloudpathlib")
    stand_in_for(f"{SERVERS}.vllm_router")
    sys.modules[f"{SERVERS}.vllm_server_actor"] = Namespace(VLLMServerActor=server_class())
    ray.init(log_to_driver=False)
    print(json.dumps([run(*job) for job in jobs]))
