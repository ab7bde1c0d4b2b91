"""Detects which framework a config is for, and converts it."""

import posixpath
import re
from itertools import islice
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.importer import rlightning, rlinf
from rlplacement.importer.launch.inputs import Files
from rlplacement.importer.launch.verl import OWN_CONFIGS
from rlplacement.importer.setting import Converted, Setting

_NEMO_RL_SECTIONS = ("grpo", "dpo", "sft", "loss_fn", "checkpointing")
_NEMO_RL_POLICY_FIELDS = ("megatron_cfg", "dtensor_cfg", "generation")
_ONLY_RLINF = {*rlinf.CLUSTER_FIELDS} - {"num_nodes"}
_MAX_FILES = 50


def framework_of(path: str, files: Files) -> str | None:
    """Tells verl and NeMo-RL by their sections, in this config or those that it inherits from.

    None leaves it to `convert` to tell RLightning from RLinf, which takes the whole config.
    """
    paths = [path]
    for current in islice(paths, _MAX_FILES):
        if not isinstance(data := files.config(current).data, dict):
            return None
        cluster, policy, trainer = (_keys(data.get(name)) for name in ("cluster", "policy", "trainer"))
        if cluster & {*rlightning.CLUSTER_FIELDS, *_ONLY_RLINF}:
            return None
        if "actor_rollout_ref" in data or trainer & {"nnodes", "n_gpus_per_node"}:
            return "verl"
        defaults = data.get("defaults")
        # Hydra takes only a list.
        if isinstance(defaults, str) or "gpus_per_node" in cluster or policy & {*_NEMO_RL_POLICY_FIELDS}:
            return "nemo-rl"
        for name in (
            (each for each in defaults if isinstance(each, str)) if isinstance(defaults, list) else ()
        ):
            stem = re.sub(r"(\.yaml)?(@.*)?$", "", name)
            if found := files.find(
                posixpath.join(posixpath.dirname(current), f"{stem}.yaml"), elsewhere=False
            ):
                paths.append(found)
            elif posixpath.basename(stem) in OWN_CONFIGS:
                return "verl"
            elif name.endswith(".yaml") and data.keys() & {*_NEMO_RL_SECTIONS}:
                return "nemo-rl"
    return None


def affects_placement(package: tuple[str, ...]) -> bool:
    """Whether RLightning or RLinf keeps anything that `convert` reads in this package of a config."""
    return package in ((), ("env",), ("buffer",), ("policy",)) or package[0] == "cluster"


def _keys(section: object) -> set[str]:
    return set(section) if isinstance(section, dict) else set()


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
    # Many configs have a `num_nodes`, so it alone does not tell RLinf's.
    if framework == "rlinf" or (framework is None and not fields.isdisjoint(_ONLY_RLINF)):
        return rlinf.convert(root, gpus_per_host)
    # Every one of RLightning's cluster fields has a default, but only it has a list of env groups.
    is_rlightning = not fields.isdisjoint(rlightning.CLUSTER_FIELDS) or isinstance(config.get("env"), list)
    if is_rlightning or (framework and not is_rlinf):
        return rlightning.convert(root)
    expected = "RLightning's train_worker_num" + ("" if framework else " or RLinf's component_placement")
    others = "" if framework else "; nor is this a config of verl or NeMo-RL"
    raise root["cluster"].mistake(f"expected a section with {expected}{others}")
