"""The placement that a RayCluster or RayJob carries in its annotation, and the filling in of its scale."""

import pytest

from tests.command_line import carrying, ray_job
from tests.simulation.manifests import component, nodes, placement, ray_cluster, workers

ANNOTATION = "rlplacement.io/placement"
TRAIN = component("train", workers=4, gpu=1)
SCALED = {"component": "rollout"}


def rollout(replicas):
    return component("rollout", replicas=replicas, gpu=1)


def cluster():
    return ray_cluster(workers(replicas=2, steer="job"), name="job")


def annotate(sim, *components, kind="rayclusters", **spec):
    sim.patch(kind, "job", carrying({"metadata": {}}, *components, **spec))
    sim.run(1)


def spec_of(sim):
    return sim.get("rlplacements", "job")["spec"]


def scale_to(sim, replicas):
    sim.patch("rlplacements", "job", {"spec": {"scale": {"replicas": replicas}}})
    sim.run(1)


def reasons(sim, kind="RayCluster"):
    """The Events about the annotation, without those of steering."""
    return [reason for reason, _ in sim.events(kind, "job") if reason.startswith(("Placement", "Invalid"))]


def start_cluster_of(sim, job, name):
    """Does what KubeRay does for a RayJob, which includes copying its annotations."""
    metadata = job["metadata"]
    owner = {"kind": "RayJob", "name": metadata["name"], "uid": metadata["uid"], "controller": True}
    made = ray_cluster(workers(replicas=2), name=name)
    made["metadata"] |= {"annotations": metadata["annotations"], "ownerReferences": [owner]}
    status = {"rayClusterName": name, "jobDeploymentStatus": "Running"}
    sim.apply(made).patch("rayjobs", metadata["name"], {"status": status}, subresource="status")


@pytest.fixture
def running(simulate):
    sim = simulate(nodes(2)).apply(carrying(cluster(), TRAIN))
    sim.run_until(lambda: sim.get("rlplacements", "job"))
    sim.wait_for()
    return sim


def test_a_ray_job_with_a_generated_name_gets_one_placement_and_leaves_nothing_behind(simulate):
    sim = simulate(nodes(2))
    job = sim.api.create(
        "rayjobs", "default", carrying(ray_job() | {"metadata": {"generateName": "a-"}}, TRAIN)
    )
    name = job["metadata"]["name"]
    start_cluster_of(sim, job, "made-by-kuberay")
    sim.run(5).wait_for(name)

    (made,) = sim.items("rlplacements")
    assert made["spec"]["clusterRef"] == {"kind": "RayJob", "name": name}
    assert made["status"]["cluster"] == "made-by-kuberay"
    sim.delete("rayjobs", name)
    sim.run(60)
    assert sim.items("rlplacements") == sim.items("rlplans") == []


def test_an_edit_is_followed_and_removing_the_annotation_releases_the_groups(running):
    annotate(running, TRAIN, rollout(2), maxWorkersPerHost=4)
    assert running.wait_for().startswith("6 workers")
    annotate(running, TRAIN)
    assert running.wait_for().startswith("4 workers")
    assert "maxWorkersPerHost" not in spec_of(running)

    running.patch("rayclusters", "job", {"metadata": {"annotations": None}})
    running.run(60)
    assert running.items("rlplacements") == []
    assert not running.cluster("job").ray.live_groups()


def test_nothing_is_written_for_the_servers_defaults_a_new_comment_or_a_new_leader(running):
    running.patch("rlplacements", "job", {"spec": {"strategy": "Disaggregate", "layout": "PerReplica"}})
    running.wait_for()
    before = running.get("rlplacements", "job")
    annotate(running, text="# Four ranks.\ncomponents: [{name: train, workers: 4.0, resources: {gpu: '1'}}]")
    running.controller.stop()
    running.start_controller()
    assert running.run(60).get("rlplacements", "job") == before


