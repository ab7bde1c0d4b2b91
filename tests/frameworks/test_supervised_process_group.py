import os

import pytest
import ray

import rlplacement


@ray.remote
class Rank:
    def __init__(self):
        import torch.distributed as dist

        dist.init_process_group("gloo")

    def all_reduce(self, crash):
        import torch
        import torch.distributed as dist

        if crash:
            os._exit(1)
        total = torch.tensor([1])
        dist.all_reduce(total)
        return total.item()


@pytest.mark.long
def test_a_crash_that_shows_as_a_gloo_error_restarts_only_its_process_group(reserve):
    train = {"name": "train", "replicas": 2, "workers": 2, "resources": {"gpu": 1}}
    with rlplacement.Supervisor(reserve("supervised", {"components": [train]}), timeout=400) as supervisor:
        ranks = supervisor.keep(
            "train", lambda worker: Rank.options(**worker.options()).remote(), torch_distributed=True
        )
        with supervisor.step():
            before = ranks.replicas
            survivor, victim = before[0]
            victim.all_reduce.remote(crash=True)
            ray.get(survivor.all_reduce.remote(crash=False))
            pytest.fail("the collective went through without a rank")
        with supervisor.step():
            totals = ray.get([rank.all_reduce.remote(crash=False) for rank in ranks.values()])
        assert totals == [2] * 4
        assert ranks.replicas[1] == before[1]
        assert set(ranks.replicas[0]).isdisjoint(before[0])


@pytest.mark.long
def test_a_cuda_error_on_one_rank_frees_the_peer_that_waits_in_a_collective(reserve):
    def raise_cuda_error(_):
        import torch

        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    train = {"name": "train", "workers": 2, "resources": {"gpu": 1}}
    with rlplacement.Supervisor(reserve("supervised", {"components": [train]}), timeout=400) as supervisor:
        ranks = supervisor.keep(
            "train", lambda worker: Rank.options(**worker.options()).remote(), torch_distributed=True
        )
        with supervisor.step():
            peer, broken = ranks.values()
            ray.get([peer.all_reduce.remote(crash=False), broken.__ray_call__.remote(raise_cuda_error)])
            pytest.fail("the collective went through without a rank")
        with supervisor.step():
            totals = ray.get([rank.all_reduce.remote(crash=False) for rank in ranks.values()], timeout=60)
        assert totals == [2, 2]
