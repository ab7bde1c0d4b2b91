"""Reads verl's command line and its Hydra configs."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown, verl
from rlplacement.importer.hydra import Composer, ConfigFile, merged
from rlplacement.importer.launch.inputs import POOL_SIZE, Files, Launch, note_on_unknown_word, option
from rlplacement.importer.needs import Needs
from rlplacement.importer.overrides import is_override, overridden
from rlplacement.importer.setting import Setting

_HYBRID = {"defaults": [{"model_engine": "dp"}], "actor_rollout_ref": {"hybrid_engine": "true"}}
_MEGATRON = {"actor_rollout_ref": {"actor": {"strategy": "megatron"}}}
_STANDALONE = {"rollout": {"nnodes": "1"}}
_FULLY_ASYNC: dict[str, Any] = _STANDALONE | {"async_training": {}}
# A script is often kept apart from verl's source. These stand in for verl's own configs then, and hold only
# what sets each apart from the defaults in the rule.
OWN_CONFIGS: dict[str, dict[str, Any]] = {
    "ppo_trainer": _HYBRID,
    "ppo_megatron_trainer": _MEGATRON,
    "one_step_off_ppo_trainer": _HYBRID | _STANDALONE,
    "one_step_off_ppo_megatron_trainer": _MEGATRON | _STANDALONE,
    "fully_async_ppo_trainer": _HYBRID | _FULLY_ASYNC,
    "fully_async_ppo_megatron_trainer": _MEGATRON | _FULLY_ASYNC,
    "sft_trainer_engine": {"defaults": [{"engine": "fsdp"}]},
    "sft_trainer": {"ulysses_sequence_parallel_size": "1"},
    "generation": {"rollout": {"tensor_model_parallel_size": "1"}},
}
_OWN_FOLDER = "verl/trainer/config"
# verl's entry points, each with the config that it takes by default.
ENTRY_POINTS = {
    "verl.trainer.main_ppo": "ppo_trainer",
    "verl.trainer.main_ppo_sync": "ppo_trainer",
    "verl.trainer.main_generation": "generation",
    "verl.trainer.main_generation_server": "ppo_trainer",
    "verl.trainer.sft_trainer": "sft_trainer_engine",
    "verl.trainer.sft_trainer_ray": "sft_trainer_engine",
    "verl.trainer.fsdp_sft_trainer": "sft_trainer",
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
    "verl.experimental.one_step_off_policy.main_ppo": "one_step_off_ppo_trainer",
    "recipe.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
    "recipe.one_step_off_policy.main_ppo": "one_step_off_ppo_trainer",
}
_SECTIONS = (
    *("trainer", "actor_rollout_ref", "critic", "rollout", "reward", "reward_model", "distillation"),
    *("algorithm", "async_training", "engine", "model_engine"),
)
# A default for these is a guess if a config or an argument that might set them can't be read.
_ESSENTIAL = (
    "trainer.nnodes",
    "trainer.n_gpus_per_node",
    "actor_rollout_ref.rollout.tensor_model_parallel_size",
)
# Plugins ask for parallel groups of their own with such settings.
_PLUGIN_SIZE = re.compile(r"\.engine\.[tcep]p$|\.turbo.*\.(tensor|expert|ulysses)_parallel_size$")
_KNOWN_POOL = re.compile(
    r"(trainer|(actor_rollout_ref\.)?rollout|(reward\.)?reward_model|distillation)\.(nnodes|n_gpus_per_node)"
    r"|ray_kwargs\..*"
)


def needs_of_configs(paths: Sequence[str], overrides: Sequence[str], files: Files) -> Needs:
    config: dict[str, Any] = {}
    missing = []
    for path in paths:
        composer = _composer([posixpath.dirname(path)], files.config(path).data, overrides, files)
        config = merged(config, composer.compose(files.config(path).data))
        missing += [f"the config {name}, which is not found" for name in composer.missing]
        overrides = composer.without_choices(overrides)
    return _needs(config, overrides, missing)


def needs_of_launch(launch: Launch, overrides: Sequence[str], files: Files) -> Needs:
    module = module_of(launch.entry)
    folders, name = _config_of(launch, module, files)
    own = [word for word in launch.arguments if is_override(word)]
    unread = [word for word in launch.arguments if _is_unread(word, launch.arguments)]
    notes = [note_on_unknown_word(word) for word in unread]
    missing = [str(unknown.cause(word)) for word in unread if launch.hides_settings(word)]
    if module not in ENTRY_POINTS:
        notes.append(f"{launch.entry} is read as verl's own trainer is; any pools that it adds are not known")

    launcher = launch.command.words[: launch.position]
    if (per_node := option(launcher, "--nproc_per_node", "--nproc-per-node")) is not None:
        own += [f"trainer.nnodes={option(launcher, '--nnodes') or 1}", f"trainer.n_gpus_per_node={per_node}"]
        notes.append(
            "torchrun's --nnodes and --nproc_per_node stand for trainer.nnodes and trainer.n_gpus_per_node. "
            "torchrun does not use Ray: to run on the placement, launch verl.trainer.sft_trainer_ray"
        )
    every = [*own, *overrides]
    file = _composer(folders, {}, (), files).load(name) if name else None
    if file is None:
        what = f"the config {unknown.without_marks(name, '...')}" if name else f"the config of {launch.entry}"
        missing.insert(0, f"{what}, which is not found")
        file = ConfigFile(_HYBRID)
    composer = _composer(folders, file.data, every, files)
    config = composer.compose(file.data)
    missing += [f"the config {each}, which is not found" for each in composer.missing]
    generates = module.endswith("main_generation_server")
    needs = _needs(config, composer.without_choices(every), missing, generation_only=generates)
    return replace(needs, notes=(*notes, *needs.notes))


def module_of(entry: str) -> str:
    dotted = entry.removesuffix(".py").replace("/", ".")
    return next((each for each in ENTRY_POINTS if f".{dotted}".endswith(f".{each}")), dotted)


def _is_unread(word: str, arguments: tuple[str, ...]) -> bool:
    values = [option(arguments, name) for name in ("--config-name", "--config-path", "--config-dir")]
    is_option = word.startswith("--") or word in values
    return bool(unknown.cause(word)) and not is_override(word) and not is_option


def _config_of(launch: Launch, module: str, files: Files) -> tuple[list[str], str | None]:
    """The folders in which Hydra looks, and the name of the config."""
    path = launch.absolute(launch.entry if launch.entry.endswith(".py") else module.replace(".", "/") + ".py")
    folder, name = "config", ENTRY_POINTS.get(module)
    if found := files.find(path):
        path = found
        if decorator := re.search(r"^@hydra\.main\(([^)]*)\)", files.text(found), re.MULTILINE):
            given = dict(re.findall(r"""config_(path|name)\s*=\s*["']([^"']*)""", decorator[1]))
            folder, name = given.get("path", folder), given.get("name", name)
    folder = option(launch.arguments, "--config-path", "-cp") or folder
    folders = [posixpath.join(posixpath.dirname(path), folder)]
    if further := option(launch.arguments, "--config-dir", "-cd"):
        folders.append(launch.absolute(further))
    return folders, option(launch.arguments, "--config-name", "-cn") or name


def _composer(folders: list[str], data: Any, overrides: Sequence[str], files: Files) -> Composer:
    search_path = Setting(data)["hydra"]["searchpath"].value
    further = []
    for entry in map(str, search_path if isinstance(search_path, list) else ()):
        scheme, _, place = entry.rpartition("://")
        further.append(place.replace(".", "/") if scheme == "pkg" else place)

    def load(name: str) -> ConfigFile | None:
        name = name.removesuffix(".yaml")
        for folder in (*folders, *further, _OWN_FOLDER):
            if found := files.find(posixpath.normpath(posixpath.join(folder, f"{name}.yaml"))):
                return files.config(found)
        group, _, choice = name.rpartition("/")
        if group == "model_engine":
            return ConfigFile({"model_engine": choice}, "_global_")
        if group == "engine":
            return ConfigFile({"strategy": choice})
        return ConfigFile(OWN_CONFIGS[choice]) if choice in OWN_CONFIGS else None

    return Composer.with_overrides(load, overrides, lambda package: not package or package[0] in _SECTIONS)


def _needs(
    config: Any, overrides: Sequence[str], missing: list[str], *, generation_only: bool = False
) -> Needs:
    if missing:
        doubts = [f"{key}={unknown.mark(missing[0])}" for key in _ESSENTIAL]
        if "engine" in config or "ulysses_sequence_parallel_size" in config:
            doubts.pop()
        config = merged(overridden({}, doubts), config)
    config = overridden(config, overrides)
    root = Setting(config)
    if "actor_rollout_ref" not in config:
        generation_only = root["rollout"]["tensor_model_parallel_size"].given
        if not (generation_only or root["engine"].given or root["ulysses_sequence_parallel_size"].given):
            raise InvalidSpec("actor_rollout_ref", "is required; give the whole config, or the launch script")
    needs = verl.needs(config, generation_only=generation_only)
    notes = [f"{each}, may set sizes that are left out" for each in missing if each.endswith("not found")]
    unread = list(_unread(config))
    notes += [
        f"{path} is not carried over: only a plugin reads it" for path in filter(_PLUGIN_SIZE.search, unread)
    ]
    return replace(needs, notes=(*notes, *needs.notes), unplaced=tuple(filter(POOL_SIZE.search, unread)))


def _unread(section: Any, path: str = "") -> Iterator[str]:
    """The settings that look like sizes, and that the rule does not read."""
    for key, value in section.items() if isinstance(section, dict) else ():
        if isinstance(value, dict):
            yield from _unread(value, f"{path}{key}.")
        elif (
            POOL_SIZE.search(key) and value not in (None, "0") and not _KNOWN_POOL.fullmatch(path + key)
        ) or (_PLUGIN_SIZE.search(path + key) and value not in (None, "1")):
            yield path + key
