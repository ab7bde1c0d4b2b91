"""Steering's first pass over a new RayCluster, from the gated pods to the slot table, with no API server."""

from dataclasses import replace
from functools import partial

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.controller.objects import read_pod
from rlplacement.planner import plan
from rlplacement.steering.observed import Observed, PlacementState, PodLoss
from rlplacement.steering.pod_shapes import PodDetails, shapes_of
from rlplacement.steering.searches import needed_searches, run_search
from rlplacement.steering.slots import SlotTable
from rlplacement.topology.device_catalog import DeviceCatalog
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.kuberay import worker_groups
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from tests.clusters import inventory, node
from tests.simulation.manifests import ray_cluster


def steering_pass(cluster, groups, spec=None):
    """Returns a call that makes the pass. `spec` is that of the placement `job`."""
    bodies = {body["metadata"]["uid"]: body for group in groups for body in _gated_pods(group)}
    observed = Observed(
        now=60,
        levels=DEFAULT_LEVELS,
        nodes={host.node: node(host) for host in cluster.hosts},
        groups={each.shape.group: each for each in worker_groups(ray_cluster(*groups))},
        placements={"job": PlacementState(spec)} if spec else {},
        pods={uid: read_pod(body) for uid, body in bodies.items()},
        table=SlotTable(),
    )
    return partial(_run, observed, bodies)


def replacing_pass(cluster, groups, spec, later_groups=None):
    """Returns a call that makes the pass after a plan is reserved and all of the pods were made anew."""
    first = steering_pass(cluster, groups, spec)
    slots = list(first().table.slots.values())
    hosts = {host.node: host for host in cluster.hosts}
    made = plan(spec, inventory(*(hosts[slot.node] for slot in slots)))
    slot_on = {slot.node: slot for slot in slots}
    pins = tuple((names.SLOT_ID, slot_on[host.node].id) for host in made.hosts)
    observed, bodies = steering_pass(cluster, later_groups or groups).args
    observed = replace(
        observed,
        placements={"job": PlacementState(spec, Reservation(1, 1, spec, made, pins), up_to_date=True)},
        table=SlotTable().with_slots(slot._replace(pod="gone") for slot in slots),
        lost_pods={"gone": PodLoss(0, may_be_running=False)},
    )
    return partial(_run, observed, bodies)


def _run(observed, bodies):
    observed, (search,), _ = needed_searches(observed)
    shapes = shapes_of(bodies, {}, DEFAULT_GPU_RESOURCES)
    return run_search(search, observed, PodDetails(shapes, DeviceCounter(DeviceCatalog(), "default", ())), ())


def _gated_pods(group):
    name, template = group["groupName"], group["template"]
    for replica in range(group["replicas"]):
        for host in range(group["numOfHosts"]):
            labels = {names.KUBERAY_GROUP: name, names.KUBERAY_REPLICA_INDEX: str(replica)}
            if group["numOfHosts"] > 1:
                labels |= {
                    names.KUBERAY_REPLICA_NAME: f"{name}-{replica}",
                    names.KUBERAY_HOST_INDEX: str(host),
                }
            pod = f"{name}-{replica}-{host}"
            yield {
                "metadata": {
                    **template["metadata"],
                    "namespace": "default",
                    "name": pod,
                    "uid": pod,
                    "resourceVersion": "1",
                    "creationTimestamp": "1970-01-01T00:00:00Z",
                    "labels": labels,
                },
                "spec": {**template["spec"], "schedulingGates": [{"name": names.STEERING_GATE}]},
            }
