"""Importing this makes each of the frameworks' modules below get its adapter when it is imported.

It runs while Python is still building `sys.path`, so it may import only the standard library.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEMO_RL_ALGORITHMS = ("grpo", "ppo", "distillation", "xtoken_off_policy_distillation", "sft", "dpo", "rm")

# A framework's module, and the function that adapts it, in this package's module of the framework's name.
ADAPTED_BY = {
    "verl.trainer.ppo.v1.trainer_base": "adapt_trainer",
    "verl.trainer.ppo.ray_trainer": "adapt_legacy_trainer",
    "verl.experimental.one_step_off_policy.ray_trainer": "adapt_one_step_off_trainer",
    "verl.experimental.fully_async_policy.fully_async_trainer": "adapt_fully_async_trainer",
    "slime.utils.arguments": "adapt_arguments",
    "slime.utils.misc": "adapt_periodic_actions",
    "slime.ray.placement_group": "adapt_setup",
    "nemo_rl.distributed.virtual_cluster": "adapt_clusters",
    "nemo_rl.utils.checkpoint": "adapt_checkpoints",
    "nemo_rl.utils.timer": "adapt_timeout",
    **{f"nemo_rl.algorithms.{name}": "adapt_algorithm" for name in _NEMO_RL_ALGORITHMS},
    "nemo_rl.algorithms.grpo_sync": "adapt_algorithm",
    "nemo_rl.algorithms.single_controller_utils.setup": "adapt_algorithm",
    "skyrl.train.utils.utils": "adapt_driver",
    "skyrl.train.entrypoints.main_base": "adapt_experiment",
}


def _adapt(module: ModuleType) -> None:
    from rlplacement.client.launcher_link import refuse

    framework = module.__name__.partition(".")[0]
    adapter = getattr(importlib.import_module(f"{__package__}.{framework}"), ADAPTED_BY[module.__name__])
    try:
        adapter(module)
    except AttributeError as error:
        refuse(f"rlplacement's adapter does not fit this version of {framework}: {error}")


class _AdaptingLoader:
    """Is the module's own loader in all but that it adapts the module after running it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _adapt(module)


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in ADAPTED_BY or name in self._finding:
            return None
        # The search starts again from the first finder, so this one must stand aside meanwhile.
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
        return spec


sys.meta_path.insert(0, _Finder())
