"""A RayCluster on paper, for steering's decisions: pods come and go as KubeRay and the scheduler have it.

world = World(nodes(2, 2, 1), group("gpu", replicas=1, hosts=2, within="rack"))
world.settle()
world.nodes_of()  # {"gpu-0-0": "r0-h0", "gpu-0-1": "r0-h1"}
"""

from dataclasses import dataclass, field, replace
from itertools import count

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.record import Reservation
from rlplacement.planner import plan
from rlplacement.planner.checker import misplaced_groups
from rlplacement.steering.deciding import Decision, decide
from rlplacement.steering.release import release_patch
from rlplacement.steering.room import demands, needs_of
from rlplacement.steering.scene import Departure, LiveRay, PlacementState, RayPod, Scene, WorkerGroup
from rlplacement.steering.slots import SlotTable, decode_table, encode_table
from rlplacement.steering.triage import triage
from rlplacement.steering.upkeep import promises, tend
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.kuberay import shape_of_pod
from rlplacement.topology.levels import DEFAULT_LEVELS, domains_of
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES, unusable_because
from rlplacement.topology.pods import amounts_of, short_of, take
from tests import clusters

GPU = "nvidia.com/gpu"
_serials = count()


def nodes(*rack_sizes, gpus=4):
    """Racks r0, r1, … with this many nodes each."""
    return clusters.node_list(clusters.racks(*([gpus] * size for size in rack_sizes)))["items"]


def pod_spec(gpus=4, cpu=8, **fields):
    limits = {"cpu": str(cpu), "memory": "8Gi", **({GPU: str(gpus)} if gpus else {})}
    return {"containers": [{"name": "ray", "resources": {"limits": limits}}], **fields}


def released(pod, slot):
    """A pod's object after steering's patch."""
    added = {step["path"]: step["value"] for step in release_patch(pod, slot) if step["op"] == "add"}
    prefix = "/metadata/annotations/"
    annotations = {path[len(prefix) :].replace("~1", "/"): added[path] for path in added if prefix in path}
    return {
        "metadata": {"annotations": annotations},
        "spec": pod["spec"] | {"affinity": added["/spec/affinity"]},
    }


@dataclass
class Group:
    name: str
    replicas: int
    hosts: int = 1
    steer: str | None = None
    within: str | None = None
    # KubeRay's RayMultiHostIndexing.
    indexed: bool = True
    gates: tuple = ()
    spec: dict = field(default_factory=pod_spec)


def group(name="gpu", replicas=1, **fields):
    return Group(name, replicas, **fields)


