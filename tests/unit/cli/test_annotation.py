"""`plan`, `export` and `doctor` on a RayJob or RayCluster that carries its placement."""

import pytest
import yaml

from tests.clusters import component
from tests.command_line import (
    carrying,
    kube_list,
    placement,
    ray_cluster,
    ray_job,
    run,
    run_json,
    worker_group,
    write,
)
from tests.unit.cli.test_doctor import OURS, deployment, finding, healthy  # noqa: F401
from tests.unit.webhook.specs import BAD_ANNOTATIONS

ANNOTATION = "rlplacement.io/placement"
TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
GROUP = worker_group(replicas=2)
GENERATED = ray_job(GROUP) | {"metadata": {"generateName": "grpo-"}}


@pytest.fixture
def files(tmp_path):
    return lambda *documents: ("-f", write(tmp_path / "job.yaml", *documents), "--nodes", "2x2x4")


@pytest.mark.parametrize(
    "owner", [ray_cluster(GROUP), ray_job(GROUP), GENERATED], ids=["cluster", "job", "generated"]
)
def test_the_plan_is_that_of_two_objects(files, owner):
    apart = run_json("plan", *files(placement(TRAIN), ray_cluster(GROUP)))
    assert run_json("plan", *files(carrying(owner, TRAIN))) == apart
    assert "planning on the 2 pods of" in run("plan", *files(carrying(owner, TRAIN))).stderr


@pytest.mark.parametrize(("text", "named"), BAD_ANNOTATIONS.values(), ids=BAD_ANNOTATIONS)
def test_a_bad_annotation_is_refused_with_its_place(files, text, named):
    error = run("plan", *files(kube_list(carrying(GENERATED, text=text))), code=2).stderr
    assert f"job.yaml: items[0].metadata.annotations[{ANNOTATION}]: {named}" in error


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"annotations": {ANNOTATION: {"components": [TRAIN]}}}, "expected text, not a mapping (put | after"),
        ({"annotations": {"rlplacement.io/placements": "x"}}, f"did you mean {ANNOTATION!r}?"),
        (
            {"annotations": {"rlplacement.io/steer": "x"}},
            f"only RayJob; add one, or the annotation {ANNOTATION}",
        ),
        ({"annotations": [ANNOTATION]}, "metadata.annotations: expected a mapping, not a list"),
        ({"name": "GRPO"}, "metadata.name: the text 'GRPO' is not a Kubernetes name"),
        ({"name": None}, "metadata.name: is required"),
        (
            {"name": None, "generateName": "Loë-"},
            "metadata.generateName: the text 'Loë-' is not a Kubernetes",
        ),
    ],
)
def test_mistakes_around_the_annotation(files, metadata, named):
    job = carrying(ray_job(GROUP), TRAIN)
    assert named in run("plan", *files(job | {"metadata": job["metadata"] | metadata}), code=2).stderr


def test_a_misspelt_kind_is_named(files):
    job = carrying(ray_job(GROUP), TRAIN) | {"kind": "Rayjob"}
    assert (
        "kind: 'Rayjob' is not a known kind; did you mean 'RayJob'?"
        in run("plan", *files(job), code=2).stderr
    )


@pytest.mark.parametrize(
    "mark",
    [
        {"ownerReferences": [{"kind": "RayJob", "controller": True}]},
        {"labels": {"ray.io/originated-from-crd": "RayJob"}},
    ],
)
def test_the_copy_on_a_ray_jobs_cluster_is_no_second_placement(files, mark):
    copy = carrying(ray_cluster(GROUP), TRAIN)
    copy["metadata"] |= mark
    assert run_json("plan", *files(carrying(ray_job(GROUP), TRAIN), copy))["fits"]


def test_one_of_several_is_chosen_by_name_and_an_rlplacement_of_that_name_wins(files):
    jobs = carrying(ray_job(GROUP), TRAIN), carrying(ray_job(GROUP, name="bad"), text="[")
    assert "holds 2 placements (job, bad)" in run("plan", *files(*jobs), code=2).stderr
    assert len(run_json("plan", "job", *files(*jobs))["ranks"]) == 8
    both = files(jobs[0], placement(component("a", gpu=1), clusterRef={"kind": "RayJob", "name": "job"}))
    assert len(run_json("plan", *both)["ranks"]) == 1
    assert "is not used, as the files hold the RLPlacement 'job' too" in run("plan", *both).stderr


def test_manual_output_goes_back_into_the_annotation(files):
    text = run("plan", *files(carrying(GENERATED, TRAIN)), "-o", "manual").stdout
    assert yaml.safe_load(text)["strategy"] == "Manual"
    assert len(run_json("plan", *files(carrying(GENERATED, text=text)))["ranks"]) == 8


def test_export_keeps_the_annotation_as_it_was_written_and_fixes_the_sizes(files):
    group = worker_group(replicas=0, maxReplicas=8)
    group["template"]["metadata"] = {"annotations": {"rlplacement.io/sized-by": "*"}}
    job = carrying(ray_job(group) | {"metadata": {"generateName": "grpo-"}}, TRAIN)
    result = run("export", *files(job), "--for", "kueue")

    (exported,) = yaml.safe_load_all(result.stdout)
    assert exported["metadata"] == job["metadata"]
    assert f"{ANNOTATION}: |\n      components:\n" in result.stdout
    assert [each["replicas"] for each in exported["spec"]["rayClusterSpec"]["workerGroupSpecs"]] == [2]
    assert ("sized-by" in result.stdout, "sized-by is removed" in result.stderr) == (False, True)


@pytest.mark.parametrize(
    ("spec", "owner_uid", "result", "detail"),
    [
        ({}, "1", "ok", "1 placement made from"),
        ({}, "2", "warning", "RayJob job (another RLPlacement has its name)"),
        ({}, None, "warning", "RayJob job (it has no RLPlacement yet)"),
        (
            {"topology": {"required": "row"}},
            "1",
            "warning",
            "spec.topology.required: there is no level 'row'",
        ),
    ],
)
def test_doctor_says_whether_an_annotation_is_in_force(healthy, spec, owner_uid, result, detail):  # noqa: F811
    job, made = carrying(ray_job(), TRAIN, **spec), placement(TRAIN)
    job["metadata"]["uid"] = "1"
    made["metadata"]["labels"] = {"rlplacement.io/from-annotation": "true"}
    made["metadata"]["ownerReferences"] = [{"uid": owner_uid, "controller": True}]
    healthy |= {"get rayjobs": [job], "get rlplacements": [made] if owner_uid else []}
    found = finding("annotations")
    assert (found["result"], detail in found["detail"]) == (result, True)

    healthy[OURS] = [
        deployment("webhook"),
        deployment("controller", env=[{"name": "RLPLACEMENT_ANNOTATED_PLACEMENTS", "value": "false"}]),
    ]
    assert "annotatedPlacements.enabled" in finding("annotations")["remedy"]
