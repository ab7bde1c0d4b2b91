"""What docs/tasks/gitops.md gives to Argo CD and Flux, on objects that the real controller wrote."""

import contextlib
import json
import re
from typing import get_args

import jsonpatch
import pytest
import yaml

from e2e.cluster.programs import GoProgram, call
from rlplacement.api.status import Reason
from tests.command_line import ray_job
from tests.paths import ROOT
from tests.simulation.api_server import copy
from tests.simulation.elastic.jobs import job
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, workers

# These are the Lua and the jq that Argo CD 3.6 embeds.
LUA = GoProgram("github.com/yuin/gopher-lua", "v1.1.2", "cmd/glua")
JQ = GoProgram("github.com/itchyny/gojq", "v0.12.19", "cmd/gojq")
TRAIN = component("train", workers=8, gpu=1)


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{as_lua(key)}] = {as_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(as_lua, value)) + "}"
    return "nil" if value is None else json.dumps(value, ensure_ascii=False)


def health_of(body):
    """Runs the check without the libraries that Argo CD leaves out, and returns its status and message."""
    patch = yaml.safe_load((ROOT / "examples/gitops/argocd-health.yaml").read_text())
    script = patch["data"][
        f"resource.customizations.health.{body['apiVersion'].split('/')[0]}_{body['kind']}"
    ]
    program = f"""
        getmetatable("").__index = nil
        string, math, io, os, debug, coroutine, channel = nil
        obj = {as_lua(body)}
        local health = (function() {script} end)()
        print(health.status)
        print(health.message)
    """
    return tuple(call(LUA.binary(), "-e", program).splitlines())


def health(sim):
    status, message = health_of(sim.get("rlplacements", "job"))
    return status, message.partition(":")[0]


def test_a_finished_job_a_refused_edit_and_a_broken_job_differ(simulate):
    def edit(*components):
        return sim.apply(placement(*components, clusterRef={"kind": "RayJob", "name": "job"}))

    def set_job_state(state):
        status = {"rayClusterName": "ray", "jobDeploymentStatus": state}
        sim.patch("rayjobs", "job", {"status": status}, subresource="status")

    sim = simulate(nodes(2)).apply(ray_job(), ray_cluster(workers(replicas=2)))
    assert health(edit(TRAIN)) == ("Progressing", "Waiting")
    sim.wait_for("job", "WaitingForCluster")
    assert health(sim) == ("Progressing", "Waiting")
    set_job_state("Running")
    sim.wait_for()
    assert health(sim) == ("Healthy", "Ready")

    # The status still says Ready, but of the spec before this one.
    assert health(edit(TRAIN, component("rollout", gpu=4))) == ("Progressing", "Waiting")
    refusal = sim.wait_for("job", "DoesNotFit")
    assert health_of(sim.get("rlplacements", "job")) == ("Suspended", f"Edit refused: {refusal}")
    edit(TRAIN | {"topology": {"required": "row"}}).wait_for("job", "InvalidSpec")
    assert health(sim) == ("Suspended", "Edit refused")

    sim.fail_node("r0-h0")
    sim.wait_for("job", "Repairing")
    assert health(sim) == ("Degraded", "Broken")
    # A repair that does not fit has the same reason as an edit that does not.
    edit(TRAIN).run(600).wait_for("job", "DoesNotFit")
    assert health(sim) == ("Degraded", "Broken")

    set_job_state("Complete")
    sim.wait_for("job", "Released")
    assert health(sim) == ("Healthy", "Finished")


def with_conditions(**conditions):
    listed = [
        {"type": kind, "status": status, "reason": reason} for kind, (status, reason) in conditions.items()
    ]
    status = {"observedGeneration": 1, "conditions": listed}
    return placement() | {"metadata": {"generation": 1}, "status": status}


def test_every_reason_has_a_verdict_while_there_is_no_plan():
    verdicts = {
        reason: health_of(with_conditions(Ready=(str(reason == "Reserved"), reason)))[0]
        for reason in get_args(Reason)
    }
    assert {reason: verdict for reason, verdict in verdicts.items() if verdict != "Progressing"} == {
        "Reserved": "Healthy",
        "Released": "Healthy",
        "RayUnreachable": "Unknown",
        "InvalidSpec": "Degraded",
        "UnsupportedRay": "Degraded",
        "UnreadablePlan": "Degraded",
    }


def test_a_job_that_has_its_minimum_is_healthy_and_says_what_it_lacks(simulate):
    def shown():
        return health_of(sim.get("rlplacements", "job"))

    def run_until_degraded(reason):
        sim.run_until(lambda: sim.is_ready() and sim.condition(kind="Degraded")["reason"] == reason)
        assert shown() == ("Healthy", f"Ready, but incomplete: {sim.condition(kind='Degraded')['message']}")

    sim = simulate(nodes(2, 2)).apply(ray_cluster(sized()), job(1, repair={"spareHostsPer": {"rack": 1}}))
    run_until_degraded("SparesMissing")
    sim.apply(job(3, 1))
    run_until_degraded("ReplicasMissing")
    sim.fail_node(min(sim.cluster().machines_of("rollout")))
    run_until_degraded("GroupsBroken")

    trainer = min(sim.cluster().machines_of("train"))
    sim.patch("nodes", trainer, {"spec": {"unschedulable": True}})
    sim.run_until(lambda: sim.is_ready() and trainer in sim.condition(kind="AtRisk")["message"])
    assert shown() == ("Healthy", f"Ready, but at risk: {sim.condition(kind='AtRisk')['message']}")


def documented(key):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/tasks/gitops.md").read_text(), re.S)
    ((rule,),) = (block[key] for block in map(yaml.safe_load, blocks) if key in block)
    return rule


def as_argo_cd_compares(body):
    deletions = " | ".join(f"del({each})" for each in documented("ignoreDifferences")["jqPathExpressions"])
    return json.loads(call(JQ.binary(), deletions, input=json.dumps(body)))


def as_flux_compares(body):
    for path in documented("ignore")["paths"]:
        with contextlib.suppress(jsonpatch.JsonPatchConflict):
            body = jsonpatch.apply_patch(body, [{"op": "remove", "path": path}])
    return body


@pytest.mark.parametrize("autoscaling", [False, True])
@pytest.mark.parametrize("compared", [as_argo_cd_compares, as_flux_compares])
def test_the_ignored_fields_are_all_that_sizing_writes(simulate, compared, autoscaling):
    in_git = ray_cluster(sized(), workers("fixed", replicas=0))
    in_git["spec"]["enableInTreeAutoscaling"] = autoscaling
    in_git["metadata"]["annotations"] = {"team": "rl"}
    sim = simulate(nodes(2, 2)).apply(in_git, job(2))
    sim.wait_for()
    sim.scale(1)
    sim.run_until(lambda: len(sim.cluster().pods()) == 3)

    stored = copy(sim.get("rayclusters", "ray"))
    live = in_git | {"spec": stored["spec"]}
    live["metadata"] = {key: stored["metadata"].get(key) for key in in_git["metadata"]}
    assert "workersToDelete" in live["spec"]["workerGroupSpecs"][0]["scaleStrategy"]
    assert compared(live) == compared(in_git)
    live["spec"]["workerGroupSpecs"][1]["replicas"] = 1
    assert compared(live) != compared(in_git)
