"""Each check can fail: a valid plan is changed in one way, or judged by a stricter spec or cluster."""

from dataclasses import replace

import pytest

from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.spec import Resources
from rlplacement.planner.checker import violations
from rlplacement.planner.outcome import Previous
from tests.clusters import GIB, component, host, inventory, job
from tests.planning.drawing import draw

#  zone y: rack p [a, b]  rack q [c, d]     zone z: rack p [e]     no rack: [u, v]     twins share a node
CLUSTER = inventory(
    host("a", zone="y", rack="p", custom={"disk": 1}, labels={"tier": "fast"}),
    host("b", zone="y", rack="p"),
    host("c", zone="y", rack="q", node="twins"),
    host("d", zone="y", rack="q", node="twins"),
    host("e", zone="z", rack="p"),
    host("u", zone="y", rack=None),
    host("v", zone="y", rack=None),
    host("head", zone="y", head=True),
)
RACK, HOST = {"required": "rack"}, {"required": "host"}


def train(**fields):
    return component("train", **{"workers": 2, "gpu": 1, **fields})


def rollout(**fields):
    return component("rollout", **{"replicas": 2, "gpu": 1, **fields})


def exclusive(level):
    return job(train(), rollout(), pools=[{"name": "train", "exclusive": level}])


def assert_only(spec, plan, text, cluster=CLUSTER):
    found = violations(spec, cluster, plan)
    assert found
    assert all(text in each for each in found), found


# The hosts of the workers, with | between components: valid, then invalid.
@pytest.mark.parametrize(
    ("spec", "valid", "invalid", "text"),
    [
        (
            job(train(topology=RACK)),
            "a b",
            "a c",
            "ranks 0-1 of train replica 0 must be in one rack, and span 2",
        ),
        (job(train(topology=RACK)), "a b", "a e", "must be in one rack"),
        (job(train(topology=RACK)), "u u", "u v", "must be in one rack"),
        (job(train(topology=HOST)), "c c", "c d", "must be in one host"),
        (job(train(topology={"required": "zone", "preferred": "host"})), "a c", "a e", "in one zone"),
        (job(train(workers=4, segments=[{"size": 2, **HOST}])), "a a c c", "a a b c", "ranks 2-3 of"),
        (job(train(), rollout(), topology={"required": "zone"}), "a b|c u", "a b|c e", "the job must be in"),
        (job(train(), topology={"maxHostsPer": {"rack": 1}}), "a c", "a b", "maxHostsPer allows 1"),
        (job(train(), rollout(gpu=0, cpu=1), maxWorkersPerHost=3), "a a|a b", "a a|a a", "runs 4 workers"),
        (job(rollout(spread=RACK)), "a e", "a b", "replicas 0 and 1 share one"),
        (job(rollout(workers=2, spread=RACK)), "a b c e", "a c d e", "replicas 0 and 1 share one"),
        (job(rollout(spread=RACK)), "a c", "a u", "replica 1 is on a host with no such label"),
        (job(rollout(spread=HOST)), "u v", "c d", "must be spread by host"),
        (exclusive("rack"), "a b|c e", "a a|b c", "shares one with pool rollout"),
        (exclusive("rack"), "a b|c e", "a a|c u", "rollout is on a host with no such label"),
        (exclusive("host"), "a a|b b", "c c|d d", "exclusive by host"),
        (
            job(train(), rollout(near={"component": "train", **RACK})),
            "a c|b d",
            "a c|b b",
            "must share a rack",
        ),
        (job(train(nodeSelector={"matchLabels": {"tier": "fast"}})), "a a", "a b", "does not match"),
        (job(train()), "a b", "a head", "useHead is not set"),
        (job(train(gpu=4)), "a b", "a a", "GPU"),
        (job(train(cpu=33)), "a b", "a a", "has 64 CPU free, and the plan takes 66"),
        (job(train(memory=256 * GIB + 1)), "a b", "a a", "memory free"),
        (job(train(custom={"disk": 0.5})), "a a", "a b", "has 0 disk free"),
        (job(train(cpu=40), rollout(cpu=20), strategy="Colocate"), "a b|a b", "a a|a a", "CPU free"),
        (job(train(), rollout(), strategy="Colocate"), "a b|a b", "a b|a c", "GPU 1 of pool main elsewhere"),
        (job(rollout(replicas=3, gpu=0.5)), "a a b", "a b b", "is not on the GPU that it shares"),
        (job(train(), pools=[{"name": "train", "hosts": 1}]), "a a", "a b", "its GPUs are on 2"),
        (job(train(), pools=[{"name": "train", "gpusPerHost": 2}]), "a a", "a b", "its own host"),
        (job(train(), pools=[{"name": "train", "gpusPerHost": 1}]), "a b", "a a", "its own host"),
        (
            job(train(), component("buffer", perHostOf="train")),
            "a b|a b",
            "a b|a",
            "one replica on each host",
        ),
        (job(train(), component("buffer", perHostOf="train")), "a a|a", "a a|b", "one replica on each host"),
    ],
)
def test_workers_on_the_wrong_hosts(spec, valid, invalid, text):
    def drawn(hosts):
        return draw(
            spec, CLUSTER, **dict(zip((each.name for each in spec.components), hosts.split("|"), strict=True))
        )

    assert violations(spec, CLUSTER, drawn(valid)) == []
    assert_only(spec, drawn(invalid), text)


