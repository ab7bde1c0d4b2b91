from dataclasses import replace

import pytest

from tests.clusters import component, host, inventory, job, racks
from tests.unit.planner.reading import HOST, RACK, refused


def train(workers, **fields):
    return component("train", workers=workers, **{"gpu": 1, **fields})


def test_a_whole_refusal():
    spec = job(train(128, segments=[{"size": 4, **HOST}, {"size": 64, **RACK}]))
    cluster = replace(racks([4] * 18, [4] * 15, [4] * 12), left_out={"not Ready": 2})
    refusal = refused(spec, cluster)
    assert refusal.proved
    assert refusal.reason == (
        "train needs 2 racks with 64 free GPUs each; the best have 72, 60 and 48. "
        "Of its segments of 64 (required: rack), 1 of 2 fit. "
        "Hosts left out: 2 not Ready. "
        "Smallest change that would fit: require block in place of rack for the segments of 64 of train; "
        "or add 1 host with 4 free GPUs to rack z0_b0_r1; or lower the workers of train from 128 to 64."
    )


# The cluster, the job, what is short, and a change that would fit.
CASES = {
    "GPUs in all": (
        racks([4, 4]),
        job(train(6), component("rollout", replicas=4, gpu=1)),
        "the job needs 10 GPUs (train 6, rollout 4); its 2 usable hosts have 8 free",
        "lower the replicas of rollout from 4 to 2",
    ),
    "CPUs": (
        racks([8, 8], cpu=64),
        job(train(8, cpu=20)),
        "train needs 160 free CPUs for its 8 workers; the 2 hosts that it may use have 128 free",
        "lower the workers of train from 8 to 6",
    ),
    "a single CPU": (
        racks([0], cpu=1),
        job(component("env", replicas=2, cpu=1)),
        "the 1 host that it may use has 1 free",
        "add 1 host with 1 free CPU in 1 new rack",
    ),
    "memory on a host": (
        racks([8, 8]),
        job(train(8, memory="128Gi", topology=HOST)),
        "train needs 1 host with 1Ti of free memory; the best have 512Gi and 512Gi",
        "require rack in place of host for the replicas of train",
    ),
    "a custom resource": (
        racks([4, 4], custom={"license": 1}),
        job(component("sim", workers=3, custom={"license": 1})),
        "sim needs 3 of free license",
        "lower the workers of sim from 3 to 2",
    ),
    "a worker larger than any host": (
        racks([4, 4, 2]),
        job(train(1, gpu=8)),
        "train needs a host with 8 free GPUs for each worker; the best have 4, 4 and 2",
        "lower the gpu of each worker of train to 4",
    ),
    "GPUs stranded between segments": (
        racks([3, 3, 3], [2]),
        job(train(8, segments=[{"size": 2, **HOST}], topology=RACK)),
        "the best have 6 and 2, counting only whole segments of 2 in a host",
        "add 1 host with 3 free GPUs to rack z0_b0_r0",
    ),
    "many racks": (
        racks(*[[4, 4]] * 11, [4, 3], [4, 2], [4]),
        job(train(96, segments=[{"size": 8, **RACK}])),
        "needs 12 racks with 8 free GPUs each; 11 have enough, and the next best have 7, 6 and 4",
        "add 1 host with 4 free GPUs to rack z0_b0_r11",
    ),
    "a spread": (
        racks([4], [4]),
        job(component("rollout", replicas=3, gpu=1, spread=RACK)),
        "rollout needs 3 different racks with 1 free GPU each (spread required: rack); there are 2",
        "add 1 host with 4 free GPUs in 1 new rack",
    ),
    "a selector": (
        racks([4, 4, 4]),
        job(train(1, nodeSelector={"matchLabels": {"gpu": "new"}})),
        "Hosts left out: 3 not matching the nodeSelector of train",
        "drop the nodeSelector of train",
    ),
    "the head": (inventory(host("a", head=True)), job(train(4)), "1 Ray head", "set useHead: true"),
    "maxHostsPer": (
        racks([4, 4], [4, 4]),
        job(train(12), topology={"maxHostsPer": {"rack": 1}}),
        "on at most 1 host per rack (maxHostsPer); that gives 8",
        "raise maxHostsPer.rack to 2",
    ),
    "maxWorkersPerHost": (
        racks([4, 4], [4, 4]),
        job(train(12), maxWorkersPerHost=2),
        "under maxWorkersPerHost",
        "raise maxWorkersPerHost to 3",
    ),
    "the job's own level": (
        racks([4, 4], [4, 4]),
        job(train(8), component("rollout", workers=4, gpu=1), topology=RACK),
        "the job needs 12 free GPUs (train 8, rollout 4) in one rack (spec.topology); the best have 8 and 8",
        "require block in place of rack for the job",
    ),
    "a pool's shape": (
        racks([4, 4]),
        job(train(8), pools=[{"name": "train", "gpusPerHost": 2}]),
        "needs 4 hosts with 2 free GPUs each (gpusPerHost)",
        "drop gpusPerHost from the pool train",
    ),
    "an exclusive pool": (
        racks([4, 4]),
        job(train(4), component("rollout", gpu=1), pools=[{"name": "train", "exclusive": "rack"}]),
        "the pool train exclusive in its racks; of the racks, the best has 8 free",
        "drop exclusive from the pool train",
    ),
    "parts that each fit alone": (
        racks([4, 4], [4]),
        job(train(6, topology=RACK), component("rollout", replicas=2, workers=3, gpu=1, topology=RACK)),
        "train and rollout need 12 GPUs of the 12 free, with each replica of train in one rack",
        "lower the workers of train from 6 to 5",
    ),
    "RayDefault": (
        racks([4, 4]),
        job(train(10), strategy="RayDefault"),
        "train needs 10 free GPUs",
        "add 1 host with 4 free GPUs",
    ),
    "no hosts": (inventory(), job(train(1)), "there is no host that it may use", "No single change"),
    "the largest job that is valid": (
        racks([4, 4]),
        job(train(262_144, gpu=1024)),
        "needs a host with 1024 free GPUs",
        "No single change",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_names_the_shortage_and_a_remedy(name):
    cluster, spec, shortage, remedy = CASES[name]
    refusal = refused(spec, cluster)
    assert refusal.proved
    assert shortage in refusal.reason
    assert remedy in refusal.reason


@pytest.mark.parametrize(
    ("buffers", "remedies"),
    [
        (
            [component("buffer", replicas=3)],
            "add 1 host with 4 free GPUs in 1 new rack; or lower the replicas of buffer from 3 to 2",
        ),
        ([component("buffer", workers=4, cpu=20)], "lower the workers of buffer from 4 to 3"),
        (
            [component("buffer", replicas=2, cpu=40), component("store", role="Buffer", workers=2, cpu=20)],
            "add 1 host with 4 free GPUs in 1 new rack; or lower the replicas of buffer from 2 to 1",
        ),
        (
            [component("buffer", nodeSelector={"matchLabels": {"gpu": "new"}})],
            "drop the nodeSelector of buffer",
        ),
    ],
)
def test_ray_default_never_offers_to_loosen_a_constraint_that_it_wrote_itself(buffers, remedies):
    reason = refused(job(*buffers, strategy="RayDefault"), racks([4, 4])).reason
    assert reason.endswith(f"Smallest change that would fit: {remedies}.")
