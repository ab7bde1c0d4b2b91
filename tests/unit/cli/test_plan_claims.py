"""`plan` counts claimed devices. Rack r0 is the tighter fit, so a plan in r1 shows that r0 was ruled out."""

import pytest

from rlplacement.topology.device_selectors import properties_of, selected_properties
from rlplacement.topology.devices import MAX_KINDS
from tests import devices
from tests.clusters import component
from tests.command_line import (
    kube_list,
    kube_node,
    kube_pod,
    placement,
    ray_cluster,
    run,
    run_json,
    worker_group,
    write,
)
from tests.devices import DOMAIN_DRIVER, GPU_CLASS, NIC_CLASS, cel, with_claims

RACKS = {"a": "r0", "b": "r0", "c": "r1", "d": "r1", "e": "r1"}
JOB = placement(component("train", workers=8, gpu=1, topology={"required": "rack"}))


def nodes(gpus=4, **labels_by_node):
    return [kube_node(name, rack, gpus=gpus, labels=labels_by_node.get(name)) for name, rack in RACKS.items()]


def everywhere(build, *arguments, but=(), **fields):
    return [build(name, *arguments, **fields) for name in RACKS if name not in but]


def claiming(*templates, **fields):
    return ray_cluster(with_claims(worker_group(**{"replicas": 2, **fields}), *templates))


def racks_of(plan):
    return {RACKS[rank["host"].partition("/")[0]] for rank in plan["ranks"]}


@pytest.fixture(params=["nodes.json", "nodes.yaml", "live"])
def command(request, tmp_path, answers):
    """The same objects must give the same answer from either kind of file and from a live cluster."""

    def command(manifests, state):
        words = ["plan", "-f", write(tmp_path / "job.yaml", *manifests)]
        if request.param != "live":
            return [*words, "--nodes", write(tmp_path / request.param, kube_list(*devices.classes(), *state))]
        answers["get nodes"] = [each for each in state if each["kind"] == "Node"]
        answers["get pods"] = [each for each in state if each["kind"] == "Pod"]
        answers["get deviceclasses"] = [
            *devices.classes(),
            *(e for e in state if e["kind"] not in ("Node", "Pod")),
        ]
        return words

    return command


def test_with_a_channel_on_every_node_the_tighter_rack_is_taken_and_nothing_is_left_unjudged(command):
    words = command(
        [JOB, claiming("channel"), devices.channel_template()], nodes() + everywhere(devices.channel_on)
    )
    assert racks_of(run_json(*words)) == {"r0"}
    assert "not judged" not in run(*words).stderr


@pytest.mark.parametrize(
    "state",
    [
        nodes() + everywhere(devices.channel_on, but="a"),
        [*nodes(), *everywhere(devices.channel_on), devices.allocated_claim("a", DOMAIN_DRIVER, "channel-0")],
        nodes(a={devices.DOMAIN_LABEL: "theirs"}) + everywhere(devices.channel_on),
    ],
    ids=["no channel", "channel taken", "other domain"],
)
def test_a_node_that_cannot_give_its_channel_is_left_out(command, state):
    assert racks_of(run_json(*command([JOB, claiming("channel")], [*state, devices.channel_template()]))) == {
        "r1"
    }


@pytest.mark.parametrize(
    "state",
    [
        [*nodes(), devices.allocated_claim("a", DOMAIN_DRIVER, "daemon-0")],
        [*nodes(), devices.allocated_claim("a", DOMAIN_DRIVER, "channel-0", adminAccess=True)],
        nodes(a={devices.DOMAIN_LABEL: "ours"}),
        [
            *nodes(),
            kube_pod("old", "a")
            | {
                "metadata": {
                    "uid": "old",
                    "namespace": "default",
                    "labels": {"ray.io/cluster": "ray", "ray.io/node-type": "worker"},
                }
            },
            devices.allocated_claim("a", DOMAIN_DRIVER, "channel-0", owner="old"),
        ],
    ],
    ids=["another device", "admin access", "own domain", "own running pod"],
)
def test_what_does_not_take_the_channel_leaves_the_node_in(command, state):
    state = [*state, *everywhere(devices.channel_on), devices.channel_template()]
    assert racks_of(run_json(*command([JOB, claiming("channel")], state))) == {"r0"}


