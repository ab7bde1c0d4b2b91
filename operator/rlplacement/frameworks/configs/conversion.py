"""Tells whose config this is, and converts it."""

from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.frameworks.configs import rlightning, rlinf
from rlplacement.frameworks.configs.setting import Converted, Setting


def in_place(data: object) -> dict[str, Any]:
    """A section is often kept in a file of its own. This puts such a file under its section's key."""
    if isinstance(data, list):
        if any(isinstance(entry, dict) and "num_node" in entry for entry in data):
            return {"cluster": {"resource_pool": data, "placement": {"mode": "manual"}}}
        return {"env": data}
    if not isinstance(data, dict):
        raise InvalidSpec("cluster", f"expected a config in YAML, not {described(data)}")
    if "cluster" not in data and not data.keys().isdisjoint(
        (*rlightning.CLUSTER_FIELDS, *rlinf.CLUSTER_FIELDS)
    ):
        env = {"env": data["env"]} if "env" in data else {}
        return {"cluster": {key: value for key, value in data.items() if key != "env"}, **env}
    return {"env": [data]} if "backend" in data and "cluster" not in data else data


def convert(
    config: dict[str, Any], framework: str | None = None, gpus_per_host: int | None = None
) -> Converted:
    """Raises InvalidSpec, with the path in the config, for what the framework too would refuse."""
    root = Setting(config)
    fields = set(root["cluster"].fields())
    if framework == "rlinf" or (framework is None and fields.intersection(rlinf.CLUSTER_FIELDS)):
        return rlinf.convert(root, gpus_per_host)
    if fields.intersection(rlightning.CLUSTER_FIELDS) or (
        framework and not fields.intersection(rlinf.CLUSTER_FIELDS)
    ):
        return rlightning.convert(root)
    expected = "RLightning's train_worker_num" + ("" if framework else " or RLinf's component_placement")
    raise root["cluster"].mistake(f"expected a section with {expected}")
