"""The released operator runs a steered job with a token, and is then upgraded as the docs say."""

import json
import re
from typing import NamedTuple

import pytest
import yaml

from e2e import install, kube, kuberay, placements
from e2e.cluster import images, lifecycle
from e2e.cluster.layout import KUBECONFIG, ON_SYSTEM_NODE
from e2e.cluster.programs import CommandFailed, call
from e2e.steering.clusters import bound_slots
from e2e.upgrade.release import RELEASED_COMMIT, documented_command, released_source
from rlplacement.api import names
from tests.paths import ROOT

pytestmark = pytest.mark.long

TRAIN = placements.component("train", workers=2, topology={"required": "rack"})
TRAIN["resources"]["custom"] = {"train": 1}
ROLLOUT = placements.component("rollout")
ROLLOUT["resources"]["custom"] = {"rollout": 1}
WORKER_PODS = 4

RELEASED_CLIENT = "/tmp/released"
# Prints a digest of the Python files under a folder. The operator's image has Python and little else.
DIGEST_SOURCE = """
import hashlib, pathlib, sys
files = sorted(pathlib.Path(sys.argv[1]).rglob("*.py"))
print(len(files), hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest())
"""


class RayWithReleasedClient(placements.Ray):
    """Its drivers import the released client, although the pods also mount this checkout."""

    PREAMBLE = (
        f"import sys; sys.path.insert(0, '{RELEASED_CLIENT}')\n"
        + placements.Ray.PREAMBLE
        + "client = sys.modules[rlplacement.connect.__module__].__file__\n"
        + f"assert client.startswith('{RELEASED_CLIENT}/'), client\n"
    )

    def read(self, generation=0):
        """The generation that the client connects to, and the host of each worker."""
        return self.drive(f"""
            job = rlplacement.connect("job", min_generation={generation}, timeout=240)
            hosts = {{f"{{w.component}}/{{w.replica}}/{{w.rank}}": w.host for w in job.workers}}
            print(json.dumps([job.generation, hosts]))
        """)


class JobState(NamedTuple):
    revision: int
    ready_since: str
    groups: dict
    actors: dict
    slots: dict
    # How often each pod's containers have restarted, by the pod's UID.
    pods: dict


def job_state(ray):
    found = placements.wait_for("job", ray.namespace, timeout=480)
    return JobState(
        revision=found["status"]["plan"]["revision"],
        ready_since=kube.condition(found, "Ready")["lastTransitionTime"],
        groups=ray.groups(found),
        actors=ray.actors("job"),
        slots=bound_slots("ray", ray.namespace, WORKER_PODS),
        pods={
            pod["metadata"]["uid"]: sum(each["restartCount"] for each in pod["status"]["containerStatuses"])
            for pod in kuberay.pods("ray", ray.namespace)
        },
    )


def worker_hosts(groups):
    """The host of each worker as Ray's dashboard has it. Here a replica is a group, and a rank a bundle."""
    return {
        f"{key.replace('-', '/')}/{rank}": host
        for key, group in groups.items()
        for rank, host in enumerate(group["hosts"])
    }


def run_helm(command, checkout):
    assert not [word for word in command if word.startswith(("--force", "--take-ownership"))]
    call(*command, "--kubeconfig", KUBECONFIG, cwd=checkout)
    for part in install.PARTS:
        install.wait_for_rollout(part)


def assert_operator_runs(image, checkout):
    """Helm reuses the values of the last install, so an upgrade can succeed and leave the old image."""
    wanted = call("python3", "-c", DIGEST_SOURCE, checkout / "operator" / "rlplacement")
    for part in install.PARTS:
        for pod in install.operator_pods(part):
            assert [container["image"] for container in pod["spec"]["containers"]] == [image]
            assert pod["spec"]["nodeSelector"] == ON_SYSTEM_NODE
            command = ["exec", pod["metadata"]["name"], "--", "python", "-c", DIGEST_SOURCE]
            assert kube.kubectl(*command, "/app/rlplacement", namespace=install.NAMESPACE) == wanted


def remove_operator():
    """Leave nothing of an earlier install, whose field owners could hide a conflict or cause one."""
    install.helm("uninstall", install.RELEASE, "--ignore-not-found")
    kube.kubectl("delete", "--ignore-not-found", "-f", ROOT / "crds")
    kube.delete("namespace", install.NAMESPACE)


@pytest.fixture(scope="module")
def released_operator():
    """The release, freshly installed. Afterwards this checkout is installed as the other tests expect."""
    source = released_source()
    repository = f"{images.OPERATOR_REPOSITORY}-{RELEASED_COMMIT}"
    version = yaml.safe_load((source / "charts/rlplacement/Chart.yaml").read_text())["appVersion"]
    lifecycle.backend().load_operator_image(f"{repository}:{version}", source)
    command = documented_command(source / "docs/tasks/install.md", "helm install")
    command = [word.replace("$IMAGE", repository) for word in command]
    try:
        remove_operator()
        # Only the system node has the image.
        run_helm([*command, "--set-json", f"nodeSelector={json.dumps(ON_SYSTEM_NODE)}"], source)
        assert_operator_runs(f"{repository}:{version}", source)
        yield repository
    finally:
        install.install_operator()