def test_small_pods_cannot_share_a_node_that_has_one_channel(command):
    state = [*nodes(), *everywhere(devices.channel_on), devices.channel_template()]
    run(*command([JOB, ray_cluster(worker_group(replicas=4, gpus=2))], state))
    assert not run_json(*command([JOB, claiming("channel", replicas=4, gpus=2)], state), code=1)["fits"]


def test_a_compute_domain_that_is_not_applied_yet_stands_for_its_template(command):
    spec = {"channel": {"resourceClaimTemplate": {"name": "channel"}}}
    domain = {"kind": "ComputeDomain", "metadata": {"name": "job"}, "spec": spec}
    state = nodes(b={devices.DOMAIN_LABEL: "theirs"}) + everywhere(devices.channel_on)
    assert racks_of(run_json(*command([JOB, claiming("channel"), domain], state))) == {"r1"}


def test_a_refusal_names_the_devices_that_are_short(command):
    state = nodes(e={devices.DOMAIN_LABEL: "theirs"}) + everywhere(devices.channel_on, but="ac")
    refusal = run_json(*command([JOB, claiming("channel"), devices.channel_template()], state), code=1)
    assert f"2 too small in {devices.CHANNEL_CLASS} devices" in refusal["reason"]
    assert "1 in another compute domain" in refusal["reason"]


@pytest.mark.parametrize(
    "on_a",
    [
        [devices.devices_on("a", NIC_CLASS, 7)],
        [devices.devices_on("a", NIC_CLASS, 8), devices.allocated_claim("a", NIC_CLASS, "device-3")],
        [devices.devices_on("a", NIC_CLASS, 7, generation=2), devices.devices_on("a", NIC_CLASS, 8)],
        [devices.devices_on("a", NIC_CLASS, 8), devices.devices_on("a", NIC_CLASS, 7, generation=2)],
        [devices.devices_on("a", NIC_CLASS, 8, taints=[{"effect": "NoSchedule"}])],
    ],
    ids=["too few", "one taken", "old slice last", "old slice first", "tainted"],
)
def test_a_claim_for_several_devices_needs_all_of_them(command, on_a):
    state = [*nodes(), *everywhere(devices.devices_on, NIC_CLASS, 8, but="a"), *on_a]
    manifests = [JOB, claiming("nics"), devices.template("nics", NIC_CLASS, 8)]
    assert racks_of(run_json(*command(manifests, state))) == {"r1"}


def test_a_claim_counts_only_the_devices_that_its_own_selector_takes(command):
    state = nodes() + everywhere(
        devices.devices_on, NIC_CLASS, 2, but="a", attributes={"rdma": {"bool": True}}
    )
    state.append(devices.devices_on("a", NIC_CLASS, 2, attributes={"rdma": {"bool": False}}))
    nics = devices.template("nics", NIC_CLASS, 2, selectors=cel(f"device.attributes['{NIC_CLASS}'].rdma"))
    assert racks_of(run_json(*command([JOB, claiming("nics"), nics], state))) == {"r1"}


def claimed_gpus(**class_fields):
    without_plugin = nodes()
    for node in without_plugin:
        del node["status"]["allocatable"]["nvidia.com/gpu"]
    taken = devices.allocated_claim("a", GPU_CLASS, "device-0")
    slices = everywhere(devices.devices_on, GPU_CLASS, 4)
    return [*without_plugin, *slices, taken, devices.device_class(GPU_CLASS, **class_fields)]


@pytest.mark.parametrize("told", [{}, {"rayStartParams": {"num-gpus": "4"}}, {"resources": {"GPU": "4"}}])
def test_gpus_that_come_only_by_claim_are_planned_on(command, told):
    manifests = [JOB, claiming("gpus", gpus=0, **told), devices.template("gpus", GPU_CLASS, 4)]
    assert racks_of(run_json(*command(manifests, claimed_gpus()))) == {"r1"}


