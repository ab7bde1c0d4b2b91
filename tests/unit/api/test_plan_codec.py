import random
from pathlib import Path

import pytest

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.plan_codec import decode_plan, encode_plan
from rlplacement.api.spec import Resources

SAMPLE = Plan(
    levels=("zone", "rack"),
    hosts=(PlannedHost("pod-a", "node-1", ("z", "z_r1")), PlannedHost("nöde-2", "nöde-2", ("z", None))),
    groups=(
        Group("train-0", (Bundle(1, (2, 3), 4.0, 2**36), Bundle(0, (0, 1), 4.0, 2**36))),
        Group("buffer-0", (Bundle(0, (), 0.5, 0, (("disk", 1.0),)),)),
    ),
    components=(
        PlannedComponent(
            "train",
            "Train",
            "main",
            "0-3",
            Resources(gpu=2, cpu=4, memory="64Gi"),
            None,
            (PlannedWorker(0, 0, 1, (2, 3), 0, 0), PlannedWorker(0, 1, 0, (0, 1), 0, 1)),
        ),
        PlannedComponent(
            "buffer",
            "Buffer",
            "main",
            None,
            Resources(cpu=0.5, custom={"disk": 1}),
            "train",
            (PlannedWorker(0, 0, 0, (), 1, 0, (1, 0)),),
        ),
        PlannedComponent(
            "env",
            "Env",
            None,
            None,
            Resources(gpu=1 / 3),
            None,
            (PlannedWorker(0, 0, None, (), None, None), PlannedWorker(1, 0, None, (), None, None)),
        ),
    ),
    optimal=True,
    fewest_domains={"zone": 1, "rack": 2, "host": 2},
    broken_preferences=("1 replica of train spans several racks",),
)


def test_a_plan_comes_back_unchanged():
    assert decode_plan(encode_plan(SAMPLE)) == SAMPLE


def test_an_empty_plan_comes_back_unchanged():
    empty = Plan((), (), (), (), False, {})
    assert decode_plan(encode_plan(empty)) == empty


def test_format_1_stays_readable():
    # Clusters hold plans like this one across upgrades: never regenerate the file.
    assert decode_plan(Path(__file__).with_name("plan-format-1.txt").read_text().strip()) == SAMPLE


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UnreadableFormat, match=r"format 2.*upgrade"):
        decode_plan(pack({**unpack(encode_plan(SAMPLE)), "format": 2}))


def test_added_keys_are_ignored():
    assert decode_plan(pack({**unpack(encode_plan(SAMPLE)), "later": [1]})) == SAMPLE


@pytest.mark.parametrize("text", ["", "no base64!", "é", pack([]), pack({}), pack({"format": 1})])
def test_other_text_is_unreadable(text):
    with pytest.raises(UnreadableFormat):
        decode_plan(text)


def test_every_truncation_is_unreadable():
    text = encode_plan(SAMPLE)
    for length in range(len(text)):
        with pytest.raises(UnreadableFormat):
            decode_plan(text[:length])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("levels",), ["zone"]),
        (("hosts", "name"), ["one"]),
        (("hosts", "domains", "positions"), [0, -1]),
        (("groups", "size"), [2, 2]),
        (("groups", "size"), [4, -1]),
        (("groups", "host"), [2, 0, 0]),
        (("groups",), None),
        (("components", 0, "host"), [1, 1]),
        (("components", 0, "group"), [0, 2]),
        (("components", 0, "bundleIndex"), [0, 2]),
        (("components", 0, "rank"), [0]),
        (("components", 0, "role"), "Cook"),
        (("components", 0, "resources"), {"gpu": -1}),
        (("components", 1, "peers"), []),
    ],
)
def test_columns_that_disagree_are_unreadable(path, value):
    data = parent = unpack(encode_plan(SAMPLE))
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    with pytest.raises(UnreadableFormat, match="damaged"):
        decode_plan(pack(data))


def test_100_000_gpus_fit_in_a_kubernetes_object():
    draw = random.Random(0)

    def suffix(length):
        return "".join(draw.choices("bcdfghjklmnpqrstvwxz2456789", k=length))

    cliques = [f"us-east-1a_nn-{index // 64:017x}_{draw.getrandbits(128):032x}.1" for index in range(1389)]
    hosts = tuple(
        PlannedHost(
            f"grpo-gb200-workers-worker-{suffix(5)}",
            f"ip-10-{draw.randrange(256)}-{draw.randrange(256)}-{draw.randrange(256)}.ec2.internal",
            ("us-east-1a", cliques[index // 18][:31], cliques[index // 18]),
        )
        for index in range(25_000)
    )
    groups = tuple(
        Group(f"rollout-{replica}", tuple(Bundle(replica * 4 + r // 4, (r % 4,), 1.0, 0) for r in range(16)))
        for replica in range(6250)
    )
    workers = tuple(
        PlannedWorker(replica, rank, bundle.host, bundle.gpus, replica, rank)
        for replica, group in enumerate(groups)
        for rank, bundle in enumerate(group.bundles)
    )
    rollout = PlannedComponent("rollout", "Rollout", "rollout", "0-99999", Resources(gpu=1), None, workers)
    plan = Plan(("zone", "block", "rack"), hosts, groups, (rollout,), False, {})
    text = encode_plan(plan)
    assert len(text) < 2**20 * 0.6
    assert decode_plan(text) == plan
