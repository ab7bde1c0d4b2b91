"""Each trainer imports this before verl makes its process group, whose back end would name the CPU twice."""

import os

import torch.distributed

# The driver and the other actors import it too, and only the trainers have a worker group's prefix.
if "WG_PREFIX" in os.environ and not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")
