"""An accelerator that computes on the CPU, and is otherwise NVIDIA's. RLINF_EXT_MODULE names this module."""

import types

import torch
from rlinf.scheduler.hardware.accelerators.accelerator import (
    AcceleratorManager,
    AcceleratorType,
    AcceleratorUtil,
)
from rlinf.scheduler.hardware.accelerators.nvidia_gpu import NvidiaGPUManager


def ignore(*_):
    pass


PLATFORM = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "ipc_collect"), ignore),
    is_available=lambda: True,
    is_initialized=lambda: False,
    # RLinf moves tensors to this, and an index would mean a GPU.
    current_device=lambda: torch.device("cpu"),
    current_stream=lambda *_: types.SimpleNamespace(synchronize=ignore),
)


class Cpu(NvidiaGPUManager):
    get_torch_platform = staticmethod(lambda: PLATFORM)
    get_device_type = staticmethod(lambda: "cpu")


def register():
    AcceleratorManager.register_manager(AcceleratorType.NV_GPU)(Cpu)
    # Workers then talk through gloo.
    AcceleratorUtil.CCL_SUPPORT_LIST.clear()
