"""Jobs of random shapes, whose groups share pods and nodes, under losses, drains and edits of any field."""

import math
from itertools import product

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.planner import validate
from tests.clusters import LEVELS
from tests.simulation.elastic import test_overlapping_faults as faults
from tests.simulation.elastic.jobs import IN_RACK, SPARES, hosts_in_use, moves
from tests.simulation.elastic.random_job import DrivenJob
from tests.simulation.manifests import component, node, placement, pod_spec, ray_cluster, sized, workers
from tests.simulation.seeds import seeds

IN_HOST, IN_BLOCK = {"required": "host"}, {"required": "block"}
FAULTS = [
    faults.fail_node,
    faults.drain_node,
    faults.delete_pod,
    faults.delete_head,
    faults.restart_controller,
]
FAULTS_PER_SEED = 4


def random_spec(random, evacuates):
    """Each fits pods of 4 GPUs, also after a few nodes have gone."""
    choice, size = random.choice, random.choice([4, 8, 12, 16])
    rules = [{"topology": IN_RACK}, {"segments": [{"size": size // 2, **IN_RACK}]}]
    rules += [{}, {"topology": IN_BLOCK, "segments": [{"size": 4, **IN_HOST}]}]
    engine = choice(
        [{"workers": 2, "topology": IN_HOST}, {"workers": 6, "topology": IN_RACK}, {"workers": 1}]
    )
    engine |= {"replicas": choice([1, 2, 3]), "gpu": choice([1, 1, 2, 0.5])} | choice(
        [{}, {"minReplicas": 1}]
    )
    fields = choice([{}, {}, {"strategy": "Colocate"}, {"pools": [{"name": "train", "exclusive": "host"}]}])
    if "strategy" not in fields:
        engine |= choice([{}, {"spread": IN_HOST}, {"spread": {"preferred": "rack"}}])
    components = [component("train", workers=size, gpu=1, **choice(rules)), component("rollout", **engine)]
    env = component("env", replicas=2, gpu=0, cpu=1, near={"component": "rollout", "preferred": "host"})
    components += choice([[], [env], [component("buffer", gpu=0, cpu=1, perHostOf="train")]])
    fields |= choice([{}, {}, {"layout": "Single"}, {"layout": "PerHost"}])
    job = placement(*components, repair={"evacuate": evacuates} | choice([{}, {}, SPARES]), **fields)
    try:
        validate(parse_spec(job["spec"]), LEVELS)
    except InvalidSpec:
        return random_spec(random, evacuates)
    return job


class AnyJob(DrivenJob):
    shares_pods = True

    def __init__(self, simulate, seed):
        super().__init__(simulate, seed, trainer_needs_one_rack=False)
        sim, choice = self.sim, self.random.choice
        models = choice([["H100"], ["H100", "H100", "A100"]])
        for block, rack, host in product(range(2), range(3), range(6)):
            labels = {"nvidia.com/gpu.product": choice(models)}
            sim.apply(
                node(f"r{block}{rack}-h{host}", 8, block=f"b{block}", rack=f"r{block}{rack}", labels=labels)
            )
        self.evacuates, gpus = choice([True, False]), choice([4, 8])
        job = self._next_spec()
        parts = job["spec"]["components"][:2]
        pods = sum(
            c.get("replicas", 1) * math.ceil(c["workers"] * c["resources"]["gpu"] / gpus) for c in parts
        )
        groups = choice(
            [
                [workers(replicas=pods, steer="job", spec=pod_spec(gpus))],
                [sized(spec=pod_spec(gpus), hosts=choice([1, 2]))],
                [sized("large", spec=pod_spec(8)), sized("small", spec=pod_spec(2))],
            ]
        )
        self.is_sized = not groups[0]["replicas"]
        print(groups)
        sim.apply(ray_cluster(*groups), job)

    def edit(self):
        self.sim.apply(self._next_spec())

    def _next_spec(self):
        print(job := random_spec(self.random, self.evacuates))
        self.least = self.least or job["spec"]["components"][1].get("minReplicas")
        return job

    def is_at_rest(self):
        sim, cluster, since = self.sim, self.cluster, self.sim.now
        self.run(30)
        assert sim.is_ready(), sim.condition()["message"]
        assert {each["state"] for each in cluster.groups().values()} == {"CREATED"}, "a group is broken"
        assert not moves(cluster), "a move is open"
        assert all(drain.done for drain in self.drains), "a drain is held"
        assert hosts_in_use(cluster).isdisjoint(self.bad_nodes), "a node was not left"
        assert not (self.is_sized and self.replicas_left_over()), "a pod is left over"
        return all("history" in call.path for call in sim.network.calls(since, write=True))


@pytest.mark.parametrize("seed", seeds(120, by_default=6))
def test_a_job_of_any_shape_comes_to_rest_on_its_latest_spec(simulate, seed):
    job = AnyJob(simulate, seed)
    job.sim.run_until(job.is_at_rest)
    for fault in job.random.choices(FAULTS + [AnyJob.edit] * 2 * job.is_sized, k=FAULTS_PER_SEED):
        print(job.sim.clock.timestamp(), fault.__name__)
        fault(job)
        job.run(job.random.uniform(0, job.random.choice([5, 30, 90])))
    job.sim.run_until(job.is_at_rest, 600)
