"""The variables that make the workers of a replica a torch process group."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from rlplacement.client.setup_hooks import SetupHook, with_setup_hook
from rlplacement.client.worker import Worker


def process_group_variables(replica: Sequence[Worker], port: int) -> dict[Worker, dict[str, str]]:
    """Returns the variables that `init_process_group` reads, for each of the replica's workers."""
    on_host = Counter(worker.host for worker in replica)

    def variables(worker: Worker) -> dict[str, str]:
        values = {
            "RANK": worker.rank,
            # torch takes this for the index of a device, and by default an actor sees only its own GPUs.
            "LOCAL_RANK": 0 if worker.gpu_bundles else worker.local_rank,
            "WORLD_SIZE": len(replica),
            "LOCAL_WORLD_SIZE": on_host[worker.host],
            "MASTER_ADDR": replica[0].address,
            "MASTER_PORT": port,
        }
        return {name: str(value) for name, value in values.items()}

    return {worker: variables(worker) for worker in replica}


def with_local_rank_hook(worker: Worker) -> Worker:
    """Has the worker's process point LOCAL_RANK at its first GPU, even if it sees those of others too.

    Only the process can tell, because RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES and its like may be set
    for the node, the job or the actor.
    """
    # A worker with several bundles is shown exactly its own GPUs by `options()`.
    if len(worker.gpu_bundles) != 1:
        return worker
    return replace(worker, runtime_env=with_setup_hook(worker.runtime_env, _local_rank_hook))


def _local_rank_hook() -> SetupHook:
    def hook(run_earlier: Callable[[], None]) -> None:
        import os

        from ray._private import accelerators, utils

        run_earlier()
        # The process has no GPUs yet. Ray calls this function once it has, just before the constructor.
        show_devices = utils.set_visible_accelerator_ids

        def show_devices_and_set_local_rank() -> object:
            result = show_devices()
            own = [str(gpu) for gpu in ray.get_gpu_ids()]
            manager = accelerators.get_accelerator_manager_for_resource("GPU")
            visible = manager.get_current_process_visible_accelerator_ids() if own else []
            indices = (
                map(int, own) if visible is None else (at for at, gpu in enumerate(visible) if gpu in own)
            )
            os.environ["LOCAL_RANK"] = str(min(indices, default=0))
            return result

        # Any other value is one that the user has chosen.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            utils.set_visible_accelerator_ids = show_devices_and_set_local_rank

    return hook
