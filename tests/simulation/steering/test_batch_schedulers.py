"""Pods of KAI and Volcano are not steered, and `rlplacement plan` says the same."""

import pytest

from rlplacement.api import names
from tests import command_line
from tests.simulation.api_server import merged
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, system_node, workers

JOB = placement(component("train", workers=8, gpu=1, topology={"required": "rack"}))
GROUPS = {
    "steer": workers(replicas=2, steer="job"),
    "replica-within": workers(hosts=2, within="rack"),
    "sized-by": sized(),
}
KAI_QUEUE = {"metadata": {"labels": {"kai.scheduler/queue": "rl"}}}
# By what the refusal names: a change of the pod template, and one of the RayCluster.
MARKS = {
    "KAI (schedulerName kai-scheduler)": ({"spec": {"schedulerName": "kai-scheduler"}}, {}),
    "Volcano (schedulerName volcano)": ({"spec": {"schedulerName": "volcano"}}, {}),
    "KAI (label kai.scheduler/queue)": ({}, KAI_QUEUE),
    "Volcano (label volcano.sh/queue-name)": ({}, {"metadata": {"labels": {"volcano.sh/queue-name": "rl"}}}),
    "Volcano (annotation scheduling.volcano.sh/queue-name)": (
        {
            "metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "rl"}},
            "spec": {"schedulerName": "renamed"},
        },
        {},
    ),
}


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("asks", GROUPS)
def test_the_controller_and_plan_refuse_in_the_same_words(simulate, tmp_path, asks, mark):
    of_template, of_cluster = MARKS[mark]
    manifest = merged(ray_cluster(merged(GROUPS[asks], {"template": of_template})), of_cluster)
    files = [
        *("-f", command_line.write(tmp_path / "job.yaml", JOB, manifest)),
        *(
            "--nodes",
            command_line.write(tmp_path / "n.json", command_line.kube_list(system_node(), *nodes(2))),
        ),
    ]
    refusal = command_line.run_json("plan", *files, code=1)["reason"]
    assert f"cannot be steered, as they go to {mark}; remove {names.STEER}" in refusal

    sim = simulate(nodes(2)).apply(manifest, JOB).run(60)
    if asks == "sized-by":
        assert sim.cluster().pods() == []
        assert [sim.condition(kind="Sized")[key] for key in ("reason", "message")] == ["CannotSize", refusal]
    else:
        assert len(sim.cluster().gated()) == 2
        assert sim.cluster().why_gated() == ("CannotSteer", refusal)


@pytest.mark.parametrize("asks", GROUPS)
def test_kuberays_flag_is_seen_on_the_pods(simulate, asks):
    sim = simulate(nodes(2))
    sim.kuberay.batch_scheduler = "volcano"
    cluster = sim.apply(ray_cluster(GROUPS[asks]), JOB).run(120).cluster()
    reason, message = cluster.why_gated()
    assert (reason, len(cluster.gated()), cluster.deleted_slots()) == ("CannotSteer", 2, [])
    assert "go to Volcano (schedulerName volcano)" in message


def test_kais_pods_that_ask_for_no_steering_get_their_placement(simulate):
    sim = simulate(nodes(2))
    sim.kuberay.batch_scheduler = "kai-scheduler"
    sim.apply(merged(ray_cluster(workers(replicas=2)), KAI_QUEUE), JOB).wait_for()
    assert sim.cluster().machines_of("train") == {"r0-h0", "r0-h1"}


@pytest.mark.parametrize("asks", GROUPS)
def test_pods_that_run_already_are_left_alone(simulate, asks):
    sim = simulate(nodes(4))
    sim.apply(ray_cluster(GROUPS[asks]), JOB).wait_for()
    cluster = sim.run(30).cluster()
    before = cluster.pods(), cluster.groups(), sim.condition()
    sim.patch("rayclusters", "ray", KAI_QUEUE)
    sim.controller.kill()
    sim.start_controller()
    sim.run(400)
    assert (cluster.pods(), cluster.groups(), sim.condition()) == before

    # Sizing adds no pod that would only stay gated.
    sim.apply(placement(component("train", workers=12, gpu=1))).run(60)
    assert (cluster.pods(), cluster.groups()) == before[:2]
