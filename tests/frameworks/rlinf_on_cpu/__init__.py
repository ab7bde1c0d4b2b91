"""Lets unedited RLinf train its MLP policy by PPO on CPUs. `job` is the driver.

RLinf still hands out GPUs, which are fake. Its runner, its workers and its wrapper of a Gym task are its own.

| Module | Stands in for |
|---|---|
| `device` | CUDA and NCCL, through RLinf's registry of accelerators |
| `simulator` | MuJoCo, and the packages that RLinf imports and this job does not use |
"""
