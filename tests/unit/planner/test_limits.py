"""A short spec must not grow into a plan that exhausts memory, and a job at a limit must still be planned."""

import gc
import random
import subprocess
import sys

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.ranges import format_ranges
from rlplacement.api.selector import Selector
from rlplacement.api.spelling import natural_order
from rlplacement.planner import limits, planning, validate
from rlplacement.planner.inputs.domains import DomainTree
from tests.clusters import LABEL_KEYS, LEVELS, component, grid, host, job, racks
from tests.unit.planner.reading import planned, refused


def train(workers=256, **fields):
    return component("train", workers=workers, **{"gpu": 1, **fields})


def buffer(workers, of="train", name="buffer"):
    return component(name, perHostOf=of, workers=workers, cpu=0.001)


def worker_total(made):
    return sum(len(each.workers) for each in made.components)


@pytest.fixture
def _never_written(monkeypatch):
    monkeypatch.setattr(planning, "PlanWriter", lambda *_: pytest.fail("a plan was built"))


@pytest.fixture
def _limit_of_100(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKERS", 100)


# Each of these forces `train` onto 64 hosts at least, beside a buffer of 4,096 workers.
SPREAD_OUT = {
    "a required spread": lambda *more: job(train(1, replicas=64, spread={"required": "rack"}), *more),
    "gpusPerHost": lambda *more: job(train(), *more, pools=[{"name": "train", "gpusPerHost": 4}]),
    "maxWorkersPerHost": lambda *more: job(train(), *more, maxWorkersPerHost=4100),
    "RayDefault": lambda *more: job(train(1, replicas=64, role="Buffer"), *more, strategy="RayDefault"),
}


@pytest.mark.parametrize("cause", SPREAD_OUT)
def test_validation_counts_per_host_workers_on_the_fewest_hosts_that_the_spec_allows(cause):
    with pytest.raises(InvalidSpec, match="limit of 262,144; buffer has 262,144 on 64 hosts of train"):
        validate(SPREAD_OUT[cause](buffer(4096)), LEVELS)
    assert validate(SPREAD_OUT[cause](buffer(4092)), LEVELS) is None


def test_validation_ignores_the_constraints_that_ray_default_ignores():
    spread = train(1, replicas=64, spread={"required": "host"})
    assert validate(job(spread, buffer(4096), strategy="RayDefault"), LEVELS) is None


def test_validation_limits_the_peers_of_per_host_workers():
    assert validate(job(train(2048), buffer(2048)), LEVELS) is None
    with pytest.raises(InvalidSpec, match=r"4,196,352 pairs .* limit of 4,194,304"):
        validate(job(train(2048), buffer(2049)), LEVELS)


@pytest.mark.usefixtures("_never_written")
@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            job(train(), buffer(8192)),
            "524,544 workers are more than the limit of 262,144; buffer has 524,288",
        ),
        (job(train(), buffer(4093)), "262,208 workers are more than the limit of 262,144"),
        (job(train(), buffer(1), buffer(4092, "buffer", "log")), "log has 261,888 on 64 hosts of train"),
        (job(train(), buffer(256), buffer(257, "buffer", "log")), "4,276,224 pairs of a perHostOf worker"),
    ],
)
def test_a_job_that_exceeds_a_limit_on_these_hosts_is_refused_before_it_is_built(spec, words):
    refusal = refused(spec, grid(racks=4, hosts=16))
    assert words in refusal.reason
    assert refusal.proved


@pytest.mark.usefixtures("_limit_of_100")
@pytest.mark.parametrize("strategy", ["Disaggregate", "RayDefault"])
def test_the_limit_is_on_all_workers_of_the_plan(strategy):
    def spec(envs):
        env = component("env", replicas=envs, cpu=0.001)
        return job(train(16), buffer(10), buffer(5, "buffer", "log"), env, strategy=strategy)

    cluster = grid(racks=2, hosts=8)
    assert worker_total(planned(spec(24), cluster)) == 100
    assert "101 workers are more than the limit of 100" in refused(spec(25), cluster).reason


@pytest.mark.usefixtures("_limit_of_100")
def test_a_refusal_is_not_proved_if_a_plan_on_fewer_hosts_might_be_within_the_limit():
    # The best plan takes the first rack's four hosts, though two hosts in two racks would do.
    refusal = refused(job(train(8), buffer(30)), racks([2, 2, 2, 2], [4], [4]))
    assert "buffer has 120 on 4 hosts of train" in refusal.reason
    assert not refusal.proved


