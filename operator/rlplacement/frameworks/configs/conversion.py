"""Detects which framework a config is for, and converts it."""

from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.frameworks.configs import rlightning, rlinf
from rlplacement.frameworks.configs.setting import Converted, Setting


def with_section_key(data: object) -> dict[str, Any]:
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
    is_rlinf = not fields.isdisjoint(rlinf.CLUSTER_FIELDS)
    if framework == "rlinf" or (framework is None and is_rlinf):
        return rlinf.convert(root, gpus_per_host)
    # Every one of RLightning's cluster fields has a default, but only it has a list of env groups.
    is_rlightning = not fields.isdisjoint(rlightning.CLUSTER_FIELDS) or isinstance(config.get("env"), list)
    if is_rlightning or (framework and not is_rlinf):
        return rlightning.convert(root)
    expected = "RLightning's train_worker_num" + ("" if framework else " or RLinf's component_placement")
    raise root["cluster"].mistake(f"expected a section with {expected}")
