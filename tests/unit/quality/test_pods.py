"""Plans on pods of several shapes, against the oracle and against jobs that are known to fit."""

import pytest

from rlplacement.api.plan import Plan
from rlplacement.api.summary import domains_spanned
from rlplacement.planner.pods.planning import plan_pods
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.hosts import PlacedPod, host_of_pod
from rlplacement.topology.levels import DEFAULT_LEVELS
from tests.clusters import component, grid, host, inventory, job, node
from tests.planning.pods import FEATURES, PodCase, planted, pods_of, shape, small
from tests.planning.verdicts import OPTIMAL, REFUSED, WORSE, tally, verdict

RACK = {"required": "rack"}
TRAIN = component(
    "train", workers=96, gpu=1, segments=[{"size": 4, "required": "host"}, {"size": 48, **RACK}]
)
ROLLOUT = component("rollout", replicas=6, workers=16, gpu=1, topology=RACK)


def test_a_trainer_in_large_pods_and_engines_in_small_ones_take_the_fewest_racks():
    pods = pods_of(shape("large", 4, 24)) + pods_of(shape("small", 2, 48))
    planned = PodCase(job(TRAIN, ROLLOUT), grid(racks=10, hosts=12), pods, []).plan()
    assert (len(planned.nodes), domains_spanned(planned.outcome)["rack"]) == (72, 4)


def test_pods_join_those_that_run_already():
    nodes = grid(racks=10, hosts=12).hosts
    capacity, large = NodeCapacity(map(node, nodes), DEFAULT_LEVELS), shape("large", 4, 18)
    running = []
    for each in nodes[-6:]:
        capacity.take(each.node, large.requests)
        running.append(host_of_pod(PlacedPod(f"{each.node}/0", each.node, large), capacity))
    pods = pods_of(large) + pods_of(shape("small", 2, 48))
    planned = plan_pods(job(TRAIN, ROLLOUT), pods, capacity, running=running)
    assert (len(planned.outcome.hosts), capacity.overdrawn()) == (72, {})


@pytest.mark.slow
def test_small_jobs_are_never_refused_and_99_percent_are_optimal():
    def judge(seed):
        case = small(seed)
        return verdict(case.spec, case.plan(explain=True).outcome, case.optimum())

    # In the last three, pods that must run leave room for only some of those that may.
    counts, short = tally(judge, [*range(60), 1061, 1120, 1175])
    assert counts[REFUSED] == 0, short
    assert counts[OPTIMAL] >= max(35, 99 * counts[WORSE]), short


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(("nodes", "fill"), [(100, 0.9), (1000, 0.97)])
def test_a_job_that_is_known_to_fit_is_placed(feature, nodes, fill):
    assert isinstance(planted(0, feature, nodes, fill).plan().outcome, Plan)


def test_planning_takes_only_the_room_of_the_pods_that_get_nodes():
    case = PodCase(job(TRAIN, ROLLOUT), grid(racks=5, hosts=12), [], [])
    pods = pods_of(shape("large", 4, 26)) + pods_of(shape("small", 2, 60), optional=True)
    capacity = NodeCapacity(map(node, case.cluster.hosts), DEFAULT_LEVELS)
    nodes = plan_pods(case.spec, pods, capacity).nodes
    taken = sum(4 - capacity.free(name)["nvidia.com/gpu"] for name in capacity.nodes)
    assert taken == sum(pod.shape.ray.gpus for pod in pods if pod.id in nodes) >= 192


def test_a_job_with_too_few_pods_for_its_surplus_still_takes_the_fewest_blocks():
    free = [[4, 4, 4, 2], [2, 2, 2, 4], [4, 4, 4], [4, 4, 4, 4]]
    hosts = (
        host(f"r{rack}-n{at}", gpus, block=f"b{rack // 3}", rack=f"r{rack}")
        for rack, own in enumerate(free)
        for at, gpus in enumerate(own)
    )
    spec = job(
        component("train", workers=8, gpu=1, segments=[{"size": 4, "required": "host"}], topology=RACK),
        component("rollout", replicas=3, minReplicas=1, workers=6, gpu=1, topology=RACK),
    )
    made = PodCase(spec, inventory(*hosts), pods_of(shape("gpu", 4, 6), optional=True), []).plan().outcome
    assert (len(made.components[1].replica_numbers), domains_spanned(made)["block"]) == (2, 1)
