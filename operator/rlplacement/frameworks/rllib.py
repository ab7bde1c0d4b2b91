"""RLlib: builds an algorithm whose learners and env runners are in their planned bundles."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.worker import Worker
from rlplacement.frameworks.gpu_bundles import component_for, connected

_EVALUATION = "eval"


def build_algo(config: Any, placement: Placement | str) -> Any:
    """Checks an `AlgorithmConfig` against the placement, and builds its algorithm on the planned hosts."""
    placement = connected(placement)
    learners = runners = evaluators = None
    if config.num_learners:
        gpus, cpus = config.num_gpus_per_learner, config.num_cpus_per_learner
        asked = {"cpu": int(not gpus) if cpus == "auto" else cpus, "gpu": gpus}
        learners = component_for(placement, "Train", "train", "learners")
        _check(learners, "num_learners", config.num_learners, asked, config.custom_resources_per_learner)
    if config.num_env_runners:
        runners = component_for(placement, "Env", "env-runners", "env", "rollout")
        _check_runners(runners, "num_env_runners", config.num_env_runners, config)
    if config.evaluation_num_env_runners and _EVALUATION in placement:
        evaluators = placement[_EVALUATION]
        evaluation = config.get_evaluation_config_object()
        _check_runners(
            evaluators, "evaluation_num_env_runners", config.evaluation_num_env_runners, evaluation
        )
    with _learners_in(learners), _env_runners_in(runners, evaluators):
        return config.build_algo()


def _check_runners(component: Component, setting: str, count: int, config: Any) -> None:
    asked = {"cpu": config.num_cpus_per_env_runner, "gpu": config.num_gpus_per_env_runner}
    _check(component, setting, count, asked, config.custom_resources_per_env_runner)


def _check(
    component: Component,
    setting: str,
    count: int,
    asked: Mapping[str, float],
    custom: Mapping[str, float] | None,
) -> None:
    name = component.name
    if count != len(component):
        raise PlacementError(
            f"RLlib's {setting} is {count}, and {name} has {len(component)} workers: "
            f"set {setting}={len(component)}, or give {name} {count} workers in all"
        )
    worker = component[0]
    if worker.group_id is None:
        raise PlacementError(f"{name} has no groups: the strategy is RayDefault")
    has = {"cpu": worker.resources.cpu, "gpu": worker.num_gpus}
    has |= {f"custom.{key}": amount for key, amount in worker.resources.custom.items()}
    for resource, amount in {
        **asked,
        **{f"custom.{key}": each for key, each in (custom or {}).items()},
    }.items():
        # Ray would wait for ever for a bundle that is too small, or refuse it with no word of the placement.
        if amount > has.get(resource, 0):
            raise PlacementError(
                f"RLlib asks for {amount:g} {resource} for each worker of {name}, which has "
                f"{has.get(resource, 0):g}: give {name} `resources.{resource}: {amount:g}`, or ask for less"
            )


def _strategy(worker: Worker) -> Any:
    return PlacementGroupSchedulingStrategy(worker.group, worker.bundle_index)


@contextlib.contextmanager
def _learners_in(component: Component | None) -> Iterator[None]:
    """RLlib takes a group for its learners, but leaves it to Ray which learner gets which bundle."""
    from ray.train._internal.worker_group import WorkerGroup

    add_workers = WorkerGroup.add_workers

    def add_in_bundles(group: Any, count: int) -> None:
        actor_class, workers = group._remote_cls, iter(component or ())

        class InNextBundle:
            @staticmethod
            def options(**_: Any) -> Any:
                return actor_class.options(scheduling_strategy=_strategy(next(workers)))

        with mock.patch.object(group, "_remote_cls", InNextBundle):
            add_workers(group, count)

    with mock.patch.object(WorkerGroup, "add_workers", add_in_bundles if component else add_workers):
        yield


@contextlib.contextmanager
def _env_runners_in(training: Component | None, evaluation: Component | None) -> Iterator[None]:
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    make_worker = EnvRunnerGroup._make_worker

    def make_in_bundle(group: Any, *, worker_index: int, **kwargs: Any) -> Any:
        component = evaluation if group._remote_config.in_evaluation else training
        options = dict(group._remote_args)
        # Index 0 is the env runner inside the driver.
        if component and worker_index:
            options["scheduling_strategy"] = _strategy(component[worker_index - 1])
        with mock.patch.object(group, "_remote_args", options):
            return make_worker(group, worker_index=worker_index, **kwargs)

    with mock.patch.object(EnvRunnerGroup, "_make_worker", make_in_bundle):
        yield
