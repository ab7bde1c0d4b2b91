"""What a SkyRL config needs of a placement."""

from collections.abc import Mapping
from typing import Any

from rlplacement.importer import rank_order
from rlplacement.importer.needs import Needs, Size, engines, worker_group
from rlplacement.importer.setting import Setting


def needs(config: Mapping[str, Any]) -> Needs:
    """`config` is plain data with every default filled in, as from `dataclasses.asdict`."""
    root = Setting(config)
    trainer, placement = root["trainer"], root["trainer"]["placement"]
    colocate_all = placement["colocate_all"].is_on()
    # The component that each model runs on.
    components = {"policy": "train"}
    if trainer["algorithm"]["use_kl_loss"].is_on() or trainer["algorithm"]["use_kl_in_reward"].is_on():
        components["ref"] = "train" if colocate_all or placement["colocate_policy_ref"].is_on() else "ref"
    if trainer["critic"]["model"]["path"].value:
        components["critic"] = "train" if colocate_all else "critic"

    found = []
    for name in dict.fromkeys(components.values()):
        models = [model for model in components if components[model] == name]
        nodes, per_node = (
            Size.read(placement[f"{models[0]}_{size}"]) for size in ("num_nodes", "num_gpus_per_node")
        )
        groups = [group for model in models for group in _groups(trainer, model, nodes * per_node)]
        found.append(worker_group(name, "Train", nodes, per_node, groups))

    engine = root["generator"]["inference_engine"]
    if not (engine["external_proxy_url"].given or engine["external_server_urls"].given):
        tensor, pipeline, data = (
            Size.read(engine[f"{kind}_parallel_size"]) for kind in ("tensor", "pipeline", "data")
        )
        size = tensor * pipeline * data
        # The config does not say how large the engines' nodes are, so they are taken to be like the policy's.
        per_node = Size.read(placement["policy_num_gpus_per_node"])
        gpus = Size.read(engine["num_engines"]) * size
        found.append(engines(gpus, size, per_node, rank_order.mesh(tensor=tensor), colocated=colocate_all))
    return Needs(tuple(found))


def _groups(trainer: Setting, model: str, gpus: Size) -> list[Size]:
    if trainer["strategy"].text() == "megatron":
        return rank_order.megatron(trainer[model]["megatron_config"], gpus)
    return rank_order.mesh(sequence=Size.read(trainer[model]["sequence_parallel_size"], 1))
