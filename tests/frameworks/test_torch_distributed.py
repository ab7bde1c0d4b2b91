import ray


@ray.remote
class Rank:
    def all_reduce(self, value):
        import os

        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor([value])
        dist.all_reduce(total)
        return dist.get_rank(), int(os.environ["LOCAL_RANK"]), total.item()


def test_each_replica_is_a_process_group_of_its_own(reserve):
    # Three ranks to a replica and two GPUs to a host: both span hosts, and they share one.
    train = {"name": "train", "replicas": 2, "workers": 3, "resources": {"gpu": 1}}
    workers = reserve("gloo", {"components": [train]})["train"].with_torch_distributed()
    actors = [Rank.options(**worker.options()).remote() for worker in workers]
    results = ray.get([actor.all_reduce.remote(10**at) for at, actor in enumerate(actors)], timeout=400)
    assert [(rank, total) for rank, _, total in results] == [
        *((rank, 111) for rank in range(3)),
        *((rank, 111_000) for rank in range(3)),
    ]
    # Each actor sees only its own GPU, also where two share a host.
    assert [local_rank for _, local_rank, _ in results] == [0] * 6
    assert sorted(worker.local_rank for worker in workers) == [0, 0, 0, 0, 1, 1]