@pytest.mark.usefixtures("_limit_of_100")
def test_a_remedy_never_leads_over_the_limit():
    assert "add 2 hosts" in refused(job(train(16), buffer(21)), racks([4, 4])).reason
    assert "add 2 hosts" not in refused(job(train(16), buffer(22)), racks([4, 4])).reason


@pytest.mark.parametrize(
    "spec",
    [
        job(train(1025, gpu=1024)),
        job(train(513, gpu=1024), component("critic", workers=512, gpu=1024), strategy="Colocate"),
        job(train(1024, cpu=0.001), component("buffer", perHostOf="train", workers=1024, gpu=1024)),
    ],
)
def test_a_host_that_claims_countless_gpus_cannot_lift_the_limit_on_them(spec, monkeypatch):
    monkeypatch.setattr(planning, "PlanRequest", lambda *_: pytest.fail("the GPUs were numbered"))
    reason = refused(spec, racks([10**9])).reason
    assert reason.startswith("1,049,600 GPUs")
    assert "limit of 1,048,576" in reason


def test_a_remedy_never_leads_over_the_limit_on_gpus(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GPUS", 16)
    assert "add 2 hosts" in refused(job(train(4, gpu=4)), racks([4, 4])).reason
    assert "add 3 hosts" not in refused(job(train(5, gpu=4)), racks([4, 4])).reason


def test_planning_leaves_the_garbage_collector_running(monkeypatch):
    states = []
    monkeypatch.setattr(planning, "violations", lambda *_: states.append(gc.isenabled()))
    planned(job(train(4)), racks([4]))
    assert states == [True]


def test_ranges_that_overlap_in_too_many_ways_are_refused():
    def spec(bits):
        # Each GPU has another set of components on it, as each component takes the GPUs with one bit set.
        ranges = [format_ranges(gpu for gpu in range(2**bits) if gpu >> bit & 1) for bit in range(bits)]
        shared = {"replicas": 2 ** (bits - 1), "gpu": 1, "pool": "main"}
        return job(
            *(component(f"c{at}", gpuRange=each, **shared) for at, each in enumerate(ranges)),
            strategy="Manual",
        )

    assert worker_total(planned(spec(10), racks([2048]))) == 5120
    assert "2,047 different sets of workers" in refused(spec(11), racks([2048])).reason


def test_a_selector_is_tested_once_for_each_value_of_its_labels(monkeypatch):
    tested = []
    monkeypatch.setattr(Selector, "matches", lambda _, labels: tested.append(labels) or True)
    selector = Selector.model_validate({"matchLabels": {LABEL_KEYS["rack"]: "r0"}})
    assert DomainTree(LEVELS, grid(racks=3, hosts=16).hosts).matching(selector) == [True] * 48
    assert len(tested) == 3


@pytest.mark.parametrize("resource", ["memory", "cpu"])
@pytest.mark.parametrize("free", [2**40, 2**62, 10**30])
@pytest.mark.parametrize("asked", [1, 2**39, 10**14])
def test_vast_amounts_are_counted_without_overflow(resource, free, asked):
    spec = job(component("store", replicas=2, workers=12, topology={"required": "rack"}, **{resource: asked}))
    cluster = racks([0, 0], [0, 0], **{resource: free})
    if 6 * asked > free:
        assert refused(spec, cluster).proved
    else:
        assert sum(getattr(each, resource) for each in planned(spec, cluster).bundles) == 24 * asked


@pytest.mark.parametrize("tie", [True, False], ids=["some differ only in leading zeros", "none do"])
def test_hosts_are_in_the_natural_order_of_their_names(tie):
    draw = random.Random(0)
    names = list({"".join(draw.choices("0019a-.é", k=draw.randint(1, 7))) for _ in range(2_000)})
    if not tie:
        names = list({natural_order(name).partition("\0")[0]: name for name in sorted(names)}.values())
    tree = DomainTree(LEVELS, map(host, names))
    assert [each.name for each in tree.hosts] == sorted(names, key=natural_order)


def test_the_webhook_validates_without_loading_numpy():
    script = "import sys, rlplacement.webhook.__main__; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "rlplacement.planner.validation" in loaded.split()
    assert "numpy" not in loaded.split()
