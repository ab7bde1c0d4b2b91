"""kube-scheduler: binds each ungated pod to a node that passes its filters, the emptiest first.

It knows requests, host ports, node selectors, required node affinity, taints and cordons. It does not
preempt, and it ignores affinity between pods.
"""

from collections import Counter, defaultdict
from functools import cache

from kubernetes.utils import parse_quantity

from tests.simulation.api_server import key_of
from tests.simulation.selectors import node_matches_term

quantity = cache(parse_quantity)


def is_ready(body):
    return {"type": "Ready", "status": "True"} in body["status"].get("conditions", ())


class Scheduler:
    def __init__(self, clock, random, api, webhook):
        self._random, self._api, self._webhook = random, api, webhook
        self._paused = False
        # If set, every pod but a head is refused with this message, as for a rule that we cannot see.
        self.refusal = None
        self._schedule_soon = clock.debounced(0.1, self._schedule)
        api.watchers.append(lambda kind, *_: kind in ("pods", "nodes") and self._schedule_soon())

    def pause(self):
        self._paused = True

    def resume(self):
        self._paused = False
        self._schedule_soon()

    def bind(self, pod, node_name):
        node = self._api.get("nodes", "", node_name)
        self._api.bind(pod, node_name, self._webhook.binding_annotations(pod, node))

    def _schedule(self):
        pods = self._api.items("pods")
        waiting = [
            pod for pod in pods if not pod["spec"].get("nodeName") and not pod["spec"].get("schedulingGates")
        ]
        if self._paused or not waiting:
            return
        used = defaultdict(Counter)
        for pod in pods:
            if pod["spec"].get("nodeName") and pod["status"]["phase"] not in ("Succeeded", "Failed"):
                used[pod["spec"]["nodeName"]].update(_requests(pod["spec"]))
        nodes = {node["metadata"]["name"]: node for node in self._api.items("nodes")}
        for pod in waiting:
            spec, requests = pod["spec"], _requests(pod["spec"])
            forced = pod["metadata"].get("labels", {}).get("ray.io/node-type") != "head" and self.refusal
            refusals = {
                name: forced or breaks_rule(spec, node) or _lacks_room(requests, node, used[name])
                for name, node in nodes.items()
            }
            if feasible := [name for name, refusal in refusals.items() if not refusal]:
                chosen = min(feasible, key=lambda name: (used[name]["cpu"], self._random.random()))
                used[chosen].update(requests)
                self.bind(pod, chosen)
            else:
                self._mark_unschedulable(pod, refusals)

    def _mark_unschedulable(self, pod, refusals):
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(refusals.values()).items())
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        condition["message"] = f"0/{len(refusals)} nodes are available: {causes}."
        self._api.patch("pods", *key_of(pod), {"status": {"conditions": [condition]}}, "status")


def _requests(spec):
    """A host port counts as a resource of which each node has one."""
    total = Counter()
    for container in spec["containers"]:
        resources = container.get("resources", {})
        amounts = resources.get("limits", {}) | resources.get("requests", {})
        total.update({name: quantity(amount) for name, amount in amounts.items()})
        for port in container.get("ports", ()):
            if number := port.get("hostPort") or (spec.get("hostNetwork") and port["containerPort"]):
                total[f"port {number}"] += 1
    return total


def _lacks_room(requests, node, used):
    for name, amount in requests.items():
        capacity = 1 if name.startswith("port ") else quantity(node["status"]["allocatable"].get(name, 0))
        if amount and used[name] + amount > capacity:
            return f"Insufficient {name}"
    return None


def breaks_rule(spec, node):
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms")
    selected = spec.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items()
    if not selected or (terms and not any(node_matches_term(node, term) for term in terms)):
        return "node(s) didn't match Pod's node affinity/selector"
    if node["spec"].get("unschedulable") or not is_ready(node):
        return "node(s) were unschedulable"
    for taint in node["spec"].get("taints", ()):
        tolerated = any(_tolerates(each, taint) for each in spec.get("tolerations", ()))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            return f"node(s) had untolerated taint {taint['key']}"
    return None


def _tolerates(toleration, taint):
    same_value = toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value")
    return same_value and all(toleration.get(key) in (None, taint[key]) for key in ("key", "effect"))
