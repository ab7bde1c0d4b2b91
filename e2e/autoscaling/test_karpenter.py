"""A job on a node pool that is at zero. The nodes have no kubelets, so its pods are bound but never run."""

from itertools import count, repeat

import pytest

from e2e import kube, kuberay
from e2e.autoscaling import karpenter
from e2e.elastic.jobs import job, sized_group
from e2e.placements import message
from rlplacement.api import names

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def start_job(namespace):
    group = sized_group()
    group["template"]["spec"]["nodeSelector"] = karpenter.IN_POOL
    kube.apply(kuberay.ray_cluster("ray", group), job(2), namespace=namespace)


def test_a_sized_job_gets_the_nodes_that_it_needs_and_no_more(operator, namespace, tmp_path):
    def steered_nodes():
        pods = kuberay.pods("ray", namespace, "worker")
        steered = [pod for pod in pods if names.SLOT_ANNOTATION in pod["metadata"]["annotations"]]
        nodes = {pod["spec"].get("nodeName") for pod in steered} - {None}
        return len(nodes) == len(pods) == 4 and nodes

    with karpenter.running(tmp_path, repeat("new")) as made:
        start_job(namespace)
        nodes = kube.wait_until(steered_nodes, "four steered pods on new nodes")
        with pytest.raises(TimeoutError):
            kube.wait_until(lambda: steered_nodes() != nodes or len(made) > 4, "any change", timeout=60)
        assert nodes == set(made)
        kube.delete("rlp", "job", namespace)
        kube.wait_until(lambda: not karpenter.nodes(), "the nodes to go with the placement")


def test_nodes_in_the_wrong_racks_are_given_back_and_no_more_come(operator, namespace, tmp_path):
    with karpenter.running(tmp_path, (f"new-{each}" for each in count())) as made:
        start_job(namespace)
        kube.wait_until(
            lambda: "GaveNodesBack" in kube.kubectl("events", namespace=namespace), "the Event", timeout=360
        )
        kube.wait_until(lambda: not karpenter.nodes(), "the nodes to go")
        with pytest.raises(TimeoutError):
            kube.wait_until(karpenter.nodes, "another node", timeout=60)
        assert len(made) == 4
        assert "does not fit on the nodes that came in 4 racks" in message(kube.get("rlp", "job", namespace))