@pytest.fixture(scope="module")
def ray(released_operator):
    """Train is on one KubeRay replica of two hosts, and rollout on one of two single pods."""
    steered = {names.STEER: "job"}
    pair = kuberay.worker_group("pair", hosts=2, annotations=steered) | {"resources": {"train": "1"}}
    single = kuberay.worker_group("single", replicas=2, annotations=steered) | {"resources": {"rollout": "1"}}
    # The long grace period leaves healing to the slots: a new plan would hide that they are lost.
    job = placements.placement("job", "ray", TRAIN, ROLLOUT, repair={"gracePeriodSeconds": 900})
    with kube.temporary_namespace("upgrade") as namespace:
        # The release reads tokens with no grant.
        kube.delete("rolebinding", kube.TOKEN_BINDING, namespace)
        kube.apply(job, kuberay.ray_cluster("ray", pair, single), namespace=namespace)
        kuberay.wait_for_pods("ray", namespace)
        kuberay.execute("ray", namespace, "mkdir", RELEASED_CLIENT)
        head = kuberay.head_pod("ray", namespace)["metadata"]["name"]
        package = released_source() / "operator" / "rlplacement"
        kube.kubectl("cp", package, f"{head}:{RELEASED_CLIENT}/rlplacement", namespace=namespace)
        found = RayWithReleasedClient("ray", namespace)
        found.start_actors("job")
        yield found


@pytest.fixture(scope="module", autouse=True)
def around_upgrade(released_operator, ray):
    """Upgrades, and returns the job's state from before and after."""
    before = job_state(ray)
    tag = images.operator_tag()
    lifecycle.backend().load_operator_image(f"{released_operator}:{tag}", ROOT)
    page = ROOT / "docs/tasks/upgrade.md"
    # Between releases the version stands still, and for that case the page adds a tag.
    assert "`--set image.tag=TAG`" in page.read_text()
    upgrade = [*documented_command(page, "helm upgrade"), "--set", f"image.tag={tag}"]
    with pytest.raises(CommandFailed, match="Ray tokens of running jobs") as refusal:
        run_helm(upgrade, ROOT)
    (grant,) = re.findall(r"^ +kubectl (.*)", str(refusal.value), re.M)
    assert grant.split() == [*kube.GRANT_TOKENS, "-n", ray.namespace]
    kube.kubectl(*grant.split())
    run_helm(upgrade, ROOT)
    assert_operator_runs(f"{released_operator}:{tag}", ROOT)
    # A cluster's placements are reconciled oldest first, so once this one is Ready the job has had its turn.
    later = placements.placement("later", "ray", placements.component("env", gpu=0))
    with placements.reserved(later, ray.namespace):
        return before, job_state(ray)


def test_no_group_is_rebuilt_and_no_actor_or_pod_restarts(around_upgrade):
    before, after = around_upgrade
    assert {key: group["state"] for key, group in before.groups.items()} == {
        "train-0": "CREATED",
        "rollout-0": "CREATED",
    }
    assert sorted(before.actors) == ["rollout/0/0", "train/0/0", "train/0/1"]
    assert after == before


@pytest.mark.parametrize("component", ["rollout", "train"])
def test_a_slot_of_the_release_heals_and_the_released_client_is_told(ray, around_upgrade, component):
    before = job_state(ray)
    hosts = before.groups[f"{component}-0"]["hosts"]
    lost = {f"{component}/0/{rank}" for rank in range(len(hosts))}
    ray.remember("job")

    # For train, KubeRay deletes the other pod of the replica too.
    ray.delete_pod_on(hosts[0])

    def restarted():
        now = ray.actors("job")
        return all(name in now and now[name][0] != before.actors[name][0] for name in lost)

    kube.wait_until(restarted, f"the actors of {component} to run on new Ray nodes", timeout=480)
    after, released = job_state(ray), around_upgrade[0]
    assert (after.revision, after.groups) == (before.revision, before.groups)
    assert after.slots == released.slots
    assert {name for name, process in before.actors.items() if after.actors[name] != process} == lost
    assert len(before.pods.items() - after.pods.items()) == len(hosts)
    assert ray.change_since("job") == {"healed": [[component, rank, host] for rank, host in enumerate(hosts)]}
    assert ray.read()[1] == worker_hosts(after.groups)


def test_an_edit_keeps_the_groups_of_the_release_and_the_released_client_reads_it(ray, around_upgrade):
    before = job_state(ray)
    ray.remember("job")

    kube.patch("rlp", "job", {"spec": {"components": [TRAIN, {**ROLLOUT, "replicas": 2}]}}, ray.namespace)

    after = job_state(ray)
    added = after.groups["rollout-1"]
    assert after.groups == around_upgrade[0].groups | {"rollout-1": added}
    assert (after.actors, after.pods) == (before.actors, before.pods)
    assert ray.change_since("job") == {"added": [["rollout", 0, *added["hosts"]]]}
    assert ray.read(generation=2) == [2, worker_hosts(after.groups)]
