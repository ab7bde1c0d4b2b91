import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.planner import validate
from tests.clusters import LEVELS, component, job
from tests.unit.planner.reading import HOST, RACK


def train(**fields):
    return component("train", **{"workers": 8, "gpu": 1, **fields})


def manual(*components, **pool):
    return job(*components, strategy="Manual", pools=[{"name": "main", **pool}])


def near(name, target, **fields):
    return component(name, near={"component": target, **HOST}, **fields)


FIRST, SECOND = "spec.components[0]", "spec.components[1]"


@pytest.mark.parametrize(
    ("spec", "path", "words"),
    [
        (job(train(), train()), f"{SECOND}.name", "'train' is used twice"),
        (job(train(replicas=262_144, workers=262_144)), "spec.components", "limit of 262,144"),
        (job(train(topology={"required": "rak"})), f"{FIRST}.topology.required", "did you mean 'rack'"),
        (job(train(), topology={"maxHostsPer": {"row": 2}}), "spec.topology.maxHostsPer.row", "no level"),
        (job(train(topology={"preferred": "zone", **RACK})), f"{FIRST}.topology.preferred", "zone is wider"),
        (job(train(spread={"preferred": "host", **RACK})), f"{FIRST}.spread.preferred", "host is narrower"),
        (job(train(segments=[{"size": 3, **HOST}])), f"{FIRST}.segments[0].size", "the 8 workers"),
        (
            job(train(workers=12, segments=[{"size": 6, **RACK}, {"size": 4, **HOST}])),
            f"{FIRST}.segments[1].size",
            "wider segment's 6",
        ),
        (job(train(), near("env", "trian")), f"{SECOND}.near.component", "did you mean 'train'"),
        (job(near("a", "b"), component("b", perHostOf="a")), f"{FIRST}.near.component", "a -> b -> a"),
        (job(component("a", perHostOf="a")), f"{FIRST}.perHostOf", "a -> a"),
        (job(train(), component("buffer", perHostOf="train", replicas=2)), f"{SECOND}.replicas", "perHostOf"),
        (
            job(near("env", "b"), component("b", perHostOf="train"), train()),
            f"{FIRST}.near.component",
            "use train",
        ),
        (job(train(pool="main")), f"{FIRST}.pool", "needs strategy: Manual"),
        (job(train(), pools=[{"name": "main"}]), "spec.pools[0].name", "Disaggregate has no pool"),
        (job(train(), strategy="Manual"), f"{FIRST}.pool", "needs a pool"),
        (manual(train(pool="mian")), f"{FIRST}.pool", "did you mean 'main'"),
        (manual(train(), exclusive="row"), "spec.pools[0].exclusive", "no level"),
        (manual(component("env", gpuRange="0")), f"{FIRST}.gpuRange", "no GPU"),
        (
            manual(train(gpuRange="0-3")),
            f"{FIRST}.gpuRange",
            "names 4 GPUs, but 8 workers of 1 GPU would fill 8",
        ),
        (manual(train(workers=1, gpu=2, gpuRange="0")), f"{FIRST}.gpuRange", "names 1 GPU, but 1 worker of"),
        (manual(train(), hosts=1, gpusPerHost=1), FIRST, "has 1 host of 1 GPU and ends at GPU 0"),
        (manual(train(gpuRange="0-9999999")), f"{FIRST}.gpuRange", "names 10,000,000 GPUs"),
        (manual(train(gpuRange="12-19"), hosts=2, gpusPerHost=8), f"{FIRST}.gpuRange", "past the end"),
        (manual(train(workers=2, gpu=2, gpuRange="1-4"), gpusPerHost=4), f"{FIRST}.gpuRange", "cut in two"),
        (manual(train(topology=HOST), gpusPerHost=4), FIRST, "runs of 8 GPUs on one host"),
        (job(train(topology=HOST), maxWorkersPerHost=4), FIRST, "maxWorkersPerHost is 4"),
        (
            job(train(), near("env", "train"), pools=[{"name": "train", "exclusive": "rack"}]),
            f"{SECOND}.near",
            "train is exclusive",
        ),
    ],
)
def test_a_contradiction_names_its_field(spec, path, words):
    with pytest.raises(InvalidSpec) as raised:
        validate(spec, LEVELS)
    assert raised.value.path == path
    assert words in raised.value.problem


@pytest.mark.parametrize(
    "spec",
    [
        job(train(segments=[{"size": 8, **RACK}, {"size": 2, **HOST}])),
        job(train(topology={"preferred": "rack", **RACK}, spread={"preferred": "zone", **RACK})),
        job(train(), component("buffer", perHostOf="train"), component("log", perHostOf="buffer")),
        job(train(pool="implied"), strategy="Manual"),
        manual(train(workers=2, gpu=2, gpuRange="2-5"), gpusPerHost=4),
        manual(train(workers=262_144, gpu=1024), gpusPerHost=1024),
    ],
)
def test_unusual_specs_are_accepted(spec):
    assert validate(spec, LEVELS) is None