SPEC = job(
    train(gpu=2, cpu=1, memory=GIB),
    rollout(),
    component("env", replicas=2, near={"component": "rollout", "preferred": "host"}),
    component("buffer", perHostOf="train"),
)
PLAN = draw(SPEC, CLUSTER, train="a b", rollout="c c", env="c c", buffer="a b")


def changed(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def with_component(index, plan=PLAN, **fields):
    return replace(
        plan, components=changed(plan.components, index, replace(plan.components[index], **fields))
    )


def with_worker(index, position, plan=PLAN, **fields):
    workers = plan.components[index].workers
    return with_component(
        index, plan, workers=changed(workers, position, workers[position]._replace(**fields))
    )


def with_group(index, plan=PLAN, **fields):
    return replace(plan, groups=changed(plan.groups, index, plan.groups[index]._replace(**fields)))


def with_bundle(group, index, plan=PLAN, **fields):
    bundles = plan.groups[group].bundles
    return with_group(group, plan, bundles=changed(bundles, index, bundles[index]._replace(**fields)))


def with_host(**fields):
    return replace(PLAN, hosts=changed(PLAN.hosts, 0, PLAN.hosts[0]._replace(**fields)))


DAMAGE = {
    "has the levels": replace(PLAN, levels=("rack",)),
    "has the components": replace(PLAN, components=PLAN.components[:-1]),
    "is not in the inventory": with_host(name="gone"),
    "is listed twice": with_host(name="b"),
    "on another node": with_host(node="other"),
    "in other domains": with_host(domains=(None, None, None)),
    "is listed, and runs no worker": replace(
        PLAN, hosts=(*PLAN.hosts, PlannedHost("e", "e", CLUSTER.hosts[4].domains))
    ),
    "two groups have the key": with_group(1, key="train-0"),
    "a bundle is on a host that the plan does not list": with_bundle(0, 0, host=9),
    "has the role Env": with_component(0, role="Env"),
    "has other resources": with_component(0, resources=Resources(gpu=2)),
    "has its peers in train": with_component(2, peer_component="train"),
    "has 1 workers, not 2": with_component(0, workers=PLAN.components[0].workers[:1]),
    "train are not numbered": with_worker(0, 1, rank=0),
    "rollout are not numbered": with_worker(1, 1, replica=0),
    "train has no host": with_worker(0, 0, host=None),
    "rollout has no host": with_worker(1, 0, host=-1),
    "has no group": with_worker(0, 0, group=99),
    "has no bundle": with_worker(1, 0, bundle_index=1),
    "exactly 2 different GPUs": with_worker(0, 0, gpus=(0, 0)),
    "exactly 0 different GPUs": with_worker(2, 0, gpus=(3,)),
    "env has a peer that does not exist": with_worker(2, 0, peers=(2,)),
    "train has a peer that does not exist": with_worker(0, 0, peers=(0,)),
    "has no peer in rollout": with_worker(2, 0, peers=()),
    "not shared out evenly: 0 to 2": with_worker(2, 0, peers=(1,)),
    "are not the workers of train on its host": with_worker(3, 0, peers=(1,)),
    "is in pool main, not train": with_component(0, pool="main"),
    "yet has a range": with_component(2, gpu_range="0"),
    "fills 4 GPUs, and its range has 3": with_component(0, gpu_range="0-2"),
    "fills 4 GPUs, and its range has 0": with_component(0, gpu_range="junk"),
    "do not lie end to end": with_component(0, gpu_range="1-4"),
    "shared by ranges that do not overlap": with_worker(1, 1, gpus=(0,)),
    "is in two bundles": with_bundle(2, 0, gpus=(0,)),
    "none has the number 4": with_worker(1, 1, with_bundle(2, 0, gpus=(4,)), gpus=(4,)),
    "is not on the host of its bundle": with_bundle(0, 0, host=2),
    "does not have the GPUs of its bundles": with_bundle(0, 0, gpus=(2, 3)),
    "share a bundle of several GPUs": with_worker(0, 1, bundle_index=0),
    "bundle 1 of group train-0 reserves 0.5 CPU, and its workers need 1": with_bundle(0, 1, cpu=0.5),
    "reserves 0 memory": with_bundle(0, 0, memory=0),
    "reserves 1 disk": with_bundle(0, 0, custom=(("disk", 1),)),
    "a bundle reserves what no worker uses": with_bundle(3, 0, gpus=(3,)),
    "what no worker uses": with_group(1, bundles=(*PLAN.groups[1].bundles, Bundle(0, (), 0, 0))),
    "group spare has no bundles": replace(PLAN, groups=(*PLAN.groups, Group("spare", ()))),
}


def test_the_undamaged_plan_is_valid():
    assert violations(SPEC, CLUSTER, PLAN) == []


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_plan(text):
    found = violations(SPEC, CLUSTER, DAMAGE[text])
    assert any(text in each for each in found), found


@pytest.mark.parametrize(
    ("asked", "drawn", "text"),
    [
        ("Single", "PerReplica", "there are 3 groups"),
        ("PerHost", "PerReplica", "spans several hosts"),
        ("PerReplica", "PerHost", "train replica 0 is in several groups"),
        ("PerReplica", "Single", "joins replicas that do not overlap"),
    ],
)
def test_another_layout(asked, drawn, text):
    spec = job(train(), rollout(), layout=drawn)
    plan = draw(spec, CLUSTER, train="a b", rollout="c d")
    assert violations(spec, CLUSTER, plan) == []
    assert_only(job(train(), rollout(), layout=asked), plan, text)


def test_per_host_keeps_a_replica_in_one_group_on_each_host():
    spec = job(train(), layout="PerHost")
    plan = draw(spec, CLUSTER, train="a a")
    groups = tuple(Group(str(index), (bundle,)) for index, bundle in enumerate(plan.groups[0].bundles))
    split = with_worker(0, 1, replace(plan, groups=groups), group=1, bundle_index=0)
    assert_only(spec, split, "several groups on one host")
    assert violations(spec, CLUSTER, split, Previous(plan)) == []


def manual(first, second, name="rollout", pool="main"):
    components = (
        train(pool=pool, gpuRange=first),
        component(name, replicas=2, gpu=1, pool=pool, gpuRange=second),
    )
    return job(*components, strategy="Manual", pools=[{"name": pool}])


def test_ranges_other_than_those_asked_for():
    plan = draw(manual("2-3", "0-1"), CLUSTER, train="a a", rollout="b b")
    assert violations(manual("2-3", "0-1"), CLUSTER, plan) == []
    assert_only(manual("3,2", "0-1"), plan, "train fills GPUs 2-3, not 3,2")
    assert_only(job(train(), rollout(), strategy="Colocate"), plan, "train does not start at GPU 0")


def test_env_lies_over_rollout_only_if_asked():
    components = rollout(), component("env", replicas=2, gpu=1)
    over, beside = job(*components, envStrategy="DeviceColocate"), job(*components)
    plans = [draw(spec, CLUSTER, rollout="a a", env="a a") for spec in (over, beside)]
    assert violations(over, CLUSTER, plans[0]) == violations(beside, CLUSTER, plans[1]) == []
    assert_only(beside, plans[0], "components overlap in pool rollout")
    assert_only(over, plans[1], "Env does not lie over Rollout")


def test_an_overlapping_worker_keeps_its_bundles_in_one_group():
    spec = job(train(workers=1, gpu=2), rollout(), strategy="Colocate", layout="PerHost")
    plan = draw(spec, CLUSTER, train="a", rollout="a a")
    assert violations(spec, CLUSTER, plan) == []
    groups = tuple(Group(str(index), (bundle,)) for index, bundle in enumerate(plan.groups[0].bundles))
    split = with_worker(1, 1, replace(plan, groups=groups), group=1, bundle_index=0)
    assert_only(spec, split, "train replica 0 rank 0 does not have the GPUs of its bundles")


def test_kept_bundles_keep_their_gpu_numbers():
    spec = job(train(workers=1))
    plan = with_worker(0, 0, with_bundle(0, 0, draw(spec, CLUSTER, train="a"), gpus=(3,)), gpus=(3,))
    fuller = inventory(replace(CLUSTER.hosts[0], gpus=1))
    assert_only(spec, plan, "none has the number 3", fuller)
    assert violations(spec, fuller, plan, Previous(plan)) == []
    full = inventory(replace(CLUSTER.hosts[0], gpus=0))
    assert violations(spec, full, plan, Previous(plan)) == ["host a has 0 GPU free, and the plan takes 1"]


def test_under_ray_default_only_buffers_have_hosts():
    spec = job(
        train(workers=1, topology=RACK), component("buffer", replicas=2, cpu=40), strategy="RayDefault"
    )
    workers = [
        (PlannedWorker(0, 0, None, (), None, None),),
        tuple(PlannedWorker(at, 0, at, (), None, None) for at in (0, 1)),
    ]
    components = tuple(
        PlannedComponent(each.name, each.effective_role, None, None, each.resources, None, own)
        for each, own in zip(spec.components, workers, strict=True)
    )
    plan = Plan(PLAN.levels, PLAN.hosts[:2], (), components, True, {})
    assert violations(spec, CLUSTER, plan) == []
    assert_only(spec, replace(plan, groups=PLAN.groups[:1]), "the plan has groups")
    assert_only(spec, with_worker(0, 0, plan, host=0), "only buffers get one")
    assert_only(spec, with_worker(1, 0, plan, host=None), "buffer has no host")
    assert_only(spec, with_worker(1, 0, plan, group=0), "has a bundle")
    assert violations(spec, CLUSTER, with_worker(1, 1, replace(plan, hosts=PLAN.hosts[:1]), host=0)) == [
        "the replicas of buffer do not have a host each",
        "host a has 64 CPU free, and the plan takes 80",
    ]
