"""A node autoscaler. Like the real ones, it sees only pods that the scheduler has refused."""

from tests.simulation.manifests import node
from tests.simulation.scheduler import breaks_rule

BOOT_SECONDS, IDLE_SECONDS = 60, 300
_HOSTNAME = "kubernetes.io/hostname"


def put_in_cloud(sim):
    """Gives the nodes that exist what a cloud provider and a kubelet would."""
    for each in sim.items("nodes"):
        name = each["metadata"]["name"]
        sim.patch("nodes", name, _of_cloud(name))


class NodeAutoscaler:
    """Each node holds one pod. `racks` has the rack of each node to come, and runs out like a quota."""

    def __init__(self, sim, racks, *, is_karpenter=False):
        self._sim, self._racks, self._is_karpenter = sim, iter(racks), is_karpenter
        self.added, self._booting, self._last_used = [], 0, {}
        put_in_cloud(sim)
        sim.clock.call_soon(self._scan)

    def _scan(self):
        pods = self._sim.api.items("pods")
        for _ in range(sum(map(self._would_help, pods)) - self._booting):
            if rack := next(self._racks, None):
                self.added.append(name := f"{rack}-new{len(self.added)}")
                self._booting += 1
                self._sim.clock.call_later(BOOT_SECONDS, self._register, name, rack)
        for name, used_at in list(self._last_used.items()):
            if not self._sim.get("nodes", name):
                del self._last_used[name]
            elif any(pod["spec"].get("nodeName") == name for pod in pods):
                self._last_used[name] = self._sim.now
            elif self._sim.now > used_at + IDLE_SECONDS:
                del self._last_used[name]
                self._sim.delete("nodes", name)
        self._sim.clock.call_later(7, self._scan)

    def _would_help(self, pod):
        spec, conditions = pod["spec"], pod["status"].get("conditions", ())
        if spec.get("nodeName") or not any(each.get("reason") == "Unschedulable" for each in conditions):
            return False
        if self._is_karpenter and _HOSTNAME in str(spec.get("affinity")):
            return False
        return not breaks_rule(spec, _new_node("template", "unknown"))

    def _register(self, name, rack):
        self._booting -= 1
        self._last_used[name] = self._sim.now
        self._sim.apply(_new_node(name, rack))
        if self._is_karpenter:
            self._sim.label_node(name, {"karpenter.sh/nodepool": "gpu"})


def _new_node(name, rack):
    cloud = _of_cloud(name)
    return node(name, rack=rack, labels=cloud["metadata"]["labels"]) | {"spec": cloud["spec"]}


def _of_cloud(name):
    labels = {_HOSTNAME: name, "kubernetes.io/os": "linux"}
    return {"metadata": {"labels": labels}, "spec": {"providerID": f"example://{name}"}}
