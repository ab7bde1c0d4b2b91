"""Where a process is, and where the plan says that it should be, in one form."""

import os

import ray


def here():
    return [ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", "")]


def planned(workers):
    return [[worker.node_id, ",".join(worker.gpu_ids())] for worker in workers]


def run_with(strategies, **resources):
    """Where tasks with these scheduling strategies run."""
    task = ray.remote(max_calls=0, **resources)(here)
    return ray.get([task.options(scheduling_strategy=each).remote() for each in strategies], timeout=240)
