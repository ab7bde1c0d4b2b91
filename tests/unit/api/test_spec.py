import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import dump_spec, parse_spec
from tests.clusters import component, job
from tests.planning.tiny import tiny


def only(name="train", **fields):
    return job(component(name, **fields)).components[0]


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("Train", "train actor critic ref reward Train actor-main ref_model train2 rewardModel train.a"),
        ("Rollout", "rollout eval eval-0"),
        ("Env", "env"),
        ("Buffer", "buffer"),
        ("Other", "gym my-train refinery 0train"),
    ],
)
def test_the_role_follows_from_the_first_word(role, names):
    assert {only(name).effective_role for name in names.split()} == {role}


def test_a_given_role_wins():
    assert only("reward", role="Env").effective_role == "Env"


def test_defaults():
    spec = job(component("train"))
    assert (spec.strategy, spec.layout, spec.cluster_ref.kind) == ("Disaggregate", "PerReplica", "RayCluster")
    assert (spec.topology, spec.use_head, spec.repair.replan) == (None, False, True)
    assert (only().replicas, only().workers, only().resources.cpu) == (1, 1, 1)


def test_quantities_become_what_ray_can_count():
    asked = only(gpu=1 / 3, cpu="1500m", memory="1.5Gi", custom={"disk": "2"}).resources
    assert (asked.gpu, asked.cpu, asked.memory, asked.custom) == (0.3333, 1.5, 3 * 2**29, {"disk": 2})


def test_a_range_of_one_gpu_may_be_a_number():
    assert only(gpu=1, gpuRange=3).gpu_range == "3"


@pytest.mark.parametrize(
    ("fields", "path", "problem"),
    [
        ({"gpu": 1.5}, "resources", "a whole number or a fraction of one"),
        ({"gpu": -1}, "resources.gpu", "negative"),
        ({"cpu": "10u"}, "resources.cpu", "the least that Ray can count"),
        ({"memory": "1Ei"}, "resources.memory", "the most that Ray can count"),
        ({"cpu": 0}, "resources", "needs some"),
        ({"custom": {"GPU": 1}}, "resources", "one of Ray's own"),
        ({"workers": 0}, "workers", "1"),
        ({"replicas": 262_145}, "replicas", "262144"),
        ({"workers": True}, "workers", "number"),
        ({"topology": {}}, "topology", "set required, preferred or both"),
        ({"segments": [{"size": 2}]}, "segments[0]", "set required, preferred or both"),
        ({"gpuRange": "3-1"}, "gpuRange", "backwards"),
    ],
)
def test_mistakes_name_their_field(fields, path, problem):
    with pytest.raises(InvalidSpec, match=problem) as raised:
        only(**fields)
    assert raised.value.path == f"spec.components[0].{path}"


@pytest.mark.parametrize("count", [0, 65])
def test_a_job_has_1_to_64_components(count):
    with pytest.raises(InvalidSpec, match=r"^spec\.components: "):
        job(*(component(f"c{index}") for index in range(count)))


def test_a_dumped_spec_parses_to_itself():
    specs = [job(component("train"), topology={}), job(component("train", gpu=1 / 3))]
    for spec in specs + [tiny(seed)[0] for seed in range(50)]:
        assert parse_spec(dump_spec(spec)) == spec
