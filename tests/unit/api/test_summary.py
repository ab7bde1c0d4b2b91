import pytest

from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.spec import Resources
from rlplacement.api.summary import domains_spanned, summarise


def plan_on(*paths):
    """One train worker on each host, and one env worker that Ray places."""
    hosts = tuple(PlannedHost(f"h{index}", "node", path) for index, path in enumerate(paths))
    train = tuple(PlannedWorker(0, index, index, (0, 1), 0, index) for index in range(len(hosts)))
    env = (PlannedWorker(0, 0, None, (), None, None),)
    return Plan(
        ("block", "rack"),
        hosts,
        (Group("train-0", tuple(Bundle(index, (0, 1), 0, 0) for index in range(len(hosts)))),),
        (
            PlannedComponent("train", "Train", "train", None, Resources(gpu=2), None, train),
            PlannedComponent("env", "Env", None, None, Resources(cpu=1), None, env),
        ),
        True,
        {},
    )


@pytest.mark.parametrize(
    ("paths", "blocks", "racks"),
    [
        ([("b", "r"), ("b", "r")], 1, 1),
        ([("b", "r"), ("c", "r")], 2, 2),
        ([("b", None), ("b", None)], 1, 2),
        ([(None, "r"), (None, "r")], 1, 1),
        ([(None, "r"), (None, "s")], 2, 2),
        ([(None, None), (None, None)], 2, 2),
    ],
)
def test_unknown_is_never_close(paths, blocks, racks):
    assert domains_spanned(plan_on(*paths)) == {"block": blocks, "rack": racks, "host": 2}


def test_an_unknown_component_is_an_error():
    with pytest.raises(KeyError, match="rollout"):
        domains_spanned(plan_on(("b", "r")), "rollout")


def test_the_summary_as_it_appears_in_the_status():
    spanned = {"block": 1, "rack": 2, "host": 2}
    assert summarise(plan_on(("b", "r"), ("b", "s")), 3, 7).model_dump(mode="json", by_alias=True) == {
        "generation": 3,
        "revision": 7,
        "workers": 3,
        "gpus": 4,
        "groups": 1,
        "domains": spanned,
        "optimal": True,
        "components": [
            {"name": "train", "workers": 2, "domains": spanned},
            {"name": "env", "workers": 1, "domains": {"block": 0, "rack": 0, "host": 0}},
        ],
    }