def test_nothing_is_proved_about_gpus_that_an_unjudged_claim_may_bring(command):
    everything = devices.template("gpus", GPU_CLASS, allocationMode="All")
    refusal = run_json(*command([JOB, claiming("gpus", gpus=0), everything], claimed_gpus()), code=1)
    assert not refusal["proved"]
    assert refusal["reason"].startswith("gpu sets no num-gpus")
    told = claiming("gpus", gpus=0, rayStartParams={"num-gpus": "4"})
    assert not run_json(*command([JOB, told, everything], claimed_gpus()))["optimal"]


def test_claimed_gpus_that_ray_is_told_to_ignore_are_not_planned_on(command):
    cluster = claiming("gpus", gpus=0, rayStartParams={"num-gpus": "0"})
    run(*command([JOB, cluster, devices.template("gpus", GPU_CLASS, 4)], claimed_gpus()), code=1)


def test_whole_nodes_have_the_gpus_of_their_slices(command):
    assert racks_of(run_json(*command([JOB], claimed_gpus()))) == {"r1"}


def test_gpus_that_a_plugin_offers_too_count_once(command):
    large = placement(component("train", gpu=8))
    run(*command([large], nodes() + everywhere(devices.devices_on, GPU_CLASS, 4)), code=1)


def test_a_limit_is_met_by_a_class_with_that_extended_resource_name(command):
    manifests = [JOB, ray_cluster(worker_group(replicas=2))]
    run(*command(manifests, claimed_gpus()), code=1)
    assert racks_of(run_json(*command(manifests, claimed_gpus(extendedResourceName="nvidia.com/gpu")))) == {
        "r1"
    }


@pytest.mark.parametrize(
    ("objects", "why"),
    [
        ([], "ResourceClaimTemplate nics was not found"),
        ([devices.template("nics", "other")], "DeviceClass other was not found"),
        (
            [devices.template("nics", "other"), devices.device_class("other", "true || false")],
            "DeviceClass other has a CEL selector beyond == and &&",
        ),
        (
            [devices.template("nics", NIC_CLASS, selectors=cel("a > 1"))],
            "it has a CEL selector beyond == and &&",
        ),
        ([devices.template("nics", NIC_CLASS, allocationMode="All")], "it has allocationMode: All"),
        ([devices.template("nics", NIC_CLASS, 9, adminAccess=True)], "it has adminAccess"),
        ([devices.template("nics", NIC_CLASS, claim={"constraints": [{}]})], "it has constraints"),
        (
            [devices.template("nics", NIC_CLASS, claim={"requests": [{"firstAvailable": [{}]}]})],
            "it has firstAvailable",
        ),
        (
            [
                devices.template("nics", NIC_CLASS, 9),
                devices.devices_on("f", NIC_CLASS, 1, allowMultipleAllocations=True),
            ],
            f"devices of {NIC_CLASS} are shared between claims or nodes",
        ),
    ],
)
def test_a_claim_that_cannot_be_counted_refuses_nothing_and_is_named(command, objects, why):
    state = [*nodes(), *everywhere(devices.devices_on, NIC_CLASS, 2), *objects]
    notes = run(*command([JOB, claiming("nics")], state)).stderr
    assert f"not judged for the pods of gpu: the claim nics ({why})" in notes


def test_only_so_many_kinds_of_device_are_counted(command):
    names = [f"class-{number}" for number in range(MAX_KINDS + 1)]
    state = [*nodes(), *(devices.device_class(name) for name in names)]
    state += [each for name in names[:-1] for each in everywhere(devices.devices_on, name, 1)]
    manifests = [JOB, claiming(*names), *(devices.template(name, name) for name in names)]
    assert (
        f"{names[-1]} (the pods ask for over {MAX_KINDS} kinds of device)"
        in run(*command(manifests, state)).stderr
    )


