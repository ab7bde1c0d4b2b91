"""A search that reads only part of the nodes or pods must find what one that read them all would."""

from random import Random

import pytest

from rlplacement.controller import racks
from tests.simulation.elastic.jobs import IN_RACK, job
from tests.simulation.manifests import (
    component,
    node,
    nodes,
    other_pod,
    placement,
    pod_spec,
    ray_cluster,
    sized,
)
from tests.simulation.seeds import seeds


def nodes_of_jobs(simulate, seed):
    """Starts jobs one after the other, on partly used racks in two blocks."""
    chance = Random(seed)
    machines = [
        node(f"r{rack}-h{index}", rack=f"r{rack}", block=f"b{rack % 2}")
        for rack in range(6)
        for index in range(chance.randint(3, 7))
    ]
    sim, found = simulate(machines), []
    for each in chance.sample(machines, 5):
        sim.occupy(each["metadata"]["name"], gpus=chance.choice([2, 4]))
    for name in ("a", "b", "c"):
        gpus = chance.choice([2, 4])
        train = component("train", workers=gpus * chance.randint(1, 2), gpu=1, topology=IN_RACK)
        rollout = component("rollout", replicas=chance.randint(1, 3), workers=gpus, gpu=1)
        sim.apply(ray_cluster(sized(by=name, spec=pod_spec(gpus)), name=name))
        sim.apply(placement(train, rollout, name=name, clusterRef={"name": name})).wait_for(name)
        found.append(sorted(pod["spec"]["nodeName"] for pod in sim.cluster(name).pods()))
    return found


@pytest.mark.parametrize("seed", seeds(40, by_default=4))
def test_a_job_that_is_planned_on_one_rack_gets_the_same_nodes(simulate, monkeypatch, seed):
    tightest, chosen = racks._tightest_rack, []
    monkeypatch.setattr(racks, "_tightest_rack", lambda *given: chosen.append(tightest(*given)) or chosen[-1])
    narrowed = nodes_of_jobs(simulate, seed)
    assert any(chosen)
    monkeypatch.setattr(racks, "_tightest_rack", lambda *_: set())
    assert narrowed == nodes_of_jobs(simulate, seed)


def test_a_job_that_its_gpus_would_let_into_a_rack_and_its_shape_does_not_is_planned_everywhere(simulate):
    """Four workers of 3 GPUs need four hosts of 4, although three have enough GPUs."""
    sim = simulate(nodes(3, 5))
    sim.apply(ray_cluster(sized()), placement(component("train", workers=4, gpu=3))).wait_for(timeout=60)
    assert {name[:2] for name in sim.cluster().machines_of("train")} == {"r1"}


@pytest.mark.parametrize("settings", [{}, {"namespaces": ("default",)}, {"excluded_namespaces": ("others",)}])
@pytest.mark.parametrize(
    "labels",
    [
        {},
        {"ray.io/node-type": "worker"},
        {"ray.io/cluster": "theirs"},
        {"ray.io/cluster": "theirs", "ray.io/node-type": "redis-cleanup"},
        {"ray.io/cluster": "theirs", "ray.io/node-type": "worker"},
    ],
)
def test_each_pod_of_others_counts_exactly_once(simulate, settings, labels):
    sim = simulate(nodes(2, gpus=8), **settings)
    for name in ("r0-h0", "r0-h1"):
        theirs = other_pod(name, name, pod_spec(4))
        sim.apply(theirs | {"metadata": theirs["metadata"] | {"labels": labels}})
    sim.apply(ray_cluster(sized()), job(1, 0))
    sim.wait_for(timeout=60)
    assert (len(sim.run(30).cluster().pods()), sim.cluster().gated()) == (2, [])
