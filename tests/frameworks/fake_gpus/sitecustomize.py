"""RLinf counts a node's GPUs by NVML, not by Ray. In Ray's workers, NVML finds FAKE_GPUS of them."""

import gc
import os
import sys
import types

# Each process imports torch, and would spend a seventh of that time collecting garbage.
gc.set_threshold(200_000)

if "FAKE_GPUS" in os.environ and any(word.endswith("default_worker.py") for word in sys.orig_argv):
    nvml = types.ModuleType("ray._private.thirdparty.pynvml")
    nvml.NVMLError = type("NVMLError", (Exception,), {})
    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: int(os.environ["FAKE_GPUS"])
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetName = lambda handle: "NVIDIA H100"
    sys.modules[nvml.__name__] = nvml