def test_an_edit_of_the_placement_itself_is_undone_with_an_event_and_so_is_its_deletion(running):
    running.patch("rlplacements", "job", {"spec": {"layout": "Single"}})
    assert "layout" not in spec_of(running.run(1))
    assert ("SpecReplaced", f"the spec was set from the annotation {ANNOTATION} of RayCluster job") in (
        running.events("RLPlacement", "job")
    )
    uid = running.get("rlplacements", "job")["metadata"]["uid"]
    running.delete("rlplacements", "job")
    running.run(60).wait_for()
    assert running.get("rlplacements", "job")["metadata"]["uid"] != uid


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "is empty"),
        ("components: [", "not valid YAML"),
        ("components: [{name: train, worker: 2}]", "spec.components[0].worker: unknown field"),
        ("{components: [{name: a}], topology: {required: row}}", "spec.topology.required: there is no level"),
    ],
)
def test_a_bad_annotation_that_the_webhook_missed_leaves_the_job_alone(running, text, named):
    before, groups = running.get("rlplacements", "job"), running.cluster("job").groups()
    annotate(running, text=text)
    running.patch("rayclusters", "job", {"spec": {"enableInTreeAutoscaling": True}})
    running.run(200)

    assert (running.get("rlplacements", "job"), running.cluster("job").groups()) == (before, groups)
    (message,) = (
        text for reason, text in running.events("RayCluster", "job") if reason == "InvalidPlacement"
    )
    assert named in message


@pytest.mark.parametrize("owned", [False, True], ids=["no owner", "the user set the owner"])
def test_a_placement_that_the_user_wrote_is_never_overwritten_or_deleted(simulate, owned):
    sim = simulate(nodes(2)).apply(cluster())
    theirs = placement(TRAIN, clusterRef={"name": "job"})
    uid = sim.get("rayclusters", "job")["metadata"]["uid"]
    theirs["metadata"]["ownerReferences"] = [{"uid": uid, "controller": True}] if owned else []
    sim.apply(theirs).wait_for()
    before = sim.get("rlplacements", "job")

    annotate(sim, rollout(2))
    assert reasons(sim.run(200)) == ["PlacementNameTaken"]
    sim.patch("rayclusters", "job", {"metadata": {"annotations": None}})
    assert sim.run(60).get("rlplacements", "job") == before

    annotate(sim, rollout(2))
    sim.delete("rlplacements", "job")
    assert sim.run(60).wait_for().startswith("2 workers")


def test_of_a_ray_job_and_a_ray_cluster_with_one_name_the_first_keeps_the_placement(running):
    running.apply(carrying(ray_job(), rollout(2))).run(60)
    assert spec_of(running)["components"] == [TRAIN]
    assert reasons(running, "RayJob") == ["PlacementNameTaken"]


def test_a_cluster_that_is_replaced_gets_a_placement_of_its_own_with_no_warning(running):
    running.delete("rayclusters", "job")
    running.apply(carrying(cluster(), rollout(2)))
    assert running.run(120).wait_for().startswith("2 workers")
    assert set(reasons(running)) == {"PlacementCreated"}


def test_a_refused_write_is_reported_once_and_tried_again(simulate):
    sim = simulate(nodes(2)).run(30)
    sim.api.refused_kinds["rlplacements"] = 403
    assert reasons(sim.apply(carrying(cluster(), TRAIN)).run(200)) == ["PlacementRefused"]
    sim.api.refused_kinds.clear()
    sim.run(61).wait_for()


def test_a_cache_that_lags_deletes_nothing(running):
    text = running.get("rayclusters", "job")["metadata"]["annotations"][ANNOTATION]
    before = running.get("rlplacements", "job")
    running.patch("rayclusters", "job", {"metadata": {"annotations": None}})
    watchers, running.api.watchers = running.api.watchers, []
    running.patch("rayclusters", "job", {"metadata": {"annotations": {ANNOTATION: text}}})
    running.api.watchers = watchers
    assert running.run(60).get("rlplacements", "job") == before


