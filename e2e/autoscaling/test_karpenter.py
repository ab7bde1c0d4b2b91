"""A job on a node pool that is at zero. The nodes have no kubelets, so its pods are bound but never run."""

from itertools import count, repeat

import pytest

from e2e import kube, kuberay
from e2e.autoscaling import karpenter
from e2e.elastic.jobs import job, scale, sized_group
from e2e.placements import message
from rlplacement.api import names

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def start_job(namespace):
    group = sized_group()
    group["template"]["spec"]["nodeSelector"] = karpenter.IN_POOL
    kube.apply(kuberay.ray_cluster("ray", group), job(2), namespace=namespace)


def wait_for_steered_pods(namespace, made, pods, gone=frozenset()):
    """Waits until the job has so many pods, steered to a node each, and then sees that nothing changes."""

    def steered_nodes():
        workers = kuberay.pods("ray", namespace, "worker")
        steered = [pod for pod in workers if names.SLOT_ANNOTATION in pod["metadata"]["annotations"]]
        nodes = {pod["spec"].get("nodeName") for pod in steered} - {None} - gone
        return len(nodes) == len(workers) == pods and nodes

    nodes = kube.wait_until(steered_nodes, f"{pods} steered pods on new nodes")
    with pytest.raises(TimeoutError):
        kube.wait_until(lambda: not steered_nodes() == nodes == set(made) - gone, "any change", timeout=60)
    return nodes


def test_a_sized_job_gets_the_nodes_that_its_start_a_scale_and_a_loss_need(operator, namespace, tmp_path):
    with karpenter.running(tmp_path, repeat("new")) as made:
        start_job(namespace)
        wait_for_steered_pods(namespace, made, 4)
        scale(namespace, 3)
        lost = min(wait_for_steered_pods(namespace, made, 5))
        kube.delete("node", lost)
        wait_for_steered_pods(namespace, made, 5, gone={lost})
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
