"""A large RL job, and NVL72 clusters with room for it."""

import random

from tests.clusters import component, host, inventory, job

CLUSTERS = ("gaps", "fragmented")


def large_job(gpus):
    """One worker for each GPU: about 40% train, and the rest are rollout replicas of 16."""
    train = round(gpus * 0.4 / 64) * 64
    segments = [{"size": 4, "required": "host"}, {"size": 64, "required": "rack"}]
    return job(
        component("train", workers=train, gpu=1, cpu=4, segments=segments),
        component(
            "rollout", replicas=(gpus - train) // 16, workers=16, gpu=1, cpu=1, topology={"required": "rack"}
        ),
    )


def large_cluster(gpus, kind):
    """Racks of 18 hosts with 4 GPUs, 16 racks to a block, with a quarter more GPUs than the job needs.

    5% of the hosts are missing; in a `fragmented` cluster another 10% are partly used.
    """
    draw = random.Random(f"{gpus} {kind}")
    hosts = []
    for rack in range(round(gpus * 1.25 / 72)):
        place = {
            "zone": "us-east-1a",
            "block": f"nn-{rack // 16:017x}",
            "rack": f"{draw.getrandbits(128):032x}.1",
        }
        for _ in range(18):
            node = f"ip-10-{draw.randrange(256)}-{draw.randrange(256)}-{draw.randrange(256)}.ec2.internal"
            name = f"grpo-gb200-worker-{draw.getrandbits(40):010x}"
            free = draw.randint(1, 3) if kind == "fragmented" and draw.random() < 0.1 else 4
            if draw.random() >= 0.05:
                hosts.append(host(name, free, node=node, cpu=140, **place))
    return inventory(*hosts)
