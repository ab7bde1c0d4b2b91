"""The real KAI places the pods that `rlplacement export` asks for."""

import pytest

from e2e import faults, kube
from e2e.queues import exported, kai
from e2e.steering.clusters import idle_namespace, pool_nodes

pytestmark = pytest.mark.long

FLAGS = ["--for=kai", f"--queue={kai.QUEUE}", f"--topology={kai.TOPOLOGY}"]


@pytest.fixture(scope="module", autouse=True)
def installed(operator):
    with kai.installed():
        yield


def test_an_exported_job_becomes_ready_on_a_partly_used_cluster(namespace):
    exported.occupy(namespace, "gpu-1", "gpu-5")
    kube.apply(*exported.export(*exported.small_job(), flags=FLAGS), namespace=namespace)
    assert exported.racks_of_train(namespace) == ["rack-2", "rack-2"]
    scheduled = [each for each in kube.items("events", namespace) if each["reason"] == "Scheduled"]
    assert {each["source"]["component"] for each in scheduled} == {"kai-scheduler"}


def test_segments_and_replicas_are_delivered_whole():
    with faults.fake_nodes(pool_nodes(exported.POOL, *exported.POOL_RACKS)), idle_namespace() as namespace:
        kube.apply(*exported.export(*exported.large_job(), flags=FLAGS), namespace=namespace)
        assert exported.pods_in_each_rack(namespace, 14) == [6, 4, 2, 2]
