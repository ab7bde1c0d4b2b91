"""One RayCluster as its user sees it: pods and their annotations, Events, and what Ray holds."""

from rlplacement.api import names
from rlplacement.api.packing import unpack
from rlplacement.api.plan_codec import decode_plan
from tests.simulation.kuberay import owner_uid


def annotation(pod, key):
    return pod["metadata"].get("annotations", {}).get(key)


def slot_of(pod):
    return annotation(pod, names.SLOT_ANNOTATION)


class ClusterView:
    def __init__(self, sim, name, namespace):
        self._sim, self.name, self.namespace = sim, name, namespace

    @property
    def uid(self):
        return self._sim.get("rayclusters", self.name, self.namespace)["metadata"]["uid"]

    @property
    def ray(self):
        """The `ray_state.Ray` of the latest head, or None before the first has started."""
        return self._sim.kubelets.rays.get(self.uid)

    def scale(self, group, replicas):
        groups = self._sim.get("rayclusters", self.name, self.namespace)["spec"]["workerGroupSpecs"]
        groups = [each | {"replicas": replicas} if each["groupName"] == group else each for each in groups]
        self._sim.patch("rayclusters", self.name, {"spec": {"workerGroupSpecs": groups}}, self.namespace)

    def pods(self, node_type="worker"):
        """Oldest first."""
        uid = self.uid
        own = (pod for pod in self._sim.items("pods", self.namespace) if owner_uid(pod) == uid)
        return [pod for pod in own if pod["metadata"]["labels"][names.KUBERAY_NODE_TYPE] == node_type]

    def pod_on(self, node):
        return next(pod for pod in self.pods() if pod["spec"].get("nodeName") == node)

    def delete_pod(self, pod, *, force=False):
        self._sim.delete("pods", pod["metadata"]["name"], self.namespace, force=force)

    def gated(self):
        return [pod for pod in self.pods() if pod["spec"].get("schedulingGates")]

    def sent_to(self):
        """By slot id, the node that each pod was sent to."""
        return {slot_of(pod): annotation(pod, names.NODE_ANNOTATION) for pod in self.pods() if slot_of(pod)}

    def nodes_of(self):
        """By slot id, the node of each steered pod that is bound."""
        bound = (pod for pod in self.pods() if slot_of(pod) and pod["spec"].get("nodeName"))
        return {slot_of(pod): pod["spec"]["nodeName"] for pod in bound}

    def racks(self):
        """The racks of the steered pods that are bound. A node's name starts with its rack."""
        return {node.split("-")[0] for node in self.nodes_of().values()}

    def slot_table(self):
        """The RLPlan in which steering keeps this cluster's slots, or None."""
        return self._sim.get("rlplans", names.slot_table_name(self.uid), self.namespace)

    def stored_slots(self):
        """The content of that RLPlan: `slots`, `retries` and `shunned`."""
        return unpack(self.slot_table()["spec"]["data"])

    def ranks(self):
        """By slot id, the node rank of each steered pod."""
        steered = filter(slot_of, self.pods())
        return {slot_of(pod): int(annotation(pod, names.NODE_RANK_ANNOTATION)) for pod in steered}

    def deleted_slots(self):
        """The slot of each worker pod that has gone, in order; None for a pod that had none."""
        uid = self.uid
        gone = (pod for pod in self._sim.deleted_pods if owner_uid(pod) == uid)
        return [
            slot_of(pod) for pod in gone if pod["metadata"]["labels"][names.KUBERAY_NODE_TYPE] == "worker"
        ]

    def why_gated(self):
        """The reason and message of the latest Event on the gated pods. All must have the same."""
        latest = {
            (self._sim.events("Pod", pod["metadata"]["name"], self.namespace) or [None])[-1]
            for pod in self.gated()
        }
        assert len(latest) == 1, f"the gated pods have these Events: {latest}"
        assert None not in latest, "the gated pods have no Event"
        return latest.pop()

    def events(self):
        return self._sim.events("RayCluster", self.name, self.namespace)

    def ray_workers(self):
        """The Ray worker nodes that the head takes to be alive."""
        return [node for node in self.ray.live_nodes() if not node.head] if self.ray else []

    def groups(self, placement="job"):
        """A placement's groups by key, each with its `id`, its `state` and the `hosts` of its bundles."""
        uid = self._sim.get("rlplacements", placement, self.namespace)["metadata"]["uid"]
        ray, found = self.ray, {}
        for group in ray.live_groups():
            if group.name.startswith(f"rlplacement/{uid}/"):
                key = group.name.split("/")[2]
                assert key not in found, f"group {key} exists twice"
                hosts = [ray.nodes[node].machine if node else None for node in group.nodes]
                found[key] = {"id": group.id, "state": group.state, "hosts": hosts}
        return found

    def plan(self, placement="job"):
        """The plan that drivers are given."""
        return decode_plan(self.ray.published(placement)["plan"])

    def machines_of(self, component, placement="job"):
        """The Kubernetes nodes that hold a component's workers in that plan."""
        plan = self.plan(placement)
        (workers,) = (each.workers for each in plan.components if each.name == component)
        return {plan.hosts[worker.host].node for worker in workers}

    def start_actors(self, placement="job"):
        """One restartable actor for each worker of the published plan, in place of any earlier one."""
        ray, plan = self.ray, self.plan(placement)
        group_ids = ray.published(placement)["groups"]
        for component in plan.components:
            for worker in component.workers:
                name = f"{placement}/{component.name}/{worker.replica}/{worker.rank}"
                group = ray.groups[group_ids[plan.groups[worker.group].key]]
                ray.start_actor(name, {"CPU": 0.01}, group=group, bundle=worker.bundle_index)
        self._sim.run(0.1)

    def actors(self, placement="job"):
        """The Ray node and process of a placement's live actors, by component/replica/rank."""
        return {
            actor.name.split("/", 1)[1]: (actor.node, actor.pid)
            for actor in self.ray.actors.values()
            if actor.state == "ALIVE" and actor.name.startswith(f"{placement}/")
        }