def test_it_gives_no_say_over_the_pods_of_another_cluster(simulate):
    theirs = ray_cluster(workers(replicas=1, steer="job"), name="theirs")
    sim = simulate(nodes(2)).apply(theirs, carrying(ray_cluster(workers(), name="job"), TRAIN))
    sim.run(30).wait_for()
    assert len(sim.run(60).cluster("theirs").gated()) == 1


def test_turned_off_it_makes_no_placement(simulate):
    sim = simulate(nodes(2), annotated_placements=False).apply(carrying(cluster(), TRAIN))
    assert sim.run(60).items("rlplacements") == []


@pytest.fixture(params=["annotation", "RLPlacement"])
def scaled(request, simulate):
    """A placement whose rollout is scaled, and a function that edits it as `kubectl apply` would."""
    sim = simulate(nodes(2)).apply(cluster()).run(30)

    def edit(*components, scale=SCALED):
        if request.param == "annotation":
            annotate(sim, *components, scale=scale)
        elif sim.get("rlplacements", "job"):
            sim.patch("rlplacements", "job", {"spec": {"components": list(components), "scale": scale}})
        else:
            sim.apply(placement(*components, scale=scale, clusterRef={"name": "job"}))
        return spec_of(sim.run(1)).get("scale")

    assert edit(TRAIN, rollout(2)) == SCALED | {"replicas": 2}
    return sim, edit


def test_the_scale_follows_replicas_until_someone_scales_it(scaled):
    sim, edit = scaled
    assert edit(TRAIN, rollout(3))["replicas"] == 3
    scale_to(sim, 0)
    assert edit(TRAIN, rollout(4))["replicas"] == 0
    # The value that was once filled in is now the user's.
    scale_to(sim, 3)
    assert edit(TRAIN, rollout(1))["replicas"] == 3
    assert spec_of(sim)["components"] == [TRAIN, rollout(1)]


def test_removing_the_scaled_count_hands_it_back(scaled):
    sim, edit = scaled
    scale_to(sim, 4)
    scale_to(sim, None)
    assert spec_of(sim)["scale"]["replicas"] == 2
    assert edit(TRAIN, rollout(3))["replicas"] == 3


def test_the_scale_follows_to_another_component_and_goes_without_a_trace(scaled):
    sim, edit = scaled
    assert edit(TRAIN, rollout(2), scale={"component": "train"}) == {"component": "train", "replicas": 1}
    assert edit(TRAIN, rollout(2), scale=None) is None
    assert not sim.get("rlplacements", "job")["metadata"].get("annotations")


def test_a_count_that_the_user_wrote_in_a_placement_stays(simulate):
    sim = simulate(nodes(2)).apply(placement(rollout(2), scale=SCALED | {"replicas": 2})).run(30)
    sim.patch("rlplacements", "job", {"spec": {"components": [rollout(3)]}})
    assert spec_of(sim.run(1))["scale"]["replicas"] == 2


def test_a_count_in_the_annotation_holds_until_someone_scales_and_only_for_its_component(running):
    for replicas in (3, 4):
        annotate(running, TRAIN, rollout(2), scale=SCALED | {"replicas": replicas})
        assert spec_of(running)["scale"]["replicas"] == replicas
    scale_to(running, 2)
    annotate(running, TRAIN, rollout(2), scale=SCALED | {"replicas": 3})
    assert spec_of(running)["scale"]["replicas"] == 2
    annotate(running, TRAIN, rollout(2), scale={"component": "train"})
    assert spec_of(running)["scale"] == {"component": "train", "replicas": 1}


def test_scaling_just_before_an_edit_is_written_is_not_lost(scaled):
    sim, edit = scaled
    serve = sim.api.serve

    def scale_first(method, path, body=None, *rest):
        if method == "PATCH" and path.endswith("/rlplacements/job") and "spec" in body:
            sim.api.serve = serve
            sim.patch("rlplacements", "job", {"spec": {"scale": {"replicas": 4}}})
        return serve(method, path, body, *rest)

    sim.api.serve = scale_first
    assert edit(TRAIN, rollout(3))["replicas"] == 4
    assert spec_of(sim)["components"] == [TRAIN, rollout(3)]