def test_a_cluster_without_the_api_is_planned_as_before(tmp_path, answers):
    answers.update(
        {"get nodes": nodes(), "get pods": [], "get deviceclasses": "the server doesn't have a resource type"}
    )
    notes = run("plan", "-f", write(tmp_path / "job.yaml", JOB, claiming("channel"))).stderr
    assert "the claim channel (the server doesn't have a resource type)" in notes


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (
            {"apiVersion": "resource.k8s.io/v1beta1"},
            "items[5].apiVersion: only resource.k8s.io/v1 can be read",
        ),
        ({"kind": "ResourceSlices"}, "did you mean 'ResourceSlice'?"),
        ({"spec": {"driver": "x"}}, "items[5].spec.pool: is required"),
    ],
)
def test_a_slice_that_cannot_be_read_is_refused(tmp_path, change, error):
    state = write(tmp_path / "nodes.json", kube_list(*nodes(), devices.channel_on("a") | change))
    assert error in run("plan", "-f", write(tmp_path / "job.yaml", JOB), "--nodes", state, code=2).stderr


def test_an_allocated_claim_with_a_misspelt_kind_is_refused_and_not_skipped(tmp_path):
    claim = devices.allocated_claim("a", DOMAIN_DRIVER, "channel-0") | {"kind": "resourceclaim"}
    state = write(tmp_path / "nodes.json", kube_list(*nodes(), claim))
    result = run("plan", "-f", write(tmp_path / "job.yaml", JOB), "--nodes", state, code=2)
    assert "did you mean 'ResourceClaim'?" in result.stderr


@pytest.mark.parametrize("name", ["nodes.json", "nodes.yaml"])
def test_a_whole_attribute_with_a_decimal_point_matches_its_selector(tmp_path, name):
    slices = everywhere(devices.channel_on)
    for each in slices:
        each["spec"]["devices"][0]["attributes"]["id"] = {"int": 0.0}
    job = write(tmp_path / "job.yaml", JOB, claiming("channel"), devices.channel_template())
    state = write(tmp_path / name, kube_list(*devices.classes(), *nodes(), *slices))
    assert racks_of(run_json("plan", "-f", job, "--nodes", state)) == {"r0"}


@pytest.mark.parametrize(
    ("expression", "matches"),
    [
        ('device.driver == "d.io"', True),
        ("device.driver=='d.io'&&device.attributes['d.io'].id==0", True),
        ("device.driver == 'd.io' &&\n  device.attributes['d.io'].id == 1", False),
        ("device.attributes['d.io'].id == '0'", False),
        ("device.attributes['other.io'].id == 0", False),
        ("device.attributes['k8s.io'].root == 'pci0'", True),
        ("device.attributes['d.io'].rdma == false", False),
        ("device.driver == 'x' || device.driver == 'd.io'", None),
        ("device.driver != 'x'", None),
        ("device.attributes['d.io'].type == 'a&&b'", None),
        (" && ".join(f"device.attributes['d.io'].a{n} == 0" for n in range(17)), None),
    ],
)
def test_selectors(expression, matches):
    attributes = {"id": {"int": 0}, "rdma": {"bool": True}, "k8s.io/root": {"string": "pci0"}}
    selected = selected_properties(cel(expression))
    assert (selected and selected <= properties_of({"attributes": attributes}, "d.io")) == matches


@pytest.mark.parametrize(
    ("attributes", "rack"),
    [({}, "r0"), ({"productName": {"string": "NVIDIA A10"}}, "r1"), ({"type": {"string": "mig"}}, "r1")],
)
def test_a_replica_stays_on_claimed_gpus_of_one_kind(command, attributes, rack):
    whole = {"productName": {"string": "NVIDIA H200"}, "type": {"string": "gpu"}}
    slices = everywhere(devices.devices_on, GPU_CLASS, 4, but="a", attributes=whole)
    slices.append(devices.devices_on("a", GPU_CLASS, 4, attributes=whole | attributes))
    manifests = [JOB, claiming("gpus", gpus=0), devices.template("gpus", GPU_CLASS, 4)]
    assert racks_of(run_json(*command(manifests, nodes(gpus=0) + slices))) == {rack}