class World:
    def __init__(self, node_list, *groups, job=None):
        self.nodes = {node["metadata"]["name"]: node for node in node_list}
        self.groups = {each.name: each for each in groups}
        self.placements = {"job": PlacementState(job)} if job else {}
        self.pods, self.departures, self.unschedulable = {}, {}, {}
        self.table, self.now = SlotTable(), 1000.0
        # Other people's pods, as (node, amounts).
        self.others = []
        # Slots whose Ray nodes outlive their pods; whether Ray can be asked.
        self.lingering, self.ray_answers = set(), True
        self.holds, self.notices, self.deleted = (), [], []

    def occupy(self, *node_names, gpus=4):
        self.others += [(name, demands(pod_spec(gpus, cpu=0))) for name in node_names]

    def create_pods(self):
        for each in self.groups.values():
            own = [pod for pod in self.pods.values() if pod.group == each.name]
            size = each.hosts if each.indexed else 1
            indices = (index for index in count() if index not in {pod.replica_index for pod in own})
            for _ in range((each.replicas * each.hosts - len(own)) // size):
                self._create_replica(each, size, next(indices))

    def _create_replica(self, each, size, index):
        replica_name = f"replica-{next(_serials)}" if size > 1 else None
        gates = (*each.gates, *([names.STEERING_GATE] if each.steer or each.within else []))
        for host in range(size):
            name = f"{each.name}-worker-{next(_serials):05}"
            self.pods[name] = RayPod(
                name=name,
                uid=name,
                group=each.name,
                created=self.now,
                steer=each.steer,
                within=each.within,
                replica_name=replica_name,
                replica_index=index if each.indexed else None,
                host_index=host if size > 1 else None,
                gates=gates,
            )

    def change(self, pod, **fields):
        self.pods[pod.uid] = replace(self.pods[pod.uid], **fields)

    def delete(self, pod, *, running=False):
        """KubeRay deletes the rest of a multi-host replica."""
        for each in list(self.pods.values()):
            if each.uid == pod.uid or (pod.replica_name and each.replica_name == pod.replica_name):
                del self.pods[each.uid]
                self.deleted.append(self.table.by_pod[each.uid].id if each.uid in self.table.by_pod else None)
                self.departures[each.uid] = Departure(self.now, running and each.uid == pod.uid)

    def fail_node(self, name):
        self.nodes[name]["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]

    def scene(self):
        live = {slot.id for slot in self.table.slots.values() if self._runs(self.pods.get(slot.pod))}
        return Scene(
            now=self.now,
            levels=DEFAULT_LEVELS,
            nodes=self.nodes,
            groups={
                name: WorkerGroup(each.replicas * each.hosts, each.hosts, each.steer, demands(each.spec))
                for name, each in self.groups.items()
            },
            pods=dict(self.pods),
            table=self.table,
            placements=self.placements,
            ray=LiveRay(frozenset(live | self.lingering), self.now) if self.ray_answers else None,
            departures=self.departures,
            unschedulable=self.unschedulable,
        )

    def _runs(self, pod):
        return pod and pod.node and unusable_because(self.nodes[pod.node]) != "not Ready"

    def _object(self, pod):
        body = {"metadata": {}, "spec": self.groups[pod.group].spec | {"nodeName": pod.node}}
        return released(body, pod.slot) if pod.slot else body

    def look(self):
        """One pass of the controller."""
        scene = self.scene()
        upkeep = tend(scene)
        tasks = triage(replace(scene, table=upkeep.table))
        decision = Decision(upkeep.table, tasks.holds)
        if tasks.fills or tasks.launches:
            objects = {uid: (pod.group, self._object(pod)) for uid, pod in self.pods.items()}
            decision = decide(tasks, needs_of(objects, DEFAULT_GPU_RESOURCES), self.others)
        self.table = decode_table(encode_table(decision.table))
        self.holds = decision.holds
        self.notices += [*upkeep.notices, *decision.notices]
        for pod in upkeep.stranded:
            self.delete(pod, running=True)
        for slot in self.table.slots.values():
            if (pod := self.pods.get(slot.pod)) and slot.leaving:
                self.delete(pod)
            elif pod and pod.gated:
                assert pod.gates == (names.STEERING_GATE,)
                self.change(pod, gates=(), slot=slot)

    def bind(self):
        for pod in list(self.pods.values()):
            if pod.slot and not pod.node:
                if refusal := self._refusal(pod, pod.slot.node):
                    self.unschedulable[pod.uid] = refusal
                else:
                    self.change(pod, node=pod.slot.node)

    def _refusal(self, pod, node):
        shape = shape_of_pod(self.groups[pod.group].spec, pod.group, 1)
        free = amounts_of(self.nodes[node]["status"]["allocatable"])
        for name, amounts in [*self.others, *self.bound()]:
            if name == node:
                take(free, amounts)
        return shape.rules.rejects(self.nodes[node]) or short_of(shape.requests, free)

    def bound(self):
        return [(pod.node, demands(self.groups[pod.group].spec)) for pod in self.pods.values() if pod.node]

    def taken(self):
        """What another cluster must count."""
        return [*self.bound(), *promises(self.scene(), {}).values()]

    def settle(self, rounds=8):
        for _ in range(rounds):
            self.create_pods()
            self.look()
            self.bind()
            self.now += 11
        return self

    def hosts(self):
        """The Ray nodes, named by slot."""
        found = {}
        for pod in filter(self._runs, self.pods.values()):
            ray = shape_of_pod(self.groups[pod.group].spec, pod.group, 1).ray
            labels = self.nodes[pod.node]["metadata"]["labels"]
            name, domains = pod.slot.id if pod.slot else pod.name, domains_of(labels, DEFAULT_LEVELS)
            found[name] = Host(name, pod.node, domains, ray.gpus, ray.cpu, ray.memory, labels=labels)
        return found

    def reserve(self):
        """Plans on the running pods, as the controller then does."""
        spec = self.placements["job"].spec
        found = plan(spec, Inventory(clusters.LEVELS, tuple(self.hosts().values())))
        assert isinstance(found, Plan), found
        pins = tuple((names.SLOT_ID, host.name) for host in found.hosts)
        self.placements["job"] = PlacementState(spec, Reservation(1, 1, spec, found, pins), current=True)
        return found

    def is_healed(self):
        held, hosts = self.placements["job"].reservation, self.hosts()
        whole = all(host.name in hosts for host in held.plan.hosts)
        return whole and not misplaced_groups(held.spec, hosts, held.plan)

    def pod_on(self, node):
        return next(pod for pod in self.pods.values() if pod.node == node)

    def nodes_of(self, component=None):
        """By slot id: of all bound pods, or of those that hold a component of the reservation."""
        found = {pod.slot.id: pod.node for pod in self.pods.values() if pod.slot and pod.node}
        if component is None:
            return found
        held = self.placements["job"].reservation.plan
        (workers,) = (each.workers for each in held.components if each.name == component)
        return {name: found.get(name) for name in (held.hosts[worker.host].name for worker in workers)}

    def racks_of(self, component=None):
        return {node.split("-")[0] for node in self.nodes_of(component).values()}

    def ranks(self):
        return {pod.slot.id: pod.slot.rank for pod in self.pods.values() if pod.slot}

    def gated(self):
        return [pod for pod in self.pods.values() if pod.gated]

    def why(self):
        """The one reason and message for which pods are held. Every gated pod must have it."""
        ((reason, message),) = {(hold.reason, hold.message) for hold in self.holds}
        assert {pod.uid for hold in self.holds for pod in hold.pods} == {pod.uid for pod in self.gated()}
        return reason, message
