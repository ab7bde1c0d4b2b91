"""Fits the workers that NeMo-RL starts to a placement's bundles."""

import importlib
from collections import Counter
from typing import Any

import ray

from rlplacement.client.placement import Placement
from rlplacement.client.worker import bundles_with_gpus

_original: dict[str, Any] = {}


def adapt_initializer(placement: Placement) -> None:
    """Replaces the actor that starts NeMo-RL's workers with a subclass. It must not refer to rlplacement."""
    builder = importlib.import_module("nemo_rl.distributed.worker_groups").RayWorkerBuilder
    initializer = _original.setdefault("initializer", builder.IsolatedWorkerInitializer)
    gpus_before = _gpus_before_on_host(placement)

    class IsolatedWorkerInitializer(initializer.__ray_actor_class__):  # type: ignore[misc, name-defined]
        def create_worker(self, group: Any, index: int, num_gpus: float, *args: Any, **options: Any) -> Any:
            # Each worker on a GPU asks for one CPU. If the bundle has too few, the last would never start.
            if num_gpus and (share := group.bundle_specs[index].get("CPU", 0) * num_gpus) < 1:
                options["num_cpus"] = int(share * 10_000) / 10_000
            module, _, name = self.ray_actor_class_fqn.rpartition(".")
            worker_class = getattr(importlib.import_module(module), name)
            offset = gpus_before.get(group.id.hex())
            if not offset or not hasattr(worker_class, "configure_worker"):
                return super().create_worker(group, index, num_gpus, *args, **options)
            configure = worker_class.configure_worker

            # A vLLM engine's ports follow from its first bundle, which is 0 in every engine's own group. So
            # engines on one host would race for the same ports.
            def with_own_ports(bundle_indices: Any = None, **given: Any) -> Any:
                result = configure(bundle_indices=bundle_indices, **given)
                if "VLLM_PORT" in result[1]:
                    on_host = (bundle_indices[0], [each + offset for each in bundle_indices[1]])
                    result[1]["VLLM_PORT"] = configure(bundle_indices=on_host, **given)[1]["VLLM_PORT"]
                return result

            worker_class.configure_worker = with_own_ports
            try:
                return super().create_worker(group, index, num_gpus, *args, **options)
            finally:
                worker_class.configure_worker = configure

    builder.IsolatedWorkerInitializer = ray.remote(IsolatedWorkerInitializer)


def _gpus_before_on_host(placement: Placement) -> dict[str, int]:
    """For each group of engines, the GPUs that earlier engines have on its first host."""
    before: dict[str, int] = {}
    on_host: Counter[str] = Counter()
    for bundle in bundles_with_gpus(worker for each in placement.by_role("Rollout") for worker in each):
        before.setdefault(bundle.group_id, on_host[bundle.node_id])
        on_host[bundle.node_id] += 1
    return before
