"""A verl platform that computes on the CPU, and is otherwise CUDA's: it asks Ray for GPUs."""

import contextlib
import importlib
import types

import psutil
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

from tests.frameworks.verl_on_cpu import ENGINE


def ignore(*_):
    pass


def device_module():
    """`torch.cpu`, with the functions of `torch.cuda` that verl calls and that it lacks."""
    module = types.ModuleType("cpu")
    counters = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
    vars(module).update(
        {name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
        **dict.fromkeys(counters, lambda *_: 0),
        mem_get_info=lambda *_: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        get_device_name=lambda *_: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        empty_cache=ignore,
    )
    return module


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = device_module()
    set_device = synchronize = empty_cache = set_allocator_settings = profiler_start = profiler_stop = ignore
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    nvtx_range = staticmethod(contextlib.nullcontext)

    def is_available(self):
        return True

    def is_ipc_supported(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        """verl moves tensors to this, and an index would mean a GPU."""
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


def register_engine():
    # These modules ask for the platform as they load, so they come after it.
    from verl.workers.rollout import base, replica

    module = f"{__package__}.engine"
    replica.RolloutReplicaRegistry.register(ENGINE, lambda: importlib.import_module(module).Replica)
    base._ROLLOUT_REGISTRY[ENGINE, "async"] = f"{module}.WeightSender"


register_engine()
